"""Adaptations of `tools` and `tool_choice`. Each returns whether it changed the request."""

from dataclasses import replace

from msgspec import Raw
from msgspec.json import encode

from finish_guard.adaptation.request import (
    AdaptableRequest,
    RawObject,
    edit_objects,
    encode_raw,
    get_value,
    split_object,
)
from finish_guard.dialects.fields import decode_field, get_default_max_tokens, get_nested, split_array
from finish_guard.dialects.tools import parse_tool_choice
from finish_guard.models.json_decode import NULL
from finish_guard.models.request import ThinkingMode, ToolChoice


def disable_thinking(request: AdaptableRequest) -> bool:
    if request.params.thinking is not ThinkingMode.DEFAULT or not _get_forced_choice(request):
        return False
    if request.dialect_name == "responses":
        reasoning = split_object(request.editor.get_raw_field("reasoning"))
        request.editor.set_raw_field("reasoning", encode_raw(reasoning | {"effort": "none"}))
    else:
        request.editor.set_field("thinking", {"type": "disabled"})
    default_max_tokens = get_default_max_tokens(thinking_enabled=False, effort=None)
    request.params = replace(request.params, thinking=ThinkingMode.OFF, default_max_tokens=default_max_tokens)
    return True


def replace_forced_choice(request: AdaptableRequest) -> bool:
    if request.params.thinking is not ThinkingMode.REQUESTED:
        return False
    tool_choice = _get_forced_choice(request)
    if not tool_choice:
        return False
    if request.dialect_name == "messages":
        original = split_object(request.editor.get_raw_field("tool_choice"))
        original.pop("name", None)  # `disable_parallel_tool_use` stays.
        request.editor.set_raw_field("tool_choice", encode_raw(original | {"type": "auto"}))
    else:
        request.editor.set_field("tool_choice", "auto")
    target = "at least one of your tools"
    if tool_choice.required_name:
        target = f"the tool {encode(tool_choice.required_name).decode()}, and no other tool"
    request.add_instruction(f"In your next reply you must call {target}. Do not answer with text alone.")
    return True


def _get_forced_choice(request: AdaptableRequest) -> ToolChoice | None:
    if not request.params.requires_tool_call():
        return None
    # `params.tool_choice` may come from the legacy `function_call`, which DeepSeek ignores and does not reject.
    tool_choice = parse_tool_choice(request.editor.get_raw_field("tool_choice"))
    return tool_choice if tool_choice and tool_choice.allowed_names is None else None


def remove_strict(request: AdaptableRequest) -> bool:
    return request.edit_array("tools", _remove_strict_from_tool)


def _remove_strict_from_tool(tool: RawObject) -> bool:
    if "function" in tool:
        function = split_object(tool["function"])
        has_changed = _remove_strict_flag(function)
        tool["function"] = encode_raw(function)
        return has_changed
    if members := edit_objects(tool.get("tools", NULL), _remove_strict_flag):  # A Responses namespace.
        tool["tools"] = members
        return True
    return _remove_strict_flag(tool)


def _remove_strict_flag(function: RawObject) -> bool:
    if not _is_strict(function):
        return False
    del function["strict"]
    return True


def has_strict_conflict(request: AdaptableRequest) -> bool:
    """Whether the functions that `tool_choice` permits have a strict one beside another kind, or beside a format."""
    params = request.params
    if not params.has_tools:
        return False
    # An earlier adaptation may have changed the field, and `params` keeps the client's value.
    tool_choice = parse_tool_choice(request.editor.get_raw_field("tool_choice")) or ToolChoice()
    if tool_choice.allowed_names is not None:
        return False
    strict_flags = {
        _is_strict(function)
        for function in _list_functions(request.editor.get_raw_field("tools"))
        if tool_choice.required_name in ("", get_value(function, "name"))
    }
    # Chat also rejects the format `text`.
    chat_format = get_nested(decode_field(request.editor.get_raw_field("response_format")), "type")
    has_format = params.json_mode or chat_format is not None
    return True in strict_flags and (False in strict_flags or has_format)


def _list_functions(raw_tools: Raw) -> list[RawObject]:
    functions = []
    for tool in map(split_object, split_array(raw_tools)):
        if "function" in tool:
            functions.append(split_object(tool["function"]))
        elif get_value(tool, "type") == "function":
            functions.append(tool)
        else:
            functions += map(split_object, split_array(tool.get("tools", NULL)))
    return functions


def _is_strict(function: RawObject) -> bool:
    return get_value(function, "strict") is True
