"""Starts real gateways and tinyproxy on loopback, each with its own working directory."""

import os
import socket
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx

from tests.harness import wait_until

REPO = Path(__file__).parents[2]
USER = "guard"
PASSWORD = "tunnel-secret"
API_KEY = "sk-made-up"
_LITELLM_OFFLINE_VARIABLES = [
    "LOCAL_ANTHROPIC_BETA_HEADERS",
    "LOCAL_AUTOROUTER_PRESETS",
    "LOCAL_BLOG_POSTS",
    "LOCAL_MODEL_COST_MAP",
    "LOCAL_POLICY_TEMPLATES",
    "TELEMETRY_DISABLED",
]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@dataclass
class Daemon:
    port: int
    log_file: Path
    scheme: str = "http"
    prefix: str = ""

    @property
    def url(self):
        return f"{self.scheme}://127.0.0.1:{self.port}{self.prefix}"

    @property
    def log(self):
        return self.log_file.read_text()


@contextmanager
def _run_daemon(command, daemon, is_ready=lambda: True, **variables):
    directory = daemon.log_file.parent
    environment = {"PATH": os.environ["PATH"], "HOME": str(directory), **variables}
    with (
        daemon.log_file.open("a") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=directory, env=environment) as process,
    ):
        try:
            wait_until(lambda: process.poll() is not None or (is_listening(daemon.port) and is_ready()), timeout=180)
            assert process.poll() is None, daemon.log
            yield daemon
        finally:
            process.kill()


def _render_config(name, ports, pki=None):
    """Returns the file `name` from docker/, with its ports and certificate path replaced."""
    text = (REPO / "docker" / name).read_text()
    for default_port, test_port in ports.items():
        assert f"127.0.0.1:{default_port}" in text
        text = text.replace(f"127.0.0.1:{default_port}", f"127.0.0.1:{test_port}")
    return text.replace("/etc/finish-guard/tls.pem", pki.server_both) if pki else text


def start_nginx(directory, pki, first_port, second_port, upstream_scheme="http", upstream_http_version="1.1"):
    port = find_free_port()
    server_config = _render_config("nginx.conf", {8443: port, 8417: first_port, 8427: second_port}, pki)
    for default_directive, test_directive in [
        ("proxy_pass http:", f"proxy_pass {upstream_scheme}:"),
        ("proxy_http_version 1.1;", f"proxy_http_version {upstream_http_version};"),
    ]:
        assert default_directive in server_config
        server_config = server_config.replace(default_directive, test_directive)
    temp_path_directives = "".join(
        f"{module}_temp_path {module};" for module in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (directory / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; error_log stderr warn;\n"
        "events { worker_connections 1000; }\n"
        f"http {{ access_log off; {temp_path_directives}\n{server_config}\n}}"
    )
    return _run_daemon(["nginx", "-p", directory, "-c", "nginx.conf"], Daemon(port, directory / "nginx.log", "https"))


def start_haproxy(debian_release, directory, pki, first_port, second_port, alpn="http/1.1"):
    port = find_free_port()
    config = _render_config("haproxy.cfg", {8443: port, 8417: first_port, 8427: second_port}, pki)
    (directory / "haproxy.cfg").write_text(config.replace("alpn http/1.1", f"alpn {alpn}"))
    return _run_daemon(
        [f"haproxy-{debian_release}", "-f", "haproxy.cfg"], Daemon(port, directory / "haproxy.log", "https")
    )


def start_traefik(directory, pki, first_port, second_port):
    port = find_free_port()
    (directory / "traefik.yaml").write_text(_render_config("traefik/traefik.yaml", {8443: port}))
    (directory / "routes.yaml").write_text(
        _render_config("traefik/routes.yaml", {8417: first_port, 8427: second_port}, pki)
    )
    daemon = Daemon(port, directory / "traefik.log", "https")
    return _run_daemon(["traefik", "--configFile", "traefik.yaml"], daemon, lambda: _is_routing_requests(daemon, pki))


def _is_routing_requests(daemon, pki):
    """Traefik accepts connections before it has loaded its routes and certificate."""
    with suppress(httpx.TransportError):
        return httpx.get(daemon.url + "/readyz", verify=pki.create_client_context(), trust_env=False).is_success
    return False


BALANCERS = {
    "nginx": start_nginx,
    "haproxy-2.6": partial(start_haproxy, "bookworm"),
    "haproxy-3.0": partial(start_haproxy, "trixie"),
    "traefik": start_traefik,
}


def start_litellm(directory, guard_port):
    port = find_free_port()
    (directory / "litellm.yaml").write_text(_render_config("litellm.yaml", {8417: guard_port}))
    return _run_daemon(
        ["litellm", "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", str(port)],
        Daemon(port, directory / "litellm.log", prefix="/deepseek"),
        DEEPSEEK_API_KEY=API_KEY,
        LITELLM_MASTER_KEY=API_KEY,
        **{f"LITELLM_{name}": "true" for name in _LITELLM_OFFLINE_VARIABLES},
    )


def start_tinyproxy(directory, allowed_port):
    port = find_free_port()
    config = directory / "tinyproxy.conf"
    config.write_text(
        f"Listen 127.0.0.1\nPort {port}\nTimeout 60\nMaxClients 20\nLogLevel Connect\n"
        f"BasicAuth {USER} {PASSWORD}\nConnectPort {allowed_port}\n"
    )
    return _run_daemon(["tinyproxy", "-d", "-c", config], Daemon(port, directory / "tinyproxy.log"))
