"""The connection to the upstream, plain and with TLS, against a server that writes exact bytes."""

import json
import os
import socket
import sys
import threading
from http.client import HTTPResponse
from types import FunctionType

import pytest

from tests.harness import build_request
from tests.offline import DONE_EVENT, build_chat_chunk
from tests.upstream.raw_server import (
    CHUNKED_HEADERS,
    LAST_CHUNK,
    build_response,
    build_response_headers,
    echo_requests,
    encode_chunks,
)

RESPONSE_HEADERS = b"HTTP/1.1 200 OK\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n"


def create_paced_writer(*chunks):
    def write_response(connection):
        for chunk in chunks:
            connection.sendall(chunk)
            threading.Event().wait(0.1)  # The delay makes each chunk a separate read.

    return write_response


@pytest.fixture
def start_raw_proxy(scheme, start_raw_server, harness):
    """A function that starts a proxy whose upstream passes each connection to `write_response`, then closes it."""

    def start_raw_proxy(write_response):
        def respond_once(connection):
            connection.read_request()
            write_response(connection)

        server = start_raw_server(scheme, respond_once)
        return harness.start_proxy(server.url, upstream={"ca_file": str(server.ca_file)}, retry={"attempts": 1})

    return start_raw_proxy


def test_long_response_followed_by_close_is_complete(start_raw_proxy):
    events = [*[build_chat_chunk(content="word ")] * 20_000, build_chat_chunk("stop"), DONE_EVENT]
    wire = RESPONSE_HEADERS + encode_chunks(*events) + LAST_CHUNK
    guard = start_raw_proxy(lambda connection: connection.sendall(wire))

    for _ in range(3):
        response = guard.post_completion(stream=True, profile="buffered")
        assert (response.outcome, len(response.body)) == ("ok", sum(map(len, events)))


