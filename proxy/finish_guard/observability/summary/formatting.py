"""Formats outcomes, errors, counts, costs and durations for a summary."""

from collections import Counter
from datetime import UTC, datetime
from math import isclose

from finish_guard.models.records import HTTP_ERROR
from finish_guard.observability.prices import Cost
from finish_guard.observability.summary.descriptions import OUTCOME_LABELS
from finish_guard.observability.summary.outcomes import ErrorKey, Outcome

_COUNT_SUFFIXES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
_SUFFIX_ROUNDING_FACTOR = 0.9995  # From this fraction of a unit, three significant digits round up to the unit.


def format_outcome(outcome: Outcome) -> str:
    return OUTCOME_LABELS[outcome].title.lower()


def format_outcome_counts(counts: Counter[Outcome]) -> str:
    outcomes = (outcome for outcome in OUTCOME_LABELS if counts[outcome])
    return ", ".join(f"{format_count(counts[outcome])} {format_outcome(outcome)}" for outcome in outcomes)


def format_error_key(error_key: ErrorKey) -> str:
    if not error_key.detail:
        return error_key.code
    if error_key.code == HTTP_ERROR:
        return error_key.detail
    return f"{error_key.code} ({error_key.detail})"


def format_usage(cost: Cost) -> str:
    text = format_quantity(cost.tokens, "token")
    if cost.is_priced:
        text += f", costing {format_cost(cost.money)}"
        if cost.unpriced_tokens:
            text += f" without the {format_count(cost.unpriced_tokens)} that have no price"
    return text


def format_cost_percent(part: Cost, total: Cost) -> str:
    """Compares money if every token in `total` has a price, and otherwise tokens."""
    if total.money and not total.unpriced_tokens:
        return format_percent(part.money, total.money)
    return format_percent(part.tokens, total.tokens)


def format_cost(money: float) -> str:
    """The result has no currency sign, because `[prices]` names no currency."""
    if 0 < money < 0.0001:
        return "<0.0001"
    return f"{money:,.4f}" if 0 < money < 0.1 else f"{money:,.2f}"


def format_timestamp(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="seconds")


def format_count(count: float, exact_below: int = 100_000) -> str:
    if count >= exact_below:
        for unit, suffix in _COUNT_SUFFIXES:
            if count >= unit * _SUFFIX_ROUNDING_FACTOR:
                return f"{count / unit:.3g}{suffix}"
    return f"{count:,.0f}"


def format_percent(part: float, total: float) -> str:
    """Returns 0% only if `part` is zero, and 100% only if it equals `total`."""
    if not part:
        return "0%"
    if isclose(part, total):
        return "100%"
    percent = 100 * part / total
    if percent < 0.1:
        return "<0.1%"
    if 99.9 < percent < 100:
        return ">99.9%"
    return f"{percent:.1f}%"


def format_duration(seconds: float) -> str:
    if seconds >= 2 * 86400:
        return f"{seconds // 86400:.0f} d"
    if seconds >= 3600:
        return f"{seconds // 3600:.0f} h"
    if seconds >= 60:
        return f"{seconds // 60:.0f} min"
    return f"{max(seconds, 0):.0f} s"


def format_quantity(count: int, noun: str) -> str:
    suffix = "" if count == 1 else "s"
    return f"{format_count(count)} {noun}{suffix}"
