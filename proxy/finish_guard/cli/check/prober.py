"""Sends one request through the forwarder to one upstream, and records the upstream's response.

The forwarder can also receive replays of earlier responses, complete or partial. A partial replay simulates an
interrupted stream, and a complete one validates a response under other settings without another request.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import httpx

from finish_guard.cli.check.requests import JsonObject, RequestMode
from finish_guard.dialects import DIALECTS
from finish_guard.forwarding.context import ProxyRequest, RequestContext
from finish_guard.forwarding.downstream import Downstream
from finish_guard.forwarding.forwarder import Forwarder
from finish_guard.forwarding.memory_writer import MemoryResponseWriter
from finish_guard.forwarding.resource_limiter import ResourceLimiter
from finish_guard.models.completion import Choice, Completion
from finish_guard.models.errors import ErrorDetail, ProxyError
from finish_guard.models.records import Reporter, RequestRecord, get_or_create_request_id
from finish_guard.settings import FallbackSettings, Settings, UpstreamSettings
from finish_guard.settings.policy import Policy, RetrySettings
from finish_guard.streaming.relay import BodyRelay
from finish_guard.streaming.stream_parser import StreamParser
from finish_guard.upstream.host import UpstreamHost
from finish_guard.upstream.proxy_config import create_transport
from finish_guard.validation.schemas.scheduler import SchemaScheduler

MAX_REQUESTS = 60
AUTH_ERROR_STATUSES = (401, 402, 403)
# Unlike 429 and 503, these statuses are permanent.
UNSUPPORTED_STATUSES = (400, 404, 405, 422, 501, *AUTH_ERROR_STATUSES)
_MAX_QUOTE_CHARS = 200
_MAX_TIMEOUT_SECONDS = 120  # A probe generates only a few words.
_HEADERS = [(b"content-type", b"application/json"), (b"user-agent", b"finish-guard-check")]


class CheckStoppedError(Exception):
    """Further probes of this upstream are pointless. The message states the reason."""


@dataclass(frozen=True, slots=True)
class ProbeResult:
    mode: RequestMode
    request: JsonObject
    status: int | None  # `status`, `body` and `completion` describe the upstream's response.
    body: bytes
    completion: Completion
    error: ErrorDetail | None  # The error that the proxy returned, if any.
    delivered_body: bytes  # The body that a client would have received.
    adaptations: Sequence[str] = ()  # Those that the last request had.

    @property
    def text(self) -> str:
        return get_first_choice(self.completion).text.decode().strip()

    @property
    def status_label(self) -> str:
        """The text of a table cell for this failure."""
        return "NO" if self.status in (200, None) else f"HTTP {self.status}"

    @property
    def failure_description(self) -> str:
        if not self.error:
            return "the response does not contain the expected output."
        description = self.error.message if self.status in (200, None) else f"HTTP {self.status}."
        # The proxy redacts the API key, but an authentication error may quote any part of it, so it is omitted.
        quote = None if self.status in (401, 403) else self.error.upstream_message
        return f'{description} Upstream message: "{quote[:_MAX_QUOTE_CHARS]}"' if quote else description

    def get_stream_prefix(self, is_sufficient: Callable[[Choice], object]) -> bytes:
        """Returns the lines of the stream up to the first one after which `is_sufficient(choice)` is true."""
        parser = StreamParser(self.mode.dialect.create_parser())
        lines = []
        for line in self.body.splitlines(keepends=True):
            lines.append(line)
            parser.parse_chunk(line)
            if is_sufficient(get_first_choice(parser.completion)):
                break
        return b"".join(lines)


def parse_response(mode: RequestMode, body: bytes) -> Completion:
    response_parser = mode.dialect.create_parser()
    if mode.stream:
        parser = StreamParser(response_parser)
        parser.parse_chunk(body)
        parser.finish()
    else:
        relay = BodyRelay(response_parser)
        relay.feed(body, 0)
        relay.finish()
    return response_parser.completion


def get_first_choice(completion: Completion) -> Choice:
    return completion.choices.get(0) or Choice()


class Prober:
    def __init__(
        self,
        settings: Settings,
        name: str,
        upstream_config: UpstreamSettings,
        model: str,
        report_progress: Callable[[str], None],
    ):
        timeouts = {key: min(getattr(settings.timeouts, key), _MAX_TIMEOUT_SECONDS) for key in ("stall", "non_stream")}
        self._settings = settings.model_copy(update={"timeouts": settings.timeouts.model_copy(update=timeouts)})
        self._name = name
        self._model = model
        self._transport = _ReplayTransport(
            create_transport(upstream_config, name), lambda line: report_progress(f"{name}: {line}")
        )
        self._hosts: dict[str, UpstreamHost] = {}  # Cached by their settings, because loading certificates is slow.
        self._schema_scheduler = SchemaScheduler()

    @property
    def request_count(self) -> int:
        return self._transport.request_count

    async def aclose(self) -> None:
        await self._transport.aclose()
        await self._schema_scheduler.close()

    async def send_probe(
        self,
        upstream_config: UpstreamSettings,
        path: str,
        mode: RequestMode,
        request: JsonObject,
        purpose: str | None,
        replays: Sequence[bytes] = (),
        policy: Policy | None = None,
        max_requests: int = 1,
    ) -> ProbeResult:
        """The first attempts receive `replays`. If `purpose` is set, up to `max_requests` are sent to the upstream."""
        if purpose and self.request_count + max_requests > MAX_REQUESTS:
            raise CheckStoppedError(f"The check did not finish within {MAX_REQUESTS} requests.")
        transport = self._transport
        retries = RetrySettings(attempts=len(replays) + bool(purpose), backoff=0)
        transport.start_probe(replays, f"{purpose} ({mode})", max_requests if purpose else 0)
        settings = self._settings.model_copy(update={"retry": retries})
        forwarder = Forwarder(
            settings, [self._get_host(upstream_config, path, mode)], self._schema_scheduler, Reporter([])
        )

        body = json.dumps({"model": self._model, **request}).encode()
        headers = list(_HEADERS)
        if mode.dialect.name == "messages":
            headers.append((b"anthropic-version", b"2023-06-01"))
        record = RequestRecord(get_or_create_request_id(None))
        writer = MemoryResponseWriter()
        downstream = Downstream(writer, mode.dialect)
        error_detail = None
        with ResourceLimiter(1, settings.server.max_held_bytes).acquire_permit() as permit:
            proxy_request = ProxyRequest("POST", path, "", headers, mode.dialect, record, permit, downstream, settings)
            try:
                params = mode.dialect.parse_request(body)
                context = RequestContext(proxy_request, body, params, policy or Policy(adaptations=()))
                await forwarder.forward_completion(context)
            except ProxyError as error:
                error_detail = error.detail
        if error_detail and error_detail.code in ("upstream_unreachable", "upstream_timeout"):
            raise CheckStoppedError(error_detail.message)
        response_body = bytes(transport.body)
        return ProbeResult(
            mode,
            request,
            transport.status,
            response_body,
            parse_response(mode, response_body),
            error_detail,
            bytes(writer.body),
            record.adaptations,
        )

    def _get_host(self, upstream_config: UpstreamSettings, path: str, mode: RequestMode) -> UpstreamHost:
        if isinstance(upstream_config, FallbackSettings):  # A fallback is probed in every dialect, at `path`.
            paths = {} if path == mode.dialect.path else {mode.dialect.name: path}
            upstream_config = upstream_config.model_copy(update={"dialects": tuple(DIALECTS), "paths": paths})
        cache_key = repr(upstream_config)
        if cache_key not in self._hosts:
            self._hosts[cache_key] = UpstreamHost(self._name, upstream_config, self._settings, self._transport)
        return self._hosts[cache_key]


class _ReplayTransport(httpx.AsyncBaseTransport):
    """For each probe, returns the replays, then forwards a limited number of requests and records the last response."""

    def __init__(self, transport: httpx.AsyncBaseTransport, report_progress: Callable[[str], None]) -> None:
        self.request_count = 0
        self._transport = transport
        self._report_progress = report_progress
        self.start_probe((), "", 0)

    def start_probe(self, replays: Sequence[bytes], purpose: str, max_requests: int) -> None:
        self.status: int | None = None
        self.body = bytearray()
        self._replays = list(replays)
        self._purpose = purpose
        self._remaining_requests = max_requests

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if self._replays:
            return httpx.Response(200, stream=httpx.ByteStream(self._replays.pop(0)))
        if not self._remaining_requests:
            raise httpx.ConnectError("the probe has made all of its requests")
        self.request_count += 1
        self._report_progress(f"request {self.request_count}: {self._purpose}")
        self._remaining_requests -= 1
        self.body.clear()
        request.headers["accept-encoding"] = "identity"  # The recording must be parsed and split.
        # llama.cpp closes the connection after a stream without `Connection: close`, and a probe is not retried.
        request.extensions["fresh"] = True
        response = await self._transport.handle_async_request(request)
        self.status = response.status_code
        if self.status == 429:  # Otherwise the probe would wait in the concurrency queue.
            response.headers["x-should-retry"] = "false"
        return httpx.Response(self.status, headers=response.headers, stream=_RecordingStream(response, self.body))

    async def aclose(self) -> None:
        await self._transport.aclose()


class _RecordingStream(httpx.AsyncByteStream):
    """Appends each chunk to `buffer`. A generator would end when the forwarder cancels a read."""

    def __init__(self, response: httpx.Response, buffer: bytearray) -> None:
        assert isinstance(response.stream, httpx.AsyncByteStream)
        self._stream = response.stream
        self._chunks = aiter(response.stream)
        self._buffer = buffer

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        chunk = await anext(self._chunks)
        self._buffer += chunk
        return chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
