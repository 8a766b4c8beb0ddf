"""A replacement for `socket.getaddrinfo` that sends no DNS queries."""

import socket
import threading


class FakeResolver:
    def __init__(self, getaddrinfo):
        self.names = {"upstream.invalid": ["127.0.0.1"], "proxy.invalid": ["127.0.0.1"]}
        self.queried_names = []
        self.can_respond = threading.Event()  # A test clears it to block lookups.
        self.can_respond.set()
        self._getaddrinfo = getaddrinfo

    def __call__(self, host, *arguments, **options):
        name = host.decode() if isinstance(host, bytes) else host
        if name == "127.0.0.1":
            return self._getaddrinfo(name, *arguments, **options)
        self.queried_names.append(name)
        self.can_respond.wait(30)
        if name not in self.names:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [
            address_info
            for address in self.names[name]
            for address_info in self._getaddrinfo(address, *arguments, **options)
        ]
