"""Compares the simulator with DeepSeek's own validator and parser. Each known difference is listed with a reason."""

import json
import re
from dataclasses import replace

import pytest

from finish_guard.simulator import ToolUse, mock_completion, request_validation
from finish_guard.simulator.recorded_request import RecordedRequest
from finish_guard.simulator.wire import render_response
from tests import recipe
from tests.harness import DIALECT_PATHS, build_request
from tests.recipe import tokenize_reasoning, tokenize_text, tokenize_tool_call, tokenize_tool_calls

NO_THINKING = {
    "chat": {"thinking": {"type": "disabled"}},
    "messages": {"thinking": {"type": "disabled"}},
    "responses": {"reasoning": {"effort": "none"}},
}


def build_recorded_request(dialect, request):
    path = "/beta/chat/completions" if dialect == "chat" else DIALECT_PATHS[dialect]  # The recipe ignores paths.
    return RecordedRequest("POST", path, {}, json.dumps(request).encode())


# Events

REASONING_TEXT = "Hm, easy."
TEXT = "It is in 杭州.\nGo!"
PROSE = mock_completion(tokenize_text(TEXT), reasoning=tokenize_text(REASONING_TEXT))
CALL = tokenize_tool_call("get_weather", city="Hangzhou")
TRUNCATED_CALL = CALL[: CALL.index("Hangzhou") + 1]
TWO_CALLS = tokenize_tool_calls(("get_weather", {"city": "Hangzhou"}), ("get_weather", {"city": "Suzhou"}))

# Each value has the mock response, the equivalent model tokens and finish reason, and whether thinking is on.
COMPLETIONS = {
    "text": (mock_completion(tokenize_text(TEXT)), tokenize_text(TEXT), "stop", False),
    "reasoning and text": (PROSE, [*tokenize_reasoning(REASONING_TEXT), *tokenize_text(TEXT)], "stop", True),
    "reasoning alone": (
        mock_completion(reasoning=tokenize_text(REASONING_TEXT)),
        tokenize_reasoning(REASONING_TEXT),
        "stop",
        True,
    ),
    "truncated text": (
        replace(PROSE, finish_reason="length"),
        [*tokenize_reasoning(REASONING_TEXT), *tokenize_text(TEXT)],
        "length",
        True,
    ),
    "truncated reasoning": (
        mock_completion(reasoning=tokenize_text(REASONING_TEXT), finish_reason="length"),
        tokenize_text(REASONING_TEXT),
        "length",
        True,
    ),
    "filtered": (
        replace(PROSE, finish_reason="content_filter"),
        [*tokenize_reasoning(REASONING_TEXT), *tokenize_text(TEXT)],
        "content_filter",
        True,
    ),
    "call": (mock_completion(tool_calls=[ToolUse()]), CALL, "stop", False),
    "preamble and call": (
        replace(PROSE, tool_calls=[ToolUse()], finish_reason="tool_calls"),
        [*tokenize_reasoning(REASONING_TEXT), *tokenize_text(TEXT), *CALL],
        "stop",
        True,
    ),
    "two calls": (
        mock_completion(tool_calls=[ToolUse(), ToolUse(arguments='{"city": "Suzhou"}')]),
        TWO_CALLS,
        "stop",
        False,
    ),
    "truncated call": (
        mock_completion(tool_calls=[ToolUse(arguments='{"city": "Hangzhou')], finish_reason="length"),
        TRUNCATED_CALL,
        "length",
        False,
    ),
}

# Only the type of these fields is compared: they are unique to each response, or depend on a tokenizer.
VARIABLE_FIELDS = re.compile(r"(\bid|_id|created|_at|fingerprint|signature|encrypted_content|_tokens|sequence_number)$")

# fmt: off
KNOWN_FIELDS = {
    "chat": {
        r"usage\.completion_tokens_details\.reasoning_tokens":
            "the hosted API sends it, but the recipe counts reasoning only when it is given token ids",
    },
    "messages": {},
    "responses": {
        r"(response\.)?(background|completed_at|content_filters|(frequency|presence)_penalty|instructions"
        r"|max_(output_tokens|tool_calls)|metadata|moderation|previous_response_id|prompt_cache_\w+|reasoning\..*"
        r"|safety_identifier|service_tier|store|temperature|text\..*|tools.*|top_logprobs|top_p|truncation|user)":
            "the simulator does not repeat the request's settings",
        r".*\.encrypted_content":
            "recordings of the hosted API do not have it",
    },
}
# fmt: on


