"""Responses of unknown length for HTTP/1.0 clients. uvicorn would use chunked encoding, which they cannot decode."""

import os
import socket
import struct
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from finish_guard.models.headers import get_header

_TLS_FATAL_ALERT = bytes.fromhex("15 0303 0002 02 50")  # an unencrypted internal_error record


class CloseDelimitedResponder:
    """Wraps `app` for one request. A clean close ends a complete body, and a TCP reset ends an incomplete one."""

    def __init__(self, app: ASGIApp, cycle: RequestResponseCycle) -> None:
        self._app = app
        self._cycle = cycle
        self._is_body_open = False  # a close-delimited body has started and has not ended

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._cycle.waiting_for_100_continue = False  # HTTP/1.0 has no interim responses

        async def send_unchunked_message(message: Message) -> None:
            self._prepare_cycle(message)
            await send(message)

        try:
            await self._app(scope, receive, send_unchunked_message)
        finally:
            if self._is_body_open:
                self._abort_connection()

    def _abort_connection(self) -> None:
        """Over TLS, nginx treats even a reset as a clean close, so a fatal TLS alert is sent first."""
        transport = self._cycle.transport
        if transport.get_extra_info("ssl_object") and not transport.is_closing():
            with suppress(OSError):  # the client has disconnected or stopped reading
                os.write(transport.get_extra_info("socket").fileno(), _TLS_FATAL_ALERT)
        transport.abort()

    def _prepare_cycle(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if get_header(message["headers"], b"content-length") is None:
                self._cycle.chunked_encoding = False
                self._set_body_open(True)
        elif self._is_body_open:
            # uvicorn checks each unchunked write against the remaining Content-Length.
            self._cycle.expected_content_length = len(message.get("body", b""))
            if not message.get("more_body"):
                self._set_body_open(False)

    def _set_body_open(self, is_open: bool) -> None:
        """With a linger time of 0 the kernel resets the connection on close, even if this process is killed."""
        self._is_body_open = is_open
        transport = self._cycle.transport
        if not transport.is_closing():
            linger = struct.pack("ii", is_open, 0)
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
