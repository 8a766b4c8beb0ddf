"""Content decoding: the client receives the body or the error, with the configured key redacted."""

import gzip
import zlib
from compression import zstd

import pytest

from finish_guard.simulator import mock_raw_response
from finish_guard.streaming.buffer import BLOCK_BYTES
from finish_guard.upstream.response import CONNECTION_DROPPED_FAILURE
from tests.upstream.raw_server import CHUNKED_HEADERS, LAST_CHUNK, create_static_handler, encode_chunks

KEY = "sk-held-9876"
ERROR = b'{"error": {"message": "%b may not list models"}}'
ERROR_WITH_KEY = ERROR % KEY.encode()
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}


@pytest.fixture
def proxy_with_key(start_proxy):
    return start_proxy(upstream={"api_key": KEY}, auth={"trust_network": True})


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_encoded_error_is_relayed_with_key_redacted(deepseek, proxy_with_key, encoding):
    headers = {"content-encoding": encoding, "www-authenticate": f"Bearer error={KEY}"}
    deepseek.enqueue_responses(mock_raw_response(COMPRESSORS[encoding](ERROR_WITH_KEY), status=403, headers=headers))
    response = proxy_with_key.send_request("GET", "/models")

    assert (response.status, response.body, response.headers.get("content-encoding")) == (403, ERROR % b"****", None)
    assert response.headers["www-authenticate"] == "Bearer error=****"


@pytest.mark.parametrize(
    ("encoding", "body"),
    [("br", ERROR_WITH_KEY[::-1]), ("br, gzip", gzip.compress(ERROR_WITH_KEY[::-1])), ("zstd", ERROR_WITH_KEY[::-1])],
    ids=["unknown", "unknown inside gzip", "damaged"],
)
def test_undecodable_error_keeps_status_and_reports_encoding(deepseek, proxy_with_key, encoding, body):
    headers = {"content-encoding": encoding, "content-type": "text/html", "retry-after": "7"}
    deepseek.enqueue_responses(mock_raw_response(body, status=429, headers=headers))
    response = proxy_with_key.send_request("GET", "/models")

    assert (response.status, response.headers["retry-after"], response.headers["content-type"]) == (
        429,
        "7",
        "application/json",
    )
    assert "HTTP 429, in a content-encoding" in response.error["message"]
    assert KEY[::-1].encode() not in response.body


@pytest.mark.parametrize(
    ("accept_encoding", "expected_encoding"),
    [
        pytest.param("br, GZip;q=0.5, zstd", "gzip;q=0.5, zstd", id="mixed"),
        pytest.param("br", "identity", id="unsupported"),
        pytest.param("*", "identity", id="wildcard"),
    ],
)
def test_configured_key_restricts_accept_encoding_to_supported_values(
    deepseek, guard, proxy_with_key, accept_encoding, expected_encoding
):
    for proxy in (proxy_with_key, guard):
        proxy.send_request("GET", "/models", headers={"accept-encoding": accept_encoding})

    assert [request.headers["accept-encoding"] for request in deepseek.requests] == [expected_encoding, accept_encoding]


@pytest.mark.parametrize("encoding", COMPRESSORS)
@pytest.mark.parametrize("is_truncated", [False, True])
def test_body_is_fully_decoded_in_bounded_blocks(start_raw_server, create_client, encoding, is_truncated):
    members = [b"a" * (3 * BLOCK_BYTES), b"", b"b" * (BLOCK_BYTES + 1), b"c"]
    compressed = b"".join(map(COMPRESSORS[encoding], members))[: -1 if is_truncated else None]
    header_block = CHUNKED_HEADERS.replace(b"\r\n", b"\r\ncontent-encoding: %b\r\n" % encoding.encode(), 1)
    http_client = create_client(
        start_raw_server(
            "http",
            create_static_handler(
                header_block, encode_chunks(compressed[:5]), encode_chunks(compressed[5:]), LAST_CHUNK
            ),
        ).url,
        proxy="",
    )
    response = http_client.send_request()
    chunks = list(iter(lambda: http_client.run_coroutine(response.read()), b""))

    assert max(map(len, chunks)) == BLOCK_BYTES
    assert response.transport_failure == (CONNECTION_DROPPED_FAILURE if is_truncated else None)
    assert is_truncated or b"".join(chunks) == b"".join(members)
