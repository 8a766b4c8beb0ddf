"""Builds the prompt that tells the model why its output was rejected. The client never receives it."""

from dataclasses import dataclass

from msgspec import Raw
from msgspec.json import Decoder

from finish_guard.models.completion import Choice, ToolCall
from finish_guard.models.errors import ErrorDetail
from finish_guard.models.json_decode import decode_or_default
from finish_guard.models.request import WEB_TOOLS, RequestParams
from finish_guard.retry.schema_hint import build_schema_hint
from finish_guard.validation.checks.tool_calls import get_arguments, validate_tool_call

_JSON_INSTRUCTION = "Give the whole answer again, as valid JSON in the form that was asked for, with nothing around it."
_CONFIDENTIALITY_INSTRUCTION = "Do not mention this note."
_CORRECTED_CODES = ("empty_output", "invalid_json", "schema_mismatch", "invalid_tool_call", "leaked_markup")
URL_READER_TOOL = "deepseek_read_url"
# The rejected message is included only for these causes. The upstream rejects malformed arguments in the history, and
# leaked markup in the history causes further leaks.
_INCLUDED_TOOL_CALL_CAUSES = ("unknown_tool", "missing_arguments", "tool_schema")
_INCLUDED_TEXT_CAUSES = ("not_json", "json_scalar", "response_schema", "required_pattern")
_MAX_INCLUDED_BYTES = 32 * 1024  # The included message is billed again, as prompt tokens.
_MAX_LISTED_COUNT = 8
_KEYS = Decoder(dict[str, Raw])


@dataclass(frozen=True, slots=True)
class Correction:
    """The messages to append: `rejected_message`, if set, then `prompt` as each tool result or as a user message."""

    prompt: str
    rejected_message: Choice | None = None


def build_correction(
    params: RequestParams, error: ErrorDetail, choice: Choice, required_pattern: str = ""
) -> Correction | None:
    """Returns None if no message can be appended, or if `error` was not caused by the model's output."""
    if not _is_correctable(params, error):
        return None
    if error.cause == "response_schema" and params.schema:
        schema_hint = build_schema_hint(params.schema, error.schema_path)
        if schema_hint:  # The rejected JSON is omitted, because a model tends to copy it.
            return Correction(f"Write your answer as JSON. {schema_hint} {_CONFIDENTIALITY_INSTRUCTION}")
    tool_calls = list(choice.tool_calls.values()) if _allows_tool_calls(params) else []
    hints = [hint for tool_call in tool_calls[:_MAX_LISTED_COUNT] if (hint := _build_hint(params, tool_call))]
    sentences = [
        f"Your last reply could not be used: {error.description or error.spec.description}.",
        *hints,
        _choose_instruction(params, error, required_pattern),
        _CONFIDENTIALITY_INSTRUCTION,
    ]
    return Correction(" ".join(sentences), choice if _should_include_message(params, error, choice) else None)


def _is_correctable(params: RequestParams, error: ErrorDetail) -> bool:
    if error.code not in _CORRECTED_CODES or error.is_suspicion or params.choice_count > 1 or params.ends_in_prefix():
        return False
    # `deepseek_read_url` reads only the URLs in the last user message, so an appended message would hide them.
    if not params.get_tool_registry().types.isdisjoint(WEB_TOOLS):
        return False
    # A finish reason alone does not prove that the model attempted a tool call.
    return error.cause != "no_call" or params.requires_tool_call()


def _allows_tool_calls(params: RequestParams) -> bool:
    return params.has_tools and not (params.tool_choice and params.tool_choice.allowed_names == frozenset())


def _choose_instruction(params: RequestParams, error: ErrorDetail, required_pattern: str) -> str:
    if error.cause == "required_pattern":
        return f"Give the whole answer again, to its end. It must match this regular expression: `{required_pattern}`."
    if error.code == "invalid_tool_call":
        return f"Nothing was run. {_choose_tool_call_instruction(params)}"
    if error.code == "leaked_markup":
        return "Give the answer again, without internal tags or control tokens."
    if error.code == "empty_output" and not params.json_mode:
        # An empty turn is often intended, and a finished model must not be prompted to act twice.
        return "There may be nothing more to do. If so, repeat no action, and just give your final answer."
    return _JSON_INSTRUCTION


def _choose_tool_call_instruction(params: RequestParams) -> str:
    """Returns an instruction that is consistent with the request's `tool_choice`."""
    if not _allows_tool_calls(params):
        answer_format = _JSON_INSTRUCTION if params.json_mode else "Answer in plain text, from what you already have."
        return f"No tool can be called in this reply. {answer_format}"
    if params.tool_choice and params.tool_choice.required_name:
        return f"Call `{params.tool_choice.required_name}` as a real tool call, with valid arguments."
    instruction = "Make each call that you need as a real tool call, with valid arguments."
    if params.tool_choice and params.tool_choice.allowed_names:
        names = ", ".join(f"`{name}`" for name in sorted(params.tool_choice.allowed_names))
        return f"Only these tools can be called in this reply: {names}. {instruction}"
    return instruction


def _build_hint(params: RequestParams, tool_call: ToolCall) -> str | None:
    violation = validate_tool_call(params, tool_call)
    if violation is None:
        return None
    name = tool_call.name[:128]
    if violation.cause == "unknown_tool":
        return f"No tool is declared as `{name}`; use the exact name of one that you have."
    tool = params.get_tool_registry().find_tool(tool_call.name, tool_call.namespace)
    if violation.cause == "missing_arguments" and tool:
        arguments = decode_or_default({}, _KEYS, get_arguments(tool_call))
        missing = [f"`{key}`" for key in tool.required if key not in arguments]
        return f"`{name}` also needs {', '.join(missing[:_MAX_LISTED_COUNT])}."
    return None


def _should_include_message(params: RequestParams, error: ErrorDetail, choice: Choice) -> bool:
    tool_calls = choice.tool_calls.values()
    size = (
        choice.trimmed_reasoning_bytes
        + len(choice.reasoning)
        + len(choice.text)
        + sum(tool_call.get_memory_usage() for tool_call in tool_calls)
    )
    if size > _MAX_INCLUDED_BYTES or choice.server_tool_names or choice.has_other_output:
        return False
    if not tool_calls:
        return error.cause in _INCLUDED_TEXT_CAUSES
    causes = {violation.cause for tool_call in tool_calls if (violation := validate_tool_call(params, tool_call))}
    are_functions = all(tool_call.type == "function" and tool_call.name for tool_call in tool_calls)
    return _allows_tool_calls(params) and are_functions and {error.cause, *causes} <= set(_INCLUDED_TOOL_CALL_CAUSES)
