"""Parses chat `content` that is a list of typed parts, which Mistral's API sends for reasoning models."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from finish_guard.dialects import fields
from finish_guard.models.json_decode import ParseError


class ContentPart(Struct, gc=False):
    """A part of an unknown `type` may use the other fields in any way."""

    type: str
    text: Any = None
    thinking: Any = None  # A string, or a list of parts.
    refusal: Any = None


@dataclass(slots=True)
class MergedContent:
    """The parts of one message or delta, merged by type."""

    text: str
    reasoning: str
    has_refusal: bool
    has_citations: bool
    has_other_output: bool


_KNOWN_TYPES = ("text", "thinking", "refusal", "reference")


def merge_parts(parts: list[ContentPart]) -> MergedContent:
    return MergedContent(
        text="".join(_read_text(part) for part in parts if part.type == "text"),
        reasoning="".join(_read_reasoning(part) for part in parts if part.type == "thinking"),
        has_refusal=any(part.refusal for part in parts if part.type == "refusal"),
        has_citations=any(part.type == "reference" for part in parts),
        has_other_output=any(part.type not in _KNOWN_TYPES for part in parts),
    )


def _read_text(part: ContentPart) -> str:
    if not isinstance(part.text, str):
        raise ParseError("a content part of type text has no string in its text field")
    return part.text


def _read_reasoning(part: ContentPart) -> str:
    if isinstance(part.thinking, list):
        return "".join(fields.as_str(fields.get_nested(nested, "text")) for nested in part.thinking)
    return fields.as_str(part.thinking)
