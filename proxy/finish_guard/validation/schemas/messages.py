"""The messages between the proxy and a worker."""

from typing import Literal

from msgspec import Struct


class SchemaJob(Struct):
    """The checks of one completion. Sent as a line with its length, then MessagePack."""

    seconds: float  # The CPU time after which the worker is killed.
    schemas: list[bytes]
    documents: list[tuple[int, bytes]]  # Each has the index of its schema.
    pattern_indexes: set[int] = set()  # These "schemas" are regular expressions, and their documents are plain text.
    format_indexes: set[int] = set()  # The `format` keywords of these schemas are enforced.


class SchemaResult(Struct):
    """Sent as a line of JSON. It contains no document content."""

    result: Literal["valid", "invalid", "failed"]
    document: int = 0  # The index of the first invalid document.
    detail: str = ""  # The violated schema path, or the reason that the check failed.
    final: bool = True  # If False, a result with the path follows. Finding the path can be much slower.
    ignored: list[str] = []  # The schema keywords that were ignored as malformed.
