"""A long tool call is flushed before validation. If validation then fails, no agent may execute any of it."""

from dataclasses import replace

import pytest

from finish_guard.simulator import mock_completion, mock_http_error, mock_raw_response, wire
from tests.agents.model import INTERRUPTED, build_tool_use
from tests.agents.programs import AGENTS, run_agent

MARKER = "z" * 100  # Detectable in any fragment of the arguments.
FINISH_REASONS = ("length", INTERRUPTED, "content_filter", "drop")
SHAPES = {"half": [0.7], "complete": [1], "several": [1, 0.7]}  # The fraction of each tool call that is generated.
CI_CASES = [("length", "half"), (INTERRUPTED, "complete"), ("drop", "several")]


def build_failing_tool_calls(agent, shape, finish_reason, request):
    tool_calls = []
    for index, fraction in enumerate(SHAPES[shape]):
        tool_call = build_tool_use(*agent.build_shell_call(f"echo >>out.txt {MARKER}"), f"call_{index}")
        tool_calls.append(replace(tool_call, arguments=tool_call.arguments[: int(fraction * len(tool_call.arguments))]))
    mock_response = mock_completion(reasoning="Go.", tool_calls=tool_calls, finish_reason=finish_reason)
    # In the chat dialect the simulator interleaves tool calls. Here the first must end before the second starts.
    chunks = wire.render_response(mock_response, request)
    second_call_chunks = [chunk for chunk in chunks if b'"tool_calls":[{"index":1' in chunk]
    chunks = [chunk for chunk in chunks if chunk not in second_call_chunks]
    terminal_index = len(chunks) - sum(b"[DONE]" in chunk or b'"finish_reason":"' in chunk for chunk in chunks)
    return mock_raw_response(
        *chunks[:terminal_index],
        *second_call_chunks,
        *chunks[terminal_index:],
        chunk_delay=0.05,
        connection_fault=mock_response.connection_fault,
    )


@pytest.mark.parametrize(
    ("name", "finish_reason", "shape"),
    [
        pytest.param(
            name, finish_reason, shape, marks=() if (finish_reason, shape) in CI_CASES else pytest.mark.every_cell
        )
        for name, agent in AGENTS.items()
        if agent.build_shell_call
        for finish_reason in FINISH_REASONS
        for shape in SHAPES
    ],
)
def test_failed_streamed_tool_call_is_never_executed(name, finish_reason, shape, deepseek, start_proxy, tmp_path):
    agent = AGENTS[name]
    guard = start_proxy(policy={"hold": 0.2})
    faulted_requests = []

    def build_response(request):
        if request.dialect is None:
            return mock_http_error(404)
        if request.tools and not faulted_requests:
            faulted_requests.append(request)
            return build_failing_tool_calls(agent, shape, finish_reason, request)
        return mock_completion(
            "I give up.",
            tool_calls=[build_tool_use(*agent.final_tool_call, "call_last")] if agent.final_tool_call else [],
        )

    deepseek.default_response = build_response
    result = run_agent(guard.url, agent, tmp_path)
    assert not (tmp_path / "project/out.txt").exists(), result.output

    # Repeating the request verifies that the agent received the arguments.
    [request] = faulted_requests
    deepseek.enqueue_responses(build_failing_tool_calls(agent, shape, finish_reason, request))
    response = guard.send_request("POST", request.path, request.body)
    assert b"zzzzzz" in response.body and response.error