@pytest.mark.parametrize("initial_bytes", [RESPONSE_HEADERS, b""], ids=["in the body", "before the headers"])
def test_client_disconnect_closes_write_only_upstream(start_raw_proxy, initial_bytes):
    request_received = threading.Event()
    client_disconnected = threading.Event()
    write_failed = threading.Event()

    def write_until_closed(connection):
        connection.sendall(initial_bytes)
        request_received.set()
        client_disconnected.wait(10)
        try:
            connection.sendall(RESPONSE_HEADERS.removeprefix(initial_bytes))
            while not write_failed.wait(0.02):
                connection.sendall(encode_chunks(build_chat_chunk(content="more")))
        finally:
            write_failed.set()

    guard = start_raw_proxy(write_until_closed)
    body = json.dumps(build_request(stream=True)).encode()
    with socket.create_connection(("127.0.0.1", guard.port)) as client:
        client.sendall(
            b"POST /chat/completions HTTP/1.1\r\nhost: guard\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        assert request_received.wait(10)
    assert guard.last_record.verdict == "client_left"
    client_disconnected.set()

    assert write_failed.wait(10)


def test_bytes_before_invalid_framing_in_same_read_are_kept(start_raw_proxy):
    filtered = start_raw_proxy(
        lambda connection: connection.sendall(
            RESPONSE_HEADERS + encode_chunks(build_chat_chunk("content_filter")) + b"zz\r\n"
        )
    )
    assert filtered.post_completion(stream=True).outcome == "content_filter"

    valid_response = (
        RESPONSE_HEADERS.replace(b"connection: close\r\n", b"")
        + encode_chunks(build_chat_chunk("stop", content="Hi"), DONE_EVENT)
        + LAST_CHUNK
    )
    assert (
        start_raw_proxy(lambda connection: connection.sendall(valid_response + b"?")).post_completion(stream=True).text
        == "Hi"
    )


def test_chunk_size_line_without_data_does_not_end_body(start_raw_proxy):
    size, _, body = (encode_chunks(build_chat_chunk("stop", content="Hi"), DONE_EVENT) + LAST_CHUNK).partition(b"\r\n")
    assert (
        start_raw_proxy(create_paced_writer(RESPONSE_HEADERS, size + b"\r\n", body)).post_completion(stream=True).text
        == "Hi"
    )


def test_unsolicited_response_reaches_no_client(scheme, start_raw_server, harness):
    response_received = threading.Event()
    surplus_sent = threading.Event()

    def build_completion_response(text):
        return build_response(
            json.dumps({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}).encode()
        )

    def handle_connection(connection):
        while key := connection.read_request().headers["authorization"]:
            connection.sendall(build_completion_response(f"For {key}"))
            if key == "first":
                response_received.wait(10)
                connection.sendall(build_completion_response("A surplus response"))
                surplus_sent.set()

    server = start_raw_server(scheme, handle_connection)
    guard = harness.start_proxy(server.url, upstream={"ca_file": str(server.ca_file)})
    assert guard.post_completion(headers={"authorization": "first"}).text == "For first"
    response_received.set()
    assert surplus_sent.wait(10)

    assert guard.post_completion(headers={"authorization": "second"}).text == "For second"


def test_retry_after_stale_connection_counts_as_attempt(scheme, start_raw_server, harness):
    def respond_once(connection):
        connection.read_request()
        connection.sendall(
            CHUNKED_HEADERS + encode_chunks(build_chat_chunk("stop", content="Hi"), DONE_EVENT) + LAST_CHUNK
        )
        connection.read_request()

    server = start_raw_server(scheme, respond_once)
    guard = harness.start_proxy(server.url, upstream={"ca_file": str(server.ca_file)})
    responses = [guard.post_completion(stream=True, profile="buffered") for _ in range(2)]

    assert [(response.text, response.headers["x-finish-guard-attempts"]) for response in responses] == [
        ("Hi", "1"),
        ("Hi", "2"),
    ]
    assert len(server.requests) == 3


def test_early_http_error_is_relayed_without_retry(scheme, start_raw_server, harness):
    def reject_request(connection):
        connection.read_headers()
        connection.sendall(b"HTTP/1.1 413 No\r\ncontent-length: 2\r\n\r\nNo")

    server = start_raw_server(scheme, reject_request)
    guard = harness.start_proxy(server.url, upstream={"ca_file": str(server.ca_file)})
    responses = [guard.post_completion(prompt="word " * 400_000) for _ in range(5)]

    assert ([(response.status, response.body) for response in responses], server.opened_count) == (
        [(413, b"No")] * 5,
        5,
    )


def test_full_duplex_upload_completes(scheme, start_raw_server, harness):
    data = os.urandom(1024 * 1024) * 24  # Larger than all socket buffers on the path.

    def echo_body(connection):
        remaining_bytes = int(connection.read_headers()[1]["content-length"])
        connection.sendall(build_response_headers(remaining_bytes))
        while remaining_bytes and (chunk := connection.file.read1(65536)):
            connection.sendall(chunk)
            remaining_bytes -= len(chunk)

    server = start_raw_server(scheme, echo_body)
    guard = harness.start_proxy(server.url, upstream={"ca_file": str(server.ca_file)})
    with socket.create_connection(("127.0.0.1", guard.port), timeout=20) as client, HTTPResponse(client) as response:
        client.sendall(b"PUT /files HTTP/1.1\r\nhost: guard\r\ncontent-length: %d\r\n\r\n" % len(data))
        threading.Thread(target=client.sendall, args=[data], daemon=True).start()
        response.begin()
        is_same = response.read() == data

    assert is_same


def test_upload_with_content_length_and_chunked_encoding_is_rejected(start_raw_server, harness):
    """Content-Length is forwarded, so the bytes beyond it would be parsed as another request."""
    server = start_raw_server("http", echo_requests)
    with socket.create_connection(("127.0.0.1", harness.start_proxy(server.url).port), timeout=20) as client:
        client.sendall(b"PUT /files HTTP/1.1\r\nhost: guard\r\ncontent-length: 1\r\ntransfer-encoding: chunked\r\n\r\n")
        assert (client.recv(12), server.opened_count) == (b"HTTP/1.1 400", 0)


def test_no_library_is_patched(guard):
    assert guard.post_completion().outcome == "ok"
    project_packages = ("finish_guard", "tests", "benchmarks", "__main__")
    libraries = [module for name, module in list(sys.modules.items()) if not name.startswith(project_packages)]
    namespaces = [getattr(module, "__dict__", {}) for module in libraries]
    namespaces += [
        vars(value) for names in namespaces for value in list(names.values()) if issubclass(type(value), type)
    ]
    functions = [value for names in namespaces for value in list(names.values()) if type(value) is FunctionType]

    assert functions and not [function for function in functions if str(function.__module__).startswith("finish_guard")]


def test_upstream_headers_of_64_kb_reach_the_client(start_raw_proxy):
    wire = RESPONSE_HEADERS.replace(b"\r\n", b"\r\nx-long: %b\r\n" % (b"a" * 65536), 1) + encode_chunks(
        build_chat_chunk("stop", content="Hi"), DONE_EVENT
    )
    response = start_raw_proxy(lambda connection: connection.sendall(wire + LAST_CHUNK)).post_completion(stream=True)

    assert (response.text, response.headers["x-long"]) == ("Hi", "a" * 65536)


def test_304_with_content_length_and_no_body_is_relayed(start_raw_proxy):
    guard = start_raw_proxy(lambda connection: connection.sendall(b"HTTP/1.1 304 Same\r\ncontent-length: 9\r\n\r\n"))

    assert (guard.send_request("GET", "/models").status, guard.last_record.verdict) == (304, "unchecked")


OK = b"HTTP/1.1 200 OK\r\n"
RAW_RESPONSES = {
    "nothing": (b"", "incomplete_response"),
    "not HTTP": (b"SSH-2.0-OpenSSH\r\n\r\n", "malformed_response"),
    "two lengths": (OK + b"content-length: 1\r\ncontent-length: 2\r\n\r\n{}", "malformed_response"),
    "truncated headers": (OK + b"content-", "incomplete_response"),
    "a short body": (OK + b"content-length: 99\r\n\r\ndata: {", "incomplete_response"),
    "a bad chunk size": (CHUNKED_HEADERS + b"zz\r\n", "malformed_response"),
    "a late bad chunk size": ((CHUNKED_HEADERS + b"1\r\n\n\r\n", b"zz\r\n"), "malformed_response"),
    "no content": (b"HTTP/1.1 204 No Content\r\n\r\n", "incomplete_response"),
    "nonstandard status": (b"HTTP/1.1 999 Odd\r\ncontent-length: 0\r\n\r\n", "malformed_response"),
    "a protocol switch": (b"HTTP/1.1 101 Go\r\nconnection: upgrade\r\nupgrade: tcp\r\n\r\n", "malformed_response"),
    "non-ASCII reason phrase": (b"HTTP/1.1 200 \xff\r\ncontent-length: 0\r\n\r\n", "incomplete_response"),
    "a filter, then a drop": (CHUNKED_HEADERS + encode_chunks(build_chat_chunk("content_filter")), "content_filter"),
}


@pytest.mark.parametrize("case", RAW_RESPONSES)
def test_no_upstream_bytes_cause_a_crash_or_a_hang(start_raw_proxy, case):
    wire, code = RAW_RESPONSES[case]
    write_response = (
        create_paced_writer(*wire) if isinstance(wire, tuple) else lambda connection: connection.sendall(wire)
    )

    assert start_raw_proxy(write_response).post_completion(stream=True).outcome == code
