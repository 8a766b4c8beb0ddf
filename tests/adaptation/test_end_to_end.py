"""Adaptations through real sockets, with the simulator as DeepSeek."""

import json
import time

import openai
import pytest
from pydantic import BaseModel

from finish_guard.adaptation.cache import TTL_SECONDS
from finish_guard.simulator import ToolUse, mock_completion, mock_http_error
from tests import recipe
from tests.adaptation import samples
from tests.adaptation.samples import DEVELOPER, REJECTED_REQUESTS, USER, build_schema_format, build_tool
from tests.harness import CITY_SCHEMA, DIALECT_PATHS, build_request

HEADER = "x-finish-guard-adaptations"
SCHEMA_REJECTION = mock_http_error(400, "This response_format type is unavailable now")
OUTPUT_CONFIG = {"format": {"type": "json_schema", "schema": CITY_SCHEMA}}

both_modes = pytest.mark.parametrize("stream", [False, True], ids=["body", "stream"])


class Lake(BaseModel):
    city: str
    depth: int


class Weather(BaseModel):
    city: str


def respond_with(*args, **fields):
    """Unlike a plain mock response, this one is sent only for a request that DeepSeek accepts."""
    return lambda _: mock_completion(*args, **fields)


def post_request(proxy, dialect, request):
    return proxy.send_request("POST", DIALECT_PATHS[dialect], json.dumps(request))


def parse_with_sdk(proxy, stream, **options):
    options = {"model": "deepseek-flash", "messages": [USER], "response_format": Lake, **options}
    with openai.OpenAI(base_url=proxy.url + "/v1", api_key="sk-test", max_retries=0) as client:
        if not stream:
            return client.chat.completions.parse(**options).choices[0].message
        with client.chat.completions.stream(**options) as events:
            return events.get_final_completion().choices[0].message


@both_modes
@pytest.mark.parametrize(("dialect", "original", "expected_names"), REJECTED_REQUESTS.values(), ids=REJECTED_REQUESTS)
def test_a_rejected_request_succeeds_in_one_attempt(deepseek, start_proxy, dialect, original, expected_names, stream):
    proxy = start_proxy(retry={"attempts": 1, "budget_ratio": 0, "budget_per_second": 0})
    request = original | {"stream": stream}
    response = post_request(proxy, dialect, request)

    assert (response.status, response.body) == (200, deepseek.responses[-1])
    assert response.headers[HEADER] == ",".join(expected_names)
    assert response.headers["x-finish-guard-attempts"] == "1"
    assert deepseek.requests[0].body == json.dumps(request).encode()
    assert len(deepseek.requests) == 1 + len(expected_names)
    assert recipe.validate_request(dialect, deepseek.requests[-1].json) is None
    assert (list(proxy.last_record.adaptations), len(proxy.last_record.attempts)) == (expected_names, 1)


def test_a_host_that_accepts_the_request_gets_it_byte_for_byte(deepseek, guard):
    deepseek.accepts_openai_features = True
    for dialect, request, _ in REJECTED_REQUESTS.values():
        response = post_request(guard, dialect, request)
        assert (response.outcome, response.headers.get(HEADER)) == ("ok", None)
        assert deepseek.requests[-1].body == json.dumps(request).encode()
    assert len(deepseek.requests) == len(REJECTED_REQUESTS)


@both_modes
def test_the_sdk_parses_structured_output(guard, stream):
    assert parse_with_sdk(guard, stream).parsed == Lake(city="Hangzhou", depth=1)


@both_modes
def test_completion_that_violates_the_schema_is_corrected(deepseek, guard, stream):
    deepseek.enqueue_responses(respond_with('{"city": "Hangzhou"}'))
    assert parse_with_sdk(guard, stream).parsed == Lake(city="Hangzhou", depth=1)
    _, adapted, corrected = deepseek.requests
    assert corrected.messages[:-2] == adapted.messages
    assert (guard.last_record.recoveries, guard.last_record.adaptations) == (["correct"], ("json_schema",))


@pytest.mark.parametrize(
    ("options", "bad_response", "expected_code"),
    [
        pytest.param({"response_format": build_schema_format()}, respond_with("{}"), "schema_mismatch", id="schema"),
        pytest.param(
            {"response_format": build_schema_format({"type": "array"})},
            respond_with('{"items": []}'),
            "schema_mismatch",
            id="array_root",
        ),
        pytest.param(
            {"tools": True, "tool_choice": "required", "reasoning_effort": "high"},
            respond_with("It may rain."),
            "invalid_tool_call",
            id="tool_choice",
        ),
        pytest.param(
            {"tools": [build_tool("get_weather", strict=True), build_tool("get_time")]},
            respond_with(tool_calls=[ToolUse(arguments='{"city": 5}')]),
            "invalid_tool_call",
            id="strict",
        ),
    ],
)
def test_the_callers_constraint_is_enforced_after_it_was_removed(deepseek, guard, options, bad_response, expected_code):
    deepseek.default_response = bad_response
    response = guard.post_completion(**options)
    assert (response.status, response.outcome, response.error["attempts"]) == (422, expected_code, 2)
    assert response.headers[HEADER]


