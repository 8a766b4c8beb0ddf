"""Lays out one time window as stacked bars. Positions are percentages, so the SVG fits any width without scaling."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from finish_guard.observability.status.history import TimeWindow
from finish_guard.observability.summary.descriptions import OUTCOME_LABELS
from finish_guard.observability.summary.outcomes import Outcome

_GAP_FRACTION = 0.22  # The space between two bars, as a fraction of a bucket's width.
_MIN_HEIGHT_PERCENT = 1.2  # Keeps one error among a million requests visible.


class BarSegment(NamedTuple):
    outcome: Outcome
    request_count: int
    y: float
    height: float


class Bar(NamedTuple):
    age_seconds: int
    x: float
    segments: list[BarSegment]


@dataclass(frozen=True)
class Chart:
    y_max: int
    bar_width: float
    bars: list[Bar]


def build_chart(buckets: list[Counter[Outcome]], window: TimeWindow) -> Chart:
    y_max = _round_up_axis(max(outcomes.total() for outcomes in buckets))
    bucket_width = 100 / window.bucket_count
    bars = [
        Bar(
            (window.bucket_count - 1 - index) * window.bucket_seconds,
            (index + _GAP_FRACTION / 2) * bucket_width,
            list(_stack_segments(outcomes, y_max)),
        )
        for index, outcomes in enumerate(buckets)
        if outcomes
    ]
    return Chart(y_max, (1 - _GAP_FRACTION) * bucket_width, bars)


def _stack_segments(outcomes: Counter[Outcome], y_max: int) -> Iterator[BarSegment]:
    """Puts the rare outcomes at the bottom, where their heights can be compared between bars."""
    y = 100.0
    for outcome in reversed(OUTCOME_LABELS):
        if request_count := outcomes[outcome]:
            height = max(100 * request_count / y_max, _MIN_HEIGHT_PERCENT)
            y -= height
            yield BarSegment(outcome, request_count, y, height)


def _round_up_axis(max_count: int) -> int:
    """Returns an even round number of at least `max_count`, so that the middle tick is an integer."""
    candidates = (mantissa * 10**exponent for exponent in count() for mantissa in (2, 4, 6, 8, 10, 12, 16))
    return int(next(candidate for candidate in candidates if candidate >= max_count))
