"""Each error is worded so that the client retries, fails or compacts its context, as appropriate."""

import re
from dataclasses import replace
from typing import get_args

import pytest

from finish_guard.dialects.errors import OPENAI_ERROR_FORMAT, ClientAction, ClientError, get_client_action
from finish_guard.models.completion import Choice, Completion, FinishKind, TokenUsage
from finish_guard.models.errors import ERROR_SPECS, ErrorDetail, TruncationCause
from finish_guard.models.request import RequestParams
from finish_guard.simulator import ToolUse, mock_completion
from finish_guard.validation import truncation
from tests.harness import DIALECT_PATHS

LIVE_STREAM = {"stream": True, "profile": "live"}
PARAMS = RequestParams("deepseek-flash", stream=False, max_tokens=None, default_max_tokens=8192)
# The phrases that Cline, dsh, goose, Kimi Code, LiteLLM, opencode and pi search for in a message, or substrings of
# them.
CONTEXT_OVERFLOW_TRIGGERS = re.compile(
    r"context|too long|too many tokens|token count|input length|reduce the length|exceed|max_tokens", re.IGNORECASE
)
RETRY_TRIGGERS = re.compile(
    r"429|50[0234]|52[045]|rate.?limit|overloaded|unavailable|exhausted|terminated|timed? ?out|ended without"
    r"|(server|network|connection).?error|try (your request )?again|retry your request",
    re.IGNORECASE,
)


def format_message(detail):
    """Returns the client-facing message for `detail` after the proxy has stopped retrying."""
    error = ClientError(detail.to_error_object("id", 1), get_client_action(detail))
    return error.format_fields(OPENAI_ERROR_FORMAT, in_stream=True)["message"]


def assert_no_client_triggers(message):
    assert not CONTEXT_OVERFLOW_TRIGGERS.search(message)
    assert not RETRY_TRIGGERS.search(message)


@pytest.mark.parametrize("dialect", DIALECT_PATHS)
@pytest.mark.parametrize(("finish_reason", "code"), [("aborted", "aborted"), ("drop", "incomplete_response")])
def test_temporary_mid_stream_error_has_server_error_type(deepseek, guard, dialect, finish_reason, code):
    deepseek.enqueue_responses(mock_completion("It is", finish_reason=finish_reason, chunk_delay=0.02))
    error = guard.post_completion(dialect, **LIVE_STREAM).error

    assert (error["type"], error["code"]) == ("api_error" if dialect == "messages" else "server_error", code)
    assert error["message"].startswith(f"{code}: ") and "503" in error["message"]


@pytest.mark.parametrize("dialect", DIALECT_PATHS)
@pytest.mark.parametrize("finish_reason", ["length", "content_filter"])
def test_permanent_mid_stream_error_has_invalid_request_type(deepseek, guard, dialect, finish_reason):
    deepseek.enqueue_responses(mock_completion("It is", finish_reason=finish_reason, chunk_delay=0.02))
    error = guard.post_completion(dialect, **LIVE_STREAM).error

    assert error["type"] == "invalid_request_error"
    assert "server error" not in error["message"]


def test_invalid_output_is_retryable_only_if_proxy_could_not_resample(deepseek, start_proxy):
    guard = start_proxy(policy={"hand_over": []})
    deepseek.default_response = mock_completion(
        "One moment.", reasoning="Hm.", tool_calls=[ToolUse("unknown")], chunk_delay=0.02
    )

    assert guard.post_completion(tools=True, **LIVE_STREAM).error["type"] == "server_error"
    assert guard.post_completion(tools=True, stream=True).error["type"] == "invalid_request_error"
    assert len(deepseek.requests) == 1 + 2


@pytest.mark.parametrize(("finish_reason", "status"), [("aborted", 503), ("length", 422)])
def test_http_error_keeps_incomplete_completion_type(deepseek, guard, finish_reason, status):
    deepseek.default_response = mock_completion("It is", finish_reason=finish_reason)
    response = guard.post_completion()

    assert (response.status, response.error["type"]) == (status, "incomplete_completion")


@pytest.mark.parametrize(
    ("dialect", "phrase"),
    [("chat", "context_length_exceeded"), ("responses", "maximum context length"), ("messages", "prompt is too long")],
)
def test_full_context_maps_to_dialect_overflow_error(deepseek, guard, dialect, phrase):
    deepseek.enqueue_responses(mock_completion("It is", finish_reason="length"))
    response = guard.post_completion(dialect, prompt="word " * 20_000, token_limit=4096)

    assert (response.status, response.error["type"]) == (400, "invalid_request_error")
    assert (response.error["code"], response.error["cause"]) == ("output_truncated", "context")
    assert phrase in response.error["message"]


@pytest.mark.parametrize(
    ("finish_reason", "prompt", "code"),
    [
        ("aborted", "Hi", "server_error"),
        ("content_filter", "Hi", "invalid_prompt"),
        ("length", "word " * 20_000, "context_length_exceeded"),
    ],
    ids=["temporary", "final", "context"],
)
def test_failed_responses_stream_ends_with_response_failed_event(deepseek, guard, finish_reason, prompt, code):
    deepseek.enqueue_responses(mock_completion("It is", finish_reason=finish_reason, chunk_delay=0.02))
    response = guard.post_completion("responses", prompt=prompt, token_limit=4096, **LIVE_STREAM)
    created, *_, error, failed = response.events

    assert (error["type"], failed["type"], failed["response"]["status"]) == ("error", "response.failed", "failed")
    assert failed["response"]["id"] == created["response"]["id"]
    assert failed["response"]["error"] == {"code": code, "message": error["message"]}
    assert [event["sequence_number"] for event in response.events] == list(range(len(response.events)))
    assert b"response.completed" not in response.body


