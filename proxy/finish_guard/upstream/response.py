"""An upstream response whose headers have arrived, and the failures of the transport."""

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import httpx

from finish_guard.models.errors import ErrorDetail
from finish_guard.models.headers import Headers
from finish_guard.upstream.decoding import ContentDecoder, ContentDecodingError, get_content_encoding


@dataclass(frozen=True, slots=True)
class TransportFailure:
    kind: str
    error: ErrorDetail


class UpstreamTransportError(httpx.TransportError):
    """Carries a `TransportFailure`, which is more specific than httpx's exceptions."""

    def __init__(self, failure: TransportFailure) -> None:
        super().__init__(failure.error.description)
        self.failure = failure


FD_EXHAUSTED_ERROR = ErrorDetail("overloaded", "the proxy has reached its limit on open files")
CONNECTION_DROPPED_FAILURE = TransportFailure(
    "dropped", ErrorDetail("incomplete_response", "the connection dropped before the response ended")
)
# Under TLS 1.3, a missing client certificate causes the same failure.
NO_RESPONSE_FAILURE = TransportFailure(
    "dropped",
    ErrorDetail(
        "incomplete_response",
        "the upstream closed the connection without a response",
        "Send the request again. If it always happens, the upstream may require upstream.client_cert.",
    ),
)
CONTENT_DECODING_FAILURE = TransportFailure(
    "protocol", ErrorDetail("malformed_response", "the body's content-encoding cannot be decoded")
)


class ClosableStream(httpx.AsyncByteStream):
    """A body with a synchronous `close`, which a task can call while it is being cancelled."""

    @abstractmethod
    def close(self) -> None: ...

    async def aclose(self) -> None:
        self.close()


class UpstreamResponse:
    """`read` returns the decoded bytes that have arrived, and `read_raw` the encoded bytes.

    Both return b"" at the end of the body. Cancelling a read loses no data.
    """

    def __init__(self, response: httpx.Response) -> None:
        self.status = response.status_code
        self.headers: Headers = [(name.lower(), value) for name, value in response.headers.raw]
        self.transport_failure: TransportFailure | None = None  # Set if the body ends with an error.
        assert isinstance(response.stream, httpx.AsyncByteStream)
        self._stream = response.stream
        self._read_next_chunk = aiter(response.stream).__anext__
        self.read: Callable[[], Awaitable[bytes]] = self.read_raw
        if encoding := get_content_encoding(self.headers):
            self._decoder = ContentDecoder(encoding)
            self.read = self._read_decoded

    async def read_raw(self) -> bytes:
        try:
            return await self._read_next_chunk()
        except StopAsyncIteration:
            return b""
        except httpx.TransportError as error:
            self.transport_failure = (
                error.failure if isinstance(error, UpstreamTransportError) else CONNECTION_DROPPED_FAILURE
            )
            return b""

    async def _read_decoded(self) -> bytes:
        try:
            decoded = await self._decoder.read(self.read_raw)
        except ContentDecodingError:
            self.transport_failure = CONTENT_DECODING_FAILURE
            return b""
        if not decoded and not self._decoder.is_eof:
            self.transport_failure = self.transport_failure or CONNECTION_DROPPED_FAILURE
        return decoded

    def close(self) -> None:
        """Returns the connection to the pool if the body was read completely, and closes it otherwise."""
        if isinstance(self._stream, ClosableStream):
            self._stream.close()
        else:
            self._close_task = asyncio.create_task(self._stream.aclose())
        vars(self).pop("read", None)  # Breaks a reference cycle.
