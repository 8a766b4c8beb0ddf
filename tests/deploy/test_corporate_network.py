"""Outbound requests through tinyproxy to an mTLS upstream with a private CA, and inbound TLS."""

import ssl

import httpx
import pytest

from finish_guard.simulator.scenarios import TEXT
from tests.deploy import daemons
from tests.deploy.daemons import PASSWORD, USER
from tests.harness import DIALECT_PATHS, ClientResponse, build_request, wait_until
from tests.process import start_proxy_process


@pytest.fixture
def deepseek(harness, pki):
    return harness.start_simulator(
        ssl_certfile=pki.server_cert, ssl_keyfile=pki.server_key, ssl_ca_certs=pki.ca, ssl_cert_reqs=ssl.CERT_REQUIRED
    )


@pytest.fixture
def tunnel(exit_stack, tmp_path, deepseek):
    return exit_stack.enter_context(daemons.start_tinyproxy(tmp_path, httpx.URL(deepseek.url).port))


@pytest.fixture
def start_server(exit_stack, tmp_path, deepseek, pki):
    """Starts a subprocess, because the proxy variables are read from the process environment."""

    def start_server(files=("ca_file", "client_cert", "client_key"), **environment):
        paths = {"ca_file": pki.ca, "client_cert": pki.client_cert, "client_key": pki.client_key}
        environment |= {f"FINISH_GUARD_UPSTREAM__{name.upper()}": paths[name] for name in files}
        log = exit_stack.enter_context((tmp_path / "guard.log").open("w"))
        return exit_stack.enter_context(
            start_proxy_process(deepseek.url, stderr=log, FINISH_GUARD_RETRY__BACKOFF="0", **environment)
        )

    return start_server


def build_tunnel_url(tunnel, password=PASSWORD):
    return f"http://{USER}:{password}@127.0.0.1:{tunnel.port}"


def post_completion(url, verify=True, **request):
    body = build_request(**request)
    headers = {"authorization": "Bearer sk-own"}
    response = httpx.post(
        url + DIALECT_PATHS["chat"], json=body, headers=headers, verify=verify, trust_env=False, timeout=30
    )
    return ClientResponse(response.status_code, response.headers, response.content, aborted=False)


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy", "FINISH_GUARD_UPSTREAM__PROXY"])
def test_responses_pass_through_tunnel_unchanged(start_server, tunnel, deepseek, variable):
    guard = start_server(**{variable: build_tunnel_url(tunnel)})
    for stream in (False, True):
        response = post_completion(guard.url, stream=stream)
        assert (response.text, response.body) == (TEXT, deepseek.responses[-1])
        assert deepseek.requests[-1].headers["authorization"] == "Bearer sk-own"
        assert "proxy-authorization" not in deepseek.requests[-1].headers
    assert f"CONNECT {deepseek.url.removeprefix('https://')}" in tunnel.log


def test_connection_drop_inside_tunnel_is_retried(start_server, tunnel):
    response = post_completion(start_server(HTTPS_PROXY=build_tunnel_url(tunnel)).url, model="simulate:drop,ok")
    assert (response.text, response.headers["x-finish-guard-attempts"]) == (TEXT, "2")


@pytest.mark.parametrize(
    "bypass_variables",
    [
        pytest.param({"NO_PROXY": "internal.example,127.0.0.1"}, id="no-proxy-variable"),
        pytest.param({"FINISH_GUARD_UPSTREAM__PROXY": ""}, id="empty-setting"),
    ],
)
def test_tunnel_can_be_bypassed(start_server, tunnel, bypass_variables):
    assert post_completion(start_server(HTTPS_PROXY=build_tunnel_url(tunnel), **bypass_variables).url).text == TEXT
    assert "CONNECT 127" not in tunnel.log


def test_proxy_setting_overrides_https_proxy_and_no_proxy(start_server, tunnel):
    guard = start_server(
        FINISH_GUARD_UPSTREAM__PROXY=build_tunnel_url(tunnel),
        HTTPS_PROXY=build_tunnel_url(tunnel, "stale"),
        NO_PROXY="127.0.0.1",
    )
    assert post_completion(guard.url).text == TEXT
    assert "CONNECT 127" in tunnel.log


def test_wrong_tunnel_password_reports_outbound_proxy_and_is_redacted(start_server, tunnel, deepseek, tmp_path):
    response = post_completion(start_server(HTTPS_PROXY=build_tunnel_url(tunnel, "mistyped")).url)
    assert (response.status, response.outcome) == (502, "upstream_unreachable")
    assert "outbound proxy refused" in response.error["message"]
    assert not deepseek.requests
    log = tmp_path / "guard.log"
    wait_until(lambda: '"event":"request"' in log.read_text())
    assert "mistyped" not in log.read_text() + response.body.decode()


@pytest.mark.parametrize("tunnelled", [False, True], ids=["direct", "tunnelled"])
@pytest.mark.parametrize(
    ("files", "hint"),
    [(["client_cert", "client_key"], "certificate is not trusted"), (["ca_file"], "client_cert")],
    ids=["no CA", "no client certificate"],
)
def test_missing_tls_file_error_includes_hint(start_server, tunnel, deepseek, files, hint, tunnelled):
    response = post_completion(start_server(files, HTTPS_PROXY=build_tunnel_url(tunnel) if tunnelled else "").url)
    assert response.status == 502
    assert hint in response.error["message"]
    assert not deepseek.requests


def test_inbound_tls_serves_and_aborts_streams(start_server, pki):
    guard = start_server(FINISH_GUARD_SERVER__TLS_CERT=pki.server_cert, FINISH_GUARD_SERVER__TLS_KEY=pki.server_key)
    assert guard.url.startswith("https://")
    with pytest.raises(httpx.TransportError):
        post_completion(guard.url.replace("https://", "http://"))
    assert post_completion(guard.url, pki.create_client_context(), stream=True).text == TEXT

    body = build_request(model="simulate:aborted", stream=True)
    received = b""
    with (
        httpx.stream(
            "POST", guard.url + DIALECT_PATHS["chat"], json=body, verify=pki.create_client_context(), trust_env=False
        ) as response,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        for chunk in response.iter_raw():
            received += chunk
    assert ClientResponse(200, response.headers, received, aborted=True).outcome == "aborted"
