"""The status page attributes a problem to the right party: the upstream, a queue, a gateway or one app."""

import socketserver
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import openai
import pytest

from finish_guard.observability.status import waiting
from finish_guard.observability.summary.descriptions import describe_error
from finish_guard.observability.summary.outcomes import ErrorKey
from finish_guard.simulator import mock_completion, mock_http_error, mock_raw_response
from finish_guard.simulator.concurrency_limit import ConcurrencyLimit
from tests.harness import DIALECT_PATHS, build_request, wait_until
from tests.observability.observers import MetricsSnapshot, fetch_status_page, open_request

WEB = {"x-finish-guard-client": "web"}
BILLING = {"x-finish-guard-client": "billing"}
GATEWAY = {"x-forwarded-for": "127.0.0.1"}
SILENT_RESPONSES = {
    "no_headers": mock_completion("Hi", headers_delay=60),
    "headers_only": mock_raw_response(b"", chunk_delay=60),
}


@pytest.fixture
def short_thresholds(monkeypatch):
    monkeypatch.setattr(waiting, "MIN_SILENCE_SECONDS", 0.3)
    monkeypatch.setattr(waiting, "MIN_OVERDUE_SECONDS", 0.1)


@pytest.fixture
def open_requests():
    """Returns a function that opens `count` requests, which stay open until the test ends."""
    with ExitStack() as connections:
        yield lambda guard, count, **request: [
            connections.enter_context(open_request(guard, **request)) for _ in range(count)
        ]


def wait_for_page(guard, expected_text, **query):
    def fetch_matching_page():
        page = fetch_status_page(guard, **query)
        return page if expected_text in page.text else None

    return wait_until(fetch_matching_page)


def post_with_idle_timeout(guard, seconds, headers):
    """Disconnects after `seconds` without a byte, as a gateway does. Returns whether the response arrived."""
    try:
        timeout = httpx.Timeout(30, read=seconds)
        guard.client.post(guard.url + DIALECT_PATHS["chat"], json=build_request(), headers=headers, timeout=timeout)
    except httpx.ReadTimeout:
        return False
    return True


def post_three_with_idle_timeout(guard, seconds, headers, interval=0):
    with ThreadPoolExecutor() as pool:
        futures = []
        for _ in range(3):
            futures.append(pool.submit(post_with_idle_timeout, guard, seconds, headers))
            time.sleep(interval)
    return [future.result() for future in futures]


@pytest.mark.parametrize("stream", [False, True], ids=["non_streaming", "streaming"])
@pytest.mark.parametrize("silence", SILENT_RESPONSES)
def test_silent_upstream_raises_an_alarm(deepseek, guard, short_thresholds, open_requests, silence, stream):
    guard.post_completion()
    deepseek.default_response = SILENT_RESPONSES[silence]
    open_requests(guard, 20, stream=stream)
    page = wait_for_page(guard, "20 requests have received nothing, not even a keep-alive")

    assert page.is_alarm
    assert page.headline == "The upstream is not responding"
    assert "In progress: 20 with no data from the upstream yet" in page.text


def test_silence_for_one_app_names_that_app(deepseek, guard, short_thresholds, open_requests):
    deepseek.enqueue_responses(*[SILENT_RESPONSES["no_headers"]] * 3)
    open_requests(guard, 3, headers=WEB)
    wait_until(lambda: len(deepseek.requests) == 3)
    open_requests(guard, 1, headers=BILLING | {"x-simulate": "stall"})
    expected_headline = "The upstream is not responding to requests from web"

    app_page = wait_for_page(guard, expected_headline, app="web")
    assert app_page.is_alarm
    assert "In progress: 3 with no data" in app_page.text
    assert fetch_status_page(guard).headline == expected_headline
    assert not fetch_status_page(guard, app="billing").is_alarm


