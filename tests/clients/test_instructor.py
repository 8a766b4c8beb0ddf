"""instructor retries with the validation error in the prompt. The proxy must not prevent those retries."""

import instructor
import pydantic
import pytest
from instructor.core import InstructorRetryException

from finish_guard.simulator import ToolUse, mock_completion
from tests.clients.adapters.job import API_KEY, MODEL


class Weather(pydantic.BaseModel):
    city: str
    days: int


def mock_weather_tool_call(arguments):
    return mock_completion(tool_calls=[ToolUse("Weather", arguments)])


EXPECTED = Weather(city="Hangzhou", days=3)
VALID_COMPLETIONS = {
    "TOOLS": mock_weather_tool_call(EXPECTED.model_dump_json()),
    "JSON": mock_completion(EXPECTED.model_dump_json()),
}
REQUEST = {
    "response_model": Weather,
    "messages": [{"role": "user", "content": "The weather, please."}],
    "extra_body": {"thinking": {"type": "disabled"}},  # With thinking, a direct call rejects a named tool_choice.
}
# The proxy delivers these, so instructor validates them.
DELIVERED_VIOLATIONS = {
    "missing-argument": ("TOOLS", mock_weather_tool_call('{"city": "Hangzhou"}')),
    "wrong-type": ("TOOLS", mock_weather_tool_call('{"city": "Hangzhou", "days": "many"}')),
    "missing-key": ("JSON", mock_completion('{"city": "Hangzhou"}')),
}
# The proxy rejects these, so instructor never receives them.
REJECTED_VIOLATIONS = {
    "open-arguments": ("TOOLS", mock_weather_tool_call('{"city": "Hangzhou"')),
    "no-call": ("TOOLS", mock_completion("Rain.")),
    "not-json": ("JSON", mock_completion('{"city": Hangzhou}')),
    "empty": ("JSON", mock_completion("")),
}


def parametrize_violations(violations):
    return pytest.mark.parametrize(("mode", "violation"), violations.values(), ids=list(violations))


def create_client(url, mode):
    return instructor.from_provider(
        f"deepseek/{MODEL}", base_url=f"{url}/v1", api_key=API_KEY, mode=instructor.Mode[mode]
    )


def assert_recovers(deepseek, url, mode, *violations):
    deepseek.reset()
    deepseek.enqueue_responses(*violations, VALID_COMPLETIONS[mode])
    assert create_client(url, mode).create(**REQUEST).model_dump() == EXPECTED.model_dump()
    assert len(deepseek.requests) == len(violations) + 1


@parametrize_violations(DELIVERED_VIOLATIONS | REJECTED_VIOLATIONS)
def test_violation_is_retried_with_correction(deepseek, guard, mode, violation):
    for url in (deepseek.url, guard.url):
        assert_recovers(deepseek, url, mode, violation)
        first, second = deepseek.requests
        assert len(second.messages) > len(first.messages)


@parametrize_violations(DELIVERED_VIOLATIONS)
def test_delivered_violation_gets_as_many_retries_as_direct_request(deepseek, guard, mode, violation):
    for url in (deepseek.url, guard.url):
        assert_recovers(deepseek, url, mode, *[violation] * 3)


def test_tool_name_in_different_case_is_accepted(deepseek, guard):
    deepseek.default_response = mock_completion(tool_calls=[ToolUse("weather", EXPECTED.model_dump_json())])
    for url in (deepseek.url, guard.url):
        assert create_client(url, "TOOLS").create(**REQUEST).days == EXPECTED.days


@parametrize_violations(REJECTED_VIOLATIONS)
def test_repeated_rejected_violation_requires_higher_resample_limit(deepseek, start_proxy, mode, violation):
    with pytest.raises(InstructorRetryException, match=r"invalid_tool_call|invalid_json|empty_output"):
        assert_recovers(deepseek, start_proxy().url, mode, violation, violation)
    for url in (deepseek.url, start_proxy(policy={"resample": 3}, retry={"attempts": 4}).url):
        assert_recovers(deepseek, url, mode, *[violation] * 3)


@pytest.mark.parametrize(
    ("mode", "truncated"),
    [
        (
            "TOOLS",
            mock_completion(
                tool_calls=[ToolUse("Weather", '{"city": "Hangzhou", "days": 3')],
                finish_reason="length",
                chunk_delay=0.02,
            ),
        ),
        ("JSON", mock_completion('{"city": "Hangzhou", "days": 3', finish_reason="length", chunk_delay=0.02)),
    ],
    ids=["call", "json"],
)
def test_partial_object_truncated_after_flush_raises(deepseek, start_proxy, mode, truncated):
    deepseek.enqueue_responses(truncated)
    with pytest.raises(Exception, match="output_truncated"):
        list(create_client(start_proxy(policy={"hold": 0.01}).url, mode).create_partial(**REQUEST))
    assert len(deepseek.requests) == 1
