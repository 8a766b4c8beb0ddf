"""Parses the messages that the proxy appended to a request: corrections, and a continuation."""

import json
import re
from dataclasses import dataclass, field

from tests.chaos.adaptations import BaseRequest, find_base_request

CORRECTION_MARKER = "Do not mention this note"
_TOOL_CALL_INSTRUCTION = "as a real tool call"


@dataclass(frozen=True)
class Continuation:
    mode: str  # "prefix", "prefill" or "follow_up"
    prefix_text: str  # The content of the assistant message.
    anchor: str = ""  # The suffix of `prefix_text` that a follow-up tells the model to repeat.


@dataclass
class Correction:
    """The rejected message. Both fields are empty if the correction has only a prompt."""

    text: str = ""
    tool_calls: list[tuple[str, object]] = field(default_factory=list)  # The id and the parsed arguments.


@dataclass
class AppendedMessages:
    base: BaseRequest  # The request that they were appended to.
    corrections: list[Correction] = field(default_factory=list)
    continuation: Continuation | None = None
    prompts_tool_call: bool = False
    unexpected_messages: list[dict] = field(default_factory=list)  # Not part of a correction or a continuation.


def parse_appended_messages(request, server_name, upstream_request):
    base = find_base_request(request, server_name, upstream_request)
    if request.dialect == "fim":
        return AppendedMessages(base)
    messages = upstream_request.json[request.messages_field][len(base.json[request.messages_field]) :]
    messages = [message for message in messages if message.get("type") != "reasoning"]
    appended = AppendedMessages(base, prompts_tool_call=_TOOL_CALL_INSTRUCTION in json.dumps(messages))
    if messages:
        _pop_continuation(messages, appended)
    model_messages = []
    for message in messages:
        is_tool_result = message.get("role") == "tool" or message.get("type") == "function_call_output"
        if message.get("role") == "assistant" or message.get("type") == "function_call":
            model_messages.append(message)
        elif CORRECTION_MARKER in json.dumps(message):
            text = "".join(map(_get_text, model_messages))
            appended.corrections.append(Correction(text, [*_iter_tool_calls(model_messages)]))
            model_messages = []
        elif not is_tool_result:  # The result of a valid tool call needs no marker.
            appended.unexpected_messages.append(message)
    appended.unexpected_messages += model_messages
    return appended


def _pop_continuation(messages, appended):
    last_text = _get_text(messages[-1])
    if anchor_match := re.search(r"<last>(.*)</last>", last_text, re.DOTALL):
        appended.continuation = Continuation("follow_up", _get_text(messages[-2]), anchor_match[1])
        del messages[-2:]
        if CORRECTION_MARKER in last_text:
            appended.corrections.append(Correction())
    elif messages[-1].get("role") == "assistant":
        mode = "prefix" if messages.pop().get("prefix") else "prefill"
        appended.continuation = Continuation(mode, last_text)


def _get_text(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _iter_tool_calls(messages):
    for message in messages:
        for tool_call in message.get("tool_calls", ()):
            yield tool_call["id"], json.loads(tool_call["function"]["arguments"])
        if message.get("type") == "function_call":
            yield message["call_id"], json.loads(message["arguments"])
        elif isinstance(message.get("content"), list):
            yield from ((block["id"], block["input"]) for block in message["content"] if block["type"] == "tool_use")
