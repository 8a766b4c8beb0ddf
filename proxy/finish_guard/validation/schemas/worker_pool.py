"""Manages the `worker` processes. A fork server creates them, so replacing one takes milliseconds."""

import asyncio
import errno
import os
import signal
import socket
import sys
from contextlib import suppress
from subprocess import DEVNULL, Popen

from msgspec import json, msgpack

from finish_guard.validation.schemas.messages import SchemaJob, SchemaResult

_Worker = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_RESULT = json.Decoder(SchemaResult)


class WorkerPool:
    def __init__(self) -> None:
        self._fork_server: _ForkServer | None = None
        self._idle_workers: list[_Worker] = []  # The most recently used worker is last.
        self._closed = False

    async def run_job(self, job: SchemaJob) -> SchemaResult | None:
        """Returns the worker's last result for `job`. Raises `OSError` if no worker can be started."""
        reader, writer = await self._acquire_worker()
        result = None
        message = msgpack.encode(job)
        try:
            # A worker limits its own CPU time, so this timeout applies only to one that is suspended or blocked.
            async with asyncio.timeout(120 + 10 * job.seconds):
                writer.write(b"%d\n%b" % (len(message), message))
                while not (result and result.final):
                    result = _RESULT.decode(await reader.readuntil())
        except TimeoutError:
            self._kill_workers()
        except EOFError, OSError:
            pass  # The worker exited.
        finally:
            if result and result.final and not self._closed:
                self._idle_workers.append((reader, writer))
            else:
                writer.transport.abort()
        return result

    def close(self) -> None:
        self._closed = True
        self._kill_workers()

    async def _acquire_worker(self) -> _Worker:
        if self._closed:
            raise OSError(errno.ESHUTDOWN, "the proxy is shutting down")
        while self._idle_workers:
            reader, writer = self._idle_workers.pop()
            if not reader.at_eof() and not writer.is_closing():
                return reader, writer
            writer.close()
        return await asyncio.open_unix_connection(sock=self._fork_worker())

    def _fork_worker(self) -> socket.socket:
        if self._fork_server and self._fork_server.is_alive():
            with suppress(ConnectionError):
                # The fork server is exiting, and has closed its socket.
                return self._fork_server.fork()
        self._kill_workers()
        self._fork_server = _ForkServer()
        return self._fork_server.fork()

    def _kill_workers(self) -> None:
        while self._idle_workers:
            self._idle_workers.pop()[1].close()
        if self._fork_server:
            self._fork_server.kill()
            self._fork_server = None


class _ForkServer:
    """A process that forks one worker for each socket that it is sent."""

    def __init__(self) -> None:
        self._control, child_socket = socket.socketpair()
        self._control.setblocking(False)
        with child_socket:
            self._process = Popen(
                (sys.executable, "-P", "-m", "finish_guard.validation.schemas.worker"),
                stdin=child_socket.fileno(),
                stdout=DEVNULL,
                stderr=DEVNULL,  # A traceback could quote the document.
                # Ctrl-C must not reach the workers, which the proxy needs while it drains.
                start_new_session=True,
            )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> socket.socket:
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            socket.send_fds(self._control, [b"."], [child_socket.fileno()])
        return parent_socket

    def kill(self) -> None:
        self._control.close()
        if self.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # The workers are in its process group.
            self._process.wait()
