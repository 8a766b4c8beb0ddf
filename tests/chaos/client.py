"""A minimal HTTP client that sends one request at a time. It can read slowly, or disconnect early."""

import asyncio
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from httptools import HttpResponseParser

from tests.chaos.workload import READ_TIMEOUT_SECONDS


@dataclass
class ClientResponse:
    """Everything that a client received. httptools calls the `on_` methods."""

    status: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    is_complete: bool = False  # The HTTP message ended normally.
    client_disconnected: bool = False
    closed_on_error: bool = False  # The client closed the connection at the error event, before the response ended.
    seconds: float = 0

    def on_header(self, name, value):
        self.headers[name.decode().lower()] = value.decode()

    def on_body(self, data):
        self.body += data

    def on_message_complete(self):
        self.is_complete = True


class Client:
    def __init__(self, port):
        self._address = ("127.0.0.1", port)
        self._loop = asyncio.get_running_loop()
        self._socket = None

    def close(self):
        if self._socket:
            self._socket.close()
        self._socket = None

    async def send_request(self, request):
        response = ClientResponse()
        rng = request.client_rng
        data = _encode_request(request)
        started_at = request.last_read_at = monotonic()
        try:
            await self._connect(use_small_buffer=request.client_behavior == "slow")
            if request.client_behavior == "disconnects" and rng.random() < 0.1:
                await self._loop.sock_sendall(self._socket, data[: rng.randrange(len(data))])
                return ClientResponse(client_disconnected=True)
            await self._loop.sock_sendall(self._socket, data)
            if request.client_behavior == "disconnects":
                with suppress(TimeoutError):
                    async with asyncio.timeout(rng.choice((0, 0.01, 0.1, 0.5)) * rng.random()):
                        await self._read_response(request, response)
                response.client_disconnected = not response.is_complete
            else:
                await self._read_response(request, response)
            return response
        finally:
            response.seconds = monotonic() - started_at
            if not response.is_complete or request.client_behavior != "normal":
                self.close()

    async def _connect(self, use_small_buffer):
        if use_small_buffer:
            self.close()
        if not self._socket:
            self._socket = socket.socket()
            self._socket.setblocking(False)
            if use_small_buffer:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
            await self._loop.sock_connect(self._socket, self._address)

    async def _read_response(self, request, response):
        parser = HttpResponseParser(response)
        rng = request.client_rng
        remaining_pauses = 5 if request.client_behavior == "slow" else 0
        waits_for_abort = rng.random() < 0.2  # The abort takes a second, and SDKs disconnect at the error event.
        with suppress(ConnectionError):
            while data := await self._loop.sock_recv(self._socket, rng.randint(1, 500) if remaining_pauses else 65536):
                request.read_count += 1
                request.last_read_at = monotonic()
                parser.feed_data(data)
                response.status = parser.get_status_code()
                body = response.body
                if response.is_complete or (request.client_behavior == "disconnects" and body):
                    return
                if not waits_for_abort and body.endswith(b"\n\n") and b"event: error\n" in body[-3000:]:
                    response.closed_on_error = True
                    return
                if remaining_pauses:
                    remaining_pauses -= 1
                    await asyncio.sleep(rng.random() * 0.1)


def _encode_request(request):
    lines = [
        f"POST {request.path} HTTP/1.1",
        "host: 127.0.0.1",
        f"x-api-key: {request.key}" if request.dialect == "messages" else f"authorization: Bearer {request.key}",
        f"x-request-id: {request.marker}",
        f"x-finish-guard-profile: {','.join(request.profiles)}",
        "content-type: application/json",
        f"content-length: {len(request.body)}",
    ]
    if request.has_short_timeout:
        lines.append(f"x-stainless-read-timeout: {READ_TIMEOUT_SECONDS}")
    return "\r\n".join([*lines, "", ""]).encode() + request.body
