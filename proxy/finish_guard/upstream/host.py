"""One upstream server, the primary or a fallback, with its URL, API key, HTTP client and health state."""

import re
from dataclasses import replace

import httpx

from finish_guard.adaptation.cache import AdaptationCache
from finish_guard.dialects.base import Dialect
from finish_guard.models.errors import ErrorDetail
from finish_guard.models.headers import CREDENTIAL_HEADERS, Headers
from finish_guard.settings import FallbackSettings, Settings, UpstreamSettings
from finish_guard.upstream.client import HttpClient
from finish_guard.upstream.concurrency import ConcurrencyLimiters
from finish_guard.upstream.decoding import filter_accept_encoding
from finish_guard.upstream.headers import filter_fallback_headers, filter_request_headers
from finish_guard.upstream.outlier_detection import OutlierDetector
from finish_guard.upstream.proxy_config import create_transport
from finish_guard.validation.completion import UpstreamCompatibility

_REDACTION = b"****"
_VERSION_SUFFIX = re.compile(r"(?<!/)/(v1|beta)$")


class UpstreamHost:
    def __init__(
        self, name: str, upstream_config: UpstreamSettings, settings: Settings, transport: httpx.AsyncBaseTransport
    ) -> None:
        self.name = name
        self.fallback = upstream_config if isinstance(upstream_config, FallbackSettings) else None
        self.compatibility = UpstreamCompatibility(
            upstream_config.require_done, frozenset(upstream_config.accept_reasons)
        )
        self.continuation = upstream_config.continuation
        self.outlier_detector = OutlierDetector(settings.retry.skip_after, settings.retry.skip_for)
        self.concurrency_limiters = ConcurrencyLimiters(upstream_config.max_concurrency)
        self.adaptation_cache = AdaptationCache()
        self.in_flight = 0
        self._url = upstream_config.url
        self._configured_keys: set[bytes] = set()  # Includes replaced keys, because an error can still quote one.
        self.set_api_key(upstream_config)
        self.http_client = HttpClient(transport, settings.timeouts.connect)

    def set_api_key(self, upstream_config: UpstreamSettings) -> None:
        key = upstream_config.get_api_key()
        self._key = key.get_secret_value().encode() if key else None
        self.has_api_key = self._key is not None
        if self._key:
            self._configured_keys.add(self._key)

    def supports_dialect(self, dialect: Dialect) -> bool:
        return not self.fallback or dialect.name in self.fallback.dialects

    def map_model(self, model: str) -> str:
        return self.fallback.models.get(model, model) if self.fallback else model

    def build_url(self, path: str, query: str, dialect: Dialect | None = None, has_prefix: bool = False) -> str:
        if self.fallback and dialect:
            path = next(
                (configured_path for name, configured_path in self.fallback.paths.items() if name == dialect.name),
                dialect.path,
            )
            query = ""  # The query string could contain the client's key.
        # A version prefix in `path` replaces the version suffix of the base URL.
        url = (_VERSION_SUFFIX.sub("", self._url) if path.startswith("/v1/") and not dialect else self._url) + path
        if has_prefix:
            url = re.sub(r"(/v1|/beta)*/chat/completions$", "/beta/chat/completions", url, count=1)
        return f"{url}?{query}" if query else url

    def build_headers(
        self, client_headers: Headers, dialect: Dialect, without: frozenset[bytes] = frozenset()
    ) -> Headers:
        """A client's API key is forwarded only to the primary, and only if the primary has no configured key."""
        if self.fallback:
            headers = filter_fallback_headers(client_headers)
        else:
            headers = filter_request_headers(client_headers, without | CREDENTIAL_HEADERS if self._key else without)
        if not self._key:
            return headers
        # An error body is searched for the configured key, so its encoding must be one that the proxy can decode.
        headers = [
            (name, filter_accept_encoding(value) if name == b"accept-encoding" else value) for name, value in headers
        ]
        return headers + dialect.build_auth_headers(self._key)

    def get_key_id(self, client_headers: Headers) -> int:
        """Returns a hash that identifies the API key that this host receives, without storing the key."""
        if self._key or self.fallback:
            return 0
        return hash(tuple(value for name, value in client_headers if name in CREDENTIAL_HEADERS))

    def redact_keys(self, error: bytes, include_suffix: bool = False) -> bytes:
        """Redacts the configured keys. `include_suffix` adds their last 4 characters, which DeepSeek's 401 quotes."""
        suffixes = [key[-4:] for key in self._configured_keys if include_suffix]
        for secret in (*self._configured_keys, *suffixes):
            error = error.replace(secret, _REDACTION)
        return error

    def redact_error(self, error: ErrorDetail) -> ErrorDetail:
        """Redacts the configured keys in an error that arrived in a response with status 200."""
        if not error.upstream_message:
            return error
        redacted = self.redact_keys(error.upstream_message.encode(errors="replace"))
        return replace(error, upstream_message=redacted.decode())


def create_hosts(settings: Settings) -> list[UpstreamHost]:
    """Returns the primary, followed by the fallbacks."""
    hosts = [UpstreamHost("primary", settings.upstream, settings, create_transport(settings.upstream, "upstream"))]
    for index, fallback in enumerate(settings.fallbacks):
        transport = create_transport(fallback, f"fallbacks.{index}")
        hosts.append(UpstreamHost(fallback.name or f"fallback-{index + 1}", fallback, settings, transport))
    return hosts
