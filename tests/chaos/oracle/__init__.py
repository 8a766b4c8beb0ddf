"""Checks each upstream request and each client response against the attempts that the servers recorded.

Each `check_` function yields one pair of an invariant and a description for each violation.
"""

from tests.chaos.appended_messages import CORRECTION_MARKER
from tests.chaos.contract import MIN_CORRECTION_SECONDS
from tests.chaos.oracle import failures, invariants, predicates, retries, successes, timing
from tests.chaos.oracle.predicates import is_merged, is_success
from tests.chaos.oracle.requests import check_request

__all__ = ["check_request", "check_response", "has_possibly_abandoned_attempt", "is_merged", "is_success"]


def check_response(request, response):
    if predicates.has_foreign_data(request, repr(response.headers).encode() + response.body):
        yield invariants.WRONG_CLIENT, "the response contains the marker of another request or account"
    if CORRECTION_MARKER.encode() in response.body:
        yield invariants.LEAKED, "the response contains a correction"
    yield from retries.check_retries(request)
    yield from retries.check_billing(request)
    yield from retries.check_repeated_rejections(request)
    yield from timing.check_retry_delays(request)
    yield from timing.check_early_headers(request, response)

    body = bytes(response.body)
    try:
        if is_success(response):
            yield from successes.check_success(request, response, body)
        elif response.client_disconnected:
            yield from failures.check_disconnect(request, response, body)
        else:
            yield from failures.check_failure(request, response, body)
    except (ValueError, LookupError, TypeError) as error:
        invariant = invariants.INVALID_ACCEPTED if is_success(response) else invariants.LEAKED
        yield invariant, f"a client cannot parse the response: {error!r}"


def has_possibly_abandoned_attempt(request, response):
    """Whether an upstream request may still reach a server after `response` has ended."""
    is_past_deadline = predicates.is_past_headers_deadline(request, response)
    if any(attempt.violation for attempt in request.attempts):
        return is_past_deadline or response.seconds > MIN_CORRECTION_SECONDS
    return is_past_deadline and not is_success(response)
