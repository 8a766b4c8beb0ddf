"""Splits a byte stream into server-sent events, and reports the end offset of each.

The decoder scans each byte once, however the stream is split into chunks. `CompressedBuffer` stores the bytes to relay.
"""

import re
from codecs import BOM_UTF8

SSEEvent = tuple[bytes, bytes, int]  # The name, the data and the end offset in the stream.

# The event name for a line that is not an SSE field, such as a bare JSON error, an HTML page or a partial event. The
# standard ignores such lines, but that would lose text silently.
INVALID_LINE = b"\n"

KEEP_ALIVE_COMMENT = b": keep-alive\n\n"

_CR = ord("\r")
_BARE_CR = re.compile(rb"\r(?!\n)")
_IGNORED_PREFIXES = (b":", b"id:", b"retry:")


class SSEDecoder:
    def __init__(self) -> None:
        self.pending_bytes = 0  # The approximate size of the unterminated event.
        self._offset = 0
        self._partial_line: list[bytes] = []  # The fragments of the unterminated line.
        self._name = b""
        self._data: list[bytes] = []
        self._has_pending_cr = False

    def feed(self, chunk: bytes) -> list[SSEEvent]:
        events: list[SSEEvent] = []
        lines = self._split_lines(chunk)
        offset = self._offset
        name = self._name
        data = self._data
        for line in lines:
            offset += len(line) + 1
            # The space after the colon and a trailing CR are not stripped, because both are JSON whitespace.
            if line and (value := line.removeprefix(b"data:")) != line:
                data.append(value)
            elif not line or line == b"\r":
                if data or name:
                    events.append((name, b"\n".join(data), offset))
                    name = b""
                    data = []
            elif (value := line.removeprefix(b"event:")) != line:
                if name is not INVALID_LINE:
                    name = value.strip()
            elif not line.startswith(_IGNORED_PREFIXES) and not line.isspace():
                name = INVALID_LINE
                data.append(line)
        self._offset = offset
        self._name = name
        self._data = data
        if not data and not self._partial_line:
            self.pending_bytes = 0
        elif events:
            self.pending_bytes = sum(map(len, self._partial_line))
        else:
            self.pending_bytes += len(chunk)
        return events

    def _split_lines(self, chunk: bytes) -> list[bytes]:
        """Returns the lines that `chunk` terminates, and stores the remainder. Skips a BOM at offset 0."""
        if self._has_pending_cr or _CR in chunk:
            chunk = self._normalize_line_endings(chunk)
        lines = chunk.split(b"\n")
        remainder = lines.pop()
        if self._partial_line and lines:
            lines[0] = b"".join([*self._partial_line, lines[0]])
            self._partial_line.clear()
        if remainder:
            self._partial_line.append(remainder)
        if not self._offset and lines and lines[0].startswith(BOM_UTF8):
            lines[0] = lines[0].removeprefix(BOM_UTF8)
            self._offset = len(BOM_UTF8)
        return lines

    def finish(self) -> list[SSEEvent]:
        """Returns the last event, if the stream ended without its terminating blank line."""
        return self.feed(b"\n\n\n")

    def _normalize_line_endings(self, chunk: bytes) -> bytes:
        """Replaces each bare CR with LF. A trailing CR is deferred to the next chunk, because it may start a CRLF."""
        if self._has_pending_cr:
            chunk = b"\r" + chunk
        self._has_pending_cr = chunk.endswith(b"\r")
        return _BARE_CR.sub(b"\n", chunk[:-1] if self._has_pending_cr else chunk)


def encode_event(data: bytes, name: bytes = b"") -> bytes:
    return (b"event: %b\n" % name if name else b"") + b"data: %b\n\n" % data


def build_comment(last_chunk: bytes) -> bytes:
    """Returns the keep-alive comment to send after `last_chunk`.

    The comment has no blank line if `last_chunk` has an `id:` line. After such a line, the openai SDK treats every
    blank line as an event and fails to parse it.
    """
    has_event_id = last_chunk.startswith(b"id:") or b"\nid:" in last_chunk
    return KEEP_ALIVE_COMMENT[:-1] if has_event_id else KEEP_ALIVE_COMMENT
