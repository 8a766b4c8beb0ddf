"""Chooses the relay of an attempt, which decides what is sent before the verdict."""

from finish_guard.continuation.overlap import OverlapMatcher
from finish_guard.continuation.relay import MergingBodyRelay, MergingStreamRelay, wait_for_overlap
from finish_guard.forwarding.context import RequestContext
from finish_guard.retry.state import RetryState
from finish_guard.streaming.flush_policy import FlushPolicy, build_buffer_all_policy, build_flush_policy
from finish_guard.streaming.relay import BodyRelay, Relay
from finish_guard.streaming.stream_relay import MonitorRelay, StreamRelay


def create_relay(
    context: RequestContext, state: RetryState, overlap: OverlapMatcher | None, buffer_all: bool = False
) -> Relay:
    parser = context.request.dialect.create_parser()
    merger = context.request.downstream.merger
    if not context.params.stream:
        body_relay = BodyRelay(parser)
        return MergingBodyRelay(body_relay, merger, state.build_merge_history(), overlap) if merger else body_relay

    flush_policy = _select_flush_policy(context, buffer_all)
    if context.is_monitor_only_stream:
        return MonitorRelay(parser, flush_policy)
    if not merger:
        return StreamRelay(parser, flush_policy)
    if overlap:
        flush_policy = wait_for_overlap(flush_policy, overlap, merger)
    return MergingStreamRelay(StreamRelay(parser, flush_policy), merger, state.build_merge_history(), overlap)


def _select_flush_policy(context: RequestContext, buffer_all: bool) -> FlushPolicy:
    dialect = context.request.dialect
    policy = context.policy
    flush_policy = build_buffer_all_policy() if buffer_all else build_flush_policy(context.params, policy)
    may_continue = policy.resume or policy.length in ("regenerate", "continue")
    flush_policy.retain_reasoning = dialect.repeats_reasoning or may_continue
    if dialect.heartbeat_requires_first_event and context.params.choice_count == 1 and not buffer_all:
        flush_policy.first_event_deadline = context.request.downstream.first_event_deadline
    return flush_policy
