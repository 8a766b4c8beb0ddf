"""Renders Chat Completions and FIM responses."""

import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import zip_longest

from finish_guard.simulator.wire.base import FAILURE_MESSAGE, JsonObject, ResponseRenderer, as_json, split_arguments
from finish_guard.simulator.wire.web_tools import WebToolExecution


class ChatRenderer(ResponseRenderer):
    chunk_object = "chat.completion.chunk"
    body_object = "chat.completion"

    def iter_events(self) -> Iterator[bytes]:
        mock_response = self.mock_response
        initial_delta = {"content": None, "reasoning_content": ""} if self._has_reasoning else {"content": ""}
        yield self._encode_chunk({"delta": {"role": "assistant", **initial_delta}})
        for step_index, (reasoning, executions) in enumerate(self.web_activity.steps):
            yield from self._iter_reasoning_events(reasoning)
            yield from self._iter_web_tool_events(step_index, executions)
        yield from self._iter_reasoning_events(mock_response.reasoning)
        for token in mock_response.text:
            yield self._encode_chunk({"delta": self._build_text_delta(token)})
        for index, tool_call in enumerate(mock_response.tool_calls):
            first_delta = {
                "index": index,
                "id": tool_call.id,
                "type": "function",
                "function": {"name": tool_call.name, "arguments": ""},
            }
            yield self._encode_chunk({"delta": {"tool_calls": [first_delta]}})
        # The argument fragments of parallel tool calls are interleaved.
        for fragments in zip_longest(*(split_arguments(tool_call.arguments) for tool_call in mock_response.tool_calls)):
            for index, fragment in enumerate(fragments):
                if fragment:
                    yield self._encode_chunk(
                        {"delta": {"tool_calls": [{"index": index, "function": {"arguments": fragment}}]}}
                    )

    def iter_terminal_events(self) -> Iterator[bytes]:
        yield self._encode_chunk(self._build_final_choice(), is_last=True)
        yield b"data: [DONE]\n\n"

    def build_body(self) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.mock_response.tool_calls:
            message["tool_calls"] = [
                {
                    "index": index,
                    "id": tool_call.id,
                    "type": "function",
                    "function": {"name": tool_call.name, "arguments": tool_call.arguments},
                }
                for index, tool_call in enumerate(self.mock_response.tool_calls)
            ]
        return self._build_completion_object(
            self.body_object, {"message": message | self._build_web_tool_fields()}, is_last=True
        )

    def build_failure_event(self) -> bytes:
        chunk: JsonObject = {
            **self._build_completion_object(self.chunk_object, {}, is_last=False),
            "choices": [],
            **self.build_failure_body(),
        }
        return b"data: %b\n\n" % as_json(chunk)

    def build_failure_body(self) -> JsonObject:
        return {
            "error": {"message": FAILURE_MESSAGE, "type": "api_error", "param": None, "code": None},
            "usage": self._build_usage(),
        }

    def _iter_reasoning_events(self, tokens: Sequence[str]) -> Iterator[bytes]:
        for token in tokens:
            yield self._encode_chunk({"delta": {"content": None, "reasoning_content": token}})

    def _iter_web_tool_events(self, step: int, executions: list[WebToolExecution]) -> Iterator[bytes]:
        events: list[JsonObject] = [{"type": "step_reasoning_done"}]
        events += [{"type": "call_started", "call": _build_started_tool_call(execution)} for execution in executions]
        events += [
            {"type": "call_completed", "call": _build_completed_tool_call(execution)}
            for execution in executions
            if execution.tool_call.has_result
        ]
        for event in events:
            yield self._encode_chunk({"delta": {}, "server_tool_event": event | {"step": step}})

    def _build_web_tool_fields(self) -> JsonObject:
        """Returns the web tool steps and the citations, which a stream sends only in its last chunk."""
        steps = [
            {
                "index": index,
                **({"reasoning_content": "".join(reasoning)} if self.web_activity.thinking_enabled else {}),
                "calls": [_build_completed_tool_call(execution) | execution.signature for execution in executions],
            }
            for index, (reasoning, executions) in enumerate(self.web_activity.steps)
        ]
        citations = [
            {"type": "url_citation", "url_citation": span.citation} for span in self.web_activity.text_spans if span.url
        ]
        return {name: value for name, value in (("server_tool_calls", steps), ("annotations", citations)) if value}

    def _build_final_choice(self) -> JsonObject:
        return {"delta": self._build_text_delta("") | self._build_web_tool_fields()}

    @cached_property
    def _has_reasoning(self) -> bool:
        return bool(self.mock_response.reasoning) or any(step.reasoning for step in self.mock_response.steps)

    def _build_text_delta(self, token: str) -> JsonObject:
        return {"content": token, "reasoning_content": None} if self._has_reasoning else {"content": token}

    @cached_property
    def _created_at(self) -> int:
        return int(time.time())

    def _encode_chunk(self, choice: JsonObject, is_last: bool = False) -> bytes:
        return b"data: %b\n\n" % as_json(self._build_completion_object(self.chunk_object, choice, is_last))

    def _build_completion_object(self, object_name: str, choice: JsonObject, is_last: bool) -> JsonObject:
        return {
            "id": self.id,
            "object": object_name,
            "created": self._created_at,
            "model": self.model,
            "system_fingerprint": "fp_5imu1a7ed0_prod0820_fp8_kvcache",
            "choices": [
                {"index": 0, **choice, "logprobs": None, "finish_reason": self.finish_reason if is_last else None}
            ],
            **({"usage": self._build_usage()} if is_last else {}),
        }

    def _build_usage(self) -> JsonObject:
        counts = self.token_counts
        return {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.completion,
            "total_tokens": counts.prompt + counts.completion,
            "prompt_tokens_details": {"cached_tokens": counts.cached},
            "completion_tokens_details": {"reasoning_tokens": counts.reasoning, **counts.safety_detail},
            "prompt_cache_hit_tokens": counts.cached,
            "prompt_cache_miss_tokens": counts.prompt - counts.cached,
            **({"server_tool_use": self.web_activity.billed_counts} if self.mock_response.steps else {}),
        }


def _build_started_tool_call(execution: WebToolExecution) -> JsonObject:
    action = {"type": execution.tool_call.action, **execution.arguments}
    return {
        "index": execution.index,
        "id": execution.id,
        "type": execution.tool,
        "kind": execution.kind,
        "action": action,
    }


def _build_completed_tool_call(execution: WebToolExecution) -> JsonObject:
    return _build_started_tool_call(execution) | execution.result


class FimRenderer(ChatRenderer):
    chunk_object = body_object = "text_completion"

    def iter_events(self) -> Iterator[bytes]:
        for token in self.mock_response.text:
            yield self._encode_chunk({"text": token})

    def build_body(self) -> JsonObject:
        return self._build_completion_object(self.body_object, {"text": self.text}, is_last=True)

    def _build_final_choice(self) -> JsonObject:
        return {"text": ""}
