"""Writes a response as ASGI messages."""

from collections.abc import Awaitable

from starlette.types import Send

from finish_guard.models.headers import Headers


class AsgiResponseWriter:
    def __init__(self, send: Send, request_id: str) -> None:
        self._send = send
        self._request_id = request_id

    def send_headers(self, status: int, headers: Headers) -> Awaitable[None]:
        headers = [*headers, (b"x-request-id", self._request_id.encode()), (b"x-accel-buffering", b"no")]
        return self._send({"type": "http.response.start", "status": status, "headers": headers})

    def send_body(self, data: bytes, more_body: bool = True) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": data, "more_body": more_body})
