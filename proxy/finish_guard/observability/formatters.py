"""Formats a log line as JSON or as text. Both formats escape line breaks and terminal control characters."""

import json
import re
from typing import Any

from msgspec.json import Encoder

LogLine = dict[str, Any]

_JSON_ENCODER = Encoder(enc_hook=lambda value: type(value).__name__)
_UNQUOTED_VALUE_PATTERN = re.compile(r"[\w./:@+,-]+", re.ASCII)
_ASCII_DELETE = 0x7F

_BOLD = "1"
_DIM = "2"
_RED = "31"
_GREEN = "32"
_YELLOW = "33"
_LEVEL_COLORS = {"info": _GREEN, "warning": _YELLOW}

# The text format omits a field that is None or has this value.
_DEFAULT_VALUES = {
    "enforced": True,
    "profiles": "",
    "discarded_tokens": 0,
    "client_retry_count": 0,
    "queue_seconds": 0,
    "rate_limit_count": 0,
    "upstream": "primary",
    "upstream_status": 200,
    "attempt": 1,
    "joined": False,
    "carries_on": False,
}
_TOKEN_UNITS = {"prompt_tokens": "in", "completion_tokens": "out"}
_HIGHLIGHTED_FIELDS = (
    "cause", "transport_error", "disconnect_phase", "next_step", "gave_up", "recovery", "enforced", "would_have",
    "would_step", "attempt", "discarded_tokens", "queue_seconds", "rate_limit_count", "client_retry_count",
    "adaptations",
)  # fmt: skip


def format_json(value: object) -> bytes:
    encoded = _JSON_ENCODER.encode(value)
    if encoded.isascii() and _ASCII_DELETE not in encoded:
        return encoded
    # Non-ASCII characters are escaped, because some log parsers split lines at U+2028.
    return json.dumps(json.loads(encoded), separators=(",", ":")).encode()


class TextFormatter:
    """Prints the main fields in columns. The remaining fields are printed only at a level above info."""

    def __init__(self, use_color: bool) -> None:
        self._use_color = use_color

    def __call__(self, line: LogLine) -> bytes:
        fields = {name: value for name, value in line.items() if value not in (None, _DEFAULT_VALUES.get(name))}
        time_column = self._apply_style(_DIM, f"{fields.pop('time').astimezone():%H:%M:%S}")
        level = fields.pop("level")
        event = fields.pop("event")
        if "verdict" in fields:
            columns = self._format_record(level, event, fields)
        else:
            columns = self._format_message(level, event, fields)
        return "  ".join(filter(None, [time_column, *columns])).encode()

    def _format_record(self, level: str, event: str, fields: LogLine) -> list[str]:
        """Formats the line of a request or an attempt. Each column removes the `fields` that it prints."""
        if event == "request":
            color = _GREEN if level == "info" else _RED
            status = fields.pop("status", "---")
            seconds = fields.pop("seconds")
        else:
            color = _YELLOW
            status = "..."
            seconds = fields.pop("attempt_seconds")
        verdict = fields.pop("verdict")
        labels = [_format_value(value) for value in _pop_fields(fields, "client", "dialect", "model").values()]
        labels += [name for name, is_set in _pop_fields(fields, "stream", "json", "tools").items() if is_set]
        tokens = [f"{count} {_TOKEN_UNITS[name]}" for name, count in _pop_fields(fields, *_TOKEN_UNITS).items()]
        highlighted_fields = _pop_fields(fields, *_HIGHLIGHTED_FIELDS)
        detail_fields = _pop_fields(fields, "request_id")
        if level != "info":
            detail_fields |= fields
        return [
            self._apply_style(color, f"{status} {verdict:19}"),
            f"{seconds:6.2f}s",
            " ".join(labels),
            ", ".join(tokens),
            self._apply_style(_BOLD, _format_fields(highlighted_fields)),
            self._apply_style(_DIM, _format_fields(detail_fields)),
        ]

    def _format_message(self, level: str, event: str, fields: LogLine) -> list[str]:
        frames = "".join(f"\n{'':10}at {frame}" for frame in fields.pop("frames", ()))
        return [
            self._apply_style(_LEVEL_COLORS.get(level, _RED), f"{level}: {json.dumps(event)[1:-1]}"),
            _format_fields(fields) + self._apply_style(_DIM, frames),
        ]

    def _apply_style(self, ansi_code: str, text: str) -> str:
        return f"\x1b[{ansi_code}m{text}\x1b[0m" if self._use_color and text else text


def _pop_fields(fields: LogLine, *names: str) -> LogLine:
    return {name: fields.pop(name) for name in names if name in fields}


def _format_fields(fields: LogLine) -> str:
    return " ".join(f"{name}={_format_value(value)}" for name, value in fields.items())


def _format_value(value: object) -> str:
    if isinstance(value, str) and _UNQUOTED_VALUE_PATTERN.fullmatch(value):
        return value
    return format_json(value).decode()
