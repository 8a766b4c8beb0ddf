"""The address of one upstream, with its outbound proxy and TLS options."""

from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import SplitResult, unquote_to_bytes

CurlOptions = Mapping[int, object]

DEFAULT_PORTS = {"http": 80, "https": 443, "socks4": 1080, "socks4a": 1080, "socks5": 1080, "socks5h": 1080}


def get_port(url: SplitResult) -> int:
    return url.port or DEFAULT_PORTS[url.scheme]


@dataclass(frozen=True)
class ConnectionTarget:
    server: SplitResult
    proxy: SplitResult | None
    tls_options: CurlOptions

    @cached_property
    def is_forwarded(self) -> bool:
        """Whether an HTTP proxy forwards plaintext requests. In every other case, a proxy is only a tunnel."""
        return self.proxy is not None and self.proxy.scheme.startswith("http") and self.server.scheme == "http"

    @cached_property
    def origin(self) -> bytes:
        return f"{self.server.scheme}://{self.server.netloc}".encode()

    @cached_property
    def header_lines(self) -> bytes:
        """The serialized headers that every request to this target includes."""
        lines = b"host: %b\r\n" % self.server.netloc.encode()
        if self.is_forwarded and self.proxy and self.proxy.username is not None:
            credentials = b64encode(unquote_to_bytes(f"{self.proxy.username}:{self.proxy.password or ''}"))
            lines += b"proxy-authorization: Basic %b\r\n" % credentials
        return lines
