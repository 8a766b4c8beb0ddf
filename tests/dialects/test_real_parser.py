"""Verdicts for responses that DeepSeek's own parser renders from a model's tokens."""

import pytest

from tests import recipe
from tests.harness import CITY_SCHEMA, build_request
from tests.offline import build_params, validate_offline
from tests.recipe import tokenize_reasoning, tokenize_text, tokenize_tool_call
from tests.validation.all_dialects import format_verdict

PATCH = "*** Begin Patch\n*** Add File: a.txt\n+hello\n*** End Patch\n"
SEARCH = {"type": "tool_search", "execution": "client", "description": "Find tools.", "parameters": CITY_SCHEMA}

parametrize_dialect = pytest.mark.parametrize("dialect", recipe.DIALECTS)
pytestmark = pytest.mark.parametrize("stream", [False, True])


def validate_tokens(dialect, tokens, finish="stop", **request):
    chunks = recipe.render_response(dialect, build_request(dialect, **request), tokens, finish)
    return format_verdict(validate_offline(chunks, dialect, **request).verdict)


def build_function_tool(required, name="find"):
    schema = {"type": "object", "properties": {required: {"type": "string"}}, "required": [required]}
    return {"type": "function", "name": name, "description": "", "parameters": schema}


@parametrize_dialect
def test_valid_completions_pass(dialect, stream):
    two_calls = recipe.tokenize_tool_calls(("get_weather", {"city": "杭州"}), ("get_weather", {"city": 'a "b"\nc'}))
    for tokens in (
        tokenize_text("It is in 杭州."),
        [*tokenize_text("Let me look."), *tokenize_tool_call("get_weather", city="x")],
        two_calls,
    ):
        assert validate_tokens(dialect, [*tokenize_reasoning("Hm."), *tokens], stream=stream, tools=True) == "complete"


@parametrize_dialect
def test_truncation_at_any_token_is_rejected_even_with_stop_reason(dialect, stream):
    tokens = [
        *tokenize_reasoning("Let me think about this one for a while."),
        *tokenize_text("Well."),
        *tokenize_tool_call("get_weather", city="a b"),
    ]
    for max_tokens in range(9, len(tokens)):
        for finish in ("length", "stop"):
            verdict = validate_tokens(
                dialect, tokens[:max_tokens], finish, stream=stream, tools=True, token_limit=max_tokens
            )
            assert verdict.startswith("output_truncated"), (max_tokens, finish)


@parametrize_dialect
def test_tool_call_is_rejected_until_arguments_are_complete(dialect, stream):
    # The first token is a single "<", which could be ordinary text.
    tokens = tokenize_tool_call("get_weather", city="West Lake")
    for end in range(2, tokens.index(" Lake") + 2):
        assert (
            validate_tokens(dialect, [*tokenize_reasoning(), *tokens[:end]], stream=stream, tools=True) != "complete"
        ), end


@parametrize_dialect
def test_tool_markup_without_declared_tools_is_rejected(dialect, stream):
    verdict = validate_tokens(
        dialect, [*tokenize_reasoning("Hm."), *tokenize_tool_call("get_weather", city="x")], stream=stream
    )
    assert verdict.startswith(("leaked_markup", "invalid_tool_call"))


def test_patch_is_rejected_until_end_marker(stream):
    tokens = tokenize_tool_call("apply_patch", input=PATCH)
    request = {"tools": [{"type": "custom", "name": "apply_patch"}]}
    end_marker_index = next(end for end in range(len(tokens)) if "*** End Patch" in "".join(tokens[:end]))
    for end in range(2, len(tokens) + 1):
        verdict = validate_tokens("responses", [*tokenize_reasoning(), *tokens[:end]], stream=stream, **request)
        assert (verdict == "complete") == (end >= end_marker_index), end


def test_truncated_tool_search_is_rejected(stream):
    tokens = [*tokenize_reasoning(), *tokenize_tool_call("tool_search", city="West Lake")]
    truncated_tokens = tokens[: tokens.index(" Lake")]

    assert validate_tokens("responses", tokens, stream=stream, tools=[SEARCH]) == "complete"
    assert (
        validate_tokens("responses", truncated_tokens, stream=stream, tools=[SEARCH]) == "incomplete_response/cut_call"
    )


def test_same_tool_name_is_resolved_per_namespace(stream):
    tools = [
        {"type": "namespace", "name": namespace, "description": "", "tools": [build_function_tool(namespace)]}
        for namespace in ("mail", "files")
    ]

    def validate_tool_call(name, **arguments):
        return validate_tokens(
            "responses", [*tokenize_reasoning(), *tokenize_tool_call(name, **arguments)], stream=stream, tools=tools
        )

    assert validate_tool_call("mail::find", mail="x") == validate_tool_call("files::find", files="x") == "complete"
    assert validate_tool_call("mail::find", files="x") == "invalid_tool_call/missing_arguments"
    assert validate_tool_call("mail::send") == "invalid_tool_call/unknown_tool"


@pytest.mark.parametrize(
    "declarations",
    [
        pytest.param(
            [{"type": "additional_tools", "role": "developer", "tools": [build_function_tool("mail")]}],
            id="additional-tools",
        ),
        pytest.param(
            [
                {"type": "tool_search_call", "call_id": "a", "execution": "client", "arguments": {}},
                {
                    "type": "tool_search_output",
                    "call_id": "a",
                    "execution": "client",
                    "tools": [build_function_tool("mail")],
                },
            ],
            id="tool-search-output",
        ),
    ],
)
def test_tools_declared_in_input_are_validated(stream, declarations):
    request = {"stream": stream, "input": [*declarations, {"role": "user", "content": "Find it."}]}

    def validate_tool_call(name, **arguments):
        # The parser gets the tool at the top level, because it does not read `additional_tools`.
        parser_request = build_request("responses", stream=stream, tools=[build_function_tool("mail")])
        chunks = recipe.render_response(
            "responses", parser_request, [*tokenize_reasoning(), *tokenize_tool_call(name, **arguments)]
        )
        return format_verdict(validate_offline(chunks, "responses", **request).verdict)

    assert build_params("responses", **request).has_tools
    assert validate_tool_call("find", mail="x") == "complete"
    assert validate_tool_call("find") == "invalid_tool_call/missing_arguments"
    assert validate_tool_call("lose") == "invalid_tool_call/unknown_tool"
