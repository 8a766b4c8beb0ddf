"""One HTTP/1.1 exchange: exact request bytes, response parsing, and backpressure."""

import asyncio
import gzip
import os
import threading
import time

import pytest

from finish_guard.models.errors import ProxyError
from finish_guard.upstream.response import CONNECTION_DROPPED_FAILURE, TransportFailure
from tests.harness import wait_until
from tests.upstream.raw_server import (
    CHUNKED_HEADERS,
    LAST_CHUNK,
    build_response,
    build_response_headers,
    create_static_handler,
    echo_requests,
    encode_chunks,
)

PROMPT = os.urandom(400_000)


async def iter_chunks(*chunks):
    for chunk in chunks:
        await asyncio.sleep(0)
        yield chunk


def test_transport_adds_no_header_stores_no_cookie_and_follows_no_redirect(start_server_and_client):
    def send_redirects(connection):
        while connection.read_request():
            connection.sendall(b"HTTP/1.1 307 Go\r\nlocation: /b\r\nset-cookie: a=1\r\ncontent-length: 0\r\n\r\n")

    server, http_client = start_server_and_client(send_redirects)
    large = b"x" * 2_000_000
    assert (
        http_client.send_request(large, headers=[(b"x-empty", b""), (b"accept", b"a/b")], path="/a/../%2F?q").status
        == 307
    )
    assert http_client.send_request(method="GET").status == 307

    host = {"host": f"127.0.0.1:{server.port}"}
    assert [(request.line, request.headers) for request in server.requests] == [
        ("POST /%2F?q HTTP/1.1", host | {"x-empty": "", "accept": "a/b", "content-length": "2000000"}),
        ("GET / HTTP/1.1", host),
    ]


@pytest.mark.parametrize(
    "parts",
    [
        {"headers": [(b"a", b"1\r\nb: 2")]},
        {"headers": [(b"a", b"1\nb: 2")]},
        {"headers": [(b"a", b"1\0")]},
        {"headers": [(b"a: 1\r\nb", b"2")]},
        {"headers": [(b"content-length ", b"2")]},
        {"headers": [(b"", b"2")]},
        {"path": "/ HTTP/1.1\r\nb: 2"},
        {"path": "/?a\nb"},
    ],
    ids=str,
)
def test_header_and_request_line_injection_is_rejected(start_raw_server, create_client, parts):
    server = start_raw_server("http", echo_requests)
    with pytest.raises(ProxyError) as raised:
        create_client(server.url).fetch_body(**parts)

    assert (raised.value.detail.code, server.opened_count) == ("invalid_request", 0)


def test_target_is_escaped_and_host_and_framing_headers_are_replaced(start_server_and_client):
    server, http_client = start_server_and_client(echo_requests)
    client_headers = [(b"host", b"other"), (b"content-length", b"1"), (b"transfer-encoding", b"chunked")]

    assert http_client.fetch_body(b"Hi", path="/a b?c d", headers=client_headers) == b"Hi"
    assert server.requests[0].line == "POST /a%20b?c%20d HTTP/1.1"
    assert server.requests[0].headers == {"host": f"127.0.0.1:{server.port}", "content-length": "2"}


def test_one_connection_supports_every_method_and_body_type(start_server_and_client):
    def handle_connection(connection):
        while request := connection.read_request():
            connection.sendall(
                build_response_headers(9) if request.line.startswith("HEAD") else build_response(request.body)
            )

    server, http_client = start_server_and_client(handle_connection)
    data = os.urandom(300_000)
    for method in ("POST", "GET", "PUT", "DELETE", "PATCH", "REPORT"):
        for body, length, expected in [
            (data, None, data),
            (iter_chunks(data[:9], b"", data[9:]), None, data),
            (b"", None, b""),
            (iter_chunks(data[:9], data[9:]), b"300000", data),
        ]:
            assert (
                http_client.fetch_body(body, method=method, headers=[(b"content-length", length)] if length else [])
                == expected
            )
            assert server.requests[-1].line == f"{method} / HTTP/1.1"
    assert (http_client.fetch_body(method="HEAD"), server.opened_count) == (b"", 1)
    assert http_client.fetch_body(iter_chunks(b""), method="DELETE", headers=[(b"content-length", b"0")]) == b""


