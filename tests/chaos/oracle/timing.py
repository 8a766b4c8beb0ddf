"""Checks the queue's deadline, retry delays and heartbeats.

Only `check_silence` has an upper bound on time. The other checks are lower bounds, which load cannot violate.
"""

from tests.chaos.contract import ANNOUNCED_TIMEOUT_FRACTION, MAX_JSON_HEADERS_SECONDS, MAX_STREAM_SILENCE_SECONDS
from tests.chaos.oracle import predicates
from tests.chaos.oracle.invariants import EARLY_HEADERS, LOST_IN_QUEUE, RETRY_AFTER_IGNORED, SILENCE_EXCEEDED
from tests.chaos.workload import READ_TIMEOUT_SECONDS


def check_rate_limit_error(request, response):
    """A client may get a 429 only if its request cannot start before its headers are due."""
    if not predicates.can_be_queued(request):
        yield LOST_IN_QUEUE, "the client got a 429, although no upstream sent one for its key and model"
    elif request.contract.queue == "batch":
        yield LOST_IN_QUEUE, "a batch request got a 429"
    elif not predicates.is_past_headers_deadline(request, response):
        yield LOST_IN_QUEUE, f"the client got a 429 after only {response.seconds:.3f} s"


def check_retry_delays(request):
    if request.overlaps_restart:  # The proxy may not have received the header.
        return
    previous_by_server = {}
    for exchange in request.exchanges:
        if previous := previous_by_server.get(exchange.server):
            delay = exchange.received_at - previous.received_at
            if delay < previous.retry_after - predicates.TIMER_TOLERANCE_SECONDS:
                yield RETRY_AFTER_IGNORED, f"the delay was {delay:.3f} s, and {previous.retry_after} s was requested"
        previous_by_server[exchange.server] = exchange


def check_silence(request, seconds, tolerance):
    """`seconds` is how long the client has received nothing while the upstream was sending keep-alives."""
    max_seconds = MAX_STREAM_SILENCE_SECONDS
    if request.has_short_timeout:
        max_seconds = READ_TIMEOUT_SECONDS * ANNOUNCED_TIMEOUT_FRACTION
    if seconds > max_seconds + tolerance:
        yield SILENCE_EXCEEDED, f"the client received nothing for {seconds:.1f} s, and the limit is {max_seconds} s"


def check_early_headers(request, response):
    """A non-streaming client with no known timeout must get its status with the verdict."""
    is_pending = response.headers.get("x-finish-guard-verdict") == "pending"
    must_wait = not request.stream and not request.has_short_timeout
    if is_pending and must_wait and response.seconds < MAX_JSON_HEADERS_SECONDS:
        yield EARLY_HEADERS, f"the 200 preceded the verdict of a response that took {response.seconds:.1f} s"
