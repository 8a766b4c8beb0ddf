"""Detects that the machine has suspended the harness, whose upstreams then cause timeouts that no fault specifies."""

import asyncio
import math
from time import monotonic

_POLL_INTERVAL_SECONDS = 0.05
# A response takes several iterations of the event loop, so several lags of this fraction can add up to a timeout.
_MAX_LAG_FRACTION = 1 / 8


class LagMonitor:
    def __init__(self, stall_timeout):
        self._stall_timeout = stall_timeout
        self._last_lag_at = -math.inf
        self._polled_at = monotonic()

    async def run(self):
        self._polled_at = monotonic()
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            self._poll()

    def could_have_caused_timeout(self, started_at):
        """Whether the event loop has lagged since `started_at`, and enough time has passed for a timeout."""
        self._poll()
        return self._last_lag_at > started_at and monotonic() - started_at >= self._stall_timeout

    def _poll(self):
        now = monotonic()
        if now - self._polled_at > self._stall_timeout * _MAX_LAG_FRACTION:
            self._last_lag_at = now
        self._polled_at = now
