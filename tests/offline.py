"""Runs one real attempt on a transport that replays bytes, so that a test controls the chunk boundaries."""

import asyncio
import atexit
import json
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import httpx

from finish_guard.dialects import DIALECTS
from finish_guard.forwarding.attempt import Attempt, AttemptOptions
from finish_guard.forwarding.context import ProxyRequest, RequestContext
from finish_guard.forwarding.downstream import Downstream
from finish_guard.forwarding.memory_writer import MemoryResponseWriter
from finish_guard.forwarding.resource_limiter import ResourceLimiter
from finish_guard.models.completion import Completion
from finish_guard.models.records import RequestRecord
from finish_guard.retry.result import AttemptResult
from finish_guard.settings import Settings
from finish_guard.settings.policy import Policy
from finish_guard.simulator import MockResponse
from finish_guard.simulator.recorded_request import RecordedRequest
from finish_guard.simulator.wire import render_response
from finish_guard.streaming.relay import SentOutput
from finish_guard.upstream.host import UpstreamHost
from finish_guard.upstream.response import ClosableStream
from finish_guard.validation.schemas.scheduler import SchemaScheduler
from tests.harness import DIALECT_PATHS, build_request

_SETTINGS = Settings(upstream={"url": "http://127.0.0.1:1"})


class _ReplayStream(ClosableStream):
    def __init__(self, chunks, drop_connection):
        self._chunks = chunks
        self._drop_connection = drop_connection

    async def __aiter__(self):
        for chunk in filter(None, self._chunks):
            yield chunk
        if self._drop_connection:
            raise httpx.ReadError("dropped")

    def close(self):
        pass


@cache
def _get_loop_and_scheduler():
    loop = asyncio.new_event_loop()
    scheduler = SchemaScheduler()
    atexit.register(lambda: loop.run_until_complete(scheduler.close()))
    return loop, scheduler


@dataclass
class OfflineResult:
    verdict: object
    completion: Completion
    sent_bytes: bytes
    buffered_bytes: bytes

    @property
    def code(self):
        return getattr(self.verdict, "code", self.verdict)


def build_params(dialect="chat", **request):
    return DIALECTS[dialect].parse_request(json.dumps(build_request(dialect, **request)).encode())


def render_chunks(mock_response, dialect="chat", **request):
    return render_response(
        mock_response,
        RecordedRequest("POST", DIALECT_PATHS[dialect], {}, json.dumps(build_request(dialect, **request)).encode()),
    )


def validate_offline(
    response, dialect="chat", *, policy=None, compatibility=None, drop_connection=False, live=True, **request
):
    """Runs one attempt and validates it. `response` is a `MockResponse` or the chunks of a body."""
    chunks = render_chunks(response, dialect, **request) if isinstance(response, MockResponse) else response
    transport = httpx.MockTransport(lambda _: httpx.Response(200, stream=_ReplayStream(chunks, drop_connection)))
    host = UpstreamHost("primary", _SETTINGS.upstream, _SETTINGS, transport)
    host.compatibility = compatibility or host.compatibility
    loop, scheduler = _get_loop_and_scheduler()
    writer = MemoryResponseWriter()
    body = json.dumps(build_request(dialect, **request)).encode()
    context = build_context(dialect, body, Policy(stream="live" if live else "buffered", **policy or {}), writer)

    async def run_attempt():
        try:
            return await Attempt(context, host, AttemptOptions(), scheduler).run()
        finally:
            context.request.downstream.close()

    result = loop.run_until_complete(run_attempt())
    return OfflineResult(result.verdict, result.completion, bytes(writer.body), b"".join(result.relay.iter_buffered()))


def build_context(dialect_name, body, policy, writer):
    dialect = DIALECTS[dialect_name]
    permit = ResourceLimiter(1, 2**40).acquire_permit()
    path = DIALECT_PATHS[dialect_name]
    downstream = Downstream(writer, dialect)
    request = ProxyRequest("POST", path, "", [], dialect, RequestRecord("id"), permit, downstream, _SETTINGS)
    return RequestContext(request, body, dialect.parse_request(body), policy)


def build_failed_result(error, params, completion=None, sent_output=None, status=200):
    """The result of an attempt that was not run, for tests of `decide_retry`."""
    relay = SimpleNamespace(completion=completion or Completion(), get_sent_output=lambda: sent_output or SentOutput())
    return AttemptResult(error, params, relay, 1, status, headers=[])


def encode_json_event(payload, name=None):
    return (f"event: {name}\n" if name else "").encode() + b"data: %b\n\n" % json.dumps(payload).encode()


def build_chat_chunk(reason=None, index=0, **delta):
    return encode_json_event({"id": "x", "choices": [{"index": index, "delta": delta, "finish_reason": reason}]})


def build_chat_body(*choices, **extra_fields):
    """Builds a chat response body from pairs of finish reason and message."""
    choice_objects = [{"index": 0, "message": message, "finish_reason": reason} for reason, message in choices]
    return [json.dumps({"id": "x", "choices": choice_objects, **extra_fields}).encode()]


DONE_EVENT = b"data: [DONE]\n\n"