def test_failed_upload_raises_its_error_and_omits_last_chunk(start_server_and_client):
    upload_started = threading.Event()
    received = bytearray()

    async def iter_failing_upload():
        yield b"one"
        await asyncio.to_thread(upload_started.wait, 10)
        yield b"two"
        raise LookupError

    def handle_connection(connection):
        while chunk := connection.file.read1():  # The connection ends with a close or a reset.
            received.extend(chunk)
            if b"one" in received:
                upload_started.set()

    server, http_client = start_server_and_client(handle_connection)
    with pytest.raises(LookupError):
        http_client.fetch_body(iter_failing_upload())
    wait_until(lambda: server.closed_connections)

    assert b"one" in received and not received.endswith(LAST_CHUNK)


@pytest.mark.parametrize("status", [401, 413])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_early_error_response_during_upload_returns_its_status(start_server_and_client, status, is_streamed):
    def reject_request(connection):
        connection.read_headers()
        connection.sendall(b"HTTP/1.1 %d No\r\ncontent-length: 2\r\n\r\nNo" % status)

    server, http_client = start_server_and_client(reject_request)
    for _ in range(10):
        response = http_client.send_request(iter_chunks(*[PROMPT] * 20) if is_streamed else PROMPT * 20)
        assert (response.status, http_client.read_body(response), response.transport_failure) == (status, b"No", None)
    assert server.opened_count == 10


def test_early_success_response_does_not_truncate_upload(start_server_and_client):
    def handle_connection(connection):
        length = int(connection.read_headers()[1]["content-length"])
        connection.sendall(build_response(b"Thanks"))
        bodies.append(connection.file.read(length))

    bodies = []
    (_, http_client) = start_server_and_client(handle_connection)
    assert http_client.fetch_body(PROMPT * 40) == b"Thanks"
    assert wait_until(lambda: bodies) == [PROMPT * 40]


def test_error_response_is_read_while_upload_is_stalled(start_server_and_client):
    async def iter_stalled_upload():
        yield b"start"
        await asyncio.Event().wait()

    def reject_request(connection):
        connection.file.readline()
        time.sleep(0.05)
        connection.sendall(b"HTTP/1.1 413 No\r\ncontent-length: 2\r\n\r\nNo")
        connection.file.read()

    server, http_client = start_server_and_client(reject_request)

    assert http_client.fetch_body(iter_stalled_upload()) == b"No"
    assert wait_until(lambda: server.closed_connections)


def test_upload_applies_backpressure(start_server_and_client, harness):
    consumed_blocks = []
    test_finished = threading.Event()

    async def iter_large_upload():
        while len(consumed_blocks) < 200:
            consumed_blocks.append(1)
            yield bytes(1024 * 1024)

    _, http_client = start_server_and_client(lambda _: test_finished.wait(10))
    future = harness.run_coroutine(http_client.client.send_request("PUT", http_client.url, [], iter_large_upload()))
    wait_until(lambda: consumed_blocks)
    time.sleep(0.3)

    assert len(consumed_blocks) < 32  # In MiB, mostly in kernel buffers.
    test_finished.set()
    assert future.result(10).kind == "dropped"


def test_large_body_reaches_slow_server_complete(start_server_and_client):
    def handle_connection(connection):
        connection.sendall(build_response(connection.read_request().body))
        time.sleep(0.3)
        echo_requests(connection)

    server, http_client = start_server_and_client(handle_connection)
    assert [http_client.fetch_body(body) for body in (b"small", PROMPT * 40)] == [b"small", PROMPT * 40]
    assert server.opened_count == 1


