"""By default, a stream that fails after its reasoning was flushed continues with a new attempt."""

import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finish_guard.simulator import ToolUse, mock_completion, mock_http_error, mock_raw_response
from finish_guard.simulator.scenarios import REASONING, TEXT
from tests import recipe
from tests.continuation.deepseek_model import FAULTS, create_response_factory
from tests.continuation.sdk_streams import SdkClients
from tests.harness import DIALECT_PATHS, build_request, wait_until
from tests.offline import DONE_EVENT, build_chat_chunk

parametrize_dialect = pytest.mark.parametrize("dialect", recipe.DIALECTS)

FAILED_TOKENS = [
    *recipe.tokenize_reasoning("旧 idea here"),
    *recipe.tokenize_text("Stale words"),
    *recipe.tokenize_tool_call("get_weather", city="Xi an"),
]
RETRY_TOKENS = [
    *recipe.tokenize_reasoning("New idea."),
    *recipe.tokenize_text("Let me look."),
    *recipe.tokenize_tool_call("get_weather", city="杭州"),
]
REPEATED_REASONING = ["Wait, let me check that again. "] * 2000


def collect_reasoning(response):
    return "".join(
        event["choices"][0]["delta"].get("reasoning_content") or "" for event in response.events if "choices" in event
    )


@pytest.mark.slow
@parametrize_dialect
def test_any_interruption_at_any_token_is_rescued(deepseek, start_proxy, dialect):
    guard = start_proxy(retry={"budget_per_second": 1e6}, policy={"preamble": 60})
    sdk_clients = SdkClients(guard.url)
    request = build_request(dialect, tools=True)
    history_field = "input" if dialect == "responses" else "messages"

    def check_rescue(faults):
        deepseek.reset()
        deepseek.enqueue_responses(
            *(create_response_factory(FAILED_TOKENS, fault=fault, fault_after=offset) for fault, offset in faults),
            create_response_factory(RETRY_TOKENS),
        )
        response = sdk_clients.assemble_stream(dialect, request)

        assert (response.text, response.tool_calls) == ("Let me look.", [("get_weather", {"city": "杭州"})])
        earlier_reasoning = ["".join(FAILED_TOKENS[: min(offset, 3)]) for _, offset in faults if offset]
        assert response.reasoning == "\n\n".join([*earlier_reasoning, "New idea."])
        assert response.recovery_info == (
            {"recovery": ["rescue"], "attempts": len(faults) + 1} if earlier_reasoning else None
        )
        assert [recorded.json for recorded in deepseek.requests] == [request | {"stream": True}] * (len(faults) + 1)
        next_request = request | {history_field: request[history_field] + response.next_messages}
        assert recipe.validate_request(dialect, next_request) is None
        [message] = [entry for entry in recipe.parse_conversation(dialect, next_request) if entry.role == "assistant"]
        assert (message.reasoning_content, message.content, len(message.tool_calls)) == (
            response.reasoning,
            response.text,
            1,
        )

    for offset in range(len(FAILED_TOKENS) + 1):
        check_rescue([(FAULTS[offset % len(FAULTS)], offset)])
    fault_strategy = st.tuples(st.sampled_from(FAULTS), st.integers(0, 8) | st.integers(0, len(FAILED_TOKENS)))
    settings(max_examples=25)(given(st.lists(fault_strategy, min_size=1, max_size=2))(check_rescue))()


@parametrize_dialect
def test_stalled_stream_is_rescued(deepseek, start_proxy, dialect):
    deepseek.enqueue_responses(
        create_response_factory(FAILED_TOKENS, fault="stall", fault_after=2), create_response_factory(RETRY_TOKENS)
    )
    response = SdkClients(start_proxy(timeouts={"stall": 0.5}).url).assemble_stream(
        dialect, build_request(dialect, tools=True)
    )

    assert (response.reasoning, response.text) == ("旧 idea\n\nNew idea.", "Let me look.")


@parametrize_dialect
@pytest.mark.parametrize(
    "invalid_tokens",
    [recipe.tokenize_tool_call("rm", city="x"), recipe.tokenize_tool_call("get_weather"), [], [" ", " "]],
    ids=["unknown", "bare", "empty", "blank"],
)
def test_failed_check_is_corrected_in_same_stream(deepseek, guard, dialect, invalid_tokens):
    deepseek.enqueue_responses(
        create_response_factory(first := [*recipe.tokenize_reasoning("Hm."), *invalid_tokens]),
        create_response_factory(RETRY_TOKENS),
    )
    response = SdkClients(guard.url).assemble_stream(dialect, build_request(dialect, tools=True))

    assert (response.reasoning, response.text, len(response.tool_calls)) == ("Hm.\n\nNew idea.", "Let me look.", 1)
    assert (
        len(RETRY_TOKENS) < response.completion_tokens <= len(RETRY_TOKENS) + 3
    )  # The count includes the flushed reasoning.
    assert response.total_usage.get("completion_tokens", response.total_usage.get("output_tokens")) == len(first) + len(
        RETRY_TOKENS
    )
    assert [attempt.step for attempt in guard.last_record.attempts] == ["first", "correct"]
    assert guard.last_record.discarded_tokens == guard.last_record.attempts[0].billed_tokens > 0


@parametrize_dialect
def test_reasoning_is_closed_when_the_next_attempt_has_none(deepseek, guard, dialect):
    deepseek.enqueue_responses(mock_completion(reasoning="Hm", finish_reason="aborted"), mock_completion("Hello"))
    response = SdkClients(guard.url).assemble_stream(dialect, build_request(dialect))

    assert (response.reasoning, response.text) == ("Hm", "Hello")


