"""Parses a streaming or non-streaming Responses response into a `Completion`."""

from dataclasses import replace
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from finish_guard.dialects import fields
from finish_guard.dialects.responses.items import OutputItem, has_conflicting_output
from finish_guard.dialects.typed_events import TypedEvent, TypedEventsParser
from finish_guard.models.completion import Choice, ToolCall, check_part_count
from finish_guard.models.errors import STREAM_RESTARTED_ERROR, ErrorDetail
from finish_guard.models.finish_reasons import (
    INTERRUPTION_FINISH_REASONS,
    RESPONSES_INCOMPLETE_REASONS,
    RESPONSES_STATUSES,
)
from finish_guard.models.json_decode import ParseError, decode_response
from finish_guard.streaming.response_parser import KEEP_ALIVE, METADATA, REASONING, TERMINAL, TEXT, TOOL_CALL, EventKind

_TERMINAL_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")


class _Response(Struct):
    id: Any = None
    model: Any = None
    status: str | None = None
    incomplete_details: Any = None
    output: list[OutputItem] | None = None
    usage: Any = None
    error: Any = None


class _Event(TypedEvent, gc=False):
    output_index: int = 0
    delta: Any = None
    item: OutputItem | None = None
    response: _Response | None = None


_RESPONSE = Decoder(_Response)
_INCOMPLETE_ITEM_ERROR = ErrorDetail(
    "incomplete_response", "the response says completed, but part of its output is not"
)
_TRUNCATED_CALL_ERROR = replace(_INCOMPLETE_ITEM_ERROR, cause="cut_call")
_INCONSISTENT_OUTPUT_ERROR = ErrorDetail(
    "incomplete_response", "the final response differs from what was streamed", cause="inconsistent"
)


