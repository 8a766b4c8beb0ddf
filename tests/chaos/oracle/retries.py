"""Checks that each retry was allowed, and that the proxy made each retry that its policy requires."""

from tests.chaos.contract import RECOVERY_LIMIT_TOKENS
from tests.chaos.oracle import predicates
from tests.chaos.oracle.invariants import (
    NOT_ADAPTED,
    OVERBILLED,
    STOPPED_EARLY,
    VALID_REJECTED,
    WRONG_ERROR,
    WRONG_REQUEST,
)
from tests.chaos.workload import DEFAULT_MAX_TOKENS

_NON_RETRYABLE_FAULTS = {"content_filter", "late_filter", "unknown_reason", "http_400"}
_HOST_EXCLUDING_FAULTS = {"http_401", "http_402", "http_413", "retry_forbidden"}
_TRANSIENT_FAULTS = {
    *("insufficient_system_resource", "aborted", "busy", "no_reason", "no_done", "drop", "garbage", "error", "failure"),
    *("queue_error", "blank_body", "http_500", "http_503", "retry_delayed", "dead_connection"),
}


def check_retries(request):
    for attempt_number, attempt in enumerate(request.attempts[:-1], 1):
        later_attempts = request.attempts[attempt_number:]
        if attempt.must_pass:
            yield VALID_REJECTED, "another attempt followed it"
        if _is_deliverable_suspicion(request, attempt) and len(later_attempts) > 1:
            yield WRONG_REQUEST, "a suspicion caused more than one resample"
        if not _is_override_rejection(request, attempt):
            yield from _check_retry_allowed(attempt, later_attempts)
    counted_attempts = [attempt for attempt in request.attempts if not _is_override_rejection(request, attempt)]
    if len(counted_attempts) > request.contract.attempts and not request.can_recover:
        yield WRONG_REQUEST, f"there were {len(counted_attempts)} attempts"


def _check_retry_allowed(attempt, later_attempts):
    later_faults = [later.fault_name for later in later_attempts if later.server == attempt.server]
    is_client_error = attempt.server == "primary" and attempt.status in (401, 413)
    is_final = attempt.fault_name in _NON_RETRYABLE_FAULTS or is_client_error
    if attempt.is_delivered and (is_final or (attempt.fault_name in _HOST_EXCLUDING_FAULTS and later_faults)):
        yield WRONG_ERROR, f"{attempt.fault_name} was retried"
    if attempt.fault_name == "dead_connection" and "dead_connection" in later_faults:
        yield WRONG_REQUEST, "the retry after a dead connection used another pooled connection"


def check_repeated_rejections(request):
    bodies = [rejection.body for rejection in request.rejections if rejection.status == 400]
    if len(set(bodies)) < len(bodies) and not request.overlaps_restart:
        yield NOT_ADAPTED, "the upstream rejected the same feature twice"


def check_billing(request):
    attempts = [attempt for attempt in request.attempts if attempt.text or attempt.reasoning or attempt.tool_calls]
    billed_tokens = sum(attempt.billed_tokens for attempt in attempts)
    if len(attempts) > request.contract.max_output_requests:
        yield OVERBILLED, f"{len(attempts)} requests produced output"
    if request.max_tokens and billed_tokens > request.contract.max_billed_tokens:
        yield OVERBILLED, f"{billed_tokens} completion tokens"
    is_only_reasoning = all(attempt.fault_name == "length_reasoning" and attempt.is_delivered for attempt in attempts)
    if is_only_reasoning and sum(attempt.billed_tokens for attempt in attempts[1:]) > RECOVERY_LIMIT_TOKENS:
        yield OVERBILLED, f"{billed_tokens} tokens of reasoning"


def _is_deliverable_suspicion(request, attempt):
    return attempt.violation == "suspicion" and "suspicion" in request.contract.hand_over and not attempt.is_interrupted


def _is_override_rejection(request, attempt):
    """A correction or a raised token limit may be the cause, so the resend without it is not counted."""
    has_override = attempt.is_corrected or attempt.max_tokens != request.attempts[0].max_tokens
    return has_override and attempt.fault_name in ("http_413", "limit_rejected")


def check_stop_decision(request, parsed):
    """`parsed` is the output that the client had received when the proxy stopped."""
    if not _has_remaining_attempts(request):
        return
    attempts = request.attempts
    last = attempts[-1]
    has_output = bool(parsed.text or parsed.tool_calls)
    # A large text ends in a long run of one character, which has no anchor.
    can_continue = request.can_continue and not (parsed.tool_calls or request.has_web_search or request.is_large)
    can_retry = _can_retry_after_output(request, parsed, can_continue)
    is_transient = last.fault_name in _TRANSIENT_FAULTS or (last.fault_name == "stall" and request.stream)
    may_mismatch_overlap = last.continuation_mode and "malformed_response" in last.codes
    is_first_violation = len(attempts) == 1 and last.codes <= predicates.VIOLATION_CODES and not parsed.text
    if can_retry and ((is_transient and not may_mismatch_overlap) or is_first_violation):
        yield STOPPED_EARLY, "another attempt was possible"

    is_first_truncation = len(attempts) == 1 and last.fault_name == "length" and not last.is_partial
    if is_first_truncation and request.max_tokens == DEFAULT_MAX_TOKENS and not request.is_large:
        can_recover = request.contract.length == "continue" and can_continue if has_output else can_retry
        if can_recover and request.contract.can_recover_truncation:
            yield STOPPED_EARLY, "an attempt with a higher token limit was possible"


def _has_remaining_attempts(request):
    attempts = request.attempts
    if request.overlaps_restart or not 0 < len(attempts) < request.contract.attempts:
        return False
    if any(attempt.fault_name in _HOST_EXCLUDING_FAULTS for attempt in attempts):
        return False
    # A suspicion gets one resample, whatever its result.
    has_resampled_suspicion = any(attempt.violation == "suspicion" for attempt in attempts[:-1])
    return not (has_resampled_suspicion and "suspicion" in request.contract.hand_over)


def _can_retry_after_output(request, parsed, can_continue):
    contract = request.contract
    if parsed.text or parsed.tool_calls:
        has_finish_reason = request.attempts[-1].fault_name == "no_done"  # A finished text is not continued.
        return contract.resume and can_continue and not parsed.text.isspace() and not has_finish_reason
    has_reasoning = parsed.reasoning or parsed.searches or parsed.step_count
    return not has_reasoning or contract.stream != "live" or contract.resume
