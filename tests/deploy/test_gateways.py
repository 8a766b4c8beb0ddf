"""Real gateways with the configurations in docker/: valid responses are unchanged, and errors stay detectable."""

import asyncio
import json
import subprocess
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest

from finish_guard.simulator.mock_response import mock_completion
from finish_guard.simulator.scenarios import TEXT
from tests.deploy import daemons
from tests.harness import DIALECT_PATHS, Harness, build_request, wait_until
from tests.process import build_clean_environment

HTTP2_GATEWAYS = {"nginx", "traefik"}
SDK_DIALECTS = ["chat", "messages", "responses"]
SDK_ERRORS = (openai.APIError, anthropic.APIError)
FAULTS = [
    pytest.param("length", "output_truncated", id="length"),
    pytest.param("drop", "incomplete_response", id="drop"),
    pytest.param("content_filter", "content_filter", id="content-filter"),
]


@pytest.fixture(scope="module", params=[*daemons.BALANCERS, "litellm"])
def _deployment(request, tmp_path_factory, pki):
    """Shared by all tests of a gateway, because LiteLLM starts slowly."""
    name = request.param
    directory = tmp_path_factory.mktemp("gateway")
    harness = Harness()
    deepseek = harness.start_simulator()
    # Adds a realistic header delay. Traefik can truncate an HTTP/1.1 response that starts as soon as the request ends.
    select_response, deepseek.default_response = (
        deepseek.default_response,
        lambda upstream_request: replace(select_response(upstream_request), headers_delay=0.1),
    )
    port = harness.start_proxy(deepseek.url, timeouts={"hold_json_headers": 3}).port
    gateway_context = (
        daemons.start_litellm(directory, port)
        if name == "litellm"
        else daemons.BALANCERS[name](directory, pki, port, port)
    )
    with gateway_context as gateway:
        yield SimpleNamespace(name=name, url=gateway.url, deepseek=deepseek)
    harness.stop_servers()
    harness.close()


@pytest.fixture
def deployment(_deployment):
    _deployment.deepseek.reset()
    return _deployment


@pytest.fixture(params=["http1", "http2"])
def http_client(request, deployment, pki):
    """An HTTP client with HTTP/2 enabled or disabled."""
    is_http2_enabled = request.param == "http2"
    headers = {"authorization": f"Bearer {daemons.API_KEY}"}
    with httpx.Client(
        verify=pki.create_client_context(), http2=is_http2_enabled, trust_env=False, timeout=30, headers=headers
    ) as client:
        client.expected_version = "HTTP/2" if is_http2_enabled and deployment.name in HTTP2_GATEWAYS else "HTTP/1.1"
        yield client


def stream_with_sdk(url, pki, dialect, scenario):
    sdk = anthropic if dialect == "messages" else openai
    with sdk.DefaultHttpxClient(verify=pki.create_client_context(), http2=True, trust_env=False) as http_client:
        options = {"api_key": daemons.API_KEY, "timeout": 30, "http_client": http_client}
        if dialect == "messages":
            resource = anthropic.Anthropic(base_url=url + "/anthropic", **options).messages
        else:
            client = openai.OpenAI(base_url=url + "/v1", **options)
            resource = client.chat.completions if dialect == "chat" else client.responses
        yield from resource.create(**build_request(dialect, model=f"simulate:{scenario}", stream=True))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECT_PATHS)
def test_valid_response_arrives_byte_for_byte(deployment, http_client, dialect, stream):
    response = http_client.post(deployment.url + DIALECT_PATHS[dialect], json=build_request(dialect, stream=stream))

    assert (response.status_code, response.http_version) == (200, http_client.expected_version)
    assert response.content == deployment.deepseek.responses[-1]


def test_gateway_does_not_buffer_tokens(deployment, http_client, monkeypatch):
    """The simulator sends each token only after the client receives the previous one, so buffering deadlocks."""
    words = ["One", " by", " one", " they", " come."]
    received = SimpleQueue()
    send_response = deployment.deepseek._send_response

    async def send_in_lockstep(request, override, send):
        async def send_and_wait(message):
            await send(message)
            if any(json.dumps(word).encode() in message.get("body", b"") for word in words):
                await asyncio.to_thread(received.get, timeout=30)

        await send_response(request, override, send_and_wait)

    monkeypatch.setattr(deployment.deepseek, "_send_response", send_in_lockstep)
    deployment.deepseek.enqueue_responses(mock_completion(words, headers_delay=0.1))
    arrivals = []
    with http_client.stream(
        "POST", deployment.url + DIALECT_PATHS["chat"], json=build_request(stream=True)
    ) as response:
        for line in response.iter_lines():
            if line.startswith("data: {") and (word := json.loads(line[6:])["choices"][0]["delta"].get("content")):
                arrivals.append((word, deployment.deepseek.requests[0].chunks_sent))
                received.put(word)
    first_chunk_count = arrivals[0][1]
    assert arrivals == [(word, first_chunk_count + index) for index, word in enumerate(words)]


