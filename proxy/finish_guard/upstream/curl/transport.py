"""The transport for one upstream, with its pool of idle connections."""

import asyncio
from collections import deque
from weakref import WeakSet

import httpx

from finish_guard.upstream.curl.connection import Connection
from finish_guard.upstream.curl.connector import Connector
from finish_guard.upstream.curl.http11 import HTTP11Exchange
from finish_guard.upstream.curl.request import send_request
from finish_guard.upstream.curl.target import ConnectionTarget
from finish_guard.upstream.response import UpstreamTransportError

_IDLE_TIMEOUT_SECONDS = 15.0


class CurlTransport(httpx.AsyncBaseTransport):
    """Reads two request extensions: the connect `timeout`, and `fresh`, which bypasses the pool and the DNS cache."""

    def __init__(self, target: ConnectionTarget) -> None:
        self._target = target
        self._connector = Connector(target)
        self._exchanges: WeakSet[HTTP11Exchange] = WeakSet()
        # (expiry time, connection), in order of expiry.
        self._idle_connections: deque[tuple[float, Connection]] = deque()
        self._eviction_timer: asyncio.TimerHandle | None = None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        force_new_connection = request.extensions.get("fresh", False)
        if force_new_connection:
            self._close_idle_connections()
        reused = self._pop_idle_connection()
        connection = reused or await self._connector.connect(
            request.extensions["timeout"]["connect"], force_new_connection
        )
        exchange = HTTP11Exchange(connection, request.method, self._release_connection)
        self._exchanges.add(exchange)
        try:
            return await exchange.start(send_request(request, self._target, connection))
        except UpstreamTransportError:
            if reused:  # The cause of this undetected disconnect has probably affected the older connections too.
                self._close_idle_connections()
            raise

    async def aclose(self) -> None:
        for exchange in self._exchanges:
            exchange.close()
        self._close_idle_connections()
        self._connector.close()

    def _pop_idle_connection(self) -> Connection | None:
        while self._idle_connections:
            _, connection = self._idle_connections.pop()
            if connection.check_idle():
                return connection
        return None

    def _release_connection(self, connection: Connection) -> None:
        loop = connection.loop
        self._idle_connections.append((loop.time() + _IDLE_TIMEOUT_SECONDS, connection))
        self._eviction_timer = self._eviction_timer or loop.call_later(
            _IDLE_TIMEOUT_SECONDS, self._evict_expired_connections, loop
        )

    def _evict_expired_connections(self, loop: asyncio.AbstractEventLoop) -> None:
        while self._idle_connections and self._idle_connections[0][0] <= loop.time():
            self._idle_connections.popleft()[1].close()
        self._eviction_timer = (
            loop.call_at(self._idle_connections[0][0], self._evict_expired_connections, loop)
            if self._idle_connections
            else None
        )

    def _close_idle_connections(self) -> None:
        while self._idle_connections:
            self._idle_connections.pop()[1].close()
