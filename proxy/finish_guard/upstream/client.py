"""Sends one request through an httpx transport, and converts the transport's exceptions to values."""

from collections.abc import AsyncIterator
from functools import lru_cache
from itertools import starmap

import httpx

from finish_guard.models.errors import ProxyError
from finish_guard.models.headers import Headers
from finish_guard.upstream.headers import is_valid_header
from finish_guard.upstream.response import (
    NO_RESPONSE_FAILURE,
    TransportFailure,
    UpstreamResponse,
    UpstreamTransportError,
)

_parse_url = lru_cache(maxsize=64)(httpx.URL)


class _UploadStream(httpx.AsyncByteStream):
    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._chunks


class HttpClient:
    def __init__(self, transport: httpx.AsyncBaseTransport, connect_timeout: float) -> None:
        self._transport = transport
        self._timeout = {"connect": connect_timeout}

    async def send_request(
        self,
        method: str,
        url: str,
        headers: Headers,
        body: bytes | AsyncIterator[bytes],
        force_new_connection: bool = False,
    ) -> UpstreamResponse | TransportFailure:
        """`force_new_connection` bypasses the connection pool and the DNS cache."""
        stream = httpx.ByteStream(body) if isinstance(body, bytes) else _UploadStream(body)
        try:
            target = _parse_url(url)
        except httpx.InvalidURL:
            raise ProxyError("invalid_request", "the URL is too long or has characters that must be encoded") from None
        if not all(starmap(is_valid_header, headers)):
            raise ProxyError("invalid_request", "a header has characters that HTTP does not allow")
        extensions = {"timeout": self._timeout, "fresh": force_new_connection}
        request = httpx.Request(method, target, headers=headers, stream=stream, extensions=extensions)
        try:
            return UpstreamResponse(await self._transport.handle_async_request(request))
        except httpx.TransportError as error:
            return error.failure if isinstance(error, UpstreamTransportError) else NO_RESPONSE_FAILURE

    async def close(self) -> None:
        await self._transport.aclose()
