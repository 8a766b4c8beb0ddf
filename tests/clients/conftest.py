"""Restricts every client to loopback. Some read environment variables on import, so this file imports none of them."""

import gc
import os
import re
import sys

import pytest

from finish_guard.server.response_writer import AsgiResponseWriter

# A developer's own keys, base URLs and proxies must not reach the clients.
for name in list(os.environ):
    if re.match(r"(OPENAI|ANTHROPIC|DEEPSEEK|LANGCHAIN|LANGSMITH|LITELLM|LLAMA_INDEX|OTEL)_|.*_PROXY$", name.upper()):
        del os.environ[name]

os.environ.update(
    DEEPSEEK_API_KEY="sk-simulated",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    LANGSMITH_TRACING="false",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_MODE="PRODUCTION",  # In any other mode, LiteLLM loads .env.
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)

_blocked_hosts = []


def _block_external_lookup(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        _blocked_hosts.append(arguments[0])
        raise OSError(f"the client suite may resolve only 127.0.0.1, not {arguments[0]}")


sys.addaudithook(_block_external_lookup)


@pytest.fixture(autouse=True)
def _loopback_check():
    """A client swallows the errors of its own telemetry, so blocking the lookup alone would not fail the test."""
    yield
    hosts = _blocked_hosts.copy()
    _blocked_hosts.clear()
    assert not hosts


@pytest.fixture(autouse=True)
def _manual_garbage_collection():
    """An SDK's async client closes itself on whichever loop is running when it is collected.

    That must never be the servers' loop, so garbage is collected only here, between tests.
    """
    gc.disable()
    yield
    gc.collect(0)  # Generation 0 has every object that the test created.


@pytest.fixture
def sent_chunks(monkeypatch):
    """The body chunks that the proxy has sent, because clients hide heartbeats and incomplete tool calls."""
    chunks = []
    original_init = AsgiResponseWriter.__init__

    def init_with_recording(self, send, *arguments):
        async def record_and_send(message):
            chunks.append(message.get("body", b""))
            await send(message)

        original_init(self, record_and_send, *arguments)

    monkeypatch.setattr(AsgiResponseWriter, "__init__", init_with_recording)
    return chunks
