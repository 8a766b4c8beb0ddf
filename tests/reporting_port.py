"""Calls the reporting port in process, so that a test can choose the connection's local address."""

import asyncio

import httpx

from finish_guard.server.admin import ADMIN_PATHS
from finish_guard.server.app import ProxyApp


def get_readable_paths(settings, local_address):
    """Returns the paths that respond with 200 without a key on a connection to `local_address`. No socket is opened."""

    async def request_paths():
        app = ProxyApp(settings)
        app.main_port = settings.server.port
        app.reporting_port = settings.reporting.port
        base_url = f"http://{local_address}:{app.reporting_port}"
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=base_url) as client:
            paths = {path for path in ADMIN_PATHS if (await client.get(path, follow_redirects=True)).status_code == 200}
        await app.close()
        return paths

    return asyncio.run(request_paths())
