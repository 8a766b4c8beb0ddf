"""Merges Responses attempts into one response, whose items and events are numbered in order.

The `.done` events and the final response repeat the complete text. For an item that spans several attempts, they are
rebuilt from its deltas, so that all of them agree.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from finish_guard.continuation.merger import JsonObject, MergeMetadata, ResponseMerger
from finish_guard.continuation.overlap import OverlapMatcher
from finish_guard.continuation.request_editor import RequestEditor
from finish_guard.dialects.responses.parser import ResponsesParser
from finish_guard.streaming.event_log import LoggedEvent
from finish_guard.streaming.response_parser import REASONING, TEXT, EventKind

_TEXT_DELTA_KINDS = {
    "response.reasoning_text.delta": REASONING,
    "response.reasoning_summary_text.delta": REASONING,
    "response.output_text.delta": TEXT,
}
_IDENTITY_FIELDS = ("id", "created_at", "model")
_LOCATION_FIELDS = ("item_id", "output_index", "content_index", "summary_index")
_START_EVENT_TYPES = ("response.created", "response.queued", "response.in_progress")


@dataclass
class _MergedItem:
    body: JsonObject
    parts: list[JsonObject] = field(default_factory=list)  # The closed content parts.
    last_delta: JsonObject | None = None  # The last delta event of the open part.
    text: bytearray = field(default_factory=bytearray)  # The text of the open part.
    is_shared: bool = False  # A later attempt continues this item.


class ResponsesMerger(ResponseMerger):
    def __init__(self) -> None:
        super().__init__(ResponsesParser())
        self._identity: JsonObject = {}
        self._is_later_attempt = False
        self._next_sequence_number = 0
        self._upstream_sequence_number = -1  # The upstream's `sequence_number` for its last event.
        self._items: list[_MergedItem] = []
        self._inherited_item_count = 0  # The number of `_items` from earlier attempts.
        self._open_item: _MergedItem | None = None
        # Maps this attempt's output indexes and item IDs to merged indexes, or to None for a dropped item.
        self._index_map: dict[object, int | None] = {}
        # This attempt's items, each with its merged index.
        self._attempt_items: list[tuple[JsonObject, int | None]] = []

    def replay_sent_events(self, sent: Iterable[LoggedEvent]) -> None:
        super().replay_sent_events(sent)
        self._next_sequence_number = self._upstream_sequence_number + 1

    def start_attempt(self, text: bytes) -> None:
        super().start_attempt(text)
        self._is_later_attempt = bool(self._identity or self._items)
        self._index_map = {}
        self._attempt_items = []
        self._inherited_item_count = len(self._items)
        self._open_item = self._items[-1] if self._items and self._items[-1].last_delta else None

    def _encode_event(self, event: JsonObject) -> bytes:
        self._next_sequence_number += 1
        return super()._encode_event(event | {"sequence_number": self._next_sequence_number - 1})

    def _iter_text_fields(self, event: JsonObject) -> Iterator[tuple[EventKind, JsonObject, str]]:
        if event_kind := _TEXT_DELTA_KINDS.get(event.get("type", "")):
            yield event_kind, event, "delta"

    def _rewrite_event(self, event: JsonObject) -> Iterator[JsonObject]:
        event_type = event["type"]
        self._upstream_sequence_number = int(event.get("sequence_number", self._upstream_sequence_number + 1))
        if event_type in _START_EVENT_TYPES:
            self._identity = self._identity or _get_identity(event["response"])
            if not self._is_later_attempt:
                yield event
        elif "response" in event:
            yield from self._close_inherited_items()
            self._rewrite_final_response(event["response"])
            yield event
        elif event_type == "response.output_item.added":
            yield from self._add_item(event)
        elif "output_index" in event or "item_id" in event or "item" in event:
            if (index := self._index_map[_get_item_key(event)]) is not None:
                yield from self._update_item(self._items[index], event | {"output_index": index})
        else:
            yield event

    def _add_item(self, event: JsonObject) -> Iterator[JsonObject]:
        body = event["item"]
        open_item = self._open_item
        index: int | None = None
        if open_item and body["type"] == open_item.body["type"]:
            index = len(self._items) - 1
            open_item.is_shared = True
            self._open_item = None
        elif self._is_continuation and body["type"] == "message" and not self._skipped_chars:
            raise ValueError("there is no open message to continue")
        elif not (self._is_continuation and body["type"] == "reasoning"):
            yield from self._close_inherited_items(precedes_tool_call="call_id" in body)
            index = len(self._items)
            self._items.append(_MergedItem(body))
            yield event | {"output_index": index}
        self._index_map[_get_item_key(event)] = self._index_map[body.get("id")] = index
        self._attempt_items.append((body, index))

    def _update_item(self, item: _MergedItem, event: JsonObject) -> Iterator[JsonObject]:
        event_type = event["type"]
        if event_type in _TEXT_DELTA_KINDS:
            if event["delta"]:
                item.text += _encode_utf8(event["delta"])
                if item.is_shared and item.last_delta:
                    item.last_delta = item.last_delta | {"delta": event["delta"]}
                else:
                    item.last_delta = event
                yield item.last_delta
        elif item.is_shared:
            # Some servers close an item only after opening the next, when the merger has already closed it.
            if event_type == "response.output_item.done" and item.last_delta:
                yield from self._close_item(item, event["item"])
            elif event.get("delta"):
                raise ValueError("a text item cannot be continued with a delta of another type")
        else:
            if event_type.endswith("_part.done"):
                item.parts.append(event["part"])
                item.last_delta = None
                item.text = bytearray()
            elif event_type == "response.output_item.done":
                item.body = event["item"]
                item.last_delta = None
            yield event

    def _close_inherited_items(self, precedes_tool_call: bool = False) -> Iterator[JsonObject]:
        """Closes the items of earlier attempts that were not continued, or that had no `.done` event."""
        for item in self._items[: self._inherited_item_count]:
            if item.last_delta:
                # A message opens as `final_answer`, and the upstream corrects that in the event that was dropped.
                is_commentary = precedes_tool_call and item.body.get("phase")
                yield from self._close_item(item, {"phase": "commentary"} if is_commentary else {})
        self._open_item = None

    def _close_item(self, item: _MergedItem, final_fields: JsonObject) -> Iterator[JsonObject]:
        assert item.last_delta
        delta = item.last_delta
        item.last_delta = None
        text = item.text.decode()
        type_prefix = delta["type"].removesuffix(".delta")
        location = {name: delta[name] for name in _LOCATION_FIELDS if name in delta}
        is_summary = "summary" in type_prefix
        is_text = _TEXT_DELTA_KINDS[delta["type"]] is TEXT
        part: JsonObject = {
            "type": "summary_text" if is_summary else type_prefix.removeprefix("response."),
            "text": text,
        }
        if is_text:
            part |= {"annotations": [], "logprobs": []}
        content_fields = {"summary" if is_summary else "content": [*item.parts, part]}
        item.body = item.body | {"status": "completed"} | final_fields | content_fields | _get_identity(item.body)
        yield {"type": f"{type_prefix}.done", **location, "text": text, **({"logprobs": []} if is_text else {})}
        part_event = "response.reasoning_summary_part.done" if is_summary else "response.content_part.done"
        yield {"type": part_event, **location, "part": part}
        yield {"type": "response.output_item.done", "output_index": location["output_index"], "item": item.body}

    def _rewrite_final_response(self, response: JsonObject) -> None:
        metadata = self._get_final_metadata()
        output = [item.body for item in self._items]
        final_items = response.get("output") or ()
        final_ids = {body.get("id") for body in final_items} - {None}
        renamed = defaultdict[str, deque[int | None]](deque)
        for body, index in self._attempt_items:
            if body.get("id") not in final_ids:
                # Some gateways generate new IDs for the final response.
                renamed[body["type"]].append(index)
        for body in final_items:
            if body.get("id") and body["id"] in self._index_map:
                index = self._index_map[body["id"]]
            elif renamed[body["type"]]:
                index = renamed[body["type"]].popleft()
            else:
                # The item was not streamed.
                output.append(body)
                continue
            if index is not None and not self._items[index].is_shared:
                output[index] = body
        response |= self._identity | {"output": output, "usage": metadata.usage, "finish_guard": metadata.recovery_info}

    def _merge_bodies(self, first: JsonObject, last: JsonObject, text: str, metadata: MergeMetadata) -> None:
        before = [item for item in first["output"] if item["type"] != "message" and "call_id" not in item]
        messages = [item for item in (*first["output"], *last["output"]) if item["type"] == "message"]
        after = [item for item in last["output"] if item["type"] not in ("message", "reasoning")]
        content = [{"type": "output_text", "text": text, "annotations": [], "logprobs": []}]
        last |= _get_identity(first) | {"output": [*before, messages[-1] | {"content": content}, *after]}
        last |= {"usage": metadata.usage, "finish_guard": metadata.recovery_info}
        if "output_text" in last:
            last["output_text"] = text

    def build_continuation_request(self, request: RequestEditor, overlap: OverlapMatcher) -> None:
        items = self._first_body["output"] if self._first_body else [item.body for item in self._items]
        added = [item for item in items if item["type"] == "reasoning"]
        added.append({"type": "message", "role": "assistant", "content": overlap.text.decode()})
        added.append({"type": "message", "role": "user", "content": overlap.build_follow_up_prompt()})
        request.set_messages("input", request.get_messages("input"), added)


def _encode_utf8(text: str) -> bytes:
    """Replaces a lone surrogate with U+FFFD, as the parser does."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def _get_identity(body: JsonObject) -> JsonObject:
    return {name: body[name] for name in _IDENTITY_FIELDS if name in body}


def _get_item_key(event: JsonObject) -> object:
    """Returns the output index of the event's item, or its ID for servers that omit the index."""
    return event["output_index"] if "output_index" in event else event.get("item_id") or event["item"]["id"]
