"""Writes log lines from a background thread, so that a blocked log file or pipe never delays a request."""

import os
import select
import threading
from collections import deque
from collections.abc import Callable

MAX_QUEUED_LINES = 10_000
_BATCH_DELAY_SECONDS = 0.05  # Under load, this delay lets one write contain many lines.
_CLOSE_TIMEOUT_SECONDS = 1


class BackgroundLogWriter:
    """Drops the lines above `MAX_QUEUED_LINES`, and logs their number with `format_dropped_notice`."""

    def __init__(self, descriptor: int, format_dropped_notice: Callable[[int], bytes]) -> None:
        self._descriptor = descriptor
        self._format_dropped_notice = format_dropped_notice
        self._queued_lines: deque[bytes] = deque()
        self._overflow_count = 0  # Only `enqueue_line` changes it, so the writer thread reads it without a lock.
        self._has_work = threading.Event()
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._write_until_closed, name="logs", daemon=True)
        self._thread.start()

    def enqueue_line(self, line: bytes) -> None:
        if len(self._queued_lines) < MAX_QUEUED_LINES:
            self._queued_lines.append(line)
        else:
            self._overflow_count += 1
        if not self._has_work.is_set():
            self._has_work.set()

    def close(self) -> None:
        self._is_closing.set()
        self._has_work.set()
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    def _write_until_closed(self) -> None:
        is_last_batch = False
        failed_count = 0  # The lines in batches whose write raised OSError.
        reported_count = 0  # The dropped lines that a notice has already reported.
        while not is_last_batch:
            if not self._is_closing.is_set():
                self._has_work.wait()
            is_last_batch = self._is_closing.wait(_BATCH_DELAY_SECONDS)
            self._has_work.clear()
            lines = [self._queued_lines.popleft() for _ in range(len(self._queued_lines))]
            unreported_count = self._overflow_count + failed_count - reported_count
            notices = [self._format_dropped_notice(unreported_count)] if unreported_count else []
            try:
                self._write_all(b"\n".join([*lines, *notices, b""]))
                reported_count += unreported_count
            except OSError:  # The pipe is closed or the disk is full. A later write may succeed.
                failed_count += len(lines)

    def _write_all(self, data: bytes) -> None:
        unwritten = memoryview(data)
        while unwritten:
            try:
                unwritten = unwritten[os.write(self._descriptor, unwritten) :]
            except BlockingIOError:  # A parent process set O_NONBLOCK. Returning here would leave a partial line.
                select.select([], [self._descriptor], [])
