"""Connecting to the upstream: TLS trust, outbound proxies, and failure classification."""

import base64
import os
import resource
import select
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
import trustme

from finish_guard.settings import SettingsError
from finish_guard.upstream.curl import target
from tests.harness import wait_until
from tests.upstream.raw_server import echo_requests

PROXY_AUTHORIZATION = "Basic " + base64.b64encode(b"me:p@ss").decode()


@pytest.fixture
def tls_server(start_raw_server):
    return start_raw_server("https", echo_requests)


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


def create_ca_directory(ca_file):
    (directory := ca_file.with_suffix("")).mkdir()
    (directory / "0123abcd.0").symlink_to(ca_file)
    return str(directory)


def test_unknown_ca_and_hostname_mismatch_are_rejected(tls_server, create_client):
    unknown = create_client(tls_server.url).fetch_body()
    wrong_name = create_client(f"https://localhost:{tls_server.port}", ca_file=tls_server.ca_file).fetch_body()

    assert unknown == wrong_name
    assert (unknown.kind, unknown.error.description) == ("tls", "the upstream's TLS certificate is not trusted")
    assert not tls_server.requests


@pytest.mark.parametrize("part", ["openssl_cafile", "openssl_capath"])
def test_system_store_is_trusted_in_addition_to_ca_file(tls_server, start_raw_server, create_client, monkeypatch, part):
    store_path = str(tls_server.ca_file) if part == "openssl_cafile" else create_ca_directory(tls_server.ca_file)
    store = ssl.get_default_verify_paths()._replace(**{part: store_path})
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: store)
    other = start_raw_server("https", echo_requests)

    for server in (tls_server, other):
        assert create_client(server.url, ca_file=other.ca_file).fetch_body(b"Hi") == b"Hi"


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
def test_ssl_cert_variable_replaces_default_cas(tls_server, start_raw_server, create_client, monkeypatch, variable):
    public = start_raw_server("https", echo_requests)
    monkeypatch.setattr("certifi.where", lambda: str(public.ca_file))
    assert create_client(public.url).fetch_body(b"Hi") == b"Hi"

    monkeypatch.setenv(
        variable, str(tls_server.ca_file) if variable == "SSL_CERT_FILE" else create_ca_directory(tls_server.ca_file)
    )
    assert create_client(tls_server.url).fetch_body(b"Hi") == b"Hi"
    assert create_client(public.url).fetch_body().kind == "tls"
    assert create_client(public.url, ca_file=public.ca_file).fetch_body(b"Hi") == b"Hi"


def test_client_certificate_is_sent_with_chain(tls_server, create_client, tmp_path):
    authority = trustme.CA()
    authority.configure_trust(tls_server.tls)
    tls_server.tls.verify_mode = ssl.CERT_REQUIRED
    authority.create_child_ca().issue_cert("client").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")

    assert (
        create_client(tls_server.url, ca_file=tls_server.ca_file, client_cert=tmp_path / "own.pem").fetch_body(b"Hi")
        == b"Hi"
    )
    assert "client_cert" in create_client(tls_server.url, ca_file=tls_server.ca_file).fetch_body().error.hint


@pytest.mark.parametrize("name", ["ca_file", "client_cert"])
def test_invalid_tls_file_is_reported_at_startup(create_client, name):
    with pytest.raises(SettingsError, match=f"upstream.{name}"):
        create_client("https://127.0.0.1", **{name: __file__})


@pytest.fixture
def outbound_proxy(start_raw_server):
    """An outbound proxy that requires a password and tunnels to loopback."""

    def copy_bytes(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)

    def handle_connection(connection):
        request = connection.read_request()
        if request.headers.get("proxy-authorization") != PROXY_AUTHORIZATION:
            return connection.sendall(b"HTTP/1.1 407 No\r\ncontent-length: 0\r\n\r\n")
        with socket.create_connection(("127.0.0.1", int(request.line.split()[1].split(":")[1]))) as upstream:
            connection.sendall(b"HTTP/1.1 200 Open\r\nvia: outbound\r\n\r\n")
            threading.Thread(target=copy_bytes, args=[upstream, connection.socket], daemon=True).start()
            return copy_bytes(connection.socket, upstream)

    server = start_raw_server("http", handle_connection)
    server.url_with_credentials = server.url.replace("//", "//me:p%40ss@")
    return server