def test_streams_with_only_keep_alives_are_in_the_upstream_queue(deepseek, guard, short_thresholds, open_requests):
    deepseek.default_response = mock_completion("Hi", queue_delay=60)
    open_requests(guard, 5, stream=True, headers=WEB)
    wait_for_page(guard, "5 requests from web are in the upstream’s queue")
    time.sleep(waiting.MIN_SILENCE_SECONDS)
    page = fetch_status_page(guard)

    assert not page.is_alarm
    assert "In progress: 5 in the upstream’s queue" in page.text


def test_requests_in_progress_are_listed_until_they_end(guard, open_requests):
    connections = open_requests(guard, 25, stream=True, headers={"x-simulate": "stall"})
    wait_for_page(guard, "In progress: 25 being generated, the longest for")
    for connection in connections:
        connection.close()

    assert "In progress" not in fetch_status_page(guard, request_count=25).text


@pytest.mark.parametrize("silence", SILENT_RESPONSES)
def test_client_timeout_on_a_silent_upstream_is_attributed_to_the_upstream(deepseek, guard, silence):
    deepseek.default_response = SILENT_RESPONSES[silence]
    post_three_with_idle_timeout(guard, 1, WEB, interval=0.2)
    page = fetch_status_page(guard, request_count=3)

    assert page.headline == "Requests from web are failing: the upstream sent nothing before the client disconnected"
    assert "hold_json_headers" not in page.text


@pytest.mark.parametrize(
    ("headers", "interval", "subject"),
    [
        pytest.param(GATEWAY, 0, "A gateway’s timeout", id="forwarded_header"),
        pytest.param({}, 0.2, "A timeout in a gateway or in the app", id="no_forwarded_header"),
    ],
)
def test_constant_disconnect_time_names_a_setting_that_prevents_it(deepseek, start_proxy, headers, interval, subject):
    deepseek.default_response = mock_completion("Hi", queue_delay=1.4)
    guard = start_proxy()
    assert post_three_with_idle_timeout(guard, 1, WEB | headers, interval) == [False] * 3
    page = fetch_status_page(guard, request_count=3)

    assert page.headline == f"{subject} is closing requests from web after 1 s"
    assert "are failing" not in page.text
    settings = tomllib.loads(page.snippets[0])
    assert "hold_json_headers" in settings["timeouts"]
    assert post_with_idle_timeout(start_proxy(**settings), 1, WEB | headers)


def test_simultaneous_disconnects_without_a_gateway_are_not_an_idle_timeout(deepseek, guard):
    deepseek.default_response = mock_completion("Hi", queue_delay=60)
    post_three_with_idle_timeout(guard, 1, WEB)

    assert "hold_json_headers" not in fetch_status_page(guard, request_count=3).text


def test_connection_that_closes_without_a_byte_is_counted_as_failed(harness):
    with socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler) as closing_server:
        threading.Thread(target=closing_server.serve_forever, args=(0.02,), daemon=True).start()
        guard = harness.start_proxy(f"http://127.0.0.1:{closing_server.server_address[1]}")
        guard.post_completion()
        closing_server.shutdown()
    page = fetch_status_page(guard, request_count=1)

    assert page.headline == "1 request failed"
    assert page.tiles == {"Failed": 1}


def test_failures_of_one_app_name_that_app(guard):
    guard.post_completion(headers=BILLING)
    guard.post_completion(scenario="length", headers={"x-finish-guard-client": "digest"})
    for _ in range(3):
        guard.post_completion(scenario="http_401", headers=WEB)
    expected_headline = f"Requests from web are failing: {describe_error(ErrorKey('http_error', 'HTTP 401'))}"

    assert fetch_status_page(guard, request_count=5).headline == expected_headline
    assert fetch_status_page(guard, app="web").headline == expected_headline
    assert fetch_status_page(guard, app="billing").headline == "No bad completions"


