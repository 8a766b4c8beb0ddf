"""How the simulated model interprets a prefix, a prefill, a continuation prompt or a correction."""

import json
import re
from typing import Any

from finish_guard.simulator.recorded_request import (
    Message,
    RecordedRequest,
    get_message_text,
    is_from_model,
    is_tool_result,
)

_CORRECTION_MARKER = "Do not mention this note"
_SCHEMA_IN_PROMPT = re.compile(r"JSON Schema.*:\n(\{.*\})$", re.MULTILINE)
_TOOL_CALL_INSTRUCTION = re.compile(r'you must call (?:the tool "([^"]+)")?')


def get_anchor(request: RecordedRequest) -> str | None:
    """Returns the text that a follow-up message instructs the model to begin with, if any."""
    return _find_anchor(_get_task_messages(request)[-1])


def is_prefilled(request: RecordedRequest) -> bool:
    """Whether the last message is the assistant's. The model then extends it, without reasoning first."""
    return bool(request.messages) and request.messages[-1].get("role") == "assistant"


def is_corrected(request: RecordedRequest) -> bool:
    return bool(request.messages) and _is_correction(request.messages[-1])


def has_tool_result(request: RecordedRequest) -> bool:
    """Whether the last message is a tool result. A correction that replaces the result does not count."""
    return is_tool_result(_get_task_messages(request)[-1])


def find_response_schema(request: RecordedRequest) -> Any:
    """Returns the schema that the model receives. DeepSeek ignores Messages' `output_config.format`."""
    if match := _SCHEMA_IN_PROMPT.search(request.system_text):
        return json.loads(match[1])
    chat_format = (request.json.get("response_format") or {}).get("json_schema")
    return (chat_format or (request.json.get("text") or {}).get("format") or {}).get("schema")


def select_tool(request: RecordedRequest) -> dict[str, Any] | None:
    """Returns the first permitted tool. After a tool result it returns None, unless a tool call is required."""
    instruction = _TOOL_CALL_INSTRUCTION.search(request.system_text)
    if has_tool_result(request) and not (instruction or request.forces_tool_call):
        return None
    required_name = instruction[1] if instruction else None
    return next((tool for tool in request.permitted_tools if required_name in (None, tool["name"])), None)


def get_remaining_text(text: str, request: RecordedRequest) -> str:
    """Returns the part of `text` that the model generates after the request's prefill or anchor."""
    messages = _get_task_messages(request)
    if is_prefilled(request):
        return text.removeprefix(get_message_text(messages[-1]))
    if (anchor := get_anchor(request)) is not None and len(messages) > 1:
        return anchor + text.removeprefix(get_message_text(messages[-2]))
    return text


def _get_task_messages(request: RecordedRequest) -> list[Message]:
    """Returns the messages without the trailing corrections and the rejected messages that they refer to."""
    messages = request.messages or [{}]
    while len(messages) > 1 and _is_correction(messages[-1]):
        if is_tool_result(messages.pop()):
            while len(messages) > 1 and is_tool_result(messages[-1]):
                messages.pop()
        while len(messages) > 1 and is_from_model(messages[-1]):
            messages.pop()
    return messages


def _is_correction(message: Message) -> bool:
    return _CORRECTION_MARKER in get_message_text(message) and _find_anchor(message) is None


def _find_anchor(message: Message) -> str | None:
    if message.get("role") != "user":
        return None
    match = re.search(r"<(last\d*)>(.*)</\1>\Z", get_message_text(message), re.DOTALL)
    return match[2] if match else None
