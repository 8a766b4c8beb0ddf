"""Tables as Markdown, and progress on standard error."""

import math
import sys
from collections.abc import Iterable, Sequence


def format_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    if not (rows := list(rows)):
        return ""
    return "".join("| " + " | ".join(map(str, row)) + " |\n" for row in (headers, ["---"] * len(headers), *rows)) + "\n"


def format_number(value: float) -> str:
    """Formats `value` with three significant digits. Returns an empty string if it is not finite."""
    if not math.isfinite(value):
        return ""
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{round(value, decimals):,.{min(max(decimals, 0), 2)}f}"


def format_with_failures(value: float, failure_count: int) -> str:
    return format_number(value) + (f" (**{failure_count:,} failed**)" if failure_count else "")


def print_progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
