"""Stream delivery to the client, and upstream cancellation when the client disconnects."""

import gzip
import json
import random
import socket
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finish_guard.simulator import ToolUse, mock_completion, mock_http_error, mock_raw_response
from tests.harness import DIALECT_PATHS, build_request, wait_until
from tests.offline import DONE_EVENT, build_chat_body, build_chat_chunk, encode_json_event, render_chunks

SHORT_TIMEOUTS = {"hold_stream_headers": 0.05, "hold_json_headers": 0.05, "heartbeat": 0.05}


def test_text_is_flushed_before_upstream_finishes(deepseek, guard):
    deepseek.enqueue_responses(mock_completion("Hello", finish_reason="stall"))
    with guard.client.stream("POST", guard.url + DIALECT_PATHS["chat"], json=build_request(stream=True)) as response:
        assert any("Hello" in line for line in response.iter_lines())
        assert response.headers["x-finish-guard-verdict"] == "pending"
        assert response.headers["x-accel-buffering"] == "no"


def test_error_after_output_sends_error_event_then_aborts(deepseek, guard):
    deepseek.enqueue_responses(
        mock_completion("Hel", tool_calls=[ToolUse()], finish_reason="aborted"), mock_completion("Hello")
    )
    response = guard.post_completion(stream=True, tools=True, profile="live", wait_for_abort=True)

    assert (response.status, response.text, response.outcome, response.aborted) == (200, "Hel", "aborted", True)
    assert "choices" not in response.events[-1]
    assert (len(deepseek.requests), guard.last_record.gave_up) == (1, "output_sent")


def test_auto_mode_buffers_json_to_allow_retry(deepseek, guard):
    deepseek.enqueue_responses(mock_completion('{"a"', finish_reason="aborted"), mock_completion('{"b": 1}'))
    assert guard.post_completion(stream=True, json_mode=True).text == '{"b": 1}'


def test_no_byte_of_a_discarded_attempt_reaches_the_client(deepseek, start_proxy):
    guard = start_proxy(retry={"budget_per_second": 1e6})
    finish_reasons = st.sampled_from(["aborted", "insufficient_system_resource", "error", "close", "drop", "garbage"])

    @settings(max_examples=60)
    @given(
        st.sampled_from(list(DIALECT_PATHS)),
        st.sampled_from(["non-streaming", "live", "buffered"]),
        st.lists(finish_reasons, max_size=2),
    )
    def check_response(dialect, mode, failures):
        text, tool_call = ("", ToolUse(arguments="")) if mode == "live" else ("DISCARDED", ToolUse())
        deepseek.reset()
        for finish_reason in failures:
            deepseek.enqueue_responses(
                mock_completion(
                    text,
                    reasoning=text,
                    tool_calls=[tool_call],
                    finish_reason=finish_reason,
                    headers={"x-attempt": "bad"},
                )
            )
        deepseek.enqueue_responses(mock_completion("Good"))
        response = guard.post_completion(
            dialect, stream=mode != "non-streaming", profile=None if mode == "non-streaming" else mode
        )

        assert (response.body, response.headers.get("x-attempt")) == (deepseek.responses[-1], None)

    check_response()


def test_slow_non_streaming_response_gets_blank_lines_and_late_error_is_not_json(deepseek, start_proxy):
    guard = start_proxy(timeouts=SHORT_TIMEOUTS)
    deepseek.enqueue_responses(
        mock_completion("Hello", headers_delay=0.3), mock_completion("Hel", finish_reason="length", headers_delay=0.3)
    )

    valid_response = guard.post_completion()
    failed_response = guard.post_completion()

    assert (valid_response.body[:1], valid_response.body.lstrip()) == (b"\n", deepseek.responses[0])
    assert (failed_response.status, failed_response.aborted, failed_response.outcome) == (
        200,
        False,
        "output_truncated",
    )
    assert failed_response.body.lstrip().startswith(b"finish-guard error: ")


def test_headers_are_sent_before_client_read_timeout(deepseek, guard):
    deepseek.enqueue_responses(mock_completion("Hello", headers_delay=0.4))
    response = guard.post_completion(headers={"x-stainless-read-timeout": "0.1"})

    assert (response.headers["x-finish-guard-verdict"], response.text) == ("pending", "Hello")


def test_an_http_error_after_the_200_becomes_an_upstream_error(deepseek, start_proxy):
    deepseek.enqueue_responses(mock_http_error(402, "Insufficient Balance", headers_delay=0.3))
    error = start_proxy(timeouts=SHORT_TIMEOUTS).post_completion(stream=True).error

    assert (error["code"], error["upstream_status"]) == ("upstream_error", 402)
    assert error["upstream_message"] == "Insufficient Balance"


def test_progressing_stream_has_no_total_timeout(deepseek, start_proxy):
    deepseek.enqueue_responses(mock_completion("word " * 25, chunk_delay=0.05))
    assert start_proxy(timeouts={"stall": 0.8, "non_stream": 0.1}).post_completion(stream=True).outcome == "ok"


@pytest.mark.parametrize("connection_fault", ["drop", "stall"])
def test_connection_failure_after_end_marker_is_ignored(deepseek, guard, connection_fault):
    deepseek.enqueue_responses(mock_completion("Hello", connection_fault=connection_fault))
    response = guard.post_completion(stream=True)

    assert (response.outcome, response.text) == ("ok", "Hello")


