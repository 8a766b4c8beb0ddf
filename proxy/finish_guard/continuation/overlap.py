"""Verifies that a continuation starts exactly where the partial text ends.

A reply does not say whether the server continued, restarted or dropped a newline. So the model must repeat a suffix of
the text, the anchor, and exactly that suffix is removed. A reply without it is a mismatch. So is an ambiguous reply:
one that could also be new text, because the text is periodic. The ambiguity checks ignore whitespace.
"""

import re
from collections.abc import Iterator
from itertools import count

from finish_guard.models.errors import ErrorDetail, ProxyError
from finish_guard.settings.policy import ContinuationMode

OVERLAP_MISMATCH_ERROR = ErrorDetail(
    "malformed_response", "the continuation does not start where the text ends", cause="misfit"
)

_FOLLOW_UP_PROMPT = (
    "Your answer was cut off. Continue it to its end. Begin by repeating its last words exactly as they stand"
    " between the tags below, without the tags, and add no introduction or comment.\n"
)
# A follow-up prompt quotes the anchor, so it can be long. After a prefix the model has to predict it.
_FOLLOW_UP_ANCHOR_BYTES = 24
_PREFIX_ANCHOR_BYTES = 8
_MAX_WORD_BYTES = 24
_MAX_OVERLAP_BYTES = 2000  # A model may restart its paragraph.
_WHITESPACE = b" \t\n\r\v\f"
_CHARACTER_START = re.compile(rb"[^\s\x80-\xbf]")
_TAG_NUMBER = re.compile(rb"</?last(\d*)>")


class OverlapMatcher:
    """A partial text, split into `prefix` and the anchor."""

    def __init__(self, text: bytes, mode: ContinuationMode, correction_prompt: str = "") -> None:
        anchor_offset = _find_anchor_offset(text, mode)
        if anchor_offset is None and mode != "follow_up":
            mode = "follow_up"
            anchor_offset = _find_anchor_offset(text, mode)
        self._has_anchor = anchor_offset is not None
        if anchor_offset is None:  # only a reply that adds a tool call to a complete text can match
            anchor_offset = next(_iter_candidate_offsets(text, _FOLLOW_UP_ANCHOR_BYTES), 0)
        self.text = text
        self.prefix = text[:anchor_offset].rstrip()  # servers continue badly after trailing whitespace
        self.mode: ContinuationMode = mode if self.prefix else "follow_up"
        self._anchor = text[anchor_offset:]
        self._correction_prompt = correction_prompt
        self._full_text = text.lstrip()
        self._tags = _choose_tags(text) if self.mode == "follow_up" else ()

    def build_follow_up_prompt(self) -> str:
        """The user message that requests the rest of the text."""
        opening_tag, closing_tag = _choose_tags(self.text)
        quoted_anchor = (opening_tag + self._anchor + closing_tag).decode()
        return f"{self._correction_prompt}\n\n{_FOLLOW_UP_PROMPT}{quoted_anchor}".lstrip()

    def find_new_text_offset(self, reply: bytes | bytearray) -> int | None:
        """The offset of the new text in a partial `reply`, or None if more bytes are needed. Raises on a mismatch."""
        offset = self._find_overlap_end(reply)
        if offset is None:
            return None
        new_text = _remove_whitespace(reply[offset:])
        if not new_text:
            return None
        overlap = _remove_whitespace(reply[:offset])
        # If the overlap occurs twice in a row, its first occurrence may be new text too.
        if not self._has_anchor or new_text.startswith(overlap) or any(tag in reply[offset:] for tag in self._tags):
            raise ProxyError.from_detail(OVERLAP_MISMATCH_ERROR)
        if any(rejected.startswith(new_text) for rejected in (overlap, *self._tags)):
            return None
        return offset

    def find_final_offset(self, reply: bytes | bytearray, has_tool_calls: bool) -> int:
        """The offset of the new text in a complete `reply`. Raises on a mismatch."""
        # The text was complete, and only its tool call was invalid.
        is_corrected_call = has_tool_calls and bool(self._correction_prompt)
        if is_corrected_call and not reply.strip():
            return len(reply)
        if (offset := self.find_new_text_offset(reply)) is not None:
            return offset
        offset = self._find_overlap_end(reply)
        if offset is None or reply[offset:].strip():
            raise ProxyError.from_detail(OVERLAP_MISMATCH_ERROR)
        # A model that stops after predicting the anchor has finished the text. Copying the anchor from a follow-up
        # prompt does not prove that.
        if self.mode != "follow_up" or is_corrected_call or (has_tool_calls and self._has_anchor):
            return offset
        raise ProxyError.from_detail(OVERLAP_MISMATCH_ERROR)

    def _find_overlap_end(self, reply: bytes | bytearray) -> int | None:
        """The end offset of the suffix of the text that `reply` starts with, or None if more bytes are needed."""
        stripped_reply = reply.lstrip()  # DeepSeek drops leading newlines, and the client has them already
        length = self._measure_overlap(stripped_reply)
        if length is None:
            return None
        if length > len(self._anchor) and _could_repeat(self.text, len(self.text) - length):
            raise ProxyError.from_detail(OVERLAP_MISMATCH_ERROR)
        return len(reply) - len(stripped_reply) + length

    def _measure_overlap(self, reply: bytes | bytearray) -> int | None:
        anchor, full_text = self._anchor, self._full_text
        if reply.startswith(anchor):
            return len(anchor)
        if reply.startswith(full_text):  # the server echoed the prefix, or generated the same text again
            return len(full_text)
        if anchor.startswith(reply) or full_text.startswith(reply):
            return None
        tail = full_text[-_MAX_OVERLAP_BYTES:]
        for match in re.finditer(re.escape(anchor), reply[:_MAX_OVERLAP_BYTES]):
            overlap = reply[: match.end()]
            if tail.endswith(overlap) and not full_text.startswith(overlap):
                return match.end()
        if reply in tail:
            return None
        raise ProxyError.from_detail(OVERLAP_MISMATCH_ERROR)


