"""The records of a request and its attempts, and the reporter that passes them to the sinks.

No field may contain a prompt, a completion or a key.
"""

import logging
import random
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, runtime_checkable

from finish_guard.models.completion import TokenUsage
from finish_guard.models.errors import ERROR_SPECS, ErrorDetail

# A verdict is one of SUCCESS_VERDICTS, a code in ERROR_SPECS, HTTP_ERROR or CLIENT_LEFT.
SUCCESS_VERDICTS = frozenset({"complete", "allowed", "unchecked"})
HTTP_ERROR = "http_error"
CLIENT_LEFT = "client_left"
# The error codes that describe a completion. The other codes describe the request or the proxy.
COMPLETION_ERROR_CODES = frozenset(code for code, spec in ERROR_SPECS.items() if spec.type == "incomplete_completion")

TokenFate = Literal["delivered", "joined", "resent", "discarded"]
TokenKind = Literal["cache_hit", "cache_miss", "reasoning", "output"]
WouldHave = Literal["tried_again", "refused", "handed_over"]
WaitPhase = Literal["proxy_queue", "retry_delay", "upstream_silent", "upstream_queue", "generating"]

_MAX_LABEL_CHARS = 128
_REQUEST_ID_PATTERN = re.compile(rb"[!-~]{1,%d}" % _MAX_LABEL_CHARS)

log = logging.getLogger("finish_guard")


def get_verdict_name(verdict: str | ErrorDetail) -> str:
    if isinstance(verdict, str):
        return verdict
    return HTTP_ERROR if verdict.http_error else verdict.code


def get_or_create_request_id(header_value: bytes | None) -> str:
    """Returns the client's request id if it is safe in a header and a log line, and otherwise a random id."""
    if header_value and _REQUEST_ID_PATTERN.fullmatch(header_value):
        return header_value.decode()
    return f"{random.getrandbits(128):032x}"


def truncate_label(text: str | None) -> str | None:
    """Limits a name or id from a client or an upstream to `_MAX_LABEL_CHARS`. An empty string becomes None."""
    return text[:_MAX_LABEL_CHARS] if text else None


@dataclass(slots=True, eq=False)
class AttemptRecord:
    number: int
    step: str  # One of first, retry, resample, correct, rescue, regenerate, continue and resume.
    upstream: str
    started_at: float = field(default_factory=time.monotonic)
    seconds: float = 0
    first_output_seconds: float | None = None
    last_received_at: float | None = None  # The monotonic time of the latest body bytes.
    verdict: str | None = None  # None if the attempt was not validated. See `RequestRecord.get_attempt_verdict`.
    cause: str | None = None  # The check that failed, or the limit that truncated the completion.
    # The next three are independent: a connection can drop after status 200, and even after a finish reason.
    upstream_status: int | None = None
    transport_error: str | None = None  # One of dns, connect, tls, proxy, protocol, dropped and timeout.
    finish_reason: str | None = None
    response_id: str | None = None
    response_model: str | None = None
    system_fingerprint: str | None = None
    ds_trace_id: str | None = None
    upstream_request_id: str | None = None  # From the x-request-id or request-id response header.
    token_usage: TokenUsage = field(default_factory=TokenUsage)
    next_step: str | None = None  # None on the last attempt.
    joined: bool = False  # The next attempt was requested as a continuation of this attempt's text.
    is_continuation: bool = False  # This attempt continues earlier text.

    @property
    def billed_tokens(self) -> int:
        """The prompt and completion tokens that the upstream reported. An interrupted attempt reports none."""
        return (self.token_usage.prompt or 0) + (self.token_usage.completion or 0)


