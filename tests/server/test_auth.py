from hashlib import sha256

import pytest

from finish_guard.simulator import mock_completion, mock_http_error, mock_raw_response
from tests.harness import DIALECT_PATHS

UPSTREAM_WITH_KEY = {"api_key": "sk-held-9876"}
CLIENTS = {"client_keys": {"app": "key-of-app", "batch": "key-of-batch"}}


@pytest.mark.parametrize("dialect", DIALECT_PATHS)
@pytest.mark.parametrize(
    "header",
    [
        pytest.param({"authorization": "bearer key-of-app"}, id="bearer"),
        pytest.param({"x-api-key": "key-of-app"}, id="x-api-key"),
    ],
)
def test_client_key_is_replaced_by_configured_key(deepseek, start_proxy, dialect, header):
    guard = start_proxy(upstream=UPSTREAM_WITH_KEY, auth=CLIENTS)

    assert (
        guard.post_completion(dialect, headers=header | {"api-key": "other"}).outcome,
        guard.last_record.client,
    ) == ("ok", "app")
    received = deepseek.requests[0].headers
    assert received["authorization"] == "Bearer sk-held-9876"
    assert not any("key-of-app" in value or value == "other" for value in received.values())


@pytest.mark.parametrize(
    "header",
    [
        pytest.param({}, id="missing"),
        pytest.param({"authorization": "Bearer key-of-ap"}, id="truncated"),
        pytest.param({"x-api-key": "sk-held-9876"}, id="upstream-key"),
    ],
)
def test_invalid_client_key_is_rejected_before_forwarding(deepseek, start_proxy, header):
    guard = start_proxy(upstream=UPSTREAM_WITH_KEY, auth=CLIENTS)

    for response in (guard.post_completion(headers=header), guard.send_request("GET", "/models", headers=header)):
        assert (response.status, response.outcome) == (401, "invalid_client_key")
    assert (guard.send_request("GET", "/healthz").status, len(deepseek.requests)) == (200, 0)


def test_client_can_send_client_key_and_own_upstream_key(deepseek, start_proxy):
    start_proxy(auth=CLIENTS).post_completion(
        headers={"x-finish-guard-key": "key-of-batch", "authorization": "Bearer sk-own"}
    )

    assert deepseek.requests[0].headers["authorization"] == "Bearer sk-own"
    assert "key-of-batch" not in deepseek.requests[0].headers.values()


def test_configured_key_is_used_only_on_open_paths(deepseek, start_proxy, tmp_path):
    (tmp_path / "key").write_text("sk-from-file\r\n")
    guard = start_proxy(upstream={"api_key_file": tmp_path / "key"}, auth={"trust_network": True})

    for path in ("/user/balance", "/models-secret", "/chat/completions", "/responses/someone-elses"):
        assert guard.send_request("GET", path).outcome == "path_not_open"
    assert guard.send_request("GET", "/v1/models").status == 200
    assert [request.headers["authorization"] for request in deepseek.requests] == ["Bearer sk-from-file"]


@pytest.mark.parametrize(
    ("browser_headers", "outcome"),
    [
        pytest.param({"origin": "https://evil.example"}, "forbidden_origin", id="unlisted"),
        pytest.param({"origin": "null"}, "forbidden_origin", id="null"),
        pytest.param({"sec-fetch-site": "cross-site"}, "forbidden_origin", id="cross-site"),
        pytest.param({"origin": "https://app.example", "sec-fetch-site": "same-site"}, "ok", id="listed"),
        pytest.param({"sec-fetch-mode": "cors"}, "ok", id="node-fetch"),  # Node's fetch sends this header.
    ],
)
def test_unlisted_origin_cannot_use_configured_key(start_proxy, browser_headers, outcome):
    guard = start_proxy(upstream=UPSTREAM_WITH_KEY, auth={"trust_network": True, "origins": ["https://app.example/"]})
    assert guard.post_completion(headers=browser_headers).outcome == outcome


