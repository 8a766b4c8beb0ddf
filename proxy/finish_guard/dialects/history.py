"""Inspects the message history of a request for tool calls and tool results."""

from collections.abc import Iterable
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from finish_guard.dialects import fields
from finish_guard.models.json_decode import decode_or_default

_INSTRUCTION_ROLES = ("system", "developer", "latest_reminder")


class _Block(Struct, gc=False):
    type: Any = None
    text: Any = None


_CONTENT: Decoder[str | list[_Block]] = Decoder(str | list[_Block])


def has_tool_calls(raw_messages: Raw) -> bool:
    return any(fields.is_non_empty_array(message.tool_calls) for message in fields.parse_messages(raw_messages))


def ends_in_tool_result(raw_messages: Raw) -> bool:
    """Whether the history ends in a tool result. Agent reminders after it are skipped, but user text is not."""
    for message in fields.iter_messages_reversed(raw_messages):
        if message.role in fields.TOOL_RESULT_ROLES or fields.as_str(message.type).endswith("_output"):
            return True
        if message.role in _INSTRUCTION_ROLES:
            continue
        content = decode_or_default([], _CONTENT, message.content) if message.role == "user" else []
        blocks = [_Block("text", content)] if isinstance(content, str) else content
        if not blocks or not _are_reminders(block.text for block in blocks):
            return False
        if any(block.type == "tool_result" for block in blocks):
            return True
        if not all(block.text for block in blocks):
            # The user sent only an image or a file.
            return False
    return False


def _are_reminders(texts: Iterable[object]) -> bool:
    """Whether all `texts` are enclosed in tags, such as <system-reminder> or <environment_details>."""
    non_empty_texts = filter(None, (fields.as_str(text).strip() for text in texts))
    return all(text.startswith("<") and text.endswith(">") for text in non_empty_texts)
