"""`decide_retry`, the one function that decides whether another attempt is made."""

import math
from dataclasses import dataclass, replace

from finish_guard.continuation.usage import AttemptUsage, sum_usage
from finish_guard.models.error_classes import RATE_LIMITED
from finish_guard.models.errors import ErrorDetail
from finish_guard.retry.failure import AttemptFailure
from finish_guard.retry.final_error import build_final_error
from finish_guard.retry.result import AttemptResult
from finish_guard.retry.state import RetryState, StopReason
from finish_guard.retry.strategies import select_strategy
from finish_guard.settings.policy import Policy, RetrySettings
from finish_guard.streaming.response_parser import KEEP_ALIVE, METADATA, REASONING, EventKind

_MIN_OUTAGE_DELAY_SECONDS = 1  # Retries within `policy.outage_wait` use no budget, so this limits their rate.
_MAX_BACKOFF_EXPONENT = 64


@dataclass(frozen=True, slots=True)
class RetryContext:
    """The facts from outside the attempt: the clock, the hosts and the downstream. All times are in seconds."""

    elapsed: float = 0  # Since the request started.
    jitter: float = 0  # A random number from 0 to 1.
    retry_denial: StopReason | None = None  # Why the host that a retry would go to allows none now.
    has_untried_host: bool = False  # A retry would go to a host that has not failed, so it needs no backoff.
    retry_after: float = 0  # The delay that this host has asked for.
    seconds_until_handover: float = math.inf
    seconds_until_status_deadline: float = math.inf  # For how long this error can still be sent with its own status.
    deadline_error: ErrorDetail | None = None  # The earlier HTTP error that the client gets at that deadline.
    sent_event_kind: EventKind = KEEP_ALIVE  # The greatest kind that the client has received from any attempt.
    can_merge: bool = True  # A further attempt can follow the events that the client has received.
    can_adapt: bool = False  # The host rejected the request, and an adaptation may make it acceptable.


@dataclass(frozen=True, slots=True)
class RetryDecision:
    state: RetryState
    delay: float = 0
    consumes_budget: bool = False
    failover: bool = False  # The attempt goes to the next host, if there is one.
    is_resend: bool = False  # The host rejected the request before generation, so it is not counted as an attempt.


@dataclass(frozen=True, slots=True)
class StopDecision:
    error: ErrorDetail
    reason: StopReason


def decide_retry(
    result: AttemptResult, state: RetryState, context: RetryContext, policy: Policy, settings: RetrySettings
) -> RetryDecision | StopDecision:
    """`result` must have an error. `state` is the state that its attempt ran with."""
    assert result.error
    sent_output = result.sent_output
    sent_event_kind = max(context.sent_event_kind, sent_output.event_kind)
    failure = AttemptFailure(
        result.error, result.params, policy, result.completion, sent_output, sent_event_kind, result.used_follow_up
    )
    failed_state = _record_result(state, result, context)
    limits = _RetryLimits(context, policy, settings)

    decision: RetryDecision | StopReason
    if result.is_past_deadline:
        return _stop_at_deadline(result, failure.error, failed_state, context)
    if context.can_adapt:
        decision = RetryDecision(state, is_resend=True)
    elif failure.error.error_class is RATE_LIMITED:
        decision = limits.apply_to_queueing(replace(state, fails_direct_request=True))
    elif not context.can_merge:
        decision = "output_sent"
    else:
        decision = _plan_attempt(failure, failed_state, limits)
    if isinstance(decision, RetryDecision):
        return decision
    return StopDecision(build_final_error(failed_state, failure.error, decision), decision)


def _record_result(state: RetryState, result: AttemptResult, context: RetryContext) -> RetryState:
    return replace(
        state,
        total_usage=sum_usage(state.total_usage, result.completion.usage),
        outage_started_at=math.inf if result.completion.has_output() else min(state.outage_started_at, context.elapsed),
        fails_direct_request=state.fails_direct_request or result.fails_direct_request,
    )


