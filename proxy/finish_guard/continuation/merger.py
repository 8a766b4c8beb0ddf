"""Rewrites the events of a later attempt so that they continue the response of an earlier attempt.

The base class decides which reasoning and text is retained, dropped or prepended. Each dialect's subclass locates those
fields in its events, and opens, numbers and closes its blocks. The dialect's parser parses all merged output, so that
the completion that the client receives can be verified.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from finish_guard.continuation.overlap import OverlapMatcher
from finish_guard.continuation.request_editor import RequestEditor, encode_json
from finish_guard.models.completion import Choice, Completion, FinishKind, ToolCall
from finish_guard.models.errors import ErrorDetail, ProxyError
from finish_guard.streaming import sse
from finish_guard.streaming.event_log import LoggedEvent
from finish_guard.streaming.response_parser import REASONING, EventKind, ResponseParser
from finish_guard.streaming.stream_parser import StreamParser

JsonObject = dict[str, Any]

_TOOL_CALL_IDENTITY = attrgetter("id", "type", "namespace", "name")
_PARAGRAPH_BREAK = "\n\n"
_MERGE_ERROR = ErrorDetail("malformed_response", "an attempt's events cannot be merged with the earlier output")


@dataclass(frozen=True, slots=True)
class MergeMetadata:
    """The fields that the terminal event of a merged response reports."""

    usage: JsonObject | None  # The usage of the merged completion.
    recovery_info: JsonObject  # The recovery steps, and the total usage of all attempts.


class ResponseMerger(ABC):
    """Tracks all output that has been sent to the client or is queued for it."""

    def __init__(self, parser: ResponseParser) -> None:
        self._output_parser = StreamParser(parser)
        self.completion = parser.completion  # The completion as the client parses it.
        self._sent_choice = self.completion.get_or_create_choice()
        self._first_body: JsonObject | None = None
        self._first_body_size = 0
        self._unsent_output = b""  # Output of earlier attempts, sent before the next event.
        self._metadata: MergeMetadata | None = None
        # If True, this attempt continues earlier text, and its reasoning is dropped.
        self._is_continuation = False
        self._reasoning_separator = ""  # Prepended to this attempt's first reasoning delta.
        self._pending_text = ""  # Prepended to this attempt's first text delta.
        self._overlap_chars = 0  # The length of this attempt's text prefix that the client already has.
        self._skipped_chars = 0  # The part of `_overlap_chars` that has been removed so far.

    @property
    def text(self) -> bytearray:
        return self._sent_choice.text

    @abstractmethod
    def _iter_text_fields(self, event: JsonObject) -> Iterable[tuple[EventKind, JsonObject, str]]:
        """Yields the kind, the containing object and the key of each reasoning or text field in `event`."""

    @abstractmethod
    def _rewrite_event(self, event: JsonObject) -> Iterable[JsonObject]:
        """Yields the events that replace `event`. Its text fields have already been rewritten."""

    @abstractmethod
    def _merge_bodies(self, first: JsonObject, last: JsonObject, text: str, metadata: MergeMetadata) -> None:
        """Updates `last` in place to be the merged response."""

    @abstractmethod
    def build_continuation_request(self, request: RequestEditor, overlap: OverlapMatcher) -> None: ...

    def _encode_event(self, event: JsonObject) -> bytes:
        return sse.encode_event(encode_json(event), str(event.get("type", "")).strip().partition("\n")[0].encode())

    def get_memory_usage(self) -> int:
        return 2 * self._output_parser.get_memory_usage() + len(self._unsent_output) + self._first_body_size

    def replay_sent_events(self, sent: Iterable[LoggedEvent]) -> None:
        """Records the events of the first attempt that were sent unmodified."""
        for entry in sent:
            self._process_event(entry.name, entry.data, entry, is_sent=True)

    def queue_unsent_events(self, events: Iterable[LoggedEvent]) -> None:
        """Queues unsent output that the next attempt will continue."""
        self._unsent_output += b"".join(self._process_event(event.name, event.data, event) for event in events)

    def store_first_body(self, body: bytes, reasoning: bytearray) -> None:
        if self._first_body is None:
            with _map_shape_errors():
                self._first_body = _parse_object(body)
            self._sent_choice.reasoning = reasoning
            self._first_body_size = len(body)

    def start_attempt(self, text: bytes) -> None:
        """Starts an attempt that continues `text`, or that starts the text if `text` is empty."""
        if not text.startswith(self.text):
            # The text of a final response can differ from its deltas.
            raise ProxyError("malformed_response", "the text to continue is not the text that was streamed")
        self._is_continuation = bool(text)
        self._overlap_chars = 0
        self._skipped_chars = 0
        self._pending_text = text[len(self.text) :].decode()
        reasoning = self._sent_choice.reasoning
        self._reasoning_separator = (
            _PARAGRAPH_BREAK if reasoning and not reasoning.endswith(_PARAGRAPH_BREAK.encode()) else ""
        )

    def set_overlap(self, overlap: bytearray) -> None:
        """Sets the prefix of this attempt's text that the client already has."""
        self._overlap_chars = len(overlap.decode())

    def set_final_metadata(self, metadata: MergeMetadata) -> None:
        """Call this after validation passes, and before the terminal events are rewritten."""
        self._metadata = metadata

    def rewrite_events(self, events: Iterable[sse.SSEEvent]) -> bytes:
        output = b"".join(self._process_event(name, data) for name, data, _ in events)
        if output:
            output = self._unsent_output + output
            self._unsent_output = b""
        return output

    def verify_output(self, validated: Completion) -> None:
        """Raises `ProxyError` unless the merged output parses to the same completion as `validated`."""
        if not are_completions_equal(self.completion, validated):
            raise ProxyError.from_detail(_MERGE_ERROR)

    def merge_body(self, body: bytes, text: bytearray, metadata: MergeMetadata) -> bytes:
        assert self._first_body is not None
        with _map_shape_errors():
            merged = _parse_object(body)
            self._merge_bodies(self._first_body, merged, text.decode(), metadata)
        return encode_json(merged)

    def _get_final_metadata(self) -> MergeMetadata:
        if self._metadata is None:
            raise ValueError("a terminal event arrived before validation")
        return self._metadata

    def _process_event(
        self, name: bytes, data: bytes, entry: LoggedEvent | None = None, is_sent: bool = False
    ) -> bytes:
        """Returns the bytes to send for one upstream event."""
        completion = self.completion
        data = data.strip()
        if completion.is_terminated or name is sse.INVALID_LINE or not data:
            return b""
        if not data.startswith(b"{"):
            end_marker = sse.encode_event(data, name)
            self._output_parser.parse_chunk(end_marker)
            return end_marker
        with _map_shape_errors():
            event = self._rewrite_text_fields(name, data, entry)
            original = is_sent and self._encode_event(event)
            rewritten = b"".join(map(self._encode_event, self._rewrite_event(event)))
        self._output_parser.parse_chunk(original or rewritten)
        if completion.error:
            raise ProxyError.from_detail(_MERGE_ERROR)
        return rewritten

    def _rewrite_text_fields(self, name: bytes, data: bytes, entry: LoggedEvent | None) -> JsonObject:
        event = _parse_object(data)
        if name and "choices" not in event:
            event["type"] = event.get("type") or name.decode(errors="replace")
        for kind, container, key in self._iter_text_fields(event):
            delta = container.get(key)
            if entry:
                delta = (entry.reasoning if kind is REASONING else entry.text).decode(errors="replace")
            if delta:
                container[key] = self._rewrite_reasoning(delta) if kind is REASONING else self._rewrite_text(delta)
        return event

    def _rewrite_reasoning(self, delta: str) -> str:
        if self._is_continuation:
            return ""
        delta = self._reasoning_separator + delta
        self._reasoning_separator = ""
        return delta

    def _rewrite_text(self, delta: str) -> str:
        skipped = min(self._overlap_chars - self._skipped_chars, len(delta))
        delta = self._pending_text + delta[skipped:]
        self._pending_text = ""
        self._skipped_chars += skipped
        return delta


