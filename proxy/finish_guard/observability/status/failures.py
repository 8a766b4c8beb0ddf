"""Detects that the requests of all apps, or of one app, are failing, and names the most common error."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from finish_guard.observability.status.scope import (
    MAX_ALARM_AGE_SECONDS,
    MIN_ALARM_REQUESTS,
    Notice,
    StatusScope,
    format_source,
)
from finish_guard.observability.summary.advice import Advisor
from finish_guard.observability.summary.descriptions import describe_error
from finish_guard.observability.summary.formatting import format_count, format_duration, format_quantity
from finish_guard.observability.summary.outcomes import FAILURE_OUTCOMES, ErrorKey

_MIN_ALARM_FAILURE_RATE = 0.25
# Consecutive successes clear an alarm when their probability at the last minute's failure rate is at most this.
_MAX_CHANCE_PROBABILITY = 0.05


@dataclass(frozen=True)
class FailureAlarm:
    scope: StatusScope
    apps: Sequence[str]  # The apps whose requests fail, the one with the most failures first.
    errors: Counter[ErrorKey]
    sample: str  # The requests that were counted, such as "The last 3 requests".
    age_seconds: float  # The time since the last failure.
    is_only_app_alarm: bool = False  # The requests of all apps together raise no alarm.

    @property
    def main_error(self) -> ErrorKey:
        return self.errors.most_common(1)[0][0]


def find_failure_alarms(scope: StatusScope, app_scopes: Sequence[StatusScope]) -> list[FailureAlarm]:
    """Returns one alarm for an error that several of `app_scopes` share, and one for each app with another error."""
    total_alarm = _check_failures(scope, app_scopes)
    app_alarms = [alarm for app_scope in app_scopes if (alarm := _check_failures(app_scope, [app_scope]))]
    app_alarms.sort(key=lambda alarm: alarm.errors.total(), reverse=True)
    if total_alarm is None:
        return [replace(alarm, is_only_app_alarm=True) for alarm in app_alarms]
    if len(total_alarm.apps) == 1 and app_alarms:
        return app_alarms
    return [total_alarm, *(alarm for alarm in app_alarms if alarm.main_error != total_alarm.main_error)]


def build_failure_notice(alarm: FailureAlarm, advisor: Advisor) -> Notice:
    is_current = alarm.age_seconds < MAX_ALARM_AGE_SECONDS
    title = f"Requests{format_source(alarm.apps)} {'are' if is_current else 'were'} failing"
    detail = f"{alarm.sample} got no usable completion"
    error_key = alarm.main_error
    error_count = alarm.errors[error_key]
    reason = describe_error(error_key)
    if error_count == alarm.errors.total():
        title += f": {reason}"
    elif error_count > alarm.errors.total() / 2:
        title += f", most because {reason}"
        detail += f", {format_count(error_count)} for that reason"
    else:
        title += f", for {len(alarm.errors)} reasons"
        detail += f". The most common reason, for {format_count(error_count)} of them: {reason}"
    detail += f". The last failure was {format_duration(alarm.age_seconds)} ago."

    error_report = alarm.scope.report.errors.get(error_key)
    recommendations = advisor.build_error_finding(error_key, error_report).recommendations if error_report else ()
    is_past = alarm.is_only_app_alarm and not is_current
    return Notice("past" if is_past else "alarm", title, detail, recommendations)


def _check_failures(scope: StatusScope, app_scopes: Sequence[StatusScope]) -> FailureAlarm | None:
    """Raises an alarm for a high failure rate in the last minute, or for consecutive failures at any request rate."""
    activity = scope.activity
    if activity.last_failure_at is None or activity.last_failure_at < scope.window_start:
        return None
    age_seconds = scope.now - activity.last_failure_at
    report = scope.last_minute_report
    errors = _count_last_minute_errors(scope)
    request_count = report.request_count - report.outcomes["unchecked"] - report.outcomes["turned_away"]
    if _is_failure_rate_high(errors.total(), request_count, activity.consecutive_successes):
        errors_by_app = {app_scope.app: _count_last_minute_errors(app_scope) for app_scope in app_scopes}
        sample = f"{format_count(errors.total())} of {format_quantity(request_count, 'request')} in the last minute"
    elif activity.consecutive_failures.total() >= MIN_ALARM_REQUESTS:
        errors = activity.consecutive_failures
        errors_by_app = {app_scope.app: app_scope.activity.consecutive_failures for app_scope in app_scopes}
        sample = f"The last {format_quantity(errors.total(), 'request')}"
    else:
        return None
    return FailureAlarm(scope, _list_affected_apps(errors, errors_by_app), errors, sample, age_seconds)


def _count_last_minute_errors(scope: StatusScope) -> Counter[ErrorKey]:
    errors = Counter[ErrorKey]()
    counts = scope.last_minute_report.counts
    for key in counts.iter_keys(FAILURE_OUTCOMES):
        errors[key.error_key] += counts.requests[key]
    return errors


def _list_affected_apps(errors: Counter[ErrorKey], errors_by_app: Mapping[str | None, Counter[ErrorKey]]) -> list[str]:
    """If one error causes most of `errors`, the title names it, so only the apps with that error are returned."""
    [(main_error, main_count)] = errors.most_common(1)
    named_errors = [main_error] if main_count > errors.total() / 2 else list(errors)
    failure_counts = Counter[str]()
    for app, app_errors in errors_by_app.items():
        if app:
            failure_counts[app] = sum(app_errors[error_key] for error_key in named_errors)
    return [app for app, failure_count in failure_counts.most_common() if failure_count]


def _is_failure_rate_high(failure_count: int, request_count: int, consecutive_successes: int) -> bool:
    if failure_count < max(MIN_ALARM_REQUESTS, _MIN_ALARM_FAILURE_RATE * request_count):
        return False
    if consecutive_successes < MIN_ALARM_REQUESTS:
        return True
    return (1 - failure_count / request_count) ** consecutive_successes > _MAX_CHANCE_PROBABILITY
