"""CORS for requests from a web page on one of `auth.origins`."""

from functools import partial

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send


def add_cors(app: ASGIApp) -> ASGIApp:
    """Wraps `app` to allow the request's origin. The caller must first check that origin against `auth.origins`."""
    return CORSMiddleware(
        partial(_expose_headers, app),
        allow_origins=["*"],
        allow_methods=["*"],
        allow_headers=["*"],
        allow_credentials=True,
        allow_private_network=True,
    )


async def _expose_headers(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Drops the upstream's CORS headers and exposes the rest by name, since browsers ignore `*` with credentials."""

    async def send_with_exposed_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = [(name, value) for name, value in message["headers"] if not name.startswith(b"access-control-")]
            names = b", ".join(sorted({name for name, _ in headers}))
            message = {**message, "headers": [*headers, (b"access-control-expose-headers", names)]}
        await send(message)

    await app(scope, receive, send_with_exposed_headers)
