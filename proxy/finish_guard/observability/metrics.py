"""Exports the records as Prometheus metrics. Every label has a bounded number of values."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cache
from itertools import product
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from finish_guard import __version__
from finish_guard.models.error_classes import RETRYABLE_STATUSES
from finish_guard.models.errors import ErrorCause, TruncationCause
from finish_guard.models.finish_reasons import FINISH_REASONS
from finish_guard.models.records import (
    CLIENT_LEFT,
    COMPLETION_ERROR_CODES,
    HTTP_ERROR,
    SUCCESS_VERDICTS,
    AttemptRecord,
    ConcurrencyByUpstream,
    RequestRecord,
    ResourceUsage,
)
from finish_guard.observability.cardinality import CardinalityLimiter
from finish_guard.observability.prices import split_tokens_by_kind
from finish_guard.retry.state import RetryKind, StopReason

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_MODEL_LABELS = 20
MAX_CLIENT_LABELS = 100  # The names in `auth.client_keys` do not count toward this limit.

_NAMESPACE = "finish_guard"
_NONE_LABEL = "none"
_OTHER_LABEL = "other"
_BOOLEAN_LABELS = ("false", "true")
_RETRY_STEPS = [step for step in get_args(RetryKind) if step != "first"]
_ATTEMPT_VERDICTS = sorted({*SUCCESS_VERDICTS, *COMPLETION_ERROR_CODES, HTTP_ERROR, CLIENT_LEFT})
_LABELED_STATUSES = frozenset({200, 400, 401, 402, 403, 404, 413, 422, *RETRYABLE_STATUSES})
_BUCKET_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1800)


class MetricsSink:
    def __init__(
        self,
        resource_usage: ResourceUsage,
        upstream_names: Sequence[str],
        get_configured_clients: Callable[[], Container[str]],
        get_concurrency: Callable[[], ConcurrencyByUpstream],
    ) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]  # They would double the number of counter series.
        self._registry = CollectorRegistry()
        self._get_configured_clients = get_configured_clients
        self._model_labels = CardinalityLimiter[str](MAX_MODEL_LABELS)
        self._client_labels = CardinalityLimiter[str](MAX_CLIENT_LABELS)

        self._requests = self._create_counter(
            "requests",
            "Requests by verdict. With enforced=false, the verdict did not affect the response.",
            ("client", "dialect", "model", "verdict", "enforced"),
        )
        self._attempts = self._create_counter(
            "attempts",
            "Upstream attempts by HTTP status, transport error and finish reason.",
            ("upstream", "status", "transport_error", "finish_reason"),
        )
        self._attempt_verdicts = self._create_counter(
            "attempt_verdicts",
            "Upstream attempts by verdict, including failed attempts that were retried.",
            ("upstream", "stream", "verdict"),
            product(upstream_names, _BOOLEAN_LABELS, _ATTEMPT_VERDICTS),
        )
        self._recoveries = self._create_counter(
            "recoveries",
            "Requests that succeeded after more than one attempt, by the step of the last attempt.",
            ("step",),
            product(_RETRY_STEPS),
        )
        self._further_attempts = self._create_counter(
            "further_attempts",
            "Attempts after the first, by their step and by whether they succeeded.",
            ("step", "passed"),
            product(_RETRY_STEPS, _BOOLEAN_LABELS),
        )
        self._gave_up = self._create_counter(
            "gave_up",
            "Unrecovered requests, by the reason why no further attempt was made.",
            ("because",),
            product(get_args(StopReason)),
        )
        self._causes = self._create_counter(
            "causes",
            "Failed attempts, by the check that failed or the limit that truncated the completion.",
            ("cause",),
            product(get_args(ErrorCause)),
        )
        self._truncations = self._create_counter(
            "truncations",
            "Attempts with the verdict output_truncated, by the limit that truncated the completion.",
            ("cause",),
            product(get_args(TruncationCause)),
        )
        self._tokens = self._create_counter(
            "tokens",
            "Tokens that the upstream reported, by how they were used. The kinds do not overlap.",
            ("client", "model", "kind", "fate"),
        )
        self._rate_limits = self._create_counter(
            "rate_limits",
            "Upstream responses with status 429, including those after which the request was queued and resent.",
            ("client",),
        )
        self._client_retries = self._create_counter(
            "client_retries",
            "Requests that a client's SDK marked as a retry. They are also in finish_guard_requests_total.",
            ("client",),
        )
        self._adaptations = self._create_counter(
            "adaptations",
            "Requests that were changed so that the upstream accepts them, by the name in policy.adaptations.",
            ("client", "adaptation"),
        )
        self._request_seconds = self._create_histogram(
            "request_duration_seconds",
            "The time from a request's headers to the end of its response, including every attempt and delay.",
            ("dialect", "stream"),
        )
        self._first_output_seconds = self._create_histogram(
            "first_output_seconds",
            "The time from the start of a streaming attempt to the upstream's first reasoning, text or tool call.",
            ("upstream",),
        )
        self._queue_seconds = self._create_histogram(
            "queue_seconds", "The time in the proxy's concurrency queue, for requests that were queued.", ()
        )
        self._create_gauge("requests_in_flight", "Requests in progress.", lambda: resource_usage.in_flight)
        self._create_gauge(
            "held_bytes", "Bytes of requests and buffered responses in memory.", lambda: resource_usage.held_bytes
        )
        self._create_gauge(
            "max_held_bytes", "The setting server.max_held_bytes.", lambda: resource_usage.max_held_bytes
        )
        self._registry.register(_ConcurrencyCollector(get_concurrency, self._model_labels))
        build_info = Info("build", "The running version.", namespace=_NAMESPACE, registry=self._registry)
        build_info.info({"version": __version__})
        ProcessCollector(registry=self._registry)

    def render_exposition(self) -> bytes:
        return generate_latest(self._registry)

    def on_attempt_end(self, request: RequestRecord, attempt: AttemptRecord) -> None:
        verdict = request.get_attempt_verdict(attempt)
        self._attempts(
            attempt.upstream,
            _get_status_label(attempt.upstream_status),
            attempt.transport_error or _NONE_LABEL,
            _get_finish_reason_label(attempt.finish_reason),
        ).inc()
        self._attempt_verdicts(attempt.upstream, _BOOLEAN_LABELS[request.stream], verdict).inc()
        if attempt.number > 1:
            self._further_attempts(attempt.step, _BOOLEAN_LABELS[verdict in SUCCESS_VERDICTS]).inc()
        if attempt.cause:
            self._causes(attempt.cause).inc()
            if attempt.verdict == "output_truncated":
                self._truncations(attempt.cause).inc()
        if request.stream and attempt.first_output_seconds is not None:
            self._first_output_seconds.labels(attempt.upstream).observe(attempt.first_output_seconds)

    def on_request_end(self, request: RequestRecord) -> None:
        client = self._get_client_label(request)
        model = _get_bounded_label(request.model, self._model_labels, request)
        dialect = request.dialect or _NONE_LABEL
        self._requests(client, dialect, model, request.verdict, _BOOLEAN_LABELS[request.enforced]).inc()
        self._request_seconds.labels(dialect, _BOOLEAN_LABELS[request.stream]).observe(request.seconds)
        if request.is_recovered:
            self._recoveries(request.attempts[-1].step).inc()
        if request.gave_up:
            self._gave_up(request.gave_up).inc()
        if request.queue_seconds:
            self._queue_seconds.observe(request.queue_seconds)
        if request.rate_limit_count:
            self._rate_limits(client).inc(request.rate_limit_count)
        if request.client_retry_count:
            self._client_retries(client).inc()
        for adaptation in request.adaptations:
            self._adaptations(client, adaptation).inc()
        for attempt in request.attempts:
            if attempt.billed_tokens:
                for kind, token_count in split_tokens_by_kind(attempt.token_usage):
                    self._tokens(client, model, kind, request.get_token_fate(attempt, kind)).inc(token_count)

    def _get_client_label(self, request: RequestRecord) -> str:
        if request.client and request.client in self._get_configured_clients():
            return request.client
        return _get_bounded_label(request.client, self._client_labels, request)

    def _create_counter(
        self, name: str, description: str, label_names: Sequence[str], initial_series: Iterable[Sequence[str]] = ()
    ) -> Callable[..., Counter]:
        """Returns a cached `labels` method, because that method costs more than an increment.

        `initial_series` start at 0, because `increase()` misses the first increment of a new series.
        """
        counter = Counter(name, description, label_names, _NAMESPACE, registry=self._registry)
        for label_values in initial_series:
            counter.labels(*label_values)
        return cache(counter.labels)

    def _create_histogram(self, name: str, description: str, label_names: Sequence[str]) -> Histogram:
        return Histogram(name, description, label_names, _NAMESPACE, registry=self._registry, buckets=_BUCKET_SECONDS)

    def _create_gauge(self, name: str, description: str, get_value: Callable[[], float]) -> None:
        Gauge(name, description, namespace=_NAMESPACE, registry=self._registry).set_function(get_value)


class _ConcurrencyCollector(Collector):
    """Sums the limiters of all keys for each upstream and model. There is no series while there is no limit."""

    def __init__(
        self, get_concurrency: Callable[[], ConcurrencyByUpstream], model_labels: CardinalityLimiter[str]
    ) -> None:
        self._get_concurrency = get_concurrency
        self._model_labels = model_labels

    def collect(self) -> Iterator[GaugeMetricFamily]:
        limits = defaultdict[tuple[str, str], int](int)
        queue_depths = defaultdict[tuple[str, str], int](int)
        for upstream, limiters in self._get_concurrency().items():
            for limiter in limiters:
                model = limiter.model if limiter.model in self._model_labels else _OTHER_LABEL
                limits[upstream, model] += limiter.limit
                queue_depths[upstream, model] += limiter.queue_depth
        for name, description, values in (
            ("concurrency_limit", "The limit learned from 429s or set by upstream.max_concurrency.", limits),
            ("queue_depth", "Requests in the proxy's concurrency queue.", queue_depths),
        ):
            gauge = GaugeMetricFamily(f"{_NAMESPACE}_{name}", description, labels=("upstream", "model"))
            for label_values, value in values.items():
                gauge.add_metric(label_values, value)
            yield gauge


def _get_bounded_label(name: str | None, labels: CardinalityLimiter[str], request: RequestRecord) -> str:
    """Admits a new `name` only if `request` got a completion, so that mistyped names cannot fill `labels`."""
    if name is None:
        return _NONE_LABEL
    if name in labels:
        return name
    has_completion = any(attempt.finish_reason for attempt in request.attempts)
    if has_completion and name.isprintable() and labels.admit(name):
        return name
    return _OTHER_LABEL


def _get_status_label(status: int | None) -> str:
    if status is None:
        return _NONE_LABEL
    return str(status) if status in _LABELED_STATUSES else f"{status // 100}xx"


def _get_finish_reason_label(finish_reason: str | None) -> str:
    if finish_reason is None:
        return _NONE_LABEL
    return finish_reason if finish_reason in FINISH_REASONS else _OTHER_LABEL
