"""An open connection to the upstream. libcurl encrypts and decrypts its data."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import pycurl

_MAX_SEND_BYTES = 1024 * 1024  # About a millisecond of encryption, after which the event loop runs other streams.


class Connection:
    """The socket stays registered with the event loop between requests, which saves several system calls."""

    def __init__(self, curl: pycurl.Curl, buffer: memoryview) -> None:
        self.loop = asyncio.get_running_loop()
        self.buffer = buffer  # Shared between connections, so its data must be consumed immediately.
        # Raises `BlockingIOError` when both the socket and the TLS buffer are empty.
        self.receive_into = curl.recv_into
        self.on_data: Callable[[], None] | None = None  # Called when bytes arrive. None while the connection is idle.
        self.is_paused = True
        self._curl = curl
        self._fd: int = curl.getinfo(pycurl.ACTIVESOCKET)
        self.resume()

    def pause(self) -> None:
        """Stops calling `on_data`. Incoming bytes remain in the kernel's buffer."""
        if not self.is_paused:
            self.is_paused = True
            self.loop.remove_reader(self._fd)

    def resume(self) -> None:
        if self.is_paused:
            self.is_paused = False
            self.loop.add_reader(self._fd, self._on_readable)

    async def send(self, data: bytes) -> None:
        """Raises `pycurl.error` if the server has stopped reading."""
        unsent = memoryview(data)
        while True:
            with suppress(BlockingIOError):
                unsent = unsent[self._curl.send(unsent[:_MAX_SEND_BYTES]) :]
            if not unsent:
                return
            writable = asyncio.Event()
            self.loop.add_writer(self._fd, self._on_writable, writable)
            await writable.wait()

    def check_idle(self) -> bool:
        """Returns True if the connection is open and has no unexpected data. Otherwise closes it."""
        try:
            self.receive_into(self.buffer)
        except BlockingIOError:
            return True
        except pycurl.error:
            pass
        self.close()
        return False

    def close(self) -> None:
        if not self._curl.closed:
            self.pause()
            self.loop.remove_writer(self._fd)
            self.on_data = None
            self._curl.close()

    def _on_readable(self) -> None:
        if self.on_data:
            self.on_data()
        else:
            self.check_idle()  # The data may be only a TLS control message.

    def _on_writable(self, writable: asyncio.Event) -> None:
        self.loop.remove_writer(self._fd)
        writable.set()
