"""A timeout that progress postpones, at the cost of one assignment for each event."""

import asyncio
import math
from time import monotonic
from typing import Self

_MIN_GRACE_SECONDS = 0.01  # For the event loop to read what has already arrived.
_MAX_PAUSED_POLL_SECONDS = 1


class IdleTimeout:
    """Raises `TimeoutError` from its block after `timeout` seconds without a `reset`, or at the deadline.

    It cancels the task in the same step in which it reads the clock. `asyncio.timeout` cancels one step later, when
    the task may have started a write that must not be lost.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._reset_at = monotonic()
        self._deadline = math.inf
        self._is_paused = False
        self._next_check_at = -math.inf  # No timer is set outside the block.
        self._is_in_grace_period = False
        self._has_expired = False

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task
        self._task = task
        self._schedule_check(self._get_expiry())
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self._timer.cancel()
        if self._has_expired and self._task.uncancel() == 0 and exception_type is asyncio.CancelledError:
            raise TimeoutError

    def reset(self, now: float) -> None:
        self._reset_at = now

    def pause(self) -> None:
        """For a wait on the client, which must not count against the upstream."""
        self._is_paused = True

    def resume(self) -> None:
        self._is_paused = False
        self._reset_at = monotonic()

    def set_deadline(self, deadline: float) -> None:
        self._deadline = deadline
        if deadline < self._next_check_at:
            self._timer.cancel()
            self._schedule_check(deadline)

    def _get_expiry(self) -> float:
        return min(self._reset_at + self._timeout, self._deadline)

    def _schedule_check(self, check_at: float) -> None:
        self._next_check_at = check_at
        self._timer = self._task.get_loop().call_later(check_at - monotonic(), self._check_expiry)

    def _check_expiry(self) -> None:
        now = monotonic()
        was_in_grace_period = self._is_in_grace_period
        self._is_in_grace_period = False
        if self._is_paused:
            self._schedule_check(now + min(self._timeout, _MAX_PAUSED_POLL_SECONDS))
        elif now < self._get_expiry():
            self._schedule_check(self._get_expiry())
        elif not was_in_grace_period:
            # If this check is late, this process was suspended, and the response may be waiting in the socket.
            self._is_in_grace_period = True
            lateness = now - self._next_check_at
            self._schedule_check(now + min(max(lateness, _MIN_GRACE_SECONDS), self._timeout))
        else:
            self._has_expired = True
            self._task.cancel()
