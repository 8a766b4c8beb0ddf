"""Rebuilds request records from the JSON log of any release. Fields that 0.1 and 0.2 did not log are inferred."""

from datetime import UTC, datetime
from itertools import pairwise
from typing import Annotated, Literal, get_args

import msgspec

from finish_guard.models.completion import TokenUsage
from finish_guard.models.error_classes import Retryability
from finish_guard.models.errors import ERROR_SPECS, TruncationCause
from finish_guard.models.records import HTTP_ERROR, SUCCESS_VERDICTS, AttemptRecord, RequestRecord, WaitPhase, WouldHave
from finish_guard.observability.summary.outcomes import build_http_error_key, is_transient
from finish_guard.retry.profile_hint import get_retryability

MAX_UNFINISHED_REQUESTS = 20_000  # Requests whose attempts are retained until their `request` line is read.
MAX_ATTEMPTS_PER_REQUEST_ID = 200

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=2**53)]
_Label = Annotated[str, msgspec.Meta(max_length=128)]
_MISSING_VERDICT = "unknown"  # For an attempt whose line is not in the input.
_DOCKER_LINE_PREFIX = b'{"log":'
_CODES_DETECTED_BEFORE_TEXT = ("empty_output", "invalid_tool_call", "repetition")
_HANDOVER_CODE_BY_CAUSE = dict.fromkeys(get_args(TruncationCause), "output_truncated") | {
    "no_text": "empty_output",
    "blank_run": "empty_output",
    "not_json": "invalid_json",
    "json_scalar": "invalid_json",
}


class _LogLine(msgspec.Struct, gc=False):
    time: Annotated[datetime, msgspec.Meta(tz=True)]
    event: Literal["request", "attempt", "lines dropped"]
    lines: _Count = 0
    verdict: _Label = ""
    request_id: _Label = ""
    client: str | None = None
    dialect: str | None = None
    model: str | None = None
    stream: bool = False
    json: bool = False
    tools: bool = False
    status: _Count | None = None
    seconds: _Seconds = 0
    gave_up: str | None = None
    enforced: bool = True
    discarded_tokens: _Count = 0
    next_step: str | None = None
    cause: _Label | None = None
    attempt: _Count = 0
    upstream: str = ""
    upstream_status: _Count | None = None
    transport_error: _Label | None = None
    first_output_seconds: float | None = None
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    reasoning_tokens: _Count | None = None
    cache_hit_tokens: _Count | None = None
    # Release 0.3 added these fields.
    profiles: str | None = None
    would_have: WouldHave | None = None
    response_model: str | None = None
    attempt_verdict: _Label | None = None
    attempt_cause: _Label | None = None
    joined: bool = False
    carries_on: bool = False
    handed_over: _Count | None = None
    # Release 0.4 added these fields.
    queue_seconds: _Seconds | None = None
    rate_limit_count: _Count | None = None
    client_retry_count: _Count | None = None
    adaptations: str | None = None
    disconnect_phase: WaitPhase | None = None


class _DockerLine(msgspec.Struct, gc=False):
    """The envelope that Docker's json-file driver puts around each line."""

    log: str


_decode_log_line = msgspec.json.Decoder(_LogLine).decode
_decode_docker_line = msgspec.json.Decoder(_DockerLine).decode


