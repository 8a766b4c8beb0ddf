import json
import time
from types import SimpleNamespace

import pytest

from finish_guard.simulator import mock_completion, mock_http_error
from finish_guard.simulator.scenarios import TEXT
from tests.harness import DIALECT_PATHS, build_request


@pytest.fixture
def fallback_server(harness):
    return harness.start_simulator()


@pytest.fixture
def clock(monkeypatch):
    """A fake clock for the host selector, which advances only when a test sets `now`."""
    clock = SimpleNamespace(now=time.monotonic())
    monkeypatch.setattr("finish_guard.upstream.selector.monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def start_fallback_proxy(start_proxy, fallback_server):
    def start_fallback_proxy(retry=None, **fallback):
        fallbacks = [{"url": fallback_server.url, "api_key": "sk-spare", "proxy": "", **fallback}]
        return start_proxy(fallbacks=fallbacks, auth={"trust_network": True}, retry=retry or {})

    return start_fallback_proxy


@pytest.mark.parametrize("dialect", DIALECT_PATHS)
@pytest.mark.parametrize("stream", [False, True])
def test_failover_uses_fallback_key_and_model(deepseek, fallback_server, start_fallback_proxy, dialect, stream):
    request = build_request(dialect, stream=stream, prompt="西湖 \ud83d", seed=2**70, temperature=0.7)
    client_headers = {"authorization": "Bearer sk-own", "x-custom": "sk-own", "x-simulate": "busy"}
    guard = start_fallback_proxy(dialects=list(DIALECT_PATHS), models={"deepseek-flash": "flash-there"})
    response = guard.send_request("POST", DIALECT_PATHS[dialect] + "?key=sk-own", json.dumps(request), client_headers)

    assert (response.body, deepseek.requests[0].headers["authorization"]) == (
        fallback_server.responses[0],
        "Bearer sk-own",
    )
    [received] = fallback_server.requests
    assert (received.json, received.headers["authorization"]) == (request | {"model": "flash-there"}, "Bearer sk-spare")
    assert "sk-own" not in f"{received.headers} {received.path}"
    assert [attempt.upstream for attempt in guard.last_record.attempts] == ["primary", "fallback-1"]


@pytest.mark.parametrize("scenario", ["content_filter", "length", "empty", "http_401", "http_400"])
def test_request_specific_error_does_not_fail_over(fallback_server, start_fallback_proxy, scenario):
    assert (
        start_fallback_proxy().post_completion(scenario=scenario).status in (400, 401, 422),
        len(fallback_server.requests),
    ) == (True, 0)


def test_a_fallback_gets_only_its_configured_dialects_and_paths(fallback_server, start_fallback_proxy):
    guard = start_fallback_proxy(dialects=["fim"], paths={"fim": "/v2/completions"})

    assert guard.post_completion(scenario="busy").status == 503
    assert guard.post_completion("fim", scenario="busy").outcome == "ok"
    assert [request.path for request in fallback_server.requests] == ["/v2/completions"]


def test_fallback_401_is_reported_as_502(fallback_server, start_fallback_proxy):
    fallback_server.enqueue_responses(mock_http_error(401), mock_http_error(401))

    assert start_fallback_proxy().post_completion(scenario="busy,ok").outcome == "ok"
    response = start_fallback_proxy({"attempts": 2}, name="spare").post_completion(scenario="busy")
    assert (response.status, response.error["upstream_status"]) == (502, 401)
    assert "the fallback spare" in response.error["message"]


def test_a_failing_primary_is_ejected_and_probed_again(deepseek, start_fallback_proxy, clock):
    guard = start_fallback_proxy({"skip_after": 2, "skip_for": 1})
    deepseek.enqueue_responses(mock_http_error(503), mock_http_error(503))
    for _ in range(4):
        assert guard.post_completion().outcome == "ok"
    assert len(deepseek.requests) == 2

    clock.now += 1.5
    assert [guard.post_completion().outcome for _ in range(2)] == ["ok", "ok"]
    assert len(deepseek.requests) == 4


@pytest.mark.parametrize(
    "mock_response",
    [
        mock_http_error(429),
        mock_http_error(401),
        mock_completion("a", finish_reason="length"),
        mock_completion(finish_reason="content_filter"),
    ],
    ids=["429", "401", "truncated", "content-filter"],
)
def test_client_specific_error_does_not_eject_host(deepseek, start_fallback_proxy, mock_response):
    guard = start_fallback_proxy({"skip_after": 1})
    for count in (1, 2, 3):
        deepseek.enqueue_responses(mock_response)
        # A 429 briefly lowers the concurrency limit of its key, so a request with the same key would use the fallback.
        guard.post_completion(headers={"authorization": f"Bearer sk-{count}"})
        assert len(deepseek.requests) == count


def test_by_default_a_fallback_supports_only_chat_and_gets_no_deepseek_prefix(fallback_server, start_fallback_proxy):
    guard = start_fallback_proxy()
    assert [
        guard.post_completion(dialect_name, scenario="busy").status for dialect_name in ("fim", "messages", "responses")
    ] == [503] * 3

    guard = start_fallback_proxy(dialects=["chat", "messages"])
    for dialect, path in [("chat", "/beta/chat/completions"), ("messages", "/anthropic/v1/messages")]:
        assert (
            guard.send_request("POST", path, json.dumps(build_request(dialect)), {"x-simulate": "busy"}).outcome == "ok"
        )
    assert [request.path for request in fallback_server.requests] == ["/chat/completions", "/messages"]


def test_fallback_400_excludes_fallback_without_failing_request(fallback_server, start_fallback_proxy):
    fallback_server.enqueue_responses(mock_http_error(400, "Unknown field: thinking"))

    assert start_fallback_proxy({"attempts": 4}).post_completion(scenario="busy*2,ok").outcome == "ok"
    assert len(fallback_server.requests) == 1


def test_fallback_moderation_error_is_not_retried(deepseek, fallback_server, start_fallback_proxy):
    fallback_server.enqueue_responses(mock_http_error(400, "Content Exists Risk"))
    assert (start_fallback_proxy().post_completion(scenario="busy,ok").status, len(deepseek.requests)) == (400, 1)


def test_402_fails_over_and_excludes_primary(deepseek, fallback_server, start_fallback_proxy):
    fallback_server.enqueue_responses(mock_http_error(503))

    assert start_fallback_proxy().post_completion(scenario="http_402").outcome == "ok"
    assert (len(deepseek.requests), len(fallback_server.requests)) == (1, 2)


def test_fallback_continues_text_with_follow_up_message(deepseek, fallback_server, start_fallback_proxy):
    deepseek.enqueue_responses(mock_completion("The West Lake lies", finish_reason="aborted"))

    assert start_fallback_proxy().post_completion(stream=True, profile="resume").text == TEXT
    assert (fallback_server.requests[0].path, fallback_server.requests[0].messages[-1]["role"]) == (
        "/chat/completions",
        "user",
    )


@pytest.mark.parametrize(
    ("fallback_response", "status"),
    [(mock_http_error(400), 402), (mock_http_error(503), 402), (mock_completion("a", finish_reason="length"), 422)],
    ids=["400", "503", "truncated"],
)
def test_402_is_relayed_unless_fallback_returns_completion(
    fallback_server, start_fallback_proxy, fallback_response, status
):
    fallback_server.default_response = fallback_response
    assert start_fallback_proxy().post_completion(scenario="http_402").status == status


def test_recovered_fallback_is_used_after_ejection_expires(deepseek, fallback_server, start_fallback_proxy, clock):
    guard = start_fallback_proxy({"skip_for": 1})
    for _ in range(8):
        fallback_server.enqueue_responses(mock_http_error(503))
        assert guard.post_completion(scenario="http_503,ok").outcome == "ok"
        clock.now += 1.5

    assert (guard.post_completion(scenario="http_503").outcome, len(fallback_server.requests)) == ("ok", 9)


def test_retries_are_throttled_when_all_hosts_fail(deepseek, fallback_server, start_fallback_proxy, clock):
    deepseek.default_response = fallback_server.default_response = mock_http_error(503)
    guard = start_fallback_proxy()
    for _ in range(40):
        assert guard.post_completion().status == 503

    assert len(deepseek.requests) + len(fallback_server.requests) <= 60
