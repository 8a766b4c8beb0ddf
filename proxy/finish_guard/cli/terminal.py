"""Formats text for a terminal. Clients and upstreams choose some of that text, so control characters are escaped."""

import sys
import unicodedata
from collections.abc import Iterator, Sequence
from textwrap import wrap

_LABEL_WIDTH = 11
_MAX_TEXT_WIDTH = 100
_COLUMN_SEPARATOR = "  "
_ERASE_LINE = "\r\x1b[K"


def escape_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def get_display_width(text: str) -> int:
    """Returns the number of terminal cells. A Chinese character takes two, and a combining mark takes none."""
    return sum(map(_get_character_width, text))


def format_labelled_lines(label: str, *paragraphs: str, wrap_lines: bool = True) -> Iterator[str]:
    """Yields the lines of `paragraphs`, indented, with `label` in the margin of the first line."""
    for paragraph in map(escape_unprintable, paragraphs):
        lines = [paragraph]
        if wrap_lines:
            lines = wrap(paragraph, _MAX_TEXT_WIDTH, break_long_words=False, break_on_hyphens=False)
        for line in lines:
            yield f"  {label:<{_LABEL_WIDTH}}{line}"
            label = ""


def format_table(rows: Sequence[Sequence[str]], has_header_rule: bool = False) -> list[str]:
    """Returns one line for each row, with the columns aligned. `has_header_rule` underlines the first row."""
    escaped_rows = [[escape_unprintable(cell) for cell in row] for row in rows]
    widths = [max(map(get_display_width, column)) for column in zip(*escaped_rows, strict=True)]
    if has_header_rule:
        escaped_rows.insert(1, ["─" * width for width in widths])
    return [_COLUMN_SEPARATOR.join(map(_pad_cell, row, widths, strict=True)).rstrip() for row in escaped_rows]


def show_progress(line: str) -> None:
    """Writes to standard error. On a terminal, `line` replaces the previous one, and an empty `line` erases it."""
    line = escape_unprintable(line)
    if sys.stderr.isatty():
        print(_ERASE_LINE + line, end="", file=sys.stderr, flush=True)
    elif line:
        print(line, file=sys.stderr, flush=True)


def _get_character_width(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1


def _pad_cell(cell: str, width: int) -> str:
    return cell + " " * (width - get_display_width(cell))
