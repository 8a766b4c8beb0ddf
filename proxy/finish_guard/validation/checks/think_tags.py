"""Checks for leaked think tags. A think block before the text passes, because some hosts send reasoning that way."""

import re
from collections.abc import Iterator

from finish_guard.models.completion import Choice, is_blank
from finish_guard.models.request import RequestParams
from finish_guard.validation.checks.base import Violation
from finish_guard.validation.checks.markdown import follows_word
from finish_guard.validation.checks.markers import LESS_THAN, find_unquoted_markers
from finish_guard.validation.checks.text import requires_text

_CLOSING_TAG = re.compile(rb"</think>")
_OPENING_TAG = re.compile(rb"\s{0,200}<((?:\w{1,12}[:_-])?(?:think|thinking|thoughts?|reasoning))>")
_SENTENCE_CONTINUATION = re.compile(rb" [a-z]")  # as in "<think> opens the reasoning"


def check_think_tags(params: RequestParams, choice: Choice) -> Iterator[Violation]:
    text = choice.text
    if LESS_THAN not in text:
        return
    unmatched_tag = next(find_unquoted_markers(text, _CLOSING_TAG, (b"</think>",), params.json_mode), None)
    if unmatched_tag and text.find(b"<think>", 0, unmatched_tag.start()) >= 0:
        unmatched_tag = None
    if tag_name := _get_sole_block_name(choice, unmatched_tag):
        tag_request = re.compile(re.escape(tag_name) + rb"(?:>|\W{1,3}tag)")
        if (
            requires_text(choice)
            and not params.stops_after_thinking
            and not tag_request.search(params.get_prompt_text().without_tools)
        ):
            yield Violation("think_tag", "the text is only a think block, with no answer after it")
    elif unmatched_tag and not _ends_inline_reasoning(params, choice, unmatched_tag):
        yield Violation("think_tag", "the text contains a closing think tag with no opening tag", is_suspicion=True)


def _get_sole_block_name(choice: Choice, unmatched_tag: re.Match[bytes] | None) -> bytes | None:
    """Returns the tag name if the text is one think block with nothing after it."""
    text = choice.text
    if opening_tag := _OPENING_TAG.match(text):
        _, closing_tag, remainder = text.partition(b"</%b>" % opening_tag[1])
        if closing_tag:
            is_sole_block = is_blank(remainder)
        else:
            is_sole_block = not _SENTENCE_CONTINUATION.match(text, opening_tag.end())
        return bytes(opening_tag[1]) if is_sole_block else None
    # Where the chat template opens the block, the text has only the closing tag.
    if not unmatched_tag or choice.reasoning or follows_word(text, unmatched_tag.start()):
        return None
    return b"think" if is_blank(text[unmatched_tag.end() :]) else None


def _ends_inline_reasoning(params: RequestParams, choice: Choice, closing_tag: re.Match[bytes]) -> bool:
    """A host with no reasoning field puts whitespace between the reasoning and the tag. A prompt may ask for it too."""
    if choice.reasoning:
        return False
    reasoning = choice.text[: closing_tag.start()]
    return (reasoning[-1:].isspace() and not reasoning.isspace()) or b"think>" in params.get_prompt_text().with_tools
