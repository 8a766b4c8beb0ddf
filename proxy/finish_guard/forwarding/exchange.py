"""One HTTP request to one host, and the bytes of its response, within a timeout."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable
from time import monotonic
from typing import Self

from msgspec import Struct

from finish_guard.forwarding.idle_timeout import IdleTimeout
from finish_guard.models.errors import ErrorDetail
from finish_guard.models.headers import Headers, get_header
from finish_guard.models.records import AttemptRecord, truncate_label
from finish_guard.upstream.host import UpstreamHost
from finish_guard.upstream.http_errors import read_error_response
from finish_guard.upstream.response import TransportFailure, UpstreamResponse

TIMEOUT_FAILURE = TransportFailure("timeout", ErrorDetail("upstream_timeout"))


class UpstreamRequest(Struct, frozen=True):
    method: str
    url: str
    headers: Headers
    body: bytes | AsyncIterator[bytes]
    force_new_connection: bool = False
    passthrough: bool = False  # The response is not decoded, and any status is relayed.


class UpstreamExchange:
    """A context manager. When `timeout` expires, the block ends and `transport_failure` is `TIMEOUT_FAILURE`."""

    def __init__(self, host: UpstreamHost, timeout: IdleTimeout) -> None:
        self.status: int | None = None
        self.headers: Headers = []
        self.http_error: ErrorDetail | None = None
        self.transport_failure: TransportFailure | None = None
        self._host = host
        self._timeout = timeout
        self._response: UpstreamResponse | None = None

    def __enter__(self) -> Self:
        self._host.in_flight += 1
        self._timeout.__enter__()
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *details: object) -> bool:
        self._host.in_flight -= 1
        if self._response:
            self.transport_failure = None if self.http_error else self._response.transport_failure
            self._response.close()
            del self._read  # It refers to the response, which a finished attempt does not need.
        try:
            self._timeout.__exit__(exception_type, *details)
        except TimeoutError:
            self.transport_failure = TIMEOUT_FAILURE
            return True
        return False

    async def send_request(self, request: UpstreamRequest) -> bool:
        """Returns True if the response has a body to relay."""
        response = await self._host.http_client.send_request(
            request.method, request.url, request.headers, request.body, request.force_new_connection
        )
        if isinstance(response, TransportFailure):
            self.transport_failure = response
            return False
        self._response = response
        self.status = response.status
        self.headers = response.headers
        self._read = response.read_raw if request.passthrough else response.read
        if 200 <= response.status < self._get_min_error_status(request):
            return True
        self.http_error = await read_error_response(response, self._host)
        return False

    def read(self, deadline: float = math.inf) -> Awaitable[bytes | None]:
        """Returns the next bytes, b"" at the end of the body, or None if nothing has arrived by `deadline`."""
        return self._read() if deadline == math.inf else self._read_until(deadline)

    def update_record(self, record: AttemptRecord) -> None:
        """Call after the block has ended."""
        record.seconds = monotonic() - record.started_at
        record.upstream_status = self.status
        record.transport_error = self.transport_failure.kind if self.transport_failure else None
        record.ds_trace_id = self._get_id_header(b"x-ds-trace-id")
        record.upstream_request_id = self._get_id_header(b"x-request-id") or self._get_id_header(b"request-id")

    def _get_min_error_status(self, request: UpstreamRequest) -> int:
        if not request.passthrough:
            return 300
        # An error may quote the configured key, so it must be read and redacted before it is relayed.
        return 400 if self._host.has_api_key else 600

    async def _read_until(self, deadline: float) -> bytes | None:
        try:
            async with asyncio.timeout(deadline - monotonic()):
                return await self._read()  # A cancelled read loses no bytes.
        except TimeoutError:
            return None

    def _get_id_header(self, name: bytes) -> str | None:
        value = get_header(self.headers, name)
        return truncate_label(value.decode("latin-1")) if value else None
