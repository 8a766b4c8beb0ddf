"""Creates the transport for one upstream, with its outbound proxy and TLS options."""

import re
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import httpx
from pydantic import SecretStr

from finish_guard.settings import SettingsError, UpstreamSettings
from finish_guard.settings.model import validate_proxy_url
from finish_guard.upstream.curl import ConnectionTarget, CurlTransport
from finish_guard.upstream.tls import build_tls_options

_SOCKS = re.compile(r"socks(4a?|5h?)://")


def create_transport(settings: UpstreamSettings, section_name: str) -> httpx.AsyncBaseTransport:
    """Creates a `CurlTransport`, which is used instead of httpx's default transport.

    With httpcore, a surplus response reaches the next request, a duplex upload hangs, requests fail behind a slow DNS
    resolver, and each token costs more CPU time.
    """
    proxy = _get_proxy_from_environment(settings.url) if settings.proxy is None else settings.proxy.get_secret_value()
    server = urlsplit(str(httpx.URL(settings.url)))  # Omits a default port, as the SDKs do.
    return CurlTransport(
        ConnectionTarget(server, urlsplit(proxy) if proxy else None, build_tls_options(settings, section_name))
    )


def _get_proxy_from_environment(server: str) -> str:
    url = urlsplit(server)
    variables = getproxies_environment()
    no_proxy_entries = [entry.strip().rstrip(".") for entry in variables.get("no", "").split(",")]
    # Python matches names and `host:port`, as the SDKs do. curl also matches address ranges.
    if proxy_bypass_environment(url.netloc, {"no": ",".join(no_proxy_entries)}):
        return ""
    if any(_is_in_range(url.hostname or "", entry) for entry in no_proxy_entries):
        return ""
    scheme = url.scheme if url.scheme in variables else "all"
    proxy = variables.get(scheme, "").strip()
    try:
        validated = validate_proxy_url(SecretStr(_SOCKS.sub("http://", proxy)))
    except ValueError as error:
        raise SettingsError(f"{scheme.upper()}_PROXY {error}") from None
    return proxy if _SOCKS.match(proxy) else validated.get_secret_value()


def _is_in_range(host: str, network: str) -> bool:
    with suppress(ValueError):  # Either value may be a host name.
        return ip_address(host) in ip_network(network, strict=False)
    return False
