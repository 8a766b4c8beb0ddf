"""The entry point of this package. It owns the state that requests share, and chooses the path of each request."""

from collections.abc import AsyncIterator, Awaitable
from time import monotonic

from finish_guard.forwarding.context import ProxyRequest, RequestContext
from finish_guard.forwarding.monitor import monitor_completion
from finish_guard.forwarding.passthrough import forward_passthrough
from finish_guard.forwarding.retry_loop import RetryLoop
from finish_guard.models.records import Reporter
from finish_guard.retry.limiter import RetryLimiter
from finish_guard.settings import Settings
from finish_guard.upstream.host import UpstreamHost
from finish_guard.upstream.selector import HostSelector
from finish_guard.validation.schemas.scheduler import SchemaScheduler


class Forwarder:
    """Each `forward_*` method writes a complete response to the request's `Downstream`, or raises `ProxyError`."""

    def __init__(
        self, settings: Settings, hosts: list[UpstreamHost], schemas: SchemaScheduler, reporter: Reporter
    ) -> None:
        self._hosts = hosts
        self._schemas = schemas
        self._reporter = reporter
        self._retry_limiter = RetryLimiter(settings.retry, monotonic())

    def reload(self, settings: Settings) -> None:
        """`settings` must list the same hosts. Their connections and health are kept, and so is the retry budget."""
        for host, upstream_config in zip(self._hosts, (settings.upstream, *settings.fallbacks), strict=True):
            host.set_api_key(upstream_config)

    def forward_completion(self, context: RequestContext) -> Awaitable[None]:
        if not context.policy.enforce:
            return monitor_completion(context, self._hosts[0], self._schemas)
        hosts = [host for host in self._hosts if host.supports_dialect(context.request.dialect)]
        selector = HostSelector(hosts, self._retry_limiter)
        return RetryLoop(context, selector, self._schemas, self._reporter).run()

    def forward_passthrough(self, request: ProxyRequest, upload: AsyncIterator[bytes] | None) -> Awaitable[None]:
        return forward_passthrough(request, upload, self._hosts[0])