def flatten_json(value, path=""):
    """Returns `value` as {path: leaf}."""
    if value and isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        return {
            leaf_path: leaf
            for name, child in children
            for leaf_path, leaf in flatten_json(child, f"{path}.{name}".lstrip(".")).items()
        }
    return {path: type(value) if VARIABLE_FIELDS.search(path) else value}


def parse_events(chunks):
    """Returns the fields of each event, with a tool call's argument fragments merged into the first fragment.

    The tokenizer determines where arguments are split. The simulator also interleaves the fragments of parallel chat
    tool calls, as the API reference allows, so those are merged into the tool call's first chunk.
    """
    results = []
    first_fragments = {}
    for chunk in chunks:
        name, data = re.fullmatch(rb"(?:event: (.+)\n)?(?:data: )?(.+)(?:\n\n)?", chunk).groups()
        event = {"event": name, **({"marker": data} if data == b"[DONE]" else flatten_json(json.loads(data)))}
        for fragment, call in (
            ("choices.0.delta.tool_calls.0.function.arguments", "choices.0.delta.tool_calls.0.index"),
            ("delta.partial_json", "index"),
            ("delta" if name == b"response.function_call_arguments.delta" else None, "output_index"),
        ):
            if fragment in event and (first := first_fragments.setdefault(event[call], event)) is not event:
                first[fragment] += event[fragment]
                break
        else:
            results.append(event)
    return results


