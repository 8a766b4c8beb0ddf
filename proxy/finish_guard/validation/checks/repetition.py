"""Detects repetition loops. A finished completion is never rejected for one, because a prompt can request it."""

import re

from finish_guard.models.completion import Choice
from finish_guard.models.request import RequestParams
from finish_guard.validation.checks.base import IncrementalCheck, Violation

# A text is in a loop when under a tenth of the 12-character strings in its last 8,000 characters are distinct.
_WINDOW_CHARS = 8000
_NGRAM_CHARS = 12
_MAX_LOOP_DISTINCT_RATIO = 0.1
# DeepSeek's long loops exceed `_MAX_LOOP_DISTINCT_RATIO`. So do repetitive tables, so this only changes the hint.
_MAX_SUSPECT_DISTINCT_RATIO = 0.25
_MIN_TRUNCATED_LOOP_CHARS = 1000
_SAMPLE_COUNT = 16
_CHECK_INTERVAL_BYTES = 4096
_NUMBERING = re.compile(r"\n[ #*]{0,8}(?:[A-Za-z]{1,10} )?\d{1,6}[.):]\s")  # A loop may number its iterations.


def ends_in_repetition(choice: Choice) -> bool:
    """Whether the last generated output is a repetition loop."""
    return _is_loop(_get_last_output(choice), _MIN_TRUNCATED_LOOP_CHARS, _MAX_LOOP_DISTINCT_RATIO)


def is_repetition_suspected(choice: Choice) -> bool:
    return _is_loop(_get_last_output(choice), _MIN_TRUNCATED_LOOP_CHARS, _MAX_SUSPECT_DISTINCT_RATIO)


def create_repetition_check(_: RequestParams) -> IncrementalCheck:
    next_check_lengths: dict[int, int] = {}  # By choice index, the reasoning length at which to check again.

    def check_choice(index: int, choice: Choice) -> Violation | None:
        length = choice.trimmed_reasoning_bytes + len(choice.reasoning)
        is_reasoning = not (choice.text or choice.tool_calls or choice.finish_reasons)
        if not is_reasoning or length < next_check_lengths.get(index, _WINDOW_CHARS):
            return None
        next_check_lengths[index] = length + _CHECK_INTERVAL_BYTES
        return Violation("repetition") if _is_loop(choice.reasoning, _WINDOW_CHARS, _MAX_LOOP_DISTINCT_RATIO) else None

    return check_choice


def _get_last_output(choice: Choice) -> bytearray:
    last_call = next(reversed(choice.tool_calls.values()), None)
    return (last_call and last_call.arguments) or choice.text or choice.reasoning


def _is_loop(utf8: bytearray, min_chars: int, max_distinct_ratio: float) -> bool:
    window = utf8[-4 * _WINDOW_CHARS :].decode(errors="ignore")[-_WINDOW_CHARS:]
    if len(window) < min_chars:
        return False
    window = _NUMBERING.sub("\n", window)
    ngram_count = len(window) - _NGRAM_CHARS
    if ngram_count < _SAMPLE_COUNT:
        return False
    # The mean of 1/count over a few n-grams estimates the distinct ratio. Normal text exits after four or five.
    estimate = 0.0
    for offset in range(0, ngram_count, ngram_count // _SAMPLE_COUNT):
        estimate += 1 / window.count(window[offset : offset + _NGRAM_CHARS]) / _SAMPLE_COUNT
        if estimate > 2.5 * max_distinct_ratio:
            return False
    return (
        len({window[offset : offset + _NGRAM_CHARS] for offset in range(ngram_count)})
        < ngram_count * max_distinct_ratio
    )
