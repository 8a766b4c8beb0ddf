"""A delta that repeats all of the preceding text, and valid completions that resemble it."""

from itertools import accumulate

import pytest

from finish_guard.simulator import mock_completion
from tests.offline import validate_offline
from tests.validation.all_dialects import format_verdict

DIALECTS = ("chat", "fim", "messages", "responses")
SENTENCE = "Yeast ferments the sugar in the flour, and the gluten traps the gas. "
WORDS = [f"{word} " for word in SENTENCE.split()]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_delta_that_repeats_all_text_is_rejected_and_not_forwarded(dialect):
    result = validate_offline(mock_completion([*WORDS, SENTENCE, "Then bake it."]), dialect, stream=True)

    assert format_verdict(result.verdict) == "malformed_response/started_over"
    assert SENTENCE.encode() not in result.sent_bytes


@pytest.mark.parametrize("dialect", DIALECTS)
def test_cumulative_deltas_are_rejected(dialect):
    result = validate_offline(mock_completion(list(accumulate(WORDS))), dialect, stream=True)

    assert format_verdict(result.verdict) == "malformed_response/started_over"


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    "deltas",
    [
        pytest.param([*WORDS, *WORDS], id="repeated-word-by-word"),
        pytest.param([SENTENCE, SENTENCE], id="repeated-in-large-deltas"),
        pytest.param([SENTENCE[:30], SENTENCE[30:], SENTENCE], id="repeated-in-uneven-deltas"),
        pytest.param([f"{line}\n" for line in accumulate(WORDS)], id="growing-lines"),
        pytest.param(["| 0 | 0 | 0 | 0 | 1 |\n" * count for count in range(1, 8)], id="rows-in-growing-deltas"),
        pytest.param([SENTENCE] * 6, id="equal-deltas"),
        pytest.param([*["-" * 8] * 8, "-" * 64, "\nTitle"], id="row-of-dashes"),
        pytest.param([*["| 0 | 0 |\n"] * 6, "| 0 | 0 |\n" * 6], id="equal-rows"),
        pytest.param(["Very ", "well. ", "Very well. "], id="short-repetition"),
        pytest.param([*WORDS, SENTENCE.upper()], id="other-text-of-equal-length"),
    ],
)
def test_repetitive_completion_passes(dialect, deltas):
    assert validate_offline(mock_completion(deltas), dialect, stream=True).code == "complete"
