"""Collects one response. `response_head.py` parses its status line and headers, and llhttp parses its body."""

import re
from collections.abc import Callable

from httptools import HttpResponseParser

from finish_guard.models.headers import Headers
from finish_guard.upstream.curl.response_head import FramingError, ResponseHead, parse_response_head

_PROTOCOL = b"HTTP/"
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_BARE_CR = re.compile(rb"\r[^\n]")


class UnexpectedDataError(Exception):
    """The bytes are not the start of a response, or follow the end of one."""


class ResponseCollector:
    """`feed` raises `UnexpectedDataError`, `FramingError` or `HttpParserError`, always for a byte past the end."""

    def __init__(self, method: str) -> None:
        self.status: int | None = None  # None until the headers are complete.
        self.headers: Headers = []
        self.body_chunks: list[bytes] = []
        self.is_complete = False
        self.keep_alive = False
        self.is_close_delimited = False
        # Replaced with llhttp's `feed_data` for the body, which saves one function call per token.
        self.feed: Callable[[memoryview], None] = self._feed_head
        self.on_body = self.body_chunks.append
        self._method = method
        self._buffer = bytearray()  # The incomplete status line and headers.

    def close(self) -> None:
        del self.feed  # Breaks a reference cycle.

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise UnexpectedDataError

    def on_message_complete(self) -> None:
        self.is_complete = True

    def _feed_head(self, data: memoryview) -> None:
        search_start = max(0, len(self._buffer) - 2)  # `_END_OF_HEAD` can span two reads.
        self._buffer += data
        while head := self._pop_head(search_start):
            if head.status >= 200 or head.status == 101:  # Any other status is an interim response.
                self._start_body(head)
                self.feed(memoryview(self._buffer))
                self._buffer = bytearray()
                return
            search_start = 0

    def _pop_head(self, search_start: int) -> ResponseHead | None:
        """Removes one head from the buffer. Raises as soon as the bytes cannot become one, to avoid a hang."""
        buffer = self._buffer
        while buffer.startswith((b"\r", b"\n")):
            del buffer[0]
        if not _PROTOCOL.startswith(buffer[: len(_PROTOCOL)]):
            raise UnexpectedDataError
        end = _END_OF_HEAD.search(buffer, search_start)
        if _BARE_CR.search(buffer, search_start, end.end() if end else len(buffer)):
            raise FramingError("the head has a CR without an LF")
        if not end:
            return None
        head = parse_response_head(bytes(buffer[: end.start()]).removesuffix(b"\r"))
        del buffer[: end.end()]
        return head

    def _start_body(self, head: ResponseHead) -> None:
        """Feeds llhttp a minimal head with the selected framing, so that it cannot select a different framing."""
        self.status = head.status
        self.headers = head.headers
        self.keep_alive = head.keep_alive
        if self._method == "HEAD" or head.status in (101, 204, 304):
            framing = b"content-length: 0\r\n"
            if head.status == 101 or head.is_chunked or head.content_length:
                self.keep_alive = False  # the server may still send the body that it declared
        elif head.is_chunked:
            framing = b"transfer-encoding: chunked\r\n"
        elif head.content_length is not None:
            framing = b"content-length: %d\r\n" % head.content_length
        else:
            framing = b""
            self.is_close_delimited = True

        parser = HttpResponseParser(self)
        parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_chunked_length=True,
            lenient_keep_alive=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )
        parser.feed_data(b"HTTP/1.1 200 OK\r\n%b\r\n" % framing)
        self.feed = parser.feed_data
