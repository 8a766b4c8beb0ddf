"""How request paths, headers and bodies are forwarded to the upstream."""

import json
import socket

import pytest

from finish_guard.simulator import mock_completion, mock_raw_response
from tests.harness import DIALECT_PATHS, build_request

BODY = json.dumps(build_request()).encode()


def send_raw_request(guard, target, method="POST"):
    """Uses a socket, because httpx would normalize `target`."""
    with socket.create_connection(("127.0.0.1", guard.port)) as client:
        header_block = (
            f"{method} {target} HTTP/1.1\r\nhost: x\r\nconnection: close\r\ncontent-length: {len(BODY)}\r\n\r\n"
        )
        client.sendall(header_block.encode() + BODY)
        return int(client.makefile("rb").read().split()[1])


@pytest.mark.parametrize(
    ("target", "expected_path"),
    [
        pytest.param("/chat/completions", "/chat/completions", id="plain"),
        pytest.param("/v1/chat/completions?a=%20b&c", "/chat/completions?a=%20b&c", id="query"),
        pytest.param("/v1/v1/chat/completions", "/v1/chat/completions", id="repeated-version"),
        pytest.param("/beta/chat/completions/", "/beta/chat/completions", id="trailing-slash"),
        pytest.param("//v1//chat//completions", "/chat/completions", id="double-slashes"),
        pytest.param("/chat%2Fcompletion%73", "/chat/completions", id="percent-encoded"),
        pytest.param("/Chat/Completions;x=1", "/Chat/Completions;x=1", id="case-and-parameter"),
        pytest.param("/x%3F/chat/completions", "/x%3F/chat/completions", id="encoded-question-mark"),
        pytest.param("/p/buffered,draft/v1/chat/completions", "/chat/completions", id="profiles"),
        pytest.param("/@127.0.0.1:1/chat/completions", "/@127.0.0.1:1/chat/completions", id="userinfo"),
        pytest.param("http://127.0.0.1:1/chat/completions", "/chat/completions", id="absolute-form"),
    ],
)
def test_path_variants_are_validated_and_cannot_change_host(harness, deepseek, target, expected_path):
    deepseek.enqueue_responses(mock_raw_response(b'{"choices": [{"finish_reason": "length"}]}'))

    assert send_raw_request(harness.start_proxy(deepseek.url + "/base/"), target) == 422
    assert deepseek.requests[0].path == "/base" + expected_path


@pytest.mark.parametrize("target", ["/../x", "/a/%2e%2e/x", "/a/..%2fx", "/a/..;/x", "/a\\x", "/%252e%252e/x", "/a%00"])
def test_path_traversal_is_rejected(deepseek, guard, target):
    assert (send_raw_request(guard, target), len(deepseek.requests)) == (400, 0)


def test_put_to_completion_endpoint_is_validated_and_get_is_not(deepseek, guard):
    deepseek.enqueue_responses(
        mock_raw_response(b"{}"), mock_raw_response(b"{}"), mock_raw_response(b"{}"), mock_raw_response(b"{}")
    )
    assert (
        send_raw_request(guard, "/chat/completions", "PUT"),
        send_raw_request(guard, "/chat/completions", "GET"),
    ) == (502, 200)


def test_root_path_prefix_is_optional(deepseek, start_proxy):
    guard = start_proxy(server={"root_path": "/llm"})
    for prefix in ("", "/llm"):
        assert guard.send_request("POST", prefix + DIALECT_PATHS["chat"], BODY).outcome == "ok"
        assert guard.send_request("GET", prefix + "/healthz").status == 200
    assert [request.path for request in deepseek.requests] == ["/chat/completions"] * 2


@pytest.mark.parametrize("body", [b"", b"[]", b"null", b'{"model": ', b"\xff\xfe", b'{"a":' + b"[" * 100_000], ids=len)
def test_non_object_body_returns_400(deepseek, guard, body):
    response = guard.send_request("POST", DIALECT_PATHS["chat"], body)

    assert (response.status, response.error["type"], len(deepseek.requests)) == (400, "invalid_request_error", 0)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "cut inside an emoji \ud83d, a whole one \U0001f600, \\ud83d and \\\ude00"},
        {"prompt": "x" * 40_000_000},
        {"model": 5, "max_tokens": "many", "stop": {}, "tools": "all", "response_format": 3, "thinking": [], "n": []},
        {"messages": None, "input": 7, "text": "x", "output_config": {"format": 1}, "reasoning": 1, "novel": {}},
        {"max_tokens": 10**30, "temperature": 1e308},
    ],
    ids=["surrogates", "40 MB", "wrong types", "more wrong types", "huge numbers"],
)
@pytest.mark.parametrize("dialect", DIALECT_PATHS)
def test_any_json_object_is_forwarded_unchanged_and_validated(deepseek, guard, dialect, fields):
    body = json.dumps(build_request(dialect, **fields), indent=1).encode()
    deepseek.enqueue_responses(mock_completion("Hel", finish_reason="length"))

    assert guard.send_request("POST", DIALECT_PATHS[dialect], body).outcome == "output_truncated"
    assert deepseek.requests[0].body == body


