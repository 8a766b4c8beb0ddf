"""Builds a value that validates against a simple JSON Schema, as the simulated model's output."""

import math
from typing import Any

_MAX_DEPTH = 16  # A recursive schema ends in null.
_MAX_ITEM_COUNT = 3
_SCALAR_SAMPLES = {"string": "Hangzhou", "boolean": True}
_FORMAT_SAMPLES = {
    "date": "2026-04-05",
    "date-time": "2026-04-05T09:30:00Z",
    "time": "09:30:00Z",
    "uuid": "123e4567-e89b-42d3-a456-426614174000",
}


def build_sample(schema: Any) -> Any:
    return _build_value(schema, schema, 0)


def _build_value(schema: Any, root: Any, depth: int) -> Any:
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return None
    if "$ref" in schema:
        return _build_value(_resolve_reference(schema["$ref"], root), root, depth + 1)
    if "const" in schema:
        return schema["const"]
    if schema.get("enum"):
        return schema["enum"][0]
    for keyword in ("anyOf", "oneOf", "allOf"):
        if schema.get(keyword) and "properties" not in schema:
            branches = schema[keyword]
            return None if {"type": "null"} in branches else _build_value(branches[0], root, depth + 1)
    return _build_typed_value(schema, root, depth)


def _build_typed_value(schema: dict[str, Any], root: Any, depth: int) -> Any:
    schema_type = schema.get("type", "object" if "properties" in schema else None)
    if isinstance(schema_type, list):
        schema_type = schema_type[0]
    if schema_type == "object":
        return {name: _build_value(value, root, depth + 1) for name, value in schema.get("properties", {}).items()}
    if schema_type == "array":
        item_count = min(schema.get("minItems", 0), _MAX_ITEM_COUNT)
        return [_build_value(schema.get("items"), root, depth + 1) for _ in range(item_count)]
    if schema_type in ("integer", "number"):
        return math.ceil(max(schema.get("minimum", 1), 1))
    return _FORMAT_SAMPLES.get(str(schema.get("format"))) or _SCALAR_SAMPLES.get(str(schema_type))


def _resolve_reference(reference: str, root: Any) -> Any:
    target = root
    for name in reference.split("/")[1:]:
        target = target.get(name) if isinstance(target, dict) else None
    return target
