"""Preserves the text that a model wrote before a rejected tool call, when the corrected completion omits it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from finish_guard.continuation.merger import ResponseMerger
from finish_guard.continuation.relay import (
    MergeHistory,
    MergingBodyRelay,
    MergingRelay,
    MergingStreamRelay,
    create_merger,
)
from finish_guard.continuation.usage import AttemptUsage
from finish_guard.models.completion import Choice, is_blank
from finish_guard.models.errors import ErrorDetail
from finish_guard.models.request import RequestParams
from finish_guard.retry.state import RetryState
from finish_guard.streaming.relay import BodyRelay, Relay
from finish_guard.streaming.stream_relay import StreamRelay

_PARAGRAPH_BREAK = b"\n\n"


@dataclass(frozen=True, slots=True)
class RetainedText:
    """Valid text that the client has not received. Later attempts are buffered, so it can still be sent first."""

    relay: Relay  # Of the attempt that wrote the text.
    is_in_history: bool  # The correction includes the text, so the model assumes that the user has read it.

    def merge_into(
        self,
        relay: Relay,
        params: RequestParams,
        history: MergeHistory,
        create_empty_merger: Callable[[], ResponseMerger],
    ) -> Relay:
        """Returns the finished `relay` with this text in front, or `relay` itself if it does not need the text."""
        completion = relay.completion
        if completion.error or completion.choices.keys() != {0}:
            return relay
        if not self._is_missing_from(completion.choices[0], params):
            return relay
        text = self._text
        if completion.choices[0].text and not text[-1:].isspace():
            text += _PARAGRAPH_BREAK
        history = replace(history, prefix_text=text, attempt_usages=self._get_attempt_usages())
        merger = create_merger(self.relay, text, create_empty_merger)
        inner_relay = relay.inner_relay if isinstance(relay, MergingRelay) else relay
        merged: MergingRelay
        if isinstance(inner_relay, StreamRelay):
            merged = MergingStreamRelay(inner_relay, merger, history)
        else:
            assert isinstance(inner_relay, BodyRelay)
            merged = MergingBodyRelay(inner_relay, merger, history)
        merged.replaced_relay = relay
        merged.prepend_earlier_text(0)
        return merged

    @property
    def _text(self) -> bytes:
        return bytes(self.relay.completion.choices[0].text)

    def _is_missing_from(self, choice: Choice, params: RequestParams) -> bool:
        if not choice.finish_reasons or choice.has_refusal or choice.has_sources or choice.has_other_output:
            return False
        if is_blank(choice.text):
            return bool(choice.tool_calls)
        if params.json_mode or not self.is_in_history:  # The new text replaces the earlier text.
            return False
        return self._text.strip() not in choice.text

    def _get_attempt_usages(self) -> tuple[AttemptUsage, ...]:
        history = self.relay.history if isinstance(self.relay, MergingRelay) else MergeHistory()
        prefix_bytes = len(history.prefix_text)
        own_usage = AttemptUsage.from_completion(self.relay.completion, prefix_bytes, len(self._text) - prefix_bytes)
        return (*history.attempt_usages, own_usage)


def update_retained_text(
    retained: RetainedText | None, failed: Relay, error: ErrorDetail, next_state: RetryState
) -> RetainedText | None:
    """Returns the text to retain for the attempt that follows `failed`. `retained` is the one that `failed` had."""
    overrides = next_state.overrides
    if next_state.steps[-1] != "correct" or overrides.prefix_text or not overrides.correction:
        return retained
    if _has_valid_text_before_tool_call(failed.completion.choices[0], error):
        return RetainedText(failed, is_in_history=overrides.correction.rejected_message is not None)
    if retained is None:
        return None
    return replace(retained, is_in_history=False)  # This correction replaces the one that included the text.


def _has_valid_text_before_tool_call(choice: Choice, error: ErrorDetail) -> bool:
    if error.code != "invalid_tool_call" or error.cause in ("tool_markup", "tool_choice"):
        return False
    return bool(choice.tool_calls) and not is_blank(choice.text) and not choice.has_sources
