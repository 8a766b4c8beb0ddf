"""Checks that the request allows each tool call, and that a client can execute it."""

import re
from collections.abc import Collection, Iterator

from msgspec import Raw, Struct
from msgspec.json import Decoder

from finish_guard.models.completion import UNNAMED_TOOL, Choice, FinishKind, ToolCall, is_blank
from finish_guard.models.json_decode import ParseError, decode_model_json
from finish_guard.models.request import RequestParams
from finish_guard.validation.checks.base import Violation
from finish_guard.validation.checks.text import is_complete_json

_MAX_DECODED_ARGUMENT_BYTES = 500_000  # Decoding the keys of larger arguments would block the event loop.
_PATCH_OPENING = b"*** Begin Patch"
_TRUNCATED_PATCH = Violation("cut_call", "contains a patch with no closing line")
_INDENTED_CLOSING = re.compile(rb'(?:\n|\\n)[ \t]+\*\*\* End Patch(?:\\n|[\s"}])*\Z')


class _AnyObject(Struct):
    """Decoding into it proves that a document is an object, and builds nothing."""


_OBJECT = Decoder(_AnyObject)
_KEYS = Decoder(dict[str, Raw])


def validate_tool_call(params: RequestParams, tool_call: ToolCall) -> Violation | None:
    """Returns the first of `cut_call`, `bad_arguments`, `unknown_tool` and `missing_arguments` that applies.

    The schema workers check the rest: the tool's schema, and the required keys of oversized arguments.
    """
    if _is_truncated_patch(tool_call):
        return _TRUNCATED_PATCH
    return next(_iter_violations(params, tool_call, len(tool_call.arguments) <= _MAX_DECODED_ARGUMENT_BYTES), None)


def check_tool_calls_present(_: RequestParams, choice: Choice) -> Iterator[Violation]:
    if not choice.tool_calls and FinishKind.TOOL_CALLS in choice.finish_reasons.values():
        yield Violation("no_call", "the finish reason announces tool calls, but there are none")


def check_tool_call_ids(_: RequestParams, choice: Choice) -> Iterator[Violation]:
    seen_ids = set[str]()
    for position, tool_call in enumerate(choice.tool_calls.values(), 1):
        if not tool_call.id or tool_call.id in seen_ids:
            problem = "repeats the id of an earlier call" if tool_call.id else "has no id"
            yield Violation("call_id", f"{format_tool_call_position(position, choice)} {problem}")
        if tool_call.type == "function" and not tool_call.name:
            yield Violation("call_id", f"{format_tool_call_position(position, choice)} has no name")
        seen_ids.add(tool_call.id)


def check_truncated_patch(_: RequestParams, choice: Choice) -> Iterator[Violation]:
    for position, tool_call in enumerate(choice.tool_calls.values(), 1):
        if _is_truncated_patch(tool_call):
            yield _TRUNCATED_PATCH._replace(
                description=f"{format_tool_call_position(position, choice)} {_TRUNCATED_PATCH.description}"
            )


def check_tool_arguments(params: RequestParams, choice: Choice) -> Iterator[Violation]:
    check_keys = bool(choice.tool_calls) and not has_oversized_arguments(params, choice)
    for position, tool_call in enumerate(choice.tool_calls.values(), 1):
        for violation in _iter_violations(params, tool_call, check_keys):
            yield violation._replace(
                description=f"{format_tool_call_position(position, choice)} {violation.description}"
            )


def check_tool_choice(params: RequestParams, choice: Choice) -> Iterator[Violation]:
    tool_choice = params.tool_choice
    if tool_choice is None or not params.has_tools:
        return
    names_per_call = [
        {tool_call.name or tool_call.type, tool_call.type, tool_call.namespace}
        for tool_call in choice.tool_calls.values()
    ]
    if tool_choice.allowed_names is not None and not all(names & tool_choice.allowed_names for names in names_per_call):
        yield Violation("tool_choice", "a tool was called that tool_choice does not allow")
    if not params.requires_tool_call() or choice.has_refusal:
        return
    hint = "Send the request again, or ask for the call in the prompt too."
    called_names = choice.server_tool_names.union(*names_per_call)
    if not called_names:
        yield Violation("tool_choice", "tool_choice requires a call, and none was made", hint)
    elif (
        tool_choice.required_name
        and tool_choice.required_name not in called_names
        and (UNNAMED_TOOL not in called_names or params.get_tool_registry().find_tool(tool_choice.required_name))
    ):
        yield Violation("tool_choice", "the tool that tool_choice names was not called", hint)


def format_tool_call_position(position: int, choice: Choice) -> str:
    return f"tool call {position} of {len(choice.tool_calls)}"


def get_arguments(tool_call: ToolCall) -> bytes:
    return b"{}" if is_blank(tool_call.arguments) else bytes(tool_call.arguments)


def has_oversized_arguments(params: RequestParams, choice: Choice) -> bool:
    """If True, the required keys are checked by a `SchemaCheck` in a worker process."""
    return (
        sum(len(tool_call.arguments) for tool_call in choice.tool_calls.values()) * params.choice_count
        > _MAX_DECODED_ARGUMENT_BYTES
    )


def _iter_violations(params: RequestParams, tool_call: ToolCall, check_keys: bool) -> Iterator[Violation]:
    argument_keys: Collection[str] | None = None
    if tool_call.type == "function":
        try:
            if check_keys:
                argument_keys = decode_model_json(_KEYS, get_arguments(tool_call))
            else:
                decode_model_json(_OBJECT, get_arguments(tool_call))
        except ParseError:
            yield Violation("bad_arguments", "has arguments that are not a JSON object")
    registry = params.get_tool_registry()
    if tool_call.type not in registry.types and not registry.is_partial:
        yield Violation("unknown_tool", "is of a type that the request did not declare")
    elif (tool := registry.find_tool(tool_call.name, tool_call.namespace)) is None:
        if (not registry.is_partial) if tool_call.name else tool_call.type == "function":
            yield Violation("unknown_tool", "names a function that the request did not declare")
    elif argument_keys is not None and not all(key in argument_keys for key in tool.required):
        description = (
            "lacks an argument that its tool requires"
            if argument_keys
            else "has no arguments, but its tool requires some"
        )
        yield Violation("missing_arguments", description)


def _is_truncated_patch(tool_call: ToolCall) -> bool:
    """A patch is free text, so truncation leaves no invalid JSON. Inside JSON arguments, its newlines are escaped."""
    if tool_call.name != "apply_patch":
        return False
    patch = tool_call.arguments
    if _PATCH_OPENING not in patch:
        # If truncation precedes the patch, DeepSeek's parser returns the partial JSON that would have contained it.
        start = patch[:100].strip()
        is_partial_json = start == b"{}" or (start.startswith(b"{") and not is_complete_json(patch))
        return tool_call.type == "custom" and (is_partial_json or _PATCH_OPENING.startswith(start))
    has_closing_line = (
        b"\n*** End Patch" in patch or rb"\n*** End Patch" in patch or _INDENTED_CLOSING.search(patch[-100:])
    )
    return not has_closing_line
