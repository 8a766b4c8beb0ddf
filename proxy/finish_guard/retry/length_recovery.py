"""Plans the attempt that follows a truncation: a continuation, or a regeneration with a higher token limit."""

from dataclasses import replace

from finish_guard.retry.failure import AttemptFailure, Plan
from finish_guard.retry.state import RetryState, StopReason
from finish_guard.retry.token_limit import LimitRejection, reduce_limit
from finish_guard.streaming.response_parser import KEEP_ALIVE, TEXT, TOOL_CALL

# The limit after a truncation. Unused tokens are not billed, whereas each further request pays for the prompt again.
RECOVERY_LIMIT_TOKENS = 131072
MAX_REGENERATIONS = 2  # One with `RECOVERY_LIMIT_TOKENS`, and one with the rest of `policy.max_tokens_ceiling`.
MAX_LIMIT_REJECTIONS = 10


def plan_length_recovery(failure: AttemptFailure, state: RetryState) -> Plan:
    if failure.policy.length not in ("regenerate", "continue"):
        return "not_retryable"
    if failure.error.cause == "context":
        return "context"
    if failure.error.cause == "repetition":
        return "repetition"
    if failure.sent_output.event_kind is TOOL_CALL:
        return "output_sent"

    params = failure.params
    limit = params.max_tokens or failure.completion.token_usage.completion or params.default_max_tokens
    state = replace(state, token_limits=replace(state.token_limits, accepted_limit=limit))
    state = state.record_original_error(failure.error)
    choice = failure.completion.get_or_create_choice()
    has_new_text = len(choice.text) > len(state.overrides.prefix_text) and not choice.tool_calls
    if failure.policy.length == "continue" and has_new_text and failure.can_continue(choice.text):
        return _plan_continuation(failure, state, bytes(choice.text))
    return _plan_regeneration(failure, state)


def plan_lower_limit(state: RetryState, rejection: LimitRejection | None, rejected_limit: int) -> Plan:
    """After the host has rejected `rejected_limit`. `rejection` is what its message says about the limit."""
    limits = state.token_limits
    max_tokens = reduce_limit(rejection, rejected_limit, limits.accepted_limit)
    state = replace(state, token_limits=limits.record_rejection(rejection))
    if limits.min_limit <= max_tokens < rejected_limit and limits.rejection_count < MAX_LIMIT_REJECTIONS:
        return state.override_request(max_tokens=max_tokens).append_step("retry")
    return _get_limit_reason(state) if rejection else "not_retryable"


def _plan_continuation(failure: AttemptFailure, state: RetryState, text: bytes) -> Plan:
    policy = failure.policy
    limits = state.token_limits
    estimated_tokens = min(limits.accepted_limit, failure.count_tokens(text, state.overrides.prefix_text))
    completion_tokens = state.completion_tokens + (failure.completion.token_usage.completion or estimated_tokens)
    if state.continuation_count >= policy.max_continuations:
        return "continuations"
    if completion_tokens >= policy.max_tokens_ceiling:
        return "ceiling"
    max_tokens = limits.accepted_limit if limits.rejection else RECOVERY_LIMIT_TOKENS
    max_tokens = min(max_tokens, policy.max_tokens_ceiling - completion_tokens)
    state = replace(
        state,
        completion_tokens=completion_tokens,
        continuation_count=state.continuation_count + 1,
        token_limits=replace(limits, min_limit=1),
    )
    return state.override_request(prefix_text=text, correction_prompt="", max_tokens=max_tokens).append_step("continue")


def _plan_regeneration(failure: AttemptFailure, state: RetryState) -> Plan:
    """Output that cannot be continued, such as reasoning or a tool call, is generated again with a higher limit."""
    limits = state.token_limits
    if limits.rejection or failure.error.cause == "server_cap" or state.steps.count("regenerate") >= MAX_REGENERATIONS:
        return _get_limit_reason(state)
    max_tokens = _select_regeneration_limit(failure, state)
    if max_tokens <= limits.accepted_limit:
        return "ceiling"
    state = replace(state, token_limits=replace(limits, min_limit=limits.accepted_limit + 1))
    state = state.override_request(max_tokens=max_tokens)

    sent_output = failure.sent_output
    if sent_output.event_kind is TEXT:
        if failure.policy.length != "continue" or not failure.can_continue(sent_output.text):
            return "output_sent"
        state = state.override_request(prefix_text=bytes(sent_output.text))
    elif failure.sent_event_kind is KEEP_ALIVE:  # The client has nothing, so one attempt can write the whole text.
        state = state.override_request(prefix_text=b"", correction_prompt="")
    return failure.plan_new_sample(state, "regenerate")


def _select_regeneration_limit(failure: AttemptFailure, state: RetryState) -> int:
    """Reasoning can use any limit. Only output that has filled `RECOVERY_LIMIT_TOKENS` justifies a higher one."""
    remaining_tokens = failure.policy.max_tokens_ceiling - state.completion_tokens
    is_output_limited = failure.error.cause in ("max_tokens", "default_cap")
    if is_output_limited and state.token_limits.accepted_limit >= RECOVERY_LIMIT_TOKENS:
        return remaining_tokens
    return min(remaining_tokens, RECOVERY_LIMIT_TOKENS)


def _get_limit_reason(state: RetryState) -> StopReason:
    rejection = state.token_limits.rejection
    return "context" if rejection and rejection.cause == "context" else "ceiling"
