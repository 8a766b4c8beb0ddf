"""Parses a response's status line and headers, and decides how its body is framed (RFC 9112, section 6.3).

llhttp rejects some heads that httpx and curl read, and in its lenient mode it misreads others.
"""

import re

from msgspec import Struct

from finish_guard.models.headers import Headers

_STATUS_LINE = re.compile(rb"HTTP/(\d\.\d) +([1-9]\d\d)(?:[ \t].*)?")
_HEADER_LINE = re.compile(rb"([\w!#$%&'*+.^`|~-]+):(.*)")
_LINE_FOLD = re.compile(rb"\n[ \t]+")
_CONTENT_LENGTH = re.compile(rb"0*(\d{1,18})")


class FramingError(Exception):
    """The message names the cause, and never quotes the response."""


class ResponseHead(Struct, frozen=True):
    status: int
    headers: Headers  # with at most one Content-Length, and none if the body is chunked
    is_chunked: bool
    content_length: int | None
    keep_alive: bool


def parse_response_head(data: bytes) -> ResponseHead:
    """`data` excludes the line break and the empty line that end the head. Raises `FramingError`."""
    status_line, *header_lines = _LINE_FOLD.sub(b" ", data.replace(b"\r\n", b"\n")).split(b"\n")
    match = _STATUS_LINE.fullmatch(status_line)
    if not match:
        raise FramingError("the status line is malformed")
    headers = [_parse_header(line) for line in header_lines]

    tokens = _collect_framing_tokens(headers)
    connection_options = tokens[b"connection"]
    is_persistent = match[1] == b"1.1" or b"keep-alive" in connection_options
    keeps_alive = is_persistent and b"close" not in connection_options

    is_chunked = _is_chunked(tokens[b"transfer-encoding"])
    content_length = None if is_chunked else _parse_content_length(tokens[b"content-length"])
    normalized = [header for header in headers if header[0] != b"content-length"]
    if is_chunked and len(normalized) < len(headers):
        keeps_alive = False  # an intermediary may have framed the body by the Content-Length
    if content_length is not None:
        normalized.append((b"content-length", b"%d" % content_length))
    return ResponseHead(int(match[2]), normalized, is_chunked, content_length, keeps_alive)


def _parse_header(line: bytes) -> tuple[bytes, bytes]:
    match = _HEADER_LINE.fullmatch(line)
    if not match:
        raise FramingError("a header line has no colon or an invalid name")
    return match[1].lower(), match[2].strip()


def _collect_framing_tokens(headers: Headers) -> dict[bytes, set[bytes]]:
    """Returns the comma-separated values of each header that affects the framing, in lower case."""
    tokens: dict[bytes, set[bytes]] = {b"connection": set(), b"transfer-encoding": set(), b"content-length": set()}
    for name, value in headers:
        if name in tokens:
            tokens[name].update(map(bytes.strip, value.lower().split(b",")))
    return tokens


def _is_chunked(tokens: set[bytes]) -> bool:
    codings = tokens - {b"identity", b""}
    if codings - {b"chunked"}:
        raise FramingError("Transfer-Encoding names a coding other than chunked")
    return bool(codings)


def _parse_content_length(tokens: set[bytes]) -> int | None:
    lengths = set()
    for token in tokens:
        match = _CONTENT_LENGTH.fullmatch(token)
        if not match:
            raise FramingError("Content-Length is not a decimal number of at most 18 digits")
        lengths.add(int(match[1]))
    if len(lengths) > 1:
        raise FramingError("Content-Length has conflicting values")
    return lengths.pop() if lengths else None