def _parse_object(data: bytes) -> JsonObject:
    parsed: JsonObject = json.loads(data.decode("utf-8-sig", "replace"))
    return parsed


@contextmanager
def _map_shape_errors() -> Iterator[None]:
    """Converts shape errors to `ProxyError`. Parsers skip unused fields, so a parsed event can still be malformed."""
    try:
        yield
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        raise ProxyError.from_detail(_MERGE_ERROR) from None


def are_completions_equal(merged: Completion, validated: Completion) -> bool:
    actual = merged.get_or_create_choice()
    expected = validated.get_or_create_choice()
    return (
        not merged.error
        and merged.is_terminated == validated.is_terminated
        and _get_finish_state(actual) == _get_finish_state(expected)
        and actual.text.startswith(expected.text)
        and not actual.text[len(expected.text) :].strip()  # A final response may strip trailing whitespace.
        and len(actual.tool_calls) == len(expected.tool_calls)
        and all(map(_are_tool_calls_equal, _sort_tool_calls(actual), _sort_tool_calls(expected), strict=True))
    )


def _get_finish_state(choice: Choice) -> tuple[bool, bool, bool]:
    """Successful finish reasons compare equal, because some servers send two and only the first is relayed."""
    is_truncated = not {FinishKind.LENGTH, FinishKind.CONTEXT}.isdisjoint(choice.finish_reasons.values())
    return bool(choice.finish_reasons), is_truncated, choice.has_refusal


def _sort_tool_calls(choice: Choice) -> list[ToolCall]:
    """A final response may list the tool calls in a different order than the deltas."""
    return sorted(choice.tool_calls.values(), key=_TOOL_CALL_IDENTITY)


def _are_tool_calls_equal(actual: ToolCall, expected: ToolCall) -> bool:
    """Compares arguments as JSON values, because arguments that arrived as an object have been re-encoded."""
    if _TOOL_CALL_IDENTITY(actual) != _TOOL_CALL_IDENTITY(expected):
        return False
    if actual.arguments == expected.arguments:
        return True
    try:
        return bool(json.loads(actual.arguments or "{}") == json.loads(expected.arguments))
    except ValueError, RecursionError:
        return False
