"""Runs the CLI with injected exceptions, whose messages quote the request."""

import asyncio

from finish_guard.cli.main import main
from finish_guard.forwarding.forwarder import Forwarder
from finish_guard.server.app import ProxyApp

forward_completion = Forwarder.forward_completion
call_app = ProxyApp.__call__


def raise_exception(private_data):
    raise RuntimeError(f"cannot handle {private_data}") from ValueError(private_data)


async def raise_in_task(private_data):
    raise_exception(private_data)


def forward_with_exceptions(self, context):
    private_data = f"{context.body} {context.request.headers}"
    if b"crash in the relay" in context.body:
        raise_exception(private_data)
    if b"crash in the background" in context.body:
        asyncio.get_running_loop().call_soon(raise_exception, private_data)
        asyncio.get_running_loop().create_task(raise_in_task(private_data))
    return forward_completion(self, context)


async def call_app_with_exception(self, scope, receive, send):
    if scope["path"] == "/crash":
        raise_exception(scope)
    await call_app(self, scope, receive, send)


if __name__ == "__main__":
    Forwarder.forward_completion = forward_with_exceptions
    ProxyApp.__call__ = call_app_with_exception
    main()
