"""One attempt, in three phases: send the request, relay the body, and validate the response."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from msgspec import Struct

from finish_guard.forwarding.context import RequestContext
from finish_guard.forwarding.downstream import ResponseState
from finish_guard.forwarding.exchange import TIMEOUT_FAILURE, UpstreamExchange
from finish_guard.forwarding.guard_headers import build_guard_headers
from finish_guard.forwarding.relay_factory import create_relay
from finish_guard.forwarding.resource_limiter import YIELD_THRESHOLD_BYTES
from finish_guard.forwarding.timeouts import AttemptTimeouts
from finish_guard.forwarding.upstream_request import build_upstream_request, create_overlap_matcher
from finish_guard.models.errors import ErrorDetail, ProxyError
from finish_guard.models.headers import Headers
from finish_guard.models.records import AttemptRecord, get_verdict_name, truncate_label
from finish_guard.retry.result import AttemptResult
from finish_guard.retry.retained_text import RetainedText
from finish_guard.retry.state import INITIAL_RETRY_STATE, RetryState
from finish_guard.streaming.relay import BUFFERING, IDLE, FeedResult
from finish_guard.upstream.headers import MANAGED_HEADERS, filter_response_headers
from finish_guard.upstream.host import UpstreamHost
from finish_guard.validation import checks
from finish_guard.validation.completion import (
    SuccessVerdict,
    add_completion_details,
    find_allowed_truncation,
    validate_completion,
)
from finish_guard.validation.schemas.scheduler import SchemaScheduler

_CHECK_INTERVAL_BYTES = 16 * 1024
# Buffered output is read in batches. The delay between reads is a fraction of the attempt's duration so far.
_BATCH_DELAY_FRACTION = 0.05
_MIN_BATCH_DELAY_SECONDS = 0.02
_MAX_BATCH_DELAY_SECONDS = 0.25
_MAX_BATCH_BYTES = 32 * 1024  # After a larger read, more bytes are probably waiting.


class AttemptOptions(Struct, frozen=True):
    """What earlier attempts mean for this one. The defaults describe a first attempt."""

    state: RetryState = INITIAL_RETRY_STATE
    force_new_connection: bool = False
    deadline: float = math.inf  # If finite, nothing is sent before the verdict.
    retained_text: RetainedText | None = None  # If set, nothing is sent before the verdict.
    retained_bytes: int = 0  # The memory that earlier attempts still use.
    # Whether another attempt would follow this result. If so, an early error such as a loop cancels the attempt.
    can_retry: Callable[[AttemptResult], bool] = lambda _: False
    on_accepted: Callable[[], None] = lambda: None  # Called when the host answers with a 2xx.


class Attempt:
    def __init__(
        self, context: RequestContext, host: UpstreamHost, options: AttemptOptions, schemas: SchemaScheduler
    ) -> None:
        state = options.state
        self._context = context
        self._host = host
        self._options = options
        self._schemas = schemas
        self._downstream = context.request.downstream
        self._params = state.overrides.apply_to_params(context.params)
        self._record = AttemptRecord(
            len(state.steps), state.steps[-1], host.name, is_continuation=bool(state.overrides.prefix_text)
        )
        self._overlap = create_overlap_matcher(context, state.overrides, host)
        buffer_all = options.deadline < math.inf or options.retained_text is not None
        self._relay = create_relay(context, state, self._overlap, buffer_all)
        self._completion = self._relay.completion
        timeout_settings = context.request.settings.timeouts
        self._timeouts = AttemptTimeouts(timeout_settings, self._params.stream, options.deadline)
        self._max_batch_delay = min(_MAX_BATCH_DELAY_SECONDS, timeout_settings.stall / 10)
        self._exchange = UpstreamExchange(host, self._timeouts)
        self._check_stream = checks.create_stream_checker(self._params, context.policy) if self._params.stream else None
        self._started_at = monotonic()
        self._retained_bytes = len(context.body) + options.retained_bytes
        self._response_headers: Headers = []  # Those that may be forwarded to the client.
        self._received_bytes = 0
        self._next_check_at_bytes = 0
        self._is_before_first_token = self._params.stream
        self._is_body_read = False

    async def run(self) -> AttemptResult:
        try:
            with self._exchange:
                if await self._send_request():
                    await self._offer_headers()
                    await self._relay_body()
        finally:  # Also when the client has disconnected.
            self._update_record()
        return await self._validate_response()

    async def _send_request(self) -> bool:
        """Returns True if the host has accepted the request."""
        context = self._context
        options = self._options
        request = build_upstream_request(
            context, options.state.overrides, self._host, self._overlap, options.force_new_connection
        )
        context.request.record.attempts.append(self._record)
        if isinstance(request.body, bytes) and request.body is not context.body:
            self._retained_bytes += len(request.body)
            self._reserve_memory()
        if self._completion.error:
            return False
        if self._downstream.deadline_error:
            self._timeouts.start_headers_timeout(self._downstream.status_deadline)
        is_accepted = await self._exchange.send_request(request)
        self._response_headers = filter_response_headers(self._exchange.headers, MANAGED_HEADERS)
        return is_accepted

    async def _offer_headers(self) -> None:
        """Gives the downstream the headers to send if the response must start before the verdict."""
        context = self._context
        self._options.on_accepted()
        self._record.upstream_status = self._exchange.status
        headers = self._response_headers + build_guard_headers(context.request.record, "pending")
        if context.is_monitor_only_stream:
            context.request.record.is_relayed = True
            await self._downstream.start_raw_body(200, headers)
        elif self._params.stream and not context.policy.is_buffered:
            self._downstream.set_pending_headers(headers, max_delay=context.policy.hold)
        else:
            self._downstream.set_pending_headers(headers, max_delay=math.inf)
        self._timeouts.start_first_token_timeout()

    async def _relay_body(self) -> None:
        """Every token passes through this loop."""
        exchange = self._exchange
        completion = self._completion
        downstream = self._downstream
        timeouts = self._timeouts
        flush_deadline = math.inf
        while (chunk := await exchange.read(flush_deadline)) != b"":
            now = monotonic()
            if chunk is None:  # The flush deadline has passed.
                chunk = b""
            else:
                self._record.last_received_at = now
            fed = self._relay.feed(chunk, now)
            flush_deadline = fed.flush_deadline
            self._received_bytes += len(chunk)
            if fed.data:
                if downstream.state < ResponseState.SENDING_EVENTS:
                    await downstream.start_events(completion)
                timeouts.pause()
                await downstream.write(fed.data)
                timeouts.resume()
            elif chunk:
                self._record_unsent_chunk(fed, now)
            if self._is_before_first_token and completion.has_output():
                self._record_first_token(now)
            if self._received_bytes >= self._next_check_at_bytes:
                self._check_partial_response()
            if (completion.error or completion.is_terminated) and self._should_stop_reading():
                return
            if len(chunk) >= YIELD_THRESHOLD_BYTES:
                await self._context.request.permit.limiter.yield_to_event_loop()
            elif fed.state is BUFFERING and (delay := self._get_batch_delay(len(chunk), flush_deadline, now)):
                await asyncio.sleep(delay)
        self._is_body_read = True

    def _record_unsent_chunk(self, fed: FeedResult, now: float) -> None:
        self._downstream.record_upstream_activity()
        # A keep-alive is progress only while the upstream has the request in its queue.
        if fed.state is not IDLE or self._is_before_first_token:
            self._timeouts.reset(now)

    def _record_first_token(self, now: float) -> None:
        self._is_before_first_token = False
        self._timeouts.stop_first_token_timeout()
        self._record.first_output_seconds = now - self._started_at

    def _check_partial_response(self) -> None:
        """Applies the size limits and the incremental checks. A failure sets the completion's error."""
        completion = self._completion
        max_bytes = self._context.request.settings.server.max_response_bytes
        self._next_check_at_bytes = min(self._received_bytes + _CHECK_INTERVAL_BYTES, max_bytes + 1)
        self._relay.trim_reasoning()
        if self._received_bytes > max_bytes:
            completion.set_error(ErrorDetail("response_too_large"))
        self._reserve_memory()
        if not self._check_stream or completion.is_terminated or completion.error:
            return
        # A loop or a run of whitespace may still end well, so the last attempt is never cancelled.
        early_error = self._check_stream(completion)
        if early_error and self._options.can_retry(self._build_result(early_error)):
            completion.set_error(early_error)

    def _should_stop_reading(self) -> bool:
        if self._context.is_monitor_only_stream:
            return False
        if self._completion.is_terminated:
            self._timeouts.start_close_timeout()
        return self._completion.error is not None

    def _get_batch_delay(self, chunk_bytes: int, flush_deadline: float, now: float) -> float:
        """Returns the seconds to wait before the next read of buffered output, or 0."""
        if chunk_bytes >= _MAX_BATCH_BYTES or self._completion.get_effective_finish_reason():
            return 0
        delay = min((now - self._started_at) * _BATCH_DELAY_FRACTION, self._max_batch_delay)
        return delay if _MIN_BATCH_DELAY_SECONDS <= delay < flush_deadline - now else 0

    async def _validate_response(self) -> AttemptResult:
        context = self._context
        if self._exchange.http_error:
            self._completion.set_error(self._exchange.http_error)
        self._relay.finish(self._get_transport_error())
        if retained_text := self._options.retained_text:
            history = self._options.state.build_merge_history()
            self._relay = retained_text.merge_into(
                self._relay, self._params, history, context.request.dialect.create_merger
            )

        verdict = await self._get_verdict()
        self._update_completion_record()
        self._record.verdict = get_verdict_name(verdict)
        if isinstance(verdict, ErrorDetail):
            self._record.cause = verdict.cause
            return self._build_result(self._host.redact_error(verdict))
        result = self._build_result(verdict)
        if verdict == "allowed":
            result.allowed_truncation = find_allowed_truncation(self._params, self._completion)
        return result

    async def _get_verdict(self) -> SuccessVerdict | ErrorDetail:
        policy = self._context.policy
        compatibility = self._host.compatibility
        verdict = validate_completion(self._params, self._completion, policy, compatibility)
        has_no_proven_error = verdict.is_suspicion if isinstance(verdict, ErrorDetail) else verdict == "complete"
        if has_no_proven_error and (self._params.schema or self._params.has_tools or policy.required_pattern):
            schema_checks = checks.iter_schema_checks(self._params, self._completion, policy)
            violation = await self._schemas.find_first_violation(schema_checks, self._context.request.record.request_id)
            if violation:
                return add_completion_details(violation, self._completion, policy, compatibility)
        return verdict

    def _build_result(self, verdict: SuccessVerdict | ErrorDetail) -> AttemptResult:
        failure = self._exchange.transport_failure
        return AttemptResult(
            verdict,
            self._params,
            self._relay,
            len(self._options.state.steps),
            self._exchange.status,
            self._response_headers,
            duration=monotonic() - self._started_at,
            is_body_complete=self._is_body_read and failure is None,
            has_transport_error=failure is not None,
            is_past_deadline=failure is TIMEOUT_FAILURE and self._timeouts.is_past_caller_deadline,
            adaptations=self._context.adaptations,
            used_follow_up=self._overlap is not None and self._overlap.mode == "follow_up",
        )

    def _get_transport_error(self) -> ErrorDetail | None:
        failure = self._exchange.transport_failure
        if failure is TIMEOUT_FAILURE:
            return self._timeouts.build_error()
        return failure.error if failure else None

    def _reserve_memory(self) -> None:
        """A failure sets the completion's error, so that an earlier completion can still be handed over."""
        try:
            self._context.request.permit.reserve_memory(self._retained_bytes + self._relay.get_memory_usage())
        except ProxyError as error:
            self._completion.set_error(error.detail)

    def _update_record(self) -> None:
        if self._completion.is_terminated and self._exchange.transport_failure is TIMEOUT_FAILURE:
            self._exchange.transport_failure = None  # The completion arrived, and only the body was left open.
        self._exchange.update_record(self._record)
        self._update_completion_record()

    def _update_completion_record(self) -> None:
        record = self._record
        completion = self._completion
        finish = completion.get_effective_finish_reason(self._host.compatibility.accept_reasons)
        record.finish_reason = truncate_label(finish[1]) if finish else None
        record.response_id = truncate_label(completion.id)
        record.response_model = truncate_label(completion.model)
        record.system_fingerprint = truncate_label(completion.system_fingerprint)
        record.token_usage = completion.token_usage
