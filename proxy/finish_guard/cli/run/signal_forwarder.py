"""A helper process that forwards signals to the child, and terminates the child if `run` is killed.

A process cannot tell whether a signal was sent to it alone or, like Ctrl-C, to its process group. This process is in
the same group as `run`, so it receives only the group's signals, which the child has already received.

It starts with every signal blocked. Its argument is the child's PID. Each byte on stdin is the number of a signal that
`run` received.
"""

import os
import signal
import sys
import time
from contextlib import suppress

_GRACE_PERIOD_SECONDS = 5


def forward_signals(child_pid: int) -> None:
    while received := os.read(0, 1):
        signal_number = received[0]
        sent_to_group = signal_number in signal.sigpending() and signal.sigwait([signal_number])
        if not (sent_to_group and os.getpgid(child_pid) == os.getpgrp()):
            os.kill(child_pid, signal_number)

    os.kill(child_pid, signal.SIGTERM)  # EOF on stdin means that `run` and its proxy have exited.
    deadline = time.monotonic() + _GRACE_PERIOD_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.05)
        os.kill(child_pid, 0)
    os.kill(child_pid, signal.SIGKILL)


if __name__ == "__main__":
    with suppress(ProcessLookupError):
        forward_signals(int(sys.argv[1]))
