"""Text that precedes a rejected tool call reaches the client exactly once after the correction."""

import pytest

from finish_guard.simulator import ToolUse, mock_completion
from tests import recipe
from tests.continuation.sdk_streams import SdkClients
from tests.harness import build_request

TEXT = "Your refund is approved."
VALID_CALL = ToolUse(id="call_valid")
EXPECTED_CALLS = [("get_weather", {"city": "Hangzhou"})]

parametrize_dialect = pytest.mark.parametrize("dialect", recipe.DIALECTS)


def fetch_completion(guard, dialect, stream, prefix=""):
    sdks = SdkClients(guard.url + prefix)
    request = build_request(dialect, tools=True)
    return sdks.assemble_stream(dialect, request) if stream else sdks.create_completion(dialect, request)


@parametrize_dialect
@pytest.mark.parametrize("stream", [True, False], ids=["streaming", "non-streaming"])
@pytest.mark.parametrize("reasoning", ["", "Hm."], ids=["no-reasoning", "reasoning"])
@pytest.mark.parametrize(
    ("arguments", "corrected_text", "expected_text"),
    [
        pytest.param("{}", "", TEXT, id="missing-argument-then-only-the-call"),
        pytest.param("{}", TEXT, TEXT, id="missing-argument-then-the-same-text"),
        pytest.param("{}", "One moment.", f"{TEXT}\n\nOne moment.", id="missing-argument-then-further-text"),
        pytest.param('{"city": "Ha', "", TEXT, id="invalid-json-then-only-the-call"),
        pytest.param('{"city": "Ha', "Approved.", "Approved.", id="invalid-json-then-rewritten-text"),
    ],
)
def test_text_before_corrected_tool_call_arrives_once(
    deepseek, guard, dialect, stream, reasoning, arguments, corrected_text, expected_text
):
    deepseek.enqueue_responses(
        mock_completion(TEXT, reasoning=reasoning, tool_calls=[ToolUse(arguments=arguments)]),
        mock_completion(corrected_text, reasoning=reasoning, tool_calls=[VALID_CALL]),
    )
    response = fetch_completion(guard, dialect, stream)

    assert response.text == expected_text
    assert response.tool_calls == EXPECTED_CALLS


@parametrize_dialect
@pytest.mark.parametrize("stream", [True, False], ids=["streaming", "non-streaming"])
def test_text_is_retained_across_two_corrections_and_an_interruption(deepseek, guard, dialect, stream):
    invalid_call = ToolUse(arguments="{}")
    deepseek.enqueue_responses(
        mock_completion(TEXT, tool_calls=[invalid_call]),
        mock_completion(tool_calls=[invalid_call]),
        mock_completion(finish_reason="aborted"),
        mock_completion(tool_calls=[VALID_CALL]),
    )
    response = fetch_completion(guard, dialect, stream, "/p/batch")

    assert response.text == TEXT
    assert response.tool_calls == EXPECTED_CALLS


@parametrize_dialect
@pytest.mark.parametrize("stream", [True, False], ids=["streaming", "non-streaming"])
def test_text_is_retained_when_the_repeated_violation_is_handed_over(deepseek, guard, dialect, stream):
    deepseek.enqueue_responses(
        mock_completion(TEXT, tool_calls=[ToolUse("refund")]), mock_completion(tool_calls=[ToolUse("refund")])
    )

    assert fetch_completion(guard, dialect, stream).text == TEXT


def test_streamed_message_before_corrected_tool_call_stays_commentary(deepseek, guard):
    deepseek.enqueue_responses(
        mock_completion(TEXT, tool_calls=[ToolUse(arguments="{}")]), mock_completion(tool_calls=[VALID_CALL])
    )
    final_response = guard.post_completion("responses", stream=True, tools=True).events[-1]["response"]

    assert [item["phase"] for item in final_response["output"] if item["type"] == "message"] == ["commentary"]


@parametrize_dialect
def test_correction_that_is_interrupted_after_streamed_reasoning_is_retried(deepseek, guard, dialect):
    deepseek.enqueue_responses(
        mock_completion(TEXT, reasoning="Hm.", tool_calls=[ToolUse(arguments="{}")]),
        mock_completion(reasoning="So.", tool_calls=[ToolUse(arguments='{"ci')], finish_reason="aborted"),
        mock_completion(reasoning="Ah.", tool_calls=[VALID_CALL]),
    )
    response = fetch_completion(guard, dialect, stream=True)

    assert response.text == TEXT
    assert response.tool_calls == EXPECTED_CALLS
