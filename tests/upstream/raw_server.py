"""A server that writes exact bytes over TCP or TLS, and a blocking HTTP client for it."""

import itertools
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.client import parse_headers

from finish_guard.settings import UpstreamSettings
from finish_guard.upstream.client import HttpClient
from finish_guard.upstream.proxy_config import create_transport
from finish_guard.upstream.response import TransportFailure
from tests.tls import create_server_context

CHUNKED_HEADERS = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"
_ca_file_ids = itertools.count()


def encode_chunks(*chunks):
    return b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)


def build_response_headers(length):
    return b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % length


def build_response(body):
    return build_response_headers(len(body)) + body


@dataclass
class Request:
    line: str
    headers: dict
    body: bytes


class Connection:
    def __init__(self, server, client_socket, number):
        self.number = number
        self.socket = client_socket
        self.sendall = client_socket.sendall
        self.file = client_socket.makefile("rb")
        self._server = server

    def read_headers(self):
        if not (line := self.file.readline()):
            raise ConnectionError
        return line, {name.lower(): value for name, value in parse_headers(self.file).items()}

    def read_request(self):
        line, headers = self.read_headers()
        body = self.file.read(int(headers.get("content-length", 0)))
        while "transfer-encoding" in headers:
            size = int(self.file.readline() or b"0", 16)
            body += self.file.read(size + 2)[:-2]
            if not size:
                break
        self._server.requests.append(request := Request(line.decode().strip(), headers, body))
        return request

    def reset_on_close(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


class RawServer:
    """Runs `handle_connection` in a new thread for each connection, and then closes the connection."""

    def __init__(self, scheme, directory, handle_connection):
        self.ca_file = directory / f"ca-{next(_ca_file_ids)}.pem"
        self.tls = create_server_context(self.ca_file)
        self.requests = []
        self.opened_count = 0
        self.closed_connections = []  # The `number` of each closed connection.
        self._scheme = scheme
        self._handle_connection = handle_connection
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"{scheme}://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        while self._listener.fileno() >= 0:
            with suppress(OSError):  # The listener is closed, or the test has exhausted the file descriptors.
                client_socket = self._listener.accept()[0]
                self.opened_count += 1
                threading.Thread(
                    target=self._run_connection, args=[client_socket, self.opened_count - 1], daemon=True
                ).start()

    def _run_connection(self, client_socket, number):
        with suppress(OSError):
            client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            client_socket = (
                self.tls.wrap_socket(client_socket, server_side=True) if self._scheme == "https" else client_socket
            )
            connection = Connection(self, client_socket, number)
            with client_socket, connection.file:
                self._handle_connection(connection)
        self.closed_connections.append(number)


def echo_requests(connection):
    while True:
        connection.sendall(build_response(connection.read_request().body))


def create_static_handler(*chunks):
    def handle_connection(connection):
        connection.read_request()
        for chunk in chunks:
            connection.sendall(chunk)

    return handle_connection


class BlockingClient:
    def __init__(self, harness, url, connect_timeout=10, **settings):
        self.url = url
        self.client = HttpClient(create_transport(UpstreamSettings(url=url, **settings), "upstream"), connect_timeout)
        self._harness = harness

    def run_coroutine(self, coroutine):
        return self._harness.run_coroutine(coroutine).result(20)

    def send_request(self, body=b"", method="POST", headers=(), path="/", **options):
        return self.run_coroutine(self.client.send_request(method, self.url + path, list(headers), body, **options))

    def fetch_body(self, body=b"", **options):
        """Returns the response body, or the `TransportFailure`."""
        response = self.send_request(body, **options)
        if isinstance(response, TransportFailure):
            return response
        body = self.read_body(response)
        return response.transport_failure or body

    def read_body(self, response):
        async def read_chunks():
            chunks = []
            while chunk := await response.read():
                chunks.append(chunk)
            response.close()
            return b"".join(chunks)

        return self.run_coroutine(read_chunks())

    def close(self):
        self.run_coroutine(self.client.close())
