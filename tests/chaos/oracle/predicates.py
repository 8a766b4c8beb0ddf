"""The predicates on attempts and responses that several checks share."""

import json
import re
from itertools import takewhile
from operator import eq

from tests.chaos import contract, parsing
from tests.chaos.workload import READ_TIMEOUT_SECONDS

VIOLATION_CODES = {"empty_output", "invalid_json", "schema_mismatch", "invalid_tool_call", "leaked_markup"}
TIMER_TOLERANCE_SECONDS = 0.01

_REQUEST_MARKER = re.compile(rb"caller-(\d+)-")
_ACCOUNT_MARKER = re.compile(rb"account-(\d+)-")
# The proxy stops before the deadline if its backoff, or a short pause of the queue, would end after the deadline.
_MIN_DEADLINE_FRACTION = 0.75


def is_success(response):
    return response.status == 200 and response.is_complete and not parsing.has_error(response.body)


def is_merged(response):
    return b'"finish_guard":{"recovery":' in response.body


def can_be_queued(request):
    return request.shares_account or any(rejection.status == 429 for rejection in request.rejections)


def is_past_headers_deadline(request, response):
    """Whether the proxy may have abandoned a retry or a queue entry, to send an HTTP error with its own status."""
    has_http_error = any(attempt.status != 200 for attempt in request.attempts)
    if not (has_http_error or request.overlaps_restart or can_be_queued(request)):
        return False
    retry_after = max((exchange.retry_after for exchange in request.exchanges), default=0)
    min_seconds = _get_headers_deadline(request) * _MIN_DEADLINE_FRACTION - TIMER_TOLERANCE_SECONDS
    return response.seconds + retry_after > min_seconds


def _get_headers_deadline(request):
    # The last attempt can have had a successor that timed out in the queue.
    earlier_attempts = request.attempts if can_be_queued(request) else request.attempts[:-1]
    was_accepted = request.overlaps_restart or any(
        attempt.status == 200 and not attempt.must_pass for attempt in earlier_attempts
    )
    if request.stream and was_accepted and not request.contract.is_buffered:
        return contract.HOLD_SECONDS
    if request.has_short_timeout:
        return READ_TIMEOUT_SECONDS * contract.ANNOUNCED_TIMEOUT_FRACTION
    return contract.MAX_STREAM_HEADERS_SECONDS if request.stream else contract.MAX_JSON_HEADERS_SECONDS


def has_foreign_data(request, data):
    has_other_request = any(int(number) != request.number for number in set(_REQUEST_MARKER.findall(data)))
    return has_other_request or any(int(account) != request.account for account in _ACCOUNT_MARKER.findall(data))


def is_past_correction_deadline(request, response):
    """Whether the proxy may have handed over an earlier completion without waiting for the last attempt."""
    has_candidate = any(attempt.violation in request.contract.hand_over for attempt in request.attempts[:-1])
    return has_candidate and response.seconds > contract.MIN_CORRECTION_SECONDS


def iter_deliverable_attempts(request, response):
    """Yields the attempts whose completion the client may get, from the latest to the earliest."""
    for index, attempt in reversed(list(enumerate(request.attempts))):
        earlier_attempts = request.attempts[:index]
        # A moderation error for a corrected request concerns the appended messages, and not the earlier completion.
        is_filtered = attempt.codes == {"content_filter"} and not (attempt.is_corrected and attempt.status == 400)
        is_resample = any(earlier.violation == "suspicion" for earlier in earlier_attempts)
        may_be_ignored = attempt.is_interrupted or is_resample or is_past_correction_deadline(request, response)
        if is_filtered and not may_be_ignored:
            return
        is_unintended_empty = attempt.fault_name == "empty" and any(
            map(has_violation, filter_non_empty_violations(earlier_attempts))
        )
        can_hand_over = attempt.violation in request.contract.hand_over and not is_unintended_empty
        if can_hand_over or (attempt.can_pass and attempt is request.attempts[-1]):
            yield attempt


def has_violation(attempt):
    """Whether the proxy has certainly received a completion that fails a check."""
    return attempt.is_delivered and attempt.codes and attempt.codes <= VIOLATION_CODES


def filter_non_empty_violations(attempts):
    """An empty completion that follows one of these attempts is never handed over."""
    codes = (VIOLATION_CODES | {"repetition"}) - {"empty_output"}
    return [attempt for attempt in attempts if attempt.codes & codes]


def has_text_prefix(attempt, prefix):
    """Whether the text that `attempt` started or continued starts with `prefix`."""
    if attempt.continuation_mode:
        return attempt.complete_text.startswith(prefix)
    return attempt.text.startswith(prefix) or (attempt.retained_text + attempt.text).startswith(prefix)


def is_attempt_reasoning(request, reasoning):
    """Whether `reasoning` consists of a prefix of each attempt's reasoning, in order, with optional blank lines."""
    remainders = {reasoning}
    for attempt in request.attempts:
        if not attempt.continuation_mode:
            remainders |= {_remove_common_prefix(text, attempt.reasoning).removeprefix("\n\n") for text in remainders}
    return "" in remainders


def _remove_common_prefix(text, other_text):
    return text[sum(takewhile(bool, map(eq, text, other_text, strict=False))) :]


def get_unreceived_bytes(request, received, sent):
    """Returns the suffix of `sent` that `received` lacks, or None if `received` has other data than heartbeats."""
    if sent.startswith(received):
        return sent[len(received) :]
    if not request.stream:
        return b"" if received.lstrip(b"\n") == sent else None
    offset = 0
    for frame in parsing.split_frames(received):
        if sent.startswith(frame, offset):
            offset += len(frame)
        elif not parsing.is_heartbeat(frame):
            return None
    return sent[offset:]


def parse_tool_calls(tool_calls):
    return [(call_id, json.loads(arguments or "{}")) for call_id, arguments in tool_calls]
