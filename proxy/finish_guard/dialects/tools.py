"""Parses tool definitions and `tool_choice`, which have nearly the same format in all dialects."""

from typing import Any

from msgspec import Raw, Struct

from finish_guard.dialects.fields import as_str, decode_field, get_nested, get_schema_bytes
from finish_guard.models.json_decode import NULL
from finish_guard.models.request import Tool, ToolChoice


class FunctionDefinition(Struct):
    name: Any = None
    parameters: Raw = NULL
    strict: Any = None

    def to_tool(self) -> Tool:
        return Tool(get_schema_bytes(self.parameters), self.strict is True)


def get_tool_family(tool_type: str) -> str:
    """Strips the version from `tool_type`: a tool declared as `web_search_preview` is called as `web_search`."""
    return next((family for family in ("computer", "web_search") if tool_type.startswith(family)), tool_type)


def parse_tool_choice(raw: Raw) -> ToolChoice | None:
    """Returns None if the model is free to choose, as with `auto`."""
    if raw is NULL:
        return None
    tool_choice = decode_field(raw)
    match as_str(tool_choice) or as_str(get_nested(tool_choice, "type")):
        case "none":
            return ToolChoice(allowed_names=frozenset())
        case "required" | "any":
            return ToolChoice(required=True)
        case "allowed_tools":
            spec = get_nested(tool_choice, "allowed_tools") or tool_choice
            tools = get_nested(spec, "tools")
            allowed_names = frozenset(map(_get_tool_name, tools)) - {""} if isinstance(tools, list) else None
            return ToolChoice(required=get_nested(spec, "mode") == "required", allowed_names=allowed_names)
        case "auto":
            return None
    name = _get_tool_name(tool_choice)
    return ToolChoice(required=True, required_name=name) if name else None


def _get_tool_name(tool: object) -> str:
    tool_type = as_str(get_nested(tool, "type"))
    if tool_type == "mcp":
        return tool_type
    name = as_str(get_nested(tool, tool_type or "function", "name")) or as_str(get_nested(tool, "name"))
    return name or get_tool_family(tool_type)