@both_modes
@pytest.mark.parametrize("preamble", ["", "   ", "Let me check."], ids=["none", "spaces", "prose"])
def test_the_sdk_runs_a_tool_loop_that_ends_in_structured_output(deepseek, guard, stream, preamble):
    deepseek.enqueue_responses(respond_with(preamble, reasoning="Look it up.", tool_calls=[ToolUse()]))
    tools = [openai.pydantic_function_tool(Weather, name="get_weather")]
    [tool_call] = parse_with_sdk(guard, stream, tools=tools).tool_calls
    assert tool_call.function.parsed_arguments == Weather(city="Hangzhou")

    messages = [USER, samples.CHAT_CALL, samples.CHAT_RESULT]
    assert parse_with_sdk(guard, stream, tools=tools, messages=messages).parsed == Lake(city="Hangzhou", depth=1)


def test_turn_with_thinking_can_follow_forced_tool_call_without_thinking(guard):
    first = guard.post_completion(tools=True, tool_choice="required")
    message = json.loads(first.body)["choices"][0]["message"]
    result = samples.CHAT_RESULT | {"tool_call_id": message["tool_calls"][0]["id"]}
    second = guard.post_completion(tools=True, messages=[USER, message, result])
    assert (first.headers[HEADER], second.headers[HEADER]) == ("thinking_off", "missing_reasoning")
    assert second.outcome == "ok"


def test_a_rejection_is_remembered_per_model_until_it_expires(deepseek, guard, monkeypatch):
    def count_upstream_requests(**options):
        deepseek.reset()
        assert guard.post_completion(messages=[DEVELOPER, USER], **options).headers[HEADER] == "developer_role"
        return len(deepseek.requests)

    assert [count_upstream_requests(), count_upstream_requests()] == [2, 1]
    assert count_upstream_requests(model="deepseek-v4-pro") == 2
    assert HEADER not in guard.post_completion().headers
    assert deepseek.requests[-1].body == json.dumps(build_request()).encode()

    monkeypatch.setattr("finish_guard.forwarding.adaptations.monotonic", lambda: time.monotonic() + TTL_SECONDS / 2)
    assert count_upstream_requests() == 1
    monkeypatch.setattr("finish_guard.forwarding.adaptations.monotonic", lambda: time.monotonic() + TTL_SECONDS)
    assert count_upstream_requests() == 2


def test_missing_reasoning_is_not_remembered(deepseek, guard):
    for _ in range(2):
        guard.post_completion(tools=True, messages=[USER, samples.CHAT_CALL, samples.CHAT_RESULT])
    assert [b"reasoning_content" in request.body for request in deepseek.requests] == [False, True, False, True]


@both_modes
@pytest.mark.parametrize(
    "rejection",
    [
        pytest.param(mock_http_error(400, "The context is too long."), id="another_cause"),
        pytest.param(mock_http_error(400, "Thinking mode does not support this tool_choice"), id="absent_feature"),
    ],
)
def test_any_other_400_is_relayed_once_and_unchanged(deepseek, guard, rejection, stream):
    deepseek.enqueue_responses(rejection)
    response = guard.post_completion(response_format=build_schema_format(), stream=stream)
    assert (response.status, response.body, len(deepseek.requests)) == (400, deepseek.responses[0], 1)
    assert HEADER not in response.headers


def test_an_adaptation_that_does_not_help_is_tried_once_and_not_remembered(deepseek, guard):
    deepseek.enqueue_responses(SCHEMA_REJECTION, SCHEMA_REJECTION)
    response = guard.post_completion(response_format=build_schema_format())
    assert (response.status, response.body, response.headers[HEADER]) == (400, deepseek.responses[1], "json_schema")
    guard.post_completion(response_format=build_schema_format())
    assert [request.response_format for request in deepseek.requests] == ["json_schema", "json_object"] * 2


@pytest.mark.parametrize(
    "policy",
    [
        pytest.param({"adaptations": []}, id="none_allowed"),
        pytest.param({"adaptations": ["developer_role"]}, id="another_allowed"),
        pytest.param({"enforce": False}, id="not_enforced"),
    ],
)
def test_a_policy_can_forbid_an_adaptation_even_if_it_is_remembered(deepseek, start_proxy, policy):
    proxy = start_proxy(profiles={"plain": policy})
    assert proxy.post_completion(response_format=build_schema_format()).status == 200
    deepseek.reset()
    assert proxy.post_completion(profile="plain", response_format=build_schema_format()).status == 400
    proxy.post_completion("messages", profile="plain", output_config=OUTPUT_CONFIG)
    assert [request.json for request in deepseek.requests] == [
        build_request(response_format=build_schema_format()),
        build_request("messages", output_config=OUTPUT_CONFIG),
    ]


