"""Upper bounds on the billed upstream requests and completion tokens of one client request."""

import itertools
import random

import pytest

from finish_guard.models.completion import Completion, FinishKind, TokenUsage
from finish_guard.models.errors import ErrorDetail
from finish_guard.retry.policy import RetryContext, RetryDecision, decide_retry
from finish_guard.retry.state import RetryState
from finish_guard.settings.policy import Policy, RetrySettings
from finish_guard.settings.profiles import BUILT_IN_PROFILES, ProfileRegistry
from finish_guard.simulator import ToolUse, mock_completion, model
from finish_guard.streaming.relay import SentOutput
from finish_guard.streaming.response_parser import KEEP_ALIVE, TEXT
from tests.offline import build_failed_result, build_params

CLIENT_LIMIT = 8192
RECOVERY_LIMIT = 131072
LENGTH_RECOVERY_PROFILES = ["chat", "batch", "agent"]
# The documented bounds for CLIENT_LIMIT: requests, and completion tokens.
BOUNDS = {
    **dict.fromkeys([None, "buffered", "live", "allow-length", "draft"], (3, 24_576)),
    "resume": (7, 57_344),
    "regenerate": (4, 204_800),
    "continue": (8, 335_872),
    **dict.fromkeys(["chat", "agent", "claude-code", "codex", "opencode", "qwen-code", "pi", "aider"], (9, 2_228_224)),
    "batch": (111, 4_194_304),
}


def get_billed_tokens(guard):
    return sum(attempt.token_usage.completion or 0 for attempt in guard.last_record.attempts)


def test_every_profile_has_a_bound():
    assert set(BOUNDS) == {None, *BUILT_IN_PROFILES}


@pytest.mark.parametrize("profile", LENGTH_RECOVERY_PROFILES)
@pytest.mark.parametrize("limit", [1, 16])
def test_probe_costs_one_request(deepseek, guard, profile, limit):
    deepseek.default_response = lambda request: mock_completion(
        "The", finish_reason="length", completion_tokens=request.max_tokens
    )

    assert (guard.post_completion(token_limit=limit, profile=profile).text, len(deepseek.requests)) == ("The", 1)


@pytest.mark.parametrize("profile", LENGTH_RECOVERY_PROFILES)
@pytest.mark.parametrize("stream", [False, True], ids=["body", "stream"])
@pytest.mark.parametrize("first_text", ["", "The West Lake lies"], ids=["regeneration", "continuation"])
def test_unbounded_reasoning_gets_one_higher_limit(deepseek, guard, profile, stream, first_text):
    deepseek.default_response = lambda request: mock_completion(
        reasoning="Let me think.", finish_reason="length", completion_tokens=request.max_tokens
    )
    if first_text:
        deepseek.enqueue_responses(mock_completion(first_text, finish_reason="length", completion_tokens=CLIENT_LIMIT))
    error = guard.post_completion(token_limit=CLIENT_LIMIT, stream=stream, tools=True, profile=profile).error

    assert (error["cause"], get_billed_tokens(guard)) == ("reasoning", CLIENT_LIMIT + RECOVERY_LIMIT)
    assert "Reduce thinking" in error["message"]
    assert "Raise" not in error["message"]


def test_long_tool_call_gets_the_ceiling_after_the_recovery_limit(deepseek, guard):
    tool_call = ToolUse(arguments='{"city": "Hang')
    deepseek.default_response = lambda request: mock_completion(
        tool_calls=[tool_call], finish_reason="length", completion_tokens=request.max_tokens
    )

    assert guard.post_completion(token_limit=CLIENT_LIMIT, tools=True, profile="batch").outcome == "output_truncated"
    assert [request.max_tokens for request in deepseek.requests] == [CLIENT_LIMIT, RECOVERY_LIMIT, 393216]


@pytest.mark.parametrize(("profile", "expected_count"), [("resume", 6), ("chat", 6), ("batch", 108)])
def test_stream_that_always_aborts_after_new_text_is_bounded(deepseek, start_proxy, profile, expected_count):
    word_counts = itertools.count(5)

    def build_response(request):
        text = " ".join(f"word{index}" for index in range(next(word_counts)))
        return mock_completion(model.get_remaining_text(text, request), finish_reason="aborted")

    deepseek.default_response = build_response
    response = start_proxy(retry={"budget_per_second": 1e6}).post_completion(
        token_limit=CLIENT_LIMIT, stream=True, profile=profile
    )

    assert (response.outcome, len(deepseek.requests)) == ("aborted", expected_count)
    assert expected_count <= BOUNDS[profile][0]


WORST_CASE_ERRORS = [
    ErrorDetail("output_truncated", cause="max_tokens"),
    ErrorDetail("output_truncated", cause="reasoning"),
    ErrorDetail("output_truncated", cause="server_cap"),
    ErrorDetail("aborted"),
    ErrorDetail("empty_output", cause="no_text"),
    ErrorDetail("invalid_tool_call", cause="call_in_text", is_suspicion=True),
    ErrorDetail("malformed_response", cause="misfit"),
    ErrorDetail("upstream_error", upstream_status=400, upstream_message="Too many tokens."),
]


def generate_failure(rng, state, limit, is_live):
    """Returns a random failed attempt. An HTTP 400 has no output, and a misfit needs text to continue."""
    error = rng.choice([error for error in WORST_CASE_ERRORS if state.overrides.prefix_text or error.cause != "misfit"])
    completion = Completion()
    text = state.overrides.prefix_text
    if not error.upstream_status:
        uses_limit = error.cause in ("max_tokens", "reasoning") or rng.random() < 0.5
        completion.token_usage = TokenUsage(completion=limit if uses_limit else 1)
        text += rng.choice([b"", b"more "])
        completion.get_or_create_choice().text += text
        completion.get_or_create_choice().reasoning += b"Hm."
        completion.get_or_create_choice().finish_reasons["length"] = FinishKind.LENGTH
    sent_text = text if is_live else b""
    return build_failed_result(
        error,
        build_params(token_limit=limit, stream=is_live),
        completion,
        SentOutput(TEXT if len(sent_text) > len(state.overrides.prefix_text) else KEEP_ALIVE, sent_text),
    )


@pytest.mark.parametrize("profile", BOUNDS)
def test_no_error_sequence_exceeds_the_bound(profile):
    """At each step, random errors are drawn until one causes another attempt."""
    policy = ProfileRegistry(Policy(), {}, None).resolve_policy([profile] if profile else [])
    max_requests, max_tokens = BOUNDS[profile]
    rng = random.Random(0)
    for _ in range(60):
        is_live = not policy.is_buffered and rng.random() < 0.5
        state = RetryState()
        request_count = token_count = 0
        while state:
            limit = state.overrides.max_tokens or CLIENT_LIMIT
            for _ in range(8):
                failure = generate_failure(rng, state, limit, is_live)
                decision = decide_retry(failure, state, RetryContext(), policy, RetrySettings())
                if isinstance(decision, RetryDecision):
                    break
            if not failure.error.upstream_status:
                request_count += 1
                token_count += failure.completion.token_usage.completion
            assert request_count <= max_requests, state.steps
            assert token_count <= max_tokens, state.steps
            state = decision.state if isinstance(decision, RetryDecision) else None
