"""The response to one client: its state, its deadline, its heartbeats, and what the client has received."""

import asyncio
import math
from collections.abc import Awaitable
from enum import IntEnum, auto
from time import monotonic
from typing import Protocol

from msgspec import Struct

from finish_guard.continuation.merger import ResponseMerger
from finish_guard.continuation.relay import create_merger
from finish_guard.dialects.base import Dialect
from finish_guard.dialects.errors import ClientError
from finish_guard.models.completion import Completion
from finish_guard.models.errors import ErrorDetail, UpstreamErrorResponse
from finish_guard.models.headers import Headers, get_header
from finish_guard.streaming import sse
from finish_guard.streaming.relay import Relay
from finish_guard.streaming.response_parser import KEEP_ALIVE

_JSON_CONTENT_TYPE = b"application/json"
_EVENT_STREAM_CONTENT_TYPE = b"text/event-stream; charset=utf-8"
# After a long silence an upstream may send its whole response at once. The verdict can then still choose the status.
_VERDICT_GRACE_SECONDS = 0.3


class ResponseWriter(Protocol):
    def send_headers(self, status: int, headers: Headers) -> Awaitable[None]: ...

    def send_body(self, data: bytes, more_body: bool = True) -> Awaitable[None]: ...


class ResponseState(IntEnum):
    """The state only increases."""

    IDLE = auto()  # Nothing was sent, so any status is possible.
    HEADERS_SENT = auto()  # The 200 was sent, and at most heartbeats after it.
    SENDING_EVENTS = auto()  # Complete events were sent. A heartbeat or an error event can follow them.
    SENDING_RAW_BODY = auto()  # The bytes sent may end inside an event, so nothing can be inserted.
    CLOSED = auto()


class HeartbeatSchedule(Struct, frozen=True):
    """How long a client may receive nothing. All values are seconds."""

    headers_delay: float  # From the start of the request to the 200.
    interval: float  # Between heartbeats, after the 200.
    # These two apply while the upstream sends bytes that are not forwarded. A direct client would receive those.
    active_headers_delay: float = math.inf
    active_interval: float = math.inf


