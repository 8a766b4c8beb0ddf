"""`policy.hand_over` delivers an unrecoverable completion to a client that handles it itself."""

import pytest

from finish_guard.simulator import ToolUse, mock_completion, mock_http_error, mock_raw_response
from tests.harness import build_request
from tests.offline import DONE_EVENT, build_chat_chunk, encode_json_event

TRUNCATED_TEXT = mock_completion("The West Lake lies", finish_reason="length", completion_tokens=100)
INVALID_RESPONSES = {
    "cut_text": TRUNCATED_TEXT,
    "cut_call": mock_completion(tool_calls=[ToolUse(arguments='{"ci')], finish_reason="length", completion_tokens=100),
    "empty_output": mock_completion(),
    "unknown_tool": mock_completion(tool_calls=[ToolUse("rm")]),
    "bad_arguments": mock_completion(tool_calls=[ToolUse(arguments="{}")]),
}


@pytest.mark.parametrize("name", INVALID_RESPONSES)
@pytest.mark.parametrize("stream", [False, True])
def test_only_configured_kind_is_handed_over_after_recovery_attempt(deepseek, start_proxy, name, stream):
    deepseek.default_response = INVALID_RESPONSES[name]
    response = start_proxy(policy={"hand_over": [name]}).post_completion(stream=stream, tools=True, token_limit=100)

    assert (response.body_without_verdict, response.headers["x-finish-guard-verdict"]) == (
        deepseek.responses[-1],
        "allowed",
    )
    assert len(deepseek.requests) == (1 if name.startswith("cut") else 2)
    others = [kind for kind in INVALID_RESPONSES if kind != name]
    assert (
        start_proxy(policy={"hand_over": others}).post_completion(stream=stream, tools=True, token_limit=100).status
        == 422
    )


def test_completion_is_handed_over_if_its_correction_does_not_fit_in_memory(deepseek, start_proxy):
    guard = start_proxy(server={"max_held_bytes": 150_000, "max_request_bytes": 110_000, "max_response_bytes": 10_000})
    deepseek.default_response = INVALID_RESPONSES["unknown_tool"]
    response = guard.post_completion(prompt="x " * 50_000, tools=True)

    assert response.headers["x-finish-guard-verdict"] == "allowed"
    assert [response.body] == list(deepseek.responses)


@pytest.mark.parametrize("stream", [False, True])
def test_failed_continuation_hands_over_original_truncated_response(deepseek, start_proxy, stream):
    guard = start_proxy(policy={"hand_over": ["cut_text"], "length": "continue"})
    deepseek.enqueue_responses(TRUNCATED_TEXT, mock_http_error(400), mock_http_error(400))

    assert (guard.post_completion(stream=stream, token_limit=100).body_without_verdict, guard.last_record.verdict) == (
        deepseek.responses[0],
        "allowed",
    )
    assert [guard.last_record.get_token_fate(attempt) for attempt in guard.last_record.attempts] == [
        "delivered",
        "discarded",
        "discarded",
    ]


@pytest.mark.parametrize(
    ("responses", "code"),
    [
        pytest.param(
            [TRUNCATED_TEXT, mock_completion(" Lake lies in", finish_reason="content_filter")],
            "content_filter",
            id="content-filter",
        ),
        pytest.param(
            [TRUNCATED_TEXT, mock_completion(" Lake lies in", finish_reason="drop")],
            "output_truncated",
            id="more-text-sent",
        ),  # More text was sent after the truncation.
    ],
)
def test_filtered_or_outdated_completion_is_not_handed_over(deepseek, start_proxy, responses, code):
    deepseek.enqueue_responses(*responses)
    assert (
        start_proxy(policy={"hand_over": ["cut_text"], "length": "continue"})
        .post_completion(stream=True, token_limit=100)
        .outcome
        == code
    )


@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
@pytest.mark.parametrize("stream", [False, True])
def test_misreported_truncation_is_not_handed_over(deepseek, start_proxy, dialect, stream):
    guard = start_proxy(policy={"hand_over": ["cut_text", "cut_call", "full_context"]})
    for misreported in (
        mock_completion("The West", completion_tokens=100),
        mock_completion(tool_calls=[ToolUse()], completion_tokens=100),
    ):
        deepseek.enqueue_responses(misreported)
        assert guard.post_completion(dialect, stream=stream, tools=True, token_limit=100).outcome == "output_truncated"


