"""Merges Messages attempts into one message, whose blocks are opened, numbered and closed in order."""

from collections.abc import Iterator

from finish_guard.continuation.merger import JsonObject, MergeMetadata, ResponseMerger
from finish_guard.continuation.overlap import OverlapMatcher
from finish_guard.continuation.request_editor import RequestEditor
from finish_guard.dialects import fields
from finish_guard.dialects.messages.parser import MessagesParser
from finish_guard.streaming.response_parser import REASONING, TEXT, EventKind

_TEXT_BLOCK_KINDS = {
    "thinking": REASONING,
    "text": TEXT,
}  # Each key is both a block type and the name of its text field.
_PAYLOAD_FIELDS = {"content_block_start": "content_block", "content_block_delta": "delta"}
_THINKING_TYPES = ("thinking", "redacted_thinking")


class MessagesMerger(ResponseMerger):
    def __init__(self) -> None:
        super().__init__(MessagesParser())
        self._has_started = False
        self._signature = ""
        self._block_count = 0  # The number of blocks sent to the client.
        self._open_blocks: dict[int, str] = {}  # The type of each unclosed block, by index.
        self._inherited_indexes: list[int] = []  # The unclosed blocks that this attempt has not continued.
        # Maps this attempt's block indexes to merged indexes, or to None for a dropped block.
        self._index_map: dict[int, int | None] = {}

    def start_attempt(self, text: bytes) -> None:
        super().start_attempt(text)
        self._inherited_indexes = list(self._open_blocks)
        self._index_map = {}

    def _iter_text_fields(self, event: JsonObject) -> Iterator[tuple[EventKind, JsonObject, str]]:
        part = event.get(_PAYLOAD_FIELDS.get(event.get("type", ""), ""))
        block_type = fields.as_str(fields.get_nested(part, "type")).removesuffix("_delta")
        if part and block_type in _TEXT_BLOCK_KINDS:
            yield _TEXT_BLOCK_KINDS[block_type], part, block_type

    def _rewrite_event(self, event: JsonObject) -> Iterator[JsonObject]:
        match event.get("type"):
            case "message_start" if self._has_started:
                return
            case "message_start":
                self._has_started = True
            case "content_block_start":
                yield from self._start_block(event)
                return
            case "content_block_delta" | "content_block_stop":
                if (index := self._index_map[event.get("index", 0)]) is None:
                    return
                event["index"] = index
                delta = event.get("delta") or {}
                self._signature = delta.get("signature") or self._signature
                if not delta:
                    self._open_blocks.pop(index, None)
                if any(not container.get(key) for _, container, key in self._iter_text_fields(event)):
                    return
            case "message_delta" if self._metadata:
                yield from self._close_inherited_blocks()
                metadata = self._get_final_metadata()
                event |= {"usage": metadata.usage or event.get("usage"), "finish_guard": metadata.recovery_info}
        yield event

    def _start_block(self, event: JsonObject) -> Iterator[JsonObject]:
        upstream_index = event.get("index", 0)
        block = event["content_block"]
        block_type = block["type"]
        if self._is_continuation and block_type in _THINKING_TYPES:
            self._index_map[upstream_index] = None
        elif (
            self._block_count - 1 in self._inherited_indexes and block_type == self._open_blocks[self._block_count - 1]
        ):
            # The block continues the last block that was sent.
            index = self._index_map[upstream_index] = self._inherited_indexes.pop()
            if block.get(block_type):
                delta = {"type": f"{block_type}_delta", block_type: block[block_type]}
                yield {"type": "content_block_delta", "index": index, "delta": delta}
        else:
            yield from self._close_inherited_blocks()
            self._index_map[upstream_index] = self._block_count
            self._open_blocks[self._block_count] = block_type
            self._signature = block.get("signature") or self._signature
            yield event | {"index": self._block_count}
            self._block_count += 1

    def _close_inherited_blocks(self) -> Iterator[JsonObject]:
        for index in self._inherited_indexes:
            del self._open_blocks[index]
            yield {"type": "content_block_stop", "index": index}
        self._inherited_indexes = []

    def _merge_bodies(self, first: JsonObject, last: JsonObject, text: str, metadata: MergeMetadata) -> None:
        before = [block for block in first["content"] if block["type"] not in ("text", "tool_use")]
        after = [block for block in last["content"] if block["type"] not in ("text", *_THINKING_TYPES)]
        last |= {name: first[name] for name in ("id", "model") if name in first}
        last |= {"content": [*before, {"type": "text", "text": text}, *after]}
        last |= {"usage": metadata.usage, "finish_guard": metadata.recovery_info}

    def build_continuation_request(self, request: RequestEditor, overlap: OverlapMatcher) -> None:
        messages = request.get_messages("messages")
        blocks: list[JsonObject] = []
        prefix = (overlap.text if overlap.mode == "follow_up" else overlap.prefix).decode()
        if self._first_body:
            blocks = [block for block in self._first_body["content"] if block["type"] in _THINKING_TYPES]
        elif reasoning := self._sent_choice.reasoning:
            blocks = [{"type": "thinking", "thinking": reasoning.decode(), "signature": self._signature}]
        last = request.parse_message(messages[-1])
        if fields.get_nested(last, "role") == "assistant":
            # The client's prefill precedes the generated text.
            content = last.get("content")
            parts = content if isinstance(content, list) else [{"text": content}]
            prefix = "".join(fields.as_str(fields.get_nested(part, "text")) for part in parts) + prefix
            messages.pop()

        added: list[JsonObject] = [{"role": "assistant", "content": [*blocks, {"type": "text", "text": prefix}]}]
        if overlap.mode == "follow_up":
            added.append({"role": "user", "content": overlap.build_follow_up_prompt()})
        request.set_messages("messages", messages, added)
