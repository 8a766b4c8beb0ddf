"""Accepts connections, and reserves enough file descriptors to reject excess requests with an HTTP error.

The event loop's server cannot do this: without free descriptors, libuv closes every pending connection without a
response.
"""

import asyncio
import resource
import socket
from collections.abc import Callable, Coroutine, Sequence

from uvicorn.server import ServerState

_MAX_ACCEPTS_PER_ITERATION = 16  # Per iteration of the event loop.
_PAUSE_SECONDS = 0.01
_MAX_RESERVED_FDS = 64


def _split_fd_limit(limit: int) -> tuple[int, int]:
    """Returns the descriptor limit for all sockets, and the lower limit for the requests that are served.

    The first reservation is for the process and its workers. The second is for connections that are rejected.
    """
    socket_fds = limit - min(_MAX_RESERVED_FDS, limit // 4)
    return socket_fds, socket_fds - min(_MAX_RESERVED_FDS, limit // 8)


class FileDescriptorBudget:
    """Allocates `RLIMIT_NOFILE`. A connection uses one descriptor, and a request one more for the upstream."""

    def __init__(self, state: ServerState) -> None:
        self._state = state

    @property
    def limit(self) -> int:
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # The limit can be raised at run time.

    @property
    def max_concurrent_requests(self) -> int:
        return _split_fd_limit(self.limit)[1] // 2

    @staticmethod
    def get_required_limit(request_count: int) -> int:
        return 2 * request_count + 2 * _MAX_RESERVED_FDS

    def can_accept(self, handshake_count: int) -> bool:
        return self._count_used_fds() + handshake_count < _split_fd_limit(self.limit)[0]

    def can_serve(self, descriptor: int) -> bool:
        """The kernel allocates the lowest free number, so a high `descriptor` reveals uncounted open files."""
        socket_fds, request_fds = _split_fd_limit(self.limit)
        return self._count_used_fds() < request_fds and descriptor < socket_fds

    def _count_used_fds(self) -> int:
        return len(self._state.connections) + len(self._state.tasks)


class Acceptor:
    """Accepts connections within `fd_budget`. The others wait in the listener's backlog."""

    def __init__(
        self,
        listeners: Sequence[socket.socket],
        fd_budget: FileDescriptorBudget,
        connect: Callable[[socket.socket], Coroutine[None, None, None]],
    ) -> None:
        self._listeners = listeners
        self._fd_budget = fd_budget
        self._connect = connect
        self._loop = asyncio.get_running_loop()
        self._handshakes: set[asyncio.Task[None]] = set()
        for listener in listeners:
            listener.setblocking(False)
        self._start_listening()

    def close(self) -> None:
        self._stop_listening()
        self._listeners = ()

    async def wait_closed(self) -> None:
        for handshake in self._handshakes:
            handshake.cancel()

    def _start_listening(self) -> None:
        for listener in self._listeners:
            self._loop.add_reader(listener.fileno(), self._accept_connections, listener)

    def _stop_listening(self) -> None:
        for listener in self._listeners:
            self._loop.remove_reader(listener.fileno())

    def _pause_listening(self) -> None:
        self._stop_listening()
        self._loop.call_later(_PAUSE_SECONDS, self._start_listening)

    def _accept_connections(self, listener: socket.socket) -> None:
        for _ in range(_MAX_ACCEPTS_PER_ITERATION):
            if not self._fd_budget.can_accept(len(self._handshakes)):
                return self._pause_listening()
            try:
                client, _ = listener.accept()
            except BlockingIOError:
                return None
            except OSError:  # The process has no free descriptors or no memory.
                return self._pause_listening()
            handshake = self._loop.create_task(self._connect(client))
            self._handshakes.add(handshake)
            handshake.add_done_callback(self._handshakes.discard)
        return None