class LogReader:
    """Expects each replica's lines in their original order. The lines of several replicas may be interleaved."""

    def __init__(self) -> None:
        self.skipped_lines = 0
        self.dropped_lines = 0  # Lines that a proxy did not write, because the reader of its log was too slow.
        self.inferred_calls = 0  # Requests from before 0.3, whose `would_have` is inferred.
        self.first_timestamp: datetime | None = None
        self.last_timestamp: datetime | None = None
        self._evicted_count = 0
        self._pending_attempts: dict[tuple[str, str | None], list[AttemptRecord]] = {}  # By request id and client.

    @property
    def unfinished_calls(self) -> int:
        """The number of requests that have `attempt` lines and no `request` line."""
        return self._evicted_count + len(self._pending_attempts)

    def parse_line(self, text: bytes) -> RequestRecord | None:
        """Returns the record if `text` is a `request` line."""
        try:
            line = _decode_line(text)
        except ValueError, OverflowError, RecursionError:
            self.skipped_lines += bool(text.strip())
            return None
        if line.event == "lines dropped":
            self.dropped_lines += line.lines
        elif not (line.verdict and line.request_id):
            self.skipped_lines += 1
        elif line.event == "attempt":
            self._store_attempt(line)
        else:
            if not self.last_timestamp or line.time > self.last_timestamp:
                self.last_timestamp = line.time
            if not self.first_timestamp or line.time < self.first_timestamp:
                self.first_timestamp = line.time
            return self._build_request(line)
        return None

    def _store_attempt(self, line: _LogLine) -> None:
        attempts = self._pending_attempts.setdefault((line.request_id, line.client), [])
        attempts.append(_build_attempt(line))
        del attempts[:-MAX_ATTEMPTS_PER_REQUEST_ID]
        if len(self._pending_attempts) > MAX_UNFINISHED_REQUESTS:
            del self._pending_attempts[next(iter(self._pending_attempts))]
            self._evicted_count += 1

    def _build_request(self, line: _LogLine) -> RequestRecord:
        request = RequestRecord(
            line.request_id,
            started_at=0,
            seconds=line.seconds,
            client=line.client,
            dialect=line.dialect,
            model=line.model,
            stream=line.stream,
            tools=line.tools,
            attempts=[_build_attempt(line)] if line.attempt else [],
            verdict=line.verdict,
            status=line.status,
        )
        request.queue_seconds = line.queue_seconds or 0
        request.rate_limit_count = line.rate_limit_count or 0
        request.client_retry_count = line.client_retry_count or 0
        if line.adaptations:
            request.adaptations = line.adaptations.split(",")
        if line.verdict != "complete" or line.attempt != 1:  # Nearly every line needs no further fields.
            self._add_error_fields(request, line)
        return request

    def _add_error_fields(self, request: RequestRecord, line: _LogLine) -> None:
        request.enforced = line.enforced
        request.would_have = line.would_have
        request.gave_up = line.gave_up
        request.disconnect_phase = line.disconnect_phase
        request.is_relayed = not line.enforced and line.status == 200
        request.profiles = line.profiles.split(",") if line.profiles else ()
        if not request.attempts:
            return
        if line.attempt > 1:
            request.attempts[:0] = self._pop_earlier_attempts(line)
            for previous, attempt in pairwise(request.attempts):
                attempt.step = previous.next_step or attempt.step
        if line.attempt_verdict:
            request.attempts[-1].verdict = line.attempt_verdict
            request.attempts[-1].cause = line.attempt_cause
            handed_over = (attempt for attempt in request.attempts if attempt.number == line.handed_over)
            request.handed_over = next(handed_over, None)
        if line.profiles is None:
            _infer_missing_fields(request, line)
            self.inferred_calls += bool(request.would_have)

    def _pop_earlier_attempts(self, line: _LogLine) -> list[AttemptRecord]:
        """Concurrent requests may share an id, so each takes only one attempt of each number."""
        key = line.request_id, line.client
        attempts_by_number: dict[int, AttemptRecord] = {}
        for attempt in self._pending_attempts.pop(key, ()):
            if attempt.number < line.attempt and attempt.number not in attempts_by_number:
                attempts_by_number[attempt.number] = attempt
            else:
                self._pending_attempts.setdefault(key, []).append(attempt)
        if attempts_by_number:
            return [attempts_by_number[number] for number in sorted(attempts_by_number)]
        # The log was rotated or filtered. The number of discarded tokens is known, but not their kind or model.
        discarded_tokens = line.discarded_tokens if line.verdict in SUCCESS_VERDICTS else 0
        return [AttemptRecord(1, "first", "", verdict=_MISSING_VERDICT, token_usage=TokenUsage(discarded_tokens))]


def _decode_line(text: bytes) -> _LogLine:
    json_text = text[text.find(b"{") :]  # kubectl and Compose prefix each line with the replica's name.
    if json_text.startswith(_DOCKER_LINE_PREFIX):
        line = _decode_log_line(_decode_docker_line(json_text).log)
    else:
        line = _decode_log_line(json_text)
    line.time.astimezone(UTC)  # This raises OverflowError for a corrupt year.
    return line


def _build_attempt(line: _LogLine) -> AttemptRecord:
    return AttemptRecord(
        line.attempt,
        "first",
        line.upstream,
        started_at=0,
        verdict=line.verdict,
        cause=line.cause,
        upstream_status=line.upstream_status,
        transport_error=line.transport_error,
        response_model=line.response_model,
        token_usage=TokenUsage(
            line.prompt_tokens, line.completion_tokens, line.reasoning_tokens, line.cache_hit_tokens
        ),
        next_step=line.next_step,
        joined=line.joined,
        is_continuation=line.carries_on,
    )


def _infer_missing_fields(request: RequestRecord, line: _LogLine) -> None:
    """Sets the fields that releases 0.1 and 0.2 did not log."""
    *earlier_attempts, last_attempt = request.attempts
    if line.verdict == "allowed" and line.gave_up:
        last_attempt.verdict = _HANDOVER_CODE_BY_CAUSE.get(line.cause or "", "invalid_tool_call")
        request.handed_over = last_attempt
    elif earlier_attempts and (line.upstream_status or 0) >= 400 and line.verdict != "content_filter":
        # The line's verdict and cause may be those of the error that this attempt was to recover from.
        last_attempt.verdict = HTTP_ERROR
        last_attempt.cause = None
    if line.discarded_tokens < sum(attempt.billed_tokens for attempt in earlier_attempts):
        for previous, attempt in pairwise(request.attempts):
            previous.joined = previous.next_step in ("continue", "resume")
            attempt.is_continuation = previous.joined or previous.is_continuation
    if not line.enforced and not request.is_success:
        request.would_have = _infer_would_have(line)


def _infer_would_have(line: _LogLine) -> WouldHave | None:
    """Assumes the default policy."""
    if line.verdict == HTTP_ERROR:
        return "tried_again" if is_transient(build_http_error_key(line.upstream_status or 0)) else "refused"
    if line.verdict not in ERROR_SPECS:
        return None
    retryability = get_retryability(line.verdict)
    if retryability is Retryability.NEVER or (retryability is Retryability.IF_STREAMING and not line.stream):
        return "refused"
    return "refused" if _has_sent_text(line) else "tried_again"


def _has_sent_text(line: _LogLine) -> bool:
    """Whether the client would have received text before the error, which prevents a retry."""
    if not line.stream or line.json or line.verdict in _CODES_DETECTED_BEFORE_TEXT:
        return False
    has_only_reasoning = line.completion_tokens == (line.reasoning_tokens or 0)
    return line.first_output_seconds is not None and not has_only_reasoning
