"""Parses a request path into its profiles, its dialect and the path that is sent upstream."""

import re
from collections import deque
from dataclasses import dataclass
from urllib.parse import quote, unquote_to_bytes

from finish_guard.dialects import DIALECTS
from finish_guard.models.errors import ProxyError

_PATH_TRAVERSAL = re.compile(rb"(?:^|[/\\])\.\.?(?:[/\\;]|$)|[\x00-\x1f\\]")
_ESCAPE = re.compile(rb"%[0-9a-fA-F]{2}")
_COUNT_TOKENS = re.compile(r"(/anthropic)?(/v1)?/messages/count_tokens")
_PATH_PARAMETERS = re.compile(r";[^/]*")
_DELIMITERS = "/!$&'()*+,;=:@"  # valid in a path, where RFC 3986 distinguishes each from its escape
_ESCAPED_DELIMITER = re.compile(b"(%b)" % b"|".join(b"%%%X" % byte for byte in _DELIMITERS.encode()), re.IGNORECASE)
_BASE_SEGMENTS = frozenset({"v1", "beta", "anthropic"})  # the path segments of DeepSeek's base URLs


@dataclass(frozen=True, slots=True)
class Route:
    path: str  # Normalized, without the profiles and one leading `/v1`.
    upstream_path: str
    dialect: str  # For other than completion endpoints, it selects the error format and the credential headers.
    is_completion_endpoint: bool
    profiles: tuple[str, ...]

    @property
    def is_count_tokens_endpoint(self) -> bool:
        return bool(_COUNT_TOKENS.fullmatch(self.path))


def parse_route(raw_path: bytes) -> Route:
    """Keeps escaped delimiters such as %2F, unless a server that decodes them could reach a different endpoint.

    Such a path is matched and sent decoded, so that it has only one meaning.
    """
    path = unquote_to_bytes(raw_path)
    if _PATH_TRAVERSAL.search(path) or _ESCAPE.search(path):
        raise ProxyError("invalid_request", "the path has a dot segment, a backslash or a double encoding")
    decoded = _match_route(quote(path, safe=_DELIMITERS))
    if b";" in path:  # servers differ in whether they strip path parameters before or after decoding
        return decoded
    escaped = _match_route(_normalize_escapes(raw_path))
    if (
        escaped.is_completion_endpoint == decoded.is_completion_endpoint
        and escaped.dialect == decoded.dialect
        and escaped.profiles == decoded.profiles
    ):
        return escaped
    return decoded


def _normalize_escapes(raw_path: bytes) -> str:
    """Percent-encodes exactly the bytes that require it, and leaves escaped delimiters unchanged."""
    parts = _ESCAPED_DELIMITER.split(raw_path)
    parts[::2] = [quote(unquote_to_bytes(part), safe=_DELIMITERS).encode() for part in parts[::2]]
    return b"".join(parts).decode()


def _split_profiles(path: str) -> tuple[tuple[str, ...], list[str]]:
    """Returns the profile names and the other segments. `/p/NAMES` may precede or follow any of `_BASE_SEGMENTS`."""
    remaining = deque(segment for segment in path.split("/") if segment)
    profiles: list[str] = []
    base: list[str] = []
    while remaining:
        if remaining[0] in _BASE_SEGMENTS:
            base.append(remaining.popleft())
        elif remaining[0] == "p" and len(remaining) >= 2:
            remaining.popleft()
            profiles += parse_profile_names(remaining.popleft())
        else:
            break
    return tuple(profiles), [*base, *remaining]


def _match_route(path: str) -> Route:
    profiles, segments = _split_profiles(path)
    original_path = "/" + "/".join(segments)
    normalized_path = "/" + "/".join(segments[1:]) if segments[:1] == ["v1"] else original_path
    comparable_path = _PATH_PARAMETERS.sub("", normalized_path).lower().rstrip("/")
    dialect = next(
        (candidate.name for candidate in DIALECTS.values() if comparable_path.endswith(candidate.path)), None
    )
    is_anthropic = "/messages/" in comparable_path or comparable_path.startswith("/anthropic/")
    # DeepSeek documents its search, fetch and speech endpoints only with the `/v1` prefix.
    upstream_path = original_path if is_subpath(normalized_path, "/tools") and not dialect else normalized_path
    is_completion_endpoint = dialect is not None
    if dialect is None:
        dialect = "messages" if is_anthropic else "chat"
    return Route(normalized_path, upstream_path, dialect, is_completion_endpoint, profiles)


def parse_profile_names(names: str) -> tuple[str, ...]:
    return tuple(name for name in map(str.strip, names.split(",")) if name)


def is_subpath(path: str, parent: str) -> bool:
    return (path + "/").startswith(parent.rstrip("/") + "/")
