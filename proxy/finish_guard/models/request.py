"""The parameters of a request, independent of its dialect."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import Raw, Struct
from msgspec.json import Decoder

from finish_guard.models.json_decode import NULL, decode_or_default

WEB_TOOLS = ("deepseek_web_search", "deepseek_read_url")


class _ObjectSchema(Struct):
    required: Any = None
    properties: Raw = NULL


class _Property(Struct):
    default: Raw = Raw()


_OBJECT_SCHEMA = Decoder(_ObjectSchema)
_PROPERTIES = Decoder(dict[str, Raw])
_PROPERTY = Decoder(_Property)


@dataclass(frozen=True)
class Tool:
    schema: bytes | None = None
    strict: bool = False

    @cached_property
    def required(self) -> tuple[str, ...]:
        """The required argument keys. Zod lists a key with a default as required, but accepts its absence."""
        required_keys = self._object_schema.required
        keys = (
            dict.fromkeys(key for key in required_keys if isinstance(key, str))
            if isinstance(required_keys, list)
            else {}
        )
        return tuple(key for key in keys if not self._has_default(key))

    @cached_property
    def parameters(self) -> frozenset[str]:
        return frozenset((*self._properties, *self.required))

    @cached_property
    def _object_schema(self) -> _ObjectSchema:
        return decode_or_default(_ObjectSchema(), _OBJECT_SCHEMA, self.schema or b"{}")

    @cached_property
    def _properties(self) -> dict[str, Raw]:
        return decode_or_default({}, _PROPERTIES, self._object_schema.properties)

    def _has_default(self, key: str) -> bool:
        return key in self._properties and bool(
            decode_or_default(_Property(), _PROPERTY, self._properties[key]).default
        )


@dataclass(slots=True)
class ToolRegistry:
    types: set[str] = field(default_factory=set)
    is_partial: bool = False  # The upstream has tools that the request does not declare.
    has_server_tool: bool = False  # Messages only: a tool that the server executes
    _tools: dict[str, dict[str, Tool]] = field(default_factory=dict)  # Keyed by name, then by namespace.
    _namespaces: set[str] = field(default_factory=set)

    def add_tool(self, name: str, tool: Tool, namespace: str = "") -> None:
        self._tools.setdefault(name, {})[namespace] = tool
        self._namespaces.add(namespace)

    def find_tool(self, name: str, namespace: str = "") -> Tool | None:
        tools_by_namespace = self._tools.get(name, {})
        if namespace in tools_by_namespace or not tools_by_namespace:
            return tools_by_namespace.get(namespace)
        if namespace:
            return None if namespace in self._namespaces or self.is_partial else tools_by_namespace.get("")
        # The upstream may omit the namespace. If several namespaces have `name`, no schema is enforced.
        return next(iter(tools_by_namespace.values())) if len(tools_by_namespace) == 1 else Tool()

    def has_parameter(self, name: str) -> bool:
        return any(
            name in tool.parameters
            for tools_by_namespace in self._tools.values()
            for tool in tools_by_namespace.values()
        )


@dataclass(frozen=True, slots=True)
class ToolChoice:
    """The `tool_choice` constraint. A tool is identified by its name, or by its type if it has no name."""

    required: bool = False
    required_name: str = ""  # The tool that must be called.
    allowed_names: frozenset[str] | None = None  # The only tools that may be called.


class PromptText(NamedTuple):
    """The text of the prompt, with quotes and line breaks still JSON-escaped."""

    without_tools: bytes = b""  # Instructions and user messages.
    with_tools: bytes = b""  # The same, plus tool definitions and tool results.


class ThinkingMode(Enum):
    """The thinking mode that a request selects."""

    DEFAULT = auto()  # The request sets no thinking parameter, so DeepSeek enables thinking.
    REQUESTED = auto()
    OFF = auto()


def _return_false() -> bool:
    return False


@dataclass(slots=True)
class RequestParams:
    model: str
    stream: bool
    max_tokens: int | None
    default_max_tokens: int
    max_tokens_field: str = "max_tokens"
    max_completion_tokens: int | None = None  # DeepSeek ignores this parameter.
    max_tokens_overridden: bool = False  # A retry set `max_tokens`, not the client.
    thinking: ThinkingMode = ThinkingMode.OFF
    stop_sequences: tuple[str, ...] = ()
    json_mode: bool = False
    requires_json_object: bool = False  # False with a schema, which defines the type itself.
    schema: bytes | None = None
    enforces_formats: bool = False  # Whether the `format` keywords in `schema` are assertions.
    has_tools: bool = False
    tool_choice: ToolChoice | None = None
    background: bool = False  # The response may be a queued status instead of a completion.
    choice_count: int = 1
    is_continuable: bool = False  # Text from several attempts can be merged.
    # These are lazy: each needs a second pass over the request, and most completions need none of them.
    get_tool_registry: Callable[[], ToolRegistry] = ToolRegistry
    ends_in_prefix: Callable[[], bool] = _return_false  # The model continues a prefix, so no message can be appended.
    follows_tool_result: Callable[[], bool] = _return_false  # No user message follows the last tool result.
    has_tool_history: Callable[[], bool] = _return_false  # An earlier chat message has a tool call.
    get_prompt_text: Callable[[], PromptText] = PromptText

    @property
    def stops_after_thinking(self) -> bool:
        """Whether a stop sequence ends the completion after its reasoning."""
        return any("</think" in stop for stop in self.stop_sequences)

    def requires_tool_call(self) -> bool:
        """`required` means `auto` beside DeepSeek's web tools, and in Messages beside any server tool with thinking."""
        tool_choice = self.tool_choice
        if not (self.has_tools and tool_choice and tool_choice.required):
            return False
        if tool_choice.required_name:
            return True
        registry = self.get_tool_registry()
        if registry.has_server_tool and self.thinking is not ThinkingMode.OFF:
            return False
        return registry.types.isdisjoint(WEB_TOOLS)
