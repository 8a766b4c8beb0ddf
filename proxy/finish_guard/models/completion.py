"""The data that a parser collects from a response, independent of its transport and of validation."""

from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any

from msgspec import Struct

from finish_guard.models.errors import ErrorDetail
from finish_guard.models.json_decode import ParseError

_MAX_CHOICE_COUNT = 1024  # The incremental checks iterate over all choices.
_MAX_PART_COUNT = 4096  # The limit on tool calls, blocks or items in one choice.
PART_OVERHEAD_BYTES = 400  # The memory of the Python objects and dict entry of one choice or tool call.
UNNAMED_TOOL = "?"  # The placeholder for a server tool whose name was not reported.
_BLANK_CHARACTERS = "\u200b\u200c\u200d\u2060\ufeff" + "".join(filter(str.isspace, map(chr, range(0x3001))))


class FinishKind(IntEnum):
    """The meaning of a finish reason. If a completion has several, the greatest value applies."""

    STOP = auto()
    PAUSED = auto()  # The server paused the turn, so no text is required.
    TOOL_CALLS = auto()
    QUEUED = auto()
    ABORTED = auto()
    NO_CAPACITY = auto()
    REPETITION = auto()  # the server stopped a repetition loop
    LENGTH = auto()
    CONTEXT = auto()
    UNKNOWN = auto()
    FILTERED = auto()


@dataclass(slots=True)
class ToolCall:
    id: str = ""
    type: str = "function"
    name: str = ""
    arguments: bytearray = field(default_factory=bytearray)  # JSON for a function, free text for a custom tool
    namespace: str = ""

    def get_memory_usage(self) -> int:
        return (
            PART_OVERHEAD_BYTES
            + len(self.id)
            + len(self.type)
            + len(self.name)
            + len(self.namespace)
            + len(self.arguments)
        )


@dataclass(slots=True)
class Choice:
    # UTF-8, because a list of one-token strings takes fifteen times the memory.
    text: bytearray = field(default_factory=bytearray)
    reasoning: bytearray = field(default_factory=bytearray)
    trimmed_reasoning_bytes: int = 0  # The length of the discarded start of `reasoning`.
    tool_calls: dict[int, ToolCall] = field(default_factory=dict)
    server_tool_names: set[str] = field(default_factory=set)  # The tools that the upstream executed.
    has_citations: bool = False
    has_refusal: bool = False
    has_other_output: bool = False  # An image, audio, or a block of an unknown type.
    finish_reasons: dict[str, FinishKind] = field(default_factory=dict)  # Keyed by the `finish_reason` string.

    @property
    def has_sources(self) -> bool:
        return self.has_citations or bool(self.server_tool_names)


class TokenUsage(Struct, frozen=True):
    prompt: int | None = None
    completion: int | None = None  # includes reasoning
    reasoning: int | None = None
    cache_hit: int | None = None
    cache_miss: int | None = None
    safety: int | None = None  # Included in `completion`, but not counted against `max_tokens`.


@dataclass(slots=True)
class Completion:
    choices: dict[int, Choice] = field(default_factory=dict)
    id: str = ""
    created: int = 0
    model: str = ""
    system_fingerprint: str = ""
    usage: dict[str, Any] | None = None  # The `usage` object, with the dialect's field names.
    token_usage: TokenUsage = field(default_factory=TokenUsage)
    is_terminated: bool = False  # The end marker, or the complete non-streaming body, was received.
    error: ErrorDetail | None = None  # The first transport or protocol error.
    # Memory other than text and reasoning. Parsers update it, so that `get_memory_usage` need not iterate over tool
    # calls.
    overhead_bytes: int = 0

    def get_or_create_choice(self, index: int = 0) -> Choice:
        if index not in self.choices:
            if index and len(self.choices) >= _MAX_CHOICE_COUNT:
                raise ParseError("it has too many choices")
            self.choices[index] = Choice()
            self.overhead_bytes += 2 * PART_OVERHEAD_BYTES
        return self.choices[index]

    def has_output(self) -> bool:
        return any(choice.text or choice.reasoning or choice.tool_calls for choice in self.choices.values())

    def get_progress_snapshot(self) -> list[tuple[object, ...]]:
        """Returns a value that changes when a choice grows or receives its first finish reason."""
        return [
            (
                len(choice.text),
                len(choice.reasoning),
                [len(tool_call.arguments) for tool_call in choice.tool_calls.values()],
                bool(choice.finish_reasons),
            )
            for choice in self.choices.values()
        ]

    def get_memory_usage(self) -> int:
        """Returns the bytes of memory that the completion and its parser use."""
        size = self.overhead_bytes + len(self.id) + len(self.model) + len(self.system_fingerprint)
        for choice in self.choices.values():
            size += len(choice.text) + len(choice.reasoning)
        return size

    def add_tool_call(self, choice: Choice, key: int, tool_call: ToolCall) -> ToolCall:
        check_part_count(len(choice.tool_calls) + 1)
        choice.tool_calls[key] = tool_call
        self.overhead_bytes += tool_call.get_memory_usage()
        return tool_call

    def add_server_tool(self, choice: Choice, name: str) -> None:
        if name not in choice.server_tool_names:
            check_part_count(len(choice.server_tool_names) + 1)
            choice.server_tool_names.add(name)
            self.overhead_bytes += PART_OVERHEAD_BYTES + len(name)

    def set_error(self, error: ErrorDetail) -> None:
        self.error = self.error or error

    def get_effective_finish_reason(self, accepted: frozenset[str] = frozenset()) -> tuple[FinishKind, str] | None:
        """Returns the greatest `FinishKind` and its finish reason. Unknown reasons in `accepted` count as `STOP`."""
        return max(
            (
                (FinishKind.STOP if finish_kind is FinishKind.UNKNOWN and reason in accepted else finish_kind, reason)
                for choice in self.choices.values()
                for reason, finish_kind in choice.finish_reasons.items()
            ),
            default=None,
        )


def check_part_count(count: int) -> None:
    if count > _MAX_PART_COUNT:
        raise ParseError("it has too many calls, blocks or items")


def is_blank(text: bytearray) -> bool:
    if text and 32 < text[0] < 127:
        return False
    return not text[:200].decode(errors="ignore").strip(_BLANK_CHARACTERS) and not text.decode().strip().strip(
        _BLANK_CHARACTERS
    )
