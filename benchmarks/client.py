"""A load client that records chunks and their arrival times, and verifies each response after it ends."""

import asyncio
import re
import ssl
import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate

import httptools

from benchmarks import completions
from benchmarks.workloads import TIMESTAMP_MODULUS, TIMESTAMP_PLACEHOLDER, Workload

API_KEY = "sk-benchmark-not-a-real-key-0123456789"
# The proxy may insert these comments and events while it buffers output.
_HEARTBEAT = re.compile(rb'^(?:: keep-alive|data: .*"delta":\{\},.*"finish_reason":null.*)\n\n', re.MULTILINE)
_TIMESTAMP_PATTERN = re.compile(rb"@(\d{10})")
_REQUEST_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Endpoint:
    port: int
    headers: Mapping[str, str] = field(default_factory=dict)
    tls: ssl.SSLContext | None = None
    rewrites_body: bool = False  # If True, responses are compared by content instead of by bytes.
    warm_up_seconds: float = 0.3  # The unmeasured time at the start of each workload.


@dataclass(slots=True)
class ClientResponse:
    headers_received: asyncio.Event = field(default_factory=asyncio.Event)  # Also set if the request fails.
    status: int = 0
    is_complete: bool = False  # The HTTP message was terminated correctly.
    timed_out: bool = False
    is_correct: bool = False
    seconds: float = 0
    chunks: list[bytes] = field(default_factory=list)
    arrival_times: list[float] = field(default_factory=list)  # One entry per chunk.

    @property
    def body(self) -> bytes:
        return b"".join(self.chunks)

    def parse_completion(self, workload: Workload) -> completions.Completion | None:
        return (
            completions.parse_completion(workload.dialect, self.body, workload.stream)
            if self.status == 200 and self.is_complete
            else None
        )

    def iter_token_times(self) -> Iterator[tuple[float, float]]:
        """Yields the send time and arrival time of each timestamped token."""
        end_offsets = list(accumulate(map(len, self.chunks)))
        for timestamp in _TIMESTAMP_PATTERN.finditer(self.body):
            arrival_time = self.arrival_times[bisect_left(end_offsets, timestamp.end())]
            yield arrival_time - (arrival_time * 1e6 - int(timestamp[1])) % TIMESTAMP_MODULUS / 1e6, arrival_time


class LoadClient:
    """Opens one keep-alive connection per concurrent request."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        headers = {
            "host": f"127.0.0.1:{endpoint.port}",
            "authorization": f"Bearer {API_KEY}",
            "content-type": "application/json",
            **endpoint.headers,
        }
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()
        self._connections: list[_Connection] = []
        self._idle_connections: list[_Connection] = []

    def __enter__(self) -> LoadClient:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in self._connections:
            connection.transport.abort()

    async def run_workload(self, workload: Workload, response: ClientResponse | None = None) -> ClientResponse:
        response = await self.send_request("POST", workload.path, workload.request, response)
        response.is_correct = response.status == 200 and response.is_complete and self._is_correct(response, workload)
        return response

    async def send_request(
        self, method: str, path: str, body: bytes = b"", response: ClientResponse | None = None
    ) -> ClientResponse:
        response = response or ClientResponse()
        start = time.monotonic()
        request_head = f"{method} {path} HTTP/1.1\r\ncontent-length: {len(body)}\r\n".encode()
        with suppress(OSError, TimeoutError):
            async with asyncio.timeout(_REQUEST_TIMEOUT_SECONDS) as timeout:
                connection = await self._acquire_connection()
                await connection.send_request([request_head, self._headers, b"\r\n", body], response)
            self._idle_connections.append(connection)
        response.seconds = time.monotonic() - start
        response.timed_out = timeout.expired()
        response.headers_received.set()
        return response

    def _is_correct(self, response: ClientResponse, workload: Workload) -> bool:
        body = response.body
        expected = workload.body
        if workload.is_endless:
            body, token_count = _TIMESTAMP_PATTERN.subn(TIMESTAMP_PLACEHOLDER.encode(), body)
            expected = b"".join([*workload.events[: 1 + token_count], workload.build_terminal_events(token_count)])
        if body == expected:
            return True
        if self._endpoint.rewrites_body or workload.response_factory:
            return response.parse_completion(workload) == workload.expected_completion
        return workload.stream and _HEARTBEAT.sub(b"", body) == expected

    async def _acquire_connection(self) -> _Connection:
        while self._idle_connections:
            if not (connection := self._idle_connections.pop()).transport.is_closing():
                return connection
        loop = asyncio.get_running_loop()
        endpoint = self._endpoint
        _, connection = await loop.create_connection(_Connection, "127.0.0.1", endpoint.port, ssl=endpoint.tls)
        self._connections.append(connection)
        return connection


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self._parser = httptools.HttpResponseParser(self)
        self._response_done: asyncio.Future[None] | None = None

    def send_request(self, request: list[bytes], response: ClientResponse) -> asyncio.Future[None]:
        self._response = response
        self._response_done = asyncio.get_running_loop().create_future()
        self.transport.writelines(request)
        return self._response_done

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_headers_complete(self) -> None:
        self._response.status = self._parser.get_status_code()
        self._response.headers_received.set()

    def on_body(self, data: bytes) -> None:
        self._response.chunks.append(data)
        self._response.arrival_times.append(time.monotonic())

    def on_message_complete(self) -> None:
        self._response.is_complete = True
        if not self._parser.should_keep_alive():
            self.transport.close()
        self._finish_exchange()

    def connection_lost(self, error: Exception | None) -> None:
        self._finish_exchange()

    def _finish_exchange(self) -> None:
        if self._response_done and not self._response_done.done():
            self._response_done.set_result(None)
