"""Behaviour that is specific to the FIM, Messages and Responses dialects."""

import json

import pytest

from finish_guard.models.completion import TokenUsage
from finish_guard.simulator import ToolUse, mock_completion
from tests.offline import DONE_EVENT, encode_json_event, render_chunks, validate_offline


def encode_typed_event(type_name, **payload):
    return encode_json_event({"type": type_name, **payload}, type_name)


def render_with_extra_event(dialect, extra_event):
    chunks = render_chunks(mock_completion("Hello there", reasoning="Hm"), dialect, stream=True)
    return [*chunks[:2], extra_event, *chunks[2:]]


def build_responses_body(**fields):
    return [json.dumps({"id": "r", "status": "completed", **fields}).encode()]


@pytest.mark.parametrize(
    ("dialect", "reason", "code"),
    [
        ("fim", "tool_calls", "unknown_finish_reason"),
        ("messages", "stop_sequence", "complete"),
        ("messages", "pause_turn", "complete"),
        ("messages", "refusal", "content_filter"),
        ("messages", "model_context_window_exceeded", "output_truncated"),
        ("responses", "max_messages", "unknown_finish_reason"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_finish_reason_maps_to_verdict(dialect, reason, code, stream):
    assert validate_offline(mock_completion("Hi", finish_reason=reason), dialect, stream=stream).code == code


@pytest.mark.parametrize("dialect", ["messages", "responses"])
@pytest.mark.parametrize(
    ("extra_event", "code"),
    [
        pytest.param(
            encode_typed_event("novelty", delta=7, index="x", item=[], message=3), "complete", id="unknown-type"
        ),
        pytest.param(encode_typed_event("ping"), "complete", id="ping"),
        pytest.param(b": comment\n\n" + DONE_EVENT, "complete", id="comment-and-done"),
        pytest.param(
            encode_typed_event("error", error={"type": "overloaded_error", "message": "x"}),
            "upstream_error",
            id="overloaded",
        ),
        pytest.param(encode_json_event({"error": {"message": "x"}}), "upstream_error", id="untyped-error"),
        pytest.param(encode_typed_event("error", code="aborted", message="x"), "aborted", id="aborted"),
        pytest.param(
            encode_typed_event("error", error={"type": "insufficient_system_resource"}),
            "insufficient_system_resource",
            id="insufficient-resource",
        ),
        pytest.param(b"event: error\ndata: plain words\n\n", "upstream_error", id="plain-text-error"),
        pytest.param(b"data: {oops\n\n", "malformed_response", id="invalid-json"),
        pytest.param(b"data: []\n\n", "malformed_response", id="array"),
    ],
)
def test_extra_event_gets_expected_verdict(dialect, extra_event, code):
    assert validate_offline(render_with_extra_event(dialect, extra_event), dialect, stream=True).code == code


@pytest.mark.parametrize(
    ("dialect", "extra_event"),
    [
        pytest.param("messages", encode_typed_event("content_block_delta", index=0), id="missing-delta"),
        pytest.param(
            "messages",
            encode_typed_event("content_block_delta", index=0, delta={"type": "text_delta", "text": 5}),
            id="numeric-text",
        ),
        pytest.param("messages", encode_typed_event("content_block_delta", index="x", delta={}), id="string-index"),
        pytest.param(
            "messages", encode_typed_event("content_block_start", index=0, content_block={}), id="untyped-block"
        ),
        pytest.param(
            "messages",
            encode_typed_event("content_block_delta", index=9, delta={"type": "input_json_delta", "partial_json": "{"}),
            id="unknown-index",
        ),
        pytest.param("responses", encode_typed_event("response.output_text.delta", delta=5), id="numeric-delta"),
        pytest.param("responses", encode_typed_event("response.completed"), id="missing-response"),
    ],
)
def test_malformed_known_event_is_rejected(dialect, extra_event):
    assert (
        validate_offline(render_with_extra_event(dialect, extra_event), dialect, stream=True).code
        == "malformed_response"
    )


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        pytest.param({"status": "failed", "error": {"code": "server_error"}}, "upstream_error", id="failed"),
        pytest.param({"status": "failed", "error": {"code": "aborted"}}, "aborted", id="failed-aborted"),
        pytest.param({"status": "aborted"}, "aborted", id="aborted"),
        pytest.param({"status": "cancelled"}, "unknown_finish_reason", id="cancelled"),
        pytest.param({"status": "incomplete"}, "unknown_finish_reason", id="incomplete"),
        pytest.param({"status": None}, "incomplete_response", id="null-status"),
        pytest.param(
            {"incomplete_details": {"reason": "max_output_tokens"}}, "output_truncated", id="max-output-tokens"
        ),
        pytest.param(
            {"output": [{"type": "message", "status": "incomplete"}]}, "incomplete_response", id="incomplete-item"
        ),
        pytest.param({"output": [{}]}, "malformed_response", id="untyped-item"),
        pytest.param({"output": [{"type": "web_search_call"}]}, "empty_output", id="only-search"),
        pytest.param({"output": [{"type": "image_generation_call", "result": "…"}]}, "complete", id="image"),
        pytest.param(
            {"output": [{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}]},
            "complete",
            id="refusal",
        ),
        pytest.param(
            {"output": [{"type": "local_shell_call", "call_id": "a"}]}, "invalid_tool_call", id="undeclared-shell-call"
        ),
    ],
)
def test_responses_body_gets_expected_verdict(fields, code):
    assert validate_offline(build_responses_body(**fields), "responses").code == code


def test_responses_custom_and_namespace_tools_pass():
    tools = [{"type": "custom", "name": "sh"}, {"type": "namespace", "tools": [{"type": "function", "name": "f"}]}]
    output = [
        {"type": "custom_tool_call", "call_id": "a", "name": "sh", "input": "ls"},
        {"type": "function_call", "call_id": "b", "name": "f", "arguments": "{}"},
    ]
    assert validate_offline(build_responses_body(output=output), "responses", tools=tools).code == "complete"


def test_incomplete_event_type_overrides_payload_status():
    stream = render_chunks(mock_completion("Hi"), "responses", stream=True)
    stream[-1] = stream[-1].replace(b"response.completed", b"response.incomplete")
    assert validate_offline(stream, "responses", stream=True).code == "unknown_finish_reason"


@pytest.mark.parametrize(("type_name", "code"), [("picture", "complete"), ("redacted_thinking", "empty_output")])
def test_unknown_block_type_counts_as_output(type_name, code):
    message = json.dumps({"content": [{"type": type_name}], "stop_reason": "end_turn"}).encode()
    assert validate_offline([message], "messages").code == code


@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
def test_live_tool_call_is_flushed_except_its_end(dialect):
    result = validate_offline(mock_completion("Looking.", tool_calls=[ToolUse()]), dialect, stream=True, tools=True)

    assert (result.code, b"Looking." in result.sent_bytes, b"get_weather" in result.sent_bytes) == (
        "complete",
        True,
        True,
    )
    assert b'\\"}' not in result.sent_bytes
    assert b'\\"}' in result.buffered_bytes


@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
@pytest.mark.parametrize("stream", [False, True])
def test_token_usage_is_equal_across_dialects(dialect, stream):
    tokens = validate_offline(
        mock_completion("a b", reasoning="c"), dialect, stream=stream, prompt="x" * 600
    ).completion.token_usage

    reasoning = None if dialect == "messages" else 1
    assert tokens == TokenUsage(tokens.prompt, 3, reasoning, 64, tokens.prompt - 64)
    assert 150 < tokens.prompt < 200


@pytest.mark.parametrize(
    "mock_response",
    [
        pytest.param(mock_completion("Hello there"), id="text"),
        pytest.param(mock_completion(tool_calls=[ToolUse()]), id="tool-call"),
    ],
)
@pytest.mark.parametrize("dropped_index", [0, -1])
def test_responses_deltas_must_match_final_response(mock_response, dropped_index):
    stream = render_chunks(mock_response, "responses", stream=True)
    stream.remove([event for event in stream if b'.delta"' in event][dropped_index])

    assert validate_offline(stream, "responses", stream=True, tools=True).code == "incomplete_response"


@pytest.mark.parametrize(
    ("streamed", "final"),
    [
        pytest.param(
            mock_completion(tool_calls=[ToolUse(), ToolUse(arguments="{", id="b")]),
            mock_completion(tool_calls=[ToolUse()]),
            id="second-tool-call",
        ),
        pytest.param(mock_completion("Hi", tool_calls=[ToolUse()]), mock_completion("Hi"), id="tool-call"),
        pytest.param(mock_completion("Hi"), mock_completion([""]), id="empty-text"),
        pytest.param(mock_completion("Hi", reasoning="Hm"), mock_completion(reasoning="Hm"), id="missing-text"),
    ],
)
def test_final_response_that_omits_streamed_output_is_incomplete(streamed, final):
    stream = render_chunks(streamed, "responses", stream=True)
    stream[-1] = render_chunks(final, "responses", stream=True)[-1]

    assert validate_offline(stream, "responses", stream=True, tools=True).code == "incomplete_response"


@pytest.mark.parametrize(
    "type_name", ["compaction", "fallback", "mcp_tool_listing", "container_upload", "redacted_thinking"]
)
def test_block_without_output_is_empty_output(type_name):
    def get_code(reason, *extra_blocks):
        message = {"content": [{"type": type_name}, *extra_blocks], "stop_reason": reason}
        return validate_offline([json.dumps(message).encode()], "messages").code

    assert get_code("end_turn") == "empty_output"
    assert get_code("end_turn", {"type": "text", "text": "Hi"}) == get_code("compaction") == "complete"


@pytest.mark.parametrize(
    ("type_name", "code"),
    [
        *[
            (item_type, "empty_output")
            for item_type in ("compaction", "additional_tools", "clock_call", "clock_call_output")
        ],
        ("image_generation_call", "complete"),
    ],
)
def test_item_without_output_is_empty_output(type_name, code):
    item = {"type": type_name} | ({"call_id": "a"} if "clock" in type_name else {})
    assert validate_offline([json.dumps({"status": "completed", "output": [item]}).encode()], "responses").code == code
