"""Completions rendered by DeepSeek's own parser and sent through the real proxy."""

import pytest

from finish_guard.simulator import mock_raw_response
from tests import recipe
from tests.recipe import tokenize_reasoning, tokenize_text, tokenize_tool_call, tokenize_tool_calls

pytestmark = [pytest.mark.parametrize("dialect", recipe.DIALECTS), pytest.mark.parametrize("stream", [False, True])]

REASONING = tokenize_reasoning("The user asks about a lake.")
TEXT = tokenize_text("It is in Hangzhou (杭州):\n\n  - take line 1")
TOOL_CALL = tokenize_tool_call("get_weather", city="Hangzhou")
TOOLS = {"tools": True}
JSON = {"json_mode": True, "prompt": "Answer in JSON."}

VALID_CASES = [
    ({}, [*REASONING, *TEXT]),
    ({}, [*tokenize_reasoning(), *TEXT]),
    ({"stop": ["line"], "stop_sequences": ["line"]}, [*REASONING, *TEXT]),
    (JSON, [*REASONING, *tokenize_text('{"city": "Hangzhou"}')]),
    (TOOLS, [*REASONING, *TEXT]),
    (TOOLS, [*REASONING, *TOOL_CALL]),
    (
        TOOLS,
        [
            *REASONING,
            *TEXT,
            *tokenize_tool_calls(("get_weather", {"city": "杭州"}), ("get_weather", {"city": 'a "b"\n'})),
        ],
    ),
]


def create_response_factory(tokens, finish="stop"):
    return lambda request: mock_raw_response(*recipe.render_response(request.dialect, request.json, tokens, finish))


def test_valid_completion_arrives_byte_for_byte(deepseek, guard, dialect, stream):
    for request, tokens in VALID_CASES:
        deepseek.enqueue_responses(create_response_factory(tokens))
        response = guard.post_completion(dialect, stream=stream, **request)
        assert (response.outcome, response.body) == ("ok", deepseek.responses[-1])
    assert len(deepseek.requests) == len(VALID_CASES)


def test_completion_truncated_at_any_token_is_rejected(deepseek, guard, dialect, stream):
    tokens = [*REASONING, *TEXT, *TOOL_CALL]
    for max_tokens in range(1, len(tokens), 4):
        deepseek.default_response = create_response_factory(tokens[:max_tokens], "length")
        response = guard.post_completion(dialect, stream=stream, tools=True, token_limit=max_tokens)
        assert response.outcome == "output_truncated"
        assert not stream or b"call_00_" not in response.body, "part of a truncated tool call was flushed"


@pytest.mark.parametrize(
    ("tokens", "finish", "code"),
    [
        ([*REASONING, *TEXT], "content_filter", "content_filter"),
        (REASONING, "stop", "empty_output"),
        ([*REASONING, *TOOL_CALL[: TOOL_CALL.index("Hangzhou") + 1]], "stop", "invalid_tool_call"),
        ([*REASONING, *tokenize_tool_call("get_weather", town="Hangzhou")], "stop", "invalid_tool_call"),
    ],
    ids=["filtered", "only reasoning", "stop inside a call", "wrong argument"],
)
def test_invalid_completion_is_rejected(deepseek, guard, dialect, stream, tokens, finish, code):
    deepseek.default_response = create_response_factory(tokens, finish)
    assert guard.post_completion(dialect, stream=stream, tools=True).outcome == code
