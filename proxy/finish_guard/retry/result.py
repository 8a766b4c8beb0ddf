"""The result of one attempt."""

from dataclasses import dataclass

from finish_guard.models.completion import Completion
from finish_guard.models.errors import ErrorDetail
from finish_guard.models.headers import Headers
from finish_guard.models.request import RequestParams
from finish_guard.streaming.relay import Relay, SentOutput
from finish_guard.validation.completion import SuccessVerdict


@dataclass(slots=True)
class AttemptResult:
    verdict: SuccessVerdict | ErrorDetail
    params: RequestParams  # With the token limit that this attempt had.
    relay: Relay  # Has the completion, and the bytes that were not sent.
    attempt_number: int  # From 1.
    status: int | None  # None if no response headers arrived.
    headers: Headers  # Those that may be forwarded to the client.
    duration: float = 0  # In seconds.
    is_body_complete: bool = False  # As far as HTTP can tell.
    has_transport_error: bool = False
    is_past_deadline: bool = False  # The retry loop's own deadline ended the attempt, which the host did not cause.
    is_queue_timeout: bool = False  # That deadline passed in the queue, so no request was sent.
    adaptations: tuple[str, ...] = ()
    used_follow_up: bool = False  # The request asked for a continuation in a user message.
    allowed_truncation: ErrorDetail | None = None  # The error that `policy.length` allowed.

    @property
    def error(self) -> ErrorDetail | None:
        return self.verdict if isinstance(self.verdict, ErrorDetail) else None

    @property
    def completion(self) -> Completion:
        return self.relay.completion

    @property
    def sent_output(self) -> SentOutput:
        return self.relay.get_sent_output()

    @property
    def was_accepted(self) -> bool:
        return self.status is not None and 200 <= self.status < 300

    @property
    def fails_direct_request(self) -> bool:
        """Whether a client without the proxy would have got an error too."""
        return self.has_transport_error or (self.status or 0) >= 400