@pytest.mark.parametrize(("scenario", "code"), FAULTS)
@pytest.mark.parametrize("dialect", SDK_DIALECTS)
def test_mid_stream_error_raises_in_sdk(deployment, pki, dialect, scenario, code):
    events = []
    with pytest.raises(SDK_ERRORS, match=f"{code}: "):
        events.extend(stream_with_sdk(deployment.url, pki, dialect, scenario))

    assert "West" in repr(events)
    assert len(deployment.deepseek.requests) == 1


def test_mid_stream_error_aborts_client_that_ignores_error_event(deployment, http_client):
    body = b""
    request = build_request(model="simulate:length", stream=True)
    with (
        pytest.raises(httpx.RemoteProtocolError),
        http_client.stream("POST", deployment.url + DIALECT_PATHS["chat"], json=request) as response,
    ):
        for chunk in response.iter_bytes():
            body += chunk

    assert b"West" in body and b"output_truncated" in body


def read_stream_in_node(url, pki, scenario):
    body = json.dumps(build_request(model=f"simulate:{scenario}", stream=True))
    return subprocess.run(
        ["node", Path(__file__).with_name("read-stream.mjs"), url + DIALECT_PATHS["chat"], daemons.API_KEY, body],
        env=build_clean_environment(NODE_EXTRA_CA_CERTS=pki.ca),
        capture_output=True,
        text=True,
        timeout=60,
    )


@pytest.mark.parametrize(
    ("scenario", "exit_code", "expected_text"),
    [pytest.param("ok", 0, "[DONE]", id="complete"), pytest.param("length", 1, "output_truncated", id="truncated")],
)
def test_node_client_that_ignores_error_event_detects_abort(deployment, pki, scenario, exit_code, expected_text):
    node = read_stream_in_node(deployment.url, pki, scenario)
    assert (node.returncode, expected_text in node.stdout) == (exit_code, True), node.stderr


@pytest.mark.parametrize("name", ["haproxy-2.6", "haproxy-3.0"])
def test_haproxy_http2_drops_abort_but_event_parsers_still_fail(guard, pki, tmp_path, name):
    with daemons.BALANCERS[name](tmp_path, pki, guard.port, guard.port, alpn="h2") as haproxy:
        for dialect in SDK_DIALECTS:
            with pytest.raises(SDK_ERRORS, match="output_truncated: "):
                list(stream_with_sdk(haproxy.url, pki, dialect, "length"))
        node = read_stream_in_node(haproxy.url, pki, "length")

    assert node.returncode == 0
    with pytest.raises(json.JSONDecodeError) as raised:
        [json.loads(line[6:]) for line in node.stdout.splitlines() if line.startswith("data: ")]
    assert raised.value.doc.startswith("output_truncated: ")


def test_non_streaming_error_after_200_is_invalid_json(deployment, http_client):
    deployment.deepseek.enqueue_responses(mock_completion("Half", finish_reason="length", queue_delay=4))
    response = http_client.post(deployment.url + DIALECT_PATHS["chat"], json=build_request())

    assert (response.status_code, "output_truncated" in response.text) == (200, True)
    with pytest.raises(ValueError):
        response.json()


def test_large_prompt_reaches_upstream_unchanged(deployment, http_client):
    prompt = "lake " * 1_000_000
    response = http_client.post(deployment.url + DIALECT_PATHS["chat"], json=build_request(prompt=prompt))

    assert response.json()["choices"][0]["message"]["content"] == TEXT
    assert deployment.deepseek.requests[0].messages[0]["content"] == prompt


def test_client_disconnect_cancels_upstream_request(deployment, http_client):
    with http_client.stream(
        "POST", deployment.url + DIALECT_PATHS["chat"], json=build_request(model="simulate:stall", stream=True)
    ) as response:
        next(response.iter_bytes())
    http_client.close()
    # On an idle stream, HAProxy 2.6 may detect the disconnect only after one or two heartbeat writes fail.
    wait_until(
        lambda: deployment.deepseek.requests[0].client_disconnected, 60 if deployment.name == "haproxy-2.6" else 10
    )


def test_litellm_rejects_unauthenticated_clients(guard, deepseek, harness, tmp_path):
    with daemons.start_litellm(tmp_path, guard.port) as litellm:
        for headers in [{}, {"authorization": "Bearer sk-another"}]:
            assert harness.client.post(
                litellm.url + DIALECT_PATHS["chat"], json=build_request(), headers=headers
            ).is_error
    assert not deepseek.requests
