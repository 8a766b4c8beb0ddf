"""The only caller of ASGI `receive`. It reads the request body and detects a client disconnect."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from starlette.types import Receive

from finish_guard.models.errors import ErrorDetail

_REQUEST_TIMEOUT_ERROR = ErrorDetail("request_timeout")


class RequestReader:
    def __init__(self, receive: Receive) -> None:
        self.cancel_scope = asyncio.timeout(None)  # Encloses the handling of this request. `cancel_request` expires it.
        self.cancel_error: ErrorDetail | None = None
        self._receive = receive
        self._disconnect_task: asyncio.Task[None] | None = None

    async def iter_body(self, max_bytes: int, timeout: float, too_large: ErrorDetail) -> AsyncIterator[bytes]:
        """Cancels the request past `max_bytes` or `timeout`. It cannot raise, as another task may be reading."""
        timer = asyncio.get_running_loop().call_later(timeout, self.cancel_request, _REQUEST_TIMEOUT_ERROR)
        received_bytes = 0
        has_more_body = True
        try:
            while has_more_body:
                message = await self._receive()
                if message["type"] == "http.disconnect":
                    await self._cancel_and_wait(None)
                received_bytes += len(message["body"])
                if received_bytes > max_bytes:
                    await self._cancel_and_wait(too_large)
                has_more_body = message["more_body"]
                if not has_more_body:
                    self.watch_disconnect()
                yield message["body"]
        finally:
            timer.cancel()

    def watch_disconnect(self) -> None:
        """Starts a task that cancels the request when the client disconnects. The body must have been read."""
        self._disconnect_task = asyncio.create_task(self._cancel_on_disconnect())

    def cancel_request(self, error: ErrorDetail | None) -> None:
        """Cancels the request at its current `await`. An `error` of None means that the client disconnected."""
        with suppress(RuntimeError):  # `cancel_scope` has already exited.
            self.cancel_scope.reschedule(0)
            self.cancel_error = error

    async def wait_for_disconnect(self, seconds: float) -> None:
        """Waits at most `seconds` for the client to disconnect."""
        if self._disconnect_task:
            await asyncio.wait([self._disconnect_task], timeout=seconds)

    async def _cancel_and_wait(self, error: ErrorDetail | None) -> None:
        self.cancel_request(error)
        await asyncio.Future()  # Blocks until the cancellation is delivered.

    async def _cancel_on_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.cancel_request(None)
