"""Ends each wait in a queue when the proxy starts to drain, so that its client can use another replica at once."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from finish_guard.models.errors import ProxyError


class QueueDrainer:
    def __init__(self) -> None:
        self._is_draining = False
        self._timeouts: set[asyncio.Timeout] = set()

    def start_draining(self) -> None:
        self._is_draining = True
        for timeout in self._timeouts:
            if not timeout.expired():
                timeout.reschedule(0)

    @contextmanager
    def register_wait(self, timeout: asyncio.Timeout) -> Iterator[None]:
        """Enter it before `timeout`, whose `TimeoutError` it replaces while draining."""
        if self._is_draining:
            raise ProxyError("shutting_down")
        self._timeouts.add(timeout)
        try:
            yield
        except TimeoutError:
            if self._is_draining:
                raise ProxyError("shutting_down") from None
            raise
        finally:
            self._timeouts.remove(timeout)