def test_upstream_401_redacts_suffix_of_configured_key(deepseek, start_proxy):
    guard = start_proxy(upstream=UPSTREAM_WITH_KEY, auth={"trust_network": True})
    deepseek.enqueue_responses(*[mock_http_error(401, "Your api key: ****9876 is invalid")] * 2)

    for response in (guard.post_completion(), guard.send_request("GET", "/models")):
        assert (response.status, b"is invalid" in response.body, b"9876" in response.body) == (401, True, False)


def test_upstream_errors_redact_configured_key(deepseek, start_proxy):
    guard = start_proxy(upstream=UPSTREAM_WITH_KEY, auth={"trust_network": True}, retry={"attempts": 1})
    deepseek.enqueue_responses(
        mock_raw_response(b'{"error": "sk-held-9876 is bad"}'), *[mock_http_error(403, "sk-held-9876 is bad")] * 2
    )

    for response in (guard.post_completion(), guard.post_completion(), guard.send_request("GET", "/models")):
        assert b"**** is bad" in response.body


def test_key_profile_has_lowest_precedence_and_bypasses_allowlist(deepseek, start_proxy):
    clients = {"lax": {"key": "lax-key", "profile": "allow-length"}, "app": "app-key"}
    guard = start_proxy(
        auth={"client_keys": clients, "profiles": ["strict"]}, profiles={"strict": {"length": "reject"}}
    )
    deepseek.enqueue_responses(*[mock_completion("Hel", finish_reason="length")] * 3)

    assert guard.post_completion(headers={"x-api-key": "lax-key"}).outcome == "ok"
    assert guard.post_completion(headers={"x-api-key": "lax-key"}, profile="strict").outcome == "output_truncated"
    assert guard.post_completion(headers={"x-api-key": "app-key"}).outcome == "output_truncated"
    assert guard.post_completion(headers={"x-api-key": "app-key"}, profile="allow-length").outcome == "unknown_profile"


LONG_KEY = "sk-" + "0123456789abcdef" * 2


@pytest.mark.parametrize(
    ("headers", "name"),
    [
        pytest.param(
            {"authorization": f"Bearer {LONG_KEY}", "x-finish-guard-client": "billing"}, "billing", id="header"
        ),
        pytest.param(
            {"authorization": f"Bearer {LONG_KEY}"},
            f"key-{sha256(LONG_KEY.encode()).hexdigest()[:8]}",
            id="bearer-hash",
        ),
        pytest.param({"x-api-key": LONG_KEY}, f"key-{sha256(LONG_KEY.encode()).hexdigest()[:8]}", id="api-key-hash"),
        pytest.param({"authorization": "Bearer sk-short-enough-to-guess"}, None, id="short-key"),
        pytest.param({"authorization": "Basic " + "YQ==" * 10}, None, id="basic-auth"),
        pytest.param({"x-finish-guard-client": "n" * 500}, "n" * 128, id="long-name"),
    ],
)
def test_anonymous_client_is_named_by_header_or_key_hash(deepseek, guard, headers, name):
    guard.post_completion(headers=headers)

    assert guard.last_record.client == name
    assert "x-finish-guard-client" not in deepseek.requests[0].headers


def test_client_name_header_cannot_override_or_replace_client_key(start_proxy):
    guard = start_proxy(upstream=UPSTREAM_WITH_KEY, auth=CLIENTS)
    client_name_header = {"x-finish-guard-client": "batch"}

    assert (guard.post_completion(headers=client_name_header).status, guard.last_record.client) == (401, None)
    assert (
        guard.post_completion(headers=client_name_header | {"x-api-key": "key-of-app"}).status,
        guard.last_record.client,
    ) == (
        200,
        "app",
    )


@pytest.mark.parametrize(
    ("upstream", "mentions_header"),
    [
        pytest.param({}, True, id="client-upstream-key"),
        pytest.param(UPSTREAM_WITH_KEY, False, id="configured-upstream-key"),
    ],
)
def test_missing_client_key_error_names_expected_header(start_proxy, upstream, mentions_header):
    error = (
        start_proxy(upstream=upstream, auth=CLIENTS).post_completion(headers={"authorization": "Bearer sk-own"}).error
    )

    assert ("x-finish-guard-key" in error["message"]) is mentions_header
