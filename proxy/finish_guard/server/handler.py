"""Admits or rejects each proxied request, passes it to the forwarder, and ensures that it ends explicitly."""

import logging
from collections.abc import AsyncIterator, Awaitable, Mapping
from functools import lru_cache
from urllib.parse import quote

from starlette.types import Receive, Scope, Send

from finish_guard.dialects import DIALECTS
from finish_guard.forwarding.context import ProxyRequest, RequestContext
from finish_guard.forwarding.downstream import Downstream
from finish_guard.forwarding.forwarder import Forwarder
from finish_guard.forwarding.resource_limiter import ResourceLimiter
from finish_guard.models.errors import ErrorDetail, ProxyError
from finish_guard.models.headers import parse_non_negative_float
from finish_guard.models.json_decode import ParseError
from finish_guard.models.records import (
    Reporter,
    RequestRecord,
    get_or_create_request_id,
    get_verdict_name,
    truncate_label,
)
from finish_guard.retry.profile_hint import add_recovery_hints
from finish_guard.server import routes
from finish_guard.server.auth import Authenticator, ClientIdentity
from finish_guard.server.error_response import send_error
from finish_guard.server.heartbeat_schedule import build_heartbeat_schedule
from finish_guard.server.protocol import FD_EXHAUSTED_STATE_KEY
from finish_guard.server.request_reader import RequestReader
from finish_guard.server.response_writer import AsgiResponseWriter
from finish_guard.settings import Settings
from finish_guard.settings.profiles import ProfileRegistry
from finish_guard.upstream.response import FD_EXHAUSTED_ERROR

MAX_PATH_BYTES = 8192
MAX_PROFILE_LIST_BYTES = 512
_MAX_RETRY_COUNT_DIGITS = 6
_METHODS_WITHOUT_COMPLETION = frozenset({"GET", "HEAD", "OPTIONS", "DELETE"})
_ABORT_DELAY_SECONDS = 1.0  # A slow Node reader loses the error event if the abort follows it sooner.
_QUERY_SAFE_CHARACTERS = "%&=+/:;,@!$'()*?[]"
_REQUEST_TOO_LARGE_ERROR = ErrorDetail("request_too_large")
_UPLOAD_TOO_LARGE_ERROR = ErrorDetail("request_too_large", "the upload is larger than server.max_upload_bytes")

_parse_route = lru_cache(maxsize=256)(routes.parse_route)
log = logging.getLogger("finish_guard")


