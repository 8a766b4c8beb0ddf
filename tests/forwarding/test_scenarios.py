"""Runs one table of faults against every dialect, streaming and non-streaming."""

import pytest

from finish_guard.dialects import DIALECTS
from finish_guard.simulator.scenarios import SCENARIOS
from finish_guard.streaming.stream_parser import StreamParser
from finish_guard.validation.checks.text import is_complete_json
from tests.harness import DIALECT_PATHS

TOOLS = {"tools": True}
JSON = {"json_mode": True}
# For each scenario: the error code, the HTTP status, the attempt count, and the required request fields.
FAULTS = {
    "length": ("output_truncated", 422, 1, {}),
    "length_reasoning": ("output_truncated", 422, 1, {}),
    "length_context": ("output_truncated", 400, 1, {}),
    "length_ceiling": ("output_truncated", 422, 1, {}),
    "masked_length": ("output_truncated", 422, 1, {"token_limit": 999}),
    "loop": ("output_truncated", 422, 1, {}),
    "content_filter": ("content_filter", 422, 1, {}),
    "late_filter": ("content_filter", 422, 1, {}),
    "insufficient_system_resource": ("insufficient_system_resource", 503, 3, {}),
    "busy": ("insufficient_system_resource", 503, 3, {}),
    "aborted": ("aborted", 503, 3, {}),
    "unknown_reason": ("unknown_finish_reason", 502, 1, {}),
    "no_reason": ("incomplete_response", 502, 3, {}),
    "drop": ("incomplete_response", 502, 3, {}),
    "blank_body": ("incomplete_response", 502, 3, {}),
    "garbage": ("malformed_response", 502, 3, {}),
    "error": ("upstream_error", 502, 3, {}),
    "queue_error": ("upstream_error", 502, 3, {}),
    "empty": ("empty_output", 422, 2, {"token_limit": 999}),
    "blank_json": ("empty_output", 422, 2, JSON),
    "bad_json": ("invalid_json", 422, 2, JSON),
    "cut_tool_call": ("invalid_tool_call", 422, 2, TOOLS),
    "bare_tool_call": ("invalid_tool_call", 422, 2, TOOLS),
    "unknown_tool": ("invalid_tool_call", 422, 2, TOOLS),
    "missing_tool_call": ("invalid_tool_call", 422, 2, TOOLS),
    "tool_markup": ("invalid_tool_call", 422, 2, TOOLS),
    "call_in_text": ("invalid_tool_call", 422, 2, TOOLS),
    "control_token": ("leaked_markup", 422, 2, {}),
    "only_thinking": ("leaked_markup", 422, 2, {}),
}

parametrize_dialect = pytest.mark.parametrize("dialect", DIALECT_PATHS)
parametrize_stream = pytest.mark.parametrize("stream", [False, True], ids=["non-streaming", "streaming"])


def get_dialect_faults(dialect):
    for scenario, (code, status, attempt_count, request_fields) in FAULTS.items():
        is_unsupported = (dialect == "fim" and request_fields) or (dialect, scenario) == (
            "responses",
            "missing_tool_call",
        )
        if not is_unsupported:
            yield scenario, code, status, attempt_count, request_fields


def test_every_simulator_scenario_is_covered():
    tested_elsewhere = {"ok", "slow", "queued", "no_done", "stall", "wrong_json", "reasoning_loop", "no_tool_call"}
    assert {name for name in SCENARIOS if not name.startswith("http_")} == set(FAULTS) | tested_elsewhere


