"""`policy.required_pattern` detects a stop sequence that fired too early, which the finish reason cannot show."""

import pytest

from finish_guard.settings import SettingsError, load_settings
from finish_guard.simulator import ToolUse, mock_completion

PATTERN = r"END OF REPORT\s*\Z"
COMPLETE_TEXT = "Sales rose.\nEND OF REPORT\n"
INCOMPLETE_TEXT = "Sales rose, and"


@pytest.fixture
def guard(start_proxy):
    return start_proxy(policy={"required_pattern": PATTERN})


@pytest.mark.parametrize("stream", [True, False], ids=["streaming", "non-streaming"])
@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
def test_mismatch_is_corrected_and_only_the_matching_text_is_delivered(deepseek, guard, dialect, stream):
    deepseek.enqueue_responses(mock_completion(INCOMPLETE_TEXT), mock_completion(COMPLETE_TEXT))
    response = guard.post_completion(dialect, stream=stream)

    assert response.body == deepseek.responses[1]
    assert b"END OF REPORT" in deepseek.requests[1].body


@pytest.mark.parametrize("stream", [True, False], ids=["streaming", "non-streaming"])
def test_second_mismatch_returns_422_with_its_own_cause(deepseek, guard, stream):
    deepseek.default_response = mock_completion(INCOMPLETE_TEXT)
    response = guard.post_completion(stream=stream)

    assert response.status == 422
    assert response.error["cause"] == "required_pattern"
    assert len(deepseek.requests) == 2


def test_pattern_does_not_apply_to_a_completion_with_tool_calls(deepseek, guard):
    deepseek.enqueue_responses(mock_completion("One moment.", tool_calls=[ToolUse()]))

    assert guard.post_completion(tools=True).body == deepseek.responses[0]


@pytest.mark.parametrize(
    "text", [pytest.param("", id="empty-after-a-tool"), pytest.param('get_weather({"city": "x"})', id="suspicion")]
)
def test_text_that_does_not_match_is_never_handed_over(deepseek, guard, text):
    tool_call = {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Report."},
        {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": "a", "content": "Sunny"},
    ]
    deepseek.default_response = mock_completion(text)

    assert guard.post_completion(tools=True, messages=messages).status == 422


def test_pattern_that_exceeds_the_cpu_limit_fails_closed(deepseek, start_proxy):
    deepseek.default_response = mock_completion("a" * 60 + "!")
    response = start_proxy(policy={"required_pattern": "^(a+)+$"}).post_completion()

    assert response.error["code"] == "check_failed"


def test_invalid_pattern_is_rejected_when_the_settings_load():
    with pytest.raises(SettingsError, match=r"policy\.required_pattern.*regular expression"):
        load_settings(None, {}, {"policy.required_pattern": "END ("})
