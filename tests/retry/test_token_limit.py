"""After a truncation the limit is raised once, and it is reduced if the upstream rejects it."""

import pytest

from finish_guard.retry.token_limit import LimitRejection, parse_rejection
from finish_guard.simulator import mock_completion, mock_http_error, model

WORDS = [f" w{index}" for index in range(3000)]
FULL_TEXT = "".join(WORDS)
PROMPT_TOKENS = 500
WINDOW = "This model's maximum context length is 32768 tokens."
REJECTIONS = {
    "DeepSeek window": (
        f"{WINDOW} However, you requested 131572 tokens (500 in the messages, 131072 in the completion).",
        LimitRejection("context", 32268),
    ),
    "OpenRouter window": (
        "This endpoint's maximum context length is 32768 tokens. However, you requested about 131572 tokens.",
        LimitRejection("context", 32268),
    ),
    "SGLang window": (
        "Requested token count exceeds the model's maximum context length of 32768 tokens. You requested a total of"
        " 131572 tokens: 500 tokens from the input messages and 131072 tokens for the completion.",
        LimitRejection("context", 32268),
    ),
    "vLLM window": (
        "'max_tokens' is too large: 131072. This model's maximum context length is 32768 tokens and your request has"
        " 500 input tokens (131072 > 32768 - 500).",
        LimitRejection("context", 32268),
    ),
    "vLLM lower bound": (
        f"{WINDOW} However, you requested 131072 output tokens and your prompt contains at least 1 input tokens,"
        " for a total of at least 131073 tokens.",
        LimitRejection("context"),
    ),
    "Anthropic window": (
        "input length and `max_tokens` exceed context limit: 500 + 131072 > 32768",
        LimitRejection("context", 32268),
    ),
    "DeepSeek maximum": (
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        LimitRejection("server_cap", 8192),
    ),
    "OpenAI maximum": (
        "max_tokens is too large: 131072. This model supports at most 16384 completion tokens.",
        LimitRejection("server_cap", 16384),
    ),
    "Groq maximum": ("`max_tokens` must be less than or equal to `8192`", LimitRejection("server_cap", 8192)),
    "Anthropic maximum": ("max_tokens: 131072 > 64000, which is the maximum", LimitRejection("server_cap", 64000)),
    "no numbers": ("max_tokens is out of range", LimitRejection("server_cap")),
    "unrelated": ("Prefix completion is not supported.", None),
}


def create_model(reject=lambda request: None, *, as_json=False):
    """Generates FULL_TEXT up to each request's limit. `reject` returns an error message for a request, or None."""

    def build_response(request):
        if message := reject(request):
            return mock_http_error(400, message)
        tokens = [f" {word}" for word in model.get_remaining_text(FULL_TEXT, request).split()]
        if as_json:
            tokens = ['{"text": "', *WORDS, '"}']
        finish_reason = "length" if len(tokens) > request.max_tokens else "stop"
        return mock_completion(tokens[: request.max_tokens], finish_reason=finish_reason, prompt_tokens=PROMPT_TOKENS)

    return build_response


def create_window_check(window_tokens):
    def reject(request):
        total = PROMPT_TOKENS + len((request.prefix or "").split()) + request.max_tokens
        if total <= window_tokens:
            return None
        return f"This model's maximum context length is {window_tokens} tokens. However, you requested {total} tokens."

    return reject


def create_max_tokens_check(max_tokens, message="Invalid max_tokens value, the valid range of max_tokens is [1, {}]"):
    return lambda request: message.format(max_tokens) if request.max_tokens > max_tokens else None


def get_limits(deepseek):
    return [request.max_tokens for request in deepseek.requests]


@pytest.mark.parametrize(("message", "expected"), REJECTIONS.values(), ids=REJECTIONS)
def test_rejection_message_is_parsed(message, expected):
    assert parse_rejection(message, rejected_limit=131072) == expected


@pytest.mark.parametrize("as_json", [False, True], ids=["continuation", "regeneration"])
@pytest.mark.parametrize(
    ("reject", "expected_limits"),
    [
        pytest.param(lambda request: None, [100, 131072], id="accepted"),
        pytest.param(create_max_tokens_check(8192), [100, 131072, 8192], id="maximum"),
        pytest.param(create_max_tokens_check(9000, "Too many tokens."), [100, 131072, 32768, 8192], id="no numbers"),
    ],
)
def test_long_completion_completes_with_limit_that_fits(deepseek, guard, as_json, reject, expected_limits):
    deepseek.default_response = create_model(reject, as_json=as_json)
    response = guard.post_completion(token_limit=100, json_mode=as_json, prompt="Answer in JSON.", profile="batch")

    assert response.text == (f'{{"text": "{FULL_TEXT}"}}' if as_json else FULL_TEXT)
    assert get_limits(deepseek) == expected_limits


def test_continuation_fits_context_window_without_using_attempts(deepseek, start_proxy):
    deepseek.default_response = create_model(create_window_check(4096))
    response = start_proxy(retry={"attempts": 1}).post_completion(token_limit=100, stream=True, profile="chat")

    assert (response.outcome, response.text) == ("ok", FULL_TEXT)
    assert get_limits(deepseek) == [100, 131072, 4096 - PROMPT_TOKENS - len(deepseek.requests[1].prefix.split())]


def test_unrecognized_rejection_falls_back_to_client_limit(deepseek, guard):
    deepseek.default_response = create_model(create_max_tokens_check(2000, "Bad request."))

    assert guard.post_completion(token_limit=2000, profile="batch").text == FULL_TEXT
    assert get_limits(deepseek) == [2000, 131072, 2000]


@pytest.mark.parametrize(
    ("reject", "as_json", "expected_cause"),
    [
        pytest.param(create_window_check(2048), False, "context", id="continuation fills the window"),
        pytest.param(create_window_check(2048), True, "context", id="regeneration fills the window"),
        pytest.param(create_window_check(600), True, "context", id="window has no higher limit"),
        pytest.param(create_max_tokens_check(1000), True, "server_cap", id="regeneration reaches the maximum"),
        pytest.param(create_max_tokens_check(100), True, "server_cap", id="client limit is the maximum"),
        pytest.param(create_max_tokens_check(100, "Bad request."), True, "server_cap", id="unrecognized rejection"),
        pytest.param(
            create_max_tokens_check(200), False, "server_cap", id="continuations are exhausted at the maximum"
        ),
    ],
)
def test_error_names_cause_when_no_limit_fits(deepseek, guard, reject, as_json, expected_cause):
    deepseek.default_response = create_model(reject, as_json=as_json)
    error = guard.post_completion(token_limit=100, json_mode=as_json, prompt="Answer in JSON.", profile="chat").error

    assert (error["code"], error["cause"]) == ("output_truncated", expected_cause)
    assert "shorter answer" in error["message"]
    assert "Raise" not in error["message"]
    assert "Set a higher" not in error["message"]
