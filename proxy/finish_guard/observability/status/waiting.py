"""Describes what the requests in progress are waiting for: a silent upstream, a queue or a slow completion."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median
from time import monotonic

from finish_guard.models.records import ConcurrencyByUpstream, ConcurrencyUsage, RequestRecord
from finish_guard.observability.status.activity import PendingRequest
from finish_guard.observability.status.scope import MIN_ALARM_REQUESTS, Notice, StatusScope, format_source
from finish_guard.observability.summary.advice import Recommendation
from finish_guard.observability.summary.formatting import format_count, format_duration, format_quantity
from finish_guard.settings import Settings

MIN_SILENCE_SECONDS = 30  # Longer than DeepSeek's keep-alive interval, and than 16 KB of a live stream.
MIN_OVERDUE_SECONDS = 5
_OVERDUE_FACTOR = 2  # The multiple of a recent request's duration after which a request is overdue.
_MAX_LISTED_LIMITS = 3

_PHASE_DESCRIPTIONS = {
    "proxy_queue": "in this proxy’s concurrency queue",
    "retry_delay": "waiting for a retry",
    "upstream_silent": "with no data from the upstream yet",
    "upstream_queue": "in the upstream’s queue",
    "generating": "being generated",
}
_NON_STREAMING_DESCRIPTION = "queued or being generated at the upstream"
_SILENCE_ADVICE = "Check the upstream’s status and the network route to it. If this continues, add a fallback."
_UPSTREAM_QUEUE_ADVICE = "The upstream accepted these requests and sends keep-alives until it has capacity for them."


def describe_pending_requests(requests: Sequence[PendingRequest]) -> str:
    """Returns a sentence with the number of `requests` in each phase, and the longest wait in each."""
    now = monotonic()
    clauses = [
        f"{format_count(len(group))} {description}, the longest for {format_duration(now - group[0].record.started_at)}"
        for description, group in _group_by_phase(requests).items()
    ]
    return f"In progress: {'; '.join(clauses)}." if clauses else ""


def build_silence_notices(scope: StatusScope, app_scopes: Sequence[StatusScope]) -> list[Notice]:
    """Returns one notice if the upstream is silent for all of `scope`, and otherwise one for each affected app."""
    if notice := _check_silence(scope):
        return [notice]
    return [notice for app_scope in app_scopes if (notice := _check_silence(app_scope))]


def build_queue_notice(scope: StatusScope, concurrency: ConcurrencyByUpstream, settings: Settings) -> Notice | None:
    queued_requests = [request for request in scope.pending_requests if request.record.queued_at is not None]
    if not queued_requests:
        return None
    limiters = [
        (name, limiter) for name, limiters in concurrency.items() for limiter in limiters if limiter.queue_depth
    ]
    limiters.sort(key=lambda item: item[1].queue_depth, reverse=True)
    configured_limits = {config.max_concurrency for config in (settings.upstream, *settings.fallbacks)}
    sentences = []
    advice = []
    for name, limiter in limiters[:_MAX_LISTED_LIMITS]:
        is_configured = limiter.limit in configured_limits
        source = "The setting max_concurrency" if is_configured else f"The upstream ({name})"
        sentences.append(f"{source} allows {format_quantity(limiter.limit, 'concurrent request')} for {limiter.model}.")
        advice.append(_get_limit_advice(limiter, is_configured))
    sentences.append("Each queued request starts when another one ends.")
    return Notice(
        "warning",
        f"The concurrency limit is delaying {_format_requests(queued_requests)}",
        " ".join(sentences),
        [Recommendation(text) for text in dict.fromkeys(advice)],
    )


def build_overdue_notice(scope: StatusScope) -> Notice | None:
    """Reports the largest group of requests that take much longer than any recent successful request."""
    overdue_seconds = max(MIN_OVERDUE_SECONDS, _OVERDUE_FACTOR * max(scope.activity.success_durations, default=0))
    now = monotonic()
    overdue_requests = [
        request
        for request in scope.pending_requests
        if request.record.queued_at is None and now - request.record.started_at >= overdue_seconds
    ]
    if not overdue_requests:
        return None
    description, requests = max(_group_by_phase(overdue_requests).items(), key=lambda item: len(item[1]))
    title = f"{_format_requests(requests)} {'is' if len(requests) == 1 else 'are'}"
    if description == _PHASE_DESCRIPTIONS["upstream_queue"]:
        return Notice("warning", f"{title} {description}", _UPSTREAM_QUEUE_ADVICE)
    detail = f"Each started more than {format_duration(overdue_seconds)} ago."
    return Notice("warning", f"{title} still in progress", detail)


def get_silence_seconds(scope: StatusScope) -> float:
    """Returns the time since any request in `scope` received data from an upstream, or infinity if none has."""
    receive_times = [scope.activity.last_received_at]
    for request in scope.pending_requests:
        receive_times += [attempt.last_received_at for attempt in request.record.attempts]
    return monotonic() - max(filter(None, receive_times), default=-math.inf)


def _check_silence(scope: StatusScope) -> Notice | None:
    if len(scope.pending_requests) < MIN_ALARM_REQUESTS or get_silence_seconds(scope) < MIN_SILENCE_SECONDS:
        return None
    median_seconds = median(scope.activity.success_durations or [0])
    silent_requests = [request for request in scope.pending_requests if _is_silent(request.record, median_seconds)]
    if len(silent_requests) < MIN_ALARM_REQUESTS:
        return None
    silence_durations = [_get_attempt_silence_seconds(request.record) for request in silent_requests]
    title = "The upstream is not responding"
    if scope.app and (source := format_source([scope.app])):
        title += f" to requests{source}"
    detail = (
        f"{_format_requests(silent_requests)} have received nothing, not even a keep-alive,"
        f" for {format_duration(min(silence_durations))} or more."
    )
    return Notice("alarm", title, detail, [Recommendation(_SILENCE_ADVICE)])


def _is_silent(record: RequestRecord, median_seconds: float) -> bool:
    if record.wait_phase in (None, "proxy_queue", "retry_delay"):
        return False
    min_seconds: float = MIN_SILENCE_SECONDS
    if not record.stream and record.wait_phase == "upstream_silent":
        # Many hosts send no byte of a non-streaming response until generation has finished.
        min_seconds = max(min_seconds, _OVERDUE_FACTOR * median_seconds)
    return _get_attempt_silence_seconds(record) >= min_seconds


def _get_attempt_silence_seconds(record: RequestRecord) -> float:
    attempt = record.attempts[-1]
    return monotonic() - (attempt.last_received_at or attempt.started_at)


def _group_by_phase(requests: Iterable[PendingRequest]) -> dict[str, list[PendingRequest]]:
    """The keys are descriptions of the phases. Each list keeps the order of `requests`."""
    groups = defaultdict[str, list[PendingRequest]](list)
    for request in requests:
        phase = request.record.wait_phase or "upstream_silent"
        if phase == "generating" and not request.record.stream:
            groups[_NON_STREAMING_DESCRIPTION].append(request)
        else:
            groups[_PHASE_DESCRIPTIONS[phase]].append(request)
    return groups


def _format_requests(requests: Sequence[PendingRequest]) -> str:
    return format_quantity(len(requests), "request") + format_source(request.app for request in requests)


def _get_limit_advice(limiter: ConcurrencyUsage, is_configured: bool) -> str:
    if is_configured:
        return "Raise max_concurrency if the upstream accepts more concurrent requests."
    if limiter.is_low_balance:
        return "Top up the account: the upstream says that a low balance causes this limit."
    return "Check the account’s balance, because DeepSeek lowers the limit on a low balance. Or add a fallback."
