"""Selects the kind of attempt that could recover from an error. `policy.py` then applies the limits."""

from dataclasses import replace

from finish_guard.continuation.overlap import has_leaked_anchor_tag
from finish_guard.models.error_classes import OUT_OF_QUOTA, Retryability
from finish_guard.retry.correction import build_correction
from finish_guard.retry.failure import AttemptFailure, Plan, is_override_rejected
from finish_guard.retry.length_recovery import plan_length_recovery, plan_lower_limit
from finish_guard.retry.state import RetryState
from finish_guard.retry.token_limit import parse_rejection
from finish_guard.streaming.response_parser import TEXT, TOOL_CALL

# These violations are in a tool call, so the text before the call is valid.
_TOOL_CALL_CAUSES = ("unknown_tool", "bad_arguments", "missing_arguments", "tool_schema", "call_id", "cut_call")


def select_strategy(failure: AttemptFailure, state: RetryState, has_untried_host: bool) -> Plan:
    error = failure.error
    if state.has_resampled_suspicion and "suspicion" in failure.policy.hand_over:
        return "resamples"  # The suspected completion is handed over.
    if error.is_suspicion:
        return _plan_suspicion_resample(failure, state)
    if failure.used_follow_up and has_leaked_anchor_tag(state.overrides.prefix_text, failure.sent_output.text):
        return "output_sent"  # A further continuation would treat the tag as part of the text.
    if error.code == "output_truncated":
        return plan_length_recovery(failure, state)
    if is_override_rejected(state.overrides, error):
        return _plan_without_rejected_override(failure, state)
    if not _is_retryable(failure, has_untried_host):
        return "not_retryable"
    if failure.sent_output.event_kind is TOOL_CALL:
        return "output_sent"
    if error.error_class.retryability is Retryability.RESAMPLE:
        return _plan_resample(failure, state.record_failure())
    return _plan_retry(failure, state)


def _is_retryable(failure: AttemptFailure, has_untried_host: bool) -> bool:
    match failure.error.error_class.retryability:
        case Retryability.NEVER:
            return False
        case Retryability.IF_STREAMING:
            return failure.params.stream
        case Retryability.IF_UNTRIED_HOST:
            return has_untried_host
        case Retryability.ALWAYS | Retryability.RESAMPLE:
            return True


def _plan_suspicion_resample(failure: AttemptFailure, state: RetryState) -> Plan:
    """The completion may be good. A correction could then cause a tool call that nobody asked for, so there is none."""
    if state.overrides.prefix_text or failure.sent_output.event_kind >= TEXT:
        return "output_sent"
    if state.has_resampled_suspicion or state.resample_count >= failure.policy.resample:
        return "resamples"
    state = replace(state.record_failure(), has_resampled_suspicion=True).override_request(correction=None)
    return failure.plan_new_sample(state, "resample")


def _plan_without_rejected_override(failure: AttemptFailure, state: RetryState) -> Plan:
    """A rejected request is not billed, so the next one does not count toward `retry.attempts`."""
    rejected_limit = failure.params.max_tokens or failure.params.default_max_tokens
    rejection = parse_rejection(failure.error.upstream_message or "", rejected_limit)
    if state.overrides.is_corrected and not (rejection and state.overrides.max_tokens):
        return state.override_request(correction=None, correction_prompt="").append_step("resample")
    return plan_lower_limit(state, rejection, rejected_limit)


def _plan_resample(failure: AttemptFailure, state: RetryState) -> Plan:
    error = failure.error
    if state.resample_count >= failure.policy.resample:
        return "resamples"
    if failure.sent_output.event_kind is TEXT:
        if error.cause not in _TOOL_CALL_CAUSES or not failure.can_resume():
            return "output_sent"  # Text that is itself invalid must not be continued.
        state = state.override_request(prefix_text=bytes(failure.sent_output.text)).record_original_error(error)

    state = replace(state, resampled_codes=state.resampled_codes | {error.code})
    choices = failure.completion.choices
    correction = None
    if choices.keys() == {0}:
        correction = build_correction(failure.params, error, choices[0], failure.policy.required_pattern)
    if not correction:
        return failure.plan_new_sample(state, "resample")
    if state.overrides.prefix_text:
        state = state.override_request(correction_prompt=correction.prompt, use_follow_up=True)
    else:
        state = state.override_request(correction=correction, use_follow_up=True)
    return failure.plan_new_sample(state, "correct")


def _plan_retry(failure: AttemptFailure, state: RetryState) -> Plan:
    sent_output = failure.sent_output
    was_anchor_guessed = not (failure.used_follow_up or state.overrides.use_follow_up)
    if failure.error.cause == "misfit" and was_anchor_guessed and sent_output.event_kind < TEXT:
        # After a prefix the model may choose other words, so this is not counted as a failure.
        return state.override_request(use_follow_up=True).append_step("retry")

    if failure.error.error_class is OUT_OF_QUOTA:
        state = state.record_original_error(failure.error)
    if sent_output.event_kind is TEXT:
        if not failure.can_resume():
            return "output_sent"
        return _plan_resume(failure, state.record_failure(), bytes(sent_output.text))
    if buffered_text := _get_resumable_buffered_text(failure, state):
        return _plan_resume(failure, state.record_failure(), buffered_text)
    return failure.plan_new_sample(state.record_failure(), "rescue" if failure.needs_rescue(state) else "retry")


def _get_resumable_buffered_text(failure: AttemptFailure, state: RetryState) -> bytes:
    """Buffered text is generated again from the start after its first interruption, and resumed after later ones."""
    prefix_text = state.overrides.prefix_text
    is_first_failure = not state.backoff_count and not prefix_text
    is_buffered = failure.policy.is_buffered or not failure.params.stream
    if is_first_failure or not is_buffered or not failure.can_resume():
        return b""
    choice = failure.completion.get_or_create_choice()
    return bytes(choice.text) if len(choice.text) > len(prefix_text) and not choice.tool_calls else b""


def _plan_resume(failure: AttemptFailure, state: RetryState, text: bytes) -> RetryState:
    policy = failure.policy
    prefix_text = state.overrides.prefix_text
    completion_tokens = state.completion_tokens + failure.count_tokens(text, prefix_text)
    state = replace(state, completion_tokens=completion_tokens, token_limits=replace(state.token_limits, min_limit=1))
    has_capacity = completion_tokens < policy.max_tokens_ceiling and state.continuation_count < policy.max_continuations
    if len(text) > len(prefix_text) and has_capacity:  # Progress counts as a continuation, and not as an attempt.
        state = replace(
            state, counted_attempts=state.counted_attempts - 1, continuation_count=state.continuation_count + 1
        )
    state = state.override_request(prefix_text=text, correction_prompt="")
    return state.record_original_error(failure.error).append_step("resume")
