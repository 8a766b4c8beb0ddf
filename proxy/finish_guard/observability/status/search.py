"""Finds requests by id, and apps by name."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from finish_guard.observability.status.history import FailedRequest

# Captures an id or a name without the quotes and the field name that are copied with it from a log, error or header.
_PASTED_VALUE_PATTERN = re.compile(
    r"""["'`“‘]?(?:(?:(?:x-)?request[_-]id|client)["']?\s*[:=]\s*["']?)?(.+?)["'`”’]?,?""", re.IGNORECASE
)


@dataclass(frozen=True)
class SearchResult:
    query: str
    failed_requests: list[FailedRequest]
    apps: list[str]
    is_exact: bool


def search_history(query: str, failed_requests: Sequence[FailedRequest], apps: Collection[str]) -> SearchResult:
    """Clients can reuse a request id, so even an exact match can return several requests."""
    match = _PASTED_VALUE_PATTERN.fullmatch(query)
    value = match[1] if match else query
    for candidate in (query, value):  # `query` is tried first, because an id can contain quotes.
        matching_requests = [entry for entry in failed_requests if entry.request.request_id == candidate]
        matching_apps = [app for app in apps if app == candidate]
        if matching_requests or matching_apps:
            return SearchResult(candidate, matching_requests, matching_apps, is_exact=True)
    matching_requests = [entry for entry in failed_requests if entry.request.request_id.startswith(value)]
    matching_apps = [app for app in apps if value.casefold() in app.casefold()]
    return SearchResult(value, matching_requests, matching_apps, is_exact=False)
