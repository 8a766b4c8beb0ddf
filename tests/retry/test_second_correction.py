"""A second correction replaces the first, so the model may no longer see the text that the proxy has retained."""

import pytest

from finish_guard.simulator import ToolUse, mock_completion

FIRST_TEXT = "Your refund is approved."
REWRITTEN_TEXT = "I have approved your refund."


@pytest.mark.parametrize("stream", [True, False], ids=["streaming", "non-streaming"])
@pytest.mark.parametrize(
    "second_response",
    [mock_completion(), mock_completion(tool_calls=[ToolUse(arguments='{"city": "Ha')])],
    ids=["empty", "invalid-json"],
)
@pytest.mark.parametrize(
    ("final_text", "expected_text"), [(REWRITTEN_TEXT, REWRITTEN_TEXT), ("", FIRST_TEXT)], ids=["rewritten", "omitted"]
)
def test_text_that_the_model_no_longer_sees_arrives_once(
    deepseek, guard, stream, second_response, final_text, expected_text
):
    deepseek.enqueue_responses(
        mock_completion(FIRST_TEXT, tool_calls=[ToolUse(arguments="{}")]),
        second_response,
        mock_completion(final_text, tool_calls=[ToolUse()]),
    )

    assert guard.post_completion(profile="batch", tools=True, stream=stream).text == expected_text
