"""Forwards one request: the retry loop, its attempts, and the state of the response. This package does not use ASGI."""
