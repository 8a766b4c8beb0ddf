"""Relays an attempt as the rest of a completion that earlier attempts began."""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

from finish_guard.continuation.merger import MergeMetadata, ResponseMerger
from finish_guard.continuation.overlap import OVERLAP_MISMATCH_ERROR, OverlapMatcher
from finish_guard.continuation.usage import AttemptUsage, Usage, compute_merged_usage, sum_usage
from finish_guard.models.completion import Choice
from finish_guard.models.errors import ErrorDetail, ProxyError
from finish_guard.streaming.buffer import CompressedBuffer
from finish_guard.streaming.flush_policy import FlushPolicy
from finish_guard.streaming.relay import BodyRelay, FeedResult, Relay, SentOutput, iter_blocks
from finish_guard.streaming.sse import SSEDecoder
from finish_guard.streaming.stream_relay import StreamRelay

_PREFIX_TEXT_COPIES = 4  # In the retry state, the overlap matcher, the validated completion and the merged one.
_MULTIPLE_CHOICES_ERROR = ErrorDetail("malformed_response", "the response has several choices, and one was requested")


@dataclass(frozen=True, slots=True)
class MergeHistory:
    """What the earlier attempts contribute to a merged completion."""

    prefix_text: bytes = b""
    attempt_usages: tuple[AttemptUsage, ...] = ()  # Of the attempts that the client has a part of.
    recoveries: Sequence[str] = ()
    attempt_count: int = 1  # Includes the current attempt.
    total_usage: Usage | None = None  # Of all earlier attempts.


def create_merger(
    failed: Relay, prefix_text: bytes, create_empty_merger: Callable[[], ResponseMerger]
) -> ResponseMerger:
    """Returns a merger for the attempt that follows `failed` and continues `prefix_text`. `failed` is not changed."""
    if isinstance(failed, MergingRelay) and failed.replaced_relay and not prefix_text:
        failed = failed.replaced_relay  # The text that was queued for the client must not precede a new sample.
    if isinstance(failed, MergingRelay):
        merger = deepcopy(failed.merger)
        inner_relay = failed.inner_relay
        has_new_text = prefix_text != failed.history.prefix_text
    else:
        if len(failed.completion.choices) > 1:
            raise ProxyError.from_detail(_MULTIPLE_CHOICES_ERROR)
        merger = create_empty_merger()
        inner_relay = failed
        has_new_text = bool(prefix_text)
        if isinstance(inner_relay, StreamRelay):
            merger.replay_sent_events(inner_relay.get_sent_events())

    if isinstance(inner_relay, BodyRelay):
        merger.store_first_body(inner_relay.get_body(), inner_relay.completion.get_or_create_choice().reasoning)
    elif isinstance(inner_relay, StreamRelay) and has_new_text and len(prefix_text) > len(merger.text):
        merger.queue_unsent_events(inner_relay.get_unsent_events())
    merger.start_attempt(prefix_text)
    return merger


class MergingRelay(Relay):
    """`inner_relay` parses the attempt as it arrives. At its end the earlier text is prepended, for validation."""

    def __init__(
        self, inner_relay: Relay, merger: ResponseMerger, history: MergeHistory, overlap: OverlapMatcher | None = None
    ) -> None:
        self.completion = inner_relay.completion
        self.inner_relay = inner_relay
        self.merger = merger
        self.history = history
        # If earlier text was prepended after the attempt had ended: the relay that the attempt ran with.
        self.replaced_relay: Relay | None = None
        self._overlap = overlap
        self._final_totals: tuple[int, Usage | None] | None = None

    def set_final_totals(self, attempt_count: int, total_usage: Usage | None) -> None:
        """For an attempt that is handed over after later attempts have failed."""
        self._final_totals = (attempt_count, total_usage)

    def finish(self, transport_error: ErrorDetail | None = None) -> None:
        self.inner_relay.finish(transport_error)
        if not self._overlap or not self.completion.choices:
            return
        choice = self.completion.get_or_create_choice()
        new_text_offset = len(choice.text)
        try:
            if len(self.completion.choices) > 1:
                raise ProxyError.from_detail(_MULTIPLE_CHOICES_ERROR)
            _reject_sources(choice)
            new_text_offset = self._overlap.find_final_offset(choice.text, bool(choice.tool_calls))
            self.merger.set_overlap(choice.text[:new_text_offset])
        except ProxyError as error:
            if choice.finish_reasons:  # An interrupted response is not a mismatch.
                self.completion.set_error(error.detail)
        self.prepend_earlier_text(new_text_offset)

    def prepend_earlier_text(self, new_text_offset: int) -> None:
        choice = self.completion.get_or_create_choice()
        choice.text = bytearray(self.history.prefix_text) + choice.text[new_text_offset:]

    def trim_reasoning(self) -> None:
        self.inner_relay.trim_reasoning()

    def get_memory_usage(self) -> int:
        prefix_bytes = _PREFIX_TEXT_COPIES * len(self.history.prefix_text)
        return self.inner_relay.get_memory_usage() + self.merger.get_memory_usage() + prefix_bytes

    def _build_metadata(self) -> MergeMetadata:
        history = self.history
        own_totals = (history.attempt_count, sum_usage(history.total_usage, self.completion.usage))
        attempt_count, total_usage = self._final_totals or own_totals
        own_usage = AttemptUsage.from_completion(self.completion, len(history.prefix_text))
        return MergeMetadata(
            compute_merged_usage([*history.attempt_usages, own_usage]),
            {"recovery": history.recoveries, "attempts": attempt_count, "usage": total_usage},
        )