def find_differences(dialect, case_name, **options):
    """Returns {path: (the simulator's value, the recipe's value)} for the fields that differ."""
    mock_response, tokens, finish, has_thinking = COMPLETIONS[case_name]
    request = build_request(dialect, tools=True, **options, **({} if has_thinking else NO_THINKING[dialect]))
    simulator_results = parse_events(render_response(mock_response, build_recorded_request(dialect, request)))
    recipe_results = parse_events(recipe.render_response(dialect, request, tokens, finish))
    assert [event["event"] for event in simulator_results] == [event["event"] for event in recipe_results]
    return {
        path: pair
        for simulator_event, recipe_event in zip(simulator_results, recipe_results, strict=True)
        for path in simulator_event | recipe_event
        if (pair := (simulator_event.get(path, "absent"), recipe_event.get(path, "absent")))[0] != pair[1]
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case_name", COMPLETIONS)
@pytest.mark.parametrize("dialect", recipe.DIALECTS)
def test_simulator_response_matches_recipe(dialect, case_name, stream):
    results = find_differences(dialect, case_name, stream=stream)
    known = re.compile("|".join(KNOWN_FIELDS[dialect]))
    assert {path: pair for path, pair in results.items() if not known.fullmatch(path)} == {}


@pytest.mark.parametrize("dialect", recipe.DIALECTS)
def test_each_known_difference_still_exists(dialect):
    results = find_differences(dialect, "preamble and call", stream=True)
    assert [
        pattern for pattern in KNOWN_FIELDS[dialect] if not any(re.fullmatch(pattern, path) for path in results)
    ] == []


# Request validation

USER = {"role": "user", "content": "Answer in JSON."}
ASSISTANT = {"role": "assistant", "content": "It is"}
PREFIX = ASSISTANT | {"prefix": True}
THINKING = {"type": "thinking", "thinking": REASONING_TEXT, "signature": "s"}
REASONING = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": REASONING_TEXT}]}


def build_tool_messages(dialect, has_reasoning=True):
    """Returns the messages in which the model calls a tool, and the message with the result."""
    name = {"name": "get_weather"}
    call_id = "call_1"
    if dialect == "chat":
        call = {"id": call_id, "type": "function", "function": name | {"arguments": "{}"}}
        message = ASSISTANT | {"tool_calls": [call]} | ({"reasoning_content": REASONING_TEXT} if has_reasoning else {})
        return [message], {"role": "tool", "tool_call_id": call_id, "content": "Sunny"}
    if dialect == "messages":
        blocks = [THINKING] * has_reasoning + [{"type": "tool_use", "id": call_id, "input": {}, **name}]
        result = {"type": "tool_result", "tool_use_id": call_id, "content": "Sunny"}
        return [ASSISTANT | {"content": blocks}], USER | {"content": [result]}
    call = {"type": "function_call", "call_id": call_id, "arguments": "{}", **name}
    return [REASONING] * has_reasoning + [call], {"type": "function_call_output", "call_id": call_id, "output": "Sunny"}


def build_requests(dialect):
    def build_history(*messages, **extra_fields):
        return {"input" if dialect == "responses" else "messages": list(messages), **extra_fields}

    max_tokens_field = "max_output_tokens" if dialect == "responses" else "max_tokens"
    stop_field = "stop_sequences" if dialect == "messages" else "stop"
    any_tool, named_tool = {
        "chat": ("required", {"type": "function", "function": {"name": "get_weather"}}),
        "messages": ({"type": "any"}, {"type": "tool", "name": "get_weather"}),
        "responses": ("required", {"type": "function", "name": "get_weather"}),
    }[dialect]
    call, result = build_tool_messages(dialect)
    common = {
        "plain": {},
        "no turns": build_history(),
        "max_tokens of 0": {max_tokens_field: 0},
        "max_tokens at the maximum": {max_tokens_field: 393_216},
        "max_tokens above the maximum": {max_tokens_field: 393_217},
        "16 stop strings": {stop_field: [str(index) for index in range(16)]},
        "17 stop strings": {stop_field: [str(index) for index in range(17)]},
        "one long stop string": {stop_field: ["x" * 17] if dialect == "messages" else "x" * 17},
        "temperature 2": {"temperature": 2},
        "temperature 3": {"temperature": 3},
        "JSON mode": build_history(USER, json_mode=True),
        "JSON mode, and no word of JSON": {"json_mode": True, "prompt": "Hi"},
        "any tool": {"tools": True, "tool_choice": any_tool},
        "any tool, of none": {"tool_choice": any_tool},
        "a named tool": {"tools": True, "tool_choice": named_tool},
        "a named tool, without thinking": {"tools": True, "tool_choice": named_tool, **NO_THINKING[dialect]},
        "a follow-up turn": build_history(USER, ASSISTANT, USER, tools=True),
        "a last assistant turn": build_history(USER, ASSISTANT),
        "a call and its result": build_history(USER, *call, result, tools=True),
        "a call without its result": build_history(USER, *call, USER, tools=True),
        "a last call without its result": build_history(USER, *call, tools=True),
        "a result without its call": build_history(USER, result, tools=True),
        "a call without its reasoning": build_history(
            USER, *build_tool_messages(dialect, has_reasoning=False)[0], result, tools=True
        ),
        "an unknown role": build_history(USER | {"role": "narrator"}, USER),
    }
    reasoning_prefix = PREFIX | {"reasoning_content": REASONING_TEXT}
    only_chat = {
        "n = 2": {"n": 2},
        "json_schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}},
        "stream_options": {"stream_options": {"include_usage": True}, "stream": True},
        "stream_options without a stream": {"stream_options": {"include_usage": True}},
        "a named tool, at effort none": {"tools": True, "tool_choice": named_tool, "reasoning_effort": "none"},
        "a prefix": build_history(USER, PREFIX),
        "a prefix that is not last": build_history(USER, PREFIX, USER),
        "a prefix from the user": build_history(USER | {"prefix": True}),
        "a prefix and tools": build_history(USER, reasoning_prefix, tools=True),
        "a prefix after a call": build_history(USER, *call, result, reasoning_prefix),
        "a prefix in JSON mode": build_history(USER, PREFIX, json_mode=True),
        "a prefix with reasoning": build_history(USER, reasoning_prefix),
        "a prefix with reasoning, without thinking": build_history(USER, reasoning_prefix, **NO_THINKING["chat"]),
    }
    chosen = common | (only_chat if dialect == "chat" else {})
    return {name: build_request(dialect, **options) for name, options in chosen.items()}


# fmt: off
REJECTED_ONLY_BY_RECIPE = {
    "an unknown role": (recipe.DIALECTS, "the simulator does not check a request against the whole schema"),
}
REJECTED_ONLY_BY_SIMULATOR = {
    "json_schema": (("chat",), "the hosted API rejects it"),
    "any tool": (("messages",), "the hosted API rejects it with thinking on, and the recipe treats it as auto"),
}
# fmt: on


@pytest.mark.parametrize("dialect", recipe.DIALECTS)
def test_simulator_rejects_same_requests_as_recipe(dialect):
    requests_by_name = build_requests(dialect)
    simulator_results = {
        name
        for name, body in requests_by_name.items()
        if request_validation.validate_request(build_recorded_request(dialect, body))
    }
    recipe_results = {name for name, body in requests_by_name.items() if recipe.validate_request(dialect, body)}
    assert recipe_results - simulator_results == {
        name for name, (dialects, _) in REJECTED_ONLY_BY_RECIPE.items() if dialect in dialects
    }
    assert simulator_results - recipe_results == {
        name for name, (dialects, _) in REJECTED_ONLY_BY_SIMULATOR.items() if dialect in dialects
    }
    assert "plain" not in recipe_results and "no turns" in recipe_results
