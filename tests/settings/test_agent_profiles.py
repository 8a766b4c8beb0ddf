"""The completions that the agent profiles allow. tests/agents verifies the reasons with the real agents."""

import pytest

from finish_guard.cli.run.agents import AGENTS
from finish_guard.simulator import ToolUse, mock_completion

PROFILES = sorted({agent.profile for agent in AGENTS.values()})
PARTIAL_TOOL_CALL = ToolUse(arguments='{"city": "Hang', id="half")
TRUNCATED_TOOL_CALLS = {
    "length": mock_completion(tool_calls=[PARTIAL_TOOL_CALL], finish_reason="length"),
    "with a successful finish reason": mock_completion(tool_calls=[PARTIAL_TOOL_CALL]),
    "after another violation": mock_completion(tool_calls=[ToolUse("unknown"), PARTIAL_TOOL_CALL]),
}


@pytest.mark.parametrize("profile", PROFILES)
def test_probe_with_small_max_tokens_passes(deepseek, guard, profile):
    deepseek.enqueue_responses(mock_completion("Hel", finish_reason="length"))
    response = guard.post_completion(profile=profile, token_limit=16)

    assert (response.status, response.headers["x-finish-guard-verdict"], len(deepseek.requests)) == (200, "allowed", 1)


@pytest.mark.parametrize("profile", ["agent", "qwen-code", "pi"])
@pytest.mark.parametrize("mock_response", TRUNCATED_TOOL_CALLS.values(), ids=list(TRUNCATED_TOOL_CALLS))
def test_truncated_tool_call_never_reaches_agent_that_would_run_it(deepseek, guard, profile, mock_response):
    deepseek.default_response = mock_response
    response = guard.post_completion(profile=profile, tools=True)

    assert (response.status, b"Hang" in response.body) == (422, False)


def test_unclosed_arguments_are_handed_over_to_codex_after_correction(deepseek, guard):
    deepseek.default_response = mock_completion(tool_calls=[PARTIAL_TOOL_CALL])
    response = guard.post_completion(profile="codex", tools=True, headers={"accept-encoding": "identity"})

    assert (response.headers["x-finish-guard-verdict"], len(deepseek.requests)) == ("allowed", 2)
    assert response.body_without_verdict in deepseek.responses


@pytest.mark.parametrize("profile", PROFILES)
def test_context_truncation_is_never_handed_over(deepseek, guard, profile):
    deepseek.default_response = mock_completion("It is", finish_reason="length")

    assert guard.post_completion(profile=profile, prompt="word " * 20_000, token_limit=4096).error["cause"] == "context"
