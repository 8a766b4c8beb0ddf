"""Computes the documented edit of each adaptation, so that the oracle can detect any other change to a request."""

import json
from copy import deepcopy
from dataclasses import dataclass
from itertools import combinations

from tests.chaos.workload import DEVELOPER_PROMPT, LOCATION_SCHEMA

# For each adaptation that adds an instruction: the text that the instruction must contain.
_SCHEMA_TEXT = json.dumps(LOCATION_SCHEMA, separators=(",", ":"))
_REQUIRED_TEXT = {
    "json_schema": _SCHEMA_TEXT,
    "output_format": _SCHEMA_TEXT,
    "json_keyword": "JSON",
    "tool_choice_auto": "must call",
}


@dataclass(frozen=True)
class BaseRequest:
    """The client's request with the adaptations in `names`, before a retry changes it."""

    json: dict
    names: frozenset[str]


def find_base_request(request, server_name, upstream_request):
    """Returns the permitted variant of `request` that differs least from `upstream_request`."""
    names = sorted(request.rejected_features) if server_name == "primary" else []
    # DeepSeek ignores the schema of a Messages request and sends no rejection, so the proxy must always show it.
    ignores_schema = request.dialect == "messages" and request.json_mode and "/anthropic/" in upstream_request.path
    mandatory_names = ("output_format",) if ignores_schema else ()
    if not (names or mandatory_names):
        return BaseRequest(request.json, frozenset())
    sent = upstream_request.json
    instruction = _extract_instruction(request, sent)
    candidates = [
        _apply_adaptations(request, (*subset, *mandatory_names), instruction)
        for size in range(len(names) + 1)
        for subset in combinations(names, size)
    ]
    return min(candidates, key=lambda candidate: _count_differences(request, candidate.json, sent))


def _count_differences(request, expected, sent):
    field = request.messages_field
    message_count = sum(left != right for left, right in zip(expected[field], sent[field], strict=False))
    return message_count + sum(
        expected.get(name) != sent.get(name) for name in (expected.keys() | sent.keys()) - {field}
    )


def _extract_instruction(request, sent):
    if request.dialect == "messages":
        return sent.get("system", "")
    first_message = sent[request.messages_field][0]
    if first_message.get("role") not in ("system", "developer"):
        return ""
    return first_message["content"].removeprefix(DEVELOPER_PROMPT).removeprefix("\n\n")


def _apply_adaptations(request, names, instruction):
    body = deepcopy(request.json)
    for name in names:
        if edit := _EDITS.get(name):
            edit(request, body)
        if required_text := _REQUIRED_TEXT.get(name):
            # The wording is the proxy's own. An instruction without `required_text` must cause a difference.
            _add_instruction(request, body, instruction if required_text in instruction else required_text)
    return BaseRequest(body, frozenset(names))


def _add_instruction(request, body, instruction):
    messages = body[request.messages_field]
    if request.dialect == "messages":
        body["system"] = instruction
    elif "developer_role" in request.rejected_features:
        messages[0]["content"] += "\n\n" + instruction
    else:
        messages.insert(0, {"role": "system", "content": instruction})


def _use_json_object(_, body):
    body["response_format"] = {"type": "json_object"}


def _disable_thinking(request, body):
    if request.dialect == "responses":
        body["reasoning"] = {"effort": "none"}
    else:
        body["thinking"] = {"type": "disabled"}


def _use_auto_tool_choice(request, body):
    body["tool_choice"] = {"type": "auto"} if request.dialect == "messages" else "auto"


def _add_blank_reasoning(request, body):
    messages = body[request.messages_field]
    if request.dialect == "responses":
        index = next(index for index, item in enumerate(messages) if item.get("type") == "function_call")
        content = [{"type": "reasoning_text", "text": " "}]
        messages.insert(index, {"type": "reasoning", "summary": [], "content": content})
        return
    for message in messages:
        if message["role"] == "assistant" and request.dialect == "chat":
            message["reasoning_content"] = ""
        elif message["role"] == "assistant":
            message["content"].insert(0, {"type": "thinking", "thinking": "", "signature": ""})


def _rename_developer_role(_, body):
    body["messages"][0]["role"] = "system"


def _remove_strict_flag(_, body):
    tool = body["tools"][0]
    del tool.get("function", tool)["strict"]


def _remove_empty_tool_calls(_, body):
    for message in body["messages"]:
        if message.get("tool_calls") == []:
            del message["tool_calls"]


_EDITS = {
    "json_schema": _use_json_object,
    "thinking_off": _disable_thinking,
    "tool_choice_auto": _use_auto_tool_choice,
    "missing_reasoning": _add_blank_reasoning,
    "developer_role": _rename_developer_role,
    "strict_tools": _remove_strict_flag,
    "empty_tool_calls": _remove_empty_tool_calls,
}
ADAPTATION_NAMES = sorted(_EDITS.keys() | _REQUIRED_TEXT.keys())
