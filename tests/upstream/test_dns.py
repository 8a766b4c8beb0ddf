"""One DNS lookup serves all the connections that need it."""

import asyncio

import pytest

from tests.harness import wait_until
from tests.upstream.raw_server import create_static_handler

RESPONSE = b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\nHi"


@pytest.fixture
def server(start_raw_server):
    return start_raw_server("http", create_static_handler(RESPONSE))


@pytest.fixture(params=["upstream.invalid", "proxy.invalid"])
def name(request):
    return request.param


@pytest.fixture
def create_resolving_client(server, create_client, resolver, name):
    """A factory for a client that resolves either the upstream's name or only the outbound proxy's."""
    proxy = f"http://{name}:{server.port}" if name == "proxy.invalid" else ""
    return lambda **options: create_client(f"http://upstream.invalid:{server.port}", proxy=proxy, **options)


def test_concurrent_requests_share_one_lookup(create_resolving_client, resolver, name, harness):
    http_client = create_resolving_client()
    resolver.can_respond.clear()
    futures = [
        harness.run_coroutine(
            http_client.client.send_request("GET", http_client.url, [], b"", force_new_connection=bool(index % 2))
        )
        for index in range(101)
    ]
    http_client.run_coroutine(asyncio.sleep(0))  # All requests are now waiting for the lookup.
    futures.pop(0).cancel()  # Cancels the request that started the lookup.
    resolver.can_respond.set()

    assert [http_client.read_body(future.result(20)) for future in futures] == [b"Hi"] * 100
    assert resolver.queried_names == [name]


def test_timed_out_lookup_is_reported_and_reused_by_next_request(create_resolving_client, resolver, name):
    http_client = create_resolving_client(connect_timeout=0.05)
    resolver.can_respond.clear()
    target = "the upstream" if name == "upstream.invalid" else "the outbound proxy"

    for failure in (http_client.fetch_body(), http_client.fetch_body(force_new_connection=True)):
        assert (failure.kind, failure.error.code) == ("dns", "upstream_unreachable")
        assert failure.error.description == f"the DNS lookup of {target} took longer than timeouts.connect"
    resolver.can_respond.set()
    wait_until(lambda: http_client.fetch_body() == b"Hi")
    assert resolver.queried_names == [name]


def test_address_is_cached_until_ttl_expires(create_resolving_client, resolver, name, monkeypatch):
    http_client = create_resolving_client()
    assert ([http_client.fetch_body(), http_client.fetch_body()], len(resolver.queried_names)) == ([b"Hi", b"Hi"], 1)

    monkeypatch.setattr("finish_guard.upstream.curl.dns._DNS_TTL_SECONDS", -1)
    resolver.names[name] = ["::1"]  # No server listens on this address.
    assert http_client.fetch_body(force_new_connection=True).error.code == "upstream_unreachable"
    resolver.names[name] = ["::1", "127.0.0.1"]
    assert (http_client.fetch_body(), len(resolver.queried_names)) == (b"Hi", 3)


def test_failed_lookup_is_not_cached(create_resolving_client, resolver, name):
    http_client = create_resolving_client()
    address = resolver.names.pop(name)
    assert http_client.fetch_body().kind == "dns"

    resolver.names[name] = address
    assert http_client.fetch_body() == b"Hi"


@pytest.mark.parametrize("no_proxy", ["upstream.invalid", ".invalid", "other, INVALID.", "upstream.invalid:{}"])
def test_bypassed_proxy_is_not_resolved(server, create_client, resolver, monkeypatch, no_proxy):
    monkeypatch.setenv("HTTP_PROXY", "proxy.invalid:1")
    monkeypatch.setenv("NO_PROXY", no_proxy.format(server.port))

    assert (create_client(f"http://upstream.invalid:{server.port}").fetch_body(), resolver.queried_names) == (
        b"Hi",
        ["upstream.invalid"],
    )
