"""Overload, slow clients and shutdown."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from finish_guard.simulator import mock_completion
from tests import process
from tests.harness import DIALECT_PATHS, build_request, wait_until


@pytest.mark.parametrize("path", [DIALECT_PATHS["chat"], "/files"])
@pytest.mark.parametrize("body", [lambda: b"x" * 2000, lambda: iter([b"x" * 600] * 2)], ids=["declared", "chunked"])
def test_oversized_request_returns_413(start_proxy, path, body):
    response = start_proxy(server={"max_request_bytes": 1000}).send_request("POST", path, body())
    assert (response.status, response.outcome) == (413, "request_too_large")


@pytest.mark.parametrize("stream", [False, True])
def test_oversized_response_fails_without_retry(deepseek, start_proxy, stream):
    deepseek.enqueue_responses(mock_completion("word " * 1000))
    guard = start_proxy(server={"max_response_bytes": 3000})

    assert (guard.post_completion(stream=stream).outcome, len(deepseek.requests)) == ("response_too_large", 1)


@pytest.mark.parametrize(
    "limit",
    [
        pytest.param({"max_in_flight": 1}, id="max-in-flight"),
        pytest.param({"max_held_bytes": 30_000, "max_request_bytes": 30_000}, id="max-held-bytes"),
    ],
)
def test_overloaded_proxy_rejects_immediately_and_recovers(deepseek, start_proxy, limit):
    guard = start_proxy(server=limit)
    large_request = {"prompt": "x" * 16_000}
    deepseek.enqueue_responses(mock_completion("Hi", finish_reason="stall"))
    with guard.client.stream(
        "POST", guard.url + DIALECT_PATHS["chat"], json=build_request(stream=True, **large_request)
    ):
        response = guard.post_completion(**large_request)

        assert (response.status, response.outcome, response.headers["retry-after"]) == (503, "overloaded", "1")
        assert "x-should-retry" not in response.headers
        assert guard.send_request("GET", "/readyz").status == 200
    limiter = guard.server.app.resource_limiter
    wait_until(lambda: (limiter.in_flight, limiter.held_bytes) == (0, 0))
    assert guard.post_completion(**large_request).outcome == "ok"


def test_buffered_responses_count_toward_memory_limit(deepseek, start_proxy):
    deepseek.enqueue_responses(mock_completion("word " * 100))
    guard = start_proxy(server={"max_held_bytes": 3000, "max_request_bytes": 3000})
    assert guard.post_completion(stream=True, profile="buffered").outcome == "overloaded"


def send_raw_request(guard, data):
    with socket.create_connection(("127.0.0.1", guard.port), timeout=10) as client:
        client.sendall(data)
        return client.recv(65536)


@pytest.mark.parametrize(
    "path", [pytest.param(b"/chat/completions", id="completion"), pytest.param(b"/files", id="pass-through")]
)
def test_incomplete_request_body_returns_408(start_proxy, path):
    guard = start_proxy(timeouts={"client": 0.2})
    assert send_raw_request(guard, b"POST %b HTTP/1.1\r\nhost: guard\r\ncontent-length: 9\r\n\r\n{" % path).startswith(
        b"HTTP/1.1 408"
    )


def test_incomplete_or_oversized_request_headers_close_connection(start_proxy):
    guard = start_proxy(server={"keep_alive": 1})
    assert send_raw_request(guard, b"POST /chat/completions HTTP/1.1\r\nx-slow: ") == b""
    with suppress(ConnectionError):
        assert send_raw_request(guard, b"GET / HTTP/1.1\r\nx-long: " + b"x" * 600_000).startswith(b"HTTP/1.1 400")
    assert guard.post_completion().outcome == "ok"


@pytest.mark.slow
def test_sigterm_fails_readiness_drains_and_reports_shutting_down(deepseek):
    def post_completion(**request):
        with (
            suppress(httpx.RemoteProtocolError),
            client.stream("POST", DIALECT_PATHS["chat"], json=build_request(**request)) as response,
        ):
            received = [response.status_code, response.headers.get("x-should-retry"), ""]
            for text in response.iter_text():
                received[2] += text
        return received

    settings = {"FINISH_GUARD_SERVER__DRAIN": "3", "FINISH_GUARD_SERVER__LAME_DUCK": "2"}
    with (
        process.start_proxy_process(deepseek.url, **settings) as proxy,
        httpx.Client(base_url=proxy.url, trust_env=False, timeout=20) as client,
        ThreadPoolExecutor() as pool,
    ):
        futures = []
        for mock_response, stream in [
            (mock_completion("a " * 9, chunk_delay=0.1), True),
            (mock_completion("a", finish_reason="stall"), True),
            (mock_completion(queue_delay=60), False),
        ]:
            deepseek.enqueue_responses(mock_response)
            futures.append(pool.submit(post_completion, stream=stream))
            wait_until(lambda: len(deepseek.responses) == len(futures))
        proxy.send_signal(signal.SIGTERM)

        wait_until(lambda: client.get("/readyz").status_code == 503)
        assert client.get("/healthz").status_code == 200
        completed, truncated, queued = (future.result() for future in futures)
        assert completed[2].endswith("data: [DONE]\n\n")
        assert (truncated[0], "event: error" in truncated[2], "shutting_down" in truncated[2]) == (200, True, True)
        assert (queued[0], queued[1], "shutting_down" in queued[2]) == (503, None, True)
        assert proxy.wait(10) == 0
