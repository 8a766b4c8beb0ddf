"""Authenticates clients, and restricts the origins and paths that may use the configured upstream keys."""

from base64 import b64decode
from hashlib import sha256
from hmac import compare_digest

from msgspec import Struct

from finish_guard.models.errors import ErrorDetail, ProxyError
from finish_guard.models.headers import CREDENTIAL_HEADERS, Headers, get_header
from finish_guard.models.records import truncate_label
from finish_guard.server.routes import is_subpath
from finish_guard.settings import Settings

# `x-finish-guard-key` is for clients that send their own DeepSeek key as the API key.
_KEY_HEADERS = CREDENTIAL_HEADERS | {b"x-finish-guard-key"}
_MIN_FINGERPRINT_KEY_CHARS = 32  # The fingerprint of a shorter key would allow a brute-force search.
_MISSING_GUARD_KEY_ERROR = ErrorDetail(
    "invalid_client_key", hint="Send your client key in the x-finish-guard-key header, in addition to your own API key."
)


class ClientIdentity(Struct, frozen=True):
    name: str | None  # Used only in reports.
    headers: Headers  # The request headers, without any client key.
    profiles: tuple[str, ...] = ()  # The key's profiles. The profiles that the request selects override them.


class Authenticator:
    def __init__(self, settings: Settings) -> None:
        auth = settings.auth
        self._clients = auth.client_keys
        self._digests = {
            name: sha256(client.key.get_secret_value().encode()).digest() for name, client in self._clients.items()
        }
        self._has_upstream_api_key = settings.has_upstream_api_key
        self._missing_key_error = (
            ErrorDetail("invalid_client_key") if settings.upstream.get_api_key() else _MISSING_GUARD_KEY_ERROR
        )
        self._origins = {origin.rstrip("/").lower().encode() for origin in auth.origins}
        self._open_paths = auth.open_paths if settings.upstream.get_api_key() else None  # None allows every path.

    def authenticate(self, headers: Headers) -> ClientIdentity:
        if not self._digests:
            if self._has_upstream_api_key:
                self._check_origin(headers)
            return ClientIdentity(_get_anonymous_client_name(headers), headers)
        client = None
        other_headers = []
        for name, value in headers:
            if name in _KEY_HEADERS and (matched_client := self._find_client_by_key(value)):
                client = matched_client
            else:
                other_headers.append((name, value))
        if client is None:
            raise ProxyError.from_detail(self._missing_key_error)
        return ClientIdentity(client, other_headers, self._clients[client].profile)

    def can_read_reports(self, headers: Headers) -> bool:
        """Only reports accept Basic authentication, because a browser attaches it to requests from any site."""
        credentials = [value for name, value in headers if name in _KEY_HEADERS]
        credentials += _parse_basic_credentials(get_header(headers, b"authorization") or b"")
        return not self._digests or any(map(self._find_client_by_key, credentials))

    def is_listed_origin(self, headers: Headers) -> bool:
        """Whether the Origin header is one of `auth.origins`."""
        origin = get_header(headers, b"origin")
        return origin is not None and origin.lower() in self._origins

    def check_passthrough_path(self, path: str) -> None:
        if self._open_paths is not None and not any(is_subpath(path, parent) for parent in self._open_paths):
            raise ProxyError("path_not_open")

    def _find_client_by_key(self, header_value: bytes) -> str | None:
        key_digest = sha256(_extract_key(header_value)).digest()  # Comparing digests also hides the length of a key.
        matches = [name for name, digest in self._digests.items() if compare_digest(key_digest, digest)]
        return matches[0] if matches else None

    def _check_origin(self, headers: Headers) -> None:
        """Rejects web pages on unlisted origins. Scripts cannot remove these headers, even after DNS rebinding."""
        origin = get_header(headers, b"origin")
        site = get_header(headers, b"sec-fetch-site")
        is_from_web_page = origin is not None or site not in (None, b"none")
        if is_from_web_page and not self.is_listed_origin(headers):
            raise ProxyError("forbidden_origin")


def _get_anonymous_client_name(headers: Headers) -> str | None:
    """Returns `x-finish-guard-client`, or else a fingerprint of the API key. Used when there are no client keys."""
    key = b""
    for name, value in headers:
        if name == b"x-finish-guard-client" and value:
            return truncate_label(value.decode(errors="replace"))
        # A Basic password is excluded, because even a long one may be guessable.
        if name in CREDENTIAL_HEADERS and value[:6].lower() != b"basic ":
            key = max(key, _extract_key(value), key=len)
    return f"key-{sha256(key).hexdigest()[:8]}" if len(key) >= _MIN_FINGERPRINT_KEY_CHARS else None


def _extract_key(header_value: bytes) -> bytes:
    return (header_value[7:] if header_value[:7].lower() == b"bearer " else header_value).strip()


def _parse_basic_credentials(authorization: bytes) -> list[bytes]:
    scheme, _, encoded = authorization.partition(b" ")
    try:
        return b64decode(encoded).split(b":", 1) if scheme.lower() == b"basic" else []
    except ValueError:
        return []
