"""Parses a Responses request into `RequestParams`."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from finish_guard.dialects import fields, history, tools
from finish_guard.dialects.fields import RequestMessage, decode_field
from finish_guard.models.json_decode import NULL, ParseError, decode_or_default, decode_request
from finish_guard.models.request import PromptText, RequestParams, ThinkingMode, ToolRegistry


class _Request[InputT](Struct):
    model: Raw = NULL
    stream: Raw = NULL
    background: Raw = NULL
    max_output_tokens: Raw = NULL
    reasoning: Raw = NULL
    text: Raw = NULL
    top_logprobs: Raw = NULL
    include: Raw = NULL
    tools: Raw = NULL
    tool_choice: Raw = NULL
    prompt: Raw = NULL  # This field and the next two refer to stored state, which may declare tools.
    conversation: Raw = NULL
    previous_response_id: Raw = NULL
    prompt_cache_options: Raw = NULL
    instructions: Raw = NULL
    input: InputT = NULL  # type: ignore[assignment]


class _ToolDefinition(tools.FunctionDefinition):
    type: Any = None
    tools: Raw = NULL  # The members of a namespace.


class _InputItem(Struct, gc=False):
    tools: Raw = NULL


_LIST_REQUEST = Decoder(_Request[list[_InputItem]])
_ANY_REQUEST = Decoder(_Request[Raw])
_TOOL_DEFINITION = Decoder(_ToolDefinition)


def parse_request(body: bytes) -> RequestParams:
    request, items = _decode_body(body)
    output_format = fields.parse_output_options(request.text).format or fields.OutputFormat()
    effort = fields.get_nested(decode_field(request.reasoning), "effort")
    thinking = fields.parse_thinking_mode(None, effort)
    # Tools that were loaded on demand, such as Codex's MCP tools, are declared by items of the input.
    tool_lists = [raw_tools for raw_tools in (request.tools, *(item.tools for item in items)) if raw_tools is not NULL]
    background = decode_field(request.background) is True
    has_logprobs = decode_field(request.top_logprobs) or b"logprobs" in bytes(request.include)
    is_warm_up = fields.get_nested(decode_field(request.prompt_cache_options), "prewarm") is True
    return RequestParams(
        model=fields.as_str(decode_field(request.model)),
        stream=bool(decode_field(request.stream)),
        max_tokens=0 if is_warm_up else fields.as_int(decode_field(request.max_output_tokens)),
        max_tokens_field="max_output_tokens",
        default_max_tokens=fields.get_default_max_tokens(thinking is not ThinkingMode.OFF, effort),
        thinking=thinking,
        json_mode=output_format.is_json,
        requires_json_object=output_format.type == "json_object",
        schema=fields.get_schema_bytes(output_format.schema),
        has_tools=any(map(fields.is_non_empty_array, tool_lists))
        or request.prompt != NULL
        or any(map(_is_tool_update, tool_lists)),
        tool_choice=tools.parse_tool_choice(request.tool_choice),
        background=background and not decode_field(request.stream),
        is_continuable=output_format.is_plain_text and bool(items) and not has_logprobs and not background,
        get_tool_registry=fields.memoize(lambda: _build_tool_registry(request, tool_lists)),
        get_prompt_text=fields.memoize(lambda: _build_prompt_text(body)),
        # Responses has no prefix. Like a prefix, this item must be last, and its completion needs no text.
        ends_in_prefix=lambda: fields.get_last_message(_decode_input(body)).type == "compaction_trigger",
        follows_tool_result=lambda: history.ends_in_tool_result(_decode_input(body)),
    )


def _decode_body(body: bytes) -> tuple[_Request[Any], Sequence[_InputItem | RequestMessage]]:
    """Decodes a list `input` in one pass. For any other `input`, that pass fails early and a second one is made."""
    try:
        list_request = decode_request(_LIST_REQUEST, body)
    except ParseError:
        request = decode_request(_ANY_REQUEST, body)
        return request, _parse_input(request.input)
    return list_request, list_request.input if isinstance(list_request.input, list) else []


def _decode_input(body: bytes) -> Raw:
    return decode_request(_ANY_REQUEST, body).input


def _parse_input(raw_input: Raw) -> list[RequestMessage]:
    is_text = len(raw_input) > len('""') and memoryview(raw_input)[0] == ord('"')
    return [RequestMessage(content=raw_input)] if is_text else fields.parse_messages(raw_input)


def _build_prompt_text(body: bytes) -> PromptText:
    request = decode_request(_ANY_REQUEST, body)
    return fields.build_prompt_text(_parse_input(request.input), request.instructions, tools=request.tools)


def _is_tool_update(raw_tools: Raw) -> bool:
    """A `configuration_update` item changes the tools with an object, in place of a list."""
    return memoryview(raw_tools)[0] == ord("{")


def _build_tool_registry(request: _Request[Any], tool_lists: list[Raw]) -> ToolRegistry:
    is_stored = any(value != NULL for value in (request.prompt, request.conversation, request.previous_response_id))
    registry = ToolRegistry({"function"}, is_partial=is_stored or any(map(_is_tool_update, tool_lists)))
    for outer in (definition for raw in tool_lists for definition in _parse_definitions(raw)):
        _register_tools(registry, [outer], "")
        _register_tools(registry, _parse_definitions(outer.tools), fields.as_str(outer.name))
    return registry


def _parse_definitions(raw_tools: Raw) -> list[_ToolDefinition]:
    return [decode_or_default(_ToolDefinition(), _TOOL_DEFINITION, raw) for raw in fields.split_array(raw_tools)]


def _register_tools(registry: ToolRegistry, definitions: Iterable[_ToolDefinition], namespace: str) -> None:
    for definition in definitions:
        tool_type = fields.as_str(definition.type) or "function"
        registry.types.add(tools.get_tool_family(tool_type))
        if tool_type in ("function", "custom"):
            registry.add_tool(fields.as_str(definition.name), definition.to_tool(), namespace)
