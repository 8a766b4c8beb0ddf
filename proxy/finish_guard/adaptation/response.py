"""The one change to a response: under the `json_schema` adaptation, text before a tool call is removed.

OpenAI writes only JSON there, so its SDKs parse that text and raise if it is anything else. DeepSeek's model may write
a preamble, which JSON mode replaces with spaces.
"""

import re
from collections.abc import Iterable, Iterator

from finish_guard.models.completion import Completion
from finish_guard.validation.checks.text import is_complete_json

# Inside a string the quotes would be escaped, so this matches only a field.
_CONTENT_FIELD = re.compile(rb'"content"\s*+:\s*+"(?:[^"\\]++|\\.)*+"')


def has_non_json_preamble(completion: Completion) -> bool:
    choices = completion.choices.values()
    return all(choice.tool_calls and choice.text and not is_complete_json(choice.text) for choice in choices)


def remove_text(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Empties each `content` of a chat body or stream. Padding keeps the length, so `content-length` stays valid."""
    partial_line = bytearray()
    for block in blocks:
        lines_end = block.rfind(b"\n") + 1
        if lines_end:
            yield _empty_content_fields(bytes(partial_line) + block[:lines_end])
            partial_line.clear()
        partial_line += block[lines_end:]
    yield _empty_content_fields(bytes(partial_line))


def _empty_content_fields(lines: bytes) -> bytes:
    return _CONTENT_FIELD.sub(lambda match: b'"content":""'.ljust(len(match[0])), lines)
