"""The openai and anthropic SDKs, with their built-in retries enabled."""

import asyncio

import anthropic
import openai
import pytest

from finish_guard.simulator import mock_completion
from finish_guard.simulator.scenarios import TEXT
from tests.forwarding.test_scenarios import FAULTS, get_dialect_faults
from tests.harness import build_request

TRANSPORT_FAULTS = ("drop", "stall")  # An SDK retries after these, as it does without the proxy. See test_outages.py.


def call_openai(url, request):
    with openai.OpenAI(base_url=url + "/v1", api_key="sk-test") as client:
        completion = client.chat.completions.create(**request)
        return list(completion) if request["stream"] else completion


def call_async_openai(url, request):
    async def send_request():
        async with openai.AsyncOpenAI(base_url=url + "/v1", api_key="sk-test") as client:
            completion = await client.chat.completions.create(**request)
            return [chunk async for chunk in completion] if request["stream"] else completion

    return asyncio.run(send_request())


@pytest.mark.parametrize("call_sdk", [call_openai, call_async_openai])
@pytest.mark.parametrize("stream", [False, True])
def test_openai_raises_each_code_and_does_not_resend(deepseek, start_proxy, call_sdk, stream):
    guard = start_proxy(timeouts={"stall": 1, "non_stream": 1}, retry={"attempts": 1}, policy={"hand_over": []})
    faults = {name: (code, request_fields) for name, (code, _, _, request_fields) in FAULTS.items()} | {
        "stall": ("upstream_timeout", {})
    }
    for scenario, (code, request_fields) in faults.items():
        if scenario in TRANSPORT_FAULTS and not stream:
            continue
        deepseek.reset()
        with pytest.raises(openai.APIError) as raised:
            call_sdk(guard.url, build_request(model=f"simulate:{scenario}", stream=stream, **request_fields))

        assert (scenario, raised.value.code, len(deepseek.requests)) == (scenario, code, 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dialect", ["messages", "responses", "fim"])
def test_the_other_dialects_raise_in_their_own_sdk(deepseek, start_proxy, dialect, stream):
    guard = start_proxy(retry={"attempts": 1}, policy={"hand_over": []})
    create = {
        "messages": anthropic.Anthropic(base_url=guard.url + "/anthropic", api_key="sk-test").messages.create,
        "responses": openai.OpenAI(base_url=guard.url, api_key="sk-test").responses.create,
        "fim": openai.OpenAI(base_url=guard.url + "/beta", api_key="sk-test").completions.create,
    }[dialect]
    for scenario, code, _, _, request_fields in get_dialect_faults(dialect):
        if scenario in TRANSPORT_FAULTS and not stream:
            continue
        deepseek.reset()
        with pytest.raises((openai.APIError, anthropic.APIError), match=f"{code}: "):
            list(create(**build_request(dialect, model=f"simulate:{scenario}", stream=stream, **request_fields)))

        assert len(deepseek.requests) == 1


def test_stream_helpers_accept_heartbeats_before_and_after_start_events(deepseek, start_proxy):
    guard = start_proxy(timeouts={"hold_stream_headers": 0, "heartbeat": 0.02})
    deepseek.enqueue_responses(*[mock_completion(TEXT[:13], queue_delay=0.1, chunk_delay=0.05)] * 3)
    client = openai.OpenAI(base_url=guard.url, api_key="sk-test")

    with client.chat.completions.stream(**build_request()) as stream:
        completion = stream.get_final_completion()
        assert (completion.choices[0].message.content, completion.model) == (TEXT[:13], "deepseek-flash")
    with client.responses.stream(**build_request("responses")) as stream:
        assert stream.get_final_response().output_text == TEXT[:13]
    with anthropic.Anthropic(base_url=guard.url, api_key="sk-test").messages.stream(
        **build_request("messages")
    ) as stream:
        assert stream.get_final_text() == TEXT[:13]


def test_non_streaming_error_after_200_raises_without_retry(deepseek, start_proxy):
    deepseek.enqueue_responses(mock_completion("Hel", finish_reason="length", headers_delay=0.2))
    with pytest.raises(ValueError, match="Expecting value"):
        call_openai(start_proxy(timeouts={"hold_json_headers": 0}).url, build_request(stream=False))

    assert len(deepseek.requests) == 1
