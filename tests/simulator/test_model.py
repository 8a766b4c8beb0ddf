"""The simulated model repeats its task after a correction."""

import json

import pytest

from finish_guard.simulator import scenarios
from finish_guard.simulator.recorded_request import RecordedRequest

CORRECTION = "That was wrong. Do not mention this note."
USER_MESSAGE = {"role": "user", "content": "Weather?"}
TOOL_CALL_MESSAGE = {"role": "assistant", "tool_calls": [{"id": "1"}, {"id": "2"}]}


def build_tool_results(*contents):
    return [
        {"role": "tool", "tool_call_id": str(index), "content": content} for index, content in enumerate(contents, 1)
    ]


@pytest.mark.parametrize(
    ("messages", "expects_tool_call"),
    [
        pytest.param([TOOL_CALL_MESSAGE, *build_tool_results("Sunny", "Sunny")], False, id="results"),
        pytest.param([TOOL_CALL_MESSAGE, *build_tool_results("Not run", CORRECTION)], True, id="corrected-result"),
        pytest.param([{"role": "user", "content": CORRECTION}], True, id="correction-only"),
        pytest.param(
            [TOOL_CALL_MESSAGE, *build_tool_results("Sunny", "Sunny"), {"role": "user", "content": CORRECTION}],
            False,
            id="results-then-correction",
        ),
        pytest.param(
            [
                TOOL_CALL_MESSAGE,
                *build_tool_results("Sunny", "Sunny"),
                TOOL_CALL_MESSAGE,
                *build_tool_results(CORRECTION, CORRECTION),
                {"role": "user", "content": CORRECTION},
            ],
            False,
            id="second-round-corrected",
        ),
    ],
)
def test_correction_does_not_change_whether_tool_call_is_expected(messages, expects_tool_call):
    body = {"messages": [USER_MESSAGE, *messages], "tools": [{"type": "function", "function": {"name": "get_weather"}}]}
    mock_response = scenarios.build_valid_response(
        RecordedRequest("POST", "/chat/completions", {}, json.dumps(body).encode())
    )
    assert bool(mock_response.tool_calls) == expects_tool_call
