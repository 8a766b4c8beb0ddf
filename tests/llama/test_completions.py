"""Valid completions from llama-server."""

import json

import pytest

from finish_guard.simulator import mock_http_error
from tests.harness import build_request
from tests.llama.sdks import DIALECTS, QUESTION, fetch_text, parametrize_stream


@parametrize_stream
@pytest.mark.parametrize("dialect", DIALECTS)
def test_valid_completion_is_relayed_byte_for_byte(guard, recording_proxy, dialect, stream):
    raw_body = bytearray()
    stop = {"stop_sequences" if dialect == "messages" else "stop": [". "]}
    assert fetch_text(guard.url, dialect, QUESTION, stream=stream, raw_body=raw_body, **stop).strip()
    [exchange] = recording_proxy.exchanges
    assert raw_body == exchange.response
    assert guard.last_record.verdict == "complete"


@pytest.mark.parametrize("status", [402, 503])
def test_llama_server_works_as_fallback_with_default_settings(deepseek, start_proxy, llama, status):
    """The client uses DeepSeek's /beta path, which llama-server does not have."""
    deepseek.enqueue_responses(mock_http_error(status))
    guard = start_proxy(fallbacks=[{"url": f"{llama.url}/v1", "proxy": ""}])
    response = guard.send_request(
        "POST", "/beta/chat/completions", json.dumps(build_request(prompt=QUESTION, stream=True))
    )
    assert response.outcome == "ok"
    assert response.text
    assert [attempt.upstream for attempt in guard.last_record.attempts] == ["primary", "fallback-1"]
