"""Formats a request's record as the `x-finish-guard-*` response headers."""

from finish_guard.models.headers import Headers
from finish_guard.models.records import RequestRecord


def build_guard_headers(record: RequestRecord, verdict: str) -> Headers:
    headers = [
        (b"x-finish-guard-verdict", verdict.encode()),
        (b"x-finish-guard-attempts", b"%d" % len(record.attempts)),
    ]
    if record.recoveries:
        headers.append((b"x-finish-guard-recovery", ",".join(record.recoveries).encode()))
    if record.adaptations:
        headers.append((b"x-finish-guard-adaptations", ",".join(record.adaptations).encode()))
    if len(record.attempts) > 1:
        discarded_tokens = record.pending_discarded_tokens if verdict == "pending" else record.discarded_tokens
        headers.append((b"x-finish-guard-discarded-tokens", b"%d" % discarded_tokens))
    return headers
