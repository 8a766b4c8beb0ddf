"""A web page on one of auth.origins can call the proxy. Other origins get no CORS headers from it."""

import pytest

from finish_guard.simulator import mock_completion
from tests.harness import DIALECT_PATHS
from tests.upstream.raw_server import RawServer, create_static_handler

ORIGIN = "https://app.example"
UPSTREAM = {"api_key": "sk-held-9876"}
AUTH = {"trust_network": True, "origins": ["https://App.example/"]}


def send_preflight(guard, origin=ORIGIN):
    headers = {
        "origin": origin,
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization, content-type, x-stainless-os",
        "access-control-request-private-network": "true",
    }
    return guard.send_request("OPTIONS", DIALECT_PATHS["chat"], headers=headers)


def get_cors_header_names(response):
    return [name for name in response.headers if name.startswith("access-control-")]


@pytest.mark.parametrize("auth", [{}, {"client_keys": {"app": "key-of-app"}}], ids=["trusted network", "client keys"])
def test_a_preflight_needs_no_key_and_no_upstream_request(deepseek, start_proxy, auth):
    response = send_preflight(start_proxy(upstream=UPSTREAM, auth=AUTH | auth))

    assert response.status == 200
    assert response.headers["access-control-allow-origin"] == ORIGIN
    assert response.headers["access-control-allow-headers"] == "authorization, content-type, x-stainless-os"
    assert response.headers["access-control-allow-private-network"] == "true"
    assert "POST" in response.headers["access-control-allow-methods"]
    assert not deepseek.requests


@pytest.mark.parametrize(
    ("options", "finish_reason", "expected_outcome"),
    [
        pytest.param({}, "stop", "ok", id="success"),
        pytest.param({"stream": True}, "stop", "ok", id="stream"),
        pytest.param({}, "length", "output_truncated", id="error"),
        pytest.param({"stream": True}, "length", "output_truncated", id="stream error"),
        pytest.param({"profile": "missing"}, "stop", "unknown_profile", id="rejected request"),
    ],
)
def test_allowed_origin_can_read_responses_and_proxy_headers(
    deepseek, start_proxy, options, finish_reason, expected_outcome
):
    deepseek.enqueue_responses(mock_completion("Hello", finish_reason=finish_reason))
    response = start_proxy(upstream=UPSTREAM, auth=AUTH).post_completion(headers={"origin": ORIGIN}, **options)

    assert response.outcome == expected_outcome
    assert response.headers["access-control-allow-origin"] == ORIGIN
    assert "Origin" in response.headers["vary"]
    exposed = set(response.headers["access-control-expose-headers"].split(", "))
    assert exposed >= {"x-request-id", "x-finish-guard-verdict"}
    assert exposed >= {name for name in response.headers if name.startswith("x-")}


def test_the_upstream_cors_headers_are_replaced(harness, tmp_path):
    wire = b"HTTP/1.1 200 OK\r\naccess-control-allow-origin: *\r\naccess-control-expose-headers: a\r\n\r\n{}"
    server = RawServer("http", tmp_path, create_static_handler(wire))
    response = harness.start_proxy(server.url, auth=AUTH).send_request("GET", "/models", headers={"origin": ORIGIN})
    server.close()

    assert response.headers.get_list("access-control-allow-origin") == [ORIGIN]
    assert len(response.headers.get_list("access-control-expose-headers")) == 1
    assert "x-request-id" in response.headers["access-control-expose-headers"]


@pytest.mark.parametrize("origin", ["https://other.example", "https://app.example.other.example", "null"])
def test_an_unlisted_origin_is_rejected_without_cors_headers(start_proxy, origin):
    guard = start_proxy(upstream=UPSTREAM, auth=AUTH)

    for response in (send_preflight(guard, origin), guard.post_completion(headers={"origin": origin})):
        assert response.outcome == "forbidden_origin"
        assert not get_cors_header_names(response)


def test_requests_without_an_origin_and_reports_get_no_cors_headers(start_proxy):
    guard = start_proxy(upstream=UPSTREAM, auth=AUTH)

    for response in (guard.post_completion(), guard.send_request("GET", "/metrics", headers={"origin": ORIGIN})):
        assert response.status == 200
        assert not get_cors_header_names(response)


def test_a_reload_changes_the_allowed_origins(start_proxy):
    guard = start_proxy(upstream=UPSTREAM, auth=AUTH)
    settings = guard.server.app.settings
    auth = settings.auth.model_copy(update={"origins": ("https://new.example",)})

    assert guard.server.reload(settings.model_copy(update={"auth": auth})) == []
    assert send_preflight(guard, "https://new.example").status == 200
    assert send_preflight(guard).status == 403
