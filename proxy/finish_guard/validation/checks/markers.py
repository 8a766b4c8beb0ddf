"""Finds the model's markers in a text, except those that it only quotes or mentions.

A pattern runs only near a few literal prefilters, because a scan of a large completion would block other requests.
"""

import re
from collections.abc import Iterator

from finish_guard.validation.checks.markdown import ByteText, MarkdownSpans, is_mention

LESS_THAN = ord("<")  # Searching bytes for an integer is faster than for a one-byte string.
# The limit per prefilter, from each end of the text. A text with more matches is discussing the markup.
_MAX_MATCHES = 100
_MAX_SEARCH_BYTES = 512 * 1024  # Searched for tags, from the first and from the last angle bracket.
_MAX_PREFIX_BYTES = 24  # from the start of a marker to its prefilter
_MAX_SUFFIX_BYTES = 256  # from the prefilter to the end of the marker


def find_unquoted_markers(
    text: ByteText, pattern: re.Pattern[bytes], prefilters: tuple[bytes, ...], in_json: bool, may_end_text: bool = True
) -> Iterator[re.Match[bytes]]:
    """`may_end_text` says whether a marker at the very end of `text` can be a mention."""
    spans = MarkdownSpans(text, in_json)
    scanned_to = 0
    for offset in sorted({offset for prefilter in prefilters for offset in _find_offsets(text, prefilter)}):
        match = pattern.search(text, max(scanned_to, offset - _MAX_PREFIX_BYTES), offset + _MAX_SUFFIX_BYTES)
        while match and match.end() <= offset:
            # The match is an earlier marker, possibly without its start.
            match = pattern.search(text, match.end(), offset + _MAX_SUFFIX_BYTES)
        if match and match.start() <= offset:
            scanned_to = match.end()
            if not is_mention(text, *match.span(), may_end_text) and not spans.is_quoted(match.start()):
                yield match


def _find_offsets(text: ByteText, prefilter: bytes) -> Iterator[int]:
    # A single byte is found a hundred times faster than a string, so the bytes of `prefilter` narrow the range first.
    first_offsets = [text.find(byte) for byte in prefilter]
    if -1 in first_offsets:
        return
    start = max(0, max(first_offsets) - len(prefilter))
    end = min(text.rfind(byte) for byte in prefilter) + len(prefilter)
    search_bytes = _MAX_SEARCH_BYTES if prefilter.startswith(b"<") else len(text)
    head_end = min(end, start + search_bytes)
    tail_start = max(start, end - search_bytes)
    for _ in range(_MAX_MATCHES):
        if (offset := text.find(prefilter, start, head_end)) < 0:
            start = max(start, head_end - len(prefilter))
            break
        yield offset
        start = offset + 1
    for _ in range(_MAX_MATCHES):
        if (end := text.rfind(prefilter, max(start, tail_start), end)) < 0:
            break
        yield end
