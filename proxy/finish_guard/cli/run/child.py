"""Runs the child process. It shares this terminal and process group, so a shell treats both processes as one job."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

_FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def run_child(command: Sequence[str], environment: Mapping[str, str], on_started: Callable[[], None]) -> int:
    """Returns the exit code, or the negated number of the terminating signal. Raises `OSError` if it cannot start."""
    # The pipe stays open until exit. It buffers a signal that precedes the forwarder, and absorbs one that follows it.
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, False)
    # Writes each signal number immediately. A Python handler might not run until `waitpid` returns.
    signal.set_wakeup_fd(write_fd)
    for signal_number in _FORWARDED_SIGNALS:
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # Under nohup, the child must inherit SIG_IGN.
            signal.signal(signal_number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # with an inherited SIG_IGN, the kernel discards the exit status
    child = subprocess.Popen(command, env=environment, close_fds=False)  # keeps `3<file` and `<(...)` open
    with _run_signal_forwarder(child.pid, read_fd):
        on_started()
        while os.WIFSTOPPED(status := os.waitpid(child.pid, os.WUNTRACED)[1]):
            # An agent that handles Ctrl-Z stops only itself, but the shell waits for this process.
            if _is_in_foreground():
                signal.raise_signal(signal.SIGTSTP)
    child.returncode = os.waitstatus_to_exitcode(status)
    return child.returncode


@contextmanager
def _run_signal_forwarder(child_pid: int, signal_fd: int) -> Iterator[None]:
    # The command line omits "finish-guard", or `pkill -f finish-guard` would resemble a process group signal.
    python = Path(sys.executable).resolve()
    script = Path(__file__).with_name("signal_forwarder.py")
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        forwarder = subprocess.Popen(
            [python, "-I", "-S", script.name, str(child_pid)],
            cwd=script.parent,
            stdin=signal_fd,
            stdout=subprocess.DEVNULL,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield
    finally:
        forwarder.kill()
        forwarder.wait()


def exit_with_child_status(code: int) -> NoReturn:
    """Re-raises the signal that terminated the child, if any. A shell loop stops on Ctrl-C only in that case."""
    if code < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code if code >= 0 else 128 - code)


def _is_in_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
