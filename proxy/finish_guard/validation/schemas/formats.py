"""The string formats that SDKs parse into typed values, and so raise on.

The checks are more lenient than RFC 3339, because pydantic accepts more, such as a date-time without an offset.
"""

from collections.abc import Callable
from datetime import datetime, time
from functools import partial
from uuid import UUID


def _parse_date(text: str) -> None:
    if datetime.fromisoformat(text).time() != time.min:
        raise ValueError("a date must have no time other than midnight")


def _can_parse(parse: Callable[[str], object], text: str) -> bool:
    try:
        parse(text.replace("z", "Z"))
    except ValueError:
        return False
    return True


FORMAT_CHECKS: dict[str, Callable[[str], bool]] = {
    "date": partial(_can_parse, _parse_date),
    "date-time": partial(_can_parse, datetime.fromisoformat),
    "time": partial(_can_parse, time.fromisoformat),
    "uuid": partial(_can_parse, UUID),
}
