"""Sends an httpx request as HTTP/1.1, adding only `Host` and the framing headers."""

from collections.abc import AsyncIterable

import httpx

from finish_guard.upstream.curl.connection import Connection
from finish_guard.upstream.curl.target import ConnectionTarget

_GENERATED_HEADERS = frozenset({b"host", b"content-length", b"transfer-encoding"})
# A body up to this size is sent in one write with the headers. A larger one costs too much to copy.
_MAX_COALESCED_BODY_BYTES = 64 * 1024


async def send_request(request: httpx.Request, target: ConnectionTarget, connection: Connection) -> None:
    if isinstance(request.stream, httpx.ByteStream):
        body = b"".join(request.stream)
        has_length = body or request.method in ("POST", "PUT", "PATCH")
        head = _serialize_head(request, target, b"content-length: %d\r\n" % len(body) if has_length else b"")
        if len(body) <= _MAX_COALESCED_BODY_BYTES:
            await connection.send(head + body)
        else:
            await connection.send(head)
            await connection.send(body)
        return

    assert isinstance(request.stream, AsyncIterable)
    length = request.headers.get("content-length")
    framing = b"content-length: %d\r\n" % int(length) if length else b"transfer-encoding: chunked\r\n"
    await connection.send(_serialize_head(request, target, framing))
    async for chunk in request.stream:
        if chunk:
            await connection.send(chunk if length else b"%x\r\n%b\r\n" % (len(chunk), chunk))
    if not length:
        await connection.send(b"0\r\n\r\n")


def _serialize_head(request: httpx.Request, target: ConnectionTarget, framing: bytes) -> bytes:
    request_target = target.origin + request.url.raw_path if target.is_forwarded else request.url.raw_path
    header_lines = b"".join(
        [b"%b: %b\r\n" % header for header in request.headers.raw if header[0].lower() not in _GENERATED_HEADERS]
    )
    return b"%b %b HTTP/1.1\r\n%b%b%b\r\n" % (
        request.method.encode(),
        request_target,
        target.header_lines,
        header_lines,
        framing,
    )
