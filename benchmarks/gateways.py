"""Starts finish-guard and each peer gateway with one worker, on loopback, with external network access disabled."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from subprocess import DEVNULL
from typing import IO

from benchmarks.client import Endpoint
from benchmarks.servers import Server, find_free_port, start_server
from benchmarks.upstream import ReplayUpstream

type ServerContext = AbstractContextManager[Server]
_PACKAGE_DIRECTORY = Path(__file__).parent


def get_gateway_starters(
    peers: Path | None, wrap: Sequence[str]
) -> dict[str, Callable[[ReplayUpstream], ServerContext]]:
    """Returns a function per gateway name that starts the gateway in front of an upstream."""
    gateways = {"finish-guard": partial(start_finish_guard, wrap=wrap)}
    if peers:
        gateways["vllm-router"] = partial(start_vllm_router, peers / "vllm")
        gateways["Portkey"] = partial(start_portkey, peers / "portkey")
    return gateways


def start_finish_guard(
    upstream: ReplayUpstream, wrap: Sequence[str] = (), log: IO[bytes] | int = DEVNULL, **settings: str
) -> ServerContext:
    return start_finish_guard_at(upstream.url, wrap, log, upstream__ca_file=upstream.ca_file, **settings)


def start_finish_guard_at(
    upstream_url: str, wrap: Sequence[str] = (), log: IO[bytes] | int = DEVNULL, **settings: str
) -> ServerContext:
    """Settings are named as in the environment: `policy__hold="1"`."""
    port = find_free_port()
    command = [*wrap, sys.executable, "-m", "finish_guard", "serve", "--port", port, "--upstream", upstream_url]
    environment = {f"FINISH_GUARD_{name.upper()}": value for name, value in settings.items()}
    return start_server(command, Endpoint(port), "/readyz", environment, log)


def start_vllm_router(directory: Path, upstream: ReplayUpstream) -> ServerContext:
    port = find_free_port()
    command = [
        *(directory / "bin/vllm-router", "--host", "127.0.0.1", "--port", port),
        *("--worker-urls", upstream.url, "--policy", "round_robin"),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", find_free_port()),
    ]
    environment = {"HF_HUB_OFFLINE": "1", "SSL_CERT_FILE": upstream.ca_file}
    return start_server(command, Endpoint(port, rewrites_body=True), "/health", environment)


def start_portkey(directory: Path, upstream: ReplayUpstream) -> ServerContext:
    port = find_free_port()
    script = directory / "node_modules/@portkey-ai/gateway/build/start-server.js"
    command = ["node", "--require", _PACKAGE_DIRECTORY / "peers/loopback.cjs", script, f"--port={port}", "--headless"]
    # Without the custom host it would call the real DeepSeek.
    headers = {"x-portkey-provider": "deepseek", "x-portkey-custom-host": upstream.url}
    endpoint = Endpoint(port, headers, rewrites_body=True, warm_up_seconds=3)
    return start_server(command, endpoint, "/", {"NODE_ENV": "production", "NODE_EXTRA_CA_CERTS": upstream.ca_file})
