"""A stream's headers can say only `pending`, so the terminal event of an allowed stream has the verdict."""

import json

import pytest

from finish_guard.continuation.annotation import annotate_terminal_event
from finish_guard.dialects import DIALECTS
from finish_guard.simulator import ToolUse, mock_completion


def get_annotations(response):
    objects = [event.get("response", event) for event in response.events]
    return [terminal["finish_guard"] for terminal in objects if "finish_guard" in terminal]


@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
def test_handed_over_stream_reports_verdict_and_cause(deepseek, guard, dialect):
    deepseek.default_response = mock_completion("Wait.", reasoning="Hm.", tool_calls=[ToolUse("rm")])
    [annotation] = get_annotations(guard.post_completion(dialect, stream=True, tools=True))

    assert annotation["verdict"] == "allowed"
    assert annotation["cause"] == "unknown_tool"


@pytest.mark.parametrize("dialect", DIALECTS)
def test_allowed_truncation_changes_only_terminal_event(deepseek, guard, dialect):
    deepseek.enqueue_responses(mock_completion("One two three", finish_reason="length", completion_tokens=100))
    response = guard.post_completion(dialect, stream=True, token_limit=100, profile="allow-length")
    annotation = {"verdict": "allowed", "code": "output_truncated", "cause": "max_tokens"}
    added = b',"finish_guard":' + json.dumps(annotation, separators=(",", ":")).encode()

    assert get_annotations(response) == [annotation]
    assert response.body.replace(added, b"") == deepseek.responses[0]


@pytest.mark.parametrize(
    "stream",
    [
        pytest.param(b'data: {"choices":[]}\n\n: ping\n\ndata: %b\n\ndata: [DONE]\n\n', id="lf"),
        pytest.param(b'data: {"choices":[]}\r\n\r\nid: 2\r\ndata: %b\r\n\r\ndata: [DONE]\r\n\r\n', id="crlf"),
        pytest.param(b"data: %b", id="no-final-blank-line"),
    ],
)
@pytest.mark.parametrize("block_size", [1, 7, 1000])
def test_annotation_does_not_depend_on_block_boundaries(stream, block_size):
    original = stream % b'{"choices":[{"finish_reason":"stop"}]}'
    blocks = [original[offset : offset + block_size] for offset in range(0, len(original), block_size)]
    annotated = b"".join(annotate_terminal_event(blocks, DIALECTS["chat"].find_terminal_object, {"a": 1}))

    assert annotated == stream % b'{"choices":[{"finish_reason":"stop"}],"finish_guard":{"a":1}}'
