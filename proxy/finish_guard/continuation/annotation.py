"""Adds fields to the `finish_guard` object of a stream's terminal event. All other events stay byte for byte."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from finish_guard.continuation.request_editor import encode_json
from finish_guard.streaming import sse

type FindTerminalObject = Callable[[dict[str, Any]], dict[str, Any] | None]


def annotate_terminal_event(
    blocks: Iterable[bytes], find_terminal_object: FindTerminalObject, fields: dict[str, Any]
) -> Iterator[bytes]:
    """`blocks` must start at an event boundary. `find_terminal_object` returns None for any other event."""
    blocks = iter(blocks)
    decoder = sse.SSEDecoder()
    unsent = bytearray()
    unsent_offset = 0
    while True:
        block = next(blocks, None)
        unsent += block or b""
        start = 0
        for name, data, end_offset in decoder.finish() if block is None else decoder.feed(block):
            end = end_offset - unsent_offset
            if annotated := _annotate_data(data, find_terminal_object, fields):
                yield bytes(unsent[:start] + _replace_data(unsent[start:end], name, data, annotated) + unsent[end:])
                yield from blocks
                return
            start = end
        if block is None:
            yield bytes(unsent)
            return
        yield bytes(unsent[:start])
        del unsent[:start]
        unsent_offset += start


def _annotate_data(data: bytes, find_terminal_object: FindTerminalObject, fields: dict[str, Any]) -> bytes | None:
    try:
        event = json.loads(data)
    except ValueError, RecursionError:
        return None
    terminal = find_terminal_object(event) if isinstance(event, dict) else None
    if terminal is None:
        return None
    existing = terminal.get("finish_guard")
    terminal["finish_guard"] = existing | fields if isinstance(existing, dict) else fields
    return encode_json(event)


def _replace_data(raw_event: bytearray, name: bytes, old_data: bytes, new_data: bytes) -> bytes:
    if b"\n" in old_data.strip():  # The data spans several `data:` lines.
        return sse.encode_event(new_data, name)
    return bytes(raw_event.replace(old_data.strip(), new_data))
