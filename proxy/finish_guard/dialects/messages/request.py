"""Parses a Messages request into `RequestParams`."""

from collections.abc import Iterator
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from finish_guard.dialects import fields, history, tools
from finish_guard.dialects.fields import decode_field
from finish_guard.models.json_decode import NULL, decode_or_default, decode_request
from finish_guard.models.request import RequestParams, ThinkingMode, Tool, ToolRegistry


class _Request(Struct):
    model: Raw = NULL
    stream: Raw = NULL
    max_tokens: Raw = NULL
    stop_sequences: Raw = NULL
    thinking: Raw = NULL
    output_config: Raw = NULL
    tools: Raw = NULL
    tool_choice: Raw = NULL
    thread: Raw = NULL
    system: Raw = NULL
    messages: Raw = NULL


class _ToolDefinition(Struct):
    type: Any = None
    name: Any = None
    input_schema: Raw = NULL
    strict: Any = None


class _AddedTool(Struct):
    definition: Raw = NULL


class _Block(Struct, gc=False):
    tool: _AddedTool | None = None  # Set in a `tool_addition` block.
    tool_changes: Raw = NULL  # The tool additions that a `compaction` block replaces.


_DEFINITION_MARKER = b'"tool_definition"'  # It cannot match inside a string, where the quotes would be escaped.
# The client executes these. Any other `type` is a server tool. A version suffix may follow the prefix.
_CLIENT_TOOL_PREFIXES = ("custom", "function", "bash_", "browser_", "computer_", "memory_", "text_editor_", "wait_")
_REQUEST = Decoder(_Request)
_BLOCK = Decoder(_Block)
_TOOL_DEFINITION = Decoder(_ToolDefinition)


def parse_request(body: bytes) -> RequestParams:
    request = decode_request(_REQUEST, body)
    options = fields.parse_output_options(request.output_config)
    output_format = options.format or fields.OutputFormat()
    thinking = fields.parse_thinking_mode(fields.get_nested(decode_field(request.thinking), "type"), options.effort)
    return RequestParams(
        model=fields.as_str(decode_field(request.model)),
        stream=bool(decode_field(request.stream)),
        max_tokens=fields.as_int(decode_field(request.max_tokens)),
        default_max_tokens=fields.get_default_max_tokens(thinking is not ThinkingMode.OFF, options.effort),
        thinking=thinking,
        stop_sequences=fields.parse_stop_sequences(request.stop_sequences),
        json_mode=output_format.is_json,
        requires_json_object=output_format.type == "json_object",
        schema=fields.get_schema_bytes(output_format.schema),
        has_tools=fields.is_non_empty_array(request.tools) or _DEFINITION_MARKER in body,
        tool_choice=tools.parse_tool_choice(request.tool_choice),
        is_continuable=output_format.is_plain_text and fields.is_non_empty_array(request.messages),
        get_prompt_text=fields.memoize(
            lambda: fields.build_prompt_text(
                fields.parse_messages(request.messages), request.system, tools=request.tools
            )
        ),
        get_tool_registry=fields.memoize(lambda: _build_tool_registry(request)),
        ends_in_prefix=lambda: fields.get_last_message(request.messages).role == "assistant",
        follows_tool_result=lambda: history.ends_in_tool_result(request.messages),
    )


def _build_tool_registry(request: _Request) -> ToolRegistry:
    registry = ToolRegistry(
        {"function"}, is_partial=fields.get_nested(decode_field(request.thread), "type") == "continue"
    )
    for raw in (*fields.split_array(request.tools), *_iter_inline_definitions(request.messages)):
        definition = decode_or_default(_ToolDefinition(), _TOOL_DEFINITION, raw)
        tool_type = fields.as_str(definition.type)
        registry.types.add(tool_type)
        if tool_type and not tool_type.startswith(_CLIENT_TOOL_PREFIXES):
            registry.has_server_tool = True
        if name := fields.as_str(definition.name):
            registry.add_tool(name, Tool(fields.get_schema_bytes(definition.input_schema), definition.strict is True))
        elif definition.type:
            # A toolset has members that the request does not list.
            registry.is_partial = True
    return registry


def _iter_inline_definitions(raw_messages: Raw) -> Iterator[Raw]:
    if _DEFINITION_MARKER not in bytes(raw_messages):
        return
    for message in fields.parse_messages(raw_messages):
        for outer in _parse_blocks(message.content):
            yield from (block.tool.definition for block in (outer, *_parse_blocks(outer.tool_changes)) if block.tool)


def _parse_blocks(raw_list: Raw) -> list[_Block]:
    return [decode_or_default(_Block(), _BLOCK, raw) for raw in fields.split_array(raw_list)]
