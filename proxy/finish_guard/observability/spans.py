"""Exports the records as OpenTelemetry spans: one for each request, with a child span for each attempt.

The spans are created when the request has ended, from the times in its records. A background thread exports them.
"""

import asyncio
import threading
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from finish_guard import __version__
from finish_guard.models.records import CLIENT_LEFT, SUCCESS_VERDICTS, AttemptRecord, RequestRecord

Attributes = dict[str, Any]

_SHUTDOWN_TIMEOUT_SECONDS = 3  # An unreachable collector must not block the shutdown.
_PROPAGATOR = TraceContextTextMapPropagator()


class TraceSink:
    def __init__(self, upstream_urls: Mapping[str, str]) -> None:
        default_resource = Resource.create({"service.name": "finish-guard", "service.version": __version__})
        resource = default_resource.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("finish_guard", __version__)
        self._server_attributes = {name: _build_server_attributes(name, url) for name, url in upstream_urls.items()}

    def on_attempt_end(self, request: RequestRecord, attempt: AttemptRecord) -> None:
        """Does nothing, because an attempt's span needs its parent, which `on_request_end` creates."""

    def on_request_end(self, request: RequestRecord) -> None:
        clock_offset = time.time() - time.monotonic()
        caller_context = _PROPAGATOR.extract({"traceparent": request.traceparent or ""}, Context())
        name = f"finish-guard {request.dialect or 'passthrough'}"
        start_time = clock_offset + request.started_at
        span = self._start_span(name, SpanKind.SERVER, caller_context, start_time, _build_request_attributes(request))
        for attempt in request.attempts:
            self._export_attempt(request, attempt, set_span_in_context(span), clock_offset + attempt.started_at)
        _end_span(span, request.verdict, start_time + request.seconds)

    async def close(self) -> None:
        shutdown_thread = threading.Thread(target=self._provider.shutdown, name="spans", daemon=True)
        shutdown_thread.start()
        await asyncio.to_thread(shutdown_thread.join, _SHUTDOWN_TIMEOUT_SECONDS)

    def _export_attempt(
        self, request: RequestRecord, attempt: AttemptRecord, parent: Context, start_time: float
    ) -> None:
        attributes = self._server_attributes[attempt.upstream] | _build_attempt_attributes(request, attempt)
        name = "upstream"
        if request.dialect:
            attributes |= _build_generation_attributes(request, attempt)
            name = f"{attributes['gen_ai.operation.name']} {request.model or ''}".strip()
        span = self._start_span(name, SpanKind.CLIENT, parent, start_time, attributes)
        _end_span(span, request.get_attempt_verdict(attempt), start_time + attempt.seconds)

    def _start_span(
        self, name: str, kind: SpanKind, parent: Context, start_time: float, attributes: Attributes
    ) -> Span:
        set_attributes = {key: value for key, value in attributes.items() if value is not None}
        return self._tracer.start_span(name, parent, kind, set_attributes, start_time=int(start_time * 1e9))


def _end_span(span: Span, verdict: str, end_time: float) -> None:
    if verdict not in SUCCESS_VERDICTS and verdict != CLIENT_LEFT:
        span.set_attribute("error.type", verdict)
        span.set_status(StatusCode.ERROR)
    span.end(int(end_time * 1e9))


def _build_server_attributes(name: str, url: str) -> Attributes:
    parts = urlsplit(url)
    return {
        "finish_guard.upstream": name,
        "server.address": parts.hostname,
        "server.port": parts.port or (443 if parts.scheme == "https" else 80),
    }


def _build_request_attributes(request: RequestRecord) -> Attributes:
    """Token usage is set only on the attempts, so that a backend that sums spans counts each token once."""
    return {
        "http.response.status_code": request.status,
        "finish_guard.request_id": request.request_id,
        "finish_guard.client": request.client,
        "finish_guard.verdict": request.verdict,
        "finish_guard.enforced": request.enforced,
        "finish_guard.profiles": list(request.profiles) or None,
        "finish_guard.would_have": request.would_have,
        "finish_guard.would_step": request.would_step,
        "finish_guard.attempts": len(request.attempts),
        "finish_guard.gave_up": request.gave_up,
        "finish_guard.discarded_tokens": request.discarded_tokens,
        "finish_guard.adaptations": list(request.adaptations) or None,
        "finish_guard.client_retry_count": request.client_retry_count or None,
        "finish_guard.queue_seconds": request.queue_seconds or None,
        "finish_guard.rate_limit_count": request.rate_limit_count or None,
    }


def _build_attempt_attributes(request: RequestRecord, attempt: AttemptRecord) -> Attributes:
    return {
        "http.response.status_code": attempt.upstream_status,
        "finish_guard.attempt": attempt.number,
        "finish_guard.step": attempt.step,
        "finish_guard.verdict": request.get_attempt_verdict(attempt),
        "finish_guard.cause": attempt.cause,
        "finish_guard.transport_error": attempt.transport_error,
        "finish_guard.fate": request.get_token_fate(attempt),
        "finish_guard.ds_trace_id": attempt.ds_trace_id,
        "finish_guard.upstream_request_id": attempt.upstream_request_id,
        "finish_guard.system_fingerprint": attempt.system_fingerprint,
    }


def _build_generation_attributes(request: RequestRecord, attempt: AttemptRecord) -> Attributes:
    usage = attempt.token_usage
    return {
        "gen_ai.operation.name": "text_completion" if request.dialect == "fim" else "chat",
        "gen_ai.provider.name": "deepseek" if attempt.upstream == "primary" else attempt.upstream,
        "gen_ai.request.model": request.model,
        "gen_ai.request.stream": request.stream,
        "gen_ai.output.type": "json" if request.json else None,
        "gen_ai.response.id": attempt.response_id,
        "gen_ai.response.model": attempt.response_model,
        "gen_ai.response.finish_reasons": [_get_finish_reason(request, attempt)],
        "gen_ai.response.time_to_first_chunk": attempt.first_output_seconds if request.stream else None,
        "gen_ai.usage.input_tokens": usage.prompt,
        "gen_ai.usage.output_tokens": usage.completion,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_hit,
    }


def _get_finish_reason(request: RequestRecord, attempt: AttemptRecord) -> str:
    """The GenAI conventions require `interrupted` or `error` in place of a finish reason that was not received."""
    if attempt.finish_reason:
        return attempt.finish_reason
    if request.get_attempt_verdict(attempt) in (CLIENT_LEFT, "shutting_down"):
        return "interrupted"
    return "error"
