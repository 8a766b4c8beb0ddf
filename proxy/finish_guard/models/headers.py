"""HTTP headers in the form that ASGI and httpx share: pairs of bytes."""

import math
from collections.abc import Iterable

Headers = list[tuple[bytes, bytes]]  # Names are lowercase.

CREDENTIAL_HEADERS = frozenset({b"authorization", b"x-api-key", b"api-key"})


def get_header(headers: Iterable[tuple[bytes, bytes]], header_name: bytes) -> bytes | None:
    for name, value in headers:
        if name == header_name:
            return value
    return None


def parse_non_negative_float(value: bytes | None) -> float | None:
    if not value:
        return None
    try:
        parsed = float(value)
    except ValueError:
        return None
    return parsed if 0 <= parsed < math.inf else None