@pytest.mark.parametrize(
    ("variables", "setting", "expected_tunnel_count"),
    [
        ({"HTTPS_PROXY": "{}"}, None, 1),
        ({"ALL_PROXY": "{}"}, None, 1),
        ({"HTTP_PROXY": "{}"}, None, 0),
        ({"https_proxy": "{}", "ALL_PROXY": "socks5h://127.0.0.1:1"}, None, 1),
        ({"HTTPS_PROXY": "{}", "NO_PROXY": "example.com, 127.0.0.0/8"}, None, 0),
        ({"HTTPS_PROXY": "{}", "NO_PROXY": "127.0.1.0/24"}, None, 1),
        ({"ALL_PROXY": "{}", "no_proxy": "*"}, None, 0),
        ({"HTTPS_PROXY": "{}", "ALL_PROXY": "{}"}, "", 0),
        ({"NO_PROXY": "*"}, "{}", 1),
    ],
    ids=str,
)
def test_outbound_proxy_selection_matches_curl(
    tls_server, outbound_proxy, create_client, monkeypatch, variables, setting, expected_tunnel_count
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(outbound_proxy.url_with_credentials))
    http_client = create_client(
        tls_server.url,
        ca_file=tls_server.ca_file,
        proxy=setting and setting.format(outbound_proxy.url_with_credentials),
    )

    assert http_client.fetch_body(b"Hi", headers=[(b"authorization", b"key")]) == b"Hi"
    assert http_client.send_request().headers == [(b"content-length", b"0")]
    assert outbound_proxy.opened_count == expected_tunnel_count
    assert not any("authorization" in request.headers for request in outbound_proxy.requests)
    assert not any("proxy-authorization" in request.headers for request in tls_server.requests)


@pytest.mark.parametrize(("scheme", "expected_port"), [("http", 80), ("https", 443), ("socks5h", 1080)])
def test_a_proxy_url_defaults_to_the_port_of_its_scheme(scheme, expected_port):
    assert target.get_port(urlsplit(f"{scheme}://proxy.invalid")) == expected_port


@pytest.mark.parametrize("proxy_url", ["http://127.0.0.1", "http://proxy.invalid", "proxy.invalid"])
def test_a_proxy_without_a_port_is_reached_on_the_default_port(
    start_raw_server, create_client, resolver, monkeypatch, proxy_url
):
    proxy = start_raw_server("http", echo_requests)
    monkeypatch.setitem(target.DEFAULT_PORTS, "http", proxy.port)  # binding port 80 requires privileges
    monkeypatch.setenv("HTTP_PROXY", proxy_url)

    assert create_client("http://upstream.invalid").fetch_body(b"Hi") == b"Hi"


def test_http_request_is_sent_to_proxy_in_absolute_form(start_raw_server, create_client, scheme):
    proxy = start_raw_server(scheme, echo_requests)
    http_client = create_client(
        "http://upstream.invalid:80/v1", proxy=proxy.url.replace("//", "//me:p%40ss@"), ca_file=proxy.ca_file
    )

    assert [http_client.fetch_body(b"Hi", path="/a?b") for _ in range(2)] == [b"Hi", b"Hi"]
    assert (proxy.opened_count, proxy.requests[1].line) == (1, "POST http://upstream.invalid/v1/a?b HTTP/1.1")
    assert proxy.requests[1].headers == {
        "host": "upstream.invalid",
        "proxy-authorization": PROXY_AUTHORIZATION,
        "content-length": "2",
    }


def test_tls_runs_inside_a_tunnel_through_an_https_proxy(start_raw_server, create_client, tls_server, monkeypatch):
    def handle_connection(connection):
        connection.read_request()
        with socket.create_connection(("127.0.0.1", tls_server.port)) as upstream:
            connection.sendall(b"HTTP/1.1 200 Open\r\n\r\n")
            other = {upstream: connection.socket, connection.socket: upstream}
            while data := (source := select.select(other, [], [])[0][0]).recv(65536):
                other[source].sendall(data)

    proxy = start_raw_server("https", handle_connection)
    data = os.urandom(300_000)
    monkeypatch.setenv("SSL_CERT_FILE", str(proxy.ca_file))
    http_client = create_client(tls_server.url, proxy=proxy.url, ca_file=tls_server.ca_file)

    assert ([http_client.fetch_body(data), http_client.fetch_body(b"Hi")], proxy.opened_count) == ([data, b"Hi"], 1)


