"""Groups and prices request counts: what was spent, wasted and lost, by app and by error."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Literal

from finish_guard.observability.prices import Cost, Prices, compute_cost, sum_costs
from finish_guard.observability.summary.counts import CountKey, QueueMeasure, RequestCounts, TokenCategory
from finish_guard.observability.summary.outcomes import FAILURE_OUTCOMES, LOST_OUTCOMES, ErrorKey, Outcome, is_transient

AppOrder = Literal["waste", "lost"]


class UsageReport:
    """Covers all requests in `counts`. The part of one app, or of one error, is a `UsageReport` too.

    A request that the client's SDK sent several times is counted once, with the outcome of the last time.
    """

    def __init__(self, counts: RequestCounts, prices: Prices) -> None:
        self._unmerged_counts = counts
        self._prices = prices
        self.counts = replace(counts, requests=_merge_resends(counts))
        self.outcomes: Counter[Outcome] = self.counts.count_by_outcome()
        self.request_count = self.outcomes.total()
        self.resend_count = sum(counts.requests.values()) - self.request_count
        self.lost_count = self.counts.count_requests(LOST_OUTCOMES)
        self.error_count = sum(counts.errors.values())  # Each attempt of a request can add one.
        self.would_retry_count = sum(count for key, count in self.counts.requests.items() if key.would_retry)
        self.correction_count, self.successful_correction_count = self.count_further_attempts(("correct",))

    @property
    def is_at_risk(self) -> bool:
        """Whether `enforce = true` would lose requests. An error that most requests have is likely to recur."""
        return bool(self.outcomes["would_refuse"]) or self.outcomes["would_retry"] > self.request_count / 2

    @property
    def queued_count(self) -> int:
        """The number of requests that waited for the concurrency limit or were rate limited."""
        return self.queueing["requests"]

    @cached_property
    def queueing(self) -> Counter[QueueMeasure]:
        return _sum_by_name(self.counts.queueing)

    @cached_property
    def adaptations(self) -> Counter[str]:
        return _sum_by_name(self.counts.adaptations)

    @cached_property
    def spent(self) -> Cost:
        return self._compute_cost("used", "wasted", "would_retry", "monitored")

    @cached_property
    def wasted(self) -> Cost:
        """The cost of discarded completions, and of prompts that were sent again for a continuation."""
        return self._compute_cost("wasted")

    @cached_property
    def monitored_cost(self) -> Cost:
        """The cost of the unusable completions that `enforce = false` delivered."""
        return self._compute_cost("would_retry", "monitored")

    @cached_property
    def error_cost(self) -> Cost:
        return sum_costs([self.wasted, self.monitored_cost])

    @cached_property
    def enforcement_cost(self) -> Cost:
        """The cost of one more attempt for each request that would get one.

        An interrupted attempt costs less than the next one would, so the app's average cost is the lower bound.
        """
        if len(self.apps) > 1:
            return sum_costs(app.enforcement_cost for app in self.apps.values())
        average_cost = self.spent.scale(self.would_retry_count / max(self.request_count, 1))
        return max(self._compute_cost("would_retry"), average_cost)

    @cached_property
    def apps(self) -> dict[str, UsageReport]:
        """The report of each app, in descending order of wasted money."""
        groups = sorted(self._unmerged_counts.group_by_app().items())
        return _sort_apps({name: UsageReport(counts, self._prices) for name, counts in groups}, "waste")

    @cached_property
    def errors(self) -> dict[ErrorKey, UsageReport]:
        """The report of each error, in descending order of wasted money, then of lost requests."""
        groups = sorted(self.counts.group_by_error().items())
        reports = [(error_key, UsageReport(counts, self._prices)) for error_key, counts in groups]
        return dict(sorted(reports, key=lambda item: _get_error_sort_key(item[1]), reverse=True))

    def sort_apps(self, order: AppOrder) -> dict[str, UsageReport]:
        return _sort_apps(self.apps, order)

    def count_further_attempts(self, steps: Collection[str]) -> tuple[int, int]:
        """Returns the number of attempts whose step is in `steps`, and the number of those that succeeded."""
        results = Counter[bool]()
        for (_, _, step, is_success), count in self.counts.further_attempts.items():
            if step in steps:
                results[is_success] += count
        return results.total(), results[True]

    def _compute_cost(self, *categories: TokenCategory) -> Cost:
        token_counts = (
            (models, kind, count)
            for (_, _, category, models, kind), count in self.counts.tokens.items()
            if category in categories
        )
        return compute_cost(token_counts, self._prices)


def _merge_resends(counts: RequestCounts) -> dict[CountKey, int]:
    """Removes one lost request of an app for each of its resends, because a resend replaces such a request.

    No field links the two, so the errors that an SDK most probably resends are removed first.
    """
    requests = defaultdict[CountKey, int](int)
    resends_by_app = Counter[str]()
    for key, count in counts.requests.items():
        if key.is_resend:
            resends_by_app[key.app] += count
            requests[key._replace(is_resend=False)] += count
        else:
            requests[key] += count
    if not resends_by_app:
        return requests

    for key in sorted(counts.iter_keys(FAILURE_OUTCOMES), key=_get_resend_sort_key):
        replaced_count = min(counts.requests[key], resends_by_app[key.app])
        resends_by_app[key.app] -= replaced_count
        requests[key._replace(is_resend=False)] -= replaced_count
    return {key: count for key, count in requests.items() if count}


def _get_resend_sort_key(key: CountKey) -> tuple[bool, ...]:
    is_timeout = key.outcome == "abandoned"
    return not is_transient(key.error_key), not is_timeout, key.outcome != "failed", key.is_resend


def _sum_by_name[T](counter: dict[tuple[str, ErrorKey, T], int]) -> Counter[T]:
    totals = Counter[T]()
    for (_, _, name), count in counter.items():
        totals[name] += count
    return totals


def _sort_apps(apps: dict[str, UsageReport], order: AppOrder) -> dict[str, UsageReport]:
    def get_sort_key(name: str) -> tuple[float, ...]:
        app = apps[name]
        waste = (app.error_cost.money, app.error_cost.tokens)
        if order == "lost":
            return app.lost_count, *waste, app.error_count, app.request_count
        return *waste, app.lost_count, app.error_count, app.request_count

    return {name: apps[name] for name in sorted(apps, key=get_sort_key, reverse=True)}


def _get_error_sort_key(report: UsageReport) -> tuple[float, ...]:
    visible_count = report.request_count - report.outcomes["recovered"] - report.outcomes["turned_away"]
    return report.error_cost.money, report.lost_count, visible_count, report.error_cost.tokens, report.error_count
