"""The proxy process: its listeners, logging, settings reload and graceful shutdown."""

import asyncio
import gc
import logging
import resource
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from types import FrameType
from typing import cast, override

import uvicorn
import uvloop

from finish_guard import __version__
from finish_guard.models.records import RecordSink
from finish_guard.observability.logs import AccessLogSink, RedactingLogHandler
from finish_guard.server import listener, malloc_tuning
from finish_guard.server.acceptor import Acceptor, FileDescriptorBudget
from finish_guard.server.app import ProxyApp
from finish_guard.server.protocol import DownstreamProtocol
from finish_guard.settings import Settings, SettingsError
from finish_guard.settings.reloading import merge_settings

_SHUTDOWN_FLUSH_TIMEOUT_SECONDS = 3  # The time after `server.drain` for clients to read `shutting_down` errors.
_TICKS_PER_SECOND = 10

log = logging.getLogger("finish_guard")


class ProxyServer(uvicorn.Server):
    def __init__(self, settings: Settings, sinks: Sequence[RecordSink] = ()) -> None:
        """Raises `SettingsError` if a configured file is unusable. Does not bind a socket."""
        self.app = ProxyApp(settings, sinks)
        super().__init__(_build_config(self.app, settings))
        self._fd_budget = FileDescriptorBudget(self.server_state)

    def bind_sockets(self) -> list[socket.socket]:
        server = self.app.settings.server
        reporting = self.app.settings.reporting
        listeners = [listener.bind_socket(server.host, server.port)]
        if reporting.port is not None:
            listeners.append(listener.bind_socket(reporting.host or server.host, reporting.port))
            self.app.main_port, self.app.reporting_port = (bound_socket.getsockname()[1] for bound_socket in listeners)
        return listeners

    def reload(self, new_settings: Settings) -> list[str]:
        """Returns the changed settings that need a restart. After a `SettingsError` nothing has changed."""
        settings, restart_required = merge_settings(self.app.settings, new_settings)
        self.config.ssl = _build_config(self.app, settings).ssl  # The certificate may have been renewed.
        self.app.reload(settings)
        return restart_required

    @override
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])  # `Acceptor` replaces uvicorn's listener.
        acceptor = Acceptor(sockets or self.bind_sockets(), self._fd_budget, self._attach_protocol)
        self.servers.append(cast(asyncio.Server, acceptor))

    async def _attach_protocol(self, client: socket.socket) -> None:
        has_free_fds = partial(self._fd_budget.can_serve, client.fileno())
        protocol = partial(
            DownstreamProtocol, self.config, self.server_state, self.app.settings.timeouts.client, has_free_fds
        )
        try:
            await asyncio.get_running_loop().connect_accepted_socket(protocol, client, ssl=self.config.ssl)
        except OSError:  # The client disconnected, or the TLS handshake failed.
            client.close()

    def warn_if_fd_limit_low(self) -> None:
        fd_budget = self._fd_budget
        max_in_flight = self.app.settings.server.max_in_flight
        if fd_budget.max_concurrent_requests < max_in_flight:
            fields = {
                "open_files": fd_budget.limit,
                "calls_at_once": fd_budget.max_concurrent_requests,
                "advice": f"raise the hard limit (ulimit -Hn) to {fd_budget.get_required_limit(max_in_flight)}",
            }
            log.warning("the limit on open files is too low for server.max_in_flight", extra={"fields": fields})

    @override
    async def on_tick(self, counter: int) -> bool:
        malloc_tuning.tune_allocator(self.app.resource_limiter.in_flight)
        if counter % _TICKS_PER_SECOND == 0:
            malloc_tuning.trim_heap()
        return await super().on_tick(counter)

    @override
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's handler, does not re-raise the signal afterwards, so a completed drain exits with 0."""
        if sig == signal.SIGINT:
            self.config.timeout_lame_duck = 0  # SIGINT comes from a terminal, so no load balancer needs the delay.
            if self.should_exit:
                asyncio.get_running_loop().call_soon_threadsafe(self.app.handler.cancel_active_requests)
        self.app.is_ready = False
        self.should_exit = True

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        drain = self.app.settings.server.drain
        self.app.is_ready = False
        self.app.resource_limiter.queue_drainer.start_draining()
        self.config.timeout_graceful_shutdown = (
            int(drain - self.config.timeout_lame_duck) + _SHUTDOWN_FLUSH_TIMEOUT_SECONDS
        )
        drain_timer = asyncio.get_running_loop().call_later(drain, self.app.handler.cancel_active_requests)
        await super().shutdown(sockets)
        drain_timer.cancel()
        await self.app.close()


