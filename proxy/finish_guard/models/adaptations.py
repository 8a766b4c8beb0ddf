"""The names of the adaptations, as they appear in `policy.adaptations`, the response header and the log."""

from typing import Literal, get_args

AdaptationName = Literal[
    "json_schema", "thinking_off", "tool_choice_auto", "missing_reasoning", "developer_role",
    "json_keyword", "strict_tools", "empty_tool_calls", "output_format", "max_completion_tokens",
]  # fmt: skip

# As `max_tokens`, thinking would spend `max_completion_tokens`, and requests that succeed now would be truncated.
DEFAULT_ADAPTATIONS: tuple[AdaptationName, ...] = tuple(
    name for name in get_args(AdaptationName) if name != "max_completion_tokens"
)