@parametrize_dialect
def test_truncated_reasoning_is_regenerated_in_same_stream(deepseek, guard, dialect):
    response = SdkClients(guard.url + "/p/continue").assemble_stream(
        dialect, build_request(dialect, token_limit=10, tools=True)
    )

    assert (response.reasoning.endswith("\n\n" + REASONING), len(response.tool_calls)) == (True, 1)
    assert (response.recovery_info["recovery"], [recorded.max_tokens for recorded in deepseek.requests]) == (
        ["rescue", "regenerate"],
        [10, 65536],
    )


def test_fallback_continues_with_original_reasoning_field_name(harness, deepseek, start_proxy):
    fallback = harness.start_simulator()
    deepseek.enqueue_responses(mock_completion(reasoning="Hm", finish_reason="aborted"))
    fallback.enqueue_responses(
        mock_raw_response(
            build_chat_chunk(role="assistant", reasoning="So"),
            build_chat_chunk(content="Hi"),
            build_chat_chunk("stop"),
            DONE_EVENT,
        )
    )
    response = start_proxy(fallbacks=[{"url": fallback.url, "proxy": ""}]).post_completion(stream=True)

    assert (response.outcome, collect_reasoning(response), response.text, b'"reasoning":"' in response.body) == (
        "ok",
        "Hm\n\nSo",
        "Hi",
        False,
    )


@parametrize_dialect
@pytest.mark.parametrize(
    ("mock_responses", "profile", "code"),
    [
        pytest.param(
            [mock_completion(reasoning="Hm", finish_reason="content_filter")], None, "content_filter", id="filtered"
        ),
        pytest.param(
            [
                mock_completion(reasoning="Hm", finish_reason="aborted"),
                mock_completion(reasoning="So", finish_reason="content_filter"),
            ],
            None,
            "content_filter",
            id="filtered-retry",
        ),
        pytest.param(
            [mock_completion("Hel", reasoning="Hm", finish_reason="aborted")], None, "aborted", id="text-flushed"
        ),
        pytest.param([mock_completion(reasoning="Hm", finish_reason="aborted")], "live", "aborted", id="live-profile"),
        pytest.param(
            [mock_completion(reasoning="Hm", finish_reason="aborted")] * 3, None, "aborted", id="attempts-exhausted"
        ),
        pytest.param(
            [mock_completion(reasoning="Hm", finish_reason="aborted"), mock_http_error(400)],
            None,
            "upstream_error",
            id="rejected-retry",
        ),
    ],
)
def test_stream_that_cannot_be_rescued_returns_explicit_error(deepseek, guard, dialect, mock_responses, profile, code):
    deepseek.enqueue_responses(*mock_responses)
    assert (guard.post_completion(dialect, stream=True, profile=profile).outcome, len(deepseek.requests)) == (
        code,
        len(mock_responses),
    )


def test_multiple_choices_are_never_rescued(deepseek, guard):
    deepseek.enqueue_responses(
        mock_raw_response(
            build_chat_chunk(reasoning_content="Hm"),
            build_chat_chunk(index=1, reasoning_content="So"),
            connection_fault="drop",
        )
    )
    assert (guard.post_completion(stream=True, n=2).outcome, len(deepseek.requests)) == ("incomplete_response", 1)


@parametrize_dialect
def test_text_is_flushed_after_preamble_timeout_while_upstream_is_idle(deepseek, start_proxy, dialect):
    guard = start_proxy(policy={"preamble": 0.3})
    deepseek.enqueue_responses(mock_completion("Hello", reasoning="Hm", finish_reason="stall"))
    started_at = time.monotonic()
    with guard.client.stream(
        "POST", guard.url + DIALECT_PATHS[dialect], json=build_request(dialect, stream=True, tools=True)
    ) as response:
        assert any("Hello" in line for line in response.iter_lines())
    assert time.monotonic() - started_at >= 0.29


def test_text_followed_by_tool_call_stays_buffered_past_preamble_timeout(deepseek, start_proxy):
    long_call = ToolUse(arguments=json.dumps({"city": "x" * 150}))
    deepseek.enqueue_responses(
        mock_completion("Stale", tool_calls=[long_call], finish_reason="aborted", chunk_delay=0.05),
        mock_completion("Fresh", tool_calls=[ToolUse()]),
    )
    response = start_proxy(policy={"preamble": 1}).post_completion(stream=True, tools=True)

    assert response.body == deepseek.responses[1]


@parametrize_dialect
def test_repeating_reasoning_is_cancelled_and_resampled(deepseek, guard, dialect):
    deepseek.enqueue_responses(mock_completion(reasoning=REPEATED_REASONING, finish_reason="stall"))
    response = SdkClients(guard.url).assemble_stream(dialect, build_request(dialect))

    assert (response.text, response.reasoning.endswith(REASONING), guard.last_record.attempts[0].verdict) == (
        TEXT,
        True,
        "repetition",
    )
    assert wait_until(lambda: deepseek.requests[0].client_disconnected)


@pytest.mark.parametrize(
    "limit",
    [
        {"policy": {"resample": 0}},
        {"policy": {"stream": "live"}},
        {"retry": {"attempts": 1}},
        {"retry": {"budget_per_second": 0}},
    ],
    ids=str,
)
def test_last_allowed_attempt_is_never_cancelled(deepseek, start_proxy, limit):
    deepseek.enqueue_responses(mock_completion("Done.", reasoning=REPEATED_REASONING))
    assert start_proxy(**limit).post_completion(stream=True).body == deepseek.responses[0]
