"""Forwards a request on a path that generates nothing: once, streamed in both directions, and not validated."""

from collections.abc import AsyncIterator
from dataclasses import replace
from time import monotonic

from finish_guard.forwarding.context import ProxyRequest
from finish_guard.forwarding.exchange import UpstreamExchange, UpstreamRequest
from finish_guard.forwarding.guard_headers import build_guard_headers
from finish_guard.forwarding.idle_timeout import IdleTimeout
from finish_guard.forwarding.resource_limiter import YIELD_THRESHOLD_BYTES
from finish_guard.models.errors import ProxyError
from finish_guard.models.records import AttemptRecord
from finish_guard.upstream.headers import filter_response_headers
from finish_guard.upstream.host import UpstreamHost

_STATUSES_WITHOUT_BODY = (204, 304)


async def forward_passthrough(request: ProxyRequest, upload: AsyncIterator[bytes] | None, host: UpstreamHost) -> None:
    timeout = IdleTimeout(request.settings.timeouts.stall)
    upstream_request = UpstreamRequest(
        request.method,
        host.build_url(request.path, request.query),
        host.build_headers(request.headers, request.dialect),
        _reset_on_progress(upload, timeout) if upload else b"",
        passthrough=True,
    )
    record = AttemptRecord(1, "first", host.name)
    request.record.attempts.append(record)
    exchange = UpstreamExchange(host, timeout)
    try:
        with exchange:
            if await exchange.send_request(upstream_request):
                await _relay_response(request, exchange, timeout)
    finally:
        exchange.update_record(record)
    error = exchange.transport_failure.error if exchange.transport_failure else None
    if error := exchange.http_error or error:
        raise ProxyError.from_detail(replace(error, fails_direct_request=True))
    request.record.verdict = "unchecked"
    await request.downstream.finish()


async def _relay_response(request: ProxyRequest, exchange: UpstreamExchange, timeout: IdleTimeout) -> None:
    assert exchange.status
    omitted_names = frozenset({b"content-length"} if exchange.status in _STATUSES_WITHOUT_BODY else ())
    headers = filter_response_headers(exchange.headers, omitted_names)
    await request.downstream.start_raw_body(exchange.status, headers + build_guard_headers(request.record, "unchecked"))
    while chunk := await exchange.read():
        timeout.pause()
        await request.downstream.write(chunk)
        timeout.resume()
        if len(chunk) >= YIELD_THRESHOLD_BYTES:
            await request.permit.limiter.yield_to_event_loop()


async def _reset_on_progress(upload: AsyncIterator[bytes], timeout: IdleTimeout) -> AsyncIterator[bytes]:
    async for chunk in upload:
        timeout.reset(monotonic())
        yield chunk
