"""Builds the request of an attempt: the client's own, with the changes that the retry state and the host require."""

from finish_guard.continuation.overlap import OverlapMatcher
from finish_guard.continuation.request_editor import RequestEditor
from finish_guard.forwarding.context import RequestContext
from finish_guard.forwarding.exchange import UpstreamRequest
from finish_guard.models.errors import ProxyError
from finish_guard.retry.state import RequestOverrides
from finish_guard.upstream.headers import MANAGED_HEADERS
from finish_guard.upstream.host import UpstreamHost


def create_overlap_matcher(
    context: RequestContext, overrides: RequestOverrides, host: UpstreamHost
) -> OverlapMatcher | None:
    """Returns None unless the attempt continues earlier text."""
    if not overrides.prefix_text:
        return None
    preferred_mode = "follow_up" if overrides.use_follow_up else host.continuation
    mode = context.request.dialect.select_continuation_mode(preferred_mode, context.params)
    return OverlapMatcher(overrides.prefix_text, mode, overrides.correction_prompt)


def build_upstream_request(
    context: RequestContext,
    overrides: RequestOverrides,
    host: UpstreamHost,
    overlap: OverlapMatcher | None,
    force_new_connection: bool,
) -> UpstreamRequest:
    request = context.request
    has_prefix = overlap is not None and overlap.mode == "prefix"
    return UpstreamRequest(
        request.method,
        host.build_url(request.path, request.query, request.dialect, has_prefix),
        [*host.build_headers(request.headers, request.dialect, MANAGED_HEADERS), (b"accept-encoding", b"gzip")],
        _build_body(context, overrides, host.map_model(context.params.model), overlap),
        force_new_connection,
    )


def _build_body(
    context: RequestContext, overrides: RequestOverrides, model: str, overlap: OverlapMatcher | None
) -> bytes:
    dialect = context.request.dialect
    is_model_mapped = model != context.params.model
    requires_edit = bool(is_model_mapped or overrides.max_tokens or overlap)
    if not requires_edit and not overrides.correction:
        return context.body
    try:
        editor = RequestEditor(context.body)
        if overrides.correction:
            dialect.append_correction(editor, overrides.correction)
    except ProxyError:
        if requires_edit:
            raise
        return context.body  # The correction cannot be added, so the attempt is a plain resample.
    if is_model_mapped:
        editor.set_field("model", model)
    if overrides.max_tokens:
        dialect.set_max_tokens(editor, context.params, overrides.max_tokens)
    if overlap:
        assert context.request.downstream.merger
        context.request.downstream.merger.build_continuation_request(editor, overlap)
    return editor.build_body()
