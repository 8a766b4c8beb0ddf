"""Limits the concurrent requests for each key and model of one host, and queues the others."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass
from time import monotonic
from typing import Self

from finish_guard.models.errors import ErrorDetail
from finish_guard.upstream.fair_queue import FairQueue, QueueTicket
from finish_guard.upstream.learned_limit import LearnedLimit
from finish_guard.upstream.rate_limit_errors import is_quota_exhausted, mentions_low_balance, parse_stated_limit

__all__ = [
    "ConcurrencyLimiter",
    "ConcurrencyLimiters",
    "ConcurrencyPermit",
    "ConcurrencySnapshot",
    "QueueTicket",
    "acquire_first_permit",
    "is_quota_exhausted",
]

MAX_UNUSED_LIMIT_SECONDS = 60  # A learned limit that delays no request for this long is forgotten.
MAX_UNUSED_LIMITERS = 1024
_MAX_MODEL_CHARS = 200
_MAX_SOLO_REJECTIONS = 3  # After these, the request itself may be the cause, so it must not block the queue.


@dataclass(frozen=True, slots=True)
class ConcurrencySnapshot:
    model: str
    limit: int
    in_flight: int
    queue_depth: int
    is_low_balance: bool  # The latest 429 named the account's balance as the cause of the limit.


class ConcurrencyPermit:
    """The right to have one request in flight. Leaving the `with` block releases it."""

    __slots__ = ("_is_accepted", "_is_released", "_started_at", "_ticket", "limiter")

    def __init__(self, limiter: ConcurrencyLimiter, ticket: QueueTicket) -> None:
        self._ticket = ticket
        self.limiter = limiter
        self._started_at = monotonic()
        self._is_accepted = False
        self._is_released = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def record_accepted(self) -> None:
        self._is_accepted = True

    def record_rejection(self, error: ErrorDetail) -> None:
        """For a 429 that is not an exhausted quota. It also releases the permit."""
        if not self._is_released:
            self.limiter.record_rejection(self._ticket, error, monotonic() - self._started_at)
            self.release()

    def release(self) -> None:
        if not self._is_released:
            self._is_released = True
            self.limiter.release(monotonic() - self._started_at if self._is_accepted else None)


class ConcurrencyLimiter:
    """For one key and model. Without `max_concurrency` it has no limit until the first 429."""

    def __init__(self, max_concurrency: int | None) -> None:
        self.in_flight = 0
        self.last_rejection: ErrorDetail | None = None
        self._max_concurrency = max_concurrency
        self._learned_limit: LearnedLimit | None = None
        self._last_limited_at = 0.0
        self._finished_since_last_start = 0  # Accepted requests only.
        self._queue: FairQueue[tuple[QueueTicket, asyncio.Future[ConcurrencyPermit]]] = FairQueue()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def limit(self) -> int | None:
        if self._learned_limit is None or self._is_learned_limit_expired():
            return self._max_concurrency
        limit = max(1, self._learned_limit.value)
        return min(limit, self._max_concurrency or limit)

    @property
    def queue_depth(self) -> int:
        return len(self._queue)

    @property
    def paused_until(self) -> float:
        """The `monotonic` time before which no request starts, because of a `Retry-After`."""
        return self._learned_limit.paused_until if self._learned_limit else 0

    @property
    def is_in_use(self) -> bool:
        return bool(self.in_flight or self._queue)

    @property
    def is_idle(self) -> bool:
        """Whether a new limiter would behave in the same way."""
        return not self.is_in_use and (self._learned_limit is None or self._is_learned_limit_expired())

    def try_acquire(self, ticket: QueueTicket) -> ConcurrencyPermit | None:
        if self._learned_limit and self._is_learned_limit_expired():
            self._learned_limit = None
            self.last_rejection = None
        if self._queue or not self._request_capacity():
            return None
        return self._create_permit(ticket)

    async def acquire(self, ticket: QueueTicket) -> ConcurrencyPermit:
        if permit := self.try_acquire(ticket):
            return permit
        future: asyncio.Future[ConcurrencyPermit] = asyncio.get_running_loop().create_future()
        self._queue.push(ticket, (ticket, future))
        self._start_queued_requests()
        try:
            return await future
        except asyncio.CancelledError:
            self._queue.discard(ticket)
            if future.done() and not future.cancelled():
                future.result().release()
            raise

    def record_rejection(self, ticket: QueueTicket, error: ErrorDetail, latency: float) -> None:
        """Called by the permit of a request that got a 429 after `latency` seconds."""
        self.last_rejection = ticket.last_rejection = error
        self._last_limited_at = monotonic()
        # The last 429s of a large burst can arrive after the accepted requests have finished.
        peer_count = self.in_flight - 1 + self._finished_since_last_start
        if self._learned_limit is None:
            self._learned_limit = LearnedLimit(peer_count)
        stated_limit = parse_stated_limit(error.upstream_message or "")
        retry_after = error.http_error.retry_after if error.http_error else None
        self._learned_limit.record_rejection(
            self._last_limited_at,
            latency=latency,
            peer_count=peer_count,
            stated_limit=stated_limit,
            retry_after=retry_after or 0,
        )
        self._cancel_timer()
        if peer_count == 0 and stated_limit is None:
            ticket.solo_rejection_count += 1
        if ticket.solo_rejection_count >= _MAX_SOLO_REJECTIONS:
            ticket.move_to_back()

    def release(self, duration: float | None) -> None:
        """Called once by each permit. `duration` is None unless the upstream accepted the request."""
        self.in_flight -= 1
        if duration is not None:
            self._finished_since_last_start += 1
            if self._learned_limit:
                self._learned_limit.record_duration(duration)
        self._start_queued_requests()

    def _is_learned_limit_expired(self) -> bool:
        return not self._queue and monotonic() - self._last_limited_at > MAX_UNUSED_LIMIT_SECONDS

    def _is_at_max_concurrency(self) -> bool:
        return self._max_concurrency is not None and self.in_flight >= self._max_concurrency

    def _request_capacity(self) -> bool:
        """Returns whether one more request can start now, if necessary as a probe."""
        if self._is_at_max_concurrency():
            return False
        learned_limit = self._learned_limit
        if learned_limit is None:
            return True
        now = monotonic()
        if now < learned_limit.paused_until:
            return False
        if self.in_flight + 1 >= learned_limit.value:
            self._last_limited_at = now
        if self.in_flight == learned_limit.value:
            learned_limit.probe_if_due(now)
        return self.in_flight < learned_limit.value

    def _create_permit(self, ticket: QueueTicket) -> ConcurrencyPermit:
        ticket.has_started = True
        self.in_flight += 1
        self._finished_since_last_start = 0
        return ConcurrencyPermit(self, ticket)

    def _start_queued_requests(self) -> None:
        while self._queue and self._request_capacity():
            ticket, future = self._queue.pop()
            if not future.cancelled():
                future.set_result(self._create_permit(ticket))
        if self._queue and self._timer is None:
            self._start_timer()

    def _start_timer(self) -> None:
        """For the end of a pause or for the next probe, unless only a release can start a request."""
        learned_limit = self._learned_limit
        if learned_limit is None or self._is_at_max_concurrency() or self.in_flight > learned_limit.value:
            return
        now = monotonic()
        due_at = learned_limit.paused_until if now < learned_limit.paused_until else learned_limit.next_probe_at
        self._timer = asyncio.get_running_loop().call_later(due_at - now, self._handle_timer)

    def _handle_timer(self) -> None:
        self._timer = None
        self._start_queued_requests()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


async def acquire_first_permit(limiters: list[ConcurrencyLimiter], ticket: QueueTicket) -> ConcurrencyPermit:
    """Waits in the queue of each limiter, and leaves all of them when one grants a permit."""
    if len(limiters) == 1:
        return await limiters[0].acquire(ticket)
    loop = asyncio.get_running_loop()
    tasks = [asyncio.Task(limiter.acquire(ticket), loop=loop, eager_start=True) for limiter in limiters]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        first_task = next(task for task in tasks if task.done())
        tasks.remove(first_task)
        return first_task.result()
    finally:
        for task in tasks:
            if task.done():
                task.result().release()
            else:
                task.cancel()


class ConcurrencyLimiters:
    """The limiters of one host. Use a limiter before the next `await`, because an unused one can be evicted."""

    def __init__(self, max_concurrency: int | None) -> None:
        self._max_concurrency = max_concurrency
        self._limiters: OrderedDict[tuple[int, str], ConcurrencyLimiter] = OrderedDict()

    def __len__(self) -> int:
        return len(self._limiters)

    def get_limiter(self, key_id: int, model: str) -> ConcurrencyLimiter:
        key = (key_id, model[:_MAX_MODEL_CHARS])
        limiter = self._limiters.get(key)
        if limiter is None:
            self._evict_oldest()
            limiter = self._limiters[key] = ConcurrencyLimiter(self._max_concurrency)
        return limiter

    def get_snapshots(self) -> list[ConcurrencySnapshot]:
        """One for each limiter that has a limit and is not idle. Several keys can have one for the same model."""
        snapshots = []
        for (_, model), limiter in self._limiters.items():
            limit = limiter.limit
            if limit is None or limiter.is_idle:
                continue
            message = limiter.last_rejection.upstream_message if limiter.last_rejection else None
            is_low_balance = mentions_low_balance(message or "")
            snapshots.append(ConcurrencySnapshot(model, limit, limiter.in_flight, limiter.queue_depth, is_low_balance))
        return snapshots

    def _evict_oldest(self) -> None:
        """Examines two limiters for each one that is added, so that the table shrinks in constant time per call."""
        for _ in range(min(2, len(self._limiters))):
            key, limiter = self._limiters.popitem(last=False)
            is_full = len(self._limiters) >= MAX_UNUSED_LIMITERS - 1
            if limiter.is_in_use or not (limiter.is_idle or is_full):
                self._limiters[key] = limiter
