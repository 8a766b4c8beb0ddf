"""A failed attempt, and the questions that the retry strategies ask about it."""

from dataclasses import dataclass, replace

from finish_guard.continuation.overlap import has_anchor
from finish_guard.models.completion import Completion, FinishKind, is_blank
from finish_guard.models.errors import ErrorDetail
from finish_guard.models.request import RequestParams
from finish_guard.retry.correction import URL_READER_TOOL
from finish_guard.retry.state import RequestOverrides, RetryKind, RetryState, StopReason
from finish_guard.retry.token_limit import parse_rejection
from finish_guard.settings.policy import Policy
from finish_guard.streaming.relay import SentOutput
from finish_guard.streaming.response_parser import REASONING, TEXT, EventKind

BAD_REQUEST_STATUSES = (400, 413, 422)

type Plan = RetryState | StopReason


@dataclass(frozen=True, slots=True)
class AttemptFailure:
    error: ErrorDetail
    params: RequestParams
    policy: Policy
    completion: Completion
    sent_output: SentOutput  # Its `event_kind` is of this attempt, and its `text` is of all attempts.
    sent_event_kind: EventKind  # The greatest kind that the client has received from any attempt.
    used_follow_up: bool

    def needs_rescue(self, state: RetryState) -> bool:
        """Whether a new attempt would have to follow reasoning that the client has received."""
        return self.sent_output.event_kind is REASONING and not state.overrides.prefix_text

    def plan_new_sample(self, state: RetryState, kind: RetryKind) -> Plan:
        if not self.needs_rescue(state):
            return state.append_step(kind)
        if not self.policy.can_rescue(self.params):
            return "output_sent"
        return replace(state, is_rescued=True).append_step(kind)

    def can_continue(self, text: bytes | bytearray | memoryview) -> bool:
        """Only plain text is continued. A later request would not see the sources of a web search."""
        if not self.params.is_continuable or self.params.json_mode or len(self.completion.choices) != 1:
            return False
        if URL_READER_TOOL in self.params.get_tool_registry().types:
            return False
        [choice] = self.completion.choices.values()
        if choice.has_refusal or choice.has_other_output or choice.has_sources:
            return False
        return not is_blank(bytearray(text)) and has_anchor(bytes(text))

    def can_resume(self) -> bool:
        if not self.policy.resume or self.error.cause == "misfit" or len(self.completion.choices) != 1:
            return False
        [choice] = self.completion.choices.values()
        if set(choice.finish_reasons.values()) == {FinishKind.STOP} and not choice.tool_calls:
            return False  # A model that is asked for the rest of a finished text invents more.
        return self.can_continue(self.sent_output.text if self.sent_output.event_kind is TEXT else choice.text)

    def count_tokens(self, text: bytes, prefix_text: bytes) -> int:
        """The completion tokens spent to extend `prefix_text` to `text`. Without usage, each byte counts as one."""
        choice = self.completion.get_or_create_choice()
        reported_tokens = self.completion.token_usage.completion if choice.finish_reasons else None
        return reported_tokens or len(choice.reasoning) + len(text) - len(prefix_text)


def is_override_rejected(overrides: RequestOverrides, error: ErrorDetail) -> bool:
    """The client's own request was accepted, so the host rejects the added messages or the token limit."""
    if error.upstream_status not in BAD_REQUEST_STATUSES or error.code == "content_filter" or error.forbids_retry:
        return False
    if overrides.is_corrected or overrides.max_tokens:
        return True
    return bool(overrides.prefix_text and parse_rejection(error.upstream_message or "", 0))
