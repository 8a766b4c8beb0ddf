"""Adaptations of the output format and the token limit. Each returns whether it changed the request."""

from dataclasses import replace

from msgspec import Raw
from msgspec.json import format as format_json

from finish_guard.adaptation.request import AdaptableRequest, get_value, split_object
from finish_guard.dialects.fields import as_str
from finish_guard.models.json_decode import NULL

_JSON_INSTRUCTION = "Write your final answer as JSON, with no code fence and no other text."
_SCHEMA_INSTRUCTION = "It must be a value that validates against this JSON Schema, and not the schema itself:"


def replace_json_schema(request: AdaptableRequest) -> bool:
    params = request.params
    if not params.json_mode or params.requires_json_object or params.ends_in_prefix():
        return False
    response_format = split_object(request.editor.get_raw_field("response_format"))
    description = as_str(get_value(split_object(response_format.get("json_schema", NULL)), "description"))
    request.add_instruction(_build_schema_instruction(params.schema, description))
    request.params = replace(params, enforces_formats=True)  # OpenAI enforces them, and its SDKs rely on that.
    if get_value(split_object(Raw(params.schema or b"{}")), "type") == "object":
        request.editor.set_field("response_format", {"type": "json_object"})
    else:  # JSON mode tells the model to write an object, and DeepSeek replaces a scalar with spaces.
        request.editor.remove_field("response_format")
    return True


def add_schema_instruction(request: AdaptableRequest) -> bool:
    return request.params.json_mode and request.add_instruction(_build_schema_instruction(request.params.schema))


def _build_schema_instruction(schema: bytes | None, description: str = "") -> str:
    lines = [_JSON_INSTRUCTION]
    if schema:
        lines += [_SCHEMA_INSTRUCTION, format_json(schema, indent=-1).decode(errors="replace")]
    if description:
        lines.append(f"Purpose of the answer: {description}")
    return "\n".join(lines)


def add_json_keyword(request: AdaptableRequest) -> bool:
    return request.params.requires_json_object and request.add_instruction(_JSON_INSTRUCTION)


def lacks_json_keyword(request: AdaptableRequest) -> bool:
    if not request.params.requires_json_object:
        return False
    prompt_fields = (request.editor.get_raw_field(name) for name in (request.messages_field, "instructions"))
    return not any(b"json" in bytes(prompt_field).lower() for prompt_field in prompt_fields)


def rename_max_completion_tokens(request: AdaptableRequest) -> bool:
    token_limit = request.params.max_completion_tokens
    if not token_limit:
        return False
    request.editor.remove_field("max_completion_tokens")
    request.editor.set_field("max_tokens", token_limit)
    request.params = replace(request.params, max_tokens=token_limit, max_completion_tokens=None)
    return True
