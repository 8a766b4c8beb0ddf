"""A suspected completion gets one resample of the unedited request and no correction. Then it is delivered."""

import json

import pytest

from finish_guard.settings.profiles import BUILT_IN_PROFILES
from finish_guard.simulator import ToolUse, mock_completion, mock_http_error, mock_raw_response
from tests.offline import build_chat_body

TEXT = 'I have not run it yet. This is the call:\nget_weather({"city": "Hangzhou"})'
SUSPECTED = mock_completion(TEXT)
FAILED_RESAMPLES = {
    "unknown tool": mock_completion(tool_calls=[ToolUse("rm")]),
    "invalid arguments": mock_completion(tool_calls=[ToolUse(arguments='{"ci')]),
    "empty": mock_completion(),
    "truncated": mock_completion("The West Lake", finish_reason="length", completion_tokens=100),
    "filtered": mock_completion("No", finish_reason="content_filter"),
    "aborted": mock_completion(finish_reason="aborted"),
    "HTTP 400": mock_http_error(400),
    "HTTP 503": mock_http_error(503),
}


@pytest.mark.parametrize("profile", [None, *BUILT_IN_PROFILES])
def test_recurring_suspicion_is_delivered_after_one_unedited_resample(deepseek, guard, profile):
    deepseek.default_response = SUSPECTED
    response = guard.post_completion(tools=True, profile=profile)

    first, second = deepseek.requests
    assert (response.body, response.headers["x-finish-guard-verdict"]) == (deepseek.responses[0], "allowed")
    assert first.body == second.body


@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
@pytest.mark.parametrize("stream", [False, True], ids=["body", "stream"])
def test_valid_resample_replaces_suspected_completion(deepseek, guard, dialect, stream):
    deepseek.enqueue_responses(SUSPECTED, mock_completion(tool_calls=[ToolUse()]))
    response = guard.post_completion(dialect, tools=True, stream=stream, profile="buffered")

    assert (response.body, guard.last_record.verdict) == (deepseek.responses[1], "complete")


@pytest.mark.parametrize("resample", FAILED_RESAMPLES.values(), ids=FAILED_RESAMPLES)
@pytest.mark.parametrize("profile", ["batch", "claude-code"])
def test_suspected_completion_is_delivered_when_resample_fails(deepseek, guard, resample, profile):
    deepseek.enqueue_responses(mock_completion(TEXT, reasoning="Hm."), resample)
    response = guard.post_completion(tools=True, stream=True, token_limit=100, profile=profile)

    assert (response.outcome, response.text, guard.last_record.verdict) == ("ok", TEXT, "allowed")
    assert (len(deepseek.requests), b"tool_calls" in response.body) == (2, False)


def test_suspicion_after_text_was_sent_is_delivered_without_resample(deepseek, guard):
    deepseek.enqueue_responses(SUSPECTED)
    response = guard.post_completion(tools=True, stream=True, profile="chat")

    assert (response.text, guard.last_record.verdict, len(deepseek.requests)) == (TEXT, "allowed", 1)


def test_suspicion_in_continued_text_is_delivered_without_resample(deepseek, guard):
    deepseek.enqueue_responses(mock_completion(TEXT[:22], finish_reason="length", completion_tokens=100), SUSPECTED)
    response = guard.post_completion(tools=True, token_limit=100, profile="batch")

    assert (response.text, guard.last_record.verdict, len(deepseek.requests)) == (TEXT, "allowed", 2)


def test_suspicion_in_one_of_several_choices_is_delivered(deepseek, guard):
    response_body = json.loads(build_chat_body(("stop", {"content": "Sunny."}), ("stop", {"content": TEXT}))[0])
    response_body["choices"][1]["index"] = 1
    deepseek.default_response = mock_raw_response(json.dumps(response_body).encode())
    response = guard.post_completion(tools=True, n=2)

    assert (json.loads(response.body), guard.last_record.verdict, len(deepseek.requests)) == (
        response_body,
        "allowed",
        2,
    )


def test_suspicion_is_not_resampled_when_resample_is_zero(deepseek, start_proxy):
    deepseek.enqueue_responses(SUSPECTED)

    assert (start_proxy(policy={"resample": 0}).post_completion(tools=True).text, len(deepseek.requests)) == (TEXT, 1)


def test_resample_after_correction_sends_unedited_request(deepseek, guard):
    deepseek.enqueue_responses(mock_completion(tool_calls=[ToolUse("rm")]), SUSPECTED, SUSPECTED)

    assert guard.post_completion(tools=True, profile="batch").text == TEXT
    first, second, third = (request.body for request in deepseek.requests)
    assert first == third != second


def test_empty_hand_over_rejects_suspicion_after_one_resample(deepseek, start_proxy):
    deepseek.default_response = SUSPECTED
    response = start_proxy(policy={"hand_over": []}).post_completion(tools=True, profile="batch")

    first, second = deepseek.requests
    assert (response.status, response.outcome, first.body) == (422, "invalid_tool_call", second.body)
