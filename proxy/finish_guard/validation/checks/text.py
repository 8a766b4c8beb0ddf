"""Checks that the text is not empty, and that it is JSON in JSON mode."""

from collections.abc import Iterator

from msgspec import Raw
from msgspec.json import Decoder

from finish_guard.models.completion import Choice, FinishKind, is_blank
from finish_guard.models.json_decode import ParseError, decode_model_json
from finish_guard.models.request import RequestParams
from finish_guard.validation.checks.base import IncrementalCheck, Violation

_MAX_WHITESPACE_BYTES = 2000
_WHITESPACE_VIOLATION = Violation(
    "blank_run", f"the JSON ended in {_MAX_WHITESPACE_BYTES} whitespace characters and was cancelled"
)
_ANY_JSON = Decoder(Raw)


def requires_text(choice: Choice) -> bool:
    if choice.tool_calls or choice.has_refusal or choice.has_other_output:
        return False
    # A pause needs no text, a truncation reaches the checks only if allowed, and a missing tool call has its own check.
    return all(finish_kind in (FinishKind.STOP, FinishKind.UNKNOWN) for finish_kind in choice.finish_reasons.values())


def requires_json(params: RequestParams, choice: Choice) -> bool:
    if not params.json_mode or choice.tool_calls or choice.has_refusal:
        return False
    return not {FinishKind.TOOL_CALLS, FinishKind.PAUSED} & set(choice.finish_reasons.values())


def check_empty_output(params: RequestParams, choice: Choice) -> Iterator[Violation]:
    if not is_blank(choice.text) or not requires_text(choice):
        return
    if not choice.reasoning:
        if not params.stop_sequences and not params.ends_in_prefix():
            yield Violation("no_text", "the answer has no text")
    elif not params.stops_after_thinking and not params.ends_in_prefix():
        hint = "; one of the stop strings may have fired early" if params.stop_sequences else ""
        yield Violation("no_text", f"the answer has reasoning but no text{hint}")


def check_json(params: RequestParams, choice: Choice) -> Iterator[Violation]:
    if not requires_json(params, choice):
        return
    try:
        document = decode_model_json(_ANY_JSON, choice.text)
    except ParseError as error:
        hint = "; one of the stop strings may have cut it" if params.stop_sequences else ""
        yield Violation("not_json", f"JSON was asked for and the text does not parse ({error}){hint}")
    else:
        if params.requires_json_object and memoryview(document)[0] not in b"{[":
            yield Violation("json_scalar", "a JSON object was requested and the text is a single value")


def is_complete_json(text: bytearray) -> bool:
    """Whether `text` is a JSON object, array or string. Unlike a number, these do not parse when truncated."""
    try:
        return memoryview(decode_model_json(_ANY_JSON, text))[0] in b'{["'
    except ParseError:
        return False


def create_whitespace_run_check(params: RequestParams) -> IncrementalCheck | None:
    """In JSON mode, a model can generate whitespace until it reaches `max_tokens`."""
    return (
        (lambda _, choice: _WHITESPACE_VIOLATION if _ends_in_whitespace_run(choice.text) else None)
        if params.json_mode
        else None
    )


def create_whitespace_only_check(params: RequestParams) -> IncrementalCheck | None:
    if not params.json_mode:
        return None
    return lambda _, choice: (
        _WHITESPACE_VIOLATION if len(choice.text) >= _MAX_WHITESPACE_BYTES and choice.text.isspace() else None
    )


def _ends_in_whitespace_run(text: bytearray) -> bool:
    return text[-1:].isspace() and len(text) >= _MAX_WHITESPACE_BYTES and text[-_MAX_WHITESPACE_BYTES:].isspace()
