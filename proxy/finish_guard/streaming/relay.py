"""A relay parses a response into a `Completion`, and decides which bytes can be sent before validation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from msgspec import Struct

from finish_guard.models.completion import Completion
from finish_guard.models.errors import ErrorDetail
from finish_guard.models.json_decode import ParseError
from finish_guard.streaming.buffer import BLOCK_BYTES
from finish_guard.streaming.response_parser import KEEP_ALIVE, EventKind, ResponseParser
from finish_guard.streaming.stream_parser import build_malformed_error


class RelayState(Enum):
    IDLE = auto()  # The chunk had no events other than keep-alives.
    BUFFERING = auto()  # The chunk had events, and output is buffered.
    STREAMING = auto()


IDLE, BUFFERING, STREAMING = RelayState


class FeedResult(Struct, gc=False):
    """The result of `Relay.feed`: the bytes to send now, and the state of the relay."""

    data: bytes = b""
    state: RelayState = IDLE
    flush_deadline: float = math.inf  # If no chunk arrives by this time, call `feed` with an empty chunk.


@dataclass(frozen=True, slots=True)
class SentOutput:
    """The output that has been sent to the client."""

    # The greatest kind among the sent events. `KEEP_ALIVE` means that none was sent.
    event_kind: EventKind = KEEP_ALIVE
    text: bytes | memoryview = b""  # A view, because the text may be large and is rarely read.


class Relay(ABC):
    completion: Completion

    @abstractmethod
    def feed(self, chunk: bytes, now: float) -> FeedResult: ...

    @abstractmethod
    def finish(self, transport_error: ErrorDetail | None = None) -> None:
        """Marks the end of the response. `transport_error` is None after a clean close."""

    @abstractmethod
    def get_memory_usage(self) -> int:
        """Returns the bytes of memory that the relay uses."""

    @abstractmethod
    def iter_buffered(self) -> Iterator[bytes]:
        """Yields the bytes that have not been sent."""

    def get_sent_output(self) -> SentOutput:
        return SentOutput()

    def trim_reasoning(self) -> None:
        """Frees reasoning that neither the checks nor a retry need."""
        return

    def finalize_buffered(self) -> Iterator[None]:
        """Prepares the buffered bytes for sending, one block per iteration. Raises `ProxyError` if they are invalid."""
        return iter(())

    def get_content_length(self) -> int | None:
        """Returns the length of the response, if it is known before the first byte is sent."""
        return None


class BodyRelay(Relay):
    """Buffers a non-streaming body until validation."""

    def __init__(self, parser: ResponseParser) -> None:
        self.completion = parser.completion
        self._parser = parser
        self._chunks: list[bytes] = []
        self._length = 0

    def feed(self, chunk: bytes, now: float) -> FeedResult:
        self._chunks.append(chunk)
        self._length += len(chunk)
        return FeedResult()

    def finish(self, transport_error: ErrorDetail | None = None) -> None:
        """Parses the body even after a `transport_error`, because its finish reason may forbid a retry."""
        completion = self.completion
        if completion.error:
            return
        body = self.get_body()
        try:
            self._parser.parse_body(body)
            completion.is_terminated = True
        except ParseError:
            transport_error = transport_error or _build_body_error(body)
        if transport_error:
            completion.set_error(transport_error)

    def get_memory_usage(self) -> int:
        return 3 * self._length  # The body, its decoded form and the `Completion`.

    def get_body(self) -> bytes:
        self._chunks = [b"".join(self._chunks)]
        return self._chunks[0]

    def iter_buffered(self) -> Iterator[bytes]:
        return iter_blocks(self.get_body())

    def get_content_length(self) -> int:
        return self._length


def iter_blocks(body: bytes) -> Iterator[bytes]:
    return (body[offset : offset + BLOCK_BYTES] for offset in range(0, len(body), BLOCK_BYTES))


def _build_body_error(body: bytes) -> ErrorDetail:
    if not body or body.isspace():
        return ErrorDetail("incomplete_response", "the response body is empty")
    return build_malformed_error("the response body")
