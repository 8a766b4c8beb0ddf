"""The clients under test, each with its default retry settings."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest

from tests.clients.adapters import (
    with_agents,
    with_anthropic,
    with_curl,
    with_langchain,
    with_litellm,
    with_node,
    with_openai,
    with_pydantic_ai,
)
from tests.clients.adapters.job import Job

# LangChain shares connection pools between models, so all adapters share one event loop.
_runner = asyncio.Runner()


def resolve_result(result):
    return _runner.run(result) if inspect.iscoroutine(result) else result


@dataclass(frozen=True)
class Client:
    adapter: Callable
    dialect: str = "chat"
    returns_reasoning: bool = True  # It sends the reasoning back in the second request of a tool loop.
    resends_5xx: bool = False  # It retries a 5xx despite `x-should-retry: false`.
    # In a streamed tool loop, it reports an HTTP error after the first request only to a callback.
    swallows_later_http_errors: bool = False
    requires_abort: bool = False  # Unless the connection is aborted, it returns the text before an error event.

    def run_job(self, url, stream, has_tool=False):
        assert url.startswith("http://127.0.0.1:")
        job = Job(url, stream, has_tool)
        try:
            job.output = resolve_result(self.adapter(job))
        except Exception as error:
            job.error = f"{type(error).__name__}: {error}"
        return job


_AI_SDK_TRAITS = {"resends_5xx": True, "swallows_later_http_errors": True, "requires_abort": True}
CLIENTS = {
    "openai-chat": Client(with_openai.run_chat),
    "openai-chat-helpers": Client(with_openai.run_chat_helpers),
    "openai-responses": Client(with_openai.run_responses, "responses"),
    "openai-completions": Client(with_openai.run_completions, "fim"),
    "anthropic": Client(with_anthropic.run_messages, "messages"),
    "ChatOpenAI": Client(
        partial(with_langchain.invoke_agent, with_langchain.create_chat_openai), returns_reasoning=False
    ),
    "ChatOpenAI-async": Client(
        partial(with_langchain.invoke_agent_async, with_langchain.create_chat_openai), returns_reasoning=False
    ),
    "ChatDeepSeek": Client(
        partial(with_langchain.invoke_agent, with_langchain.create_chat_deepseek), returns_reasoning=False
    ),
    "ChatDeepSeek-async": Client(
        partial(with_langchain.invoke_agent_async, with_langchain.create_chat_deepseek), returns_reasoning=False
    ),
    "pydantic-ai-chat": Client(with_pydantic_ai.run_chat),
    "pydantic-ai-responses": Client(with_pydantic_ai.run_responses, "responses"),
    "agents-chat": Client(with_agents.run_chat),
    "agents-responses": Client(with_agents.run_responses, "responses"),
    "litellm": Client(with_litellm.run_completion),
    "node-openai-chat": Client(partial(with_node.run_adapter, "runOpenaiChat")),
    "node-openai-runTools": Client(partial(with_node.run_adapter, "runOpenaiTools"), returns_reasoning=False),
    "node-openai-responses": Client(partial(with_node.run_adapter, "runOpenaiResponses"), "responses"),
    "ai-sdk-deepseek": Client(partial(with_node.run_adapter, "runAiSdkDeepSeek"), **_AI_SDK_TRAITS),
    "ai-sdk-compatible": Client(partial(with_node.run_adapter, "runAiSdkCompatible"), **_AI_SDK_TRAITS),
    "curl": Client(with_curl.run_chat, requires_abort=True),
}


def _parametrize_client(clients):
    return pytest.mark.parametrize("client", clients.values(), ids=list(clients))


parametrize_stream = pytest.mark.parametrize("stream", [False, True], ids=["non-streaming", "streaming"])
parametrize_clients = _parametrize_client(CLIENTS)
parametrize_tool_clients = _parametrize_client(
    {name: client for name, client in CLIENTS.items() if client.dialect != "fim"}
)
