"""Applications written for OpenAI run unchanged through the proxy. docs/testing.md publishes this table."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import pytest
from langchain.agents.structured_output import ProviderStrategy
from pydantic_ai import NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel

from finish_guard.simulator import mock_http_error, scenarios
from tests import recipe
from tests.clients.adapters import CLIENTS, Client, parametrize_stream, with_node
from tests.clients.examples import with_langchain, with_llama_index, with_openai, with_pydantic_ai
from tests.clients.examples.city import City

CITY = {"name": "Hangzhou", "lake_count": 1}  # The simulator's sample for the schema of `City`.


@dataclass(frozen=True)
class Example:
    function: Callable
    expected_output: dict | str
    has_tool: bool
    adaptations: set[str]  # If empty, the example also passes without the proxy.
    is_stream_adapted: bool = True
    retries_rejection: bool = False  # The framework itself sends a different request after the rejection.

    def get_adaptations(self, stream):
        return set() if stream and not self.is_stream_adapted else self.adaptations

    def run_job(self, url, stream):
        return Client(self.function).run_job(url, stream, self.has_tool)


def define_structured_output(function, *adaptations):
    return Example(function, CITY, False, set(adaptations))


def define_tool_loop(function, *adaptations):
    return Example(function, scenarios.TEXT, True, set(adaptations))


def define_structured_tool_loop(function, *adaptations):
    return Example(function, CITY, True, set(adaptations))


def bind_node_example(name):
    return partial(with_node.run_adapter, name)


def bind_chat_agent(output_type):
    return partial(with_pydantic_ai.run_agent, OpenAIChatModel, output_type)


def bind_responses_agent(output_type):
    return partial(with_pydantic_ai.run_agent, OpenAIResponsesModel, output_type)


EXAMPLES = {
    "openai-chat-parse": define_structured_output(with_openai.parse_chat, "developer_role", "json_schema"),
    "openai-chat-forced-tool": define_structured_output(with_openai.force_tool_call, "developer_role", "thinking_off"),
    "openai-chat-tools": define_tool_loop(with_openai.run_chat_tools, "developer_role"),
    "openai-chat-tools-and-parse": define_structured_tool_loop(
        with_openai.parse_chat_after_tools, "developer_role", "json_schema", "strict_tools"
    ),
    "openai-responses-parse": define_structured_output(with_openai.parse_response),
    "openai-responses-tools": define_tool_loop(CLIENTS["openai-responses"].adapter),
    "node-chat-parse": define_structured_output(bind_node_example("parseOpenaiChat"), "developer_role", "json_schema"),
    "node-chat-runTools": define_tool_loop(
        bind_node_example("runOpenaiZodTools"), "developer_role", "missing_reasoning"
    ),
    "node-responses-parse": define_structured_output(bind_node_example("parseOpenaiResponse")),
    "node-responses-tools": define_tool_loop(CLIENTS["node-openai-responses"].adapter),
    "langchain-structured-output": define_structured_output(with_langchain.invoke_structured_model, "json_schema"),
    "langchain-function-calling": define_structured_output(
        partial(with_langchain.invoke_structured_model, method="function_calling"), "thinking_off"
    ),
    "langchain-agent": define_tool_loop(CLIENTS["ChatOpenAI"].adapter, "missing_reasoning"),
    "langchain-agent-response-format": define_structured_tool_loop(
        with_langchain.invoke_structured_agent, "thinking_off"
    ),
    "langchain-agent-provider-strategy": define_structured_tool_loop(
        partial(with_langchain.invoke_structured_agent, strategy=ProviderStrategy),
        "json_schema",
        "missing_reasoning",
        "strict_tools",
    ),
    # LlamaIndex forces the tool call only without streaming.
    "llamaindex-structured-llm": replace(
        define_structured_output(with_llama_index.chat_with_structured_llm, "thinking_off"), is_stream_adapted=False
    ),
    "llamaindex-json-schema": define_structured_output(with_llama_index.predict_with_json_schema, "json_schema"),
    "llamaindex-agent": define_tool_loop(with_llama_index.run_agent, "missing_reasoning"),
    "ai-sdk-chat-object": define_structured_output(bind_node_example("generateAiSdkChatObject"), "json_schema"),
    "ai-sdk-chat-tools": define_tool_loop(bind_node_example("generateAiSdkChatText"), "missing_reasoning"),
    "ai-sdk-chat-tools-and-object": define_structured_tool_loop(
        bind_node_example("generateAiSdkChatObject"), "json_schema", "missing_reasoning"
    ),
    "ai-sdk-responses-object": define_structured_output(bind_node_example("generateAiSdkResponsesObject")),
    "ai-sdk-responses-tools": define_tool_loop(bind_node_example("generateAiSdkResponsesText"), "missing_reasoning"),
    "ai-sdk-responses-tools-and-object": define_structured_tool_loop(
        bind_node_example("generateAiSdkResponsesObject"), "missing_reasoning"
    ),
    "pydantic-ai-chat-output-type": replace(
        define_structured_output(bind_chat_agent(City), "thinking_off"), retries_rejection=True
    ),
    "pydantic-ai-chat-native-output": define_structured_output(bind_chat_agent(NativeOutput(City)), "json_schema"),
    "pydantic-ai-chat-tools": define_tool_loop(bind_chat_agent(str)),
    "pydantic-ai-chat-tools-and-output": replace(
        define_structured_tool_loop(bind_chat_agent(City), "thinking_off"), retries_rejection=True
    ),
    "pydantic-ai-responses-output-type": define_structured_output(bind_responses_agent(City), "thinking_off"),
    "pydantic-ai-responses-native-output": define_structured_output(bind_responses_agent(NativeOutput(City))),
    "pydantic-ai-responses-tools": define_tool_loop(bind_responses_agent(str)),
    "pydantic-ai-responses-tools-and-output": define_structured_tool_loop(bind_responses_agent(City), "thinking_off"),
}

pytestmark = [parametrize_stream, pytest.mark.parametrize("example", EXAMPLES.values(), ids=list(EXAMPLES))]


def build_validated_response(request):
    """Runs DeepSeek's own validator after the simulator's, then responds as a model that calls each tool once."""
    if rejection := recipe.validate_request(request.dialect, request.json):
        return mock_http_error(400, rejection)
    if request.tool_result_ids:
        remaining_tools = {"tools": request.json["tools"][1:]}
        request = replace(request, body=json.dumps(request.json | remaining_tools).encode())
    return scenarios.build_valid_response(request)


@pytest.fixture(autouse=True)
def _validating_upstream(deepseek):
    deepseek.default_response = build_validated_response


def assert_example_passed(example, job):
    assert job.error is None
    assert job.output == example.expected_output
    assert job.tool_invocations == (["Hangzhou"] if example.has_tool else [])


def test_example_passes_through_proxy(example, stream, deepseek, guard):
    assert_example_passed(example, example.run_job(guard.url, stream))
    assert {request.stream for request in deepseek.requests} == {stream}
    assert guard.last_record.verdict == "complete"
    assert {name for record in guard.records for name in record.adaptations} == example.get_adaptations(stream)


def test_direct_request_fails_only_if_example_depends_on_adaptation(example, stream, deepseek):
    job = example.run_job(deepseek.url, stream)
    if example.get_adaptations(stream) and not example.retries_rejection:
        assert json.loads(deepseek.responses[-1])["error"]["message"] in job.error
    else:
        assert_example_passed(example, job)