def test_reset_during_upload_is_transport_failure_without_resend(start_server_and_client):
    def handle_connection(connection):
        connection.sendall(build_response(connection.read_request().body))
        connection.file.readline()
        connection.reset_on_close()

    server, http_client = start_server_and_client(handle_connection)
    assert http_client.fetch_body(b"small") == b"small"
    assert isinstance(http_client.fetch_body(PROMPT), TransportFailure)
    assert server.opened_count == 1
    assert http_client.fetch_body(PROMPT) == PROMPT


def test_compressed_body_is_decoded_by_read_but_not_read_raw(start_server_and_client):
    compressed = gzip.compress(b"Hello")
    _, http_client = start_server_and_client(
        create_static_handler(build_response(compressed).replace(b"\r\n", b"\r\ncontent-encoding: gzip\r\n", 1))
    )

    # The server closes after one response, possibly after the second request has started.
    assert (
        http_client.run_coroutine(http_client.send_request().read_raw()),
        http_client.fetch_body(force_new_connection=True),
    ) == (
        compressed,
        b"Hello",
    )


def test_interim_responses_and_trailers_are_discarded(start_server_and_client):
    _, http_client = start_server_and_client(
        create_static_handler(
            b"HTTP/1.1 103 Hint\r\nlink: a\r\n\r\n", CHUNKED_HEADERS, encode_chunks(b"Hi"), b"0\r\nx: y\r\n\r\n"
        )
    )
    response = http_client.send_request()

    assert (response.status, response.headers, http_client.read_body(response)) == (
        200,
        [(b"transfer-encoding", b"chunked")],
        b"Hi",
    )


def test_close_during_chunked_body_is_failure_despite_identity_header(start_server_and_client):
    header_block = b"HTTP/1.1 200 OK\r\ntransfer-encoding: identity\r\ntransfer-encoding: chunked\r\n\r\n"
    _, http_client = start_server_and_client(create_static_handler(header_block, b"9\r\nHi"))
    response = http_client.send_request()

    assert (http_client.read_body(response), response.transport_failure.kind) == (b"Hi", "dropped")


def test_a_body_without_framing_ends_at_the_close(start_server_and_client):
    _, http_client = start_server_and_client(create_static_handler(b"HTTP/1.0 200 OK\r\n\r\n", b"Hi"))
    assert http_client.fetch_body() == b"Hi"


@pytest.mark.parametrize(
    "wire",
    [
        b"HTTP/1.1 200 OK\ncontent-length: 2\n\nHi",
        b"HTTP/1.1 200\r\nContent-Length:2 \r\n\r\nHi",
        b"HTTP/1.1 200 OK\r\nx: a\r\n b\r\ny: \x01\xff\r\nz:\r\ncontent-length: 2\r\n\r\nHi",
        b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\ntransfer-encoding: chunked\r\n\r\n"
        + encode_chunks(b"Hi")
        + LAST_CHUNK,
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: identity\r\n\r\nHi",
        b"HTTP/1.1 100 Continue\r\n\r\n" + build_response(b"Hi"),
        b"HTTP/1.0 100 Continue\r\n\r\n" + build_response(b"Hi"),
        CHUNKED_HEADERS + b"1 \r\nH\r\n1;a=b\r\ni\r\n" + LAST_CHUNK,
    ],
    ids=[
        "bare LF",
        "no reason",
        "odd headers",
        "length and chunks",
        "identity",
        "100",
        "HTTP/1.0 100",
        "chunk extensions",
    ],
)
def test_nonstandard_response_syntax_is_accepted(start_server_and_client, wire):
    _, http_client = start_server_and_client(create_static_handler(wire))
    assert http_client.fetch_body() == b"Hi"


def test_oversized_trailers_are_rejected(start_server_and_client):
    _, http_client = start_server_and_client(
        create_static_handler(CHUNKED_HEADERS, encode_chunks(b"Hi"), b"0\r\nx: ", b"y" * 1_000_000, b"\r\n\r\n")
    )
    assert "headers are too large" in http_client.fetch_body().error.description


