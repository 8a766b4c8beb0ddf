"""An HTTP/1.0 client gets a close-delimited body, and a TCP reset if that body is incomplete."""

import json
import socket
import ssl
from contextlib import closing
from http.client import parse_headers

import pytest
import trustme

from finish_guard.simulator import mock_completion
from tests.harness import DIALECT_PATHS, build_request
from tests.upstream.raw_server import CHUNKED_HEADERS, LAST_CHUNK, RawServer, create_static_handler, encode_chunks


def send_request(guard, path, body=b"", method="POST", extra_headers=""):
    """Returns the status, the headers, the body, and whether the connection was reset."""
    with socket.create_connection(("127.0.0.1", guard.port), timeout=10) as client, client.makefile("rb") as reader:
        client.sendall(
            f"{method} {path} HTTP/1.0\r\n{extra_headers}content-length: {len(body)}\r\n\r\n".encode() + body
        )
        status = int(reader.readline().split()[1])
        headers = parse_headers(reader)
        received = b""
        try:
            while data := reader.read1():
                received += data
        except ConnectionResetError:
            return status, headers, received, True
        return status, headers, received, False


def encode_request(**options):
    return json.dumps(build_request(**options)).encode()


@pytest.mark.parametrize(
    "extra_headers",
    ["", "connection: keep-alive\r\n", "expect: 100-continue\r\n", "connection: upgrade\r\nupgrade: h2c\r\n"],
    ids=["plain", "keep-alive", "expect", "upgrade"],
)
def test_a_stream_is_not_chunked_and_ends_with_a_clean_close(guard, extra_headers):
    request = encode_request(stream=True)
    status, headers, body, was_reset = send_request(guard, DIALECT_PATHS["chat"], request, extra_headers=extra_headers)

    assert (status, headers["transfer-encoding"], was_reset) == (200, None, False)
    assert all(event.startswith(b"data: ") for event in body.removesuffix(b"\n\n").split(b"\n\n"))
    assert body.endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(("finish_reason", "expected_status"), [("stop", 200), ("length", 422)])
def test_a_non_streamed_response_is_plain_json(deepseek, guard, finish_reason, expected_status):
    deepseek.enqueue_responses(mock_completion("Hello", finish_reason=finish_reason))
    status, headers, body, was_reset = send_request(guard, DIALECT_PATHS["chat"], encode_request())

    assert (status, headers["transfer-encoding"], was_reset) == (expected_status, None, False)
    assert json.loads(body)


def test_a_failed_stream_ends_with_the_error_event_and_a_reset(deepseek, guard):
    deepseek.enqueue_responses(mock_completion("Hello there", finish_reason="length"))
    status, _, body, was_reset = send_request(guard, DIALECT_PATHS["chat"], encode_request(stream=True))

    assert (status, was_reset) == (200, True)
    assert b"output_truncated" in body


@pytest.mark.parametrize(
    ("terminator", "expects_reset"), [(LAST_CHUNK, False), (b"", True)], ids=["complete", "truncated"]
)
def test_a_pass_through_body_is_reset_only_if_truncated(harness, tmp_path, terminator, expects_reset):
    content = bytes(2_000_000)
    with closing(
        RawServer("http", tmp_path, create_static_handler(CHUNKED_HEADERS, encode_chunks(content), terminator))
    ) as server:
        status, _, body, was_reset = send_request(harness.start_proxy(server.url), "/files/a/content", method="GET")

    assert (status, was_reset) == (200, expects_reset)
    assert was_reset or body == content


def test_a_truncated_body_fails_the_tls_session(harness, tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())

    with closing(
        RawServer("http", tmp_path, create_static_handler(CHUNKED_HEADERS, encode_chunks(b"partial")))
    ) as server:
        guard = harness.start_proxy(
            server.url, server={"tls_cert": tmp_path / "cert.pem", "tls_key": tmp_path / "key.pem"}
        )
        connection = socket.create_connection(("127.0.0.1", guard.port), timeout=10)
        with context.wrap_socket(connection, server_hostname="127.0.0.1") as client, client.makefile("rb") as reader:
            client.sendall(b"GET /files/a/content HTTP/1.0\r\n\r\n")
            with pytest.raises(ssl.SSLError):
                reader.read()
