"""The response format that chat and FIM share: a list of choices, a finish reason on each, and `[DONE]`."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.json import Decoder, encode

from finish_guard.dialects import fields
from finish_guard.dialects.restarts import MAX_TOKEN_DELTA_BYTES, TEXT_RESENT_ERROR, ResendDetector, RestartDetector
from finish_guard.models.completion import Choice, Completion, FinishKind
from finish_guard.models.errors import STREAM_RESTARTED_ERROR
from finish_guard.models.finish_reasons import INTERRUPTION_FINISH_REASONS
from finish_guard.models.json_decode import ParseError, decode_or_default, decode_response
from finish_guard.streaming import sse
from finish_guard.streaming.response_parser import KEEP_ALIVE, METADATA, TERMINAL, TEXT, EventKind, ResponseParser

DONE = b"[DONE]"
# OpenRouter relays the host's reason as `native_finish_reason`, which can report a failure while `finish_reason`
# reports success. Hosts have many values for success, so only known failures are listed.
_NATIVE_FINISH_REASONS = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "model_length"), FinishKind.LENGTH),
    "model_context_window_exceeded": FinishKind.CONTEXT,
    **dict.fromkeys(("content_filter", "refusal", "safety", "sensitive", "recitation"), FinishKind.FILTERED),
    **dict.fromkeys(("blocklist", "prohibited_content", "spii"), FinishKind.FILTERED),
    **INTERRUPTION_FINISH_REASONS,
}
_NATIVE_ERROR_REASONS = ("error", "network_error", "malformed_function_call")


class ChunkChoice(Struct, gc=False):
    index: int | None = None
    finish_reason: str | None = None
    native_finish_reason: Any = None
    error: Any = None


class CompletionChunk[ChoiceT: ChunkChoice](Struct, gc=False):
    id: Any = None
    choices: list[ChoiceT] | None = None
    usage: Any = None
    error: Any = None


class _Identity(Struct):
    id: Any = None
    created: Any = None
    model: Any = None
    system_fingerprint: Any = None


_IDENTITY = Decoder(_Identity)
_CHUNK_WITHOUT_CONTENT = Decoder(CompletionChunk[ChunkChoice])


class ChoicesParser[ChoiceT: ChunkChoice](ResponseParser):
    finish_reasons: ClassVar[Mapping[str, FinishKind]]
    chunk_decoder: Decoder[CompletionChunk[ChoiceT]]
    body_decoder: Decoder[CompletionChunk[ChoiceT]]

    def __init__(self) -> None:
        super().__init__()
        self._restart_detector = RestartDetector(self.completion)
        self._resend_detector = ResendDetector()

    @abstractmethod
    def _accumulate_delta(self, choice: Choice, chunk_choice: ChoiceT) -> EventKind: ...

    def _append_text(self, choice: Choice, text: str) -> EventKind:
        delta = text.encode()
        if len(delta) > MAX_TOKEN_DELTA_BYTES and self._resend_detector.is_resend(choice.text, delta):
            self.completion.set_error(TEXT_RESENT_ERROR)
            return TERMINAL
        choice.text += delta
        return TEXT

    def parse_event(self, name: bytes, data: bytes) -> EventKind:
        if name == b"error":
            fields.set_upstream_error(self.completion, fields.parse_lenient(data))
            return TERMINAL
        try:
            chunk = decode_response(self.chunk_decoder, data)
        except ParseError:
            if data.strip() == DONE:
                self.completion.is_terminated = True
                return TERMINAL
            if not data.strip():
                return KEEP_ALIVE
            self._extract_finish_reasons(data)
            raise
        if name == b"ping" and not chunk.choices:
            return KEEP_ALIVE
        return self._accumulate_chunk(chunk, data)

    def parse_body(self, body: bytes) -> None:
        try:
            chunk = decode_response(self.body_decoder, body)
        except ParseError:
            self._extract_finish_reasons(body)
            raise
        for index, chunk_choice in enumerate(chunk.choices or ()):
            # Each choice is validated separately, even if the server gives them all index 0.
            chunk_choice.index = index
        self._accumulate_chunk(chunk, body)

    def _accumulate_chunk(self, chunk: CompletionChunk[ChoiceT], data: bytes) -> EventKind:
        completion = self.completion
        restart_detector = self._restart_detector
        if not completion.id:
            self._record_identity(data)
        if chunk.id != restart_detector.stable_id:
            restart_detector.record_id(chunk.id)
        kind = METADATA
        for chunk_choice in chunk.choices or ():
            index = chunk_choice.index or 0
            choice_kind = self._accumulate_delta(
                completion.choices.get(index) or completion.get_or_create_choice(index), chunk_choice
            )
            if chunk_choice.finish_reason or chunk_choice.native_finish_reason or chunk_choice.error:
                choice_kind = max(choice_kind, self._record_finish(index, chunk_choice, chunk))
            if choice_kind > kind:
                kind = choice_kind
        if chunk.usage:
            fields.set_usage(completion, chunk.usage)
        if chunk.error:
            kind = max(kind, self._read_error(chunk.error))
        if chunk.id != restart_detector.stable_id and restart_detector.detect_restart():
            completion.set_error(STREAM_RESTARTED_ERROR)
            return TERMINAL
        return kind

    def _read_error(self, error: object) -> EventKind:
        if not fields.is_error(error):
            return METADATA
        fields.set_upstream_error(self.completion, error)
        return TERMINAL

    def _record_finish(self, index: int, chunk_choice: ChunkChoice, chunk: CompletionChunk[ChoiceT]) -> EventKind:
        """Records the finish reason and error of a choice. Returns `TERMINAL` if it has either."""
        completion = self.completion
        reason = chunk_choice.finish_reason
        native_reason = fields.as_str(chunk_choice.native_finish_reason).lower()
        error = chunk_choice.error if fields.is_error(chunk_choice.error) else chunk.error
        has_error = fields.is_error(error) or reason == "error" or native_reason in _NATIVE_ERROR_REASONS
        if reason and (not has_error or reason in self.finish_reasons):
            # With an error, an unknown finish reason from a gateway is ignored.
            fields.set_finish_reason(completion, index, reason, self.finish_reasons)
        is_misreported = native_reason in _NATIVE_FINISH_REASONS and _NATIVE_FINISH_REASONS[
            native_reason
        ] is not self.finish_reasons.get(reason or "")
        if is_misreported:
            fields.set_finish_reason(completion, index, native_reason, _NATIVE_FINISH_REASONS)
        if has_error:
            fields.set_upstream_error(completion, error)
        return TERMINAL if reason or is_misreported or has_error else METADATA

    def _extract_finish_reasons(self, data: bytes) -> None:
        """Extracts finish reasons from malformed `data`, so that a filtered completion is still not retried."""
        for chunk_choice in decode_or_default(CompletionChunk(), _CHUNK_WITHOUT_CONTENT, data).choices or ():
            if chunk_choice.finish_reason and chunk_choice.finish_reason in self.finish_reasons:
                fields.set_finish_reason(
                    self.completion, chunk_choice.index or 0, chunk_choice.finish_reason, self.finish_reasons
                )

    def _record_identity(self, data: bytes) -> None:
        identity = decode_response(_IDENTITY, data)
        completion = self.completion
        completion.id = fields.as_str(identity.id)
        completion.created = fields.as_int(identity.created) or 0
        completion.model = fields.as_str(identity.model)
        completion.system_fingerprint = fields.as_str(identity.system_fingerprint)


def build_empty_chunk(completion: Completion | None, object_name: str, chunk_choice: dict[str, Any]) -> bytes:
    """Returns a comment if `completion` is None, because SDKs take the completion ID from the first chunk."""
    if completion is None:
        return sse.KEEP_ALIVE_COMMENT
    chunk = {
        "id": completion.id,
        "object": object_name,
        "created": completion.created,
        "model": completion.model,
        "choices": [{"index": 0, **chunk_choice, "finish_reason": None}],
    }
    return sse.encode_event(encode(chunk))
