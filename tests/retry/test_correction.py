"""A correction describes the violation to the model in appended messages that the client never receives."""

import json

import pytest

from finish_guard.simulator import ToolUse, mock_completion, mock_http_error
from finish_guard.simulator.request_validation import validate_request
from tests import recipe
from tests.continuation.deepseek_model import create_response_factory, create_token_factory
from tests.continuation.sdk_streams import SdkClients
from tests.harness import build_request

parametrize_dialect = pytest.mark.parametrize("dialect", recipe.DIALECTS)

CORRECTION_MARKER = b"Do not mention this note"
TOOLS = {"tools": True}
JSON = {"json_mode": True}
# The completion, the request fields, the expected prompt text, and whether the rejected message is included.
VIOLATIONS = {
    "empty": ({}, {}, "nothing more to do", False),
    "empty beside tools": ({}, TOOLS, "repeat no action", False),
    "bad JSON": ({"text": '{"city": STALE'}, JSON, "does not parse", True),
    "unknown tool": ({"tool_calls": [ToolUse("rm", '{"a": "STALE"}'), ToolUse(id="b")]}, TOOLS, "`rm`", True),
    "missing argument": ({"tool_calls": [ToolUse(arguments='{"town": "STALE"}')]}, TOOLS, "needs `city`", True),
    "broken schema": ({"tool_calls": [ToolUse(arguments='{"city": ["STALE"]}')]}, TOOLS, "schema", True),
    "open arguments": ({"tool_calls": [ToolUse(arguments='{"city": "STALE')]}, TOOLS, "not a JSON object", False),
    "long turn": ({"tool_calls": [ToolUse("rm", json.dumps({"a": "STALE" * 9000}))]}, TOOLS, "`rm`", False),
    "markup": ({"text": 'STALE <｜DSML｜invoke name="f">'}, TOOLS, "real tool call", False),
    "control token": ({"text": "<｜begin▁of▁sentence｜>"}, {}, "control tokens", False),
}


def build_thinking_disabled_fields(dialect):
    return {"reasoning": {"effort": "none"}} if dialect == "responses" else {"thinking": {"type": "disabled"}}


@parametrize_dialect
@pytest.mark.parametrize("is_thinking", [True, False], ids=["thinking", "not thinking"])
def test_correction_request_describes_violation_and_is_valid(deepseek, start_proxy, dialect, is_thinking):
    guard = start_proxy(policy={"stream": "buffered"})
    messages_field = "input" if dialect == "responses" else "messages"
    for index, (name, (completion, request_fields, expected_text, is_included)) in enumerate(VIOLATIONS.items()):
        deepseek.reset()
        deepseek.enqueue_responses(mock_completion(**completion, reasoning="Hm" if is_thinking else ""))
        response = guard.post_completion(
            dialect,
            stream=bool(index % 2),
            **request_fields,
            **{} if is_thinking else build_thinking_disabled_fields(dialect),
        )
        first, second = (request.json for request in deepseek.requests)
        added = json.dumps(second[messages_field][len(first[messages_field]) :])

        assert (name, response.body, response.headers["x-finish-guard-recovery"]) == (
            name,
            deepseek.responses[-1],
            "correct",
        )
        assert second | {messages_field: second[messages_field][: len(first[messages_field])]} == first
        assert (name, expected_text in added, "STALE" in added) == (name, True, is_included)
        assert (name, recipe.validate_request(dialect, second)) == (name, None)
        assert [attempt.step for attempt in guard.last_record.attempts] == ["first", "correct"]


