"""Chat `content` as a list of typed parts."""

import json

import pytest

from finish_guard.simulator import mock_raw_response
from tests.offline import DONE_EVENT, build_chat_body, build_chat_chunk, validate_offline
from tests.validation.all_dialects import format_verdict

SSE_HEADERS = {"content-type": "text/event-stream"}
JSON_HEADERS = {"content-type": "application/json"}


def build_text(text):
    return {"type": "text", "text": text}


def build_thinking(text):
    return {"type": "thinking", "thinking": [build_text(text)]}


def build_response(parts, stream, finish_reason="stop"):
    if stream:
        return [*(build_chat_chunk(content=[part]) for part in parts), build_chat_chunk(finish_reason), DONE_EVENT]
    return build_chat_body((finish_reason, {"role": "assistant", "content": parts}))


def collect_text(response):
    """Concatenates the text of a chat response, whose `content` can be a string or a list of parts."""
    if response.events:
        messages = [choice["delta"] for event in response.events for choice in event.get("choices", ())]
    else:
        messages = [json.loads(response.body)["choices"][0]["message"]]
    contents = [message.get("content") or "" for message in messages]
    parts = [part for content in contents for part in ([build_text(content)] if isinstance(content, str) else content)]
    return "".join(part["text"] for part in parts if part["type"] == "text")


@pytest.mark.parametrize("stream", [False, True])
def test_content_parts_arrive_byte_for_byte(deepseek, guard, stream):
    chunks = build_response([build_thinking("Hm."), build_text("Eight "), build_text("legs.")], stream)
    deepseek.enqueue_responses(mock_raw_response(*chunks, headers=SSE_HEADERS if stream else JSON_HEADERS))
    response = guard.post_completion(stream=stream)

    assert (response.status, response.body) == (200, b"".join(chunks))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("parts", "json_mode", "expected"),
    [
        pytest.param([build_thinking("Hm"), build_text('{"a":'), build_text("1}")], True, "complete", id="json"),
        pytest.param([build_thinking("{}"), build_text('{"a":')], True, "invalid_json", id="invalid-json"),
        pytest.param([build_thinking("Hm")], False, "empty_output", id="only-thinking"),
        pytest.param([{"type": "thinking", "thinking": "Hm"}], False, "empty_output", id="only-thinking-string"),
        pytest.param([], False, "empty_output", id="no-parts"),
        pytest.param([{"type": "reference", "reference_ids": [1]}], False, "empty_output", id="only-reference"),
        pytest.param([{"type": "refusal", "refusal": "No."}], False, "complete", id="refusal"),
        pytest.param([{"type": "image_url", "image_url": {}}], False, "complete", id="image"),
        pytest.param([build_text(7)], False, "malformed_response", id="text-is-a-number"),
        pytest.param(["Eight."], False, "malformed_response", id="part-is-a-string"),
    ],
)
def test_content_parts_are_validated_by_their_text(parts, json_mode, expected, stream):
    assert validate_offline(build_response(parts, stream), stream=stream, json_mode=json_mode).code == expected


@pytest.mark.parametrize("stream", [False, True])
def test_truncation_in_thinking_parts_has_cause_reasoning(stream):
    chunks = build_response([build_thinking("Let me count")], stream, "length")

    assert format_verdict(validate_offline(chunks, stream=stream).verdict) == "output_truncated/reasoning"


@pytest.mark.parametrize("stream", [False, True])
def test_continuation_of_content_parts_is_exact(deepseek, guard, stream):
    first_text = ["A spider ", "has eight ", "legs, ", "and an insect"]
    full_text = "".join(first_text) + " has six."
    headers = SSE_HEADERS if stream else JSON_HEADERS
    truncated = build_response([build_thinking("Hm."), *map(build_text, first_text)], stream, "length")
    deepseek.enqueue_responses(mock_raw_response(*truncated, headers=headers))
    deepseek.default_response = mock_raw_response(
        *build_response([build_thinking("Go on."), build_text(full_text)], stream), headers=headers
    )
    response = guard.post_completion(stream=stream, profile="continue")

    assert len(deepseek.requests) > 1
    assert (response.error, collect_text(response)) == (None, full_text)
    assert b"Hm." in response.body
    assert b"Go on." not in response.body


def test_retry_after_streamed_thinking_parts_is_exact(deepseek, guard):
    interrupted = build_response([build_thinking(word) for word in ("Let ", "me ", "count")], True, "aborted")
    deepseek.enqueue_responses(mock_raw_response(*interrupted, headers=SSE_HEADERS))
    deepseek.default_response = mock_raw_response(
        *build_response([build_thinking("Hm."), build_text("Eight.")], True), headers=SSE_HEADERS
    )
    response = guard.post_completion(stream=True, profile="chat")

    assert len(deepseek.requests) > 1
    assert (response.error, collect_text(response)) == (None, "Eight.")
