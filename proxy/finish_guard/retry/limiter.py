"""Limits the retries of all requests together, so that they do not multiply the load during an outage."""

from collections import defaultdict
from typing import Literal

from finish_guard.settings.policy import RetrySettings

_MAX_SAVED_SECONDS = 10
_MAX_SAVED_REQUESTS = 1000
_MIN_OUTAGE_FAILURES = 5
_OUTAGE_RETRY_RATIO = 0.25


class RetryBudget:
    """Each request deposits `ratio` of a retry, and each second deposits `per_second`. Both balances are bounded."""

    def __init__(self, ratio: float, per_second: float, now: float) -> None:
        self._ratio = ratio
        self._per_second = per_second
        self._request_balance = 0.0
        self._time_balance = per_second * _MAX_SAVED_SECONDS
        self._refilled_at = now

    def deposit(self) -> None:
        self._request_balance = min(self._request_balance + self._ratio, self._ratio * _MAX_SAVED_REQUESTS)

    def can_withdraw(self, now: float) -> bool:
        refill = (now - self._refilled_at) * self._per_second
        self._time_balance = min(self._time_balance + refill, max(1, self._per_second * _MAX_SAVED_SECONDS))
        self._refilled_at = now
        return self._request_balance + self._time_balance >= 1 - 1e-9  # Five deposits of 0.2 must count as 1.

    def withdraw(self) -> None:
        from_requests = min(self._request_balance, 1)
        self._request_balance -= from_requests
        self._time_balance -= 1 - from_requests


class RetryThrottle:
    """Detects an outage of one host. During the outage it allows a retry for one request in four."""

    def __init__(self) -> None:
        self._consecutive_failures = 0
        self._balance = 0.0

    def record_failure(self, is_first_attempt: bool) -> None:
        self._consecutive_failures += 1
        if is_first_attempt:
            self._balance = min(self._balance + _OUTAGE_RETRY_RATIO, 1)

    def reset(self) -> None:
        self._consecutive_failures = 0

    def can_retry(self, in_flight: int = 0) -> bool:
        """Failures return sooner than completions, so they prove no outage while `in_flight` is at least as high."""
        failures = self._consecutive_failures
        return self._balance >= 1 or failures < _MIN_OUTAGE_FAILURES or failures <= in_flight

    def record_retry(self) -> None:
        self._balance = 0


class RetryLimiter:
    """Owns the retry budget and each host's throttle. `host_name` is None for a retry that no throttle applies to."""

    def __init__(self, settings: RetrySettings, now: float) -> None:
        self._budget = RetryBudget(settings.budget_ratio, settings.budget_per_second, now)
        self._throttles: defaultdict[str, RetryThrottle] = defaultdict(RetryThrottle)

    def record_request(self) -> None:
        self._budget.deposit()

    def record_output(self, host_name: str) -> None:
        self._throttles[host_name].reset()

    def record_failure(self, host_name: str, is_first_attempt: bool) -> None:
        """For an attempt that failed without any output."""
        self._throttles[host_name].record_failure(is_first_attempt)

    def get_denial(self, host_name: str | None, in_flight: int, now: float) -> Literal["budget", "outage"] | None:
        if host_name and not self._throttles[host_name].can_retry(in_flight):
            return "outage"
        return None if self._budget.can_withdraw(now) else "budget"

    def record_retry(self, host_name: str | None) -> None:
        self._budget.withdraw()
        if host_name:
            self._throttles[host_name].record_retry()
