"""The interface of a dialect, with the default behaviour that most dialects share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from msgspec.json import encode

from finish_guard.continuation.merger import JsonObject, ResponseMerger
from finish_guard.continuation.request_editor import RequestEditor
from finish_guard.dialects.errors import OPENAI_ERROR_FORMAT, ClientError, build_error_event
from finish_guard.models.completion import Completion, FinishKind
from finish_guard.models.headers import Headers
from finish_guard.models.request import RequestParams
from finish_guard.retry.correction import Correction
from finish_guard.settings.policy import ContinuationMode
from finish_guard.streaming.response_parser import ResponseParser


class Dialect(ABC):
    name: str
    path: str  # The suffix of the endpoint's path.
    finish_reasons: Mapping[str, FinishKind]  # Any other finish reason is `FinishKind.UNKNOWN`.
    # Until the upstream's first event is sent, a heartbeat must be a comment.
    heartbeat_requires_first_event = False
    repeats_reasoning = False  # The terminal events repeat all the reasoning.

    @abstractmethod
    def parse_request(self, body: bytes) -> RequestParams:
        """Raises `ParseError` unless the body is a JSON object."""

    @abstractmethod
    def create_parser(self) -> ResponseParser: ...

    @abstractmethod
    def build_heartbeat(self, completion: Completion | None, last_chunk: bytes, count: int) -> bytes:
        """Returns heartbeat number `count` since `last_chunk`. `completion` is None until an event has been sent."""

    def build_error_body(self, error: ClientError) -> bytes:
        return encode({"error": error.format_fields(OPENAI_ERROR_FORMAT, in_stream=False)})

    def build_error_events(self, error: ClientError, completion: Completion | None, last_chunk: bytes) -> bytes:
        """Returns the events that end a stream that fails after its 200. `last_chunk` has the last events sent."""
        return build_error_event(error)

    def find_terminal_object(self, event: JsonObject) -> JsonObject | None:
        """Returns the object that takes the `finish_guard` field, or None if `event` has no finish reason."""
        return event if any(choice.get("finish_reason") for choice in event.get("choices") or ()) else None

    def build_auth_headers(self, key: bytes) -> Headers:
        return [(b"authorization", b"Bearer " + key)]

    def set_max_tokens(self, request: RequestEditor, params: RequestParams, max_tokens: int) -> None:
        request.set_field(params.max_tokens_field, max_tokens)

    def append_correction(self, request: RequestEditor, correction: Correction) -> None:
        raise NotImplementedError("this dialect does not support correction messages")

    def create_merger(self) -> ResponseMerger:
        raise NotImplementedError("this dialect does not support merging attempts")

    def select_continuation_mode(self, preferred_mode: ContinuationMode, params: RequestParams) -> ContinuationMode:
        """Returns the continuation mode for this request, given the upstream's `preferred_mode`."""
        return "follow_up"
