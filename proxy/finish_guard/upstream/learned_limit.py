"""Estimates how many concurrent requests an upstream accepts from this process.

A 429 lowers the limit to the other requests in flight, which is this process's share of the account. While requests
wait, a probe raises it. Each probe that causes no 429 doubles the next increase, and each one that does doubles the
delay before the next. Probes are timed, because a 429 arrives long before the 200 of a non-streaming request.
"""

import random

_MIN_PROBE_DELAY_SECONDS = 0.1
_MAX_PROBE_DELAY_SECONDS = 60
_MAX_BLOCKED_PROBE_DELAY_SECONDS = 4  # At a limit of 0, only a probe can start a request.
MAX_PAUSE_SECONDS = 60  # For the other requests. The rejected request waits for the whole `Retry-After`.
_PROBE_DELAY_PER_PAUSE = 10  # A rejected probe can cause a pause, so pauses take about a tenth of the time at most.
_MAX_REJECTION_LATENCY_SECONDS = 0.5  # A longer one is due to a burst, and does not predict that of a probe.
_DURATION_SMOOTHING_FACTOR = 0.1


class LearnedLimit:
    """Exists from the first 429 on. All times are in seconds."""

    def __init__(self, value: int) -> None:
        self.value = value  # 0 while the upstream rejects even a single request.
        self.paused_until = 0.0
        self.next_probe_at = 0.0
        self._stated_limit: int | None = None
        self._increase = 0  # By the latest probe, or 0 if a 429 has followed it.
        self._probe_delay = 0.0
        self._rejection_latency = 0.0
        self._mean_duration: float | None = None

    def record_duration(self, duration: float) -> None:
        """For a request that the upstream accepted."""
        if self._mean_duration is None:
            self._mean_duration = duration
        self._mean_duration += (duration - self._mean_duration) * _DURATION_SMOOTHING_FACTOR

    def record_rejection(
        self, now: float, *, latency: float, peer_count: int, stated_limit: int | None, retry_after: float
    ) -> None:
        """`peer_count` is the number of other requests that the upstream may have counted against this one."""
        self._stated_limit = stated_limit
        self._rejection_latency = min(latency, _MAX_REJECTION_LATENCY_SECONDS)
        self.value = min(self.value, peer_count)
        if stated_limit is not None:
            self.value = min(self.value, stated_limit)
        pause = min(retry_after, MAX_PAUSE_SECONDS)
        if pause:
            self.paused_until = max(self.paused_until, now + pause)
        if pause >= _MIN_PROBE_DELAY_SECONDS:  # The pause replaces the delay before a probe.
            self.value = max(self.value, 1)

        if now >= self.next_probe_at:  # No probe is pending, so this 429 starts a new backoff.
            self._probe_delay = max(_MIN_PROBE_DELAY_SECONDS, pause)
            self._schedule_probe(now, pause)
        elif self._increase:
            self._probe_delay *= 2
            self._schedule_probe(now, pause)
        elif self.value == 0:
            self.next_probe_at = min(self.next_probe_at, now + _MAX_BLOCKED_PROBE_DELAY_SECONDS)
        self._increase = 0

    def probe_if_due(self, now: float) -> None:
        """Call it only while the whole limit is in use and another request wants to start."""
        if now < self.next_probe_at:
            return
        if self._increase:
            self._probe_delay = _MIN_PROBE_DELAY_SECONDS
        self._increase = self._get_next_increase()
        self.value += self._increase
        self.next_probe_at = now + max(_MIN_PROBE_DELAY_SECONDS, 2 * self._rejection_latency)

    def _get_next_increase(self) -> int:
        increase = max(1, min(2 * self._increase, self.value))
        if self._stated_limit is None or self.value > self._stated_limit:
            return increase
        return max(1, min(increase, self._stated_limit - self.value))

    def _schedule_probe(self, now: float, pause: float) -> None:
        self._probe_delay = min(self._probe_delay, self._get_max_probe_delay(pause))
        self.next_probe_at = now + pause + self._probe_delay * random.uniform(0.5, 1.5)

    def _get_max_probe_delay(self, pause: float) -> float:
        """About one request's duration, so that probes cause about one 429 for each `value` requests."""
        if self.value == 0 or self._mean_duration is None:
            return _MAX_BLOCKED_PROBE_DELAY_SECONDS
        delay = max(_MIN_PROBE_DELAY_SECONDS, self._mean_duration, pause * _PROBE_DELAY_PER_PAUSE)
        return min(delay, _MAX_PROBE_DELAY_SECONDS)
