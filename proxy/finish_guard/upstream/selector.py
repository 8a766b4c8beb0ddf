"""Selects the host for each attempt of one request, and reports each result to the host's health state."""

from time import monotonic

from finish_guard.models.error_classes import RATE_LIMITED, REJECTED_BY_FALLBACK, HostHealth
from finish_guard.models.errors import ErrorDetail
from finish_guard.retry.limiter import RetryLimiter
from finish_guard.retry.state import StopReason
from finish_guard.upstream.host import UpstreamHost
from finish_guard.upstream.learned_limit import MAX_PAUSE_SECONDS


class HostSelector:
    def __init__(self, hosts: list[UpstreamHost], retry_limiter: RetryLimiter) -> None:
        self._hosts = hosts
        self._retry_limiter = retry_limiter
        self._retry_at_by_host: dict[UpstreamHost, float] = {}  # Has each host that was tried.
        self._failed_hosts: set[UpstreamHost] = set()
        self._rate_limited_hosts: set[UpstreamHost] = set()  # Their limiter decides when to try them again.
        self._excluded_hosts: set[UpstreamHost] = set()  # They would reject this request again.
        self._disconnected_hosts: set[UpstreamHost] = set()  # Their pooled connections may be dead too.
        self.select_host(_get_first_available(hosts))
        retry_limiter.record_request()

    @property
    def needs_new_connection(self) -> bool:
        return self.current_host in self._disconnected_hosts

    @property
    def is_next_host_untried(self) -> bool:
        return self._get_next_host() not in self._retry_at_by_host

    @property
    def retry_after(self) -> float:
        """The remaining seconds of the `Retry-After` of the next host."""
        return max(0, self._retry_at_by_host.get(self._get_next_host(), 0) - monotonic())

    def get_overflow_hosts(self) -> list[UpstreamHost]:
        """The other hosts that can take the request while the current host is at its concurrency limit."""
        now = monotonic()
        return [
            host
            for host in self._get_rotation()
            if host is not self.current_host
            and (host not in self._retry_at_by_host or host in self._rate_limited_hosts)
            and not host.outlier_detector.is_ejected(now)
        ]

    def select_host(self, host: UpstreamHost) -> None:
        self.current_host = host
        host.outlier_detector.start_probe(monotonic())

    def select_next_host(self) -> None:
        self.select_host(self._get_next_host())

    def record_result(self, error: ErrorDetail | None, has_transport_error: bool, has_output: bool) -> None:
        """For an attempt on the current host. `error` is None if the host is not its cause."""
        host = self.current_host
        is_first_attempt = host not in self._retry_at_by_host
        retry_after = error.http_error.retry_after if error and error.http_error else None
        if error and error.error_class is RATE_LIMITED and (retry_after or 0) <= MAX_PAUSE_SECONDS:
            self._rate_limited_hosts.add(host)
            self._retry_at_by_host[host] = 0  # The request waits for `retry_after` in the paused limiter's queue.
        else:
            self._rate_limited_hosts.discard(host)
            self._retry_at_by_host[host] = monotonic() + (retry_after or 0)
        if has_transport_error:
            self._disconnected_hosts.add(host)
        if error and error.error_class.excludes_host:
            self._excluded_hosts.add(host)

        health = error.error_class.host_health if error else HostHealth.HEALTHY
        if health is HostHealth.HEALTHY:
            host.outlier_detector.record_success()
            self._retry_limiter.record_output(host.name)
        elif health is HostHealth.FAILING:
            self._record_failure(is_first_attempt, has_output)

    def get_retry_denial(self, error: ErrorDetail) -> StopReason | None:
        if self._get_retry_host(error) in self._excluded_hosts:
            return "not_retryable"
        if self._is_rejected_overflow(error):
            return None
        throttled_host = self._get_throttled_host(error)
        if throttled_host is None:
            return self._retry_limiter.get_denial(None, 0, monotonic())
        return self._retry_limiter.get_denial(throttled_host.name, throttled_host.in_flight, monotonic())

    def consume_retry_budget(self, error: ErrorDetail) -> None:
        if self._is_rejected_overflow(error):
            return
        throttled_host = self._get_throttled_host(error)
        self._retry_limiter.record_retry(throttled_host.name if throttled_host else None)

    def _is_rejected_overflow(self, error: ErrorDetail) -> bool:
        """Whether a fallback rejected a request that no host has failed, so that a retry adds no load to an outage."""
        return error.error_class is REJECTED_BY_FALLBACK and not self._failed_hosts

    def _record_failure(self, is_first_attempt: bool, has_output: bool) -> None:
        host = self.current_host
        if host not in self._failed_hosts:  # A request counts against a host only once.
            self._failed_hosts.add(host)
            host.outlier_detector.record_failure(monotonic())
        if has_output:
            self._retry_limiter.record_output(host.name)
        else:
            self._retry_limiter.record_failure(host.name, is_first_attempt)

    def _get_throttled_host(self, error: ErrorDetail) -> UpstreamHost | None:
        """The host whose throttle applies to a retry after `error`."""
        host = self._get_retry_host(error)
        if host in self._retry_at_by_host:
            return host
        if host.outlier_detector.is_ejected(monotonic()):  # Then all hosts are ejected.
            return self.current_host
        return None  # A first attempt is never throttled, because it also detects that a host has recovered.

    def _get_retry_host(self, error: ErrorDetail) -> UpstreamHost:
        return self._get_next_host() if error.error_class.allows_failover else self.current_host

    def _get_next_host(self) -> UpstreamHost:
        return _get_first_available(self._get_rotation())

    def _get_rotation(self) -> list[UpstreamHost]:
        next_index = self._hosts.index(self.current_host) + 1
        rotation = self._hosts[next_index:] + self._hosts[:next_index]
        return [host for host in rotation if host not in self._excluded_hosts] or rotation


def _get_first_available(hosts: list[UpstreamHost]) -> UpstreamHost:
    """If all hosts are ejected, the first one is tried anyway."""
    now = monotonic()
    return next((host for host in hosts if not host.outlier_detector.is_ejected(now)), hosts[0])