@pytest.mark.parametrize(
    ("dialect", "request_fields"),
    [
        pytest.param("fim", {}, id="fim"),
        pytest.param(
            "chat",
            {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A", "prefix": True}]},
            id="chat-prefix",
        ),
        pytest.param(
            "messages",
            {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A"}]},
            id="messages-prefill",
        ),
    ],
)
def test_request_is_resampled_when_no_message_can_be_appended(deepseek, guard, dialect, request_fields):
    deepseek.enqueue_responses(mock_completion("So<｜begin▁of▁sentence｜>"), mock_completion("Good"))

    assert guard.post_completion(dialect, **request_fields).outcome == "ok"
    assert deepseek.requests[0].body == deepseek.requests[1].body
    assert guard.last_record.attempts[1].step == "resample"


def test_rejected_correction_falls_back_to_original_request(deepseek, guard):
    deepseek.enqueue_responses(mock_completion(), mock_http_error(400), mock_completion("Good"))

    assert guard.post_completion().text == "Good"
    assert [CORRECTION_MARKER in request.body for request in deepseek.requests] == [False, True, False]


def test_a_retry_keeps_the_correction_and_a_second_correction_replaces_it(deepseek, start_proxy):
    deepseek.enqueue_responses(
        mock_completion(), mock_completion(finish_reason="aborted"), mock_completion(), mock_completion("Good")
    )

    assert start_proxy(policy={"resample": 2, "attempts": 4}).post_completion().text == "Good"
    assert [request.body.count(CORRECTION_MARKER) for request in deepseek.requests] == [0, 1, 1, 1]


@parametrize_dialect
def test_invalid_tool_call_after_sent_text_is_corrected_in_continuation(deepseek, start_proxy, dialect):
    text = "Let me look up the weather for you now."
    guard = start_proxy(policy={"preamble": 0})
    deepseek.enqueue_responses(
        *(
            create_response_factory(
                create_token_factory(text, trailing_tokens=recipe.tokenize_tool_call(tool_name, city="x"))
            )
            for tool_name in ("rm", "get_weather")
        )
    )
    response = SdkClients(guard.url + "/p/agent").assemble_stream(dialect, build_request(dialect, tools=True))

    assert (response.text, response.tool_calls, response.recovery_info["recovery"]) == (
        text,
        [("get_weather", {"city": "x"})],
        ["correct"],
    )
    assert CORRECTION_MARKER in deepseek.requests[1].body


@parametrize_dialect
def test_correction_after_sent_text_may_contain_only_tool_call(deepseek, guard, dialect):
    invalid_tokens = [
        *recipe.tokenize_reasoning("Hm."),
        *recipe.tokenize_text("Let me look it up."),
        *recipe.tokenize_tool_call("rm", city="x"),
    ]
    deepseek.enqueue_responses(
        create_response_factory(invalid_tokens),
        create_response_factory(
            [*recipe.tokenize_reasoning("Oh."), *recipe.tokenize_tool_call("get_weather", city="x")]
        ),
    )
    response = SdkClients(guard.url + "/p/chat").assemble_stream(dialect, build_request(dialect, tools=True))

    assert (response.text, response.tool_calls) == ("Let me look it up.", [("get_weather", {"city": "x"})])


def test_null_tool_calls_in_history_allow_prefix_continuation(deepseek, guard):
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello", "tool_calls": None}]
    guard.post_completion(
        messages=[*history, {"role": "user", "content": "More"}],
        token_limit=100,
        scenario="length,ok",
        profile="continue",
    )

    assert deepseek.requests[1].json["messages"][-1].get("prefix") is True


MARKUP = '<｜DSML｜invoke name="get_weather">'


def get_added_text(deepseek):
    first, second = deepseek.requests
    return json.dumps(second.messages[len(first.messages) :])


@parametrize_dialect
@pytest.mark.parametrize(
    "completion",
    [
        mock_completion(MARKUP),
        mock_completion(tool_calls=[ToolUse()]),
        mock_completion(tool_calls=[ToolUse("rm")]),
        mock_completion(tool_calls=[ToolUse(arguments="{}")]),
    ],
    ids=["markup", "valid call", "unknown tool", "missing argument"],
)
def test_correction_requests_text_when_tool_choice_is_none(deepseek, guard, dialect, completion):
    deepseek.enqueue_responses(completion, mock_completion("Sunny."))
    tool_choice = {"type": "none"} if dialect == "messages" else "none"

    assert guard.post_completion(dialect, tools=True, tool_choice=tool_choice).outcome == "ok"
    added_text = get_added_text(deepseek)
    assert CORRECTION_MARKER.decode() in added_text
    assert not any(phrase in added_text for phrase in ("real tool call", "exact name", "also needs"))


def test_correction_names_the_allowed_tools(deepseek, guard):
    tools = [{"type": "function", "function": {"name": name}} for name in ("get_weather", "send_email")]
    tool_choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[:1]}}
    deepseek.enqueue_responses(mock_completion(tool_calls=[ToolUse("send_email")]), mock_completion("Sunny."))

    assert guard.post_completion(tools=tools, tool_choice=tool_choice).text == "Sunny."
    assert "can be called in this reply: `get_weather`." in get_added_text(deepseek)


def test_finish_reason_without_tool_call_is_resampled(deepseek, guard):
    deepseek.enqueue_responses(mock_completion("Done.", finish_reason="tool_calls"), mock_completion("Done."))

    assert guard.post_completion(tools=True).text == "Done."
    assert deepseek.requests[0].body == deepseek.requests[1].body


@parametrize_dialect
def test_blank_output_in_json_mode_gets_the_json_correction(deepseek, guard, dialect):
    deepseek.enqueue_responses(mock_completion("  \n"), mock_completion("{}"))

    assert guard.post_completion(dialect, json_mode=True).outcome == "ok"
    added_text = get_added_text(deepseek)
    assert ("valid JSON" in added_text, "nothing more to do" in added_text) == (True, False)


@parametrize_dialect
@pytest.mark.parametrize("tool", ["deepseek_read_url", "deepseek_web_search"])
def test_request_with_web_tools_is_resampled_without_a_correction(deepseek, guard, dialect, tool):
    deepseek.enqueue_responses(mock_completion(), mock_completion("Good"))

    assert guard.post_completion(dialect, tools=[{"type": tool, "name": tool}]).outcome == "ok"
    assert deepseek.requests[0].body == deepseek.requests[1].body


@parametrize_dialect
def test_read_url_request_gets_no_follow_up_message(deepseek, guard, dialect):
    deepseek.enqueue_responses(
        mock_completion("Let me read the page", finish_reason="length", completion_tokens=100), mock_completion("Good")
    )
    tools = [{"type": "deepseek_read_url", "name": "deepseek_read_url"}]

    assert guard.post_completion(dialect, tools=tools, token_limit=100, profile="batch").body == deepseek.responses[1]
    assert deepseek.requests[0].messages == deepseek.requests[1].messages


@parametrize_dialect
def test_correction_of_tool_call_without_reasoning_is_accepted_in_thinking_mode(deepseek, guard, dialect):
    deepseek.enqueue_responses(mock_completion(tool_calls=[ToolUse("rm")]))

    assert guard.post_completion(dialect, tools=True).outcome == "ok"
    assert b'"rm"' in deepseek.requests[1].body
    assert validate_request(deepseek.requests[1]) is None