@pytest.mark.parametrize("fallback_accepts", [True, False], ids=["accepting_fallback", "rejecting_fallback"])
def test_a_fallback_starts_from_the_clients_request(harness, deepseek, start_proxy, fallback_accepts):
    fallback = harness.start_simulator()
    fallback.accepts_openai_features = fallback_accepts
    fallback_settings = {"url": fallback.url, "api_key": "sk-test", "proxy": "", "models": {"deepseek-flash": "other"}}
    proxy = start_proxy(fallbacks=[fallback_settings], auth={"trust_network": True}, retry={"attempts": 2})
    deepseek.enqueue_responses(SCHEMA_REJECTION, mock_http_error(503))
    response = proxy.post_completion(response_format=build_schema_format())

    assert (response.outcome, response.headers.get(HEADER)) == ("ok", None if fallback_accepts else "json_schema")
    assert fallback.requests[0].json == build_request(response_format=build_schema_format(), model="other")
    assert fallback.requests[-1].json["model"] == "other"
    assert [attempt.upstream for attempt in proxy.last_record.attempts] == ["primary", "fallback-1"]


def test_a_rejection_during_a_correction_keeps_the_correction(deepseek, guard):
    deepseek.enqueue_responses(mock_completion("{}"))  # The host accepts the schema once, and then rejects it.
    assert guard.post_completion(response_format=build_schema_format()).outcome == "ok"
    assert "could not be used" in deepseek.requests[-1].messages[-1]["content"]
    assert (guard.last_record.recoveries, len(guard.last_record.attempts)) == (["correct"], 2)


@both_modes
@pytest.mark.parametrize("length_policy", ["continue", "regenerate"])
def test_length_recovery_builds_on_the_adapted_request(deepseek, start_proxy, length_policy, stream):
    proxy = start_proxy(policy={"length": length_policy})
    response = proxy.post_completion(messages=[DEVELOPER, USER], token_limit=22, stream=stream)
    assert (response.outcome, response.headers[HEADER]) == ("ok", "developer_role")
    assert response.text.endswith("a thousand years.")
    assert proxy.last_record.recoveries == [length_policy]
    assert [request.messages[0]["role"] for request in deepseek.requests].count("developer") == 1


def test_a_slow_adapted_request_is_not_replaced_by_the_rejection(deepseek, start_proxy):
    proxy = start_proxy(timeouts={"hold_json_headers": 0.2})
    deepseek.enqueue_responses(respond_with('{"city": "Hangzhou"}', headers_delay=0.5))
    response = proxy.post_completion(response_format=build_schema_format())
    assert (response.status, response.text) == (200, '{"city": "Hangzhou"}')


def test_the_model_is_shown_a_messages_schema_only_where_the_host_ignores_it(deepseek, guard):
    request = build_request("messages", output_config=OUTPUT_CONFIG)
    response = post_request(guard, "messages", request)
    assert (response.outcome, response.headers[HEADER], len(deepseek.requests)) == ("ok", "output_format", 1)
    assert '"required":["city"]' in deepseek.requests[0].system_text

    guard.send_request("POST", "/v1/messages", json.dumps(request))
    assert deepseek.requests[1].json == request


def test_max_completion_tokens_is_renamed_only_on_request(deepseek, start_proxy):
    proxy = start_proxy(profiles={"renaming": {"adaptations": ["max_completion_tokens"]}})
    assert proxy.post_completion(max_completion_tokens=15).outcome == "ok"
    response = proxy.post_completion(profile="renaming", max_completion_tokens=15)
    assert (response.outcome, response.headers[HEADER]) == ("output_truncated", "max_completion_tokens")
    assert [request.max_tokens for request in deepseek.requests] == [None, 15]


def test_headers_that_precede_the_verdict_name_the_adaptations(guard):
    response = guard.post_completion(messages=[DEVELOPER, USER], stream=True, scenario="slow", token_limit=14)
    assert (response.headers["x-finish-guard-verdict"], response.headers[HEADER]) == ("pending", "developer_role")


def test_a_browser_can_read_the_header(start_proxy):
    proxy = start_proxy(auth={"origins": ["https://app.example"]})
    response = proxy.post_completion(messages=[DEVELOPER, USER], headers={"origin": "https://app.example"})
    assert HEADER in response.headers["access-control-expose-headers"]
