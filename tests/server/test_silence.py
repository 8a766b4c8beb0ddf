"""While the upstream sends bytes that the proxy buffers or drops, a client's read timeout must not expire."""

import json
import math
import urllib.request

import httpx
import openai
import pytest

from finish_guard.server import heartbeat_schedule
from finish_guard.server.heartbeat_schedule import build_heartbeat_schedule
from finish_guard.settings import TimeoutSettings
from finish_guard.simulator import mock_completion, mock_raw_response
from tests.harness import DIALECT_PATHS, build_request
from tests.offline import render_chunks

CHAT_PATH = DIALECT_PATHS["chat"]
READ_TIMEOUT_SECONDS = 1.5
KEEP_ALIVE_COUNT = 20  # At 0.1 s each, they last longer than the read timeout.


@pytest.fixture
def short_silence_limits(monkeypatch):
    monkeypatch.setattr(heartbeat_schedule, "_MAX_ACTIVE_SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(heartbeat_schedule, "_MAX_ACTIVE_JSON_HEADERS_DELAY_SECONDS", 0.2)


def build_queued_response(response, stream=False):
    keep_alive = b": keep-alive\n\n" if stream else b"\n"
    return mock_raw_response(*[keep_alive] * KEEP_ALIVE_COUNT, *render_chunks(response, stream=stream), chunk_delay=0.1)


@pytest.mark.slow
def test_buffered_json_stream_does_not_trigger_the_default_timeout_of_httpx(deepseek, guard):
    tokens = ['{"text":"', *["word "] * 10, '"}']
    deepseek.enqueue_responses(mock_completion(tokens, chunk_delay=0.45))
    response = httpx.post(guard.url + CHAT_PATH, json=build_request(stream=True, json_mode=True), trust_env=False)

    assert response.content.replace(b": keep-alive\n\n", b"") == deepseek.responses[0]


def test_queued_stream_gets_comments_and_no_added_events(deepseek, guard, short_silence_limits):
    deepseek.enqueue_responses(build_queued_response(mock_completion("Hi"), stream=True))
    request = build_request(stream=True)
    response = guard.client.post(guard.url + "/p/batch" + CHAT_PATH, json=request, timeout=READ_TIMEOUT_SECONDS)

    assert response.content.endswith(deepseek.responses[0])
    assert response.content.removesuffix(deepseek.responses[0]).replace(b": keep-alive\n\n", b"") == b""


def test_queued_non_streaming_request_does_not_trigger_the_timeout_of_urllib(deepseek, guard, short_silence_limits):
    deepseek.enqueue_responses(build_queued_response(mock_completion("Hi")))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(guard.url + CHAT_PATH, json.dumps(build_request()).encode(), READ_TIMEOUT_SECONDS) as response:
        assert json.load(response)["choices"][0]["message"]["content"] == "Hi"


def test_error_after_an_early_200_is_not_json_and_names_its_code(deepseek, guard, short_silence_limits):
    deepseek.enqueue_responses(build_queued_response(mock_completion("Hi", finish_reason="length")))
    response = guard.client.post(guard.url + CHAT_PATH, json=build_request(), timeout=READ_TIMEOUT_SECONDS)

    assert response.status_code == 200
    assert '"code":"output_truncated"' in response.text
    with pytest.raises(json.JSONDecodeError):
        response.json()


@pytest.mark.parametrize("stream", [True, False], ids=["streaming", "non-streaming"])
def test_openai_sdk_keeps_the_real_status(deepseek, guard, short_silence_limits, stream):
    deepseek.enqueue_responses(build_queued_response(mock_completion("Hi", finish_reason="length"), stream))
    client = openai.OpenAI(base_url=guard.url + "/p/buffered/v1", api_key="sk-test")
    with client, pytest.raises(openai.UnprocessableEntityError):
        client.chat.completions.create(**build_request(stream=stream))


@pytest.mark.parametrize("stream", [True, False], ids=["streaming", "non-streaming"])
def test_silent_upstream_causes_no_early_200(deepseek, guard, short_silence_limits, stream):
    deepseek.enqueue_responses(mock_completion("Hi", finish_reason="length", headers_delay=0.6))
    response = guard.client.post(guard.url + "/p/buffered" + CHAT_PATH, json=build_request(stream=stream))

    assert response.status_code == 422


@pytest.mark.parametrize(
    ("user_agent", "gets_early_200"),
    [
        ("python-httpx/0.29.0", True),
        ("python-requests/2.32.5", True),
        ("Python-urllib/3.15", True),
        ("python-urllib3/2.5.0", True),
        ("Python/3.15 aiohttp/3.14.0", True),
        ("okhttp/5.1.0", True),
        ("OpenAI/Python 3.80.0", False),
        ("OpenAI/Java 4.0.0 okhttp/4.12.0", False),
        ("ai/7.0.0 ai-sdk/provider-utils/5.0.0 runtime/node.js/26", False),
        ("litellm/1.90.0", False),
        ("curl/8.14.1", False),
        ("", False),
    ],
    ids=str,
)
def test_only_libraries_with_a_per_read_timeout_get_an_early_non_streaming_200(user_agent, gets_early_200):
    schedule = build_heartbeat_schedule(TimeoutSettings(), {b"user-agent": user_agent.encode()}, is_stream=False)

    assert (schedule.active_headers_delay < 25) is gets_early_200
    assert schedule.headers_delay == 280


def test_stream_without_an_announced_timeout_is_silent_for_under_4_seconds():
    schedule = build_heartbeat_schedule(TimeoutSettings(), {b"user-agent": b"curl/8.14.1"}, is_stream=True)

    assert schedule.active_headers_delay < 4
    assert schedule.active_interval < 4


@pytest.mark.parametrize("is_stream", [True, False], ids=["streaming", "non-streaming"])
def test_explicit_timeouts_override_the_limits_on_silence(is_stream):
    timeouts = TimeoutSettings(hold_stream_headers=50, hold_json_headers=280, heartbeat=15)
    schedule = build_heartbeat_schedule(timeouts, {b"user-agent": b"python-httpx/0.29.0"}, is_stream)

    assert schedule.active_headers_delay == math.inf
    assert schedule.active_interval == math.inf
