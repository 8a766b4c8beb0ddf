"""Minimized regression tests for failures that the fuzzers found."""

import pytest

from finish_guard.simulator import mock_completion, mock_raw_response
from tests.offline import build_chat_chunk, encode_json_event, render_chunks

NOT_UTF8 = b"\xc5"


def test_invalid_escape_is_not_treated_as_lone_surrogate(deepseek, start_proxy):
    deepseek.enqueue_responses(mock_completion(r'{"city": "\ud8zz"}'))
    guard = start_proxy(policy={"resample": 0})

    assert guard.post_completion(json_mode=True).outcome == "invalid_json"
    assert guard.send_request("POST", "/chat/completions", rb'{"model": "\ud8zz"}').outcome == "invalid_request"


@pytest.mark.parametrize("tool_input", [b'"%b"' % NOT_UTF8, b'{"city":"%b"}' % NOT_UTF8], ids=["string", "object"])
def test_non_utf8_tool_input_is_malformed_response(deepseek, start_proxy, tool_input):
    block = b'{"type":"tool_use","id":"a","name":"get_weather","input":%b}' % tool_input
    deepseek.enqueue_responses(mock_raw_response(b'{"content":[%b],"stop_reason":"tool_use"}' % block))

    assert start_proxy(retry={"attempts": 1}).post_completion("messages", tools=True).outcome == "malformed_response"


def render_events(dialect, *chunks, **options):
    return render_chunks(mock_completion(chunks, **options), dialect, stream=True)


def test_merged_attempt_may_close_items_at_end(deepseek, guard):
    *events, final = render_events("responses", "West Lake", reasoning=["Again"])
    reordered_events = sorted(events, key=lambda event: b".done\n" in event)
    deepseek.enqueue_responses(
        mock_completion(reasoning=["Hm"], finish_reason="drop"), mock_raw_response(*reordered_events, final)
    )
    response = guard.post_completion("responses", stream=True)

    assert response.outcome == "ok"
    assert [item["content"][0]["text"] for item in response.events[-1]["response"]["output"]] == [
        "Hm\n\nAgain",
        "West Lake",
    ]


def test_truncated_text_with_missing_delta_is_not_continued(deepseek, guard):
    truncated_events = render_events("responses", "The", " West", " Lake", finish_reason="length", completion_tokens=9)
    deepseek.enqueue_responses(
        mock_raw_response(*(event for event in truncated_events if b'"delta":" West"' not in event)),
        mock_completion("The West Lake lies here."),
    )

    assert (
        guard.post_completion("responses", stream=True, token_limit=9, profile="continue").outcome == "output_truncated"
    )


def test_merged_response_whose_items_lack_streamed_text_fails(deepseek, guard):
    continuation_events = render_events("responses", "The West Lake", " lies here.")
    mistyped = [
        event.replace(b'"message"', b'"other"') if b"output_item.done" in event else event
        for event in continuation_events
    ]
    deepseek.enqueue_responses(mock_completion("The West Lake", finish_reason="drop"), mock_raw_response(*mistyped))

    assert guard.post_completion("responses", stream=True, profile="resume").outcome != "ok"


def test_unknown_text_like_event_does_not_shift_overlap_offset(deepseek, guard):
    continuation_events = render_events("messages", "The West Lake", " lies here.")
    unknown_event = encode_json_event(
        {"type": "draft", "index": 0, "delta": {"type": "text_delta", "text": "Hm, so"}}, "draft"
    )
    deepseek.enqueue_responses(
        mock_completion("The West Lake", finish_reason="drop"),
        mock_raw_response(*continuation_events[:2], unknown_event, *continuation_events[2:]),
    )
    response = guard.post_completion("messages", stream=True, profile="resume")

    assert response.outcome == "ok"
    deltas = [event["delta"] for event in response.events if event["type"] == "content_block_delta"]
    assert "".join(delta["text"] for delta in deltas) == "The West Lake lies here."


def test_merge_that_would_lose_text_fails_without_stop_reason(deepseek, guard):
    start_event, *_, stop_reason, end = render_events("messages", "unused")
    with_text = start_event.replace(b'"content":[]', b'"content":[{"type":"text","text":"West Lake"}]')
    deepseek.enqueue_responses(
        mock_completion(reasoning=["Hm"], finish_reason="drop"), mock_raw_response(with_text, stop_reason, end)
    )
    response = guard.post_completion("messages", stream=True)

    assert response.outcome == guard.last_record.verdict == "malformed_response"
    assert b"end_turn" not in response.body


def test_merged_stream_accepts_end_marker_with_only_event_name(deepseek, guard):
    *events, _ = render_events("messages", "West Lake")
    deepseek.enqueue_responses(
        mock_completion(reasoning=["Hm"], finish_reason="drop"),
        mock_raw_response(*events, encode_json_event({"type": ""}, "message_stop")),
    )

    assert guard.post_completion("messages", stream=True).body.endswith(
        b'event: message_stop\ndata: {"type":"message_stop"}\n\n'
    )


def test_merged_stream_drops_events_after_terminal_event(deepseek, guard):
    events = render_events("responses", "West Lake")
    deepseek.enqueue_responses(
        mock_completion(reasoning=["Hm"], finish_reason="drop"), mock_raw_response(b"".join([*events, events[-1]]))
    )
    response = guard.post_completion("responses", stream=True)

    assert response.outcome == "ok"
    assert [event["type"] for event in response.events].count("response.completed") == 1


def test_merged_stream_sends_no_start_event_after_output(deepseek, guard):
    without_opening = render_events("responses", reasoning=["Hm"], finish_reason="drop")[2:]
    deepseek.enqueue_responses(mock_raw_response(*without_opening), mock_completion("West Lake"))
    response = guard.post_completion("responses", stream=True)

    assert (response.outcome, response.events[-1]["type"]) == ("ok", "response.completed")
    assert b"response.created" not in response.body


def test_lone_surrogate_field_name_is_forwarded_but_cannot_be_regenerated(deepseek, guard):
    request = rb'{"model": "deepseek-flash", "messages": [{"role": "user", "content": "Hi"}], "\ud83d": 1}'
    deepseek.enqueue_responses(
        mock_completion("West Lake"), mock_completion("West", finish_reason="length", completion_tokens=4096)
    )

    assert guard.send_request("POST", "/chat/completions", request).outcome == "ok"
    assert guard.send_request("POST", "/p/regenerate/chat/completions", request).outcome == "invalid_request"


def test_sent_reasoning_with_second_choice_is_not_recovered(deepseek, guard):
    reasoning_chunks = [build_chat_chunk(index=index, reasoning_content="Hm") for index in (0, 1, 0)]
    deepseek.enqueue_responses(mock_raw_response(*reasoning_chunks), mock_completion("West Lake"))

    assert guard.post_completion(stream=True).outcome == "incomplete_response"
