"""nginx as an HTTP/1.0 client of the proxy, where only the way the connection closes marks an incomplete body."""

import httpx
import pytest

from tests.deploy import daemons
from tests.harness import DIALECT_PATHS, build_request
from tests.process import start_proxy_process


@pytest.fixture(params=["http", "https"])
def nginx(request, exit_stack, tmp_path, pki, deepseek):
    """The parameter is the scheme between nginx and the proxy."""
    environment = {}
    if request.param == "https":
        environment["FINISH_GUARD_SERVER__TLS_CERT"] = pki.server_cert
        environment["FINISH_GUARD_SERVER__TLS_KEY"] = pki.server_key
    guard = exit_stack.enter_context(start_proxy_process(deepseek.url, **environment))
    port = httpx.URL(guard.url).port
    return exit_stack.enter_context(
        daemons.start_nginx(tmp_path, pki, port, port, upstream_scheme=request.param, upstream_http_version="1.0")
    )


@pytest.fixture
def http_client(nginx, pki):
    with httpx.Client(base_url=nginx.url, verify=pki.create_client_context(), trust_env=False, timeout=30) as client:
        yield client


def test_complete_stream_arrives_byte_for_byte(http_client, deepseek):
    response = http_client.post(DIALECT_PATHS["chat"], json=build_request(stream=True))

    assert response.status_code == 200
    assert response.content == deepseek.responses[-1]


def test_truncated_stream_ends_with_error_event_and_abort(http_client):
    body = b""
    request = build_request(model="simulate:length", stream=True)
    with (
        pytest.raises(httpx.RemoteProtocolError),
        http_client.stream("POST", DIALECT_PATHS["chat"], json=request) as response,
    ):
        for chunk in response.iter_bytes():
            body += chunk

    assert b"West" in body
    assert b"output_truncated" in body
