"""The OpenAI Responses dialect."""

from finish_guard.continuation.merger import JsonObject
from finish_guard.continuation.request_editor import RequestEditor
from finish_guard.dialects import fields
from finish_guard.dialects.base import Dialect
from finish_guard.dialects.errors import ClientError
from finish_guard.dialects.responses.merger import ResponsesMerger
from finish_guard.dialects.responses.parser import ResponsesParser
from finish_guard.dialects.responses.request import parse_request
from finish_guard.dialects.responses.synthetic_events import build_error_events, build_heartbeat
from finish_guard.models.completion import Completion
from finish_guard.models.finish_reasons import RESPONSES_FINISH_REASONS
from finish_guard.models.request import RequestParams
from finish_guard.retry.correction import Correction
from finish_guard.validation.checks.tool_calls import get_arguments


class ResponsesDialect(Dialect):
    name = "responses"
    path = "/responses"
    finish_reasons = RESPONSES_FINISH_REASONS
    heartbeat_requires_first_event = True
    repeats_reasoning = True

    def parse_request(self, body: bytes) -> RequestParams:
        return parse_request(body)

    def create_parser(self) -> ResponsesParser:
        return ResponsesParser()

    def build_heartbeat(self, completion: Completion | None, last_chunk: bytes, count: int) -> bytes:
        return build_heartbeat(last_chunk, count)

    def build_error_events(self, error: ClientError, completion: Completion | None, last_chunk: bytes) -> bytes:
        return build_error_events(error, completion, last_chunk)

    def find_terminal_object(self, event: JsonObject) -> JsonObject | None:
        is_terminal = fields.get_nested(event, "response", "status") in ("completed", "incomplete")
        return event["response"] if is_terminal else None

    def append_correction(self, request: RequestEditor, correction: Correction) -> None:
        request.append_messages("input", _build_correction_items(correction))

    def create_merger(self) -> ResponsesMerger:
        return ResponsesMerger()


def _build_correction_items(correction: Correction) -> list[JsonObject]:
    prompt = correction.prompt
    rejected = correction.rejected_message
    items: list[JsonObject] = []
    user_message: JsonObject = {"type": "message", "role": "user", "content": prompt}
    if not rejected:
        return [user_message]
    if rejected.reasoning or rejected.tool_calls:
        # With thinking enabled, DeepSeek rejects a tool call whose reasoning is missing or empty.
        content = [{"type": "reasoning_text", "text": rejected.reasoning.decode() or " "}]
        items.append({"type": "reasoning", "summary": [], "content": content})
    if rejected.text:
        items.append({"type": "message", "role": "assistant", "content": rejected.text.decode()})
    for tool_call in rejected.tool_calls.values():
        item = {
            "type": "function_call",
            "call_id": tool_call.id,
            "name": tool_call.name,
            "arguments": get_arguments(tool_call).decode(),
        }
        items.append(item | {"namespace": tool_call.namespace} if tool_call.namespace else item)
    results = [
        {"type": "function_call_output", "call_id": tool_call.id, "output": prompt}
        for tool_call in rejected.tool_calls.values()
    ]
    return items + (results or [user_message])
