"""Merges chat attempts into one completion, with one ID, one role and one finish reason."""

from collections.abc import Iterator

from msgspec import convert

from finish_guard.continuation.merger import JsonObject, MergeMetadata, ResponseMerger
from finish_guard.continuation.overlap import OverlapMatcher
from finish_guard.continuation.request_editor import RequestEditor, encode_json
from finish_guard.dialects import fields
from finish_guard.dialects.chat.parser import ChatParser
from finish_guard.dialects.chat.parts import ContentPart, merge_parts
from finish_guard.dialects.chat.web_tool_steps import WebToolSteps
from finish_guard.models.errors import ProxyError
from finish_guard.streaming import sse
from finish_guard.streaming.response_parser import REASONING, TEXT, EventKind

_IDENTITY_FIELDS = ("id", "created", "model")
_REASONING_FIELDS = ("reasoning_content", "reasoning")


class ChatMerger(ResponseMerger):
    def __init__(self) -> None:
        super().__init__(ChatParser())
        self._identity: JsonObject = {}
        # The field names already sent. Another upstream may use different ones.
        self._reasoning_fields: list[str] = []
        self._has_role = self._has_finish_reason = self._has_listed_steps = False
        self._steps = WebToolSteps()

    def start_attempt(self, text: bytes) -> None:
        super().start_attempt(text)
        if not self._steps.start_attempt():
            raise ProxyError("malformed_response", "a server tool call that was sent to the client has no result")

    def _encode_event(self, event: JsonObject) -> bytes:
        return sse.encode_event(encode_json(event))

    def _iter_text_fields(self, event: JsonObject) -> Iterator[tuple[EventKind, JsonObject, str]]:
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            if present_fields := _get_reasoning_fields(delta):
                names = self._reasoning_fields = self._reasoning_fields or present_fields
                delta |= dict.fromkeys(present_fields) | {names[0]: delta[present_fields[0]]}
                yield REASONING, delta, names[0]
                delta |= dict.fromkeys(names, delta[names[0]] or None)
            if isinstance(delta.get("content"), list):
                yield from _iter_part_text_fields(delta)
            else:
                yield TEXT, delta, "content"

    def _rewrite_event(self, event: JsonObject) -> Iterator[JsonObject]:
        if not self._identity and fields.as_str(event.get("id")):
            self._identity = _get_identity(event)
        event |= self._identity
        has_content = False
        for choice in event.get("choices") or ():
            self._rewrite_choice(event, choice)
            other_values = (value for name, value in choice.items() if name not in ("index", "delta"))
            has_content |= any((choice.get("delta") or {}).values()) or any(other_values)
        if event.get("usage") and self._metadata:
            event["usage"] = self._metadata.usage
            has_content = True
        if has_content:
            yield event

    def _rewrite_choice(self, event: JsonObject, choice: JsonObject) -> None:
        """Removes a repeated role or finish reason, and adds `finish_guard` beside the first finish reason."""
        if choice.get("index"):
            raise ValueError("only choice 0 can be merged")
        delta = choice.get("delta") or {}
        if self._has_role:
            delta.pop("role", None)
        self._has_role |= bool(delta.get("role"))
        if self._is_continuation:
            delta.pop("reasoning_details", None)
        self._rewrite_web_tool_steps(choice)
        if choice.get("finish_reason") and self._has_finish_reason:
            choice["finish_reason"] = None
        elif choice.get("finish_reason"):
            self._has_finish_reason = True
            event["finish_guard"] = self._get_final_metadata().recovery_info

    def _rewrite_web_tool_steps(self, choice: JsonObject) -> None:
        if event := choice.get("server_tool_event"):
            self._steps.rewrite_event(event, self._sent_choice.reasoning)
        delta = choice.get("delta") or {}
        attempt_steps = delta.get("server_tool_calls")
        needs_step_list = choice.get("finish_reason") and not self._has_listed_steps
        if not attempt_steps and not needs_step_list:
            return
        if steps := self._steps.merge_steps(attempt_steps or []):
            choice["delta"] = delta | {"server_tool_calls": steps}
            self._has_listed_steps = True

    def _merge_bodies(self, first: JsonObject, last: JsonObject, text: str, metadata: MergeMetadata) -> None:
        first_message = first["choices"][0]["message"]
        choice = last["choices"][0]
        reasoning_fields = (*_REASONING_FIELDS, "reasoning_details")
        message = {name: value for name, value in choice["message"].items() if name not in reasoning_fields}
        choice["message"] = message | {name: first_message[name] for name in reasoning_fields if name in first_message}
        choice["message"]["content"] = _replace_text(first_message.get("content"), text)
        last |= _get_identity(first) | {"usage": metadata.usage, "finish_guard": metadata.recovery_info}

    def build_continuation_request(self, request: RequestEditor, overlap: OverlapMatcher) -> None:
        messages = request.get_messages("messages")
        message = {"role": "assistant"}
        last = request.parse_message(messages[-1])
        if fields.get_nested(last, "prefix") is True:
            # The client's prefix precedes the generated text.
            message = {name: value for name, value in last.items() if name != "prefix"}
            messages.pop()
        prefix = overlap.text if overlap.mode == "follow_up" else overlap.prefix
        message["content"] = fields.as_str(message.get("content")) + prefix.decode()
        first_message = fields.get_nested(self._first_body and self._first_body["choices"][0], "message") or {}
        for name in (self._reasoning_fields or _get_reasoning_fields(first_message))[:1]:
            message[name] = fields.as_str(message.get(name)) + self._sent_choice.reasoning.decode()

        added: list[JsonObject] = [message]
        if overlap.mode == "follow_up":
            added.append({"role": "user", "content": overlap.build_follow_up_prompt()})
        elif overlap.mode == "prefix":
            added[0]["prefix"] = True
        else:
            # vLLM and SGLang need these flags. Other servers continue a final assistant message by default.
            request.set_field("continue_final_message", True)
            request.set_field("add_generation_prompt", False)
        request.set_messages("messages", messages, added)


def _iter_part_text_fields(delta: JsonObject) -> Iterator[tuple[EventKind, JsonObject, str]]:
    """Yields the reasoning and text of a `content` list, then rebuilds the list from their rewritten values."""
    parts = delta["content"]
    content = merge_parts(convert(parts, list[ContentPart]))
    reasoning = {"type": "text", "text": content.reasoning}
    text = {"type": "text", "text": content.text}
    if content.reasoning:
        yield REASONING, reasoning, "text"
    yield TEXT, text, "text"
    rebuilt: list[JsonObject] = []
    if reasoning["text"]:
        rebuilt.append({"type": "thinking", "thinking": [reasoning]})
    if text["text"]:
        rebuilt.append(text)
    rebuilt += [part for part in parts if part["type"] not in ("thinking", "text")]
    delta["content"] = rebuilt or None


def _replace_text(content: object, text: str) -> str | list[JsonObject]:
    """Returns `text` in the form of `content`. A list keeps its other parts, such as thinking."""
    if not isinstance(content, list):
        return text
    return [*(part for part in content if part["type"] != "text"), {"type": "text", "text": text}]


def _get_identity(chunk: JsonObject) -> JsonObject:
    return {name: chunk[name] for name in _IDENTITY_FIELDS if name in chunk}


def _get_reasoning_fields(message: JsonObject) -> list[str]:
    return [name for name in _REASONING_FIELDS if message.get(name)]
