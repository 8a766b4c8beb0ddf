"""Parses a chat request into `RequestParams`."""

from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from finish_guard.dialects import fields, history, tools
from finish_guard.dialects.fields import decode_field
from finish_guard.models.json_decode import NULL, decode_or_default, decode_request
from finish_guard.models.request import RequestParams, ThinkingMode, ToolRegistry


class _Request(Struct):
    model: Raw = NULL
    stream: Raw = NULL
    n: Raw = NULL
    logprobs: Raw = NULL
    max_tokens: Raw = NULL
    max_completion_tokens: Raw = NULL
    stop: Raw = NULL
    thinking: Raw = NULL
    reasoning_effort: Raw = NULL
    response_format: Raw = NULL
    tools: Raw = NULL
    tool_choice: Raw = NULL
    # `functions` and `function_call` are the deprecated forms of `tools` and `tool_choice`.
    functions: Raw = NULL
    function_call: Raw = NULL
    messages: Raw = NULL


class _ResponseFormat(fields.OutputFormat):
    json_schema: fields.OutputFormat | None = None


class _ToolDefinition(Struct):
    type: Any = None
    function: tools.FunctionDefinition | None = None
    custom: tools.FunctionDefinition | None = None


_REQUEST = Decoder(_Request)
_RESPONSE_FORMAT = Decoder(_ResponseFormat | None)
_TOOL_DEFINITION = Decoder(_ToolDefinition)
_FUNCTION = Decoder(tools.FunctionDefinition | None)


def parse_request(body: bytes) -> RequestParams:
    request = decode_request(_REQUEST, body)
    output_format = decode_or_default(None, _RESPONSE_FORMAT, request.response_format) or _ResponseFormat()
    max_tokens = fields.as_int(decode_field(request.max_tokens))
    effort = decode_field(request.reasoning_effort)
    thinking = fields.parse_thinking_mode(fields.get_nested(decode_field(request.thinking), "type"), effort)
    return RequestParams(
        model=fields.as_str(decode_field(request.model)),
        stream=bool(decode_field(request.stream)),
        max_tokens=max_tokens,
        default_max_tokens=fields.get_default_max_tokens(thinking is not ThinkingMode.OFF, effort),
        thinking=thinking,
        max_completion_tokens=None if max_tokens else fields.as_int(decode_field(request.max_completion_tokens)),
        stop_sequences=fields.parse_stop_sequences(request.stop),
        json_mode=output_format.is_json,
        requires_json_object=output_format.type == "json_object",
        schema=fields.get_schema_bytes(output_format.json_schema.schema) if output_format.json_schema else None,
        has_tools=fields.is_non_empty_array(request.tools) or fields.is_non_empty_array(request.functions),
        tool_choice=tools.parse_tool_choice(
            request.function_call if request.tool_choice is NULL else request.tool_choice
        ),
        choice_count=fields.as_int(decode_field(request.n)) or 1,
        is_continuable=output_format.is_plain_text
        and decode_field(request.n) in (None, 1)
        and not decode_field(request.logprobs)
        and fields.is_non_empty_array(request.messages),
        ends_in_prefix=lambda: fields.get_last_message(request.messages).prefix is True,
        follows_tool_result=lambda: history.ends_in_tool_result(request.messages),
        has_tool_history=lambda: history.has_tool_calls(request.messages),
        get_tool_registry=fields.memoize(lambda: _build_tool_registry(request)),
        get_prompt_text=fields.memoize(
            lambda: fields.build_prompt_text(fields.parse_messages(request.messages), tools=request.tools)
        ),
    )


def _build_tool_registry(request: _Request) -> ToolRegistry:
    registry = ToolRegistry()
    definitions = [
        decode_or_default(_ToolDefinition(), _TOOL_DEFINITION, raw) for raw in fields.split_array(request.tools)
    ]
    definitions += [
        _ToolDefinition(function=decode_or_default(None, _FUNCTION, raw))
        for raw in fields.split_array(request.functions)
    ]
    for definition in definitions:
        registry.types.add(fields.as_str(definition.type) or "function")
        if function := definition.function or definition.custom:
            registry.add_tool(fields.as_str(function.name), function.to_tool())
    return registry
