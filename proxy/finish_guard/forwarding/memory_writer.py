"""A response writer for callers that use the forwarder without a server."""

from finish_guard.models.headers import Headers


class MemoryResponseWriter:
    def __init__(self) -> None:
        self.body = bytearray()

    async def send_headers(self, status: int, headers: Headers) -> None:
        """The status is available from `Downstream.status`."""

    async def send_body(self, data: bytes, more_body: bool = True) -> None:
        self.body += data