@parametrize_dialect
@parametrize_stream
def test_buffered_error_returns_its_status_and_no_output(deepseek, start_proxy, dialect, stream):
    guard = start_proxy(policy={"stream": "buffered", "hand_over": []})
    for scenario, code, status, attempt_count, request_fields in get_dialect_faults(dialect):
        guard.post_completion(dialect)  # A success prevents the consecutive errors from triggering the retry throttle.
        deepseek.requests.clear()
        response = guard.post_completion(dialect, scenario=scenario, stream=stream, **request_fields)

        assert (scenario, response.outcome, response.status, len(deepseek.requests)) == (
            scenario,
            code,
            status,
            attempt_count,
        )
        assert response.error["message"].startswith(f"{code}: ")
        assert response.error["request_id"] == response.headers["x-request-id"]
        assert response.error["attempts"] == int(response.headers["x-finish-guard-attempts"]) == attempt_count
        assert response.headers["x-finish-guard-verdict"] == code
        assert response.headers.get("x-should-retry") == (None if scenario == "drop" else "false")
        assert b"Lake" not in response.body


@parametrize_dialect
def test_streamed_error_sends_no_complete_tool_call_or_terminal_event(start_proxy, dialect):
    guard = start_proxy(policy={"stream": "live", "hand_over": []})
    for scenario, code, _, _, request_fields in get_dialect_faults(dialect):
        response = guard.post_completion(dialect, scenario=scenario, stream=True, **request_fields)

        assert (scenario, response.outcome) == (scenario, code)
        bytes_before_error = response.body.partition(b'"error":{')[0] if response.status == 200 else b""
        parser = StreamParser(DIALECTS[dialect].create_parser())
        parser.parse_chunk(bytes_before_error)
        assert not any(
            is_complete_json(tool_call.arguments or b"{}")
            for tool_call in parser.completion.get_or_create_choice().tool_calls.values()
        ), scenario
        for terminal_marker in (b"[DONE]", b'finish_reason":"', b"message_delta", b"response.completed"):
            assert terminal_marker not in bytes_before_error, scenario


@parametrize_dialect
@parametrize_stream
def test_retried_error_leaves_response_unchanged(deepseek, start_proxy, dialect, stream):
    guard = start_proxy(policy={"stream": "buffered"})
    for scenario, _, _, attempt_count, request_fields in get_dialect_faults(dialect):
        if attempt_count > 1:
            response = guard.post_completion(
                dialect, scenario=f"{scenario}*{attempt_count - 1},ok", stream=stream, **request_fields
            )

            assert (scenario, response.body) == (scenario, deepseek.responses[-1])
            assert response.headers["x-finish-guard-attempts"] == str(attempt_count)
            assert response.headers["x-finish-guard-verdict"] == "complete"


@parametrize_dialect
@parametrize_stream
@pytest.mark.parametrize("mode", ["live", "buffered", "auto"])
def test_valid_response_arrives_byte_for_byte(deepseek, start_proxy, dialect, stream, mode):
    guard = start_proxy(policy={"stream": mode})
    for request_fields in [{}] if dialect == "fim" else [{}, TOOLS, JSON]:
        response = guard.post_completion(dialect, stream=stream, **request_fields)

        assert (response.status, response.aborted, response.body) == (200, False, deepseek.responses[-1])
        assert response.headers["x-ds-trace-id"]


@parametrize_dialect
def test_stream_without_end_marker_is_incomplete(guard, dialect):
    assert guard.post_completion(dialect, scenario="no_done", stream=True).outcome == "incomplete_response"


@parametrize_dialect
@parametrize_stream
def test_keep_alives_do_not_reset_timeouts(deepseek, start_proxy, dialect, stream):
    guard = start_proxy(
        timeouts={"stall": 0.25, "non_stream": 0.25}, retry={"attempts": 2}, policy={"stream": "buffered"}
    )
    response = guard.post_completion(dialect, scenario="stall", stream=stream)

    assert (response.status, response.outcome, len(deepseek.requests)) == (504, "upstream_timeout", 2 if stream else 1)


@parametrize_dialect
def test_start_events_do_not_prevent_retry(deepseek, guard, dialect):
    response = guard.post_completion(dialect, scenario="busy*2,ok", stream=True, profile="live")

    assert (response.body, len(deepseek.requests)) == (deepseek.responses[-1], 3)
