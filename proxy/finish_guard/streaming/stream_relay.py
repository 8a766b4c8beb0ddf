"""Decides which bytes of a stream can be sent before validation.

Order is preserved: once an event is buffered, so are all later events. Only output triggers a flush, which includes the
events before it, so an attempt that fails before any output sends nothing. The event that would complete a tool call or
a JSON document is buffered until validation.
"""

import math
from collections.abc import Iterator
from typing import override

from finish_guard.models.completion import Choice
from finish_guard.models.errors import ProxyError
from finish_guard.streaming.buffer import CompressedBuffer
from finish_guard.streaming.event_log import EventLog, LoggedEvent
from finish_guard.streaming.flush_policy import FlushPolicy
from finish_guard.streaming.json_depth import JsonDepthTracker
from finish_guard.streaming.relay import BUFFERING, IDLE, STREAMING, FeedResult, Relay, SentOutput
from finish_guard.streaming.response_parser import (
    KEEP_ALIVE,
    METADATA,
    REASONING,
    TERMINAL,
    TEXT,
    TOOL_CALL,
    EventKind,
    ResponseParser,
)
from finish_guard.streaming.stream_parser import StreamParser

_RETAINED_REASONING_BYTES = 64 * 1024  # The suffix of the reasoning that the repetition check needs.


