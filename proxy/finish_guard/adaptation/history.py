"""Adaptations of the messages. Each returns whether it changed the request."""

import re

from msgspec import Raw

from finish_guard.adaptation.request import AdaptableRequest, RawObject, encode_raw, get_value, is_string, split_object
from finish_guard.dialects.fields import split_array
from finish_guard.models.json_decode import NULL
from finish_guard.models.request import ThinkingMode

# Finds a candidate without decoding the body. Inside a string, the quotes would be escaped.
_EMPTY_TOOL_CALLS = re.compile(rb'"tool_calls"\s*+:\s*+\[\s*+\]')

_EMPTY_STRING = Raw(b'""')
_EMPTY_THINKING_BLOCK = encode_raw({"type": "thinking", "thinking": "", "signature": ""})
# In Responses, DeepSeek treats an empty text as missing.
_BLANK_REASONING_ITEM = encode_raw(
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": " "}]}
)


def rename_developer_role(request: AdaptableRequest) -> bool:
    return b'"developer"' in request.original_body and request.edit_messages("developer", _rename_role)


def _rename_role(message: RawObject) -> bool:
    message["role"] = encode_raw("system")
    return True


def remove_empty_tool_calls(request: AdaptableRequest) -> bool:
    if not _EMPTY_TOOL_CALLS.search(request.original_body):
        return False
    return request.edit_messages("assistant", _remove_empty_tool_calls)


def _remove_empty_tool_calls(message: RawObject) -> bool:
    if get_value(message, "tool_calls") != []:
        return False
    del message["tool_calls"]
    if message.get("content", NULL) == NULL:  # An assistant message must have one of the two.
        message["content"] = _EMPTY_STRING
    return True


def add_missing_reasoning(request: AdaptableRequest) -> bool:
    if request.params.thinking is ThinkingMode.OFF:
        return False
    if request.dialect_name == "responses":
        return _insert_reasoning_items(request)
    if request.dialect_name == "messages":
        return request.edit_messages("assistant", _add_thinking_block)
    return request.edit_messages("assistant", _add_reasoning_content)


def _add_reasoning_content(message: RawObject) -> bool:
    if message.get("reasoning_content", NULL) != NULL:
        return False
    message["reasoning_content"] = _EMPTY_STRING
    return True


def _add_thinking_block(message: RawObject) -> bool:
    content = message.get("content", NULL)
    blocks = [encode_raw({"type": "text", "text": content})] if is_string(content) else split_array(content)
    if any(get_value(split_object(block), "type") == "thinking" for block in blocks):
        return False
    message["content"] = encode_raw([_EMPTY_THINKING_BLOCK, *blocks])
    return True


def _insert_reasoning_items(request: AdaptableRequest) -> bool:
    """A model turn is a run of items. DeepSeek drops an `item_reference`, so one neither starts nor ends a turn."""
    original_items = request.get_messages()
    items = []
    turn_has_reasoning = False
    for raw_item in original_items:
        item = split_object(raw_item)
        item_type = get_value(item, "type")
        if item_type == "reasoning":
            turn_has_reasoning = turn_has_reasoning or _has_reasoning_text(item)
        elif get_value(item, "role") == "assistant" or str(item_type).endswith("_call"):
            if not turn_has_reasoning:
                items.append(_BLANK_REASONING_ITEM)
            turn_has_reasoning = True
        elif item_type != "item_reference":
            turn_has_reasoning = False
        items.append(raw_item)
    if len(items) == len(original_items):
        return False
    request.editor.set_raw_field("input", encode_raw(items))
    return True


def _has_reasoning_text(item: RawObject) -> bool:
    parts = map(split_object, split_array(item.get("content", NULL)))
    return any(part.get("text", NULL) not in (NULL, _EMPTY_STRING) for part in parts)
