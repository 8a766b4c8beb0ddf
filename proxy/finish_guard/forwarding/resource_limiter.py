"""Limits the resources that all requests in a process share: request slots, memory and event loop time."""

import asyncio
from time import monotonic

from finish_guard.forwarding.queue_drainer import QueueDrainer
from finish_guard.models.errors import ProxyError

YIELD_THRESHOLD_BYTES = 64 * 1024  # Processing this many bytes justifies a call to `yield_to_event_loop`.
_MIN_TIME_SLICE_SECONDS = 0.002
_MAX_TIME_SLICE_SECONDS = 0.05


class ResourceLimiter:
    def __init__(self, max_in_flight: int, max_held_bytes: int) -> None:
        self.in_flight = 0
        self.held_bytes = 0
        self.max_held_bytes = max_held_bytes
        self.queue_drainer = QueueDrainer()
        self._max_in_flight = max_in_flight
        self._slice_deadline = 0.0

    def acquire_permit(self) -> Permit:
        if self.in_flight >= self._max_in_flight:
            raise ProxyError("overloaded", "the proxy is serving server.max_in_flight requests")
        return Permit(self)

    async def yield_to_event_loop(self) -> None:
        """Yields if the current time slice has expired. Call it between blocks of CPU-bound work.

        In each loop iteration, all CPU-bound tasks share one time slice, about as long as the other tasks took.
        With a fixed slice, they would starve when the proxy is busy.
        """
        while (yielded_at := monotonic()) >= self._slice_deadline:
            expired_deadline = self._slice_deadline
            await asyncio.sleep(0)
            if self._slice_deadline == expired_deadline:  # The first task to resume starts the next time slice.
                now = monotonic()
                self._slice_deadline = now + min(
                    max(now - yielded_at, _MIN_TIME_SLICE_SECONDS), _MAX_TIME_SLICE_SECONDS
                )
                return


class Permit:
    """One request's slot, and the memory reserved for its body and its buffered response."""

    def __init__(self, limiter: ResourceLimiter) -> None:
        self.limiter = limiter
        self._reserved_bytes = 0

    def __enter__(self) -> Permit:
        self.limiter.in_flight += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.limiter.in_flight -= 1
        self.limiter.held_bytes -= self._reserved_bytes

    def reserve_memory(self, total_bytes: int) -> None:
        limiter = self.limiter
        additional_bytes = total_bytes - self._reserved_bytes
        if additional_bytes > 0 and limiter.held_bytes + additional_bytes > limiter.max_held_bytes:
            raise ProxyError("overloaded", "the requests and responses in memory fill server.max_held_bytes")
        limiter.held_bytes += additional_bytes
        self._reserved_bytes = total_bytes