def has_anchor(text: bytes) -> bool:
    """Whether a continuation of `text` can be verified. It cannot if all of its searched tail is periodic."""
    return _find_anchor_offset(text, "follow_up") is not None


def has_leaked_anchor_tag(previous_text: bytes, text: bytes | memoryview) -> bool:
    """Whether the reply that extended `previous_text` to `text` copied a tag from the follow-up prompt."""
    return any(tag in bytes(text) for tag in _choose_tags(previous_text))


def _choose_tags(text: bytes) -> tuple[bytes, bytes]:
    """The tags that delimit the anchor: `last`, or `last2` and so on. `text` has neither, so a copy is detectable."""
    used_suffixes = set(_TAG_NUMBER.findall(text))
    suffix = b""
    if suffix in used_suffixes:
        suffix = next(b"%d" % number for number in count(2) if b"%d" % number not in used_suffixes)
    return b"<last%b>" % suffix, b"</last%b>" % suffix


def _find_anchor_offset(text: bytes, mode: ContinuationMode) -> int | None:
    """The offset of a suffix that neither new text nor a restart would begin with, or None if there is none."""
    preferred_bytes = _FOLLOW_UP_ANCHOR_BYTES if mode == "follow_up" else _PREFIX_ANCHOR_BYTES
    for offset in _iter_candidate_offsets(text, preferred_bytes):
        if not _could_repeat(text, offset) and _is_unique_suffix(text, offset):
            return offset
    return None


def _iter_candidate_offsets(text: bytes, preferred_bytes: int) -> Iterator[int]:
    """Offsets for an anchor of about `preferred_bytes`, then for longer anchors, then for shorter ones."""
    end = len(text.rstrip())
    start = len(text) - len(text.lstrip())
    length = preferred_bytes
    while length <= _MAX_OVERLAP_BYTES:
        last_offset = max(start, end - length)
        offsets = _list_offsets(text, max(start, last_offset - _MAX_WORD_BYTES), last_offset + 1)
        # Word starts are first, because they are also token boundaries.
        yield from sorted(offsets, key=lambda offset: (_is_word_start(text, offset), offset), reverse=True)
        if last_offset == start:
            break
        length += max(length // 2, _MAX_WORD_BYTES)
    # The longest is first, even if it splits a word, because new text can begin with a short word by chance.
    yield from _list_offsets(text, max(start, end - preferred_bytes), end)


def _list_offsets(text: bytes, start: int, end: int) -> list[int]:
    """The offsets of the characters in a range, other than whitespace."""
    return [match.start() for match in _CHARACTER_START.finditer(text, start, end)]


def _is_word_start(text: bytes, offset: int) -> bool:
    return offset == 0 or text[offset - 1] in _WHITESPACE


def _could_repeat(text: bytes, offset: int) -> bool:
    """Whether `text[offset:]` looks like whole periods of a repetition, so that new text could begin with it."""
    suffix = _remove_whitespace(text[offset:])
    preceding = text[max(0, offset - _MAX_OVERLAP_BYTES) : offset]
    if preceding.rstrip()[-1:] == suffix[-1:] or suffix in (suffix + suffix)[1:-1]:
        return True
    if b"\n" in text[offset:].rstrip():
        return False
    if not preceding.strip():  # the first line, which counts only once it is complete
        return b"\n" in text[offset:]
    return preceding.rstrip(b" \t").endswith(b"\n")


def _is_unique_suffix(text: bytes, offset: int) -> bool:
    """Whether `text[offset:]` starts before any repetition: it overlaps neither itself nor an earlier occurrence."""
    suffix = _remove_whitespace(text[offset:])
    tail = _remove_whitespace(text[max(0, offset - _MAX_OVERLAP_BYTES) :])
    if suffix in tail[:-1] or (len(tail) > len(suffix) and text.lstrip().startswith(text[offset:].rstrip())):
        return False
    return not any(suffix.endswith(suffix[:length]) for length in range(1, len(suffix) // 2 + 1))


def _remove_whitespace(text: bytes | bytearray) -> bytes:
    return bytes(text).translate(None, _WHITESPACE)
