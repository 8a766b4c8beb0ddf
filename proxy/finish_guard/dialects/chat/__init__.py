"""The OpenAI Chat Completions dialect."""

from finish_guard.continuation.merger import JsonObject
from finish_guard.continuation.request_editor import RequestEditor
from finish_guard.dialects import choices
from finish_guard.dialects.base import Dialect
from finish_guard.dialects.chat.merger import ChatMerger
from finish_guard.dialects.chat.parser import ChatParser
from finish_guard.dialects.chat.request import parse_request
from finish_guard.models.completion import Completion
from finish_guard.models.finish_reasons import CHAT_FINISH_REASONS
from finish_guard.models.request import RequestParams
from finish_guard.retry.correction import Correction
from finish_guard.settings.policy import ContinuationMode
from finish_guard.validation.checks.tool_calls import get_arguments


class ChatDialect(Dialect):
    name = "chat"
    path = "/chat/completions"
    finish_reasons = CHAT_FINISH_REASONS
    heartbeat_requires_first_event = True

    def parse_request(self, body: bytes) -> RequestParams:
        return parse_request(body)

    def create_parser(self) -> ChatParser:
        return ChatParser()

    def build_heartbeat(self, completion: Completion | None, last_chunk: bytes, count: int) -> bytes:
        return choices.build_empty_chunk(completion, "chat.completion.chunk", {"delta": {}})

    def set_max_tokens(self, request: RequestEditor, params: RequestParams, max_tokens: int) -> None:
        super().set_max_tokens(request, params, max_tokens)
        # DeepSeek ignores this field, and some servers reject a request that has both.
        request.remove_field("max_completion_tokens")

    def append_correction(self, request: RequestEditor, correction: Correction) -> None:
        request.append_messages("messages", _build_correction_messages(correction))

    def create_merger(self) -> ChatMerger:
        return ChatMerger()

    def select_continuation_mode(self, preferred_mode: ContinuationMode, params: RequestParams) -> ContinuationMode:
        # DeepSeek rejects a prefix if the request has tools, or if its history has a tool call.
        return "follow_up" if params.has_tools or params.has_tool_history() else preferred_mode


def _build_correction_messages(correction: Correction) -> list[JsonObject]:
    prompt = correction.prompt
    rejected = correction.rejected_message
    if not rejected:
        return [{"role": "user", "content": prompt}]
    # With thinking enabled, DeepSeek rejects an assistant message without `reasoning_content`, even if it was empty.
    assistant_message: JsonObject = {
        "role": "assistant",
        "content": rejected.text.decode(),
        "reasoning_content": rejected.reasoning.decode(),
    }
    tool_calls = rejected.tool_calls.values()
    if not tool_calls:
        return [assistant_message, {"role": "user", "content": prompt}]
    assistant_message["tool_calls"] = [
        {
            "id": tool_call.id,
            "type": "function",
            "function": {"name": tool_call.name, "arguments": get_arguments(tool_call).decode()},
        }
        for tool_call in tool_calls
    ]
    return [
        assistant_message,
        *({"role": "tool", "tool_call_id": tool_call.id, "content": prompt} for tool_call in tool_calls),
    ]
