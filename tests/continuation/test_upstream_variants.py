"""A completion that passes validation also passes when merged, for any upstream's stream format."""

import json

import pytest

from finish_guard.simulator import ToolUse, mock_completion, mock_raw_response
from tests.offline import DONE_EVENT, build_chat_chunk, encode_json_event, render_chunks

DROPPED_IN_REASONING = mock_completion(reasoning=["Hm"], finish_reason="drop")
TOOL_CALLS = [ToolUse(arguments='{"city":"Oslo"}', id="first"), ToolUse(arguments='{"city":"Rome"}', id="second")]


def mock_with_final_output(mock_response, transform, **request):
    *events, last = render_chunks(mock_response, "responses", stream=True, **request)
    final = json.loads(last.partition(b"data: ")[2])
    final["response"]["output"] = transform(final["response"]["output"])
    return mock_raw_response(*events, encode_json_event(final, final["type"]))


@pytest.mark.parametrize("second_reason", ["stop", "finished"])
def test_second_successful_finish_reason_is_omitted(deepseek, start_proxy, second_reason):
    tool_call = {"index": 0, "id": "a", "function": {"name": "get_weather", "arguments": '{"city":"Oslo"}'}}
    deepseek.enqueue_responses(
        DROPPED_IN_REASONING,
        mock_raw_response(
            build_chat_chunk("tool_calls", tool_calls=[tool_call]), build_chat_chunk(second_reason), DONE_EVENT
        ),
    )
    response = start_proxy(upstream={"accept_reasons": ["finished"]}).post_completion(stream=True, tools=True)

    assert response.outcome == "ok"
    assert [reason for event in response.events if (reason := event["choices"][0]["finish_reason"])] == ["tool_calls"]


def test_truncation_in_second_finish_reason_is_reported(deepseek, guard):
    deepseek.enqueue_responses(
        DROPPED_IN_REASONING,
        mock_raw_response(build_chat_chunk("stop", content="West"), build_chat_chunk("length"), DONE_EVENT),
    )

    assert guard.post_completion(stream=True, profile="allow-length").outcome == "malformed_response"


def test_tool_input_may_be_complete_in_start_event(deepseek, guard):
    events = render_chunks(mock_completion(tool_calls=TOOL_CALLS[:1]), "messages", stream=True, tools=True)
    spaced = rb'"input": {"city": "Malm\u00f6"}'
    deepseek.enqueue_responses(
        DROPPED_IN_REASONING,
        mock_raw_response(*(event.replace(b'"input":{}', spaced) for event in events if b"partial" not in event)),
    )
    response = guard.post_completion("messages", stream=True, tools=True)

    assert response.outcome == "ok"
    assert [event["content_block"].get("input") for event in response.events if "content_block" in event] == [
        None,
        {"city": "Malmö"},
    ]


@pytest.mark.parametrize(
    "transform",
    [
        lambda output: output[::-1],
        lambda output: [item | {"id": "new-" + item["id"]} for item in output],
        lambda output: [item | {"id": "new-" + item["id"]} for item in output[1:]],
        lambda output: [item | {"id": None} for item in output],
    ],
    ids=["reordered", "new ids", "new ids and no reasoning", "no ids"],
)
def test_final_response_may_reorder_or_rename_items(deepseek, guard, transform):
    deepseek.enqueue_responses(
        DROPPED_IN_REASONING,
        mock_with_final_output(mock_completion(reasoning=["Ah"], tool_calls=TOOL_CALLS), transform, tools=True),
    )
    response = guard.post_completion("responses", stream=True, tools=True)

    assert response.outcome == "ok"
    assert [item.get("call_id") for item in response.events[-1]["response"]["output"]] == [None, "first", "second"]


def test_final_response_may_trim_text(deepseek, guard):
    def trim_text(output):
        output[0]["content"][0]["text"] = "The West Lake lies here."
        return output

    continuation = mock_with_final_output(mock_completion(["The West Lake", " lies here.", "\n"]), trim_text)
    deepseek.enqueue_responses(mock_completion("The West Lake", finish_reason="drop"), continuation)
    response = guard.post_completion("responses", stream=True, profile="resume")

    assert response.outcome == "ok"
    assert response.events[-1]["response"]["output"][0]["content"][0]["text"] == "The West Lake lies here.\n"
