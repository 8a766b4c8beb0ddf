"""Starts a server on loopback, and measures the resource usage of its process tree."""

import asyncio
import http.client
import os
import re
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import IO

import psutil

from benchmarks.client import Endpoint

_START_TIMEOUT_SECONDS = 60
_IDLE_WAIT_TIMEOUT_SECONDS = 10
_STOP_TIMEOUT_SECONDS = 15
_INHERITED_VARIABLES = re.compile(r"PATH|HOME|LANG|TMPDIR|PYTHON.*")  # Excludes the user's keys, proxies and settings.


@dataclass(frozen=True)
class Server:
    endpoint: Endpoint
    process: psutil.Process
    seconds_to_ready: float

    def get_cpu_seconds(self) -> float:
        return self._sum_over_processes(_read_cpu_seconds)

    async def wait_until_idle(self, window: float = 0.05) -> None:
        """Waits for background work to finish, such as logging or worker startup."""
        for _ in range(round(_IDLE_WAIT_TIMEOUT_SECONDS / window)):
            before = self.get_cpu_seconds()
            await asyncio.sleep(window)
            if self.get_cpu_seconds() - before < window / 20:
                return

    def get_memory_megabytes(self) -> float:
        return self._sum_over_processes(lambda process: process.memory_info().rss) / 1e6

    def _sum_over_processes(self, read_value: Callable[[psutil.Process], float]) -> float:
        total = read_value(self.process)
        for child in self.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess, OSError):  # The child has exited.
                total += read_value(child)
        return total


def _read_cpu_seconds(process: psutil.Process) -> float:
    """Reads the clock of clock_getcpuclockid(3), which has nanosecond resolution. /proc has only clock ticks."""
    cpu_times = process.cpu_times()
    return time.clock_gettime(~process.pid << 3 | 2) + cpu_times.children_user + cpu_times.children_system


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def build_environment(extra_variables: Mapping[str, str]) -> dict[str, str]:
    return {
        **{name: value for name, value in os.environ.items() if _INHERITED_VARIABLES.fullmatch(name)},
        **extra_variables,
    }


@contextmanager
def pin_to_cores(cores: set[int]) -> Iterator[None]:
    """Pins this process to `cores` inside the context. Processes started there stay pinned."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextmanager
def start_server(
    command: Sequence[object],
    endpoint: Endpoint,
    ready_path: str,
    environment: Mapping[str, str],
    log: IO[bytes] | int = subprocess.DEVNULL,
) -> Iterator[Server]:
    arguments = [str(argument) for argument in command]
    start = time.monotonic()
    root = server = psutil.Popen(
        arguments, env=build_environment(environment), stdin=subprocess.DEVNULL, stdout=log, stderr=log
    )
    try:
        while not _is_ready(endpoint.port, ready_path):
            if root.poll() is not None or time.monotonic() - start > _START_TIMEOUT_SECONDS:
                raise RuntimeError(
                    f"The server did not start; run this command to see the error: {shlex.join(arguments)}"
                )
            time.sleep(0.005)
        seconds_to_ready = time.monotonic() - start
        server = _find_listening_process(root)
        yield Server(endpoint, server, seconds_to_ready)
    finally:
        _stop_process_tree(root, server)


def _is_ready(port: int, path: str) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False


def _find_listening_process(root: psutil.Process) -> psutil.Process:
    """Returns the first listening process, which excludes a wrapping profiler from the measurement."""
    for _ in range(10):  # The kernel's list can omit a socket while others open and close.
        for process in (root, *root.children(recursive=True)):
            hosts = {
                connection.laddr.ip
                for connection in process.net_connections()
                if connection.status == psutil.CONN_LISTEN
            }
            if exposed := hosts - {"127.0.0.1"}:
                raise RuntimeError(f"{process.name()} listens beyond loopback, on {exposed}")
            if hosts:
                return process
    raise RuntimeError("the port is in use by another process")


def _stop_process_tree(root: psutil.Popen, server: psutil.Process) -> None:
    tree = [root]
    with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
        tree += root.children(recursive=True)
        server.send_signal(signal.SIGINT)
        root.wait(_STOP_TIMEOUT_SECONDS)  # Lets a profiler write its output.
    for process in tree:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    root.wait()
