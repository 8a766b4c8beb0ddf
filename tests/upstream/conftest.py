import os
import socket
from contextlib import ExitStack, closing

import pytest

from tests.upstream.raw_server import BlockingClient, RawServer
from tests.upstream.resolver import FakeResolver


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)


@pytest.fixture
def resolver(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", resolver := FakeResolver(socket.getaddrinfo))
    yield resolver
    resolver.can_respond.set()


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(params=["http", "https"])
def scheme(request):
    return request.param


@pytest.fixture
def start_raw_server(exit_stack, tmp_path):
    return lambda scheme, handle_connection: exit_stack.enter_context(
        closing(RawServer(scheme, tmp_path, handle_connection))
    )


@pytest.fixture
def create_client(exit_stack, harness):
    return lambda url, **settings: exit_stack.enter_context(closing(BlockingClient(harness, url, **settings)))


@pytest.fixture
def start_server_and_client(scheme, start_raw_server, create_client):
    """A function that starts a server with a handler and returns it with a client, over both HTTP and HTTPS."""

    def start_server_and_client(handle_connection):
        server = start_raw_server(scheme, handle_connection)
        return server, create_client(server.url, ca_file=server.ca_file, proxy="")

    return start_server_and_client
