"""An event loop that advances its clock to the next timer instead of sleeping."""

import asyncio
import selectors


class _ClockSelector(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: every task is waiting, and no timer is scheduled"
        self.now += timeout + 1e-9  # Without the nanosecond, rounding can leave the clock just before a timer.
        return []


class VirtualClockLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _ClockSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now
