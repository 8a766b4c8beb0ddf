"""Retries do not amplify an outage, and a client never does worse than with a direct request."""

import socket
import threading
import time
from contextlib import suppress

import openai
import pytest

from finish_guard.retry.limiter import RetryThrottle
from finish_guard.simulator import mock_completion, mock_http_error
from tests.harness import build_request


def create_sdk_client(guard, **options):
    return openai.OpenAI(base_url=guard.url + "/v1", api_key="sk-test", **options).chat.completions


def test_sdk_retries_still_apply_to_dropped_connections(harness):
    body = b'{"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}'

    def drop_four_then_respond():
        with suppress(OSError):
            for response in [b""] * 4 + [b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)]:
                with listener.accept()[0] as connection:
                    while not connection.recv(65536).endswith(b"}"):
                        pass
                    connection.sendall(response)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=drop_four_then_respond, daemon=True).start()
        guard = harness.start_proxy(f"http://127.0.0.1:{listener.getsockname()[1]}")

        assert create_sdk_client(guard, max_retries=1).create(**build_request()).choices[0].message.content == "Hi"


@pytest.mark.parametrize(
    ("scenario", "expected_header"),
    [("drop", None), ("http_503,aborted*2", None), ("aborted", "false"), ("drop,length", "false"), ("empty", "false")],
)
def test_should_retry_is_false_only_if_direct_request_would_not_be_retried(guard, scenario, expected_header):
    assert guard.post_completion(scenario=scenario).headers.get("x-should-retry") == expected_header


@pytest.mark.parametrize(
    "mock_response",
    [mock_http_error(503), mock_completion(finish_reason="insufficient_system_resource")],
    ids=["503", "interrupted"],
)
def test_outage_throttles_retries_until_first_success(deepseek, guard, mock_response):
    deepseek.default_response = mock_response
    request_counts = []
    for _ in range(30):
        assert guard.post_completion().status == 503
        request_counts.append(len(deepseek.requests))
    assert (request_counts[0], request_counts[8], request_counts[29]) == (3, 13, 40)
    assert "outage" in {record.gave_up for record in guard.records}

    deepseek.enqueue_responses(mock_completion("Hi"), mock_response, mock_response, mock_completion("Hi"))
    assert [guard.post_completion().outcome for _ in range(2)] == ["ok", "ok"]


def test_fast_failures_among_many_active_attempts_are_not_an_outage():
    throttle = RetryThrottle()
    for _ in range(20):
        throttle.record_failure(is_first_attempt=False)

    assert (throttle.can_retry(in_flight=80), throttle.can_retry(in_flight=5)) == (True, False)


def test_429s_use_no_attempt_and_no_retry_budget(deepseek, start_proxy):
    proxy = start_proxy(retry={"budget_ratio": 0, "budget_per_second": 0.2})  # The budget allows two retries.
    deepseek.enqueue_responses(*[mock_http_error(429)] * 3, *[mock_http_error(503)] * 2)
    assert proxy.post_completion().outcome == "ok"
    assert (len(deepseek.requests), len(proxy.last_record.attempts)) == (6, 3)


@pytest.mark.parametrize("stream", [False, True])
def test_retry_after_beyond_client_timeout_is_relayed(deepseek, guard, stream):
    deepseek.default_response = mock_http_error(429, headers={"retry-after": "4"})
    with pytest.raises(openai.RateLimitError) as raised:
        create_sdk_client(guard, timeout=4, max_retries=0).create(**build_request(stream=stream))

    assert (raised.value.response.headers["retry-after"], guard.last_record.gave_up) == ("4", "concurrency_limit")


def test_original_error_is_relayed_when_retry_misses_headers_deadline(deepseek, start_proxy):
    guard = start_proxy(timeouts={"hold_json_headers": 1.5})
    deepseek.enqueue_responses(mock_http_error(503, "Busy."), mock_http_error(503, headers_delay=30))
    response = guard.post_completion()

    assert (response.status, b"Busy." in response.body, guard.last_record.gave_up) == (503, True, "header_hold")


def test_retry_with_200_headers_may_exceed_headers_deadline(deepseek, start_proxy):
    deepseek.enqueue_responses(mock_http_error(503), mock_completion("Hi", queue_delay=2))
    started_at = time.monotonic()

    assert start_proxy(timeouts={"hold_json_headers": 1.5}).post_completion().text == "Hi"
    assert time.monotonic() - started_at > 1.5


@pytest.mark.parametrize("status", [400, 500])
def test_a_moderation_error_is_relayed_and_never_resent(deepseek, guard, status):
    deepseek.enqueue_responses(mock_http_error(status, "Content Exists Risk"))
    assert (guard.post_completion().status, len(deepseek.requests)) == (status, 1)


def test_earlier_error_is_relayed_when_retry_error_body_stalls(deepseek, guard):
    deepseek.enqueue_responses(mock_http_error(500), mock_http_error(503, connection_fault="stall"))
    assert guard.post_completion(stream=True, headers={"x-stainless-read-timeout": "1"}).status == 500
