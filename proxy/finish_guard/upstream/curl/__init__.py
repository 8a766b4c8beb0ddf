"""An httpx transport. libcurl opens the connections, including proxies and TLS, and llhttp parses response bodies.

CurlTransport    pools the idle connections, and assigns one to each request
Connector        connects to a `ConnectionTarget`, with one `DnsCache` per host name
AsyncCurlMulti   runs libcurl on the event loop while it connects
Connection       sends and receives bytes
HTTP11Exchange   one request on a connection, and its response as a stream

libcurl's own HTTP client is unsafe here. It hides bytes that follow a response, which the next request would receive
as its response, and it does not read an HTTP error after the upload has failed.
"""

from finish_guard.upstream.curl.target import ConnectionTarget, CurlOptions
from finish_guard.upstream.curl.transport import CurlTransport

__all__ = ["ConnectionTarget", "CurlOptions", "CurlTransport"]