def _build_config(app: ProxyApp, settings: Settings) -> uvicorn.Config:
    server = settings.server
    try:
        return listener.build_uvicorn_config(
            app,
            timeout_keep_alive=server.keep_alive,
            timeout_lame_duck=min(server.lame_duck, int(server.drain)),
            ssl_certfile=server.tls_cert,
            ssl_keyfile=server.tls_key,
        )
    except OSError as error:
        raise SettingsError(f"server.tls_cert with tls_key is not usable PEM: {error.strerror}") from None


def serve_proxy(read_settings: Callable[[], Settings]) -> None:
    settings = read_settings()
    on_terminal = sys.stderr.isatty()
    log_format = settings.reporting.logs
    logs = AccessLogSink(
        sys.stderr.fileno(), use_text_format=log_format == "text" or (log_format == "auto" and on_terminal)
    )
    logging.basicConfig(handlers=[RedactingLogHandler(logs)])
    logging.captureWarnings(True)
    proxy = ProxyServer(settings, [] if log_format == "off" else [logs])
    listeners = proxy.bind_sockets()

    def handle_sighup() -> None:
        if on_terminal and not sys.stderr.isatty():  # Closing the terminal also sends SIGHUP.
            proxy.handle_exit(signal.SIGINT, None)
        else:
            logs.write_line({"time": datetime.now(UTC), **_reload_settings(proxy, read_settings)})

    async def run_proxy() -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, handle_sighup)
        tune_process()
        _print_startup_message(settings, listeners)
        proxy.warn_if_fd_limit_low()
        await proxy.serve(listeners)

    try:
        uvloop.run(run_proxy())
    finally:
        logs.close()


def _reload_settings(proxy: ProxyServer, read_settings: Callable[[], Settings]) -> dict[str, str]:
    """Reloads the settings, and returns the fields of the log line that reports the result."""
    try:
        restart_required = proxy.reload(read_settings())
    except SettingsError as error:
        return {"level": "error", "event": "settings not reloaded", "why": str(error)}
    if restart_required:
        return {"level": "warning", "event": "settings reloaded", "needs_restart": ",".join(restart_required)}
    return {"level": "info", "event": "settings reloaded"}


def _print_startup_message(settings: Settings, listeners: list[socket.socket]) -> None:
    urls = [
        listener.get_listener_url(bound_socket, bool(settings.server.tls_cert)) + settings.server.root_path
        for bound_socket in listeners
    ]
    action = "guards" if settings.policy.enforce else "monitors, but does not guard (enforce = false),"
    lines = [f"finish-guard {__version__} {action} {settings.upstream.url}", f'  base_url = "{urls[0]}/v1"']
    if settings.reporting.status:
        lines.append(f"  status page: {urls[-1]}/status")
    print("\n".join(lines), flush=True)


def tune_process() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # Each request uses two sockets, and the usual soft limit is 1,024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit if hard_limit > 0 else 65536, hard_limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would write prompts and keys to disk.
    gc.freeze()
    # A garbage collection pauses every stream, and requests create no reference cycles. These thresholds keep the young
    # generations small, and delay a full collection until about five million new objects exist.
    gc.set_threshold(4000, 1, 400)
