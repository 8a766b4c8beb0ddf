"""Output that is flushed before validation: a valid completion streams, and no tool runs from a rejected one."""

import re
from dataclasses import replace
from functools import partial

import pytest
from openai.types.chat import ChatCompletionChunk

from finish_guard.simulator import ToolUse, mock_completion
from finish_guard.simulator.wire import render_response
from tests.clients.adapters import Client, parametrize_clients, parametrize_tool_clients, with_node

VALID_TEXT = mock_completion("Rain.")
# A lenient parser could complete the flushed prefix of these arguments.
COMPLETE_TOOL_CALL = ToolUse(arguments='{"city": "Rejected", "days": 3}')
TRUNCATED_TOOL_CALL = ToolUse(arguments='{"city": "Ha', id="call_01_sim")
POLICIES = {"after-buffer-timeout": {"hold": 0.01}, "live": {"stream": "live"}}
ERROR_CODES_BY_FINISH_REASON = {
    "length": "output_truncated",
    "content_filter": "content_filter",
    "insufficient_system_resource": "insufficient_system_resource",
    "drop": "incomplete_response",
}


def stream_tool_calls(*tool_calls, **fields):
    """Streams the tool calls in sequence. The simulator interleaves them in chat, which prevents an early flush."""
    completion = mock_completion(reasoning="Hm.", tool_calls=tool_calls, chunk_delay=0.02, **fields)

    def get_tool_call_index(event):
        index = re.search(rb'"tool_calls":\[\{"index":(\d)', event)
        return index and index[1]

    def build_response(request):
        events = render_response(completion, request)
        sorted_events = iter(sorted(filter(get_tool_call_index, events), key=get_tool_call_index))
        return replace(
            completion, chunks=[next(sorted_events) if get_tool_call_index(event) else event for event in events]
        )

    return build_response


@parametrize_tool_clients
@pytest.mark.parametrize("policy", POLICIES.values(), ids=list(POLICIES))
@pytest.mark.parametrize(
    "tool_calls", [[COMPLETE_TOOL_CALL], [COMPLETE_TOOL_CALL, TRUNCATED_TOOL_CALL]], ids=["alone", "one-of-two"]
)
def test_flushed_tool_call_does_not_run_if_completion_fails(
    client, deepseek, start_proxy, sent_chunks, policy, tool_calls
):
    guard = start_proxy(policy=policy, retry={"attempts": 1})
    for finish_reason, code in ERROR_CODES_BY_FINISH_REASON.items():
        sent_chunks.clear()
        deepseek.enqueue_responses(stream_tool_calls(*tool_calls, finish_reason=finish_reason))
        job = client.run_job(guard.url, stream=True, has_tool=True)

        assert b"get_weather" in b"".join(sent_chunks), f"the tool call was not flushed before {finish_reason}"
        assert job.tool_invocations == [], finish_reason
        assert job.output is None
        assert code in job.error


@parametrize_tool_clients
def test_valid_flushed_tool_calls_run_once_each(client, deepseek, start_proxy):
    deepseek.enqueue_responses(
        stream_tool_calls(ToolUse(), ToolUse(arguments='{"city": "Suzhou"}', id="call_01_sim")), VALID_TEXT
    )
    job = client.run_job(start_proxy(policy={"hold": 0.01}).url, stream=True, has_tool=True)

    assert job.error is None
    assert job.output == "Rain."
    assert sorted(job.tool_invocations) == ["Hangzhou", "Suzhou"]


def test_early_flush_prevents_ai_sdk_chunk_timeout(deepseek, start_proxy):
    """The chunk timeout is 2 s and the tool call takes 4 s, so it times out if it is buffered completely."""
    client = Client(partial(with_node.run_adapter, "runAiSdkWithChunkTimeout"))
    city = "Hangzhou " * 26
    completion = mock_completion(
        reasoning="Hm.", tool_calls=[ToolUse(arguments=f'{{"city": "{city}"}}')], chunk_delay=0.1
    )

    deepseek.enqueue_responses(completion, VALID_TEXT)
    job = client.run_job(start_proxy(policy={"hold": 0.2}).url, stream=True, has_tool=True)
    assert job.error is None
    assert job.output == "Rain."
    assert job.tool_invocations == [city]

    deepseek.enqueue_responses(completion)
    job = client.run_job(start_proxy(policy={"hold": float("inf")}).url, stream=True, has_tool=True)
    assert "timeout" in job.error.lower()


def test_node_openai_6_accepts_comment_heartbeats_but_not_keepalive_events(deepseek, start_proxy, sent_chunks):
    """Only the seventh consecutive heartbeat is a `keepalive` event, on which its Responses helper throws."""
    client = Client(partial(with_node.run_adapter, "runOpenai6Responses"))
    completion = mock_completion(reasoning="Hm.", tool_calls=[ToolUse()], chunk_delay=0.15)

    deepseek.enqueue_responses(completion, VALID_TEXT)
    job = client.run_job(start_proxy(timeouts={"heartbeat": 0.7}).url, stream=True, has_tool=True)
    assert job.error is None
    assert job.output == "Rain."
    assert job.tool_invocations == ["Hangzhou"]
    assert any(chunk.startswith(b":") for chunk in sent_chunks)

    deepseek.enqueue_responses(completion)
    assert (
        "keepalive" in client.run_job(start_proxy(timeouts={"heartbeat": 0.01}).url, stream=True, has_tool=True).error
    )


def test_every_heartbeat_event_validates_as_chunk(deepseek, start_proxy):
    deepseek.enqueue_responses(mock_completion("It is raining.", queue_delay=0.2, chunk_delay=0.1))
    response = start_proxy(timeouts={"hold_stream_headers": 0.01, "heartbeat": 0.01}).post_completion(stream=True)
    chunks = [ChatCompletionChunk.model_validate(event, strict=True) for event in response.events]

    assert response.body.startswith(b":")
    assert any(event["choices"][0]["delta"] == {} for event in response.events)
    assert len({(chunk.id, chunk.created, chunk.model) for chunk in chunks}) == 1


@parametrize_clients
def test_error_event_without_abort_raises_unless_client_requires_abort(client, deepseek, guard):
    deepseek.enqueue_responses(mock_completion("It is", finish_reason="content_filter", chunk_delay=0.02))
    job = client.run_job(f"{guard.url}/p/chat", stream=True)

    if client.requires_abort:
        assert job.output == "It is"
    else:
        assert job.output is None
        assert "content_filter" in job.error


@parametrize_tool_clients
def test_no_tool_runs_if_failed_stream_closes_without_abort(client, deepseek, start_proxy):
    deepseek.enqueue_responses(stream_tool_calls(COMPLETE_TOOL_CALL, finish_reason="length"))
    guard = start_proxy(policy={"stream": "live", "after_error": "close"})

    assert client.run_job(guard.url, stream=True, has_tool=True).tool_invocations == []
    assert guard.last_record.verdict == "output_truncated"
