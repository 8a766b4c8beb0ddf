"""Gets a concurrency permit for each attempt of one request, and bounds the wait for it."""

import asyncio
from contextlib import nullcontext
from dataclasses import replace
from time import monotonic

from finish_guard.forwarding.context import RequestContext
from finish_guard.models.errors import ErrorDetail
from finish_guard.retry.result import AttemptResult
from finish_guard.streaming.relay import BodyRelay
from finish_guard.upstream.concurrency import ConcurrencyLimiter, ConcurrencyPermit, QueueTicket, acquire_first_permit
from finish_guard.upstream.headers import filter_rate_limit_headers
from finish_guard.upstream.host import UpstreamHost
from finish_guard.upstream.selector import HostSelector

_MAX_CONCURRENCY_ERROR = ErrorDetail(
    "overloaded",
    "the request waited too long behind upstream.max_concurrency other requests",
    "Send fewer requests at once, or raise that setting.",
)


class QueueEntry:
    def __init__(self, context: RequestContext, selector: HostSelector) -> None:
        self._context = context
        self._selector = selector
        self._drainer = context.request.permit.limiter.queue_drainer
        self._ticket = QueueTicket(context.request.client_name, is_batch=context.policy.queue == "batch")

    async def acquire_permit(self, deadline: float, is_first_attempt: bool) -> ConcurrencyPermit | AttemptResult:
        """Returns a permit and selects its host, or returns a failed result if the wait timed out."""
        current_host = self._selector.current_host
        current_limiter = self._get_limiter(current_host)
        permit = current_limiter.try_acquire(self._ticket)
        if permit:
            return permit

        host_by_limiter = {current_limiter: current_host}
        for host in self._selector.get_overflow_hosts():
            limiter = self._get_limiter(host)
            permit = limiter.try_acquire(self._ticket)
            if permit:
                self._selector.select_host(host)
                return permit
            host_by_limiter[limiter] = host

        limiters = list(host_by_limiter)
        try:
            permit = await self._wait_in_queues(limiters, deadline, is_first_attempt)
        except TimeoutError:
            return self._build_timeout_result(self._get_timeout_error(limiters))
        if permit.limiter is not current_limiter:
            self._selector.select_host(host_by_limiter[permit.limiter])
        return permit

    def _get_limiter(self, host: UpstreamHost) -> ConcurrencyLimiter:
        key_id = host.get_key_id(self._context.request.headers)
        return host.concurrency_limiters.get_limiter(key_id, host.map_model(self._context.params.model))

    async def _wait_in_queues(
        self, limiters: list[ConcurrencyLimiter], deadline: float, is_first_attempt: bool
    ) -> ConcurrencyPermit:
        request = self._context.request
        downstream = request.downstream
        policy = self._context.policy
        deadline = min(deadline, downstream.started_at + policy.get_deadline(request.settings.retry))
        if not self._ticket.is_batch:
            deadline = min(deadline, downstream.status_deadline)
        if all(limiter.paused_until >= deadline for limiter in limiters):
            raise TimeoutError

        downstream.set_deadline_error(None if self._ticket.is_batch else self._get_timeout_error(limiters))
        downstream.set_keep_alive(self._ticket.is_batch)
        request.record.start_queueing()
        timeout = asyncio.timeout(deadline - monotonic())
        try:
            # A request that has made an attempt is in progress, and may use the drain to finish.
            with self._drainer.register_wait(timeout) if is_first_attempt else nullcontext():
                async with timeout:
                    permit = await acquire_first_permit(limiters, self._ticket)
        finally:
            request.record.stop_queueing()
            downstream.set_keep_alive(False)
        downstream.set_deadline_error(None)
        return permit

    def _get_timeout_error(self, limiters: list[ConcurrencyLimiter]) -> ErrorDetail:
        """Returns the latest 429. If it answered another request, it loses the headers that could identify that one."""
        error = next((limiter.last_rejection for limiter in limiters if limiter.last_rejection), _MAX_CONCURRENCY_ERROR)
        if not error.http_error or error is self._ticket.last_rejection:
            return error
        headers = filter_rate_limit_headers(error.http_error.headers)
        return replace(error, http_error=replace(error.http_error, headers=headers))

    def _build_timeout_result(self, error: ErrorDetail) -> AttemptResult:
        return AttemptResult(
            error,
            self._context.params,
            BodyRelay(self._context.request.dialect.create_parser()),
            attempt_number=0,
            status=error.upstream_status,
            headers=[],
            is_past_deadline=True,
            is_queue_timeout=True,
        )
