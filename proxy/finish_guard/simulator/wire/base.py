"""The base class of the dialect renderers, and the encoding functions that they share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar
from uuid import uuid4

from msgspec.json import encode as as_json

from finish_guard.simulator.mock_response import STREAM_FAULTS, MockResponse
from finish_guard.simulator.recorded_request import RecordedRequest
from finish_guard.simulator.wire import web_tools
from finish_guard.simulator.wire.usage import TokenCounts

__all__ = ["FAILURE_MESSAGE", "JsonObject", "ResponseRenderer", "as_json", "encode_typed_event", "split_arguments"]

JsonObject = dict[str, Any]

FAILURE_MESSAGE = "The model could not finish its answer."


class ResponseRenderer(ABC):
    finish_reason_map: ClassVar[Mapping[str, str]] = {}  # The finish reasons that differ from Chat's.

    def __init__(self, mock_response: MockResponse, request: RecordedRequest) -> None:
        self.mock_response = mock_response
        self.id = str(uuid4())
        self.model = "deepseek-flash"
        self.text = "".join(mock_response.text)
        self.reasoning = "".join(mock_response.reasoning)
        self.token_counts = TokenCounts.from_response(mock_response, request)
        self.web_activity = web_tools.WebToolActivity(
            mock_response, thinking_enabled=bool(mock_response.steps) and request.thinking_enabled
        )
        reason = mock_response.finish_reason
        if reason == "no_done":
            reason = "tool_calls" if mock_response.tool_calls else "stop"
        self.finish_reason = None if reason in STREAM_FAULTS else self.finish_reason_map.get(reason, reason)

    @abstractmethod
    def iter_events(self) -> Iterator[bytes]:
        """Yields the events that precede the terminal events."""

    @abstractmethod
    def iter_terminal_events(self) -> Iterator[bytes]:
        """Yields the terminal events. The last one is the end marker."""

    @abstractmethod
    def build_body(self) -> JsonObject: ...

    @abstractmethod
    def build_failure_event(self) -> bytes: ...

    @abstractmethod
    def build_failure_body(self) -> JsonObject: ...


def split_arguments(arguments: str) -> list[str]:
    return [arguments[offset : offset + 6] for offset in range(0, len(arguments), 6)]


def encode_typed_event(kind: str, **payload: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), as_json({"type": kind, **payload}))
