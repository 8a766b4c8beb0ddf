"""Parses a stream into a `Completion`, event by event, and records protocol errors."""

from finish_guard.models.errors import ErrorDetail, ProxyError
from finish_guard.models.json_decode import ParseError
from finish_guard.streaming.response_parser import TERMINAL, EventKind, ResponseParser
from finish_guard.streaming.sse import INVALID_LINE, SSEDecoder, SSEEvent

_MAX_UNEXPECTED_EVENT_COUNT = 100  # Each one costs an iteration over the completion.


def build_malformed_error(subject: str) -> ErrorDetail:
    return ErrorDetail("malformed_response", f"{subject} does not parse or has the wrong shape")


class StreamParser:
    def __init__(self, parser: ResponseParser) -> None:
        self.completion = parser.completion
        self._parse_dialect_event = parser.parse_event
        self._decoder = SSEDecoder()
        self._unexpected_event_count = 0

    def parse_chunk(self, chunk: bytes) -> None:
        if self.completion.error:
            return
        if error := self._parse_events(self._decoder.feed(chunk)):
            self.completion.set_error(error)

    def get_memory_usage(self) -> int:
        # An unterminated event is copied when it is parsed.
        return 2 * self._decoder.pending_bytes + self.completion.get_memory_usage()

    def finish(self, transport_error: ErrorDetail | None = None) -> None:
        """Parses the unterminated last event. Only an end marker or an error is valid without its blank line."""
        completion = self.completion
        if completion.error:
            return
        was_terminated = completion.is_terminated
        snapshot = completion.get_progress_snapshot()
        text_lengths = {index: len(choice.text) for index, choice in completion.choices.items()}
        last_events = self._decoder.finish()
        parse_error = self._parse_events(last_events)
        if completion.is_terminated:
            # Trailing bytes after the end marker are ignored, unless they changed the completion.
            is_ignorable = was_terminated and snapshot == completion.get_progress_snapshot()
            if parse_error and not is_ignorable:
                completion.set_error(parse_error)
            return
        # Clients discard a partial event, so its text must not be continued.
        for index, choice in completion.choices.items():
            del choice.text[text_lengths.get(index, 0) :]
        if last_events and _is_partial_event(last_events[0]):
            parse_error = ErrorDetail("incomplete_response", "the stream ended inside an event")
        if error := transport_error or parse_error:
            completion.set_error(error)

    def _parse_events(self, events: list[SSEEvent]) -> ErrorDetail | None:
        """Stops at the first invalid event, and returns its error."""
        try:
            for name, data, _ in events:
                self._parse_event(name, data)
        except ProxyError as error:
            return error.detail
        return None

    def _parse_event(self, name: bytes, data: bytes) -> EventKind:
        """Adds one event to the completion. Raises `ProxyError` if the event is invalid."""
        try:
            if name is INVALID_LINE or self.completion.is_terminated:
                return self._handle_unexpected_event(name, data)
            return self._parse_dialect_event(name, data)
        except ParseError:
            raise ProxyError.from_detail(build_malformed_error("an event")) from None

    def _handle_unexpected_event(self, name: bytes, data: bytes) -> EventKind:
        """Handles an invalid line, or an event after the end marker. It may contain an error, but no output."""
        self._unexpected_event_count += 1
        if self._unexpected_event_count > _MAX_UNEXPECTED_EVENT_COUNT:
            raise ParseError("events go on after the end marker")
        snapshot = self.completion.get_progress_snapshot()
        self._parse_dialect_event(b"" if name is INVALID_LINE else name, data)
        if name is INVALID_LINE:
            raise ProxyError.from_detail(build_malformed_error("the event stream"))
        if self.completion.get_progress_snapshot() != snapshot:
            # Clients stop reading at the end marker.
            raise ProxyError("malformed_response", "part of the answer came after the end marker")
        return TERMINAL


def _is_partial_event(event: SSEEvent) -> bool:
    """Whether an unterminated `event` is truncated SSE, and not other content such as an HTML page."""
    name, data, _ = event
    return name is not INVALID_LINE or len(data) <= len(b"event:")
