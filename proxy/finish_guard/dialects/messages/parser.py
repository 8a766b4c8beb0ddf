"""Parses a streaming or non-streaming Messages response into a `Completion`."""

from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from finish_guard.dialects import fields
from finish_guard.dialects.typed_events import TypedEvent, TypedEventsParser
from finish_guard.models.completion import UNNAMED_TOOL, ToolCall, check_part_count
from finish_guard.models.errors import STREAM_RESTARTED_ERROR, ErrorDetail
from finish_guard.models.finish_reasons import MESSAGES_FINISH_REASONS
from finish_guard.models.json_decode import NULL, ParseError, decode_response
from finish_guard.streaming.response_parser import KEEP_ALIVE, METADATA, REASONING, TERMINAL, TOOL_CALL, EventKind

# Suffixes of the block types that are intermediate steps, and not final output.
_INTERMEDIATE_BLOCK_SUFFIXES = (
    "thinking",
    "_tool_use",
    "_tool_result",
    "_tool_listing",
    "compaction",
    "fallback",
    "container_upload",
)
_ACCUMULATED_EVENT_TYPES = ("content_block_start", "content_block_delta", "message_start", "message_delta")
_EVENT_NAMES = {b"message", *(event_type.encode() for event_type in _ACCUMULATED_EVENT_TYPES)}
_BLOCK_OVERHEAD_BYTES = 64


class _Part(Struct, gc=False):
    """A content block, or a delta to one. Unknown types may use any field in any way."""

    type: Any = None
    text: Any = None
    thinking: Any = None
    partial_json: Any = None
    citation: Any = None
    citations: Any = None
    stop_reason: Any = None


class _Block(_Part, gc=False, kw_only=True):
    type: str
    id: Any = None
    name: Any = None
    toolset_name: Any = None
    input: Raw = NULL


class _Message(Struct):
    id: Any = None
    model: Any = None
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: Any = None
    error: Any = None


class _Event(TypedEvent, gc=False):
    index: int = 0
    delta: _Part | None = None
    content_block: _Block | None = None
    message: _Message | str | None = None
    usage: Any = None


_MESSAGE = Decoder(_Message)


