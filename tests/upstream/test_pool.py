"""Connection reuse, and the guarantee that the transport sends no request twice."""

import asyncio
import gc
import threading
import time
from contextlib import suppress

import psutil
import pytest

from finish_guard.upstream.response import NO_RESPONSE_FAILURE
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

SURPLUS = build_response(b"a surplus response")


def test_connection_is_reused_after_fully_read_stream(start_server_and_client):
    def stream_body(connection):
        while True:
            body = connection.read_request().body
            for chunk in (CHUNKED_HEADERS, encode_chunks(body), LAST_CHUNK):
                connection.sendall(chunk)
                time.sleep(0.01)

    server, http_client = start_server_and_client(stream_body)

    assert [http_client.fetch_body(body) for body in (b"one", b"two", b"three")] == [b"one", b"two", b"three"]
    assert server.opened_count == 1


# Each chunk is one write, and therefore one TLS record.
SURPLUSES = {
    "later": [build_response(b"first"), SURPLUS],
    "one byte later": [build_response(b"first"), b"\n"],
    "after a stream": [CHUNKED_HEADERS + encode_chunks(b"first") + LAST_CHUNK, SURPLUS],
    "with the complete response": [build_response(b"first") + SURPLUS],
    "with the end of the body": [build_response_headers(5), b"first" + SURPLUS],
    "with the end of a stream": [CHUNKED_HEADERS, encode_chunks(b"first") + LAST_CHUNK + SURPLUS],
    "with a complete stream": [
        CHUNKED_HEADERS + encode_chunks(b"first") + LAST_CHUNK + CHUNKED_HEADERS + encode_chunks(b"more") + LAST_CHUNK
    ],
    "garbage with a complete stream": [CHUNKED_HEADERS + encode_chunks(b"first") + LAST_CHUNK + b"?"],
    "half with the end of a stream": [
        CHUNKED_HEADERS,
        encode_chunks(b"first") + LAST_CHUNK + SURPLUS[:20],
        SURPLUS[20:],
    ],
}


def assert_clients_are_isolated(start_server_and_client, chunks, expected_body=b"first"):
    written = threading.Event()

    def handle_connection(connection):
        if connection.number == 0:
            connection.read_request()
            with suppress(OSError):  # The client may close the connection at the first surplus byte.
                for chunk in chunks:
                    connection.sendall(chunk)
                    time.sleep(0.05)
            written.set()
        echo_requests(connection)

    server, http_client = start_server_and_client(handle_connection)
    assert http_client.fetch_body(b"first") == expected_body
    assert written.wait(10)
    assert [http_client.fetch_body(b"second"), http_client.fetch_body(b"third")] == [b"second", b"third"]
    return server


@pytest.mark.parametrize("case", SURPLUSES)
def test_surplus_bytes_after_response_close_connection(start_server_and_client, case):
    server = assert_clients_are_isolated(start_server_and_client, SURPLUSES[case])

    assert (server.opened_count, wait_until(lambda: server.closed_connections)) == (2, [0])


@pytest.mark.parametrize("size", [5000, 16 * 1024 - 5, 16 * 1024, 32 * 1024, 128 * 1024])
def test_surplus_is_detected_at_any_record_or_read_boundary(start_server_and_client, size):
    expected_body = b"A" * (size - len(b"%x\r\n\r\n" % size + LAST_CHUNK))
    assert (
        assert_clients_are_isolated(
            start_server_and_client,
            [CHUNKED_HEADERS, encode_chunks(expected_body) + LAST_CHUNK + SURPLUS],
            expected_body,
        ).opened_count
        == 2
    )


@pytest.mark.parametrize(
    "first",
    [
        pytest.param(CHUNKED_HEADERS + encode_chunks(b"first") + LAST_CHUNK, id="chunked"),
        pytest.param(build_response(b""), id="empty-body"),
        pytest.param(b"HTTP/1.1 204 None\r\n\r\n", id="204"),
    ],
)
def test_desynchronized_connection_is_not_reused(start_server_and_client, first):
    def handle_connection(connection):
        if connection.number == 0:
            create_static_handler(first + SURPLUS)(connection)
            create_static_handler(SURPLUS)(connection)
        echo_requests(connection)

    _, http_client = start_server_and_client(handle_connection)
    assert http_client.fetch_body() in (b"first", b"")
    assert http_client.fetch_body(b"second") == b"second"


