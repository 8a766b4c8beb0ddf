"""The Anthropic Messages dialect."""

from msgspec import Raw
from msgspec.json import encode

from finish_guard.continuation.merger import JsonObject
from finish_guard.continuation.request_editor import RequestEditor
from finish_guard.dialects import fields
from finish_guard.dialects.base import Dialect
from finish_guard.dialects.errors import ClientError, ErrorFormat, build_unparsable_event
from finish_guard.dialects.messages.merger import MessagesMerger
from finish_guard.dialects.messages.parser import MessagesParser
from finish_guard.dialects.messages.request import parse_request
from finish_guard.models.completion import Completion, is_blank
from finish_guard.models.finish_reasons import MESSAGES_FINISH_REASONS
from finish_guard.models.headers import Headers
from finish_guard.models.request import RequestParams
from finish_guard.retry.correction import Correction
from finish_guard.settings.policy import ContinuationMode
from finish_guard.streaming import sse
from finish_guard.validation.checks.tool_calls import get_arguments

# Claude Code matches the start of the context overflow message. dsh and Kimi Code match the rest.
_ANTHROPIC_ERROR_FORMAT = ErrorFormat(
    "api_error", "invalid_request_error", "prompt is too long for this model's maximum context"
)


class MessagesDialect(Dialect):
    name = "messages"
    path = "/messages"
    finish_reasons = MESSAGES_FINISH_REASONS

    def parse_request(self, body: bytes) -> RequestParams:
        return parse_request(body)

    def create_parser(self) -> MessagesParser:
        return MessagesParser()

    def build_heartbeat(self, completion: Completion | None, last_chunk: bytes, count: int) -> bytes:
        return sse.encode_event(b'{"type":"ping"}', b"ping")

    def build_error_body(self, error: ClientError) -> bytes:
        return _build_error_object(error, in_stream=False)

    def build_error_events(self, error: ClientError, completion: Completion | None, last_chunk: bytes) -> bytes:
        return _build_error_events(error)

    def find_terminal_object(self, event: JsonObject) -> JsonObject | None:
        return event if fields.get_nested(event, "delta", "stop_reason") else None

    def append_correction(self, request: RequestEditor, correction: Correction) -> None:
        request.append_messages("messages", _build_correction_messages(correction))

    def create_merger(self) -> MessagesMerger:
        return MessagesMerger()

    def select_continuation_mode(self, preferred_mode: ContinuationMode, params: RequestParams) -> ContinuationMode:
        # DeepSeek's parser does not continue a Messages prefill, so one is sent only if the settings select it.
        return "prefill" if preferred_mode == "prefill" and not params.has_tools else "follow_up"

    def build_auth_headers(self, key: bytes) -> Headers:
        return [*super().build_auth_headers(key), (b"x-api-key", key)]


def _build_error_object(error: ClientError, in_stream: bool) -> bytes:
    fields = error.format_fields(_ANTHROPIC_ERROR_FORMAT, in_stream)
    return encode({"type": "error", "error": fields, "request_id": fields["request_id"]})


def _build_error_events(error: ClientError) -> bytes:
    message = error.format_fields(_ANTHROPIC_ERROR_FORMAT, in_stream=True)["message"]
    return sse.encode_event(_build_error_object(error, in_stream=True), b"error") + build_unparsable_event(message)


def _build_correction_messages(correction: Correction) -> list[JsonObject]:
    prompt = correction.prompt
    rejected = correction.rejected_message
    if not rejected:
        return [{"role": "user", "content": prompt}]
    tool_calls = rejected.tool_calls.values()
    blocks: list[JsonObject] = []
    if rejected.reasoning or tool_calls:
        # With thinking enabled, DeepSeek rejects a tool call without this block. It does not verify the signature.
        blocks.append({"type": "thinking", "thinking": rejected.reasoning.decode(), "signature": ""})
    if not is_blank(rejected.text):
        blocks.append({"type": "text", "text": rejected.text.decode()})
    blocks += [
        {"type": "tool_use", "id": tool_call.id, "name": tool_call.name, "input": Raw(get_arguments(tool_call))}
        for tool_call in tool_calls
    ]
    results = [
        {"type": "tool_result", "tool_use_id": tool_call.id, "content": prompt, "is_error": True}
        for tool_call in tool_calls
    ]
    return [{"role": "assistant", "content": blocks}, {"role": "user", "content": results or prompt}]