def test_failures_of_a_small_app_are_not_hidden_by_a_large_app(guard):
    for _ in range(3):
        guard.post_completion(scenario="http_402", headers=BILLING)
        for _ in range(10):
            guard.post_completion(headers=WEB)
    page = fetch_status_page(guard, request_count=33)

    assert page.is_alarm
    assert page.headline.startswith("Requests from billing are failing")


def test_error_that_two_apps_share_raises_one_alarm(guard):
    for headers in [WEB] * 4 + [BILLING] * 3:
        guard.post_completion(scenario="http_402", headers=headers)
    page = fetch_status_page(guard, request_count=7)

    assert page.headline.startswith("Requests from web and billing are failing")
    assert page.text.count("are failing") == 1


def test_sdk_resends_are_counted_separately(deepseek, start_proxy):
    guard = start_proxy(retry={"attempts": 1})
    deepseek.default_response = mock_http_error(503, headers={"retry-after-ms": "1", "x-should-retry": "true"})
    with (
        openai.OpenAI(base_url=f"{guard.url}/v1", api_key="unused", max_retries=2) as client,
        pytest.raises(openai.InternalServerError),
    ):
        client.chat.completions.create(**build_request())
    page = fetch_status_page(guard, request_count=3)

    assert [record.client_retry_count for record in guard.records] == [0, 1, 2]
    assert page.headline == "1 request failed"
    assert page.tiles == {"Failed": 1}
    assert "That excludes 2 resends by a client’s SDK." in page.text
    assert MetricsSnapshot(guard).sum_samples("client_retries_total") == 2


@pytest.mark.parametrize("value", ["-1", "many", "1e999", "nan", "9" * 5000], ids=lambda value: value[:5])
def test_invalid_retry_count_header_is_ignored(guard, value):
    assert guard.post_completion(headers={"x-stainless-retry-count": value}).outcome == "ok"
    assert guard.last_record.client_retry_count == 0


def test_learned_concurrency_limit_is_shown_and_exported(deepseek, guard, open_requests):
    deepseek.concurrency = ConcurrencyLimit(2)
    guard.post_completion()
    open_requests(guard, 2, stream=True, headers=BILLING | {"x-simulate": "stall"})
    wait_for_page(guard, "2 being generated")
    connections = open_requests(guard, 3, headers=WEB)

    # The limiter periodically probes a limit of 3, so a single reading could see that value.
    wait_for_page(guard, "The concurrency limit is delaying 3 requests from web")
    wait_for_page(guard, "The upstream (primary) allows 2 concurrent requests for deepseek-flash.")
    wait_for_page(guard, "a low balance causes this limit")
    wait_for_page(guard, "3 in this proxy’s concurrency queue")
    assert "concurrency limit" not in fetch_status_page(guard, app="billing").text
    labels = {"upstream": "primary", "model": "deepseek-flash"}
    wait_until(lambda: MetricsSnapshot(guard).sum_samples("concurrency_limit", **labels) == 2)
    wait_until(lambda: MetricsSnapshot(guard).sum_samples("queue_depth", **labels) == 3)

    for connection in connections:
        connection.close()
    page = fetch_status_page(guard, request_count=4)
    metrics = MetricsSnapshot(guard)

    assert "proxy_queue" in [record.disconnect_phase for record in guard.records]
    assert "The concurrency limit delayed 3" in page.text
    assert metrics.sum_samples("queue_seconds_count") == 3
    assert metrics.sum_samples("rate_limits_total") == sum(record.rate_limit_count for record in guard.records) > 0


def test_configured_concurrency_limit_is_not_attributed_to_the_upstream(start_proxy, open_requests):
    guard = start_proxy(upstream={"max_concurrency": 1})
    open_requests(guard, 2, stream=True, headers={"x-simulate": "stall"})
    page = wait_for_page(guard, "The concurrency limit is delaying 1 request")

    assert "The setting max_concurrency allows 1 concurrent request" in page.text
    assert "balance" not in page.text
