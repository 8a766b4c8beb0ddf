"""Merging with an upstream that, like llama.cpp, closes all blocks or items only at the end of the completion."""

import pytest

from finish_guard.simulator import mock_raw_response, model
from tests.offline import encode_json_event

WORDS = ["The West Lake lies", " in the city of Hangzhou", ", China."]
TEXT = "".join(WORDS)


def encode_typed_event(event_type, **fields):
    return encode_json_event({"type": event_type, **fields}, event_type)


def build_responses_events(words, suffix):
    reasoning = {"id": "rs" + suffix, "type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]}
    message = {"id": "msg" + suffix, "type": "message", "content": [{"type": "output_text", "text": "".join(words)}]}
    return [
        encode_typed_event("response.created", response={"id": suffix, "status": "in_progress"}),
        encode_typed_event("response.output_item.added", item=reasoning | {"content": []}),
        encode_typed_event("response.reasoning_text.delta", item_id=reasoning["id"], delta="Hm"),
        encode_typed_event("response.output_item.added", item=message | {"content": []}),
        *(encode_typed_event("response.output_text.delta", item_id=message["id"], delta=word) for word in words),
        *(encode_typed_event("response.output_item.done", item=item) for item in (reasoning, message)),
        encode_typed_event(
            "response.completed", response={"id": suffix, "status": "completed", "output": [reasoning, message]}
        ),
    ]


def build_messages_events(words, suffix):
    return [
        encode_typed_event("message_start", message={"id": suffix, "content": []}),
        encode_typed_event("content_block_start", index=0, content_block={"type": "thinking", "thinking": ""}),
        encode_typed_event("content_block_delta", index=0, delta={"type": "thinking_delta", "thinking": "Hm"}),
        encode_typed_event("content_block_start", index=1, content_block={"type": "text", "text": ""}),
        *(
            encode_typed_event("content_block_delta", index=1, delta={"type": "text_delta", "text": word})
            for word in words
        ),
        *(encode_typed_event("content_block_stop", index=index) for index in (0, 1)),
        encode_typed_event("message_delta", delta={"stop_reason": "end_turn"}),
        encode_typed_event("message_stop"),
    ]


@pytest.fixture(params=[3, 4, 5, 6], ids="after {} events".format)
def merged_events(request, deepseek, guard):
    def resume_stream(dialect, build_events):
        deepseek.enqueue_responses(
            mock_raw_response(*build_events(WORDS, "1")[: request.param]),
            lambda retry_request: mock_raw_response(
                *build_events([model.get_remaining_text(TEXT, retry_request)], "2")
            ),
        )
        response = guard.post_completion(dialect, stream=True, profile="resume")
        assert response.outcome == "ok"
        return response.events

    return resume_stream


def test_every_item_is_closed_once(merged_events):
    events = merged_events("responses", build_responses_events)
    done = {event["output_index"]: event["item"] for event in events if event["type"] == "response.output_item.done"}

    assert sum(event["type"] == "response.output_item.done" for event in events) == 2
    assert events[-1]["response"]["output"] == [done[0], done[1]]
    assert done[1]["content"][0]["text"] == TEXT
    assert "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta") == TEXT


def test_every_block_is_closed_once(merged_events):
    events = merged_events("messages", build_messages_events)

    assert sorted(event["index"] for event in events if event["type"] == "content_block_stop") == [0, 1]
    assert "".join(event.get("delta", {}).get("text", "") for event in events) == TEXT
