"""Sends one prompt through the openai or anthropic package, in any dialect."""

from contextlib import contextmanager

import anthropic
import openai
import pytest

DIALECTS = ("chat", "fim", "messages", "responses")
ERRORS = (openai.APIError, anthropic.APIError)
QUESTION = "What is the capital of France?"
parametrize_stream = pytest.mark.parametrize("stream", [False, True], ids=["non-streaming", "streaming"])


def get_error_code(error):
    return error.body.get("error", error.body)["code"]


def fetch_text(*arguments, **options):
    return "".join(iter_text_chunks(*arguments, **options))


def iter_text_chunks(url, dialect, prompt, *, stream, max_tokens=200, raw_body=None, **extra_body):
    """Yields the text chunks, and ignores the finish reason. The response's bytes are appended to `raw_body`."""
    messages = [{"role": "user", "content": prompt}]
    request = {"model": "smollm2", "stream": stream, "extra_body": extra_body}
    with _open_client(url, dialect, bytearray() if raw_body is None else raw_body) as client:
        if dialect == "chat":
            response = client.chat.completions.create(messages=messages, max_tokens=max_tokens, **request)
            texts = (choice.delta.content for chunk in response for choice in chunk.choices) if stream else None
            yield from filter(None, texts or [response.choices[0].message.content])
        elif dialect == "fim":
            response = client.completions.create(prompt=_apply_chat_template(prompt), max_tokens=max_tokens, **request)
            yield from (choice.text for chunk in (response if stream else [response]) for choice in chunk.choices)
        elif dialect == "messages":
            response = client.messages.create(messages=messages, max_tokens=max_tokens, **request)
            deltas = (event.delta for event in response if event.type == "content_block_delta") if stream else None
            yield from (block.text for block in deltas or response.content)
        else:
            response = client.responses.create(input=messages, max_output_tokens=max_tokens, **request)
            texts = (
                (event.delta for event in response if event.type == "response.output_text.delta") if stream else None
            )
            yield from texts or [response.output_text]


def _apply_chat_template(prompt):
    """Adds the model's chat template, without which it never emits its end-of-turn token."""
    return f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"


@contextmanager
def _open_client(url, dialect, raw_body):
    def record_body(response):
        iter_bytes = response.iter_bytes

        def iter_recorded_bytes(*chunk_size):
            for chunk in iter_bytes(*chunk_size):
                raw_body.extend(chunk)
                yield chunk

        response.iter_bytes = iter_recorded_bytes

    if dialect == "messages":
        sdk = anthropic
        client_type = anthropic.Anthropic
        base_url = url
    else:
        sdk = openai
        client_type = openai.OpenAI
        base_url = f"{url}/v1"
    http_client = sdk.DefaultHttpxClient(trust_env=False, event_hooks={"response": [record_body]})
    with client_type(base_url=base_url, api_key="sk-dummy", max_retries=0, http_client=http_client) as client:
        yield client
