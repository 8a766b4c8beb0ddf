"""The cautions in docs/clients.md. If a client's behaviour changes, the failing test identifies the outdated one."""

from functools import partial

import agents
import litellm
import openai
import pydantic_ai
import pytest
from llama_index.llms.openai import OpenAI as LlamaIndexOpenAI

from finish_guard.simulator import mock_completion
from tests.clients.adapters import CLIENTS, Client, resolve_result, with_langchain, with_node
from tests.clients.adapters.job import API_KEY, MODEL, PROMPT, Job

MESSAGES = [{"role": "user", "content": PROMPT}]


def create_completions_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=API_KEY).chat.completions


ERROR_CODE_GETTERS = {
    "anthropic": lambda error: error.body["error"]["code"],
    "ChatOpenAI": lambda error: error.code,
    "ChatDeepSeek": lambda error: error.code,
    "pydantic-ai-chat": lambda error: error.body["code"],
    "agents-responses": lambda error: error.code,
}


@pytest.mark.parametrize("name", ERROR_CODE_GETTERS)
def test_client_exception_has_error_code(deepseek, guard, name):
    deepseek.enqueue_responses(mock_completion("It is", finish_reason="length"))
    with pytest.raises(Exception, match="output_truncated") as caught:
        resolve_result(CLIENTS[name].adapter(Job(guard.url, stream=False, has_tool=False)))
    assert ERROR_CODE_GETTERS[name](caught.value) == "output_truncated"


def test_parse_raises_422_instead_of_length_error(deepseek, guard):
    deepseek.default_response = mock_completion("It is", finish_reason="length")
    with pytest.raises(openai.LengthFinishReasonError):
        create_completions_client(deepseek.url).parse(model=MODEL, messages=MESSAGES)
    with pytest.raises(openai.UnprocessableEntityError) as caught:
        create_completions_client(guard.url).parse(model=MODEL, messages=MESSAGES)
    assert caught.value.code == "output_truncated"


def test_one_token_probe_is_rejected_unless_allowed(guard, start_proxy):
    def send_probe(url):
        return (
            create_completions_client(url).create(model=MODEL, messages=MESSAGES, max_tokens=1).choices[0].finish_reason
        )

    with pytest.raises(openai.UnprocessableEntityError):
        send_probe(guard.url)
    assert send_probe(f"{guard.url}/p/allow-length") == "length"
    assert send_probe(start_proxy(policy={"allow_length_up_to": 1}).url) == "length"


def test_chat_openai_renames_max_tokens_unless_it_is_in_extra_body(deepseek, guard):
    with_langchain.create_chat_openai(guard.url, max_tokens=500).invoke(PROMPT)
    with_langchain.create_chat_openai(guard.url, extra_body={"max_tokens": 500}).invoke(PROMPT)
    assert [request.max_tokens for request in deepseek.requests] == [None, 500]
    assert deepseek.requests[0].json["max_completion_tokens"] == 500


def test_llama_index_openai_class_rejects_unlisted_model_before_sending(deepseek, guard):
    llm = LlamaIndexOpenAI(model=MODEL, api_base=f"{guard.url}/v1", api_key=API_KEY)
    with pytest.raises(ValueError, match="Unknown model"):
        llm.complete(PROMPT)
    assert not deepseek.requests


def test_chat_deepseek_does_not_move_to_beta_for_strict_tools(deepseek, guard):
    tools = Job(guard.url, stream=False, has_tool=True).functions
    with_langchain.create_chat_deepseek(guard.url).bind_tools(tools, strict=True).invoke(PROMPT)
    assert [request.path for request in deepseek.requests] == ["/chat/completions"]


def test_ai_sdk_deepseek_provider_rejects_strict_tools_without_beta_path(guard):
    client = Client(partial(with_node.run_adapter, "runAiSdkWithStrictTool"))
    assert "/beta" in client.run_job(f"{guard.url}/v1", stream=False, has_tool=True).error
    job = client.run_job(f"{guard.url}/beta", stream=False, has_tool=True)
    assert job.error is None
    assert job.tool_invocations == ["Hangzhou"]


def test_heartbeats_prevent_langchain_chunk_timeout_while_buffering(deepseek, start_proxy):
    def fetch_text(url):
        return resolve_result(
            with_langchain.create_chat_openai(url, streaming=True, stream_chunk_timeout=2).ainvoke(PROMPT)
        ).text

    text = "Rain. " * 30
    deepseek.default_response = mock_completion(text, chunk_delay=0.1)
    with pytest.raises(TimeoutError):
        fetch_text(start_proxy(policy={"stream": "buffered"}).url)
    assert (
        fetch_text(
            start_proxy(policy={"stream": "buffered"}, timeouts={"hold_stream_headers": 0.1, "heartbeat": 0.1}).url
        )
        == text
    )


def test_agent_frameworks_call_responses_by_default(deepseek, guard, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{guard.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    resolve_result(agents.Runner.run(agents.Agent("Forecaster", model=MODEL), PROMPT))
    resolve_result(pydantic_ai.Agent(f"openai:{MODEL}").run(PROMPT))
    assert [request.dialect for request in deepseek.requests] == ["responses", "responses"]


@pytest.mark.parametrize("finish_reason", ["insufficient_system_resource", "aborted", "rescheduled"])
def test_litellm_reports_interruption_as_stop(deepseek, finish_reason):
    deepseek.enqueue_responses(mock_completion("It is", finish_reason=finish_reason))
    response = litellm.completion(f"deepseek/{MODEL}", MESSAGES, api_base=deepseek.url, api_key=API_KEY)
    assert response.choices[0].finish_reason == "stop"


@pytest.mark.parametrize(("status", "request_count"), [(503, 3), (424, 1)], ids=["503", "424"])
def test_the_litellm_router_resends_a_503_but_not_a_424(deepseek, start_proxy, status, request_count):
    deepseek.default_response = mock_completion(finish_reason="insufficient_system_resource")
    guard = start_proxy(retry={"attempts": 1}, statuses={"insufficient_system_resource": status})
    target = {"model": f"deepseek/{MODEL}", "api_base": guard.url, "api_key": API_KEY}
    router = litellm.Router([{"model_name": "flash", "litellm_params": target}])
    with pytest.raises(openai.APIError, match="insufficient_system_resource"):
        resolve_result(router.acompletion("flash", MESSAGES))
    assert len(deepseek.requests) == request_count
