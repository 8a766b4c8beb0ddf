"""Binds a port and runs an ASGI application on it, for both the proxy and the simulator."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from finish_guard.settings import SettingsError

_BACKLOG = 8192


def bind_socket(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if host == "localhost":  # Clients that try only one address for localhost use IPv4.
            family, address = socket.AF_INET, ("127.0.0.1", port)
        return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        raise SettingsError(f"cannot listen on {host} port {port}: {getattr(error, 'strerror', error)}") from None


def get_listener_url(listener: socket.socket, tls: bool = False) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if tls else "http"
    if ":" in host:
        host = f"[{host}]"
    return f"{scheme}://{host}:{port}"


def build_uvicorn_config(app: ASGIApp, **options: Any) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        backlog=_BACKLOG,
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        **options,
    )
    config.load()
    return config


@asynccontextmanager
async def run_server(server: uvicorn.Server, *listeners: socket.socket) -> AsyncIterator[None]:
    """Runs `server` for the duration of the `async with` block, without installing signal handlers."""

    async def serve_until_exit() -> None:
        await server.main_loop()
        await server.shutdown(list(listeners))

    server.lifespan = server.config.lifespan_class(server.config)
    await server.startup(list(listeners))
    server_task = asyncio.create_task(serve_until_exit())
    try:
        yield
    finally:
        server.should_exit = True
        await server_task
