"""uvicorn's HTTP protocol, with header and write timeouts so that a slow client cannot occupy a connection."""

import asyncio
from collections.abc import Callable
from typing import Any, override

import httptools
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from finish_guard.server.http10 import CloseDelimitedResponder

FD_EXHAUSTED_STATE_KEY = "out_of_files"  # True in the ASGI `state` of a request that must be rejected.
_MAX_HEADER_BYTES = 256 * 1024


class DownstreamProtocol(HttpToolsProtocol):
    _write_timer: asyncio.TimerHandle | None = None
    _header_bytes: int | None = None  # None except while request headers are being received.

    def __init__(
        self, config: Config, state: ServerState, write_timeout: float, has_free_fds: Callable[[], bool]
    ) -> None:
        super().__init__(config, state, app_state={})
        self._write_timeout = write_timeout
        self._has_free_fds = has_free_fds

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, transport.close)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        if self._write_timer:
            self._write_timer.cancel()

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        """Keeps the idle timer running until the headers are complete. uvicorn cancels it at the first byte."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            return self.send_400_response("Invalid HTTP request received.")
        except httptools.HttpParserUpgrade as upgrade:
            return self._decline_upgrade(data[upgrade.args[0] :])
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES:
                return self.send_400_response("The request's headers are too large.")
        return None

    @override
    def _should_upgrade(self) -> bool:
        return True  # Makes uvicorn leave every upgrade request to `_decline_upgrade`.

    def _decline_upgrade(self, remaining_data: bytes | memoryview) -> None:
        """Parses the request again without `Upgrade`. Java's HttpClient offers h2c, which makes the parser skip the
        body.
        """
        if self.scope["method"] == "CONNECT":
            return self.send_400_response("This is not a forward proxy.")
        lines = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        request_line = b"%b %b HTTP/%b\r\n" % (
            self.scope["method"].encode(),
            self.url,
            self.scope["http_version"].encode(),
        )
        self.parser = httptools.HttpRequestParser(self)
        return self.data_received(b"".join([request_line, *lines, b"\r\n", remaining_data]))

    @override
    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    @override
    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._unset_keepalive_if_required()
        is_fd_exhausted = self.scope["state"][FD_EXHAUSTED_STATE_KEY] = not self._has_free_fds()
        super().on_headers_complete()
        if is_fd_exhausted:
            self.retire(within=0)  # Closes the connection after the response, to free its descriptor.

    @override
    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        if cycle.scope["http_version"] == "1.0":
            app = CloseDelimitedResponder(app, cycle)
        super()._start_asgi_task(cycle, app)

    @override
    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(self._write_timeout, self.transport.abort)

    @override
    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()
