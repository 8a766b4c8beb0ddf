"""Requests that wait for the upstream's concurrency limit, through real sockets."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

from finish_guard.simulator import mock_completion, mock_http_error, mock_raw_response
from finish_guard.simulator.scenarios import TEXT
from tests.harness import DIALECT_PATHS, build_request, wait_until

parametrize_stream = pytest.mark.parametrize("stream", [False, True], ids=["json", "stream"])


@pytest.fixture
def open_request():
    """Sends a request without reading its response. Closing the connection disconnects the client."""
    connections = []

    def open_request(proxy, prompt="Hi", headers=None, **fields):
        connection = HTTPConnection("127.0.0.1", proxy.port, timeout=10)
        connections.append(connection)
        body = json.dumps(build_request(prompt=prompt, **fields))
        connection.request("POST", DIALECT_PATHS["chat"], body, {"authorization": "Bearer sk-a", **(headers or {})})
        return connection

    yield open_request
    for connection in connections:
        connection.close()


@pytest.fixture
def fill_limit(deepseek, open_request):
    """Sets a limit of 1, and uses it until the returned connection is closed."""

    def fill_limit(proxy):
        deepseek.concurrency.limit = 1
        connection = open_request(proxy, "blocker", {"x-simulate": "stall"})
        wait_until(lambda: deepseek.concurrency.in_flight == 1)
        return connection

    return fill_limit


@pytest.fixture
def queue_request(open_request):
    def queue_request(proxy, *arguments, **fields):
        expected_depth = count_queued(proxy) + 1
        connection = open_request(proxy, *arguments, **fields)
        wait_until(lambda: count_queued(proxy) == expected_depth)
        return connection

    return queue_request


def get_snapshots(proxy):
    return proxy.server.app._hosts[0].concurrency_limiters.get_snapshots()


def count_queued(proxy):
    return sum(snapshot.queue_depth for snapshot in get_snapshots(proxy))


def wait_until_released(proxy):
    wait_until(lambda: not any(snapshot.in_flight or snapshot.queue_depth for snapshot in get_snapshots(proxy)))


def record_accepted_prompts(simulator):
    prompts = []

    def build_response(request):
        prompts.append(request.messages[0]["content"])
        return mock_completion(TEXT)

    simulator.default_response = build_response
    return prompts


def read_text(connection):
    response = connection.getresponse()
    assert response.status == 200
    return json.load(response)["choices"][0]["message"]["content"]


def create_sdk_client(proxy, **options):
    return openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="sk-a", max_retries=0, **options)


def run_job(proxies, request_count, **fields):
    def post_completion(index):
        return proxies[index % len(proxies)].post_completion(**fields).text

    with ThreadPoolExecutor(request_count) as executor:
        return list(executor.map(post_completion, range(request_count)))


@parametrize_stream
@pytest.mark.parametrize("is_stated", [True, False], ids=["stated", "unstated"])
def test_burst_finishes_without_using_attempts(deepseek, start_proxy, stream, is_stated):
    deepseek.concurrency.limit = 5
    deepseek.concurrency.is_stated = is_stated
    deepseek.default_response = mock_completion(TEXT, headers_delay=0.15)
    proxy = start_proxy(retry={"attempts": 1})
    assert run_job([proxy], 20, stream=stream) == [TEXT] * 20
    wait_until(lambda: len(proxy.records) == 20)
    assert {len(record.attempts) for record in proxy.records} == {1}
    assert 0 < sum(record.rate_limit_count for record in proxy.records) == deepseek.concurrency.rejection_count < 30
    assert max(record.queue_seconds for record in proxy.records) > 0.15
    wait_until_released(proxy)


def test_replicas_share_one_limit(deepseek, start_proxy):
    deepseek.concurrency.limit = 6
    deepseek.default_response = mock_completion(TEXT, headers_delay=0.1)
    assert run_job([start_proxy() for _ in range(3)], 24) == [TEXT] * 24
    assert deepseek.concurrency.rejection_count < 48


def test_max_concurrency_prevents_every_429(deepseek, start_proxy):
    deepseek.concurrency.limit = 3
    deepseek.default_response = mock_completion(TEXT, headers_delay=0.05)
    assert run_job([start_proxy(upstream={"max_concurrency": 3})], 12) == [TEXT] * 12
    assert deepseek.concurrency.rejection_count == 0


def test_apps_are_scheduled_round_robin_and_batch_requests_start_last(deepseek, start_proxy, fill_limit, queue_request):
    proxy = start_proxy(upstream={"max_concurrency": 1})
    blocker = fill_limit(proxy)
    prompts = record_accepted_prompts(deepseek)
    connections = [queue_request(proxy, "job", {"x-finish-guard-profile": "batch"})]
    for prompt in ["a1", "a2", "a3", "b1", "b2"]:
        connections.append(queue_request(proxy, prompt, {"x-finish-guard-client": prompt[0]}))
    blocker.close()
    assert [read_text(connection) for connection in connections] == [TEXT] * 6
    assert prompts == ["a1", "b1", "a2", "b2", "a3", "job"]


def test_retry_keeps_its_queue_priority(deepseek, start_proxy, fill_limit, queue_request):
    proxy = start_proxy(upstream={"max_concurrency": 1})
    blocker = fill_limit(proxy)
    deepseek.enqueue_responses(mock_http_error(503), mock_completion(TEXT, headers_delay=0.1))
    connections = [queue_request(proxy, prompt) for prompt in ["retried", "second", "third", "fourth"]]
    blocker.close()
    assert [read_text(connection) for connection in connections] == [TEXT] * 4
    prompts = [request.messages[0]["content"] for request in deepseek.requests]
    assert prompts == ["blocker", "retried", "second", "retried", "third", "fourth"]


def test_queue_delays_no_other_key_or_model(guard, fill_limit, queue_request, open_request):
    fill_limit(guard)
    queue_request(guard)
    assert read_text(open_request(guard, headers={"authorization": "Bearer sk-b"})) == TEXT
    assert read_text(open_request(guard, model="deepseek-pro")) == TEXT
    wait_until(lambda: len(guard.records) == 2)
    assert [record.queue_seconds for record in guard.records] == [0, 0]


def test_disconnected_client_leaves_the_queue(deepseek, guard, fill_limit, queue_request):
    blocker = fill_limit(guard)
    prompts = record_accepted_prompts(deepseek)
    queue_request(guard, "disconnected").close()
    wait_until(lambda: guard.records)
    assert count_queued(guard) == 0
    remaining = queue_request(guard, "remaining")
    blocker.close()
    assert read_text(remaining) == TEXT
    assert prompts == ["remaining"]
    wait_until_released(guard)


def test_queued_bodies_count_toward_max_held_bytes(start_proxy, fill_limit, queue_request):
    proxy = start_proxy(server={"max_held_bytes": 250_000, "max_request_bytes": 200_000})
    fill_limit(proxy)
    prompt = "word " * 30_000
    queued = queue_request(proxy, prompt)
    assert proxy.post_completion(prompt=prompt).outcome == "overloaded"
    queued.close()
    wait_until(lambda: proxy.server.app.resource_limiter.held_bytes < len(prompt))


@parametrize_stream
def test_sdk_gets_the_upstreams_429_before_its_timeout(guard, fill_limit, stream):
    fill_limit(guard)
    started_at = time.monotonic()
    with create_sdk_client(guard, timeout=1) as client, pytest.raises(openai.RateLimitError, match="limit of 1 based"):
        client.chat.completions.create(**build_request(stream=stream))
    assert time.monotonic() - started_at > 0.7
    assert wait_until(lambda: guard.records)[0].gave_up == "concurrency_limit"


@parametrize_stream
def test_wait_ends_at_headers_deadline(start_proxy, fill_limit, open_request, stream):
    proxy = start_proxy(timeouts={"hold_stream_headers" if stream else "hold_json_headers": 0.3})
    fill_limit(proxy)
    assert open_request(proxy, stream=stream).getresponse().status == 429


def test_wait_behind_max_concurrency_names_that_setting(start_proxy, fill_limit, open_request):
    proxy = start_proxy(upstream={"max_concurrency": 1}, timeouts={"hold_json_headers": 0.2})
    fill_limit(proxy)
    response = open_request(proxy).getresponse()
    assert response.status == 503
    assert "upstream.max_concurrency" in json.load(response)["error"]["message"]


@parametrize_stream
def test_batch_request_is_kept_alive_past_the_sdks_timeout(guard, fill_limit, stream):
    def create_completion():
        with create_sdk_client(guard, timeout=0.6, default_headers={"x-finish-guard-profile": "batch"}) as client:
            completion = client.chat.completions.create(**build_request(stream=stream))
            if stream:
                return "".join(choice.delta.content or "" for chunk in completion for choice in chunk.choices)
            return completion.choices[0].message.content

    with ThreadPoolExecutor() as executor, closing(fill_limit(guard)):
        result = executor.submit(create_completion)
        wait_until(lambda: count_queued(guard))
        time.sleep(1.3)
    assert result.result() == TEXT


@parametrize_stream
def test_batch_request_fails_explicitly_at_its_deadline(start_proxy, fill_limit, stream):
    timeouts = {"hold_stream_headers": 0.1, "hold_json_headers": 0.1}
    proxy = start_proxy(profiles={"nightly": {"queue": "batch", "deadline": 0.4}}, timeouts=timeouts)
    fill_limit(proxy)
    response = proxy.post_completion(profile="nightly", stream=stream, headers={"authorization": "Bearer sk-a"})
    assert (response.status, response.outcome) == (200, "upstream_error")
    assert wait_until(lambda: proxy.records)[0].gave_up == "concurrency_limit"


def test_retry_after_delays_other_requests_too(deepseek, guard, open_request):
    deepseek.enqueue_responses(mock_http_error(429, headers={"retry-after": "0.6"}))
    started_at = time.monotonic()
    rejected = open_request(guard)
    wait_until(lambda: get_snapshots(guard))
    assert read_text(open_request(guard)) == TEXT
    assert time.monotonic() - started_at >= 0.6
    assert read_text(rejected) == TEXT
    assert len(deepseek.requests) == 3


def test_retry_after_beyond_the_wait_fails_other_requests_at_once(deepseek, start_proxy):
    proxy = start_proxy(timeouts={"hold_json_headers": 20})
    deepseek.enqueue_responses(mock_http_error(429, headers={"retry-after": "40"}))
    assert proxy.post_completion().status == 429
    response = proxy.post_completion()
    assert (response.status, response.headers["retry-after"]) == (429, "40")
    assert proxy.last_record.queue_seconds == 0
    assert len(deepseek.requests) == 1


def test_429_of_another_request_has_only_the_headers_of_the_limit(deepseek, start_proxy):
    proxy = start_proxy(timeouts={"hold_json_headers": 20})
    headers = {"retry-after": "40", "x-ratelimit-remaining-requests": "0", "x-ds-trace-id": "trace-1"}
    deepseek.enqueue_responses(mock_http_error(429, headers=headers))
    own_headers = proxy.post_completion().headers
    other_headers = proxy.post_completion().headers
    assert {name: own_headers.get(name) for name in headers} == headers
    assert {name: other_headers.get(name) for name in headers} == headers | {"x-ds-trace-id": None}


def test_client_keeps_its_own_retries_after_a_queued_429(deepseek, guard):
    deepseek.enqueue_responses(mock_http_error(429))
    deepseek.default_response = mock_completion(finish_reason="insufficient_system_resource")
    response = guard.post_completion()
    assert response.outcome == "insufficient_system_resource"
    assert "x-should-retry" not in response.headers


def test_retry_after_delay_is_logged_as_queue_time(deepseek, guard):
    deepseek.enqueue_responses(mock_http_error(429, headers={"retry-after": "0.3"}))
    assert guard.post_completion().text == TEXT
    assert guard.last_record.queue_seconds >= 0.25


def test_exhausted_quota_is_relayed_and_sets_no_limit(deepseek, guard):
    body = b'{"error":{"message":"You exceeded your current quota.","code":"insufficient_quota"}}'
    deepseek.enqueue_responses(mock_raw_response(body, status=429))
    response = guard.post_completion(profile="batch")
    assert (response.status, response.body) == (429, body)
    assert len(deepseek.requests) == 1
    assert get_snapshots(guard) == []


@pytest.fixture
def fallback(harness):
    return harness.start_simulator()


@pytest.fixture
def proxy_with_fallback(start_proxy, fallback):
    fallbacks = [{"url": fallback.url, "api_key": "sk-fallback", "proxy": ""}]
    return start_proxy(fallbacks=fallbacks, auth={"trust_network": True})


def test_fallback_takes_the_overflow(deepseek, fallback, proxy_with_fallback, fill_limit, open_request):
    blocker = fill_limit(proxy_with_fallback)
    for _ in range(10):
        assert read_text(open_request(proxy_with_fallback)) == TEXT
    assert len(fallback.requests) == 10
    assert deepseek.concurrency.rejection_count < 10
    blocker.close()
    wait_until_released(proxy_with_fallback)
    assert read_text(open_request(proxy_with_fallback)) == TEXT
    assert len(fallback.requests) == 10


def test_full_fallback_does_not_keep_requests_from_the_primary(deepseek, fallback, proxy_with_fallback):
    deepseek.concurrency.limit = 4
    deepseek.default_response = mock_completion(TEXT, headers_delay=0.1)
    fallback.concurrency.limit = 0
    assert run_job([proxy_with_fallback], 24) == [TEXT] * 24
    wait_until_released(proxy_with_fallback)


def test_draining_ends_the_wait_and_lets_started_requests_finish(deepseek, start_proxy, open_request, queue_request):
    proxy = start_proxy(server={"drain": 30})
    deepseek.concurrency.limit = 1
    deepseek.enqueue_responses(mock_completion(TEXT, headers_delay=1))
    started = open_request(proxy)
    wait_until(lambda: deepseek.concurrency.in_flight)
    queued = queue_request(proxy)
    proxy.server.should_exit = True
    response = queued.getresponse()
    assert (response.status, json.load(response)["error"]["code"]) == (503, "shutting_down")
    assert read_text(started) == TEXT


@pytest.mark.parametrize("scenario", ["drop", "garbage", "http_400", "http_503", "empty", "length", "stall"])
@parametrize_stream
def test_failed_request_releases_its_permit(start_proxy, scenario, stream):
    timeouts = {"stall": 0.1, "queue": 0.1} if stream else {"non_stream": 0.1}
    proxy = start_proxy(upstream={"max_concurrency": 1}, timeouts=timeouts if scenario == "stall" else {})
    assert proxy.post_completion(scenario=scenario, stream=stream).status
    wait_until(lambda: proxy.records)
    assert get_snapshots(proxy) == []
