"""A compact log of a stream's events, from which a later attempt can continue the stream."""

from dataclasses import dataclass

from finish_guard.models.completion import Choice
from finish_guard.streaming.relay import SentOutput
from finish_guard.streaming.response_parser import METADATA, EventKind

_ENTRY_OVERHEAD_BYTES = 200  # The memory of one entry, excluding its data.


@dataclass(frozen=True, slots=True)
class LoggedEvent:
    """One event, or the last of consecutive deltas, with all the reasoning and text that they added."""

    kind: EventKind
    name: bytes
    data: bytes
    reasoning: bytes
    text: bytes


class EventLog:
    """Stores only the first and last of consecutive deltas of one kind, so it does not grow with each token."""

    def __init__(self) -> None:
        self.memory_bytes = 0
        # Each entry has the kind, name, data, end offset, reasoning length and text length. Plain tuples are used
        # because one is built for each token.
        self._entries: list[tuple[EventKind, bytes, bytes, int, int, int]] = []
        self._repeated_kind: EventKind | None = None  # The kind of the last two entries, if they have the same kind.
        self._reasoning = self._text = bytearray()

    def track_choice(self, choice: Choice) -> None:
        self._reasoning = choice.reasoning
        self._text = choice.text

    def add_event(self, kind: EventKind, name: bytes, data: bytes, end_offset: int) -> None:
        entry = (kind, name, data, end_offset, len(self._reasoning), len(self._text))
        entries = self._entries
        if kind is self._repeated_kind:
            entries[-1] = entry
            return
        repeats_kind = kind is not METADATA and entries and entries[-1][0] is kind
        self._repeated_kind = kind if repeats_kind else None
        entries.append(entry)
        self.memory_bytes += len(data) + _ENTRY_OVERHEAD_BYTES

    def get_first_event_end_offset(self) -> int:
        """Returns the end offset of the first event if that is a `METADATA` event, and otherwise 0."""
        return self._entries[0][3] if self._entries and self._entries[0][0] is METADATA else 0

    def get_sent_output(self, stop: int) -> SentOutput:
        """Returns the output that the stream contains up to the offset `stop`."""
        entries = [entry for entry in self._entries if entry[3] <= stop]
        if not entries:
            return SentOutput()
        return SentOutput(max(entry[0] for entry in entries), memoryview(self._text)[: entries[-1][5]].toreadonly())

    def get_events_between(self, start: int, stop: int) -> list[LoggedEvent]:
        """Returns the events that end after the stream offset `start`, and no later than `stop`."""
        events = []
        reasoning_start = text_start = 0
        for kind, name, data, end_offset, reasoning_end, text_end in self._entries:
            if start < end_offset <= stop:
                reasoning = bytes(memoryview(self._reasoning)[reasoning_start:reasoning_end])
                events.append(
                    LoggedEvent(kind, name, data, reasoning, bytes(memoryview(self._text)[text_start:text_end]))
                )
            reasoning_start = reasoning_end
            text_start = text_end
        return events
