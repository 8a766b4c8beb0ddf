"""Chooses the adaptations of one request. Each host starts from the request that the client sent."""

from collections import defaultdict
from copy import replace
from time import monotonic

from finish_guard.adaptation.cache import CacheKey
from finish_guard.adaptation.table import AdaptedRequest, adapt_request, match_rejection
from finish_guard.forwarding.context import RequestContext
from finish_guard.models.adaptations import AdaptationName
from finish_guard.models.errors import ErrorDetail
from finish_guard.upstream.host import UpstreamHost


class RequestAdapter:
    def __init__(self, context: RequestContext) -> None:
        self._context = context
        self._dialect_name = context.request.dialect.name
        self._required_names: dict[UpstreamHost, set[AdaptationName]] = defaultdict(set)
        self._host: UpstreamHost | None = None
        self._adapted = AdaptedRequest(context.body, context.params)  # For `_host`.

    def build_context(self, host: UpstreamHost) -> RequestContext:
        """Returns the context of an attempt at `host`, and records its adaptations."""
        if host is not self._host:
            self._host = host
            self._adapted = self._adapt_request(host, self._required_names[host])
        self._context.request.record.adaptations = self._adapted.names
        if not self._adapted.names:
            return self._context
        return replace(
            self._context, body=self._adapted.body, params=self._adapted.params, adaptations=self._adapted.names
        )

    def get_memory_usage(self) -> int:
        """An attempt counts the body that it sends, and the client's body is kept beside an adapted one."""
        return len(self._context.body) if self._adapted.names else 0

    def adapt_to_error(self, host: UpstreamHost, error: ErrorDetail) -> bool:
        """Returns True if the next request to `host` has a further adaptation, which `error` calls for."""
        new_names = match_rejection(error).intersection(self._context.policy.adaptations) - set(self._adapted.names)
        if not new_names:
            return False
        required_names = self._required_names[host]
        adapted = self._adapt_request(host, required_names | new_names)
        new_names.intersection_update(adapted.names)
        if not new_names - required_names:
            return False
        required_names |= new_names
        self._adapted = adapted
        return True

    def record_acceptance(self, host: UpstreamHost) -> None:
        """Only adaptations that have led to an accepted request are remembered."""
        if required_names := self._required_names[host]:
            host.adaptation_cache.add_names(self._build_cache_key(host), required_names, monotonic())

    def _build_cache_key(self, host: UpstreamHost) -> CacheKey:
        return CacheKey(self._dialect_name, host.map_model(self._context.params.model))

    def _adapt_request(self, host: UpstreamHost, required_names: set[AdaptationName]) -> AdaptedRequest:
        context = self._context
        predicted_names = host.adaptation_cache.get_names(self._build_cache_key(host), monotonic())
        if context.params.max_completion_tokens:
            predicted_names.add("max_completion_tokens")
        if context.params.json_mode and self._ignores_output_format(host):
            predicted_names.add("output_format")
        predicted_names.intersection_update(context.policy.adaptations)
        if not (required_names or predicted_names):
            return AdaptedRequest(context.body, context.params)
        return adapt_request(self._dialect_name, context.body, context.params, required_names, predicted_names)

    def _ignores_output_format(self, host: UpstreamHost) -> bool:
        """No rejection reveals this. DeepSeek serves Messages under `/anthropic`, and most other hosts do not."""
        request = self._context.request
        return "/anthropic/" in host.build_url(request.path, "", request.dialect)