def _stop_at_deadline(
    result: AttemptResult, error: ErrorDetail, state: RetryState, context: RetryContext
) -> StopDecision:
    reason: StopReason = "deadline"
    if result.is_queue_timeout:
        reason = "concurrency_limit"
    elif context.deadline_error and context.seconds_until_handover > 0:
        reason = "header_hold"
        error = context.deadline_error
    return StopDecision(build_final_error(state, error, reason), reason)


def _plan_attempt(failure: AttemptFailure, state: RetryState, limits: _RetryLimits) -> RetryDecision | StopReason:
    next_state = select_strategy(failure, state, limits.context.has_untried_host)
    if not isinstance(next_state, RetryState):
        return next_state
    next_state = replace(next_state, attempt_usages=_get_merged_usages(failure, state, next_state))
    return limits.apply_to_attempt(failure.error, state, next_state)


def _get_merged_usages(failure: AttemptFailure, state: RetryState, next_state: RetryState) -> tuple[AttemptUsage, ...]:
    """The usage of each attempt that the client will have a part of."""
    prefix_bytes = len(state.overrides.prefix_text)
    added_bytes = len(next_state.overrides.prefix_text) - prefix_bytes
    event_kind = failure.sent_output.event_kind
    if not next_state.overrides.prefix_text and failure.sent_event_kind is KEEP_ALIVE:
        return ()
    if added_bytes > 0 or event_kind >= REASONING:
        return (*state.attempt_usages, AttemptUsage.from_completion(failure.completion, prefix_bytes, added_bytes))
    if event_kind is METADATA and not state.attempt_usages:
        return (AttemptUsage.from_first_event(failure.completion),)
    return state.attempt_usages


@dataclass(frozen=True, slots=True)
class _RetryLimits:
    context: RetryContext
    policy: Policy
    settings: RetrySettings

    def apply_to_queueing(self, state: RetryState) -> RetryDecision | StopReason:
        """After a 429 the request waits for the concurrency limiter, which costs no attempt and no budget."""
        delay = 0 if self.context.has_untried_host else self.context.retry_after
        return self._find_expired_deadline(delay) or RetryDecision(state, delay, failover=True, is_resend=True)

    def apply_to_attempt(
        self, error: ErrorDetail, state: RetryState, next_state: RetryState
    ) -> RetryDecision | StopReason:
        decision = RetryDecision(next_state)
        denial = None
        if next_state.backoff_count > state.backoff_count:
            failover = error.error_class.allows_failover
            delay = self._get_backoff_seconds(next_state) if failover else 0
            decision = RetryDecision(next_state, delay, consumes_budget=True, failover=failover)
            denial = self.context.retry_denial

        is_outage = decision.failover and state.outage_started_at <= self.context.elapsed
        if (is_outage or denial) and denial != "not_retryable" and self._is_within_outage_wait(state):
            if is_outage:
                next_state = replace(next_state, counted_attempts=state.counted_attempts)
            min_delay = 0 if self.context.has_untried_host else _MIN_OUTAGE_DELAY_SECONDS
            decision = RetryDecision(next_state, max(decision.delay, min_delay), failover=decision.failover)
            denial = None

        return self._find_exceeded_limit(decision) or denial or decision

    def _is_within_outage_wait(self, state: RetryState) -> bool:
        return max(0, self.context.elapsed - state.outage_started_at) < self.policy.outage_wait

    def _get_backoff_seconds(self, state: RetryState) -> float:
        if self.context.has_untried_host:
            return 0
        exponent = min(state.backoff_count - 1, _MAX_BACKOFF_EXPONENT)
        max_delay = min(self.settings.backoff * 2.0**exponent, self.settings.max_backoff)
        return self.context.retry_after + max_delay * self.context.jitter

    def _find_exceeded_limit(self, decision: RetryDecision) -> StopReason | None:
        if decision.state.counted_attempts > (self.policy.attempts or self.settings.attempts):
            return "attempts"
        return self._find_expired_deadline(decision.delay)

    def _find_expired_deadline(self, delay: float) -> StopReason | None:
        context = self.context
        if context.elapsed + delay > self.policy.get_deadline(self.settings) or delay >= context.seconds_until_handover:
            return "deadline"
        if delay > context.seconds_until_status_deadline:
            return "header_hold"
        return None
