"""The timeouts of one attempt, with a method for each phase."""

import math
from time import monotonic

from finish_guard.forwarding.idle_timeout import IdleTimeout
from finish_guard.models.errors import ErrorDetail
from finish_guard.settings import TimeoutSettings

_MAX_CLOSE_DELAY_SECONDS = 1  # For the upstream to end its body after the end marker.


class AttemptTimeouts(IdleTimeout):
    """A stream is limited by `timeouts.stall` and `timeouts.queue`, and any other response by `timeouts.non_stream`."""

    def __init__(self, settings: TimeoutSettings, is_stream: bool, deadline: float) -> None:
        """`deadline` is a limit of the caller's own, which applies in every phase."""
        super().__init__(settings.stall if is_stream else settings.non_stream)
        self._settings = settings
        self._is_stream = is_stream
        self._started_at = monotonic()
        self._caller_deadline = deadline
        self._headers_deadline = math.inf
        self._queue_deadline = math.inf
        self.set_deadline(deadline)

    @property
    def is_past_caller_deadline(self) -> bool:
        return monotonic() >= min(self._caller_deadline, self._headers_deadline)

    def start_headers_timeout(self, deadline: float) -> None:
        """`deadline` is a further limit of the caller's, which ends when a 200 arrives."""
        self._headers_deadline = deadline
        self.set_deadline(min(deadline, self._caller_deadline))

    def start_first_token_timeout(self) -> None:
        self._headers_deadline = math.inf
        if self._is_stream:
            self._queue_deadline = self._started_at + self._settings.queue
            self.reset(monotonic())
        self.set_deadline(min(self._queue_deadline, self._caller_deadline))

    def stop_first_token_timeout(self) -> None:
        self._queue_deadline = math.inf
        self.set_deadline(self._caller_deadline)

    def start_close_timeout(self) -> None:
        self.set_deadline(min(self._deadline, monotonic() + _MAX_CLOSE_DELAY_SECONDS))

    def build_error(self) -> ErrorDetail:
        """Names the setting whose timeout expired."""
        settings = self._settings
        if not self._is_stream:
            description = f"the upstream did not finish its answer in {settings.non_stream:g} s (timeouts.non_stream)"
        elif monotonic() >= self._queue_deadline:
            description = f"the upstream kept the request queued for {settings.queue:g} s (timeouts.queue)"
        else:
            description = f"the upstream made no progress in {settings.stall:g} s (timeouts.stall)"
        return ErrorDetail("upstream_timeout", description)
