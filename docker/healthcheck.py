"""The image's health check. It reads the server's address from the same settings as the server."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection

from finish_guard.settings import load_settings

server = load_settings(None, os.environ, {}).server
host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(server.host, server.host)

if server.tls_cert:
    # The certificate is for the public name, not for loopback, and nothing secret is sent.
    connection = HTTPSConnection(host, server.port, timeout=5, context=ssl._create_unverified_context())
else:
    connection = HTTPConnection(host, server.port, timeout=5)

try:
    connection.request("GET", "/healthz")
    status = connection.getresponse().status
except (OSError, HTTPException) as error:
    sys.exit(f"no response from {host} port {server.port}: {error}")
if status != 200:
    sys.exit(f"/healthz returned HTTP {status}")
