"""Renders Anthropic Messages responses."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from finish_guard.simulator.mock_response import ToolUse
from finish_guard.simulator.wire.base import (
    FAILURE_MESSAGE,
    JsonObject,
    ResponseRenderer,
    encode_typed_event,
    split_arguments,
)
from finish_guard.simulator.wire.web_tools import PAGE_TITLE, TextSpan, WebToolExecution


@dataclass(frozen=True)
class _ContentBlock:
    initial_fields: JsonObject
    deltas: Sequence[JsonObject] = ()
    final_deltas: Sequence[JsonObject] = ()  # Sent immediately before `content_block_stop`.
    final_fields: JsonObject | None = None  # The result of accumulating all deltas.


class MessagesRenderer(ResponseRenderer):
    finish_reason_map: ClassVar = {
        "stop": "end_turn",
        "tool_calls": "tool_use",
        "length": "max_tokens",
        "content_filter": "refusal",
    }

    def iter_events(self) -> Iterator[bytes]:
        yield encode_typed_event("message_start", message=self._build_message([], is_finished=False))
        for index, block in enumerate(self._blocks):
            yield encode_typed_event("content_block_start", index=index, content_block=block.initial_fields)
            if not index:
                yield encode_typed_event("ping")
            for delta in block.deltas:
                yield encode_typed_event("content_block_delta", index=index, delta=delta)
            if index != self._open_block_index:
                yield from self._iter_block_stop_events(index)

    def iter_terminal_events(self) -> Iterator[bytes]:
        if self._open_block_index is not None:
            yield from self._iter_block_stop_events(self._open_block_index)
        delta = {"stop_reason": self.finish_reason, "stop_sequence": None}
        yield encode_typed_event("message_delta", delta=delta, usage=self._build_usage())
        yield encode_typed_event("message_stop")

    def build_body(self) -> JsonObject:
        return self._build_message(
            [block.initial_fields | (block.final_fields or {}) for block in self._blocks], is_finished=True
        )

    def build_failure_event(self) -> bytes:
        return encode_typed_event("error", **self.build_failure_body())

    def build_failure_body(self) -> JsonObject:
        return {
            "type": "error",
            "error": {"type": "api_error", "message": FAILURE_MESSAGE},
            "usage": self._build_usage(),
        }

    def _iter_block_stop_events(self, index: int) -> Iterator[bytes]:
        for delta in self._blocks[index].final_deltas:
            yield encode_typed_event("content_block_delta", index=index, delta=delta)
        yield encode_typed_event("content_block_stop", index=index)

    @cached_property
    def _open_block_index(self) -> int | None:
        """The index of the last block, which stops with the terminal events. None if that block has no deltas."""
        return len(self._blocks) - 1 if self._blocks and self._blocks[-1].final_fields else None

    @cached_property
    def _blocks(self) -> list[_ContentBlock]:
        blocks = []
        for reasoning, executions in self.web_activity.steps:
            blocks += self._build_thinking_blocks(reasoning)
            blocks += [_ContentBlock(_build_server_tool_use(execution)) for execution in executions]
            blocks += [
                _ContentBlock(_build_server_tool_result(execution))
                for execution in executions
                if execution.tool_call.has_result or self.finish_reason
            ]
        blocks += self._build_thinking_blocks(self.mock_response.reasoning)
        return [
            *blocks,
            *map(_build_text_block, self.web_activity.text_spans),
            *map(self._build_tool_use_block, self.mock_response.tool_calls),
        ]

    def _build_thinking_blocks(self, tokens: Sequence[str]) -> list[_ContentBlock]:
        block = _ContentBlock(
            {"type": "thinking", "thinking": "", "signature": ""},
            [{"type": "thinking_delta", "thinking": token} for token in tokens],
            [{"type": "signature_delta", "signature": self.id}],
            {"thinking": "".join(tokens), "signature": self.id},
        )
        return [block] if tokens else []

    def _build_tool_use_block(self, tool_call: ToolUse) -> _ContentBlock:
        return _ContentBlock(
            {"type": "tool_use", "id": tool_call.id, "name": tool_call.name, "input": {}},
            [
                {"type": "input_json_delta", "partial_json": fragment}
                for fragment in split_arguments(tool_call.arguments)
            ],
            final_fields={"input": self._parse_tool_input(tool_call.arguments)},
        )

    def _build_message(self, content: list[JsonObject], is_finished: bool) -> JsonObject:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": self.finish_reason if is_finished else None,
            "stop_sequence": None,
            "usage": self._build_usage() if is_finished else self._build_token_usage(step_count=1, output_tokens=0),
        }

    def _build_usage(self) -> JsonObject:
        counts = self.token_counts
        searches = [execution.is_search for execution in self.web_activity.executions]
        usage = self._build_token_usage(counts.step_count, counts.completion)
        if searches or counts.safety:
            usage["output_tokens_details"] = {"thinking_tokens": counts.reasoning, **counts.safety_detail}
        if searches:
            request_counts = {"web_search_requests": searches.count(True), "web_fetch_requests": searches.count(False)}
            usage["server_tool_use"] = request_counts | self.web_activity.billed_counts
        return usage

    def _build_token_usage(self, step_count: int, output_tokens: int) -> JsonObject:
        prompt, cached = (
            count // self.token_counts.step_count * step_count
            for count in (self.token_counts.prompt, self.token_counts.cached)
        )
        return {
            "input_tokens": prompt - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": output_tokens,
            "service_tier": "standard",
        }

    def _parse_tool_input(self, arguments: str) -> object:
        """A non-streaming body cannot contain a partial object, so DeepSeek sends `{}` for a truncated tool call.

        With the stop reason `tool_use`, invalid arguments simulate another provider's error and remain a string.
        """
        try:
            return json.loads(arguments or "{}")
        except ValueError, RecursionError:
            return arguments if self.finish_reason == "tool_use" else {}


def _build_text_block(span: TextSpan) -> _ContentBlock:
    deltas: list[JsonObject] = [{"type": "text_delta", "text": token} for token in span.tokens]
    final_fields: JsonObject = {"text": span.text}
    if span.url:
        source = {"url": span.url, "title": PAGE_TITLE, "encrypted_index": "", "cited_text": span.text}
        citation = {"type": "web_search_result_location", **source}
        deltas.append({"type": "citations_delta", "citation": citation})
        final_fields["citations"] = [citation]
    return _ContentBlock({"type": "text", "text": ""}, deltas, final_fields=final_fields)


def _build_server_tool_use(execution: WebToolExecution) -> JsonObject:
    return {
        "type": "server_tool_use",
        "id": execution.id,
        "name": execution.tool,
        "input": {"action": execution.tool_call.action, **execution.arguments},
        "caller": {"type": "direct"},
        "kind": execution.kind,
    }


def _build_server_tool_result(execution: WebToolExecution) -> JsonObject:
    kind = "web_search_tool_result" if execution.is_search else "web_fetch_tool_result"
    url = execution.tool_call.url
    result: JsonObject
    if not execution.tool_call.has_result:
        result = {"type": f"{kind}_error", "error_code": "unavailable"}
    elif execution.is_search:
        result = {
            "type": "web_search_result",
            "title": PAGE_TITLE,
            "url": url,
            "encrypted_content": "",
            "page_age": None,
        }
    else:
        page = {
            "type": "document",
            "source": {"type": "text", "media_type": "text/plain", "data": ""},
            "title": PAGE_TITLE,
        }
        result = {"type": "web_fetch_result", "url": url, "content": page, "published_at": None}
    content = [result] if execution.is_search else result
    return {
        "type": kind,
        "tool_use_id": execution.id,
        "content": content,
        "kind": execution.kind,
        **execution.signature,
    }
