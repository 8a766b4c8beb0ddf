"""Sends the buffered part of the attempt that the client gets, and ends the response."""

from collections.abc import Iterator

from finish_guard.adaptation.response import has_non_json_preamble, remove_text
from finish_guard.continuation.annotation import annotate_terminal_event
from finish_guard.forwarding.context import RequestContext
from finish_guard.forwarding.guard_headers import build_guard_headers
from finish_guard.forwarding.resource_limiter import YIELD_THRESHOLD_BYTES
from finish_guard.retry.result import AttemptResult
from finish_guard.streaming.response_parser import TEXT


async def deliver_result(context: RequestContext, result: AttemptResult, verdict: str) -> None:
    """Raises `ProxyError` if a merged completion differs from the one that was validated."""
    downstream = context.request.downstream
    limiter = context.request.permit.limiter
    for _ in result.relay.finalize_buffered():
        await limiter.yield_to_event_loop()

    headers = result.headers + build_guard_headers(context.request.record, verdict)
    content_length = result.relay.get_content_length()
    if content_length is not None:
        headers.append((b"content-length", b"%d" % content_length))
    await downstream.start_raw_body(200, headers)

    for block in _iter_body_blocks(context, result, verdict):
        if block:
            await downstream.write(block)
        if len(block) >= YIELD_THRESHOLD_BYTES // 2:
            await limiter.yield_to_event_loop()
    await downstream.finish()


def _iter_body_blocks(context: RequestContext, result: AttemptResult, verdict: str) -> Iterator[bytes]:
    """The headers of a stream may already have said `pending`, so its terminal event reports an allowed error."""
    blocks = result.relay.iter_buffered()
    if _must_remove_text(result):
        blocks = remove_text(blocks)
    error = result.error or result.allowed_truncation
    if not (error and context.params.stream and context.policy.enforce):
        return blocks
    fields = {"verdict": verdict, "code": error.code, "cause": error.cause}
    return annotate_terminal_event(blocks, context.request.dialect.find_terminal_object, fields)


def _must_remove_text(result: AttemptResult) -> bool:
    if "json_schema" not in result.adaptations:
        return False
    return result.sent_output.event_kind < TEXT and has_non_json_preamble(result.completion)