class MessagesParser(TypedEventsParser[_Event]):
    known_prefixes = ("message_", "content_block_", "error")
    event_decoder = Decoder(_Event)

    def __init__(self) -> None:
        super().__init__()
        self._has_message_start = False
        # The SDK lists blocks in the order that they start, and looks them up by index.
        self._block_types: list[str] = []
        self._last_text_index = 0
        self._calls_without_deltas: set[int] = set()

    def _accumulate_event(self, event_type: str, event: _Event, name: bytes) -> EventKind:
        if (
            name != b"content_block_delta"
            and event_type.startswith(_ACCUMULATED_EVENT_TYPES)
            and name not in _EVENT_NAMES
        ):
            return self._set_error(_build_inconsistency_error("an event lacks its name, so the SDK would drop it"))
        match event_type:
            case "content_block_delta" if event.delta:
                return self._accumulate_part(event.index, event.delta)
            case "content_block_start" if event.content_block:
                return self._start_streamed_block(event.index, event.content_block)
            case "message_start" if isinstance(event.message, _Message):
                if self._block_types:
                    return self._set_error(STREAM_RESTARTED_ERROR)
                self._accumulate_message(event.message)
            case "message_delta" if event.delta:
                self._record_finish(fields.as_str(event.delta.stop_reason), event.usage)
                self._check_schema_enforcement()
                return TERMINAL
            case "content_block_stop":
                self._close_block(event.index)
            case "message_stop":
                self.completion.is_terminated = True
                return TERMINAL
            case "ping":
                return KEEP_ALIVE
            case "content_block_delta" | "content_block_start" | "message_start" | "message_delta":
                raise ParseError("the event lacks its payload")
        return TERMINAL if self._choice.tool_calls or self._choice.finish_reasons else METADATA

    def parse_body(self, body: bytes) -> None:
        self._accumulate_message(decode_response(_MESSAGE, body))

    def _accumulate_message(self, message: _Message) -> None:
        self._has_message_start = True
        self.completion.id = fields.as_str(message.id)
        self.completion.model = fields.as_str(message.model)
        self._record_finish(message.stop_reason, message.usage)
        for block in message.content or ():
            self._start_block(block)
            self._close_block(len(self._block_types) - 1)
        self._check_schema_enforcement()
        if fields.is_error(message.error):
            self._update_usage(fields.get_nested(message.error, "usage"))
            fields.set_interruption_error(self.completion, message.error)

    def _start_streamed_block(self, index: int, block: _Block) -> EventKind:
        if not self._has_message_start or index != len(self._block_types):
            return self._set_error(_build_inconsistency_error("a block starts out of order"))
        return self._start_block(block)

    def _start_block(self, block: _Block) -> EventKind:
        completion = self.completion
        choice = self._choice
        index = len(self._block_types)
        check_part_count(index + 1)
        self._block_types.append(block.type)
        completion.overhead_bytes += _BLOCK_OVERHEAD_BYTES + len(block.type)
        if block.type == "tool_use":
            initial_input = b"" if block.input == NULL or bytes(block.input) == b"{}" else bytes(block.input)
            if initial_input.decode(errors="replace").encode() != initial_input:
                # msgspec does not validate the encoding of a `Raw` value.
                raise ParseError("a tool's input is not UTF-8")
            name = fields.as_str(block.name)
            namespace = fields.as_str(block.toolset_name)
            tool_call = ToolCall(fields.as_str(block.id), "function", name, bytearray(initial_input), namespace)
            completion.add_tool_call(choice, index, tool_call)
            self._calls_without_deltas.add(index)
            return TERMINAL if initial_input else TOOL_CALL
        if block.type.endswith("_tool_use"):
            completion.add_server_tool(choice, fields.as_str(block.name) or UNNAMED_TOOL)
        if block.type != "text" and not block.type.endswith(_INTERMEDIATE_BLOCK_SUFFIXES):
            choice.has_other_output = True
            return METADATA
        return self._accumulate_part(index, block)

    def _close_block(self, index: int) -> None:
        """A tool call without deltas has its initial input, an empty object."""
        if (tool_call := self._choice.tool_calls.get(index)) and not tool_call.arguments:
            tool_call.arguments += b"{}"

    def _accumulate_part(self, index: int, part: _Part) -> EventKind:
        choice = self._choice
        block_types = self._block_types
        if not 0 <= index < len(block_types):
            return self._set_error(_build_inconsistency_error("a delta came for a block that never started"))
        if part.citation or part.citations:
            choice.has_citations = True
        if part.text and part.type in ("text_delta", "text"):
            if block_types[index] != "text" or index < self._last_text_index:
                return self._set_error(_build_inconsistency_error("text came for the wrong block"))
            self._last_text_index = index
            return self._append_text(part.text)
        if part.thinking and part.type in ("thinking_delta", "thinking"):
            choice.reasoning += fields.encode_text_field(part.thinking)
            return REASONING
        return self._add_arguments(index, part) if part.partial_json else METADATA

    def _add_arguments(self, index: int, part: _Part) -> EventKind:
        tool_call = self._choice.tool_calls.get(index)
        if self._block_types[index] in ("text", "thinking") or (tool_call and part.type != "input_json_delta"):
            return self._set_error(_build_inconsistency_error("arguments came for the wrong block"))
        if tool_call is None:
            return METADATA
        if index in self._calls_without_deltas:
            # Deltas replace the initial `input` of the block.
            self._calls_without_deltas.remove(index)
            tool_call.arguments.clear()
        delta = fields.encode_text_field(part.partial_json)
        tool_call.arguments += delta
        self.completion.overhead_bytes += len(delta)
        return TOOL_CALL

    def _record_finish(self, reason: str | None, usage: object) -> None:
        if reason:
            fields.set_finish_reason(self.completion, 0, reason, MESSAGES_FINISH_REASONS)
        self._update_usage(usage)

    def _check_schema_enforcement(self) -> None:
        if "schema_enforcement_failed" in self._choice.finish_reasons:
            code = "invalid_tool_call" if self._choice.tool_calls else "schema_mismatch"
            self.completion.set_error(ErrorDetail(code, "the upstream reports that the output violates its schema"))


def _build_inconsistency_error(description: str) -> ErrorDetail:
    return ErrorDetail("malformed_response", description, cause="inconsistent")
