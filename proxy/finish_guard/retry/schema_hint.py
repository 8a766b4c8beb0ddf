"""Builds the sentence of a correction that quotes the violated part of the client's schema."""

from urllib.parse import unquote

from msgspec import Raw
from msgspec.json import Decoder, encode
from msgspec.json import format as format_json

from finish_guard.models.json_decode import decode_or_default

_MAX_QUOTED_BYTES = 512
_CONTAINER: Decoder[dict[str, Raw] | list[Raw]] = Decoder(dict[str, Raw] | list[Raw])


def build_schema_hint(schema: bytes, schema_path: str) -> str | None:
    """Quotes the subschema that has the keyword at `schema_path`, or only that keyword if the subschema is too long.

    Returns None if `schema_path` is not a keyword of a property in `schema`, or if the keyword is also too long.
    """
    segments = [unquote(segment) for segment in schema_path.split("/")[1:]]
    if not segments:
        return None
    *parent_segments, keyword = segments
    subschema = schema
    for segment in parent_segments:
        subschema = bytes(_split_container(subschema).get(segment, b"null"))
    keyword_value = _split_container(subschema).get(keyword)
    if keyword_value is None:
        return None
    subject = _describe_subject(parent_segments)
    if subject is None:
        return None
    if keyword == "enum" and len(keyword_value) <= _MAX_QUOTED_BYTES:
        return f"{subject} must be exactly one of these values: {_format_excerpt(keyword_value)[1:-1]}."
    for excerpt in (subschema, encode({keyword: keyword_value})):
        if len(excerpt) <= _MAX_QUOTED_BYTES:
            return f"{subject} must satisfy {_format_excerpt(excerpt)}."
    return None


def _describe_subject(segments: list[str]) -> str | None:
    """Returns None unless the subschema at `segments` is of a named property, which the model can identify."""
    return f'In your answer, "{segments[-1]}"' if segments[-2:-1] == ["properties"] else None


def _format_excerpt(excerpt: bytes | Raw) -> str:
    return format_json(excerpt, indent=0).decode(errors="replace")


def _split_container(value: bytes) -> dict[str, Raw]:
    """Returns the members of a JSON object by key, or the items of an array by index. A scalar has none."""
    members: dict[str, Raw] | list[Raw] = decode_or_default({}, _CONTAINER, value)
    if isinstance(members, list):
        return {str(index): item for index, item in enumerate(members)}
    return members
