"""Completions that llama-server truncates."""

import httpx
import pytest

from tests.llama.sdks import (
    DIALECTS,
    ERRORS,
    QUESTION,
    fetch_text,
    get_error_code,
    iter_text_chunks,
    parametrize_stream,
)
from tests.llama.servers import CONTEXT_TOKENS, start_llama_server


@pytest.fixture(scope="module")
def llama():
    """A server that ignores the end-of-sequence token. It is a flag because Messages drops a request's `ignore_eos`."""
    with start_llama_server("--ignore-eos") as process:
        yield process


@parametrize_stream
@pytest.mark.parametrize("dialect", DIALECTS)
def test_completion_truncated_at_max_tokens_raises(guard, dialect, stream):
    """In Responses, llama-server reports `completed` here, but the usage reveals the truncation."""
    with pytest.raises(ERRORS) as raised:
        fetch_text(guard.url, dialect, QUESTION, stream=stream, max_tokens=10)
    assert get_error_code(raised.value) == "output_truncated"


@pytest.fixture(scope="module")
def long_prompt(llama):
    """A prompt that leaves a few tokens of the context window free, in each dialect."""

    def post_json(path, **body):
        return httpx.post(llama.url + path, json=body, trust_env=False).json()

    prompt = post_json("/apply-template", messages=[{"role": "user", "content": QUESTION}])["prompt"]
    token_count = len(post_json("/tokenize", content=prompt)["tokens"])
    return QUESTION + " lake" * (CONTEXT_TOKENS - 6 - token_count)


@parametrize_stream
@pytest.mark.parametrize("dialect", ["chat", "messages"])
def test_completion_truncated_by_full_context_raises(guard, long_prompt, dialect, stream):
    with pytest.raises(ERRORS) as raised:
        fetch_text(guard.url, dialect, long_prompt, stream=stream)
    assert get_error_code(raised.value) == "output_truncated"


@parametrize_stream
def test_full_context_is_regenerated_at_most_once(guard, recording_proxy, long_prompt, stream):
    """llama-server's chat streams have no usage, so only the text length shows that `max_tokens` was not reached."""
    with pytest.raises(ERRORS) as raised:
        fetch_text(f"{guard.url}/p/regenerate", "chat", long_prompt, stream=stream)
    assert get_error_code(raised.value) == "output_truncated"
    assert len(recording_proxy.exchanges) <= 2


@parametrize_stream
def test_responses_reports_completed_on_full_context(guard, recording_proxy, long_prompt, stream):
    """A proxy cannot detect this truncation, which is why a fallback's `dialects` defaults to chat only."""
    fetch_text(guard.url, "responses", long_prompt, stream=stream)
    assert b'"incomplete"' not in recording_proxy.exchanges[0].response


def test_prompt_exceeding_context_gets_upstream_error(guard, recording_proxy, long_prompt):
    raw_body = bytearray()
    with pytest.raises(ERRORS) as raised:
        fetch_text(guard.url, "chat", long_prompt * 2, stream=False, raw_body=raw_body)
    [exchange] = recording_proxy.exchanges
    assert raised.value.status_code == 400
    assert raw_body == exchange.response


@pytest.mark.parametrize("dialect", DIALECTS)
def test_server_killed_mid_stream_raises(harness, dialect):
    with start_llama_server("--ignore-eos") as server:
        text = filter(
            None, iter_text_chunks(harness.start_proxy(f"{server.url}/v1").url, dialect, QUESTION, stream=True)
        )
        assert next(text)
        server.kill()
        with pytest.raises(ERRORS) as raised:
            list(text)
    assert get_error_code(raised.value) == "incomplete_response"
