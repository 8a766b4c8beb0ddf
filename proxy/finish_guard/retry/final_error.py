"""Chooses the error that the client gets when no further attempt is made."""

from dataclasses import replace

from finish_guard.models.error_classes import OUT_OF_QUOTA, Retryability
from finish_guard.models.errors import ErrorDetail
from finish_guard.retry.failure import BAD_REQUEST_STATUSES
from finish_guard.retry.state import RetryState, StopReason
from finish_guard.retry.token_limit import LimitRejection, parse_rejection

_REDUCE_THINKING_HINT = "Reduce thinking: lower the reasoning effort, turn thinking off, or split the task."
_LIMIT_MESSAGES = {
    "context": (
        "the prompt and the whole answer do not fit in the model's context window",
        "Shorten the prompt or ask for a shorter answer.",
    ),
    "server_cap": (
        "the answer was truncated, and the server rejects a higher token limit",
        "Ask for a shorter answer.",
    ),
}


def build_final_error(state: RetryState, last_error: ErrorDetail, reason: StopReason) -> ErrorDetail:
    error = _select_error(state, last_error, reason)
    if error.code == "output_truncated":
        error = _explain_truncation(state, error, last_error, reason)
    return replace(error, usage=state.total_usage, stop_reason=reason, fails_direct_request=state.fails_direct_request)


def _select_error(state: RetryState, last_error: ErrorDetail, reason: StopReason) -> ErrorDetail:
    """When a recovery fails, the client gets the error that it would have got without the recovery."""
    original = state.original_error
    if original is None:
        return last_error
    if original.error_class is OUT_OF_QUOTA:  # A fallback was tried in its place, and failed too.
        return original if last_error.error_class.retryability is Retryability.ALWAYS else last_error
    if not state.recoveries or _is_more_informative(state, last_error, reason):
        return last_error
    outcome = f"HTTP {last_error.upstream_status}" if last_error.upstream_status else last_error.code
    description = original.description or original.spec.description
    return replace(original, description=f"{description}; {state.recoveries[-1]} was tried and ended in {outcome}")


def _is_more_informative(state: RetryState, last_error: ErrorDetail, reason: StopReason) -> bool:
    if last_error.code == "output_truncated":
        return not state.overrides.prefix_text or reason in ("context", "repetition")
    return last_error.code in ("content_filter", "overloaded")


def _explain_truncation(
    state: RetryState, error: ErrorDetail, last_error: ErrorDetail, reason: StopReason
) -> ErrorDetail:
    """Replaces the hint to raise the token limit where recovery has shown that a higher limit does not help."""
    if last_error.cause == "reasoning" and reason in ("ceiling", "context"):
        return replace(last_error, hint=_REDUCE_THINKING_HINT)
    rejection = _find_limit_rejection(state, last_error)
    if rejection is None:
        return error
    description, hint = _LIMIT_MESSAGES[rejection.cause]
    return replace(
        error, description=description, hint=hint, cause=rejection.cause, upstream_message=last_error.upstream_message
    )


def _find_limit_rejection(state: RetryState, last_error: ErrorDetail) -> LimitRejection | None:
    if last_error.cause in ("context", "repetition"):
        return None
    if last_error.code == "output_truncated":
        return state.token_limits.rejection
    if last_error.upstream_status not in BAD_REQUEST_STATUSES:
        return None
    rejection = parse_rejection(last_error.upstream_message or "", 0)
    if rejection is None and state.token_limits.min_limit > 1:
        return LimitRejection("server_cap")  # A regeneration differs from an accepted request only in its limit.
    return rejection
