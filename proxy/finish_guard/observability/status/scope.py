"""The data from which notices are built, for one app or for all apps, and the notice type."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from finish_guard.observability.prices import Prices
from finish_guard.observability.status.activity import PendingRequest, RecentActivity
from finish_guard.observability.status.history import RequestHistory, TimeWindow
from finish_guard.observability.summary.advice import Recommendation
from finish_guard.observability.summary.counts import UNNAMED_APP, RequestCounts
from finish_guard.observability.summary.usage_report import UsageReport

MIN_ALARM_REQUESTS = 3  # Fewer requests neither raise an alarm nor clear it.
MAX_ALARM_AGE_SECONDS = 120  # A problem whose last occurrence is older is reported in the past tense.
_MAX_NAMED_APPS = 3


@dataclass(frozen=True)
class Notice:
    level: Literal["alarm", "warning", "summary", "past"]
    title: str
    detail: str
    recommendations: Sequence[Recommendation] = ()


@dataclass(frozen=True)
class StatusScope:
    app: str | None  # None for all apps.
    activity: RecentActivity
    pending_requests: Sequence[PendingRequest]
    report: UsageReport  # For the selected time window.
    last_minute_report: UsageReport
    window_start: float
    now: float


def build_scopes(
    history: RequestHistory, window: TimeWindow, prices: Prices
) -> tuple[StatusScope, dict[str, StatusScope]]:
    """Returns the scope of all apps, and the scope of each app that has a request in `window` or in progress."""
    total = StatusScope(
        None,
        history.total_activity,
        list(history.pending_requests.values()),
        UsageReport(history.get_total_counts(window), prices),
        UsageReport(history.sum_last_minute(), prices),
        history.get_window_start(window),
        history.clock(),
    )
    pending_by_app = defaultdict[str, list[PendingRequest]](list)
    for request in total.pending_requests:
        pending_by_app[request.app].append(request)
    empty_report = UsageReport(RequestCounts(), prices)
    return total, {
        app: StatusScope(
            app,
            history.activity_by_app.get(app) or RecentActivity(),
            pending_by_app[app],
            total.report.apps.get(app, empty_report),
            total.last_minute_report.apps.get(app, empty_report),
            total.window_start,
            total.now,
        )
        for app in sorted({*total.report.apps, *pending_by_app})
    }


def build_empty_scope(app: str, total: StatusScope) -> StatusScope:
    empty_report = UsageReport(RequestCounts(), {})
    return StatusScope(app, RecentActivity(), (), empty_report, empty_report, total.window_start, total.now)


def format_source(apps: Iterable[str]) -> str:
    """Returns a phrase such as " from web and billing", the most frequent app first, or "" if no app has a name."""
    names = [name for name, _ in Counter(apps).most_common()]
    if names in ([], [UNNAMED_APP]):
        return ""
    if len(names) > _MAX_NAMED_APPS:
        return f" from {', '.join(names[: _MAX_NAMED_APPS - 1])} and {len(names) - _MAX_NAMED_APPS + 1} other apps"
    if len(names) > 1:
        return f" from {', '.join(names[:-1])} and {names[-1]}"
    return f" from {names[0]}"
