"""Tells whether an offset in Markdown text is quoted as code, or only mentioned in prose. The work is bounded."""

import re
from bisect import bisect
from functools import cached_property

ByteText = bytes | bytearray

_MAX_FENCES = 2000
_MAX_LINE_BYTES = 2000  # Searched in each direction.
# What may precede a fence: indentation, a blockquote, list or diff marker, or the start of a JSON string.
_BEFORE_FENCE = re.compile(rb'[\s>+]*(?:(?:[-*]|\d+[.)]) +)?|.*": ?"')
_FENCE = re.compile(rb"(`{3,80}+)(?![^`\n]{0,200}`)|(~{3,80})")
_QUOTE_MARKS = tuple(mark.encode() for mark in ("'", "“", "「", '\\"'))

_CJK_LETTER = rb"(?:[\xe4-\xe9][\x80-\xbf]|\xe3[\x81-\x83])[\x80-\xbf]"  # Han and kana, which take no word spaces
_SPACED_WORD_BEFORE = re.compile(rb"[^\s.!?:>](?<!%b) \Z" % "。".encode())
_CJK_LETTER_BEFORE = re.compile(_CJK_LETTER + rb"\Z")
_PUNCTUATION_BEFORE = re.compile(r"(?:: |\(| \*\*|，|、|：|；|（)\Z".encode())
_BULLET_BEFORE = re.compile(rb"(?:\A|\n) {0,8}(?:[-*]|\d{1,3}\.) \Z")
_SENTENCE_CONTINUATION = re.compile(r" [^\s<]|[.,;:!?)]|\*\*|，|。|、|；|：|！|？|）|".encode() + _CJK_LETTER)
_END_OF_TEXT = re.compile(rb"\s{0,200}\Z")
# The operators of a regular expression, or the slash of sed.
_PATTERN_BEFORE = re.compile(rb"(?:(?:(?<![\w.\x80-\xff])\.|\]|\\[A-Za-z])[*+]\??\)?|\b[sm]/|[ (]/|\^)\Z")
_PATTERN_AFTER = re.compile(rb"\\[sS]|\(?\.[*+]")


def follows_word(text: ByteText, offset: int) -> bool:
    """Whether a word of an unfinished sentence precedes `offset`."""
    before = text[max(0, offset - 4) : offset]
    return bool(_SPACED_WORD_BEFORE.search(before) or _CJK_LETTER_BEFORE.search(before))


def is_mention(text: ByteText, start: int, end: int, may_end_text: bool = True) -> bool:
    """Whether the tag at `text[start:end]` is a word in a sentence, a list item or part of a regular expression."""
    before = text[max(0, start - 16) : start]
    if _PATTERN_BEFORE.search(before) or _PATTERN_AFTER.match(text, end) or _BULLET_BEFORE.search(before):
        return True
    if _SENTENCE_CONTINUATION.match(text, end):
        return follows_word(text, start) or bool(_PUNCTUATION_BEFORE.search(before))
    # At the end of the text, only a space tells a mention from a leak.
    return may_end_text and bool(_SPACED_WORD_BEFORE.search(before) and _END_OF_TEXT.match(text, end))


class MarkdownSpans:
    def __init__(self, text: ByteText, in_json: bool = False) -> None:
        self._text = text
        # In JSON, an unescaped double quote only starts a value.
        self._quote_marks = _QUOTE_MARKS if in_json else (*_QUOTE_MARKS, b'"')

    def is_quoted(self, offset: int) -> bool:
        text = self._text
        start = max(0, offset - _MAX_LINE_BYTES)
        line_start = text.rfind(b"\n", start, offset) + 1 or start
        before = text[line_start:offset]
        after = text[offset : offset + _MAX_LINE_BYTES].partition(b"\n")[0]
        return (
            before.endswith(self._quote_marks)
            or _is_in_code_span(before, after)
            or self._is_in_indented_block(start, offset, before)
            or bisect(self._fence_offsets, offset) % 2 == 1
        )

    def _is_in_indented_block(self, start: int, offset: int, before: ByteText) -> bool:
        if not before.startswith((b"    ", b"\t")):
            return False
        blank_line = self._text.rfind(b"\n\n", start, offset)
        return blank_line > 0 and self._text.startswith((b"    ", b"\t"), blank_line + 2)

    @cached_property
    def _fence_offsets(self) -> list[int]:
        """The start and end of each fenced block. An unclosed block quotes nothing."""
        text = self._text
        offsets: list[int] = []
        open_fence = b""
        next_offsets = {mark: text.find(mark) for mark in (b"```", b"~~~") if mark[0] in text}
        for _ in range(_MAX_FENCES):
            offset = min((candidate for candidate in next_offsets.values() if candidate >= 0), default=None)
            if offset is None:
                return offsets[:-1] if open_fence else offsets
            fence = self._get_fence(offset)
            if fence and fence.startswith(open_fence):
                offsets.append(offset)
                open_fence = b"" if open_fence else fence
            line_end = text.find(b"\n", offset) % (len(text) + 1)
            for mark, next_offset in next_offsets.items():
                if 0 <= next_offset < line_end:
                    next_offsets[mark] = text.find(mark, line_end)
        # Fences past _MAX_FENCES count as one block. A leak at the end of the text is still found.
        if not open_fence:
            offsets += offsets[-1:] or [0]
        return [*offsets, max(map(text.rfind, next_offsets))]

    def _get_fence(self, offset: int) -> bytes:
        line_prefix = self._text[max(0, offset - 80) : offset].rpartition(b"\n")[2]
        match = _BEFORE_FENCE.fullmatch(line_prefix) and _FENCE.match(self._text, offset)
        return bytes(match[0]) if match else b""


def _is_in_code_span(before: ByteText, after: ByteText) -> bool:
    if before.rfind(b"<code>") > before.rfind(b"</code>") and b"</code>" in after:
        return True
    if b"`" not in after or b"`" not in before:
        return False
    # A run of one to three backticks counts once.
    run_count = before.count(b"`") - before.count(b"``") - before.count(b"```")
    # The count is unreliable if `before` does not include the start of the line.
    return run_count % 2 == 1 or len(before) == _MAX_LINE_BYTES
