"""Parses a streaming or non-streaming chat response into a `Completion`."""

from typing import Any, ClassVar

from msgspec import Struct, field
from msgspec.json import Decoder

from finish_guard.dialects import choices
from finish_guard.dialects.chat.parts import ContentPart, merge_parts
from finish_guard.models.completion import UNNAMED_TOOL, Choice, ToolCall
from finish_guard.models.finish_reasons import CHAT_FINISH_REASONS
from finish_guard.streaming.response_parser import METADATA, REASONING, TERMINAL, TEXT, TOOL_CALL, EventKind


class _FunctionDelta(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _CustomToolDelta(Struct, gc=False):
    name: str | None = None
    arguments: str | None = field(default=None, name="input")


class _ToolCallDelta(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    type: str | None = None
    function: _FunctionDelta | None = None
    custom: _CustomToolDelta | None = None


class _Message(Struct, gc=False):
    role: Any = None
    content: str | list[ContentPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCallDelta] | None = None
    function_call: _FunctionDelta | None = None  # The deprecated predecessor of `tool_calls`.
    server_tool_calls: Any = None
    annotations: Any = None  # The citations of a web search.
    audio: Any = None
    images: Any = None

    def has_output(self) -> bool:
        return bool(self.content or self.reasoning_content or self.reasoning or self.tool_calls)


class _ChatChunkChoice(choices.ChunkChoice, gc=False):
    delta: _Message | None = None
    server_tool_event: Any = None  # A progress event of a web search.


class _ChatResponseChoice(_ChatChunkChoice, gc=False, rename={"delta": "message"}):
    delta: _Message | None = None

    def __post_init__(self) -> None:
        for index, tool_call in enumerate((self.delta and self.delta.tool_calls) or ()):
            tool_call.index = index


_EMPTY_FUNCTION_DELTA = _FunctionDelta()


class ChatParser(choices.ChoicesParser[_ChatChunkChoice]):
    finish_reasons: ClassVar = CHAT_FINISH_REASONS
    chunk_decoder = Decoder(choices.CompletionChunk[_ChatChunkChoice])
    body_decoder = Decoder(choices.CompletionChunk[_ChatResponseChoice])
    _has_tool_calls = False  # If True, a `function_call` field duplicates one of them.

    def _accumulate_delta(self, choice: Choice, chunk_choice: _ChatChunkChoice) -> EventKind:
        delta = chunk_choice.delta
        if chunk_choice.server_tool_event:
            self.completion.add_server_tool(choice, UNNAMED_TOOL)
        if delta is None:
            return METADATA
        if delta.role:
            self._restart_detector.record_role(choice, delta.has_output())
        kind = METADATA
        if reasoning := delta.reasoning_content or delta.reasoning:
            choice.reasoning += reasoning.encode()
            kind = REASONING
        if content := delta.content:
            if isinstance(content, str):
                kind = self._append_text(choice, content)
            else:
                kind = max(kind, self._read_parts(choice, content))
        if delta.server_tool_calls or delta.annotations or delta.refusal or delta.audio or delta.images:
            kind = max(kind, self._read_non_text_output(choice, delta))
        if delta.tool_calls or delta.function_call:
            kind = max(kind, self._read_tool_calls(choice, delta))
        return kind

    def _read_parts(self, choice: Choice, parts: list[ContentPart]) -> EventKind:
        content = merge_parts(parts)
        choice.reasoning += content.reasoning.encode()
        choice.has_refusal |= content.has_refusal
        choice.has_citations |= content.has_citations
        choice.has_other_output |= content.has_other_output
        if content.text:
            return self._append_text(choice, content.text)
        if content.has_refusal or content.has_other_output:
            return TEXT
        return REASONING if content.reasoning else METADATA

    def _read_non_text_output(self, choice: Choice, delta: _Message) -> EventKind:
        if delta.server_tool_calls or delta.annotations:
            self.completion.add_server_tool(choice, UNNAMED_TOOL)
        has_media = bool(delta.audio or delta.images)
        choice.has_other_output |= has_media
        choice.has_refusal |= bool(delta.refusal)
        return TEXT if has_media or delta.refusal else METADATA

    def _read_tool_calls(self, choice: Choice, delta: _Message) -> EventKind:
        if delta.tool_calls:
            for tool_call_delta in delta.tool_calls:
                self._accumulate_tool_call(choice, tool_call_delta)
            self._has_tool_calls = True
            # The end of a custom tool's input cannot be detected, so all of it is buffered.
            return TERMINAL if delta.tool_calls[-1].custom else TOOL_CALL
        function_call = delta.function_call
        if function_call and (function_call.name or function_call.arguments) and not self._has_tool_calls:
            self._accumulate_tool_call(choice, _ToolCallDelta(0, "function_call", function=function_call))
            return TOOL_CALL
        return METADATA

    def _accumulate_tool_call(self, choice: Choice, tool_call_delta: _ToolCallDelta) -> None:
        index = tool_call_delta.index
        if index is None:
            index = _infer_tool_call_index(choice.tool_calls, tool_call_delta.id)
        tool_call = choice.tool_calls.get(index) or self.completion.add_tool_call(choice, index, ToolCall())
        function = tool_call_delta.function or tool_call_delta.custom or _EMPTY_FUNCTION_DELTA
        if tool_call_delta.id or tool_call_delta.type or function.name:
            self._update_tool_call_header(tool_call, tool_call_delta, function.name)
        if function.arguments:
            arguments = function.arguments.encode()
            tool_call.arguments += arguments
            self.completion.overhead_bytes += len(arguments)

    def _update_tool_call_header(self, tool_call: ToolCall, tool_call_delta: _ToolCallDelta, name: str | None) -> None:
        size_before = tool_call.get_memory_usage()
        tool_call.id = tool_call.id or tool_call_delta.id or ""
        tool_call.type = tool_call_delta.type or tool_call.type
        if name and name != tool_call.name:
            tool_call.name += name
        self.completion.overhead_bytes += tool_call.get_memory_usage() - size_before


def _infer_tool_call_index(tool_calls: dict[int, ToolCall], call_id: str | None) -> int:
    """Some servers omit `index`, and mark a new call by its `id` alone."""
    last_index = next(reversed(tool_calls), 0)
    if tool_calls and call_id and call_id != tool_calls[last_index].id:
        return last_index + 1
    return last_index