@pytest.mark.parametrize(
    ("kind", "target", "expected_lookups"),
    [
        ("socks5h", b"\x03\x10upstream.invalid", ["proxy.invalid"]),
        ("socks5", b"\x01\x7f\0\0\x01", ["proxy.invalid", "upstream.invalid"]),
    ],
    ids=["by name", "by address"],
)
def test_socks_proxy_tunnels_request(
    start_raw_server, create_client, resolver, monkeypatch, kind, target, expected_lookups
):
    def handle_connection(connection):
        connection.file.read(connection.file.read(2)[1])  # The authentication methods.
        connection.sendall(b"\x05\0")
        targets.append(connection.file.read(3 + len(target) + 2)[3:-2])
        connection.sendall(b"\x05\0\0\x01" + bytes(6))
        echo_requests(connection)

    targets = []
    proxy = start_raw_server("http", handle_connection)
    monkeypatch.setenv("ALL_PROXY", f"{kind}://proxy.invalid:{proxy.port}")

    assert create_client("http://upstream.invalid").fetch_body(b"Hi") == b"Hi"
    assert (targets, resolver.queried_names, proxy.requests[0].line) == ([target], expected_lookups, "POST / HTTP/1.1")


def test_connect_failures_have_distinct_kinds_and_descriptions(
    tls_server, outbound_proxy, start_raw_server, create_client, closed_port, resolver
):
    def send_plaintext(connection):
        connection.sendall(b"HTTP/1.1 400 Bad\r\n\r\n")
        connection.file.read()

    not_tls = start_raw_server("http", send_plaintext)
    idle_server = start_raw_server("http", lambda connection: connection.file.read())
    failing_clients = [
        create_client("https://unknown.invalid"),
        create_client(f"https://127.0.0.1:{closed_port}"),
        create_client(f"https://127.0.0.1:{idle_server.port}", connect_timeout=0.1),
        create_client(f"https://127.0.0.1:{not_tls.port}"),
        create_client(tls_server.url, proxy=f"127.0.0.1:{closed_port}"),
        create_client(tls_server.url, proxy=outbound_proxy.url),
    ]

    assert [
        (failure.kind, failure.error.description)
        for failure in (http_client.fetch_body() for http_client in failing_clients)
    ] == [
        ("dns", "the DNS lookup of the upstream failed"),
        ("connect", "could not connect to the upstream"),
        ("connect", "could not connect within timeouts.connect"),
        ("tls", "the TLS handshake with the upstream failed"),
        ("proxy", "the outbound proxy could not be reached"),
        ("proxy", "the outbound proxy refused to connect to the upstream"),
    ]


@pytest.mark.parametrize("termination", ["cancelled", "client closed"])
def test_request_aborted_while_connecting_closes_socket(start_raw_server, create_client, harness, termination):
    idle_server = start_raw_server("http", lambda connection: connection.file.read())
    http_client = create_client(f"https://127.0.0.1:{idle_server.port}", connect_timeout=60)
    for count in (1, 2):
        future = harness.run_coroutine(http_client.client.send_request("GET", http_client.url, [], b""))
        wait_until(lambda: idle_server.opened_count == count)  # noqa: B023
        if termination == "cancelled":
            future.cancel()
        else:
            http_client.close()
            assert future.result(10).kind == "connect"
        wait_until(lambda: len(idle_server.closed_connections) == count)  # noqa: B023


def test_ca_bundle_file_is_removed_at_exit(tmp_path):
    script = "import gc, os; vars(os).pop('memfd_create', 0); from finish_guard.upstream import tls;"
    script += "print(os.path.getsize(tls._get_bundle_path(b'pem'))); gc.freeze()"
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)}, capture_output=True
    )

    assert (result.stdout, list(tmp_path.iterdir())) == (b"3\n", [])


@pytest.mark.parametrize("is_first_request", [True, False])
def test_file_descriptor_exhaustion_is_temporary_overload(start_server_and_client, is_first_request):
    _, http_client = start_server_and_client(echo_requests)
    assert is_first_request or http_client.fetch_body(b"Hi") == b"Hi"
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)

    async def send_without_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            return await http_client.client.send_request("POST", http_client.url, [], b"", force_new_connection=True)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    assert http_client.run_coroutine(send_without_descriptors()).error.code == "overloaded"
    assert http_client.fetch_body(b"Hi") == b"Hi"
