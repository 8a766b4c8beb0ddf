"""The downstream side of the proxy: the process, its listeners, the ASGI application and authentication."""
