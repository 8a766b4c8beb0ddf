"""Classifies a request. Each request has exactly one outcome, and each outcome that is not clean has an error."""

from typing import Literal, NamedTuple

from finish_guard.models.error_classes import RETRYABLE_STATUSES, Retryability
from finish_guard.models.records import CLIENT_LEFT, COMPLETION_ERROR_CODES, HTTP_ERROR, AttemptRecord, RequestRecord
from finish_guard.retry.profile_hint import get_retryability

Outcome = Literal[
    "passed", "unchecked", "recovered", "allowed", "would_hand_over", "would_retry", "would_refuse",
    "refused", "failed", "abandoned", "turned_away",
]  # fmt: skip

CLEAN_OUTCOMES: tuple[Outcome, ...] = ("passed", "unchecked")
MONITOR_ONLY_OUTCOMES: tuple[Outcome, ...] = ("would_hand_over", "would_retry", "would_refuse")
FAILURE_OUTCOMES: tuple[Outcome, ...] = ("refused", "failed", "abandoned")
LOST_OUTCOMES: tuple[Outcome, ...] = (*FAILURE_OUTCOMES, "would_refuse")

TRUNCATED_CODE = "output_truncated"
# These are the errors for which the proxy rejects a response. With the excluded ones there is none to reject.
_REJECTION_CODES = COMPLETION_ERROR_CODES - {"upstream_unreachable", "upstream_timeout", "shutting_down"}
_OUTCOME_BY_WOULD_HAVE: dict[str | None, Outcome] = {"tried_again": "would_retry", "handed_over": "would_hand_over"}


class ErrorKey(NamedTuple):
    """Both fields come from fixed sets, so the number of keys is bounded."""

    code: str
    detail: str = ""  # The cause, the upstream's HTTP status, the transport error, or `disconnect_phase`.

    @property
    def http_status(self) -> int | None:
        status = self.detail.removeprefix("HTTP ")
        return int(status) if self.code == HTTP_ERROR and status.isdecimal() else None


NO_ERROR = ErrorKey("")
MAX_CONCURRENCY_ERROR_KEY = ErrorKey("overloaded", "max_concurrency")
# The error with which a request leaves the concurrency queue is not recorded as an attempt.
_QUEUE_TIMEOUT_ERROR_KEYS = {HTTP_ERROR: ErrorKey(HTTP_ERROR, "HTTP 429"), "overloaded": MAX_CONCURRENCY_ERROR_KEY}


def build_http_error_key(status: int) -> ErrorKey:
    return ErrorKey(HTTP_ERROR, f"HTTP {status}")


def is_transient(error_key: ErrorKey) -> bool:
    """Whether the error is one of the upstream's, after which the same request may succeed."""
    if error_key.code == HTTP_ERROR:
        return error_key.http_status in RETRYABLE_STATUSES
    return get_retryability(error_key.code) in (Retryability.ALWAYS, Retryability.IF_STREAMING)


def get_outcome(request: RequestRecord) -> Outcome:
    verdict = request.verdict
    if verdict == "complete":
        return "recovered" if len(request.attempts) > 1 else "passed"
    if verdict == "allowed":
        return "allowed"
    if verdict == CLIENT_LEFT:
        return "abandoned"
    status = request.status or 0
    if verdict == "unchecked" and status < 400:
        return "recovered" if len(request.attempts) > 1 else "unchecked"
    if not request.dialect and 400 <= status < 500:  # Browsers and scanners request arbitrary paths.
        return "turned_away"
    return _get_error_outcome(request)


def _get_error_outcome(request: RequestRecord) -> Outcome:
    attempt = request.deciding_attempt
    has_response = attempt is not None and attempt.upstream_status is not None
    if not request.dialect or not has_response or request.verdict not in _REJECTION_CODES:
        return "failed"
    if request.enforced:
        return "refused"
    if not request.is_relayed or request.gave_up:  # An interrupted stream fails for the client too.
        return "failed"
    return _OUTCOME_BY_WOULD_HAVE.get(request.would_have, "would_refuse")


def get_request_error_key(request: RequestRecord, outcome: Outcome) -> ErrorKey:
    """A recovered request is counted under its first error, and any other under the error in its verdict."""
    if request.verdict == CLIENT_LEFT:
        return ErrorKey(CLIENT_LEFT, request.disconnect_phase or "")
    if request.gave_up == "concurrency_limit" and request.verdict in _QUEUE_TIMEOUT_ERROR_KEYS:
        return _QUEUE_TIMEOUT_ERROR_KEYS[request.verdict]
    attempt = request.attempts[0] if outcome == "recovered" else request.deciding_attempt
    if attempt and (request.is_success or request.get_attempt_verdict(attempt) == request.verdict):
        return get_attempt_error_key(request, attempt)
    return ErrorKey(request.verdict)


def get_attempt_error_key(request: RequestRecord, attempt: AttemptRecord) -> ErrorKey:
    verdict = request.get_attempt_verdict(attempt)
    status = attempt.upstream_status or 0
    if verdict == HTTP_ERROR or (verdict == "unchecked" and status >= 400):
        return build_http_error_key(status)
    if verdict in ("complete", "unchecked"):
        return NO_ERROR
    if verdict == CLIENT_LEFT:
        return ErrorKey(CLIENT_LEFT, request.disconnect_phase or "")
    detail = attempt.cause or attempt.transport_error or ""
    if verdict == "allowed":  # The record of a truncation that `policy.length` allows has no error code.
        return ErrorKey(TRUNCATED_CODE, detail)
    return ErrorKey(verdict, detail)
