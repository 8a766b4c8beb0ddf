"""A low-overhead upstream: a process that replays pre-encoded responses over TLS."""

import asyncio
import gc
import multiprocessing
import socket
import ssl
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from tempfile import NamedTemporaryFile

import httptools
import uvloop

from benchmarks.client import Endpoint
from benchmarks.samples import split_into_chunks
from benchmarks.workloads import MODEL, TIMESTAMP_MODULUS, TIMESTAMP_PLACEHOLDER, WORKLOAD_MARKER, Workload
from finish_guard.simulator import MockResponse, wire
from finish_guard.simulator.recorded_request import RecordedRequest
from tests.tls import create_server_context

_MODELS_BODY = b'{"object":"list","data":[{"id":"%b","object":"model","owned_by":"deepseek"}]}' % MODEL.encode()
_TIMESTAMP_BYTES = TIMESTAMP_PLACEHOLDER.encode()
_LAST_CHUNK = b"0\r\n\r\n"
_GOLDEN_RATIO = 0.6180339887  # The fractional parts of its multiples are evenly distributed in [0, 1).


class ReplayUpstream:
    def __init__(self, workloads: Iterable[Workload], port: int, ca_file: str) -> None:
        self.url = f"https://127.0.0.1:{port}"
        self.ca_file = ca_file
        self.endpoint = Endpoint(port, tls=ssl.create_default_context(cafile=ca_file))
        self.replays = {
            workload.number: (workload, _build_writes(workload, workload.mock_response, workload.events))
            for workload in workloads
        }
        self.should_end_streams = multiprocessing.RawValue("b")
        self.stream_counter = count()

    @contextmanager
    def end_streams(self) -> Iterator[None]:
        self.should_end_streams.value = True
        yield
        self.should_end_streams.value = False


@contextmanager
def start_replay_upstream(workloads: Iterable[Workload]) -> Iterator[ReplayUpstream]:
    with NamedTemporaryFile() as ca_file, socket.create_server(("127.0.0.1", 0), backlog=8192) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Accepted sockets inherit this option.
        context = create_server_context(ca_file.name)
        upstream = ReplayUpstream(workloads, listener.getsockname()[1], ca_file.name)
        serve = partial(_accept_connections, upstream, listener, context)
        process = multiprocessing.get_context("fork").Process(target=lambda: uvloop.run(serve()), daemon=True)
        process.start()
        try:
            yield upstream
        finally:
            process.kill()
            process.join()


async def _accept_connections(upstream: ReplayUpstream, listener: socket.socket, context: ssl.SSLContext) -> None:
    """Accepts connections in batches. uvloop's server accepts one per loop iteration, too few under load."""
    loop = asyncio.get_running_loop()
    handshakes = []
    gc.freeze()
    listener.setblocking(False)
    while True:
        connection, _ = await loop.sock_accept(listener)
        with suppress(BlockingIOError):
            while True:
                handshake = loop.connect_accepted_socket(partial(_Connection, upstream), connection, ssl=context)
                handshakes.append(loop.create_task(handshake))
                connection, _ = listener.accept()


def _encode_json_response(body: bytes, status: int = 200) -> bytes:
    return b"HTTP/1.1 %d -\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (
        status,
        len(body),
        body,
    )


def _encode_chunk(event: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(event), event)


def _build_writes(workload: Workload, mock_response: MockResponse, events: list[bytes]) -> list[bytes]:
    """Returns the response split at each delay. Each event is a separate HTTP chunk, as DeepSeek sends it."""
    if not workload.stream or mock_response.status != 200:
        return [_encode_json_response(b"".join(events), mock_response.status)]
    response_head = (
        b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked\r\n"
    )
    # Otherwise each gateway would keep thousands of idle connections during other gateways' rounds.
    if workload.is_endless:
        response_head += b"connection: close\r\n"
    events_per_write = workload.events_per_write if mock_response.chunk_delay else len(events)
    writes = [b"".join(map(_encode_chunk, group)) for group in split_into_chunks(events, events_per_write)]
    writes[0] = response_head + b"\r\n" + writes[0]
    if not mock_response.connection_fault:
        writes[-1] += _LAST_CHUNK
    return writes


class _Connection(asyncio.Protocol):
    def __init__(self, upstream: ReplayUpstream) -> None:
        self._upstream = upstream
        self._parser = httptools.HttpRequestParser(self)
        self._call_later = asyncio.get_running_loop().call_later
        self._body: list[bytes] = []

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path = url.decode()

    def on_body(self, data: bytes) -> None:
        self._body.append(data)

    def on_message_complete(self) -> None:
        body = b"".join(self._body)
        self._body = []
        if (marker_offset := body.rfind(WORKLOAD_MARKER.encode())) < 0:  # a gateway's health check
            self._transport.write(_encode_json_response(_MODELS_BODY))
            return
        workload, writes = self._upstream.replays[
            int(body[marker_offset + len(WORKLOAD_MARKER) : body.index(b">", marker_offset)])
        ]
        mock_response = workload.mock_response
        if workload.response_factory:
            mock_response = workload.response_factory(request := RecordedRequest("POST", self._path, {}, body))
            if mock_response is not workload.mock_response:
                writes = _build_writes(workload, mock_response, wire.render_response(mock_response, request))
        self._workload = workload
        self._mock_response = mock_response
        self._writes = writes
        self._write_deadline = time.monotonic() + mock_response.headers_delay
        if mock_response.chunk_delay:  # Each stream gets a different phase offset, so the writes are not synchronized.
            self._write_deadline -= (
                self._write_deadline - next(self._upstream.stream_counter) * _GOLDEN_RATIO * mock_response.chunk_delay
            ) % mock_response.chunk_delay
        if mock_response.headers_delay:
            self._call_later(mock_response.headers_delay, self._send_write, 0)
        else:
            self._send_write(0)

    def _send_write(self, index: int) -> None:
        if self._transport.is_closing():
            return
        data = self._writes[index]
        now = time.monotonic()
        if self._workload.is_endless and index:
            if self._upstream.should_end_streams.value:
                self._transport.write(_encode_chunk(self._workload.build_terminal_events(index - 1)) + _LAST_CHUNK)
                return
            data = data.replace(_TIMESTAMP_BYTES, b"@%010d" % (now * 1e6 % TIMESTAMP_MODULUS))
        self._transport.write(data)
        if index + 1 < len(self._writes):
            self._write_deadline += self._mock_response.chunk_delay  # An absolute deadline prevents drift.
            self._call_later(self._write_deadline - now, self._send_write, index + 1)
        elif self._mock_response.connection_fault:
            self._transport.close()
