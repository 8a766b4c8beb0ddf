"""The composition root: constructs the proxy's components and dispatches each request to one of them."""

import os
from collections.abc import Awaitable, Sequence

from fastapi import APIRouter
from starlette.types import Receive, Scope, Send

from finish_guard.forwarding.forwarder import Forwarder
from finish_guard.forwarding.resource_limiter import ResourceLimiter
from finish_guard.models.headers import Headers
from finish_guard.models.records import ConcurrencyByUpstream, RecordSink, Reporter
from finish_guard.observability.metrics import MetricsSink
from finish_guard.observability.status.history import RequestHistory
from finish_guard.observability.tracing import create_trace_sink
from finish_guard.server.admin import (
    ADMIN_PATHS,
    create_admin_app,
    create_metrics_router,
    create_status_router,
    is_browser_request,
)
from finish_guard.server.cors import add_cors
from finish_guard.server.handler import ProxyHandler
from finish_guard.settings import Settings
from finish_guard.upstream.host import create_hosts
from finish_guard.validation.schemas.scheduler import SchemaScheduler


class ProxyApp:
    """The ASGI application. Proxied requests go directly to `handler`, bypassing FastAPI's routing and middleware."""

    def __init__(self, settings: Settings, sinks: Sequence[RecordSink] = ()) -> None:
        self.is_ready = True
        self.settings = settings
        # Both ports are set after binding, and only if `reporting.port` is configured.
        self.main_port: int | None = None
        self.reporting_port: int | None = None
        self._root_path = settings.server.root_path.encode()
        self._hosts = create_hosts(settings)
        self._schema_scheduler = SchemaScheduler()
        self.resource_limiter = limiter = ResourceLimiter(settings.server.max_in_flight, settings.server.max_held_bytes)

        sinks = list(sinks)
        reports: list[APIRouter] = []
        upstreams = (settings.upstream, *settings.fallbacks)
        urls = {host.name: config.url for host, config in zip(self._hosts, upstreams, strict=True)}
        self._trace_sink = create_trace_sink(os.environ, urls)
        if self._trace_sink:
            sinks.append(self._trace_sink)
        if settings.reporting.metrics:
            metrics = MetricsSink(limiter, list(urls), lambda: self.settings.auth.client_keys, self._get_concurrency)
            sinks.append(metrics)
            reports.append(create_metrics_router(metrics))
        if settings.reporting.status:
            sinks.append(history := RequestHistory())
            reports.append(
                create_status_router(
                    history, limiter, lambda: self.settings, self._get_concurrency, lambda: self.main_port
                )
            )
        reporter = Reporter(sinks)
        self._forwarder = Forwarder(settings, self._hosts, self._schema_scheduler, reporter)
        self.handler = ProxyHandler(settings, self._forwarder, limiter, reporter)
        self._handler_with_cors = add_cors(self.handler)
        self._reporting_app = create_admin_app(lambda: self.is_ready, reports, can_read_reports=lambda _: True)
        shares_port = settings.reporting.port is None
        self._admin_app = create_admin_app(
            lambda: self.is_ready, reports if shares_port else [], self._can_read_reports
        )
        self._status_redirect_paths = (
            {"/", settings.server.root_path} if shares_port and settings.reporting.status else set()
        )

    def reload(self, settings: Settings) -> None:
        """Applies `settings`, and preserves the connection pools, retry budgets, outlier detection and history."""
        self.settings = settings
        self._forwarder.reload(settings)
        self.handler.reload(settings)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Returns the awaitable directly, because a coroutine here would add a stack frame to every token."""
        root = self._root_path
        if root and scope["raw_path"].startswith(root + b"/"):  # A gateway may have stripped `root_path` already.
            scope["raw_path"], scope["path"] = scope["raw_path"][len(root) :], scope["path"][len(root) :]
        if self.reporting_port and scope["server"][1] == self.reporting_port:
            return self._reporting_app(scope, receive, send)
        if scope["path"] in ADMIN_PATHS:
            return self._admin_app(scope, receive, send)
        if scope["path"] in self._status_redirect_paths and is_browser_request(scope):
            return self._admin_app({**scope, "path": "/"}, receive, send)
        if self.handler.authenticator.is_listed_origin(scope["headers"]):
            return self._handler_with_cors(scope, receive, send)
        return self.handler(scope, receive, send)

    def _get_concurrency(self) -> ConcurrencyByUpstream:
        return {host.name: host.concurrency_limiters.get_snapshots() for host in self._hosts}

    def _can_read_reports(self, headers: Headers) -> bool:
        return self.handler.authenticator.can_read_reports(headers)

    async def close(self) -> None:
        await self._schema_scheduler.close()
        for host in self._hosts:
            await host.http_client.close()
        if self._trace_sink:
            await self._trace_sink.close()
