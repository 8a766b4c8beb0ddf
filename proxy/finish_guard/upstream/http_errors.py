"""Reads a response whose status is not a 2xx into an `ErrorDetail`."""

import json
import time
from dataclasses import replace

from finish_guard.dialects import fields
from finish_guard.models.errors import ErrorDetail, UpstreamErrorResponse
from finish_guard.models.headers import Headers, get_header, parse_non_negative_float
from finish_guard.upstream.concurrency import is_quota_exhausted
from finish_guard.upstream.headers import filter_error_headers, parse_retry_after
from finish_guard.upstream.host import UpstreamHost
from finish_guard.upstream.response import CONTENT_DECODING_FAILURE, UpstreamResponse

_MAX_ERROR_BODY_BYTES = 1024 * 1024
_RETRY_LATER_HINT = "Send the request again later."
_CLIENT_ERROR_HINT = "Correct the request as the upstream's message says."
_HINTS_BY_STATUS = {
    401: "Check the API key.",
    402: "Top up the account's balance.",
    403: "Check that the API key may use this model and path.",
    404: "Check upstream.url, the path and the model's name.",
    408: _RETRY_LATER_HINT,
    413: "Send a smaller request.",
    429: "Send fewer requests at once, or wait and send this one again.",
}


async def read_error_response(response: UpstreamResponse, host: UpstreamHost) -> ErrorDetail:
    status = response.status
    if not 300 <= status < 600:
        return ErrorDetail("malformed_response", f"the upstream returned HTTP {status}")
    headers, body = await _read_redacted_response(response, host)
    error_body = fields.parse_lenient(body)
    is_moderation = fields.is_moderation_error(error_body)
    error = ErrorDetail(
        "upstream_error",
        upstream_status=status,
        upstream_message=fields.get_upstream_message(error_body),
        forbids_retry=get_header(response.headers, b"x-should-retry") == b"false",
        is_quota_exhausted=status == 429 and is_quota_exhausted(error_body),
    )
    is_temporary = status >= 500 or (status in (408, 429) and not error.is_quota_exhausted)
    if host.fallback and not is_temporary and not is_moderation:
        # This error is about the fallback's key, quota, URL or features, so relaying it would mislead the client.
        description = f"the fallback {host.name} returned HTTP {status}"
        return replace(error, description=description, hint="Check its url, key and models.", is_quota_exhausted=False)

    error = replace(
        error, http_error=UpstreamErrorResponse(status, headers, body, _parse_retry_delay(response.headers))
    )
    if is_moderation:
        return replace(error, code="content_filter")
    hint = _HINTS_BY_STATUS.get(status, _RETRY_LATER_HINT if status >= 500 else _CLIENT_ERROR_HINT)
    return replace(error, description=f"the upstream returned HTTP {status}", hint=hint)


def _parse_retry_delay(headers: Headers) -> float | None:
    """In seconds. `retry-after-ms` takes precedence over `retry-after`, as in the openai and anthropic SDKs."""
    milliseconds = parse_non_negative_float(get_header(headers, b"retry-after-ms"))
    if milliseconds is not None:
        return milliseconds / 1000
    return parse_retry_after(get_header(headers, b"retry-after"), time.time())


async def _read_redacted_response(response: UpstreamResponse, host: UpstreamHost) -> tuple[Headers, bytes]:
    """Returns the headers to forward and the decoded body, with the host's configured keys redacted."""
    body = bytearray()
    while len(body) < _MAX_ERROR_BODY_BYTES and (chunk := await response.read()):
        body += chunk
    headers = [(name, host.redact_keys(value)) for name, value in filter_error_headers(response.headers)]
    if response.transport_failure is not CONTENT_DECODING_FAILURE:
        return headers, host.redact_keys(bytes(body), include_suffix=response.status == 401)
    message = f"The upstream returned HTTP {response.status}, in a content-encoding that finish-guard cannot decode."
    headers = [(name, value) for name, value in headers if name != b"content-type"]
    headers.append((b"content-type", b"application/json"))
    return headers, json.dumps({"error": {"type": "upstream_error", "message": message}}).encode()
