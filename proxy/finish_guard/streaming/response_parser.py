"""The interface that each dialect's response parser implements."""

from abc import ABC, abstractmethod
from enum import IntEnum, auto

from finish_guard.models.completion import Completion


class EventKind(IntEnum):
    """The class of an event, which selects its flush delay. If several apply, the greatest is used."""

    KEEP_ALIVE = auto()  # Does not count as progress.
    METADATA = auto()  # A start event or an empty delta. It is sent with the next output.
    REASONING = auto()
    TEXT = auto()  # Text, or other final output such as a refusal or an image.
    TOOL_CALL = auto()  # a fragment of a tool call
    TERMINAL = auto()  # A client may act on it: the end of a tool call, a finish reason or the end marker.


# Reading a global is faster than reading an enum attribute.
KEEP_ALIVE, METADATA, REASONING, TEXT, TOOL_CALL, TERMINAL = EventKind


class ResponseParser(ABC):
    """Accumulates a response in `completion` without validating it. Both methods raise `ParseError`."""

    def __init__(self) -> None:
        self.completion = Completion()

    @abstractmethod
    def parse_event(self, name: bytes, data: bytes) -> EventKind: ...

    @abstractmethod
    def parse_body(self, body: bytes) -> None: ...