class _RequestScope:
    """One request's reader and response, and what is known about it so far."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: Settings) -> None:
        self.scope = scope
        self.settings = settings
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        request_id = get_or_create_request_id(self.headers.get(b"x-request-id"))
        traceparent = truncate_label(self.headers.get(b"traceparent", b"").decode("latin-1"))
        self.record = RequestRecord(request_id, traceparent, client_retry_count=_parse_retry_count(self.headers))
        self.reader = RequestReader(receive)
        self.downstream = Downstream(AsgiResponseWriter(send, request_id), DIALECTS["chat"])
        self.policy = settings.policy
        self.profile_names: tuple[str, ...] = ()
        self.context: RequestContext | None = None

    def iter_body(self, max_bytes: int, too_large_error: ErrorDetail) -> AsyncIterator[bytes]:
        if (parse_non_negative_float(self.headers.get(b"content-length")) or 0) > max_bytes:
            raise ProxyError.from_detail(too_large_error)
        return self.reader.iter_body(max_bytes, self.settings.timeouts.client, too_large_error)

    def iter_upload(self) -> AsyncIterator[bytes]:
        return self.iter_body(self.settings.server.max_upload_bytes, _UPLOAD_TOO_LARGE_ERROR)


class ProxyHandler:
    def __init__(
        self, settings: Settings, forwarder: Forwarder, resource_limiter: ResourceLimiter, reporter: Reporter
    ) -> None:
        self._forwarder = forwarder
        self._resource_limiter = resource_limiter
        self._reporter = reporter
        self._active_readers: set[RequestReader] = set()
        self.reload(settings)

    def reload(self, settings: Settings) -> None:
        self.authenticator = Authenticator(settings)
        self._settings = settings
        self._selectable_profiles = ProfileRegistry(settings.policy, settings.profiles, settings.auth.profiles)
        self._all_profiles = ProfileRegistry(settings.policy, settings.profiles, None)

    def cancel_active_requests(self) -> None:
        """Call when `server.drain` has expired."""
        for reader in self._active_readers:
            reader.cancel_request(ErrorDetail("shutting_down"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = _RequestScope(scope, receive, send, self._settings)
        record = request.record
        reader = request.reader
        error = None
        self._active_readers.add(reader)
        try:
            async with reader.cancel_scope:
                await self._handle_request(request)
        except ProxyError as exception:
            error = exception.detail
        except Exception:
            error = reader.cancel_error
            if not reader.cancel_scope.expired():
                log.exception("request failed", extra={"fields": {"request_id": record.request_id}})
                error = ErrorDetail("internal_error")
        finally:
            self._active_readers.remove(reader)

        must_abort = False
        if error:
            record.verdict = get_verdict_name(error)
            if request.context and request.policy.enforce:
                params = request.context.params
                error = add_recovery_hints(error, params, request.profile_names, self._selectable_profiles)
            must_abort = await send_error(request.downstream, error, record, request.policy, request.settings)
        request.downstream.close()
        record.status = request.downstream.status
        self._reporter.on_request_end(record)
        if must_abort:
            await reader.wait_for_disconnect(_ABORT_DELAY_SECONDS)

    async def _handle_request(self, request: _RequestScope) -> None:
        scope = request.scope
        _check_size("the path", len(scope["raw_path"]), MAX_PATH_BYTES)
        route = _parse_route(scope["raw_path"])
        dialect = request.downstream.dialect = DIALECTS[route.dialect]
        is_completion = route.is_completion_endpoint and scope["method"] not in _METHODS_WITHOUT_COMPLETION
        request.record.dialect = route.dialect if is_completion else None
        client = self.authenticator.authenticate(scope["headers"])
        request.record.client = client.name
        self._resolve_policy(request, route, client)
        if scope["state"][FD_EXHAUSTED_STATE_KEY]:
            async for _ in request.iter_upload():
                pass  # The connection is about to close, and unread bytes would turn the close into a reset.
            raise ProxyError.from_detail(FD_EXHAUSTED_ERROR)

        query = quote(scope["query_string"], safe=_QUERY_SAFE_CHARACTERS) if scope["query_string"] else ""
        with self._resource_limiter.acquire_permit() as permit:
            proxy_request = ProxyRequest(
                scope["method"],
                route.upstream_path,
                query,
                client.headers,
                dialect,
                request.record,
                permit,
                request.downstream,
                request.settings,
                client.name,
            )
            if is_completion:
                request.context = await self._read_completion_request(request, proxy_request)
                await self._forwarder.forward_completion(request.context)
            else:
                await self._forward_passthrough(request, proxy_request, route)

    def _resolve_policy(self, request: _RequestScope, route: routes.Route, client: ClientIdentity) -> None:
        """A request may select only the profiles in `auth.profiles`. They apply on top of the client key's own."""
        header = request.headers.get(b"x-finish-guard-profile", b"")
        _check_size("the x-finish-guard-profile header", len(header), MAX_PROFILE_LIST_BYTES)
        _check_size("the profile list in the path", len(",".join(route.profiles)), MAX_PROFILE_LIST_BYTES)
        requested_names = route.profiles + routes.parse_profile_names(header.decode("latin-1"))
        request.policy = self._selectable_profiles.resolve_policy(requested_names)
        request.record.profiles = request.profile_names = client.profiles + requested_names
        if client.profiles:
            request.policy = self._all_profiles.resolve_policy(request.profile_names)

    def _forward_passthrough(
        self, request: _RequestScope, proxy_request: ProxyRequest, route: routes.Route
    ) -> Awaitable[None]:
        # A client that may send a prompt may also have its tokens counted.
        if not (route.is_count_tokens_endpoint and proxy_request.method == "POST"):
            self.authenticator.check_passthrough_path(route.path)
        if b"content-length" in request.headers or b"transfer-encoding" in request.headers:
            return self._forwarder.forward_passthrough(proxy_request, request.iter_upload())
        request.reader.watch_disconnect()
        return self._forwarder.forward_passthrough(proxy_request, None)

    async def _read_completion_request(self, request: _RequestScope, proxy_request: ProxyRequest) -> RequestContext:
        chunks = []
        body_bytes = 0
        async for chunk in request.iter_body(request.settings.server.max_request_bytes, _REQUEST_TOO_LARGE_ERROR):
            chunks.append(chunk)
            body_bytes += len(chunk)
            proxy_request.permit.reserve_memory(body_bytes)
        body = b"".join(chunks)
        try:
            params = proxy_request.dialect.parse_request(body)
        except ParseError as error:
            raise ProxyError("invalid_request", f"the body should be an uncompressed JSON object ({error})") from None

        record = request.record
        record.model = truncate_label(params.model)
        record.enforced = request.policy.enforce
        record.stream = params.stream
        record.json = params.json_mode
        record.tools = params.has_tools
        self._reporter.on_request_start(record, body, request.headers)

        context = RequestContext(proxy_request, body, params, request.policy)
        request.downstream.expect_completion(params.stream)
        if not context.is_monitor_only_stream:
            schedule = build_heartbeat_schedule(request.settings.timeouts, request.headers, params.stream)
            request.downstream.start_heartbeat(schedule)
        return context


def _parse_retry_count(headers: Mapping[bytes, bytes]) -> int:
    """The openai and anthropic SDKs number their retries in this header. An invalid value counts as 0."""
    value = headers.get(b"x-stainless-retry-count", b"")
    return int(value) if value.isdigit() and len(value) <= _MAX_RETRY_COUNT_DIGITS else 0


def _check_size(subject: str, size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise ProxyError("invalid_request", f"{subject} is larger than the limit of {max_bytes} bytes")
