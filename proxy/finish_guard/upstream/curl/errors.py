"""The failures to connect or to receive a valid HTTP response."""

import errno
import socket

import pycurl

from finish_guard.models.errors import ErrorDetail
from finish_guard.upstream.response import FD_EXHAUSTED_ERROR, TransportFailure


def _build_unreachable_failure(kind: str, description: str, hint: str = "") -> TransportFailure:
    return TransportFailure(kind, ErrorDetail("upstream_unreachable", description, hint))


def build_framing_failure(reason: str) -> TransportFailure:
    """Forbids a retry, because the upstream would frame it identically and bill it."""
    message = f"the upstream's response is not valid HTTP ({reason})"
    return TransportFailure("protocol", ErrorDetail("malformed_response", message, forbids_retry=True))


_CA_HINT = "Check the name in upstream.url, and put a private authority's certificate in upstream.ca_file."
_CLIENT_CERT_HINT = "Check upstream.url, and whether the upstream requires upstream.client_cert."
FD_EXHAUSTED_FAILURE = TransportFailure("connect", FD_EXHAUSTED_ERROR)
_CONNECT_FAILURE = _build_unreachable_failure("connect", "could not connect to the upstream")
_HANDSHAKE_FAILURE = _build_unreachable_failure("tls", "the TLS handshake with the upstream failed", _CLIENT_CERT_HINT)
_PROXY_FAILURE = _build_unreachable_failure("proxy", "the outbound proxy could not be reached")
_TUNNEL_FAILURE = _build_unreachable_failure("proxy", "the outbound proxy refused to connect to the upstream")
INVALID_HTTP_FAILURE = TransportFailure(
    "protocol", ErrorDetail("malformed_response", "the upstream's response is not valid HTTP")
)
HEADERS_TOO_LARGE_FAILURE = build_framing_failure("its headers are too large")

_E_PROXY = 97  # CURLE_PROXY, which pycurl does not export.
_FAILURES_BY_CURL_CODE = {
    pycurl.E_OPERATION_TIMEDOUT: _build_unreachable_failure("connect", "could not connect within timeouts.connect"),
    pycurl.E_PEER_FAILED_VERIFICATION: _build_unreachable_failure(
        "tls", "the upstream's TLS certificate is not trusted", _CA_HINT
    ),
    pycurl.E_SSL_CONNECT_ERROR: _HANDSHAKE_FAILURE,
    pycurl.E_SSL_CERTPROBLEM: _build_unreachable_failure(
        "tls", "upstream.client_cert or client_key could not be loaded"
    ),
    pycurl.E_SSL_CACERT_BADFILE: _build_unreachable_failure(
        "tls", "the trusted certificates could not be loaded", _CA_HINT
    ),
    _E_PROXY: _TUNNEL_FAILURE,
}


def build_dns_failure(host_label: str, description: str) -> TransportFailure:
    if _is_fd_limit_reached():
        return FD_EXHAUSTED_FAILURE
    return _build_unreachable_failure("dns", f"the DNS lookup of {host_label} {description}")


def build_connect_failure(curl: pycurl.Curl, code: int) -> TransportFailure:
    if _is_fd_limit_reached():
        return FD_EXHAUSTED_FAILURE
    if curl.getinfo(pycurl.HTTP_CONNECTCODE) >= 300:
        return _TUNNEL_FAILURE
    return _FAILURES_BY_CURL_CODE.get(code) or (_PROXY_FAILURE if curl.getinfo(pycurl.USED_PROXY) else _CONNECT_FAILURE)


def _is_fd_limit_reached() -> bool:
    """libcurl reports this as a failure of the step that needed a descriptor: DNS, connect or certificate loading."""
    try:
        for endpoint in socket.socketpair():
            endpoint.close()
    except OSError as error:
        return error.errno in (errno.EMFILE, errno.ENFILE)
    return False