@pytest.mark.parametrize("stream", [False, True])
def test_content_filter_before_connection_drop_is_not_retried(deepseek, guard, stream):
    deepseek.enqueue_responses(mock_completion(finish_reason="content_filter", connection_fault="drop"))
    assert (guard.post_completion(stream=stream).outcome, len(deepseek.requests)) == ("content_filter", 1)


def test_unbounded_json_whitespace_is_cancelled_and_resampled(deepseek, guard):
    deepseek.enqueue_responses(mock_completion(["{", *[" " * 20] * 200], finish_reason="stall"), mock_completion("{}"))

    assert guard.post_completion(stream=True, json_mode=True).text == "{}"
    assert wait_until(lambda: deepseek.requests[0].client_disconnected)


def open_request(guard, request):
    payload = json.dumps(request).encode()
    client = socket.create_connection(("127.0.0.1", guard.port))
    client.sendall(
        b"POST /chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (len(payload), payload)
    )
    return client


@pytest.mark.parametrize(
    ("mock_response", "request_fields"),
    [
        pytest.param(mock_completion("Hi", headers_delay=60), {}, id="before-headers"),
        pytest.param(mock_completion("Hi", queue_delay=60), {}, id="queued"),
        pytest.param(mock_completion("Hi", queue_delay=60), {"stream": True}, id="queued-stream"),
        pytest.param(mock_completion("Hi", finish_reason="stall"), {"stream": True}, id="streaming"),
        pytest.param(mock_completion("Hi", finish_reason="stall"), {"stream": True, "json_mode": True}, id="buffering"),
    ],
)
def test_client_disconnect_cancels_upstream_request(deepseek, guard, mock_response, request_fields):
    deepseek.enqueue_responses(mock_response)
    with open_request(guard, build_request(**request_fields)):
        wait_until(lambda: deepseek.requests)
        time.sleep(0.05)

    assert wait_until(lambda: deepseek.requests[0].client_disconnected)
    assert (guard.last_record.verdict, len(deepseek.requests)) == ("client_left", 1)


def test_client_disconnect_during_backoff_cancels_retry(deepseek, guard):
    deepseek.enqueue_responses(mock_http_error(429, headers={"retry-after": "60"}))
    with open_request(guard, build_request()):
        wait_until(lambda: deepseek.responses)
        time.sleep(0.1)

    assert (guard.last_record.verdict, len(deepseek.requests)) == ("client_left", 1)


def test_slow_client_applies_backpressure_then_times_out(deepseek, start_proxy):
    guard = start_proxy(timeouts={"client": 1, "stall": 0.6})
    deepseek.enqueue_responses(mock_raw_response(*[build_chat_chunk(content="x" * 100_000)] * 1000))
    with open_request(guard, build_request(stream=True)):
        assert guard.last_record.verdict == "client_left"

    assert deepseek.requests[0].chunks_sent < 500


def test_gzip_response_is_decompressed(deepseek, guard):
    stream = build_chat_chunk(content="x" * 1_000_000) + build_chat_chunk("stop") + DONE_EVENT
    compressed = gzip.compress(stream[:500]) + gzip.compress(stream[500:])
    deepseek.enqueue_responses(mock_raw_response(compressed[:7], compressed[7:], headers={"content-encoding": "gzip"}))
    response = guard.post_completion(stream=True)

    assert (response.body, response.headers.get("content-encoding")) == (stream, None)


@pytest.mark.parametrize(
    ("compressed", "code"),
    [
        (gzip.compress(build_chat_body(("stop", {"content": "Hi"}))[0])[:-4], "incomplete_response"),
        (b"not gzip", "malformed_response"),
        (gzip.compress(b" " * 30_000_000), "response_too_large"),
    ],
    ids=["truncated", "invalid", "bomb"],
)
def test_invalid_gzip_response_returns_error(deepseek, start_proxy, compressed, code):
    deepseek.enqueue_responses(mock_raw_response(compressed, headers={"content-encoding": "gzip"}))
    assert (
        start_proxy(retry={"attempts": 1}, server={"max_response_bytes": 1_000_000}).post_completion().outcome == code
    )


def test_monitored_stream_does_not_retain_sent_bytes(deepseek, start_proxy):
    guard = start_proxy(policy={"enforce": False}, server={"max_held_bytes": 50_000, "max_request_bytes": 50_000})
    rng = random.Random(1)
    events = [
        encode_json_event({"choices": [{"delta": {"content": "a"}}], "pad": rng.randbytes(500).hex()})
        for _ in range(500)
    ]
    deepseek.enqueue_responses(mock_raw_response(*events, build_chat_chunk("stop"), DONE_EVENT))

    assert (guard.post_completion(stream=True).body, guard.last_record.verdict) == (deepseek.responses[0], "complete")


@pytest.mark.parametrize("dialect", DIALECT_PATHS)
def test_stream_with_byte_order_mark_is_relayed_unchanged(deepseek, guard, dialect):
    first, *rest = render_chunks(mock_completion("Hello"), dialect, stream=True)
    deepseek.enqueue_responses(mock_raw_response(b"\xef", b"\xbb\xbf" + first, *rest, chunk_delay=0.01))

    assert guard.post_completion(dialect, stream=True).body == deepseek.responses[0]