@dataclass(slots=True)
class RequestRecord:
    request_id: str
    traceparent: str | None = None
    started_at: float = field(default_factory=time.monotonic)
    seconds: float = 0
    client: str | None = None  # The app's name. It is only a label, and grants no access.
    dialect: str | None = None  # None for a passthrough request.
    model: str | None = None
    stream: bool = False
    json: bool = False
    tools: bool = False
    profiles: Sequence[str] = ()
    enforced: bool = True  # If False, `verdict` is recorded but does not affect the response.
    would_have: WouldHave | None = None  # With enforce = false: how enforce = true would have handled the error.
    would_step: str | None = None  # With enforce = false: the step that enforce = true would have run next.
    attempts: list[AttemptRecord] = field(default_factory=list)
    verdict: str = CLIENT_LEFT
    status: int | None = None  # The HTTP status that was sent to the client.
    is_relayed: bool = False  # With enforce = false: the upstream's response was relayed regardless of `verdict`.
    gave_up: str | None = None  # The reason why no further attempt was made.
    handed_over: AttemptRecord | None = None  # The failed attempt that `policy.hand_over` delivered to the client.
    recoveries: Sequence[str] = ()  # The correct, rescue, regenerate, continue and resume steps that were run.
    adaptations: Sequence[str] = ()  # The names from `policy.adaptations` that changed the request.
    client_retry_count: int = 0  # From x-stainless-retry-count: how often the client's SDK had sent this request.
    rate_limit_count: int = 0  # The upstream's 429 responses. One that is followed by a resend is not in `attempts`.
    queue_seconds: float = 0  # The total duration of the finished waits in the proxy's concurrency queue.
    queued_at: float | None = None  # The monotonic time at which the current wait in that queue started.
    disconnect_phase: WaitPhase | None = None  # The `wait_phase` in which the client disconnected.

    def start_queueing(self) -> None:
        self.queued_at = time.monotonic()

    def stop_queueing(self) -> None:
        if self.queued_at is not None:
            self.queue_seconds += time.monotonic() - self.queued_at
            self.queued_at = None

    @property
    def wait_phase(self) -> WaitPhase | None:
        """What an unfinished request is waiting for. None until it has been queued or sent upstream."""
        if self.queued_at is not None:
            return "proxy_queue"
        if not self.attempts:
            return "proxy_queue" if self.queue_seconds or self.rate_limit_count else None
        attempt = self.attempts[-1]
        if attempt.next_step:
            return "retry_delay"
        if attempt.last_received_at is None:
            return "upstream_silent"
        # In a non-streaming response, keep-alives do not show whether generation has started.
        if self.stream and attempt.first_output_seconds is None:
            return "upstream_queue"
        return "generating"

    @property
    def is_success(self) -> bool:
        return self.verdict in SUCCESS_VERDICTS

    @property
    def is_recovered(self) -> bool:
        """Whether a later attempt succeeded. It is False after a handover, which sets `gave_up`."""
        return self.is_success and len(self.attempts) > 1 and not self.gave_up

    @property
    def deciding_attempt(self) -> AttemptRecord | None:
        """The attempt that `verdict` describes. It is not the last one if a recovery failed with another error."""
        if len(self.attempts) == 1:
            return self.attempts[0]
        if self.handed_over:
            return self.handed_over
        for attempt in reversed(self.attempts):
            if self.get_attempt_verdict(attempt) == self.verdict:
                return attempt
        return self.attempts[-1] if self.attempts else None

    def get_attempt_verdict(self, attempt: AttemptRecord) -> str:
        return attempt.verdict or self.verdict

    def get_token_fate(self, attempt: AttemptRecord, kind: TokenKind = "output") -> TokenFate:
        """Returns how the `kind` tokens of `attempt` were used. Valid only after the request has ended."""
        if not self.is_success:
            return "discarded" if self.enforced else "delivered"
        if len(self.attempts) == 1:
            return "delivered"
        fate = self._get_output_fate(attempt, self.handed_over or self.attempts[-1])
        is_prompt = kind in ("cache_hit", "cache_miss")
        if is_prompt and attempt.is_continuation and fate != "discarded":
            return "resent"  # A single attempt would have been billed for the prompt only once.
        return fate

    def _get_output_fate(self, attempt: AttemptRecord, delivered_attempt: AttemptRecord) -> TokenFate:
        if attempt is delivered_attempt:
            return "delivered"
        later_attempts = self.attempts[self.attempts.index(attempt) + 1 : self.attempts.index(delivered_attempt) + 1]
        if attempt.joined and later_attempts and all(later.is_continuation for later in later_attempts):
            return "joined"
        return "discarded"

    @property
    def pending_discarded_tokens(self) -> int:
        """The value that `discarded_tokens` will have if the running attempt succeeds."""
        return sum(
            attempt.billed_tokens
            for attempt in self.attempts
            if self._get_output_fate(attempt, self.attempts[-1]) == "discarded"
        )

    @property
    def discarded_tokens(self) -> int:
        if self.is_success and len(self.attempts) == 1:
            return 0  # The fast path for almost every request.
        return sum(attempt.billed_tokens for attempt in self.attempts if self.get_token_fate(attempt) == "discarded")


class ResourceUsage(Protocol):
    """The current number of requests and buffered bytes in the process."""

    in_flight: int
    held_bytes: int
    max_held_bytes: int


class ConcurrencyUsage(Protocol):
    """The current state of the concurrency limiter for one key and model."""

    @property
    def model(self) -> str: ...

    @property
    def limit(self) -> int: ...

    @property
    def queue_depth(self) -> int: ...

    @property
    def is_low_balance(self) -> bool: ...


ConcurrencyByUpstream = Mapping[str, Sequence[ConcurrencyUsage]]


class RecordSink(Protocol):
    def on_attempt_end(self, request: RequestRecord, attempt: AttemptRecord) -> None: ...

    def on_request_end(self, request: RequestRecord) -> None: ...


@runtime_checkable
class RequestStartSink(Protocol):
    """A sink that is also notified when a completion request starts. It must not retain `body` or `headers`."""

    def on_request_start(self, request: RequestRecord, body: bytes, headers: Mapping[bytes, bytes]) -> None: ...


class Reporter:
    """Passes each record to every sink. An exception in a sink is logged and does not affect the response."""

    def __init__(self, sinks: Sequence[RecordSink]) -> None:
        self._sinks = sinks
        self._start_sinks = [sink for sink in sinks if isinstance(sink, RequestStartSink)]

    def on_request_start(self, request: RequestRecord, body: bytes, headers: Mapping[bytes, bytes]) -> None:
        for sink in self._start_sinks:
            try:
                sink.on_request_start(request, body, headers)
            except Exception:
                log.exception("reporting failed")

    def on_attempt_end(self, request: RequestRecord, attempt: AttemptRecord) -> None:
        for sink in self._sinks:
            try:
                sink.on_attempt_end(request, attempt)
            except Exception:
                log.exception("reporting failed")

    def on_request_end(self, request: RequestRecord) -> None:
        request.seconds = time.monotonic() - request.started_at
        if request.verdict == CLIENT_LEFT and request.dialect:
            request.disconnect_phase = request.wait_phase
        if request.attempts and not request.attempts[-1].next_step:
            self.on_attempt_end(request, request.attempts[-1])
        for sink in self._sinks:
            try:
                sink.on_request_end(request)
            except Exception:
                log.exception("reporting failed")
