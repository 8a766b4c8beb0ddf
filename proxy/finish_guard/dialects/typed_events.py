"""The stream format that Messages and Responses share: each event has a type, and unknown types are relayed."""

from abc import abstractmethod
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.json import Decoder

from finish_guard.dialects import fields
from finish_guard.dialects.choices import DONE
from finish_guard.dialects.restarts import MAX_TOKEN_DELTA_BYTES, TEXT_RESENT_ERROR, ResendDetector
from finish_guard.models.errors import ErrorDetail
from finish_guard.models.json_decode import ParseError, decode_response
from finish_guard.streaming.response_parser import KEEP_ALIVE, METADATA, TERMINAL, TEXT, EventKind, ResponseParser


class TypedEvent(Struct, gc=False):
    type: str = ""
    error: Any = None


class TypedEventsParser[EventT: TypedEvent](ResponseParser):
    known_prefixes: ClassVar[tuple[str, ...]]
    event_decoder: Decoder[EventT]

    def __init__(self) -> None:
        super().__init__()
        self._choice = self.completion.get_or_create_choice()
        self._resend_detector = ResendDetector()

    @abstractmethod
    def _accumulate_event(self, event_type: str, event: EventT, name: bytes) -> EventKind: ...

    def parse_event(self, name: bytes, data: bytes) -> EventKind:
        try:
            event = decode_response(self.event_decoder, data)
        except ParseError:
            return self._handle_undecodable_event(name, data)
        if name == b"error" or event.type == "error" or (event.error and fields.is_error(event.error)):
            payload = fields.parse_lenient(data)
            self._update_usage(fields.get_nested(payload, "usage") or fields.get_nested(payload, "error", "usage"))
            fields.set_interruption_error(self.completion, event.error or payload)
            return TERMINAL
        return self._accumulate_event(event.type or name.decode(errors="replace"), event, name)

    def _append_text(self, text: object) -> EventKind:
        delta = fields.encode_text_field(text)
        if len(delta) > MAX_TOKEN_DELTA_BYTES and self._resend_detector.is_resend(self._choice.text, delta):
            return self._set_error(TEXT_RESENT_ERROR)
        self._choice.text += delta
        return TEXT if delta else METADATA

    def _update_usage(self, usage: object) -> None:
        """Merges `usage` into the existing counts, because a later event has only those that changed."""
        if isinstance(usage, dict):
            changed = {name: value for name, value in usage.items() if value is not None}
            fields.set_usage(self.completion, (self.completion.usage or {}) | changed)

    def _set_error(self, error: ErrorDetail) -> EventKind:
        self.completion.set_error(error)
        return TERMINAL

    def _handle_undecodable_event(self, name: bytes, data: bytes) -> EventKind:
        """Handles an event that failed to decode. Raises `ParseError` if its type is missing or known."""
        if name == b"error":
            fields.set_upstream_error(self.completion, fields.parse_lenient(data))
            return TERMINAL
        if data.strip() in (b"", DONE):
            # Some gateways append the `[DONE]` marker of chat.
            return KEEP_ALIVE
        event_type = fields.as_str(fields.get_nested(fields.parse_lenient(data), "type"))
        if not event_type or event_type.startswith(self.known_prefixes):
            raise ParseError("the event has the wrong shape")
        return METADATA
