"""One request on a connection, and its response. They are independent, so the response may precede the upload's end."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Self

import httpx
import pycurl
from httptools import HttpParserError

from finish_guard.upstream.curl.connection import Connection
from finish_guard.upstream.curl.errors import HEADERS_TOO_LARGE_FAILURE, INVALID_HTTP_FAILURE, build_framing_failure
from finish_guard.upstream.curl.response import ResponseCollector, UnexpectedDataError
from finish_guard.upstream.curl.response_head import FramingError
from finish_guard.upstream.response import (
    CONNECTION_DROPPED_FAILURE,
    NO_RESPONSE_FAILURE,
    ClosableStream,
    TransportFailure,
    UpstreamTransportError,
)

# Applies backpressure from a slow client to the upstream. Also limits the response headers.
_MAX_UNREAD_BYTES = 128 * 1024


class HTTP11Exchange(ClosableStream):
    """Each iteration returns all bytes that have arrived. An error is raised only after the bytes that precede it.

    If data arrives while earlier bytes are unread, the connection is paused until the next iteration reads both.
    """

    def __init__(self, connection: Connection, method: str, release_connection: Callable[[Connection], None]) -> None:
        self._connection = connection
        self._release_connection = release_connection
        self._response = ResponseCollector(method)
        self._chunks = self._response.body_chunks
        self._unread_bytes = 0
        self._waiter: asyncio.Future[None] | None = None
        self._send_task: asyncio.Task[None] | None = None
        self._is_sending = True
        self._is_reusable = True
        self._is_finished = False
        self._error: BaseException | None = None
        connection.on_data = self._on_readable

    async def start(self, request: Coroutine[None, None, None]) -> httpx.Response:
        """Starts the `request` coroutine, and returns as soon as the response headers have arrived."""
        response = self._response
        loop = self._connection.loop
        try:
            self._send_task = asyncio.Task(self._send_request(request), loop=loop, eager_start=True)
            while response.status is None:
                if self._error:
                    raise self._error
                self._waiter = loop.create_future()
                await self._waiter
        except BaseException:
            self.close()
            raise
        return httpx.Response(response.status, headers=response.headers, stream=self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        chunks = self._chunks
        connection = self._connection
        if connection.is_paused and not self._is_finished:
            self._read_available_data()
            if not chunks and not self._is_finished:
                connection.resume()
        while not chunks:
            if self._is_finished:
                raise self._error or StopAsyncIteration
            self._waiter = connection.loop.create_future()
            await self._waiter
        data = b"".join(chunks)
        chunks.clear()
        self._unread_bytes = 0
        return data

    def close(self) -> None:
        self._finish_exchange(None)
        self._chunks.clear()
        # A later read must raise instead of reporting the end of the body.
        self._error = UpstreamTransportError(CONNECTION_DROPPED_FAILURE)

    async def _send_request(self, request: Coroutine[None, None, None]) -> None:
        try:
            await request
        except pycurl.error:  # The upstream has stopped reading, and its response may contain the reason.
            self._is_reusable = False
        except Exception as error:  # Raised by the iterator that supplies the upload.
            self._finish_exchange(error)
        self._is_sending = False
        if self._response.is_complete:
            self._finish_exchange(None, self._is_reusable)

    def _on_readable(self) -> None:
        if self._chunks:
            self._connection.pause()
        else:
            self._read_available_data()
            self._wake_reader()

    def _read_available_data(self) -> None:
        """Reads until `BlockingIOError`, because the socket is not readable for bytes in the TLS buffer."""
        response = self._response
        connection = self._connection
        try:
            while self._unread_bytes < _MAX_UNREAD_BYTES:
                size = connection.receive_into(connection.buffer)
                if not size:
                    return self._handle_disconnect(is_clean=True)
                self._unread_bytes += size
                response.feed(connection.buffer[:size])
                # After a 2xx status, the remainder of the request body is still sent.
                if response.is_complete and (not self._is_sending or (response.status or 0) >= 300):
                    return self._finish_exchange(None, self._is_reusable and not self._is_sending)
        except BlockingIOError:
            return None
        except pycurl.error as error:
            # libcurl requires a TLS close_notify before the close, but the SDKs do not.
            return self._handle_disconnect(is_clean="close_notify" in str(error))
        except UnexpectedDataError:
            return self._handle_read_failure(INVALID_HTTP_FAILURE)
        except (FramingError, HttpParserError) as error:
            return self._handle_read_failure(build_framing_failure(str(error)))
        if not self._chunks:  # `_MAX_UNREAD_BYTES` arrived without any body data.
            return self._handle_read_failure(HEADERS_TOO_LARGE_FAILURE)
        return connection.pause()

    def _handle_disconnect(self, is_clean: bool) -> None:
        if is_clean and self._response.is_close_delimited:
            self._finish_exchange(None)
        else:
            self._handle_read_failure(
                NO_RESPONSE_FAILURE if self._response.status is None else CONNECTION_DROPPED_FAILURE
            )

    def _handle_read_failure(self, failure: TransportFailure) -> None:
        """Finishes the exchange. `failure` applies only if the response is incomplete."""
        self._finish_exchange(None if self._response.is_complete else UpstreamTransportError(failure))

    def _finish_exchange(self, error: BaseException | None, is_reusable: bool = False) -> None:
        if self._is_finished:
            return
        self._is_finished = True
        self._error = error
        if self._send_task and self._is_sending:
            self._send_task.cancel()
        self._send_task = None  # Breaks the reference cycle through the cancelled task.
        if is_reusable and self._response.keep_alive:
            self._connection.on_data = None
            self._connection.resume()
            self._release_connection(self._connection)
        else:
            self._connection.close()
        self._response.close()
        self._wake_reader()

    def _wake_reader(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