def test_new_connection_does_not_close_paused_stream(start_server_and_client):
    """Once per second, libcurl closes idle connections that have unread bytes."""
    resume_writing = threading.Event()

    def handle_connection(connection):
        if connection.number == 0:
            create_static_handler(build_response_headers(300_001), bytes(300_000))(connection)
            resume_writing.wait(10)
            connection.sendall(b"!")
        echo_requests(connection)

    _, http_client = start_server_and_client(handle_connection)
    response = http_client.send_request()
    time.sleep(1.1)
    assert http_client.fetch_body(b"Hi") == b"Hi"
    resume_writing.set()

    assert (http_client.read_body(response), response.transport_failure) == (bytes(300_000) + b"!", None)


def test_idle_connection_closed_by_server_fails_no_request(start_server_and_client):
    server, http_client = start_server_and_client(
        lambda connection: connection.sendall(build_response(connection.read_request().body))
    )

    for number in range(3):
        assert http_client.fetch_body(b"Hi") == b"Hi"
        wait_until(lambda: number in server.closed_connections)  # noqa: B023


def create_stale_pool(start_server_and_client):
    """Fills the pool with 20 connections that appear open but reset on use, as after a firewall timeout."""
    all_open = threading.Barrier(20)

    def handle_connection(connection):
        if connection.number >= 20:
            echo_requests(connection)
        connection.read_request()
        all_open.wait(10)
        connection.sendall(build_response(b""))
        connection.read_request()
        connection.reset_on_close()

    async def fill_pool():
        for response in await asyncio.gather(
            *(http_client.client.send_request("GET", http_client.url, [], b"") for _ in range(20))
        ):
            assert await response.read() == b""
            response.close()

    server, http_client = start_server_and_client(handle_connection)
    http_client.run_coroutine(fill_pool())
    server.requests.clear()
    return server, http_client


def test_stale_pool_fails_one_request_without_resending_it(start_server_and_client):
    server, http_client = create_stale_pool(start_server_and_client)

    assert [http_client.fetch_body(b"%d" % index) for index in range(4)] == [NO_RESPONSE_FAILURE, b"1", b"2", b"3"]
    assert [request.body for request in server.requests] == [b"0", b"1", b"2", b"3"]


def test_forced_new_connection_discards_pooled_connections(start_server_and_client):
    server, http_client = create_stale_pool(start_server_and_client)

    assert [http_client.fetch_body(b"retry", force_new_connection=True), http_client.fetch_body(b"next")] == [
        b"retry",
        b"next",
    ]
    assert server.opened_count == 21


def test_idle_connection_is_closed_on_unexpected_byte(start_server_and_client):
    idle = threading.Event()

    def handle_connection(connection):
        for _ in range(2):
            connection.sendall(build_response(connection.read_request().body))
        idle.wait(10)
        connection.sendall(b"?")
        connection.file.read()

    server, http_client = start_server_and_client(handle_connection)
    assert [http_client.fetch_body(b"Hi"), http_client.fetch_body(b"Hi")] == [b"Hi", b"Hi"]
    assert (server.opened_count, server.closed_connections) == (1, [])
    idle.set()

    assert wait_until(lambda: server.closed_connections) == [0]


def test_idle_connection_is_closed_after_timeout(start_server_and_client, monkeypatch):
    monkeypatch.setattr("finish_guard.upstream.curl.transport._IDLE_TIMEOUT_SECONDS", 0)
    server, http_client = start_server_and_client(echo_requests)

    assert http_client.fetch_body(b"Hi") == b"Hi"
    assert wait_until(lambda: server.closed_connections) == [0]


@pytest.mark.slow
def test_closed_connections_leak_nothing_and_do_not_affect_open_ones(start_server_and_client):
    resume_writing = threading.Event()

    def handle_connection(connection):
        if connection.number == 0:
            connection.read_request()
            connection.sendall(CHUNKED_HEADERS + encode_chunks(b"a long "))
            resume_writing.wait(60)
            connection.sendall(encode_chunks(b"answer") + LAST_CHUNK)
        echo_requests(connection)

    def count_resources():
        gc.collect()
        return sum(type(instance).__module__ == "pycurl" for instance in gc.get_objects()), psutil.Process().num_fds()

    server, http_client = start_server_and_client(handle_connection)
    oldest = http_client.send_request()
    objects, descriptors = count_resources()
    assert [http_client.fetch_body(b"%d" % index, force_new_connection=True) for index in range(100)] == [
        b"%d" % index for index in range(100)
    ]
    resume_writing.set()

    assert http_client.read_body(oldest) == b"a long answer"
    wait_until(lambda: len(server.closed_connections) == 99)
    objects_now, descriptors_now = count_resources()
    assert objects_now < objects + 20
    assert descriptors_now < descriptors + 10