def test_oversized_headers_are_rejected(start_server_and_client):
    _, http_client = start_server_and_client(
        create_static_handler(b"HTTP/1.1 200 OK\r\nx: %b\r\n\r\n" % (b"a" * 300_000))
    )
    assert "headers are too large" in http_client.fetch_body().error.description


@pytest.mark.parametrize("termination", ["end", "close", "reset", "bad framing"])
@pytest.mark.parametrize("size", [10, 1000], ids=["small", "larger than one read"])
def test_paused_reader_loses_no_bytes(start_server_and_client, termination, size):
    reader_paused = threading.Event()
    chunks = [bytes([index]) * size for index in range(200)]

    def handle_connection(connection):
        create_static_handler(CHUNKED_HEADERS, encode_chunks(b"first"))(connection)
        reader_paused.wait(10)
        for chunk in chunks:
            connection.sendall(encode_chunks(chunk))
        connection.sendall({"end": LAST_CHUNK, "bad framing": b"zz\r\n"}.get(termination, b""))
        if termination == "reset":
            time.sleep(0.05)
            connection.reset_on_close()

    expected = b"".join(chunks)
    server, http_client = start_server_and_client(handle_connection)
    response = http_client.send_request()
    assert http_client.run_coroutine(response.read()) == b"first"
    reader_paused.set()
    wait_until(lambda: server.closed_connections)
    first = http_client.run_coroutine(response.read())

    assert len(first) >= min(len(expected), 50_000)  # One read returns the buffered bytes.
    body = first + http_client.read_body(response)
    may_be_unsent = termination == "reset" and size > 10  # A reset discards the server's unsent bytes.
    assert body == (expected[: len(body)] if may_be_unsent else expected)
    assert (response.transport_failure and response.transport_failure.kind) == {
        "end": None,
        "bad framing": "protocol",
    }.get(termination, "dropped")


def test_slow_reader_applies_backpressure_and_receives_full_body(start_server_and_client):
    block = os.urandom(1024 * 1024)
    written = []

    def handle_connection(connection):
        create_static_handler(build_response_headers(48 * len(block)))(connection)
        for _ in range(48):
            connection.sendall(block)
            written.append(1)

    _, http_client = start_server_and_client(handle_connection)
    response = http_client.send_request()
    time.sleep(0.2)
    first = http_client.run_coroutine(response.read())
    time.sleep(0.2)

    assert len(written) < 32 and len(first) < len(block)
    assert first + http_client.read_body(response) == block * 48


@pytest.mark.parametrize(
    ("encoding", "body"), [(b"identity", b"Hi"), (b"gzip", gzip.compress(b"Hi", mtime=0))], ids=["plain", "gzip"]
)
def test_cancelled_read_loses_no_bytes(start_server_and_client, encoding, body):
    cancelled = threading.Event()

    def handle_connection(connection):
        create_static_handler(CHUNKED_HEADERS.replace(b"\r\n", b"\r\ncontent-encoding: %b\r\n" % encoding, 1))(
            connection
        )
        cancelled.wait(10)
        connection.sendall(encode_chunks(body) + LAST_CHUNK)

    _, http_client = start_server_and_client(handle_connection)
    response = http_client.send_request()
    with pytest.raises(TimeoutError):
        http_client.run_coroutine(asyncio.wait_for(response.read(), 0.02))
    cancelled.set()

    assert (http_client.read_body(response), response.transport_failure) == (b"Hi", None)


def test_closing_client_aborts_requests_and_closes_connections(start_server_and_client):
    def handle_connection(connection):
        if connection.number == 0:
            create_static_handler(CHUNKED_HEADERS)(connection)
        echo_requests(connection)

    server, http_client = start_server_and_client(handle_connection)
    response = http_client.send_request()
    assert http_client.fetch_body(b"Hi") == b"Hi"
    http_client.close()

    assert (http_client.read_body(response), response.transport_failure) == (b"", CONNECTION_DROPPED_FAILURE)
    wait_until(lambda: len(server.closed_connections) == 2)
