"""Opens a connection with libcurl: TCP, the outbound proxy's tunnel and TLS."""

import re

import pycurl

from finish_guard.upstream.curl import errors
from finish_guard.upstream.curl.connection import Connection
from finish_guard.upstream.curl.dns import DnsCache
from finish_guard.upstream.curl.multi import AsyncCurlMulti
from finish_guard.upstream.curl.target import ConnectionTarget, CurlOptions, get_port
from finish_guard.upstream.response import UpstreamTransportError

_READ_BUFFER_BYTES = 64 * 1024
_BASE_OPTIONS: CurlOptions = {
    pycurl.CONNECT_ONLY: True,
    # One socket per stream, so each can pause and close independently.
    pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
    pycurl.USERAGENT: "",
    pycurl.NOSIGNAL: True,
    pycurl.TCP_KEEPALIVE: True,
    pycurl.NOPROXY: "",  # Prevents libcurl from reading `NO_PROXY` itself.
    pycurl.CAPATH: None,  # with a directory, libcurl would parse the certificates again for each connection
    pycurl.PROXY_CAPATH: None,
}
_is_ip_address = re.compile(r"[\d.]+|.*:.*").fullmatch


class Connector:
    def __init__(self, target: ConnectionTarget) -> None:
        proxy = target.proxy.geturl() if target.proxy else ""
        self._options = {**_BASE_OPTIONS, **target.tls_options, pycurl.URL: target.origin, pycurl.PROXY: proxy}
        if target.proxy:
            self._options[pycurl.PROXYPORT] = get_port(target.proxy)  # libcurl's default for an HTTP proxy is 1080
        self._dns_caches = _create_dns_caches(target)
        # Shared by all connections, because an allocation costs more CPU time than a token.
        self._buffer = memoryview(bytearray(_READ_BUFFER_BYTES))
        self._multi: AsyncCurlMulti | None = None  # Created on first use, because it needs the running event loop.

    async def connect(self, timeout: float, force_new_lookup: bool) -> Connection:
        addresses = [await cache.get_resolve_entry(timeout, force_new_lookup) for cache in self._dns_caches]
        try:
            multi = self._multi = self._multi or AsyncCurlMulti()
        except pycurl.error as error:  # A multi handle needs its own file descriptors.
            raise UpstreamTransportError(errors.FD_EXHAUSTED_FAILURE) from error
        curl = pycurl.Curl()
        try:
            connect_options = {pycurl.RESOLVE: addresses, pycurl.CONNECTTIMEOUT_MS: max(1, round(timeout * 1000))}
            for option, value in (self._options | connect_options).items():
                curl.setopt(option, value)
            if code := await multi.perform(curl):
                raise UpstreamTransportError(errors.build_connect_failure(curl, code))
            return Connection(curl, self._buffer)
        except BaseException:
            curl.close()
            raise

    def close(self) -> None:
        multi = self._multi
        self._multi = None
        if multi:
            multi.close()


def _create_dns_caches(target: ConnectionTarget) -> list[DnsCache]:
    """An outbound proxy resolves the upstream's name itself, except for socks4 and socks5, which take an address."""
    proxy = target.proxy
    server = target.server
    hops = []
    if proxy:
        hops.append((proxy.hostname, get_port(proxy), "the outbound proxy"))
    if not proxy or proxy.scheme in ("socks4", "socks5"):
        hops.append((server.hostname, get_port(server), "the upstream"))
    return [DnsCache(host, port, host_label) for host, port, host_label in hops if host and not _is_ip_address(host)]
