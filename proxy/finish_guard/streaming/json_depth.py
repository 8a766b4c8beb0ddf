"""Tracks the nesting depth of a growing JSON document, to detect the fragment that completes it."""

import re

_WHITESPACE = re.compile(rb"\s*+")
_STRING_CONTENT = rb'(?:[^"\\]++|\\.)*+'
_UNTIL_QUOTE = re.compile(_STRING_CONTENT, re.DOTALL)
_UNTIL_BRACKET = re.compile(rb'(?:[^"{}\[\]]++|"%b")*+' % _STRING_CONTENT, re.DOTALL)
_QUOTE = ord('"')
_BACKSLASH = ord("\\")
# A larger fragment is treated as the last one, because scanning it would be slow.
_MAX_FRAGMENT_BYTES = 64 * 1024


class JsonDepthTracker:
    """Scans each byte once. `has_opened` stays False unless the text starts as an object or an array."""

    def __init__(self) -> None:
        self.has_opened = False
        self._offset = 0
        self._depth = 0
        self._in_string = False

    def is_complete(self, document: bytearray) -> bool:
        """`document` is all the text received so far. Do not call this again after it returns True."""
        offset = self._offset
        end = len(document)
        if not self.has_opened:
            offset = self._offset = _find_match_end(_WHITESPACE, document, offset)
            if not document.startswith((b"{", b"["), offset):
                return False
            self.has_opened = True
        if end - offset > _MAX_FRAGMENT_BYTES:
            return True
        while (offset := _find_match_end(_UNTIL_QUOTE if self._in_string else _UNTIL_BRACKET, document, offset)) < end:
            if (byte := document[offset]) == _BACKSLASH:
                # The escaped character has not been received yet.
                break
            offset += 1
            if byte == _QUOTE:
                self._in_string = not self._in_string
            else:
                self._depth += 1 if byte in b"{[" else -1
                if not self._depth:
                    return True
        self._offset = offset
        return False


def _find_match_end(pattern: re.Pattern[bytes], document: bytearray, offset: int) -> int:
    match = pattern.match(document, offset)
    return match.end() if match else offset
