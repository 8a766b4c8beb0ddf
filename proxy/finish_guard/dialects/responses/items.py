"""The output items of a response, and the comparison of streamed output with final output."""

from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from finish_guard.dialects import fields, tools
from finish_guard.models.completion import Choice, ToolCall, check_part_count
from finish_guard.models.json_decode import ParseError, decode_or_default

# The upstream executes these calls as intermediate steps. A client may execute any other type.
_SERVER_CALL_TYPES = (
    "web_search_call", "file_search_call", "code_interpreter_call", "mcp_call",
    "clock_call", "video_metadata_call", "video_read_call",
)  # fmt: skip
# These item types, and the outputs of calls, do not count as `has_other_output`.
_KNOWN_ITEM_TYPES = (
    "message", "reasoning", "mcp_list_tools", "mcp_approval_response", "additional_tools", "program",
    "compaction", "configuration_update", "current_time_reminder", "reasoning_deadline",
)  # fmt: skip
_MAX_COMPARED_BYTES = 256 * 1024
_ANY_JSON: Decoder[object] = Decoder()


class OutputItem(Struct):
    type: str
    status: Any = None
    call_id: Any = None
    name: Any = None
    namespace: Any = None
    execution: Any = None
    arguments: Any = None
    input: Any = None
    content: Any = None
    summary: Any = None

    @property
    def tool_type(self) -> str:
        """The tool type as the request declares it, or an empty string if this item is not a call."""
        if self.type == "mcp_approval_request":
            return "mcp"
        if not self.type.endswith("_call"):
            return ""
        return tools.get_tool_family(self.type.removesuffix("_call").removesuffix("_tool"))

    @property
    def is_client_tool_call(self) -> bool:
        if not self.type.endswith("_call") or self._is_server_tool_call:
            return False
        return self.call_id is not None or self.type in ("function_call", "custom_tool_call")

    @property
    def is_other_output(self) -> bool:
        is_known_type = self.type in _KNOWN_ITEM_TYPES or self.type.endswith("_output")
        return not (is_known_type or self._is_server_tool_call or self.is_client_tool_call)

    @property
    def _is_server_tool_call(self) -> bool:
        return self.type in _SERVER_CALL_TYPES or self.execution == "server"

    def to_tool_call(self) -> ToolCall:
        kind = self.tool_type
        raw_arguments = {"function": self.arguments, "custom": self.input}.get(kind)
        name = fields.as_str(self.name) if kind in ("function", "custom") else ""
        arguments = bytearray(fields.encode_text_field(raw_arguments or ""))
        return ToolCall(fields.as_str(self.call_id), kind, name, arguments, fields.as_str(self.namespace))

    def add_to_choice(self, choice: Choice) -> None:
        """Adds this finished item to `choice`."""
        if self.is_client_tool_call:
            check_part_count(len(choice.tool_calls) + 1)
            choice.tool_calls[len(choice.tool_calls)] = self.to_tool_call()
        elif self.type in ("message", "reasoning"):
            self._add_content(choice)

    def _add_content(self, choice: Choice) -> None:
        parts = self.content or self.summary or []
        if not isinstance(parts, list):
            raise ParseError("an item's content is not a list")
        check_part_count(len(parts))
        for part in parts:
            kind = fields.get_nested(part, "type")
            if self.type == "reasoning":
                choice.reasoning += fields.as_str(fields.get_nested(part, "text")).encode()
            elif kind == "output_text":
                choice.text += fields.encode_text_field(fields.get_nested(part, "text"))
                choice.has_citations |= bool(fields.get_nested(part, "annotations"))
            elif kind == "refusal":
                choice.has_refusal = True
            else:
                choice.has_other_output = True


def has_conflicting_output(streamed: Choice, final: Choice) -> bool:
    """Whether `streamed` has text or a tool call that is missing or different in `final`. It may be incomplete."""
    if len(streamed.tool_calls) > len(final.tool_calls) or _has_text_conflict(streamed.text, final.text):
        return True
    by_id = {tool_call.id: tool_call for tool_call in final.tool_calls.values()}
    for tool_call, call_at_index in zip(streamed.tool_calls.values(), final.tool_calls.values(), strict=False):
        # Some gateways reorder the tool calls in the final response, and some generate new IDs.
        final_call = call_at_index if tool_call.id == call_at_index.id else by_id.get(tool_call.id, call_at_index)
        if tool_call.name and tool_call.name != final_call.name:
            return True
        if _has_text_conflict(tool_call.arguments, final_call.arguments) and not _is_same_json(
            tool_call.arguments, final_call.arguments
        ):
            return True
    return False


def _has_text_conflict(first: bytearray, second: bytearray) -> bool:
    return bool(first) and first != second and first.translate(None, b" \t\r\n") != second.translate(None, b" \t\r\n")


def _is_same_json(first: bytearray, second: bytearray) -> bool:
    if len(first) + len(second) > _MAX_COMPARED_BYTES:
        return False
    return decode_or_default(object(), _ANY_JSON, first) == decode_or_default(object(), _ANY_JSON, second or b"{}")
