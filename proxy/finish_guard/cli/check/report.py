"""The results of a live check for one upstream, and their text and TOML formats."""

import textwrap
from dataclasses import dataclass, field
from typing import Literal, get_args

import tomli_w

from finish_guard.cli.check.requests import RequestMode
from finish_guard.cli.terminal import format_table
from finish_guard.settings import FallbackSettings, UpstreamSettings

Column = Literal[
    "route and key", "completion passes", "truncation reported", "end marker", "usage",
    "tool call", "corrected call", "rescued turn", "continuation mode",
]  # fmt: skip

_MAX_LINE_CHARS = 110
_MAX_CELL_CHARS = 28


@dataclass
class ProbeReport:
    name: str
    required_settings: UpstreamSettings  # The upstream's settings, with the changes that the probes require.
    request_count: int = 0
    is_complete: bool = False  # If false, some probes did not run and `required_settings` is unverified.
    cells: dict[RequestMode, dict[Column, str]] = field(default_factory=dict)
    adaptations: dict[str, str] = field(default_factory=dict)  # The result of each adaptation's probe.
    problems: list[str] = field(default_factory=list)  # The reasons why the current settings are unsafe.
    notes: list[str] = field(default_factory=list)

    def set_cell(self, mode: RequestMode, column: Column, value: str) -> None:
        self.cells.setdefault(mode, {})[column] = _replace_control_characters(value)[:_MAX_CELL_CHARS]

    def format_text(self) -> str:
        heading = f"{self.name}, after {self.request_count} request{'s' * (self.request_count != 1)}"
        remarks = [f"Problem: {problem}" for problem in self.problems] + [f"Note: {note}" for note in self.notes]
        wrapped = [
            textwrap.fill(_replace_control_characters(remark), _MAX_LINE_CHARS, subsequent_indent="  ")
            for remark in dict.fromkeys(remarks)
        ]
        return "\n\n".join(
            filter(None, [heading, self._format_table(), self._format_adaptations(), "\n".join(wrapped)])
        )

    def format_toml(self) -> str:
        """Formats only the keys that depend on the upstream's behavior, so the output contains no secret."""
        is_fallback = isinstance(self.required_settings, FallbackSettings)
        keys = {"url", "require_done", "accept_reasons", "continuation", "dialects", "paths"}
        values = self.required_settings.model_dump(mode="json", include=keys)
        lines = [f"paths.{name} = {_format_toml_value(path)}" for name, path in values.pop("paths", {}).items()]
        lines[:0] = [f"{name} = {_format_toml_value(value)}" for name, value in values.items()]
        return "\n".join(["[[fallbacks]]" if is_fallback else "[upstream]", *lines])

    def _format_adaptations(self) -> str:
        if not self.adaptations:
            return ""
        return "\n".join(format_table([["adaptation", "result"], *map(list, self.adaptations.items())]))

    def _format_table(self) -> str:
        if not self.cells:
            return ""
        columns: tuple[Column, ...] = get_args(Column)
        # Each heading uses two lines, to keep the table narrow.
        headings = [column.rpartition(" ") for column in columns]
        rows = [["", *(top for top, _, _ in headings)], ["", *(bottom for _, _, bottom in headings)]]
        for mode in sorted(self.cells, key=lambda mode: (mode.dialect.name, mode.stream)):
            rows.append([str(mode), *(self.cells[mode].get(column, "-") for column in columns)])
        return "\n".join(format_table(rows))


def _format_toml_value(value: object) -> str:
    """Formats a list on one line, whereas tomli_w writes one item per line."""
    if isinstance(value, list):
        return f"[{', '.join(map(_format_toml_value, value))}]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").strip()


def _replace_control_characters(text: str) -> str:
    """Prevents upstream text from sending escape sequences to the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
