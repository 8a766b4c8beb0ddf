"""Edits top-level fields of a request. Other fields are copied byte for byte, and are never decoded."""

import json
from codecs import BOM_UTF8
from typing import Any

from msgspec import DecodeError, Raw
from msgspec.json import Decoder, encode

from finish_guard.models.errors import ProxyError
from finish_guard.models.json_decode import NULL

_FIELDS = Decoder(dict[str, Raw])
_ITEMS = Decoder(list[Raw])
# msgspec rejects lone surrogates, which JavaScript clients send. Their escapes are replaced with placeholders that
# contain a byte that is invalid in UTF-8, and are restored afterwards.
_SURROGATE_PLACEHOLDERS = ((rb"\ud", b"\\/\xfe"), (rb"\uD", b"\\/\xff"))


def encode_json(value: object) -> bytes:
    """Uses `json`, which unlike msgspec preserves lone surrogates and a logprob of `-Infinity`."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


class RequestEditor:
    def __init__(self, body: bytes) -> None:
        self._has_placeholders = False
        body = body.removeprefix(BOM_UTF8)
        try:
            self._fields = self._decode_fields(body)
        except ValueError, RecursionError:
            raise ProxyError("invalid_request", "the request is not standard JSON, so it cannot be changed") from None

    def _decode_fields(self, body: bytes) -> dict[str, Raw]:
        try:
            return _FIELDS.decode(body)
        except DecodeError:
            self._has_placeholders = True
            for escape, placeholder in _SURROGATE_PLACEHOLDERS:
                body = body.replace(escape, placeholder)
            return _FIELDS.decode(body)

    def set_field(self, name: str, value: object) -> None:
        self._fields[name] = Raw(encode_json(value))

    def get_raw_field(self, name: str) -> Raw:
        return self._fields.get(name, NULL)

    def set_raw_field(self, name: str, value: Raw) -> None:
        self._fields[name] = value

    def remove_field(self, name: str) -> None:
        self._fields.pop(name, None)

    def get_messages(self, name: str) -> list[Raw]:
        """Returns the items of the list `name`. A string is one user message, as in the Responses `input`."""
        value = self._fields.get(name, Raw(b"[]"))
        if bytes(memoryview(value)[:1]) == b'"':
            return [Raw(b'{"role":"user","content":%b}' % bytes(value))]
        try:
            return _ITEMS.decode(value)
        except DecodeError:
            raise ProxyError("invalid_request", f"{name} is not a list, so no message can be appended") from None

    def parse_message(self, message: Raw) -> Any:
        return json.loads(self._restore_surrogates(bytes(message)).decode(errors="replace"))

    def set_messages(self, name: str, kept: list[Raw], added: list[dict[str, Any]]) -> None:
        self._fields[name] = Raw(encode([*kept, *(Raw(encode_json(message)) for message in added)]))

    def append_messages(self, name: str, added: list[dict[str, Any]]) -> None:
        """The messages in `added` may contain `Raw` JSON."""
        self._fields[name] = Raw(encode([*self.get_messages(name), *added]))

    def build_body(self) -> bytes:
        return self._restore_surrogates(encode(self._fields))

    def _restore_surrogates(self, data: bytes) -> bytes:
        if not self._has_placeholders:
            return data
        for escape, placeholder in _SURROGATE_PLACEHOLDERS:
            data = data.replace(placeholder, escape)
        return data