def test_truncation_in_native_finish_reason_is_not_handed_over(deepseek, start_proxy):
    last = encode_json_event(
        {"id": "x", "choices": [{"delta": {}, "finish_reason": "stop", "native_finish_reason": "length"}]}
    )
    deepseek.enqueue_responses(mock_raw_response(build_chat_chunk(content="The West"), last, DONE_EVENT))
    assert start_proxy(policy={"hand_over": ["cut_text"]}).post_completion(stream=True).outcome == "output_truncated"


parametrize_dialect = pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
UNKNOWN_TOOL_CALL = ToolUse("rm", id="a")
MISSING_ARGUMENT_CALL = ToolUse(arguments="{}", id="b")


def build_tool_fields(dialect, *, strict, after_tool):
    [tool] = build_request(dialect, tools=True)["tools"]
    tool.get("function", tool)["strict"] = strict
    result = {
        "chat": {"role": "tool", "tool_call_id": "a", "content": "Sent"},
        "messages": {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Sent"}]},
        "responses": {"type": "function_call_output", "call_id": "a", "output": "Sent"},
    }[dialect]
    return {"tools": [tool]} | ({"input" if dialect == "responses" else "messages": [result]} if after_tool else {})


@parametrize_dialect
@pytest.mark.parametrize("stream", [False, True])
def test_default_policy_hands_over_only_complete_responses(deepseek, start_proxy, dialect, stream):
    guard = start_proxy()
    strict_proxy = start_proxy(policy={"hand_over": []})
    for mock_response, strict, after_tool, is_delivered in [
        (mock_completion(tool_calls=[UNKNOWN_TOOL_CALL]), True, False, True),
        (mock_completion(tool_calls=[MISSING_ARGUMENT_CALL]), False, False, True),
        (mock_completion(tool_calls=[UNKNOWN_TOOL_CALL, MISSING_ARGUMENT_CALL]), False, False, True),
        (mock_completion(), False, True, True),
        (mock_completion(), False, False, False),
        (mock_completion(tool_calls=[MISSING_ARGUMENT_CALL]), True, False, False),
        (mock_completion(tool_calls=[UNKNOWN_TOOL_CALL, MISSING_ARGUMENT_CALL]), True, False, False),
        (mock_completion(tool_calls=[UNKNOWN_TOOL_CALL, ToolUse(arguments='{"city": 1}')]), True, False, False),
        (mock_completion(tool_calls=[ToolUse("rm", '{"path": "/t')]), False, False, False),
        (mock_completion(tool_calls=[ToolUse("")]), False, False, False),
        (
            mock_completion(tool_calls=[ToolUse(arguments="")]),
            False,
            False,
            dialect == "messages",
        ),  # In this dialect, empty arguments are rendered as {}.
        (mock_completion(tool_calls=[UNKNOWN_TOOL_CALL, ToolUse(arguments='{"city": "Ha')]), False, False, False),
        (mock_completion('<｜DSML｜invoke name="rm">'), False, True, False),
        *[
            (mock_completion(tool_calls=[UNKNOWN_TOOL_CALL], finish_reason=finish_reason), False, False, False)
            for finish_reason in ("length", "content_filter", "new", "close")
        ],
        (mock_completion(finish_reason="length"), False, True, False),
    ]:
        deepseek.default_response = mock_response
        request = build_tool_fields(dialect, strict=strict, after_tool=after_tool)
        response = guard.post_completion(dialect, stream=stream, **request)

        assert (mock_response, response.outcome == "ok") == (mock_response, is_delivered)
        if is_delivered:
            assert (response.body_without_verdict, response.headers["x-finish-guard-verdict"]) == (
                deepseek.responses[-1],
                "allowed",
            )
            assert [attempt.step for attempt in guard.last_record.attempts] == ["first", "correct"]
            assert strict_proxy.post_completion(dialect, stream=stream, **request).status == 422


@parametrize_dialect
@pytest.mark.parametrize(
    "correction",
    [
        mock_completion(reasoning="So", finish_reason="length"),
        mock_completion(reasoning="So", tool_calls=[ToolUse(arguments='{"ci')]),
        mock_http_error(402),
    ],
    ids=["truncated", "invalid-json", "http-error"],
)
def test_failed_correction_hands_over_original_response(deepseek, guard, dialect, correction):
    deepseek.enqueue_responses(mock_completion(reasoning="Hm", tool_calls=[UNKNOWN_TOOL_CALL]), correction)

    assert guard.post_completion(dialect, stream=True, tools=True).body_without_verdict == deepseek.responses[0]
    assert guard.last_record.verdict == "allowed"


@pytest.mark.parametrize(
    ("tool_choice", "tool_call", "outcome"),
    [
        pytest.param(
            {"type": "function", "function": {"name": "get_weather"}}, ToolUse("Get_Weather"), "ok", id="inexact-name"
        ),
        pytest.param(
            {"type": "function", "function": {"name": "get_time"}}, ToolUse(), "invalid_tool_call", id="other-tool"
        ),
        pytest.param("none", UNKNOWN_TOOL_CALL, "invalid_tool_call", id="tool-choice-none"),
    ],
)
def test_required_tool_with_inexact_name_is_treated_as_unknown_tool(deepseek, guard, tool_choice, tool_call, outcome):
    deepseek.default_response = mock_completion(tool_calls=[tool_call])
    assert guard.post_completion(tools=True, tool_choice=tool_choice).outcome == outcome


@pytest.mark.parametrize(
    "correction",
    [
        mock_completion(reasoning="So " * 20, finish_reason="length", chunk_delay=0.02),
        mock_completion(),
        mock_http_error(400, "Content Exists Risk"),
    ],
    ids=["exceeds buffer timeout", "empty", "moderated"],
)
@pytest.mark.parametrize("profile", [None, "chat", "buffered"])
def test_original_tool_call_is_delivered_after_any_correction_failure(deepseek, start_proxy, correction, profile):
    guard = start_proxy(policy={"hold": 0.1})
    deepseek.enqueue_responses(mock_completion("One moment.", tool_calls=[UNKNOWN_TOOL_CALL]))
    deepseek.default_response = correction
    response = guard.post_completion(
        stream=True, profile=profile, **build_tool_fields("chat", strict=False, after_tool=True)
    )

    assert (response.body_without_verdict, guard.last_record.verdict) == (deepseek.responses[0], "allowed")


@pytest.mark.parametrize("stream", [False, True])
def test_queued_correction_stops_at_deadline(deepseek, start_proxy, monkeypatch, stream):
    monkeypatch.setattr("finish_guard.retry.handover._MIN_CORRECTION_TIMEOUT_SECONDS", 0)
    guard = start_proxy(policy={"hold": 0.2})
    deepseek.enqueue_responses(mock_completion(tool_calls=[UNKNOWN_TOOL_CALL]), mock_completion("Hi", queue_delay=60))

    assert (guard.post_completion(stream=stream, tools=True).body_without_verdict, guard.last_record.gave_up) == (
        deepseek.responses[0],
        "deadline",
    )


def test_empty_output_after_invalid_tool_call_is_not_handed_over(deepseek, guard):
    deepseek.enqueue_responses(mock_completion(tool_calls=[ToolUse(arguments='{"ci')]), mock_completion())
    assert guard.post_completion(**build_tool_fields("chat", strict=False, after_tool=True)).outcome == "empty_output"


def test_handed_over_merged_response_reports_total_usage(deepseek, guard):
    deepseek.enqueue_responses(
        mock_completion(reasoning="Hm", finish_reason="aborted"),
        mock_completion(tool_calls=[UNKNOWN_TOOL_CALL]),
        mock_completion("So", finish_reason="length", completion_tokens=999),
    )
    metadata = guard.post_completion(stream=True, tools=True).events[-1]["finish_guard"]

    assert (metadata["attempts"], metadata["usage"]["completion_tokens"] > 999) == (3, True)
