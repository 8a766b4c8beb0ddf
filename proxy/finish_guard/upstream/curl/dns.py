"""Shares one DNS lookup between concurrent connections. libcurl would queue a separate lookup for each."""

import asyncio
import socket
from time import monotonic

from finish_guard.upstream.curl import errors
from finish_guard.upstream.response import UpstreamTransportError

_DNS_TTL_SECONDS = 10


class DnsCache:
    def __init__(self, host: str, port: int, host_label: str) -> None:
        self._host = host
        self._port = port
        self._host_label = host_label
        self._latest_lookup: asyncio.Task[list[str]] | None = None
        self._expires_at = 0.0

    async def get_resolve_entry(self, timeout: float, force_new_lookup: bool) -> str:
        """Returns an entry for libcurl's `RESOLVE`. `force_new_lookup` ignores a lookup that has finished."""
        is_stale = force_new_lookup or monotonic() > self._expires_at
        if self._latest_lookup is None or (self._latest_lookup.done() and is_stale):
            self._latest_lookup = asyncio.create_task(self._resolve_addresses())
        lookup = self._latest_lookup
        if not lookup.done():
            # A timeout or a cancellation here does not cancel the shared lookup.
            await asyncio.wait([lookup], timeout=timeout)
        if not lookup.done():
            raise UpstreamTransportError(
                errors.build_dns_failure(self._host_label, "took longer than timeouts.connect")
            )
        if not lookup.result():
            raise UpstreamTransportError(errors.build_dns_failure(self._host_label, "failed"))
        return f"{self._host}:{self._port}:{','.join(lookup.result())}"

    async def _resolve_addresses(self) -> list[str]:
        self._expires_at = 0.0
        try:
            results = await asyncio.to_thread(socket.getaddrinfo, self._host.encode(), None, type=socket.SOCK_STREAM)
        except OSError:
            return []
        self._expires_at = monotonic() + _DNS_TTL_SECONDS
        return [f"[{address[0]}]" if family == socket.AF_INET6 else str(address[0]) for family, *_, address in results]