def test_end_to_end_headers_are_forwarded_and_internal_headers_stripped(deepseek, guard):
    forwarded_headers = {
        "authorization": "Bearer sk-own",
        "traceparent": "00-ab-cd-01",
        "x-novel": "1",
        "x-request-id": "r-1",
    }
    stripped_names = [
        "cookie",
        "x-forwarded-for",
        "forwarded",
        "x-real-ip",
        "proxy-authorization",
        "x-finish-guard-x",
        "hop",
    ]
    deepseek.enqueue_responses(
        *[mock_completion("Hi", headers={"set-cookie": "a=b", "x-finish-guard-verdict": "no", "x-other": "2"})] * 2
    )
    for _ in range(2):
        response = guard.post_completion(
            headers=forwarded_headers | dict.fromkeys(stripped_names, "secret") | {"connection": "hop"}
        )
        received = deepseek.requests[-1].headers

        assert forwarded_headers.items() <= received.items()
        assert not set(stripped_names) & set(received)
        assert received["host"] == deepseek.url.removeprefix("http://")
        assert [response.headers.get(name) for name in ("set-cookie", "x-other", "x-request-id")] == [None, "2", "r-1"]
        assert response.headers["x-finish-guard-verdict"] == "complete"


def test_invalid_request_id_is_replaced(guard):
    ids = {
        guard.post_completion(headers={"x-request-id": request_id}).headers["x-request-id"]
        for request_id in ("a b", "x" * 200, "")
    }
    assert [len(request_id) for request_id in ids] == [32] * 3
    assert len(guard.send_request("GET", "/healthz").headers["x-request-id"]) == 32


def test_other_paths_pass_through_without_validation_or_retry(deepseek, guard):
    deepseek.enqueue_responses(mock_raw_response(b"a", b"b", status=503, headers={"content-encoding": "br"}))
    response = guard.send_request("POST", "/v1/files?purpose=x", iter([b"up", b"load"]))

    assert (response.status, response.body, response.headers["content-encoding"]) == (503, b"ab", "br")
    assert response.headers["x-finish-guard-verdict"] == "unchecked"
    assert [(request.path, request.body) for request in deepseek.requests] == [("/files?purpose=x", b"upload")]
    assert json.loads(guard.send_request("GET", "/v1/models").body)["object"] == "list"
    assert guard.send_request("HEAD", "/v1/models").status == 200


def test_truncated_download_aborts_client_connection(deepseek, guard):
    deepseek.enqueue_responses(mock_raw_response(b"half", connection_fault="drop"))
    response = guard.send_request("GET", "/files/1/content")

    assert (response.body, response.aborted) == (b"half", True)


@pytest.mark.parametrize("path", [DIALECT_PATHS["chat"], "/files"])
def test_h2c_upgrade_is_ignored_and_body_is_forwarded(deepseek, guard, path):
    upgrade_headers = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABk"}
    deepseek.enqueue_responses(
        *[mock_raw_response(b'{"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}')] * 2
    )

    assert [guard.send_request("POST", path, BODY, upgrade_headers).status for _ in range(2)] == [200, 200]
    assert [request.body for request in deepseek.requests] == [BODY, BODY]


def test_count_tokens_receives_configured_key_in_x_api_key(deepseek, start_proxy):
    guard = start_proxy(upstream={"api_key": "sk-held"}, auth={"client_keys": {"app": "client-key"}})
    deepseek.enqueue_responses(mock_raw_response(b'{"input_tokens": 5}'))

    assert (
        guard.send_request("POST", "/anthropic/v1/messages/count_tokens", BODY, {"x-api-key": "client-key"}).status
        == 200
    )
    assert deepseek.requests[0].headers["x-api-key"] == "sk-held"


@pytest.mark.slow
def test_upload_larger_than_100_mib_is_forwarded(deepseek, guard):
    deepseek.enqueue_responses(mock_raw_response(b"{}"))

    assert guard.send_request("POST", "/files", iter([bytes(1024 * 1024)] * 101)).status == 200
    assert len(deepseek.requests[0].body) == 101 * 1024 * 1024


@pytest.mark.parametrize(
    ("method", "path", "is_open"),
    [
        pytest.param("POST", "/anthropic/v1/messages/count_tokens", True, id="anthropic-prefix"),
        pytest.param("POST", "/v1/messages/count_tokens", True, id="no-prefix"),
        pytest.param("DELETE", "/anthropic/v1/messages/count_tokens", False, id="delete"),
        pytest.param("DELETE", "/files/x/messages/count_tokens", False, id="delete-nested"),
        pytest.param("POST", "/files/x/messages/count_tokens", False, id="post-nested"),
    ],
)
def test_configured_key_allows_only_post_to_count_tokens_endpoint(deepseek, start_proxy, method, path, is_open):
    response = start_proxy(upstream={"api_key": "sk-held"}, auth={"trust_network": True}).send_request(
        method, path, b"{}"
    )
    assert (response.status != 403, len(deepseek.requests)) == (is_open, is_open)
