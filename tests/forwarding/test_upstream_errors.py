"""HTTP errors, retries, and upstreams that cannot be reached."""

import socket

import pytest

from finish_guard.simulator import mock_completion, mock_http_error, mock_raw_response


@pytest.mark.parametrize("status", [400, 401, 402, 408, 413, 422, 500, 502, 503, 504, 524, 529])
@pytest.mark.parametrize("stream", [False, True])
def test_http_error_is_relayed_unchanged(deepseek, guard, status, stream):
    headers = {"retry-after": "0", "content-type": "text/html", "x-should-retry": "true", "set-cookie": "a=b"}
    deepseek.enqueue_responses(
        *(mock_raw_response(b"<p>No %d</p>" % number, status=status, headers=headers) for number in (1, 2, 3))
    )
    response = guard.post_completion(stream=stream)

    attempt_count = 3 if status == 408 or status >= 500 else 1
    assert (response.status, response.body, len(deepseek.requests)) == (
        status,
        b"<p>No %d</p>" % attempt_count,
        attempt_count,
    )
    assert (response.headers["retry-after"], response.headers["content-type"]) == ("0", "text/html")
    assert (response.headers["x-should-retry"], response.headers.get("set-cookie")) == ("true", None)


def test_retry_after_is_honored_unless_it_exceeds_deadline(deepseek, guard):
    deepseek.enqueue_responses(
        mock_http_error(429, headers={"retry-after": "0.3"}),
        mock_completion("Hi"),
        mock_http_error(429, headers={"retry-after": "9999"}),
    )

    assert guard.post_completion().text == "Hi"
    record = guard.last_record
    assert record.attempts[0].started_at - record.started_at >= 0.29
    assert (guard.post_completion().status, guard.last_record.gave_up) == (429, "deadline")


def test_retry_budget_is_shared_across_requests(deepseek, start_proxy):
    guard = start_proxy(retry={"budget_per_second": 0})
    for _ in range(20):
        assert guard.post_completion(scenario="aborted").status == 503

    assert (len(deepseek.requests), guard.last_record.gave_up) == (24, "budget")


def test_redirect_is_not_followed_and_location_is_stripped(deepseek, guard):
    deepseek.enqueue_responses(mock_raw_response(status=307, headers={"location": deepseek.url + "/chat/completions"}))
    response = guard.post_completion()

    assert (response.status, response.headers.get("location"), len(deepseek.requests)) == (307, None, 1)


def test_error_status_can_be_overridden(start_proxy):
    assert start_proxy(statuses={"aborted": 424}).post_completion(scenario="aborted").status == 424


def test_refused_connection_returns_upstream_unreachable(harness):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        guard = harness.start_proxy(f"http://127.0.0.1:{unused_socket.getsockname()[1]}")
        error = guard.post_completion().error

    assert (error["code"], error["attempts"]) == ("upstream_unreachable", 3)
    assert guard.last_record.attempts[0].transport_error == "connect"
