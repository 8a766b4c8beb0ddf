"""Fill-in-the-middle completions."""

from typing import ClassVar

from msgspec import Raw, Struct
from msgspec.json import Decoder

from finish_guard.dialects import choices, fields
from finish_guard.dialects.base import Dialect
from finish_guard.dialects.fields import decode_field
from finish_guard.models.completion import Choice, Completion
from finish_guard.models.finish_reasons import COMPLETIONS_FINISH_REASONS
from finish_guard.models.json_decode import NULL, decode_request
from finish_guard.models.request import RequestParams
from finish_guard.streaming.response_parser import METADATA, EventKind


class _Request(Struct):
    model: Raw = NULL
    stream: Raw = NULL
    max_tokens: Raw = NULL
    n: Raw = NULL
    prompt: Raw = NULL
    suffix: Raw = NULL


class _FimChunkChoice(choices.ChunkChoice, gc=False):
    text: str | None = None


class _FimResponseChoice(_FimChunkChoice, gc=False, kw_only=True):
    text: str  # Required, so that a missing field is not mistaken for a valid empty completion.


_REQUEST = Decoder(_Request)


class FimDialect(Dialect):
    name = "fim"
    path = "/completions"
    finish_reasons = COMPLETIONS_FINISH_REASONS

    def parse_request(self, body: bytes) -> RequestParams:
        request = decode_request(_REQUEST, body)
        return RequestParams(
            model=fields.as_str(decode_field(request.model)),
            stream=bool(decode_field(request.stream)),
            max_tokens=fields.as_int(decode_field(request.max_tokens)),
            default_max_tokens=fields.get_default_max_tokens(thinking_enabled=False, effort=None),
            choice_count=fields.as_int(decode_field(request.n)) or 1,
            get_prompt_text=fields.memoize(lambda: fields.build_prompt_text([], request.prompt, request.suffix)),
            ends_in_prefix=lambda: True,
        )

    def create_parser(self) -> FimParser:
        return FimParser()

    def build_heartbeat(self, completion: Completion | None, last_chunk: bytes, count: int) -> bytes:
        return choices.build_empty_chunk(completion, "text_completion", {"text": ""})


class FimParser(choices.ChoicesParser[_FimChunkChoice]):
    finish_reasons: ClassVar = COMPLETIONS_FINISH_REASONS
    chunk_decoder = Decoder(choices.CompletionChunk[_FimChunkChoice])
    body_decoder = Decoder(choices.CompletionChunk[_FimResponseChoice])

    def _accumulate_delta(self, choice: Choice, chunk_choice: _FimChunkChoice) -> EventKind:
        if not chunk_choice.text:
            return METADATA
        return self._append_text(choice, chunk_choice.text)