class MergingStreamRelay(MergingRelay):
    def __init__(
        self,
        inner_relay: StreamRelay,
        merger: ResponseMerger,
        history: MergeHistory,
        overlap: OverlapMatcher | None = None,
    ) -> None:
        super().__init__(inner_relay, merger, history, overlap)
        self._decoder = SSEDecoder()
        self._verified_output = CompressedBuffer()

    def feed(self, chunk: bytes, now: float) -> FeedResult:
        """A `ProxyError` from here ends the request, because the merger no longer knows what the client has."""
        result = self.inner_relay.feed(chunk, now)
        if result.data:
            result.data = self.merger.rewrite_events(self._decoder.feed(result.data))
        return result

    def get_sent_output(self) -> SentOutput:
        return SentOutput(self.inner_relay.get_sent_output().event_kind, bytes(self.merger.text))

    def finalize_buffered(self) -> Iterator[None]:
        self.merger.set_final_metadata(self._build_metadata())
        output = CompressedBuffer()
        for block in self.inner_relay.iter_buffered():
            output.append(self.merger.rewrite_events(self._decoder.feed(block)))
            yield
        output.append(self.merger.rewrite_events(self._decoder.finish()))
        self.merger.verify_output(self.completion)
        self._verified_output = output

    def iter_buffered(self) -> Iterator[bytes]:
        return self._verified_output.drain()


class MergingBodyRelay(MergingRelay):
    inner_relay: BodyRelay

    def __init__(
        self,
        inner_relay: BodyRelay,
        merger: ResponseMerger,
        history: MergeHistory,
        overlap: OverlapMatcher | None = None,
    ) -> None:
        super().__init__(inner_relay, merger, history, overlap)
        self._merged_body = b""

    def feed(self, chunk: bytes, now: float) -> FeedResult:
        return self.inner_relay.feed(chunk, now)

    def finish(self, transport_error: ErrorDetail | None = None) -> None:
        super().finish(transport_error)
        if not self.completion.error and self.completion.choices:
            try:
                self._merge_body()
            except ProxyError as error:
                self.completion.set_error(error.detail)

    def finalize_buffered(self) -> Iterator[None]:
        if self._final_totals or not self._merged_body:
            self._merge_body()
        return iter(())

    def get_memory_usage(self) -> int:
        return super().get_memory_usage() + len(self._merged_body)

    def iter_buffered(self) -> Iterator[bytes]:
        return iter_blocks(self._merged_body)

    def get_content_length(self) -> int:
        return len(self._merged_body)

    def _merge_body(self) -> None:
        text = self.completion.get_or_create_choice().text
        self._merged_body = self.merger.merge_body(self.inner_relay.get_body(), text, self._build_metadata())


def wait_for_overlap(flush_policy: FlushPolicy, overlap: OverlapMatcher, merger: ResponseMerger) -> FlushPolicy:
    """Buffers text until it matches `overlap`, and tool calls until the verdict."""
    is_text_buffered = flush_policy.text_delay == math.inf
    return replace(
        flush_policy,
        text_delay=math.inf if is_text_buffered else flush_policy.reasoning_delay,
        blank_text_delay=math.inf,
        tool_call_delay=math.inf,
        is_text_ready=partial(_match_overlap, overlap, merger),
    )


def _match_overlap(overlap: OverlapMatcher, merger: ResponseMerger, choice: Choice) -> bool:
    _reject_sources(choice)
    new_text_offset = overlap.find_new_text_offset(choice.text)
    if new_text_offset is None:
        return False
    merger.set_overlap(choice.text[:new_text_offset])
    return True


def _reject_sources(choice: Choice) -> None:
    """The citations of a web search have offsets into this attempt's text, which would be wrong in the merged text."""
    if choice.has_sources:
        raise ProxyError.from_detail(OVERLAP_MISMATCH_ERROR)
