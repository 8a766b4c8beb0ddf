import json

import pytest

from finish_guard.simulator import ToolUse, mock_completion, mock_raw_response
from tests.harness import DIALECT_PATHS, build_request


def test_url_and_header_profiles_are_combined(deepseek, start_proxy):
    guard = start_proxy(profiles={"once": {"resample": 0}}, policy={"draft": True})
    body = json.dumps(build_request(stream=True)).encode()
    deepseek.enqueue_responses(
        mock_completion("Hel", finish_reason="length"),
        mock_completion(),
        mock_completion("Hel", finish_reason="length"),
    )

    allowed = guard.send_request("POST", "/p/buffered,allow-length/v1/chat/completions", body)
    assert (allowed.body_without_verdict, allowed.headers["x-finish-guard-verdict"]) == (
        deepseek.responses[0],
        "allowed",
    )
    assert (
        guard.send_request("POST", "/p/live/v1/chat/completions", body, {"x-finish-guard-profile": "once"}).error[
            "attempts"
        ]
        == 1
    )
    assert guard.post_completion(profile="once, buffered").error["draft"] == "Hel"


@pytest.mark.parametrize("name", ["nonsense", "allow-length"])
def test_unknown_or_forbidden_profile_error_lists_valid_profiles(deepseek, start_proxy, name):
    response = start_proxy(auth={"profiles": ["live", "buffered"]}).post_completion(profile=name)

    assert (response.status, response.outcome, len(deepseek.requests)) == (400, "unknown_profile", 0)
    assert "valid: buffered, live)" in response.error["message"]


@pytest.mark.parametrize("dialect", DIALECT_PATHS)
@pytest.mark.parametrize("stream", [False, True])
def test_monitor_mode_validates_without_changing_responses(deepseek, start_proxy, dialect, stream):
    guard = start_proxy(policy={"enforce": False, "stream": "buffered"})
    for mock_response, verdict in [
        (mock_completion("Hello"), "complete"),
        (mock_completion("Hel", tool_calls=[ToolUse()], finish_reason="aborted"), "aborted"),
        (mock_completion("Hel", finish_reason="length"), "output_truncated"),
        (mock_raw_response(b"data: oops\n\n", b"data: more\n\n"), "malformed_response"),
        (mock_raw_response(b"busy", status=503), "http_error"),
    ]:
        deepseek.reset()
        deepseek.enqueue_responses(mock_response)
        response = guard.post_completion(dialect, stream=stream)

        assert (response.status, response.aborted, response.body) == (
            mock_response.status,
            False,
            deepseek.responses[-1],
        )
        assert (guard.last_record.verdict, guard.last_record.enforced, len(deepseek.requests)) == (verdict, False, 1)


def test_monitor_mode_forwards_dropped_connection(deepseek, start_proxy):
    deepseek.enqueue_responses(mock_completion("Hel", finish_reason="drop"))
    response = start_proxy(policy={"enforce": False}).post_completion(stream=True)

    assert (response.body, response.aborted) == (deepseek.responses[0], True)


@pytest.mark.parametrize(
    ("mock_response", "request_fields", "would_have"),
    [
        pytest.param(mock_completion("Hel", finish_reason="aborted"), {}, ("tried_again", "retry"), id="retry"),
        pytest.param(
            mock_completion(reasoning="Hm", finish_reason="aborted"),
            {"stream": True},
            ("tried_again", "rescue"),
            id="rescue",
        ),
        pytest.param(
            mock_completion("Hel", tool_calls=[ToolUse()], finish_reason="aborted"),
            {"stream": True, "tools": True},
            ("tried_again", "retry"),
            id="retry-buffered-tool-call",
        ),
        pytest.param(mock_completion(), {"stream": True}, ("tried_again", "correct"), id="correct"),
        pytest.param(
            mock_completion("Hel", tool_calls=[ToolUse("rm")]), {"stream": True}, ("handed_over", None), id="hand-over"
        ),
        pytest.param(
            mock_completion("Hel", finish_reason="aborted"), {"stream": True}, ("refused", None), id="text-flushed"
        ),
        pytest.param(mock_completion("Hel", finish_reason="length"), {}, ("refused", None), id="truncated"),
    ],
)
def test_monitor_mode_records_action_it_would_take(deepseek, start_proxy, mock_response, request_fields, would_have):
    guard = start_proxy(policy={"enforce": False})
    deepseek.enqueue_responses(mock_response)
    guard.post_completion(**request_fields)

    assert (guard.last_record.would_have, guard.last_record.would_step) == would_have
