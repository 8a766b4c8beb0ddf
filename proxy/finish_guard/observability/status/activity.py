"""Tracks the completion requests that are in progress, and the results of the latest ones."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

from finish_guard.models.records import RequestRecord
from finish_guard.observability.summary.counts import CountKey
from finish_guard.observability.summary.outcomes import FAILURE_OUTCOMES, ErrorKey

_MAX_DURATIONS = 100
_MAX_DISCONNECTS = 50


@dataclass(frozen=True, slots=True)
class PendingRequest:
    record: RequestRecord
    app: str
    has_gateway: bool  # The request has a header that a gateway adds, such as x-forwarded-for.


class Disconnect(NamedTuple):
    """A non-streaming request whose client disconnected before the proxy had sent the response headers."""

    timestamp: float
    request_seconds: float
    app: str
    has_gateway: bool


class RecentActivity:
    """Excludes passthrough requests, because a successful GET /models does not show that completions succeed."""

    def __init__(self) -> None:
        self.success_durations = deque[float](maxlen=_MAX_DURATIONS)
        self.disconnects = deque[Disconnect](maxlen=_MAX_DISCONNECTS)
        self.consecutive_successes = 0
        self.consecutive_failures = Counter[ErrorKey]()
        self.last_failure_at: float | None = None
        self.last_received_at: float | None = None  # The maximum `AttemptRecord.last_received_at`.

    def record_request(self, request: RequestRecord, count_key: CountKey, has_gateway: bool, now: float) -> None:
        for attempt in request.attempts:
            if attempt.last_received_at is not None:
                self.last_received_at = max(attempt.last_received_at, self.last_received_at or 0)
        if count_key.outcome not in FAILURE_OUTCOMES:
            self.consecutive_successes += 1
            self.consecutive_failures.clear()
            self.success_durations.append(request.seconds)
            return
        self.consecutive_successes = 0
        self.last_failure_at = now
        if not request.client_retry_count:  # A resent request was already counted when it first failed.
            self.consecutive_failures[count_key.error_key] += 1
        if request.disconnect_phase and request.status is None and not request.stream:
            self.disconnects.append(Disconnect(now, request.seconds, count_key.app, has_gateway))
