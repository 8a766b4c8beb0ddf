"""Filters the headers that the proxy forwards in each direction."""

import re
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from finish_guard.models.headers import Headers, parse_non_negative_float

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer"
    b" transfer-encoding upgrade http2-settings".split()
)
_BLOCKED_REQUEST_HEADERS = _HOP_BY_HOP | frozenset(
    b"host expect cookie forwarded via origin referer baggage x-real-ip true-client-ip x-client-ip"
    b" remote-user x-remote-user x-userinfo x-access-token x-id-token x-jwt-assertion".split()
)
# Gateways add these for internal services. They contain addresses, identities and tokens.
_INTERNAL_PREFIXES = tuple(
    b"x-finish-guard- x-forwarded- x-original- x-envoy- x-amzn- x-auth-request- x-goog- x-ms-client-"
    b" x-consumer- x-credential- x-kong- cf-".split()
)
# Any header could contain a client's key, so a fallback receives only these.
_ALLOWED_FALLBACK_HEADERS = frozenset(
    b"content-type accept user-agent anthropic-version anthropic-beta traceparent tracestate".split()
)

_BLOCKED_RESPONSE_HEADERS = _HOP_BY_HOP | frozenset(
    b"set-cookie date server alt-svc strict-transport-security x-request-id x-should-retry"
    b" x-accel-buffering x-accel-redirect".split()
)
# The proxy frames and decodes guarded bodies itself, and an SDK that followed `location` would bypass the proxy.
MANAGED_HEADERS = frozenset({b"content-length", b"content-encoding", b"accept-encoding", b"location"})
_RATE_LIMIT_HEADER = re.compile(rb"content-type|retry-after(-ms)?|x-should-retry|.*rate-?limit.*")

_is_header_name = re.compile(rb"[a-z0-9!#$%&'*+.^_`|~-]+").fullmatch
_has_control_character = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]").search


def is_valid_header(name: bytes, value: bytes) -> bool:
    """Whether `name` and `value` serialize to exactly one header line, which prevents header injection."""
    return bool(_is_header_name(name)) and not _has_control_character(value)


def _get_connection_options(headers: Headers) -> set[bytes]:
    return {token.strip() for name, value in headers if name == b"connection" for token in value.lower().split(b",")}


def filter_request_headers(headers: Headers, without: frozenset[bytes] = frozenset()) -> Headers:
    excluded = _get_connection_options(headers) | without
    return [
        (name, value)
        for name, value in headers
        if name not in _BLOCKED_REQUEST_HEADERS and name not in excluded and not name.startswith(_INTERNAL_PREFIXES)
    ]


def filter_fallback_headers(headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if name in _ALLOWED_FALLBACK_HEADERS]


def filter_response_headers(headers: Headers, without: frozenset[bytes] = frozenset()) -> Headers:
    excluded = _get_connection_options(headers) | without
    return [
        (name, value)
        for name, value in headers
        if name not in _BLOCKED_RESPONSE_HEADERS
        and name not in excluded
        and not name.startswith(b"x-finish-guard-")
        and is_valid_header(name, value)
    ]


def filter_error_headers(headers: Headers) -> Headers:
    """Filters the headers of an HTTP error, and preserves the upstream's `x-should-retry`."""
    retry_headers = [
        header for header in headers if header in ((b"x-should-retry", b"true"), (b"x-should-retry", b"false"))
    ]
    return filter_response_headers(headers, MANAGED_HEADERS) + retry_headers


def filter_rate_limit_headers(headers: Headers) -> Headers:
    """Returns the headers of a 429 that also apply to other requests with the same key and model."""
    return [(name, value) for name, value in headers if _RATE_LIMIT_HEADER.fullmatch(name)]


def parse_retry_after(value: bytes | None, unix_time: float) -> float | None:
    """Returns the delay in seconds. `value` is either a number of seconds or an HTTP date."""
    with suppress(ValueError, OverflowError):
        if value and (date := parsedate_tz(value.decode("latin-1"))):
            return max(0.0, mktime_tz(date) - unix_time)
    return parse_non_negative_float(value)
