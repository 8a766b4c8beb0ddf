"""Seeded content for requests and completions, with a realistic token distribution."""

import json
from random import Random

_WORDS = """the of to and a in is that for it with as on we this be not are or so if can will from by but an each
then file test value call returns function request error because first should need line list user data check case name
change before after read write string number result buffer stream server client module import config default missing
already instead between without another however probably argument connection directory exception implementation
timeout parser handler index length message object option output package pattern process version window worker"""
_VOCABULARY = [
    *(",", ".", "s", ".\n\n", "ing", " `", "`", "ed"),
    *(f" {word}" for word in _WORDS.split()),
    *(":\n", ' "', '"', " (", ")", " 42", " —", "\n-"),
]
_WEIGHTS = [1 / (rank + 10) for rank in range(len(_VOCABULARY))]  # A Zipf-like distribution.

RECORDS_SCHEMA = {
    "type": "object",
    "properties": {"records": {"type": "array", "items": {"$ref": "#/$defs/record"}}},
    "required": ["records"],
    "additionalProperties": False,
    "$defs": {
        "record": {
            "type": "object",
            "properties": {
                "id": {"type": "integer", "minimum": 0},
                "sku": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]+$"},
                "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
                "tags": {"type": "array", "items": {"enum": ["new", "sale", "rare"]}},
            },
            "required": ["id", "sku", "note", "tags"],
            "additionalProperties": False,
        }
    },
}


def generate_tokens(count: int, seed: int = 0) -> list[str]:
    return Random(f"{count} {seed}").choices(_VOCABULARY, _WEIGHTS, k=count)


def generate_prose(size: int) -> str:
    return "".join(generate_tokens(size // 3))[:size]


def generate_conversation(size: int, message_bytes: int = 10_000) -> list[dict]:
    """Returns about `size` bytes of history in messages of `message_bytes`."""
    messages = split_into_chunks(generate_prose(min(size, 400_000)), message_bytes) * max(size // 400_000, 1)
    return [{"role": ("user", "assistant")[index % 2], "content": content} for index, content in enumerate(messages)]


def generate_records(size: int) -> str:
    """A JSON document of about `size` bytes that fits `RECORDS_SCHEMA`."""
    random = Random(size)
    records = []
    while size > 0:
        note = "".join(random.choices(_VOCABULARY, _WEIGHTS, k=10))
        records.append({"id": len(records), "sku": f"AB-{random.randrange(10**6)}", "note": note, "tags": ["new"]})
        size -= len(json.dumps(records[-1])) + 2
    return json.dumps({"records": records})


def split_into_chunks[Sliced: (str, list)](text: Sliced, size: int) -> list[Sliced]:
    return [text[offset : offset + size] for offset in range(0, len(text), size)]


def build_tools(dialect: str) -> list[dict]:
    """Returns tool definitions typical of a coding agent."""
    fields = {"path": {"type": "string"}, "content": {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    functions = [
        {"name": name, "description": generate_prose(300)} for name in ("write_file", *(f"tool_{n}" for n in range(11)))
    ]
    if dialect == "messages":
        return [function | {"input_schema": schema} for function in functions]
    if dialect == "responses":
        return [{"type": "function", **function, "parameters": schema} for function in functions]
    return [{"type": "function", "function": function | {"parameters": schema}} for function in functions]
