"""The request that adaptations edit. Messages stay raw JSON, so the prompt is never decoded."""

from collections.abc import Callable
from functools import cached_property

from msgspec import Raw
from msgspec.json import Decoder, encode

from finish_guard.continuation.request_editor import RequestEditor
from finish_guard.dialects.fields import decode_field, parse_messages, split_array
from finish_guard.models.json_decode import NULL, decode_or_default
from finish_guard.models.request import RequestParams

type RawObject = dict[str, Raw]

_OBJECT_DECODER = Decoder(dict[str, Raw])


def split_object(raw: Raw) -> RawObject:
    """Returns no fields if `raw` is not an object."""
    return decode_or_default({}, _OBJECT_DECODER, raw)


def get_value(raw_object: RawObject, name: str) -> object:
    return decode_field(raw_object.get(name, NULL))


def encode_raw(value: object) -> Raw:
    """`value` may contain `Raw` JSON."""
    return Raw(encode(value))


def is_string(raw: Raw) -> bool:
    return memoryview(raw)[0] == ord('"')


def edit_objects(array: Raw, edit: Callable[[RawObject], bool], indexes: list[int] | None = None) -> Raw | None:
    """Applies `edit` to the items at `indexes`, or to all items. Returns the new array, or None if none changed.

    `edit` changes one item in place, and returns whether it did.
    """
    items = split_array(array)
    has_changed = False
    for index in range(len(items)) if indexes is None else indexes:
        fields = split_object(items[index])
        if edit(fields):
            has_changed = True
            items[index] = encode_raw(fields)
    return encode_raw(items) if has_changed else None


class AdaptableRequest:
    def __init__(self, dialect_name: str, body: bytes, params: RequestParams) -> None:
        self.dialect_name = dialect_name
        self.original_body = body
        self.params = params  # What the completion is validated against.
        self.messages_field = "input" if dialect_name == "responses" else "messages"

    @cached_property
    def editor(self) -> RequestEditor:
        """Created on first use, because that takes a pass over the whole body. Raises `ProxyError`."""
        return RequestEditor(self.original_body)

    def get_messages(self) -> list[Raw]:
        return self.editor.get_messages(self.messages_field)

    def edit_messages(self, role: str, edit: Callable[[RawObject], bool]) -> bool:
        """Applies `edit` to each message that has `role`. Returns whether any changed."""
        messages = parse_messages(self.editor.get_raw_field(self.messages_field))
        indexes = [index for index, message in enumerate(messages) if message.role == role]
        return bool(indexes) and self.edit_array(self.messages_field, edit, indexes)

    def edit_array(self, name: str, edit: Callable[[RawObject], bool], indexes: list[int] | None = None) -> bool:
        """Applies `edit_objects` to the field `name`. Returns whether any item changed."""
        edited = edit_objects(self.editor.get_raw_field(name), edit, indexes)
        if edited is not None:
            self.editor.set_raw_field(name, edited)
        return edited is not None

    def add_instruction(self, text: str) -> bool:
        """Returns False if the request already has `text`.

        The text follows the system prompt, where it is the same on every turn, so the upstream's prompt cache holds.
        """
        if encode(text)[1:-1] in self.original_body:
            return False
        if self.dialect_name == "messages":
            self.editor.set_raw_field("system", self._append_text(self.editor.get_raw_field("system"), text))
            return True

        messages = self.get_messages()
        first_message = split_object(messages[0]) if messages else {}
        if get_value(first_message, "role") in ("system", "developer"):  # Some chat templates allow only one.
            first_message["content"] = self._append_text(first_message.get("content", NULL), text)
            messages[0] = encode_raw(first_message)
        else:
            messages.insert(0, encode_raw({"role": "system", "content": text}))
        self.editor.set_raw_field(self.messages_field, encode_raw(messages))
        return True

    def _append_text(self, content: Raw, text: str) -> Raw:
        if is_string(content):
            return Raw(bytes(content)[:-1] + encode("\n\n" + text)[1:])
        parts = split_array(content)
        if not parts:
            return encode_raw(text)
        part_type = "input_text" if self.dialect_name == "responses" else "text"
        return encode_raw([*parts, {"type": part_type, "text": text}])
