"""Mutations that keep JSON and SSE events well formed. Byte mutations alone would rarely pass the decoders."""

import json
import re
from random import Random

_EDGE_CASE_VALUES = (
    *(None, True, False, 0, 1, -1, 2**64, 1e308, 0.5, [], {}, [None], [{}], [[]], {"type": None}),
    *("", " ", "\ud83d", "\x00", "{}", "[]", '{"a":', " " * 2001, "<｜DSML｜tool_calls>", "```\n"),
    *("stop", "length", "content_filter", "aborted", "tool_calls", "tool_use", "end_turn", "pause_turn"),
    *("completed", "incomplete", "failed", "queued", "error", "text", "function_call", "json_schema", "assistant"),
    *("tool", "tool_result", "server_tool_use", "web_search_call", "call_started", "step_reasoning_done", '"}', "}"),
)
_FIELD_NAMES = (
    *("error", "index", "type", "delta", "message", "refusal", "reasoning", "usage", "tool_calls", "audio", "status"),
    *("n", "stop", "prefix", "tools", "logprobs", "background", "max_completion_tokens", "thinking", "summary"),
    *("server_tool_event", "server_tool_calls", "annotations", "citations", "arguments", "input", "namespace", "id"),
)
_OBJECT_LINE = re.compile(rb"(?m)\{.*\}")
HEADER_BYTES = 4  # the leading bytes of an input, which select the request variant and the policy


def create_mutator(mutate_bytes):
    def mutate_input(data, max_size, seed):
        rng = Random(seed)
        header = data[:HEADER_BYTES]
        payload = data[HEADER_BYTES:]
        edit = rng.choice((_edit_json, _edit_json, _edit_json, _edit_events, None, None))
        if rng.random() < 0.1:
            return rng.randbytes(HEADER_BYTES) + payload
        edited = edit and edit(payload, rng)
        return (header + edited)[:max_size] if edited else mutate_bytes(data, max_size)

    return mutate_input


def _edit_events(stream, rng):
    events = stream.split(b"\n\n")
    event = rng.choice(events)
    if rng.random() < 0.6:
        events.remove(event)
    if rng.random() < 0.6:
        events.insert(rng.randint(0, len(events)), event)
    return b"\n\n".join(events)


def _edit_json(data, rng):
    try:
        object_match = rng.choice(list(_OBJECT_LINE.finditer(data)))
        root = json.loads(object_match[0])
        positions = list(_iter_positions(root))
        parent, key = rng.choice(positions)
    except IndexError, ValueError, RecursionError:
        return None
    other_parent, other_key = rng.choice(positions)
    value = json.loads(json.dumps(rng.choice((other_parent[other_key], *rng.choices(_EDGE_CASE_VALUES, k=3)))))
    match rng.randrange(4), parent:
        case 0, _:
            del parent[key]
        case 1, dict():
            parent[rng.choice(_FIELD_NAMES)] = value
        case 1, list():
            parent.append(rng.choice((parent[key], value)))
        case _:
            parent[key] = value
    return data[: object_match.start()] + json.dumps(root).encode() + data[object_match.end() :]


def _iter_positions(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _iter_positions(value[key])
