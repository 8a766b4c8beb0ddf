"""Runs libcurl on the event loop while it connects.

pycurl's own `AsyncCurlMulti` removes a handle once it has connected, and that closes its connection.
"""

import asyncio

import pycurl


class AsyncCurlMulti:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._connecting: dict[pycurl.Curl, asyncio.Future[int]] = {}
        self._registered_fds: set[int] = set()
        self._timer: asyncio.Handle | None = None
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._on_socket)
        self._multi.setopt(pycurl.M_TIMERFUNCTION, self._on_timer)

    async def perform(self, curl: pycurl.Curl) -> int:
        """Returns libcurl's error code, or 0. `curl` remains in the multi handle until it is closed."""
        self._connecting[curl] = self._loop.create_future()
        try:
            self._multi.add_handle(curl)
            return await self._connecting[curl]
        finally:
            del self._connecting[curl]

    def close(self) -> None:
        for curl in self._connecting:
            self._set_result(curl, pycurl.E_ABORTED_BY_CALLBACK)
        for fd in list(self._registered_fds):
            self._on_socket(pycurl.POLL_REMOVE, fd)
        self._multi.close()
        self._on_timer(-1)

    def _process_events(self, fd: int, events: int) -> None:
        self._multi.socket_action(fd, events)
        _, connected, failed = self._multi.info_read()
        for curl in connected:
            self._set_result(curl, 0)
        for curl, code, _ in failed:
            self._set_result(curl, code)

    def _set_result(self, curl: pycurl.Curl, code: int) -> None:
        future = self._connecting[curl]
        if not future.done():
            future.set_result(code)

    def _on_socket(self, events: int, fd: int, *_: object) -> None:
        if fd in self._registered_fds:
            self._registered_fds.remove(fd)
            self._loop.remove_reader(fd)
            self._loop.remove_writer(fd)
        if events != pycurl.POLL_REMOVE:
            self._registered_fds.add(fd)
            if events & pycurl.POLL_IN:
                self._loop.add_reader(fd, self._process_events, fd, pycurl.CSELECT_IN)
            if events & pycurl.POLL_OUT:
                self._loop.add_writer(fd, self._process_events, fd, pycurl.CSELECT_OUT)

    def _on_timer(self, milliseconds: int) -> None:
        if self._timer:
            self._timer.cancel()
        if milliseconds >= 0:
            self._timer = self._loop.call_later(milliseconds / 1000, self._process_events, pycurl.SOCKET_TIMEOUT, 0)
