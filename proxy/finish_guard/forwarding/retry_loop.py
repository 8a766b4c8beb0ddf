"""Runs the attempts of one request, and carries out what `decide_retry` decides after each failure."""

import asyncio
import math
import random
from collections.abc import Callable
from functools import partial
from time import monotonic

from finish_guard.forwarding.adaptations import RequestAdapter
from finish_guard.forwarding.attempt import Attempt, AttemptOptions
from finish_guard.forwarding.context import RequestContext
from finish_guard.forwarding.delivery import deliver_result
from finish_guard.forwarding.queueing import QueueEntry
from finish_guard.models.error_classes import RATE_LIMITED
from finish_guard.models.errors import ErrorDetail, ProxyError
from finish_guard.models.records import Reporter
from finish_guard.retry.failure import is_override_rejected
from finish_guard.retry.handover import Handover
from finish_guard.retry.policy import RetryContext, RetryDecision, StopDecision, decide_retry
from finish_guard.retry.result import AttemptResult
from finish_guard.retry.retained_text import RetainedText, update_retained_text
from finish_guard.retry.state import INITIAL_RETRY_STATE, RetryState
from finish_guard.upstream.selector import HostSelector
from finish_guard.validation.schemas.scheduler import SchemaScheduler


class RetryLoop:
    def __init__(
        self, context: RequestContext, selector: HostSelector, schemas: SchemaScheduler, reporter: Reporter
    ) -> None:
        self._context = context
        self._selector = selector
        self._adapter = RequestAdapter(context)
        self._schemas = schemas
        self._reporter = reporter
        self._downstream = context.request.downstream
        self._record = context.request.record
        self._state = INITIAL_RETRY_STATE
        self._queue_entry = QueueEntry(context, selector)
        self._handover = Handover(
            context.policy, partial(schemas.find_first_violation, request_id=self._record.request_id)
        )
        self._retained_text: RetainedText | None = None

    async def run(self) -> None:
        while True:
            result = await self._run_attempt()
            if not isinstance(result.verdict, ErrorDetail):
                self._selector.record_result(None, result.has_transport_error, has_output=True)
                return await self._deliver(result, result.verdict)
            decision = await self._handle_failure(result, result.verdict)
            if isinstance(decision, StopDecision):
                return await self._stop(decision, result.verdict)
            del result  # Frees its buffers during the delay.
            await asyncio.sleep(decision.delay)

    async def _run_attempt(self) -> AttemptResult:
        is_first_attempt = len(self._state.steps) == 1
        permit = await self._queue_entry.acquire_permit(self._handover.deadline, is_first_attempt)
        if isinstance(permit, AttemptResult):
            return permit
        host = self._selector.current_host
        sent_bytes = self._downstream.sent_bytes
        with permit:
            context = self._adapter.build_context(host)
            result = await Attempt(context, host, self._build_options(permit.record_accepted), self._schemas).run()
            if result.error and result.error.error_class is RATE_LIMITED:
                permit.record_rejection(result.error)
        if result.was_accepted:
            self._adapter.record_acceptance(host)
        if self._downstream.sent_bytes > sent_bytes:  # No earlier attempt can follow part of this one.
            self._handover.discard_candidate()
        return result

    def _build_options(self, on_accepted: Callable[[], None]) -> AttemptOptions:
        overrides = self._state.overrides
        return AttemptOptions(
            self._state,
            self._selector.needs_new_connection,
            self._handover.deadline,
            self._retained_text if overrides.correction and not overrides.prefix_text else None,
            self._handover.get_memory_usage() + self._adapter.get_memory_usage(),
            self._can_retry,
            on_accepted,
        )

    def _can_retry(self, partial_result: AttemptResult) -> bool:
        return isinstance(self._decide(partial_result), RetryDecision)

    async def _handle_failure(self, result: AttemptResult, error: ErrorDetail) -> RetryDecision | StopDecision:
        self._downstream.record_failed_attempt(result.relay)
        self._record.rate_limit_count += result.status == 429 and not result.is_queue_timeout
        can_adapt = self._adapter.adapt_to_error(self._selector.current_host, error)
        if not (result.is_past_deadline or can_adapt):
            host_error = None if is_override_rejected(self._state.overrides, error) else error
            self._selector.record_result(host_error, result.has_transport_error, result.completion.has_output())
        decision = self._decide(result, can_adapt=can_adapt)
        await self._handover.add_result(result, self._state, monotonic())
        if isinstance(decision, StopDecision):
            return decision
        if not decision.is_resend:
            try:
                self._downstream.prepare_merger(result.relay, decision.state.overrides.prefix_text)
            except ProxyError:
                return self._decide(result, can_merge=False)
        if not can_adapt:  # The client must not get a rejection that an adaptation has superseded.
            self._downstream.set_deadline_error(error if self._must_keep_status(result, error) else None)
        self._prepare_retry(decision, result, error)
        return decision

    def _decide(
        self, result: AttemptResult, can_merge: bool = True, can_adapt: bool = False
    ) -> RetryDecision | StopDecision:
        assert result.error
        now = monotonic()
        downstream = self._downstream
        status_deadline = downstream.status_deadline if self._must_keep_status(result, result.error) else math.inf
        retry_context = RetryContext(
            elapsed=now - downstream.started_at,
            jitter=random.random(),
            retry_denial=self._selector.get_retry_denial(result.error),
            has_untried_host=self._selector.is_next_host_untried,
            retry_after=self._selector.retry_after,
            seconds_until_handover=self._handover.deadline - now,
            seconds_until_status_deadline=status_deadline - now,
            deadline_error=downstream.deadline_error,
            sent_event_kind=downstream.sent_event_kind,
            can_merge=can_merge,
            can_adapt=can_adapt,
        )
        settings = self._context.request.settings.retry
        return decide_retry(result, self._state, retry_context, self._context.policy, settings)

    def _must_keep_status(self, result: AttemptResult, error: ErrorDetail) -> bool:
        """Whether a direct client would have got `error` in place of a 200, and could have acted on its status."""
        if error.error_class is RATE_LIMITED:
            return self._context.policy.queue != "batch"
        return not result.was_accepted and not is_override_rejected(self._state.overrides, error)

    def _prepare_retry(self, decision: RetryDecision, result: AttemptResult, error: ErrorDetail) -> None:
        if decision.is_resend:
            self._record.attempts.pop()
        else:
            self._retained_text = update_retained_text(self._retained_text, result.relay, error, decision.state)
            self._report_failed_attempt(decision.state)
        self._state = decision.state
        if decision.consumes_budget:
            self._selector.consume_retry_budget(error)
        if decision.failover:
            self._selector.select_next_host()

    def _report_failed_attempt(self, next_state: RetryState) -> None:
        attempt_record = self._record.attempts[-1]
        attempt_record.next_step = next_state.steps[-1]
        attempt_record.joined = len(next_state.overrides.prefix_text) > len(self._state.overrides.prefix_text)
        self._record.recoveries = next_state.recoveries
        self._reporter.on_attempt_end(self._record, attempt_record)

    async def _stop(self, decision: StopDecision, last_error: ErrorDetail) -> None:
        self._record.gave_up = decision.reason
        result = self._handover.select_result(last_error, self._state, decision.error.usage)
        if result is None:
            raise ProxyError.from_detail(decision.error)
        self._record.handed_over = self._record.attempts[result.attempt_number - 1]
        await self._deliver(result, "allowed")

    async def _deliver(self, result: AttemptResult, verdict: str) -> None:
        self._record.verdict = verdict
        self._record.adaptations = result.adaptations
        await deliver_result(self._context, result, verdict)
