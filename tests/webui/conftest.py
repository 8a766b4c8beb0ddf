"""One Open WebUI with two connections to a simulated DeepSeek: under `chat`, and under the default policy."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness import Harness, wait_until
from tests.monitoring.test_page import OFFLINE_BROWSER_FLAGS
from tests.webui.chat import ChatPage
from tests.webui.model import MockModel

OPEN_WEBUI = Path(__file__).parents[2] / ".venv-webui/bin/open-webui"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="session")
def servers():
    with closing(Harness()) as harness:
        yield harness
        harness.stop_servers()


@pytest.fixture(scope="session")
def upstream(servers):
    return servers.start_simulator()


@pytest.fixture
def model(upstream):
    upstream.default_response = model = MockModel()
    return model


@pytest.fixture(scope="session")
def base_urls(servers, upstream):
    # With one-hour buffer timeouts, only the profile can flush text early, so no test measures time.
    buffering_proxy = servers.start_proxy(upstream.url, policy={"preamble": 3600, "hold": 3600})
    return {"chat": f"{buffering_proxy.url}/p/chat/v1", "default": f"{servers.start_proxy(upstream.url).url}/v1"}


@pytest.fixture(scope="session")
def webui(base_urls, tmp_path_factory):
    home = tmp_path_factory.mktemp("webui")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = {
        "PATH": os.defpath,
        "HOME": home,
        "DATA_DIR": home,
        "USE_SLIM_DOCKER": "true",  # Disables local models and the vector store.
        "WEBUI_AUTH": "false",
        "OFFLINE_MODE": "true",
        "HF_HUB_OFFLINE": "1",
        "ENABLE_OLLAMA_API": "false",
        "RAG_EMBEDDING_ENGINE": "openai",
        "RAG_OPENAI_API_BASE_URL": base_urls["default"],
        "OPENAI_API_BASE_URLS": ";".join(base_urls.values()),
        "OPENAI_API_KEYS": ";".join("sk-not-a-real-key" for _ in base_urls),
        "OPENAI_API_CONFIGS": json.dumps({index: {"prefix_id": name} for index, name in enumerate(base_urls)}),
    }
    command = [OPEN_WEBUI, "serve", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, env=environment, cwd=home) as process:

        def is_healthy():
            assert process.poll() is None, "Open WebUI has exited"
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

        try:
            wait_until(is_healthy, timeout=600)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="session")
def browser(webui):
    """A browser context that can reach only loopback, with the release notes dismissed."""
    loopback_only_flag = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
        chromium_browser = playwright.chromium.launch(
            executable_path=chromium, args=[*OFFLINE_BROWSER_FLAGS, loopback_only_flag]
        )
        context = chromium_browser.new_context(base_url=webui, locale="en-US")
        context.set_default_timeout(60_000)
        with context.new_page() as page:
            page.goto("/")
            page.get_by_role("button", name="Okay, Let's Go!").click()
        yield context


@pytest.fixture
def chat(browser, model, request):
    with browser.new_page() as page:
        yield ChatPage(page, model.question)
        if directory := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(directory, f"{request.node.name}.png"))
