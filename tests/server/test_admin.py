"""Authentication of the reporting endpoints, and browser redirects to the status page."""

import pytest

from finish_guard.server import listener
from finish_guard.settings import load_settings
from tests.harness import DIALECT_PATHS, build_request
from tests.reporting_port import get_readable_paths

CLIENTS = {"client_keys": {"app": "key-of:app"}}
BROWSER_HEADERS = {"accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"}


@pytest.mark.parametrize("path", ["/status", "/metrics"])
def test_reporting_endpoint_requires_configured_client_key(start_proxy, path):
    guard = start_proxy(auth=CLIENTS)
    url = guard.url + path

    for invalid_authorization in ("", "Bearer key-of", "Basic !!", "Basic a", "Basic YXBwOg=="):
        response = guard.client.get(url, headers={"authorization": invalid_authorization})
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_client_key")
        assert response.headers["www-authenticate"].startswith("Basic ")
    assert guard.client.get(url, auth=("anyone", "key-of:app")).status_code == 200
    assert guard.client.get(url, headers={"authorization": "Bearer key-of:app"}).status_code == 200


def test_basic_auth_is_rejected_for_completions(start_proxy):
    guard = start_proxy(auth=CLIENTS)
    assert (
        guard.client.post(guard.url + DIALECT_PATHS["chat"], json=build_request(), auth=("", "key-of:app")).status_code
        == 401
    )


def test_reporting_port_needs_no_key_and_shows_main_url(start_proxy):
    guard = start_proxy(auth=CLIENTS, reporting={"port": 0}, server={"root_path": "/llm"})
    reporting_url = listener.get_listener_url(guard.listeners[1])

    assert guard.client.get(reporting_url + "/metrics").status_code == 200
    assert f"{guard.url}/llm/v1" in guard.client.get(reporting_url, follow_redirects=True).text
    assert guard.send_request("GET", "/status").status == 404


@pytest.mark.parametrize(
    ("server_host", "local_address", "serves_status"),
    [
        pytest.param("127.0.0.1", "192.0.2.1", False, id="loopback proxy, remote reader"),
        pytest.param("localhost", "192.0.2.1", False, id="localhost proxy, remote reader"),
        pytest.param("::1", "[2001:db8::1]", False, id="IPv6 loopback proxy, remote reader"),
        pytest.param("127.0.0.1", "127.0.0.1", True, id="loopback proxy, local reader"),
        pytest.param("0.0.0.0", "192.0.2.1", True, id="public proxy, remote reader"),
    ],
)
def test_the_reporting_port_does_not_expose_status_beyond_server_host(server_host, local_address, serves_status):
    flags = {"server.host": server_host, "reporting.host": "0.0.0.0", "reporting.port": 9417}
    paths = get_readable_paths(load_settings(None, {}, flags), local_address)

    assert paths >= {"/healthz", "/readyz", "/metrics"}
    assert ("/status" in paths) == serves_status


@pytest.mark.parametrize(
    ("root", "path"),
    [("", "/"), ("", "/status/"), *(("/llm", path) for path in ("/llm", "/llm/", "/llm/status/", "/", "/status/"))],
)
def test_browser_is_redirected_to_status_page(deepseek, start_proxy, root, path):
    guard = start_proxy(server={"root_path": root})
    page = guard.client.get(f"{guard.url}{path}?request_id=a", headers=BROWSER_HEADERS, follow_redirects=True)

    assert (page.status_code, page.url, len(deepseek.requests)) == (200, f"{guard.url}{root}/status?request_id=a", 0)


def test_status_page_shows_forwarded_base_url(start_proxy):
    gateway_headers = {"host": "llm.example", "x-forwarded-proto": "https"}
    page = start_proxy(server={"root_path": "/llm"}).send_request("GET", "/status", headers=gateway_headers)

    assert b"https://llm.example/llm/v1" in page.body


@pytest.mark.parametrize(
    ("method", "headers"),
    [
        pytest.param("GET", {}, id="get"),
        pytest.param("HEAD", {}, id="head"),
        pytest.param("GET", BROWSER_HEADERS | {"authorization": "Bearer sk-own"}, id="authorized-browser"),
    ],
)
def test_api_client_request_to_root_is_forwarded(deepseek, guard, method, headers):
    guard.send_request(method, "/", headers=headers)
    assert len(deepseek.requests) == 1