class Downstream:
    """Only this class changes the response state. Other classes call its methods and read its public attributes."""

    def __init__(self, writer: ResponseWriter, dialect: Dialect) -> None:
        self.state = ResponseState.IDLE
        self.status: int | None = None
        self.dialect = dialect
        self.started_at = monotonic()
        self.headers_deadline = math.inf
        self.deadline_error: ErrorDetail | None = None  # The client gets it in place of the 200 at `headers_deadline`.

        # What the client has received from the attempts.
        self.sent_bytes = 0
        self.sent_event_kind = KEEP_ALIVE  # The greatest kind among the events of the finished attempts.
        self.merger: ResponseMerger | None = None  # Rewrites the next attempt to follow those events.
        self._identity: Completion | None = None  # The id, model and time that heartbeats and errors repeat.
        self._last_chunk = b""

        self._writer = writer
        self._is_stream = False
        self._content_type: bytes | None = None  # Used if the upstream sends none.
        self._pending_headers: Headers = [(b"x-finish-guard-verdict", b"pending")]
        self._schedule = HeartbeatSchedule(math.inf, math.inf)
        self._last_write_at = self.started_at
        self._silent_since = self.started_at  # The time of `_last_chunk`, or of the last regular heartbeat.
        self._upstream_active_at = self.started_at  # The first activity after `_last_write_at`, if it is later.
        self._is_kept_alive = False
        self._heartbeat_count = 0  # Regular heartbeats since `_last_chunk`.
        self._timer: asyncio.TimerHandle | None = None
        self._timer_deadline = math.inf
        self._heartbeat_task: asyncio.Task[None] | None = None
        self._is_writing_heartbeat = False  # That task is waiting for a slow client.

    def expect_completion(self, is_stream: bool) -> None:
        self._is_stream = is_stream
        self._content_type = _EVENT_STREAM_CONTENT_TYPE if is_stream else _JSON_CONTENT_TYPE

    def start_heartbeat(self, schedule: HeartbeatSchedule) -> None:
        self._schedule = schedule
        self.headers_deadline = self.started_at + schedule.headers_delay
        self._schedule_timer()

    @property
    def first_event_deadline(self) -> float:
        """When a stream's first event is sent without output, so that heartbeats can be events."""
        return self.started_at + self._schedule.headers_delay

    @property
    def status_deadline(self) -> float:
        """Until when an HTTP error can keep its status. It is infinite if there is no status left to protect."""
        return self.headers_deadline if self.state is ResponseState.IDLE else math.inf

    def set_deadline_error(self, error: ErrorDetail | None) -> None:
        """Suppresses the 200, which would hide `error`. The caller must stop waiting at `status_deadline`."""
        self.deadline_error = error if self.state is ResponseState.IDLE else None
        self._schedule_timer()

    def set_pending_headers(self, headers: Headers, max_delay: float) -> None:
        """For a 200 from the upstream: the headers to send within `max_delay`, unless the verdict comes first."""
        self._pending_headers = headers
        self.headers_deadline = min(self.headers_deadline, monotonic() + max_delay)
        self.deadline_error = None
        self.record_upstream_activity()
        self._schedule_timer()

    def record_upstream_activity(self) -> None:
        """For bytes from the upstream that are not forwarded."""
        if self._upstream_active_at <= self._last_write_at:
            self._upstream_active_at = monotonic()
            self._schedule_timer()

    def set_keep_alive(self, is_enabled: bool) -> None:
        """While enabled, the client gets heartbeats as if the upstream were sending bytes."""
        self._is_kept_alive = is_enabled
        self._schedule_timer()

    def record_failed_attempt(self, relay: Relay) -> None:
        self.sent_event_kind = max(self.sent_event_kind, relay.get_sent_output().event_kind)

    def prepare_merger(self, failed_relay: Relay, prefix_text: bytes) -> None:
        """Raises `ProxyError` if no attempt can follow the events of `failed_relay`."""
        if prefix_text or self.sent_event_kind is not KEEP_ALIVE:
            self.merger = create_merger(failed_relay, prefix_text, self.dialect.create_merger)
        else:
            self.merger = None

    async def start_events(self, completion: Completion) -> None:
        """Call before the first events that are sent ahead of the verdict."""
        first = self.merger.completion if self.merger else completion
        self._identity = Completion(id=first.id, created=first.created, model=first.model)
        await self._send_headers(200, self._pending_headers, ResponseState.SENDING_EVENTS)

    async def start_raw_body(self, status: int, headers: Headers) -> None:
        """Stops the heartbeats. `status` and `headers` are ignored if the 200 was already sent."""
        await self._send_headers(status, headers, ResponseState.SENDING_RAW_BODY)

    def write(self, data: bytes) -> Awaitable[None]:
        """Every token passes through here, so this method is not a coroutine and does not touch the timer."""
        self.sent_bytes += len(data)
        self._last_chunk = data
        self._silent_since = self._last_write_at = monotonic()
        self._heartbeat_count = 0
        return self._writer.send_body(data)

    async def finish(self, data: bytes = b"") -> None:
        self.close()
        await self._writer.send_body(data, more_body=False)

    def close(self) -> None:
        """Unless `finish` was called, the server aborts the connection."""
        self._set_state(ResponseState.CLOSED)

    async def send_error(self, response: UpstreamErrorResponse, error: ClientError, close_cleanly: bool) -> bool:
        """Sends `response` if any status is still possible, and otherwise `error` in a form that no client accepts.

        Returns True if an error event was sent and the caller must abort the connection after it.
        """
        state = self.state
        if state is ResponseState.IDLE:
            length = (b"content-length", b"%d" % len(response.body))
            self._content_type = None
            await self._send_headers(response.status, [*response.headers, length], ResponseState.CLOSED)
            await self.finish(response.body)
            return False
        self.close()
        if state >= ResponseState.SENDING_RAW_BODY:
            return False
        if not self._is_stream:  # SDKs accept any JSON under a 200, so this body is not JSON.
            await self.finish(b"finish-guard error: " + self.dialect.build_error_body(error))
            return False
        events = self.dialect.build_error_events(error, self._identity, self._last_chunk)
        await self._writer.send_body(events, more_body=not close_cleanly)
        return not close_cleanly

    def _set_state(self, state: ResponseState) -> None:
        self.state = max(self.state, state)
        if self.state < ResponseState.SENDING_RAW_BODY:
            return
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._heartbeat_task and self._is_writing_heartbeat:  # It could otherwise resume inside an event.
            self._heartbeat_task.cancel()
            self._heartbeat_task = None  # A cancelled task refers to this object through its traceback.

    async def _send_headers(self, status: int, headers: Headers, next_state: ResponseState) -> None:
        was_idle = self.state is ResponseState.IDLE
        self._set_state(next_state)
        if not was_idle:
            return
        self.status = status
        self.deadline_error = None
        self._last_write_at = monotonic()
        self._schedule_timer()
        if self._content_type and not get_header(headers, b"content-type"):
            headers = [(b"content-type", self._content_type), (b"cache-control", b"no-cache"), *headers]
        await self._writer.send_headers(status, headers)

    def _get_next_deadline(self) -> float:
        """When the 200 or the next heartbeat is due."""
        is_active = self._is_kept_alive or self._upstream_active_at > self._last_write_at
        if self.state is not ResponseState.IDLE:
            active_deadline = self._last_write_at + self._schedule.active_interval if is_active else math.inf
            return min(self._silent_since + self._schedule.interval, active_deadline)
        if self.deadline_error:
            return math.inf
        if not is_active:
            return self.headers_deadline
        active_deadline = self.started_at + self._schedule.active_headers_delay
        return min(self.headers_deadline, max(active_deadline, self._upstream_active_at + _VERDICT_GRACE_SECONDS))

    def _schedule_timer(self) -> None:
        """Moves the timer only to an earlier time. `_on_timer` sets a timer again if it fired too early."""
        deadline = self._get_next_deadline()
        if deadline >= self._timer_deadline or self.state >= ResponseState.SENDING_RAW_BODY:
            return
        if self._timer:
            self._timer.cancel()
        self._timer_deadline = deadline
        self._timer = asyncio.get_running_loop().call_later(deadline - monotonic(), self._on_timer)

    def _on_timer(self) -> None:
        self._timer_deadline = math.inf
        if self._get_next_deadline() > monotonic():
            self._schedule_timer()
        elif self._heartbeat_task is None:
            self._heartbeat_task = asyncio.create_task(self._send_heartbeat())

    async def _send_heartbeat(self) -> None:
        # The state may have changed since the timer fired, so each step reads the deadline again.
        if self.state is ResponseState.IDLE and self._get_next_deadline() <= monotonic():
            await self._send_headers(200, self._pending_headers, ResponseState.HEADERS_SENT)
        is_open = ResponseState.IDLE < self.state < ResponseState.SENDING_RAW_BODY
        if is_open and self._get_next_deadline() <= monotonic():
            self._is_writing_heartbeat = True
            await self._writer.send_body(self._build_heartbeat())
            self._is_writing_heartbeat = False
        self._heartbeat_task = None
        self._schedule_timer()

    def _build_heartbeat(self) -> bytes:
        now = self._last_write_at = monotonic()
        is_regular = now >= self._silent_since + self._schedule.interval
        if is_regular:
            self._heartbeat_count += 1
            self._silent_since = now
        if not self._is_stream:
            return b"\n"
        if is_regular:
            return self.dialect.build_heartbeat(self._identity, self._last_chunk, self._heartbeat_count)
        return sse.build_comment(self._last_chunk)