class ResponsesParser(TypedEventsParser[_Event]):
    """A stream has its output three times: in deltas, in finished items and in the final response.

    Simple clients read the first, Codex the second and the SDK's stream helper the third, so all must agree.
    """

    known_prefixes = (
        *_TERMINAL_EVENT_TYPES,
        *("response.output_", "response.function_call", "response.custom_tool_call", "response.reasoning", "error"),
    )
    event_decoder = Decoder(_Event)

    def __init__(self) -> None:
        super().__init__()
        self._finished_output = (
            Choice()
        )  # The finished items. `_choice` has the deltas until the final response arrives.
        self._tool_calls: dict[int, ToolCall] = {}  # Keyed by `output_index`, which some servers omit or reuse.
        self._incomplete_item_error: ErrorDetail | None = None

    def _accumulate_event(self, event_type: str, event: _Event, name: bytes) -> EventKind:
        choice = self._choice
        match event_type:
            case "response.output_text.delta":
                return self._append_text(event.delta)
            case "response.reasoning_text.delta" | "response.reasoning_summary_text.delta":
                choice.reasoning += fields.encode_text_field(event.delta)
                return REASONING if event.delta else METADATA
            case "response.refusal.delta":
                choice.has_refusal = choice.has_refusal or bool(event.delta)
                return TEXT if event.delta else METADATA
            case "response.function_call_arguments.delta" | "response.custom_tool_call_input.delta":
                tool_call = self._tool_calls.get(event.output_index) or self._add_tool_call(
                    event.output_index, ToolCall()
                )
                delta = fields.encode_text_field(event.delta)
                tool_call.arguments += delta
                self.completion.overhead_bytes += len(delta)
                return TOOL_CALL
            case "response.function_call_arguments.done" | "response.custom_tool_call_input.done":
                return TERMINAL
            case "response.output_text.annotation.added":
                choice.has_citations = True
                return METADATA
            case "response.output_item.added" if event.item:
                return self._add_item(event.output_index, event.item)
            case "response.output_item.done" if event.item:
                return self._finish_item(event.item)
            case "keepalive" | "ping":
                return KEEP_ALIVE
            case _:
                return self._handle_lifecycle_event(event_type, event.response)

    def parse_body(self, body: bytes) -> None:
        self._accumulate_final_response(decode_response(_RESPONSE, body))

    def _add_tool_call(self, index: int, tool_call: ToolCall) -> ToolCall:
        self._tool_calls[index] = self.completion.add_tool_call(self._choice, len(self._choice.tool_calls), tool_call)
        return tool_call

    def _add_item(self, index: int, item: OutputItem) -> EventKind:
        event_kind = self._record_item(item)
        if not item.is_client_tool_call:
            return event_kind
        tool_call = item.to_tool_call()
        self._add_tool_call(index, replace(tool_call, arguments=bytearray()))
        # Any other tool call is already executable when it is added.
        return TOOL_CALL if tool_call.name and not tool_call.arguments else TERMINAL

    def _finish_item(self, item: OutputItem) -> EventKind:
        finished_output = self._finished_output
        previous_length = len(finished_output.text)
        if item.type != "reasoning":
            item.add_to_choice(finished_output)
        if item.is_client_tool_call:
            self.completion.overhead_bytes += finished_output.tool_calls[
                len(finished_output.tool_calls) - 1
            ].get_memory_usage()
        else:
            self.completion.overhead_bytes += len(finished_output.text) - previous_length
        return self._record_item(item)

    def _record_item(self, item: OutputItem) -> EventKind:
        """Records the status and the type of `item`, from an event or from the final response."""
        is_tool_call = item.is_client_tool_call
        if item.status == "incomplete" and (is_tool_call or item.type == "message"):
            self._incomplete_item_error = _TRUNCATED_CALL_ERROR if is_tool_call else _INCOMPLETE_ITEM_ERROR
        if item.tool_type and not is_tool_call:
            self.completion.add_server_tool(self._choice, item.tool_type)
        self._choice.has_other_output |= item.is_other_output
        return TERMINAL if is_tool_call or item.type == "mcp_approval_request" else METADATA

    def _handle_lifecycle_event(self, event_type: str, response: _Response | None) -> EventKind:
        status = event_type.removeprefix("response.")
        choice = self._choice
        if status == "created" and (choice.text or choice.reasoning or choice.tool_calls):
            return self._set_error(STREAM_RESTARTED_ERROR)
        if event_type not in _TERMINAL_EVENT_TYPES and status not in INTERRUPTION_FINISH_REASONS:
            if response:
                self._record_identity(response)
            return METADATA
        if response is None:
            raise ParseError("the terminal event has no response")
        if status != "completed" and response.status in (None, "completed"):
            response.status = status  # If the event type and `status` disagree, the failure applies.
        self._accumulate_final_response(response)
        self.completion.is_terminated = True
        return TERMINAL

    def _record_identity(self, response: _Response) -> None:
        self.completion.id = fields.as_str(response.id)
        self.completion.model = fields.as_str(response.model)

    def _accumulate_final_response(self, response: _Response) -> None:
        completion = self.completion
        self._record_identity(response)
        fields.set_usage(completion, response.usage)
        reason = fields.as_str(fields.get_nested(response.incomplete_details, "reason"))
        if reason:
            fields.set_finish_reason(completion, 0, reason, RESPONSES_INCOMPLETE_REASONS)
        if response.status == "failed" or fields.is_error(response.error):
            fields.set_interruption_error(completion, response.error)
        elif response.status and not (reason and response.status == "incomplete"):
            fields.set_finish_reason(completion, 0, response.status, RESPONSES_STATUSES)
        self._accumulate_final_output(response.output, is_completed=response.status == "completed")

    def _accumulate_final_output(self, output: list[OutputItem] | None, is_completed: bool) -> None:
        # Without `output`, the SDK uses the finished items.
        final = self._finished_output if output is None else Choice()
        check_part_count(len(output or ()))
        for item in output or ():
            item.add_to_choice(final)
            self._record_item(item)
        if is_completed and self._incomplete_item_error:
            self.completion.set_error(self._incomplete_item_error)
        # A truncated response may have an empty `output`, and must still pass if truncation is allowed.
        elif (is_completed or output) and (
            has_conflicting_output(self._choice, final) or has_conflicting_output(self._finished_output, final)
        ):
            self.completion.set_error(_INCONSISTENT_OUTPUT_ERROR)
        self._merge_final_output(final)

    def _merge_final_output(self, final: Choice) -> None:
        choice = self._choice
        choice.text = final.text or choice.text
        choice.reasoning = final.reasoning or choice.reasoning
        choice.tool_calls = final.tool_calls or choice.tool_calls
        choice.has_refusal |= final.has_refusal
        choice.has_citations |= final.has_citations or self._finished_output.has_citations
        choice.has_other_output |= final.has_other_output
        self.completion.overhead_bytes += sum(tool_call.get_memory_usage() for tool_call in final.tool_calls.values())
