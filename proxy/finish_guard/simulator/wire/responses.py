"""Renders OpenAI Responses API responses."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import ClassVar

from finish_guard.simulator.wire.base import (
    FAILURE_MESSAGE,
    JsonObject,
    ResponseRenderer,
    encode_typed_event,
    split_arguments,
)
from finish_guard.simulator.wire.web_tools import WebToolExecution


@dataclass(frozen=True)
class _OutputItem:
    final_fields: JsonObject  # The item as `output_item.done` contains it.
    event_prefix: str
    deltas: Sequence[str] = ()
    execution: WebToolExecution | None = None


class ResponsesRenderer(ResponseRenderer):
    finish_reason_map: ClassVar = {"stop": "completed", "tool_calls": "completed", "length": "max_output_tokens"}

    def iter_events(self) -> Iterator[bytes]:
        for kind in ("created", "in_progress"):
            yield self._encode_event(kind, response=self._build_response("in_progress", []))
        for index, item in enumerate(self._items):
            if item.execution:
                yield from self._iter_search_events(index, item.execution)
            else:
                yield from self._iter_item_events(index, item)
                if index < len(self._items) - 1:
                    yield from self._iter_item_done_events(index)

    def iter_terminal_events(self) -> Iterator[bytes]:
        for index, item in enumerate(self._items):
            is_open = not item.execution.tool_call.has_result if item.execution else item is self._items[-1]
            if is_open:
                yield from self._iter_item_done_events(index)
        response = self.build_body()
        yield self._encode_event(response["status"], response=response)

    def build_body(self) -> JsonObject:
        status = "completed" if self.finish_reason == "completed" else self.finish_reason and "incomplete"
        details = {"reason": self.finish_reason} if status == "incomplete" else None
        output = [item.final_fields for item in self._items]
        return self._build_response(status, output) | {"usage": self._build_usage(), "incomplete_details": details}

    def build_failure_event(self) -> bytes:
        return self._encode_event("failed", response=self.build_failure_body())

    def build_failure_body(self) -> JsonObject:
        error = {"code": "server_error", "message": FAILURE_MESSAGE}
        return self._build_response("failed", []) | {"usage": self._build_usage(), "error": error}

    @cached_property
    def _items(self) -> list[_OutputItem]:
        mock_response = self.mock_response
        items: list[_OutputItem] = []
        for reasoning, executions in self.web_activity.steps:
            items += _build_reasoning_items(reasoning)
            items += [
                _OutputItem(
                    _build_search_tool_call(execution, is_finished=True), "web_search_call", execution=execution
                )
                for execution in executions
            ]
        items += _build_reasoning_items(mock_response.reasoning)
        if mock_response.text:
            citations = [{"type": "url_citation", **span.citation} for span in self.web_activity.text_spans if span.url]
            content = [{"type": "output_text", "text": self.text, "annotations": citations, "logprobs": []}]
            phase = "commentary" if mock_response.tool_calls else "final_answer"
            message = {"type": "message", "role": "assistant", "phase": phase, "content": content}
            items.append(_OutputItem(message, "output_text", mock_response.text))
        for tool_call in mock_response.tool_calls:
            final_fields = {
                "type": "function_call",
                "call_id": tool_call.id,
                "name": tool_call.name,
                "arguments": tool_call.arguments,
            }
            items.append(_OutputItem(final_fields, "function_call_arguments", split_arguments(tool_call.arguments)))
        for index, item in enumerate(items):
            if not item.execution:
                is_truncated = item is items[-1] and self.finish_reason not in ("completed", None)
                item.final_fields.update(id=f"{self.id}-{index}", status="incomplete" if is_truncated else "completed")
        return items

    def _iter_item_events(self, index: int, item: _OutputItem) -> Iterator[bytes]:
        final_fields = item.final_fields
        location = self._build_location(index)
        empty_fields: JsonObject = {"content": []} if "content" in final_fields else {"arguments": ""}
        if "phase" in final_fields:
            empty_fields["phase"] = "final_answer"  # The final item has "commentary" if a tool call follows.
        yield self._encode_event(
            "output_item.added", output_index=index, item=final_fields | empty_fields | {"status": "in_progress"}
        )
        if item.event_prefix == "output_text":
            yield from self._iter_text_events(location, final_fields["content"][0])
            return
        if "content" in final_fields:
            yield self._encode_event("content_part.added", **location, part=final_fields["content"][0] | {"text": ""})
        for delta in item.deltas:
            yield self._encode_event(f"{item.event_prefix}.delta", **location, delta=delta)

    def _iter_text_events(self, location: JsonObject, part: JsonObject) -> Iterator[bytes]:
        yield self._encode_event("content_part.added", **location, part=part | {"text": "", "annotations": []})
        for span_index, span in enumerate(self.web_activity.text_spans):
            for token in span.tokens:
                yield self._encode_event("output_text.delta", **location, delta=token, logprobs=[])
            if span.url:
                citation = part["annotations"][span_index]
                yield self._encode_event(
                    "output_text.annotation.added", **location, annotation_index=span_index, annotation=citation
                )

    def _iter_search_events(self, index: int, execution: WebToolExecution) -> Iterator[bytes]:
        """All tool calls of a step are added first, and then completed in order."""
        yield self._encode_event(
            "output_item.added", output_index=index, item=_build_search_tool_call(execution, is_finished=False)
        )
        for state in ("in_progress", "searching"):
            yield self._encode_event(f"web_search_call.{state}", **self._build_location(index))
        step_executions = next(executions for _, executions in self.web_activity.steps if execution in executions)
        if execution is not step_executions[-1]:
            return
        for sibling in step_executions:
            if sibling.tool_call.has_result:
                yield from self._iter_item_done_events(index - execution.index + sibling.index)

    def _iter_item_done_events(self, index: int) -> Iterator[bytes]:
        item = self._items[index]
        location = self._build_location(index)
        if item.execution:
            yield self._encode_event("web_search_call.completed", **location)
        elif "content" in item.final_fields:
            logprobs: JsonObject = {"logprobs": []} if item.event_prefix == "output_text" else {}
            yield self._encode_event(f"{item.event_prefix}.done", **location, text="".join(item.deltas), **logprobs)
            yield self._encode_event("content_part.done", **location, part=item.final_fields["content"][0])
        else:
            yield self._encode_event(f"{item.event_prefix}.done", **location, arguments=item.final_fields["arguments"])
        yield self._encode_event("output_item.done", output_index=index, item=item.final_fields)

    def _build_location(self, index: int) -> JsonObject:
        final_fields = self._items[index].final_fields
        location = {"item_id": final_fields["id"], "output_index": index}
        return location | {"content_index": 0} if "content" in final_fields else location

    @cached_property
    def _sequence_numbers(self) -> Iterator[int]:
        return count()

    def _encode_event(self, kind: str, **payload: object) -> bytes:
        return encode_typed_event(f"response.{kind}", **payload, sequence_number=next(self._sequence_numbers))

    def _build_usage(self) -> JsonObject:
        counts = self.token_counts
        billed = self.web_activity.billed_counts
        return {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached},
            "output_tokens": counts.completion,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning, **counts.safety_detail},
            "total_tokens": counts.prompt + counts.completion,
            **({"server_tool_use": billed} if any(billed.values()) else {}),
        }

    def _build_response(self, status: str | None, output: list[JsonObject]) -> JsonObject:
        return {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "status": status,
            "model": self.model,
            "output": output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }


def _build_reasoning_items(tokens: Sequence[str]) -> list[_OutputItem]:
    content = [{"type": "reasoning_text", "text": "".join(tokens)}]
    return (
        [_OutputItem({"type": "reasoning", "summary": [], "content": content}, "reasoning_text", tokens)]
        if tokens
        else []
    )


def _build_search_tool_call(execution: WebToolExecution, is_finished: bool) -> JsonObject:
    result = execution.result | execution.signature if is_finished else {"status": "in_progress"}
    action = {"type": "search" if execution.is_search else "open_page", **execution.arguments}
    if "sources" in result:
        action["sources"] = result.pop("sources")
    return {"type": "web_search_call", "id": execution.id, "kind": execution.kind, "action": action, **result}
