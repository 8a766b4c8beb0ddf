"""Detects a tool call that is written as text instead of in `tool_calls`, which would stop an agent early.

A preview or a summary of a call looks the same, so only DeepSeek's own markup is proof.
"""

from collections.abc import Iterator

from finish_guard.models.completion import Choice, is_blank
from finish_guard.models.request import RequestParams
from finish_guard.validation.checks import markup
from finish_guard.validation.checks.base import Violation
from finish_guard.validation.checks.inline_call_parser import find_inline_tool_call, find_tool_call_fragment
from finish_guard.validation.checks.markdown import MarkdownSpans
from finish_guard.validation.checks.text import requires_text

_MAX_CALL_BYTES = 256 * 1024
_CALL_IN_REASONING = Violation("call_in_reasoning", "the reasoning ends in a call, but no call was made")


def check_tool_call_in_text(params: RequestParams, choice: Choice) -> Iterator[Violation]:
    if (
        params.has_tools
        and not choice.tool_calls
        and not params.json_mode
        and _ends_in_inline_tool_call(params, choice.text)
    ):
        yield Violation(
            "call_in_text", "the text ends in a call to a declared tool, but no call was made", is_suspicion=True
        )


def check_tool_call_in_reasoning(params: RequestParams, choice: Choice) -> Iterator[Violation]:
    if not params.has_tools or not requires_text(choice):
        return
    tail = choice.reasoning[-200:].rstrip()
    # Models reason in JSON, and draft their text. Neither is a lost call when text follows.
    if not is_blank(choice.text) and (not tail.endswith(b">") or tail[tail.rfind(b"<") :] in choice.text):
        return
    if markup.ends_in_tool_markup(choice.reasoning):
        yield _CALL_IN_REASONING
    elif _ends_in_inline_tool_call(params, choice.reasoning):
        yield _CALL_IN_REASONING._replace(is_suspicion=True)


def _ends_in_inline_tool_call(params: RequestParams, text: bytearray) -> bool:
    if (
        params.tool_choice and params.tool_choice.allowed_names == frozenset()
    ):  # `tool_choice: none`, so no call can be lost
        return False
    if not text[-200:].rstrip().endswith((b">", b"}", b"]", b")")):
        return False
    tail = bytes(text[-_MAX_CALL_BYTES:]).strip()
    offset = find_inline_tool_call(tail, params.get_tool_registry())
    if offset is None and not params.ends_in_prefix():
        # The start of the call may be in the prefix.
        offset = find_tool_call_fragment(tail, params.get_tool_registry())
    return offset is not None and not MarkdownSpans(tail).is_quoted(offset)