@pytest.mark.parametrize(
    ("dialect", "error_type"), [("chat", "context_length_exceeded"), ("messages", "invalid_request_error")]
)
def test_mid_stream_context_overflow_keeps_its_code(deepseek, guard, dialect, error_type):
    deepseek.enqueue_responses(mock_completion("It is", finish_reason="length", chunk_delay=0.02))
    error = guard.post_completion(dialect, prompt="word " * 20_000, token_limit=4096, **LIVE_STREAM).error

    assert (error["type"], error["code"], error["cause"]) == (error_type, "output_truncated", "context")


def test_configured_status_overrides_profile_status(deepseek, start_proxy):
    deepseek.default_response = mock_completion("It is", finish_reason="content_filter")

    assert start_proxy().post_completion(profile="codex").status == 400
    assert start_proxy(statuses={"content_filter": 451}).post_completion(profile="codex").status == 451


def test_chat_error_event_starts_with_data_and_is_not_a_chunk(deepseek, guard):
    deepseek.enqueue_responses(mock_completion("It is", finish_reason="length", chunk_delay=0.02))
    response = guard.post_completion(**LIVE_STREAM)

    assert re.search(rb'\n\ndata: \{"error":.*\nevent: error\n\n', response.body)
    assert response.events[-1] == {"error": response.error, "id": {}}


@pytest.mark.parametrize("dialect", DIALECT_PATHS)
def test_failed_stream_ends_with_plain_text_message(deepseek, guard, dialect):
    deepseek.enqueue_responses(mock_completion("It is", finish_reason="length", chunk_delay=0.02))
    response = guard.post_completion(dialect, **LIVE_STREAM)

    assert response.body.decode().endswith(f"\n\ndata: {response.error['message']}\n\n")


@pytest.mark.parametrize("code", sorted(ERROR_SPECS.keys() - {"request_timeout"}))  # A request_timeout is retryable.
def test_message_has_retry_triggers_only_when_retryable(code):
    detail = ErrorDetail(code)
    assert not CONTEXT_OVERFLOW_TRIGGERS.search(format_message(detail))
    assert bool(RETRY_TRIGGERS.search(format_message(detail))) == (get_client_action(detail) is ClientAction.RETRY)


@pytest.mark.parametrize("dialect", DIALECT_PATHS)
def test_truncation_and_filter_messages_have_no_client_triggers(guard, dialect):
    """These messages contain token counts, and hints about probes and profiles."""
    for scenario, max_tokens in [
        ("content_filter", None),
        *(("length", limit) for limit in (None, 1, 429, 500, 1502, 352400)),
    ]:
        assert_no_client_triggers(
            guard.post_completion(dialect, token_limit=max_tokens, scenario=scenario).error["message"]
        )


@pytest.mark.parametrize("cause", sorted(set(get_args(TruncationCause)) - {"context"}))
@pytest.mark.parametrize(
    "params",
    [PARAMS, replace(PARAMS, max_tokens=500), replace(PARAMS, max_completion_tokens=500)],
    ids=["no-limit", "max-tokens", "max-completion-tokens"],
)
def test_other_truncation_causes_have_no_overflow_triggers(monkeypatch, cause, params):
    monkeypatch.setattr(truncation, "_find_cause", lambda *_: cause)
    completion = Completion(choices={0: Choice()}, token_usage=TokenUsage(completion=500, reasoning=429))
    assert_no_client_triggers(format_message(truncation.build_truncation_error(params, completion, FinishKind.LENGTH)))


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ("max_tokens=256", "max tokens=256"),
        ("after 500 tokens", "after 0.5K tokens"),
        ("after 65029 tokens", "after 65K tokens"),
        ("after 524288 tokens", "after 0.52M tokens"),
        ("resume ended in HTTP 503", "resume ended in HTTP 503"),
        ("at /code500", "at /code500"),
        ("500" * 200, "500" * 200),
    ],
    ids=lambda value: value[:24],
)
def test_only_counts_containing_http_status_are_rounded(description, expected):
    assert f": {expected}. " in format_message(ErrorDetail("output_truncated", description))


@pytest.mark.parametrize("name", ["max_tokens", "500", "code-429", "524288"])
def test_schema_path_is_not_rewritten(deepseek, guard, name):
    schema = {"type": "object", "properties": {name: {"type": "integer"}}}
    deepseek.default_response = mock_completion(f'{{"{name}": "many"}}')
    error = guard.post_completion(
        "responses", text={"format": {"type": "json_schema", "name": "limits", "schema": schema}}
    ).error

    assert f" at #/properties/{name}/type" in error["message"]


def test_profile_name_is_not_rewritten(start_proxy):
    guard = start_proxy(profiles={"max_tokens-500": {"length": "allow"}})

    assert "max_tokens-500" in guard.post_completion(profile="unknown").error["message"]
