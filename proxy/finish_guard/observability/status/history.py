"""Keeps request counts in three time windows, the requests in progress, and the latest requests with an error."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from finish_guard.models.records import AttemptRecord, RequestRecord
from finish_guard.observability.status.activity import PendingRequest, RecentActivity
from finish_guard.observability.summary.counts import CountKey, LabelLimiter, RequestCounts
from finish_guard.observability.summary.outcomes import CLEAN_OUTCOMES

MAX_FAILED_REQUESTS = 10_000
MAX_APPS = 200  # In the longest window.
MAX_MODELS = 20  # In the longest window. The tokens of further models are counted as unpriced.

_GATEWAY_HEADERS = (b"x-forwarded-for", b"x-forwarded-proto", b"x-real-ip", b"forwarded", b"via")


@dataclass(frozen=True)
class TimeWindow:
    name: str
    title: str
    bucket_seconds: int  # A multiple of `_INTERVAL_SECONDS`.
    bucket_count: int

    @property
    def seconds(self) -> int:
        return self.bucket_seconds * self.bucket_count

    def get_bucket_range(self, now: float) -> range:
        last_index = int(now // self.bucket_seconds)
        return range(last_index - self.bucket_count + 1, last_index + 1)


_INTERVAL_SECONDS = 5
WINDOWS = (
    TimeWindow("5m", "5 minutes", _INTERVAL_SECONDS, 60),
    TimeWindow("1h", "hour", 60, 60),
    TimeWindow("24h", "24 hours", 1800, 48),
)


@dataclass(frozen=True, slots=True)
class FailedRequest:
    timestamp: float
    count_key: CountKey
    request: RequestRecord


class RequestHistory:
    """A request updates only the current interval's counts, which are merged into the windows when it ends."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self.started_at = clock()
        self.failed_requests = deque[FailedRequest](maxlen=MAX_FAILED_REQUESTS)  # The latest is first.
        self.pending_requests: dict[int, PendingRequest] = {}  # By `id(record)`, because request ids can repeat.
        self.total_activity = RecentActivity()
        self.activity_by_app = defaultdict[str, RecentActivity](RecentActivity)
        self._labels = LabelLimiter(MAX_APPS, MAX_MODELS)
        self._buckets: dict[TimeWindow, dict[int, RequestCounts]] = {window: {} for window in WINDOWS}
        self._totals = {window: RequestCounts() for window in WINDOWS}  # The running sum of each window's buckets.
        self._interval_index = int(self.started_at // _INTERVAL_SECONDS)
        self._interval_counts = RequestCounts()

    def on_request_start(self, request: RequestRecord, body: bytes, headers: Mapping[bytes, bytes]) -> None:
        has_gateway = not headers.keys().isdisjoint(_GATEWAY_HEADERS)
        app = self._labels.get_app_label(request.client)
        self.pending_requests[id(request)] = PendingRequest(request, app, has_gateway)

    def on_attempt_end(self, request: RequestRecord, attempt: AttemptRecord) -> None:
        """Does nothing, because the fate of an attempt's tokens is known only when its request ends."""

    def on_request_end(self, request: RequestRecord) -> None:
        pending_request = self.pending_requests.pop(id(request), None)
        now = self.clock()
        if now // _INTERVAL_SECONDS != self._interval_index:
            self._flush_interval(now)
        count_key = self._interval_counts.record_request(request, self._labels)
        if request.dialect:
            has_gateway = pending_request is not None and pending_request.has_gateway
            for activity in (self.total_activity, self.activity_by_app[count_key.app]):
                activity.record_request(request, count_key, has_gateway, now)
        if count_key.outcome not in CLEAN_OUTCOMES:
            self.failed_requests.appendleft(FailedRequest(now, count_key, request))

    def get_total_counts(self, window: TimeWindow) -> RequestCounts:
        self._flush_interval(self.clock())
        return self._totals[window]

    def get_bucket_counts(self, window: TimeWindow) -> list[RequestCounts]:
        """Returns the counts of each bucket, the oldest first. The last bucket is incomplete."""
        now = self.clock()
        self._flush_interval(now)
        return [self._buckets[window].get(index) or RequestCounts() for index in window.get_bucket_range(now)]

    def sum_last_minute(self) -> RequestCounts:
        counts = RequestCounts()
        for bucket in self.get_bucket_counts(WINDOWS[0])[-60 // _INTERVAL_SECONDS :]:
            counts.merge_counts(bucket)
        return counts

    def get_window_start(self, window: TimeWindow) -> float:
        return window.get_bucket_range(self.clock())[0] * window.bucket_seconds

    def _flush_interval(self, now: float) -> None:
        for window, buckets in self._buckets.items():
            total = self._totals[window]
            bucket_index = self._interval_index * _INTERVAL_SECONDS // window.bucket_seconds
            buckets.setdefault(bucket_index, RequestCounts()).merge_counts(self._interval_counts)
            total.merge_counts(self._interval_counts)
            current_range = window.get_bucket_range(now)
            expired_indexes = [index for index in buckets if index not in current_range]
            for index in expired_indexes:
                total.merge_counts(buckets.pop(index), multiplier=-1)
            if expired_indexes and window is WINDOWS[-1]:
                self._retain_apps(total)
        self._interval_index = int(now // _INTERVAL_SECONDS)
        self._interval_counts = RequestCounts()

    def _retain_apps(self, counts: RequestCounts) -> None:
        """Removes the labels and the activity of every app that has no request in `counts`."""
        self._labels.retain_labels(counts)
        for app in self.activity_by_app.keys() - counts.group_by_app().keys():
            del self.activity_by_app[app]