class StreamRelay(StreamParser, Relay):
    def __init__(self, parser: ResponseParser, flush_policy: FlushPolicy) -> None:
        super().__init__(parser)
        self._flush_policy = flush_policy
        self._buffer = CompressedBuffer()
        self._event_log = EventLog()
        self._stage = METADATA  # The greatest event kind so far.
        self._steady_kind: EventKind | None = None  # Further events of this kind need no call to `_update_stage`.
        self._ready_kind: EventKind | None = None  # Further events of this kind cannot change `_flush_time`.
        self._buffered_since = math.inf
        self._flush_time = math.inf  # The time from which the output of this stage is sent.
        self._output_end_offset = 0  # The end offset of the last output that can be sent before validation.
        self._sent_offset = 0  # The stream offset up to which bytes have been sent.
        self._text_tracker = JsonDepthTracker()
        self._arguments_tracker = JsonDepthTracker()

    @override
    def feed(self, chunk: bytes, now: float) -> FeedResult:
        """This runs for every token, so it avoids unnecessary calls."""
        completion = self.completion
        previous_offset = self._sent_offset
        has_progress = False
        try:
            for name, data, end_offset in self._decoder.feed(chunk):
                if completion.error:
                    break
                if (kind := self._parse_event(name, data)) is KEEP_ALIVE:
                    continue
                has_progress = True
                if kind is not self._steady_kind and kind is not METADATA:
                    self._update_stage(kind, now)
                if self._stage is TERMINAL:
                    continue
                self._event_log.add_event(kind, name, data, end_offset)
                if kind is not METADATA:
                    self._output_end_offset = end_offset
                    if now >= self._flush_time:
                        self._sent_offset = end_offset
        except ProxyError as error:
            completion.set_error(error.detail)
        state = STREAMING
        if self._sent_offset < self._output_end_offset or self._stage is TERMINAL:
            state = BUFFERING
        flush_deadline = math.inf
        if state is BUFFERING or not self._sent_offset:
            flush_deadline = self._flush_expired_output(now)
        return FeedResult(
            self._buffer_and_pop(chunk, self._sent_offset - previous_offset),
            state if has_progress else IDLE,
            flush_deadline,
        )

    def _buffer_and_pop(self, chunk: bytes, count: int) -> bytes:
        if count:
            return self._buffer.append_and_pop(chunk, count)
        self._buffer.append(chunk)
        return b""

    def _update_stage(self, kind: EventKind, now: float) -> None:
        """Updates the stage and its flush time, for output that starts a stage or needs a check on each event."""
        if self._stage is TERMINAL:
            return
        choice = next(iter(self.completion.choices.values()), None)
        if kind is TERMINAL or choice is None or self._is_closing_event(kind, choice):
            self._stage = TERMINAL
            self._flush_time = math.inf
            return
        if kind is self._ready_kind:
            return
        if kind > self._stage:
            self._stage = kind
            self._flush_time = math.inf
            self._event_log.track_choice(choice)
            if self._sent_offset >= self._output_end_offset:
                self._buffered_since = now
        is_ready = self._is_output_ready(choice)
        self._flush_time = min(self._flush_time, self._buffered_since + self._get_flush_delay(is_ready))
        is_plain_text = self._stage is REASONING or (self._stage is TEXT and not self._flush_policy.json_mode)
        self._ready_kind = kind if is_ready else None
        self._steady_kind = self._ready_kind if is_plain_text else None

    def _get_flush_delay(self, is_ready: bool) -> float:
        if self._stage is REASONING:
            return self._flush_policy.reasoning_delay
        if self._stage is TEXT:
            return self._flush_policy.text_delay if is_ready else self._flush_policy.blank_text_delay
        return self._flush_policy.tool_call_delay if is_ready else math.inf

    def _is_closing_event(self, kind: EventKind, choice: Choice) -> bool:
        """Whether a client could treat this event as the end of a tool call or of the JSON document."""
        flush_policy = self._flush_policy
        stage = max(kind, self._stage)
        if stage is not TOOL_CALL and not (stage is TEXT and flush_policy.json_mode):
            return False
        if (
            kind < stage
            or len(self.completion.choices) > 1
            or (flush_policy.json_mode and self._text_tracker.is_complete(choice.text))
        ):
            return True
        if stage is TEXT:
            return False
        if flush_policy.tool_call_delay == math.inf or len(choice.tool_calls) != 1:
            # The start of a second tool call completes the first.
            return True
        [tool_call] = choice.tool_calls.values()
        return tool_call.type == "function" and self._arguments_tracker.is_complete(tool_call.arguments)

    def _is_output_ready(self, choice: Choice) -> bool:
        if self._stage is REASONING:
            return True
        if self._stage is TEXT:
            return (
                self._text_tracker.has_opened
                if self._flush_policy.json_mode
                else self._flush_policy.is_text_ready(choice)
            )
        # A tool call with no arguments yet looks like a complete call to a tool without parameters.
        [tool_call] = choice.tool_calls.values()
        return self._arguments_tracker.has_opened if tool_call.type == "function" else bool(tool_call.arguments)

    def _flush_expired_output(self, now: float) -> float:
        """Advances the sent offset if a delay has expired, and returns the next flush deadline."""
        if self.completion.error:
            return math.inf
        if now >= self._flush_time:
            self._sent_offset = self._output_end_offset
            return math.inf
        if not self._sent_offset and (first_event_end := self._event_log.get_first_event_end_offset()):
            if now < self._flush_policy.first_event_deadline:
                return min(self._flush_policy.first_event_deadline, self._flush_time)
            self._sent_offset = first_event_end
        return self._flush_time

    @override
    def trim_reasoning(self) -> None:
        """Discards the start of long reasoning, unless a later attempt may need it."""
        if self._flush_policy.retain_reasoning:
            return
        for choice in self.completion.choices.values():
            if len(choice.reasoning) > 2 * _RETAINED_REASONING_BYTES and not choice.server_tool_names:
                # Decoding drops a partial UTF-8 sequence at the start.
                suffix = choice.reasoning[-_RETAINED_REASONING_BYTES:].decode(errors="ignore").encode()
                choice.trimmed_reasoning_bytes += len(choice.reasoning) - len(suffix)
                choice.reasoning[:] = suffix

    @override
    def get_memory_usage(self) -> int:
        return super().get_memory_usage() + self._buffer.memory_bytes + self._event_log.memory_bytes

    @override
    def get_sent_output(self) -> SentOutput:
        return self._event_log.get_sent_output(self._sent_offset)

    @override
    def iter_buffered(self) -> Iterator[bytes]:
        return self._buffer.drain()

    def get_sent_events(self) -> list[LoggedEvent]:
        return self._event_log.get_events_between(0, self._sent_offset)

    def get_unsent_events(self) -> list[LoggedEvent]:
        """Returns the unsent reasoning and text events, with the events that precede them."""
        entries = self._event_log.get_events_between(self._sent_offset, self._output_end_offset)
        while entries and entries[-1].kind not in (REASONING, TEXT):
            entries.pop()
        return entries


class MonitorRelay(StreamRelay):
    """Sends every byte immediately. `get_sent_output` still reports what the flush policy would have sent."""

    @override
    def feed(self, chunk: bytes, now: float) -> FeedResult:
        state = STREAMING if self.completion.error else super().feed(chunk, now).state
        return FeedResult(chunk, IDLE if state is IDLE else STREAMING)

    @override
    def _buffer_and_pop(self, chunk: bytes, count: int) -> bytes:
        return b""
