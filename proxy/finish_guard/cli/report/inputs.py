"""Reads the lines of log files in bounded memory, and shows progress on standard error."""

import gzip
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from time import monotonic

from finish_guard.cli.terminal import show_progress
from finish_guard.observability.summary.formatting import format_count
from finish_guard.settings import SettingsError

STANDARD_INPUT = "-"
MAX_LINE_BYTES = 64 * 1024  # The proxy's own lines are much shorter.
_GZIP_MAGIC = b"\x1f\x8b"
_READ_BYTES = 256 * 1024
_TERMINAL_PROGRESS_SECONDS = 0.5
_REDIRECTED_PROGRESS_SECONDS = 5


class LogFiles:
    def __init__(self, names: Sequence[str]) -> None:
        """Checks every name first, so that a mistyped one is not reported only after minutes of reading."""
        if not names and sys.stdin.isatty():
            raise SettingsError("name a log to read, as in: finish-guard report proxy.log")
        for name in names:
            if name != STANDARD_INPUT and (not os.access(name, os.R_OK) or Path(name).is_dir()):
                raise SettingsError(f"cannot read {name}: it should be a readable file")
        self.errors: list[str] = []
        self._names = names or [STANDARD_INPUT]
        self._line_count = 0
        self._progress_interval = _TERMINAL_PROGRESS_SECONDS if sys.stderr.isatty() else _REDIRECTED_PROGRESS_SECONDS
        self._progress_deadline = monotonic() + self._progress_interval

    def iter_lines(self) -> Iterator[bytes]:
        for name in self._names:
            try:
                with open(0 if name == STANDARD_INPUT else name, "rb", closefd=name != STANDARD_INPUT) as file:
                    is_gzipped = file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
                    for lines in _iter_line_batches(gzip.GzipFile(fileobj=file) if is_gzipped else file):
                        yield from lines
                        self._line_count += len(lines)
                        self._update_progress(name, file)
            except (OSError, EOFError, zlib.error) as error:  # A log that is still being compressed has no trailer.
                self.errors.append(f"{name} was read only in part: {error}")
        show_progress("")

    def _update_progress(self, name: str, file: BufferedReader) -> None:
        now = monotonic()
        if now < self._progress_deadline:
            return
        self._progress_deadline = now + self._progress_interval
        line = f"Read {format_count(self._line_count)} lines"
        size_bytes = os.fstat(file.fileno()).st_size
        if size_bytes and file.seekable():
            line += f", {file.tell() / size_bytes:.0%} of {name}"
        show_progress(line)


def _iter_line_batches(file: BufferedIOBase) -> Iterator[list[bytes]]:
    partial_line = b""
    while chunk := file.read1(_READ_BYTES):
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        partial_line = partial_line[:MAX_LINE_BYTES]
        yield lines
    yield [partial_line]
