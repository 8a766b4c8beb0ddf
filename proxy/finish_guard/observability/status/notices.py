"""Selects and orders the notices at the top of the status page. The first notice is the headline."""

from collections.abc import Sequence

from finish_guard.models.records import CLIENT_LEFT, ConcurrencyByUpstream
from finish_guard.observability.status.failures import build_failure_notice, find_failure_alarms
from finish_guard.observability.status.history import RequestHistory, TimeWindow
from finish_guard.observability.status.idle_timeout import build_idle_timeout_notice, find_idle_timeout_alarm
from finish_guard.observability.status.scope import Notice, StatusScope
from finish_guard.observability.status.waiting import build_overdue_notice, build_queue_notice, build_silence_notices
from finish_guard.observability.summary.advice import Advisor
from finish_guard.observability.summary.formatting import format_duration, format_quantity
from finish_guard.observability.summary.outcomes import TRUNCATED_CODE
from finish_guard.observability.summary.usage_report import UsageReport
from finish_guard.settings import Settings

MAX_NOTICES = 5
_LEVEL_ORDER = ("alarm", "warning", "summary", "past")


def build_notices(
    scope: StatusScope,
    app_scopes: Sequence[StatusScope],
    advisor: Advisor,
    concurrency: ConcurrencyByUpstream,
    settings: Settings,
) -> list[Notice]:
    """`app_scopes` has one item for each app in `scope`. Returns at least one notice."""
    silence_notices = build_silence_notices(scope, app_scopes)
    candidates = [
        *silence_notices,
        *_build_failure_notices(scope, app_scopes, advisor, settings),
        build_queue_notice(scope, concurrency, settings),
        None if silence_notices else build_overdue_notice(scope),
    ]
    notices = [notice for notice in candidates if notice]
    if all(notice.level == "past" for notice in notices):
        notices.append(_build_summary_notice(scope))
    notices.sort(key=lambda notice: _LEVEL_ORDER.index(notice.level))
    return notices[:MAX_NOTICES]


def format_period(history: RequestHistory, window: TimeWindow) -> str:
    if history.started_at > history.get_window_start(window):
        return f"since this process started {format_duration(history.clock() - history.started_at)} ago"
    return f"in the last {window.title}"


def _build_failure_notices(
    scope: StatusScope, app_scopes: Sequence[StatusScope], advisor: Advisor, settings: Settings
) -> list[Notice]:
    failure_alarms = find_failure_alarms(scope, app_scopes)
    timeout_alarm = find_idle_timeout_alarm(scope, settings.timeouts)
    if timeout_alarm is None:
        return [build_failure_notice(alarm, advisor) for alarm in failure_alarms]
    timeout_notice = build_idle_timeout_notice(timeout_alarm, settings.timeouts, scope.now)
    if not timeout_alarm.is_upstream_active or timeout_notice.level == "past":
        return [*(build_failure_notice(alarm, advisor) for alarm in failure_alarms), timeout_notice]
    # The timeout explains the disconnects, so an alarm about them would only blame the client.
    other_alarms = [alarm for alarm in failure_alarms if alarm.main_error.code != CLIENT_LEFT]
    return [timeout_notice, *(build_failure_notice(alarm, advisor) for alarm in other_alarms)]


def _build_summary_notice(scope: StatusScope) -> Notice:
    if not scope.report.request_count:
        return Notice("summary", "No requests have ended", "")
    title = ", ".join(_list_notable_outcomes(scope.report)[:2]) or "No bad completions"
    last_failure_at = scope.activity.last_failure_at
    if last_failure_at is None or last_failure_at < scope.window_start:
        return Notice("summary", title, "")
    return Notice("summary", title, f"The last failure was {format_duration(scope.now - last_failure_at)} ago.")


def _list_notable_outcomes(report: UsageReport) -> list[str]:
    """Returns a phrase for each outcome that involves an error, the most serious first."""
    outcomes = report.outcomes
    is_only_truncation = all(key.error_key.code == TRUNCATED_CODE for key in report.counts.iter_keys(["allowed"]))
    phrases = [
        (outcomes["refused"], "bad completion", "rejected"),
        (outcomes["failed"], "request", "failed"),
        (outcomes["abandoned"], "request", "abandoned"),
        (outcomes["would_refuse"], "completion", "would have been rejected"),
        (outcomes["would_retry"], "completion", "would have been retried"),
        (outcomes["would_hand_over"], "bad completion", "would have been allowed"),
        (outcomes["allowed"], "truncated completion" if is_only_truncation else "bad completion", "allowed"),
        (outcomes["recovered"], "request", "recovered"),
    ]
    return [f"{format_quantity(count, noun)} {predicate}" for count, noun, predicate in phrases if count]
