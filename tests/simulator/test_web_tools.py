"""The simulator's web tools, against the shapes in DeepSeek's guide."""

import json

import pytest

from finish_guard.simulator import WebToolCall, WebToolStep, mock_completion, request_validation, scenarios
from finish_guard.simulator.recorded_request import RecordedRequest
from finish_guard.simulator.wire import render_response
from tests.harness import DIALECT_PATHS, build_request

DIALECTS = ["chat", "messages", "responses"]
SEARCH_TOOLS = [{"type": "deepseek_web_search", "name": "deepseek_web_search"}]
STEPS = [
    WebToolStep(["Search", " first."]),
    WebToolStep(
        ["Open", " both."],
        [WebToolCall("open_page", "https://example.com/a"), WebToolCall("read_link", "https://example.com/b")],
    ),
]
SEARCH_RESPONSE = mock_completion(
    ["湖", " 🌊", " is", " deep", "."],
    reasoning=["Enough."],
    steps=STEPS,
    citations={2: "https://example.com/a", 4: "https://example.com/b"},
    prompt_tokens=100,
    cached_tokens=60,
    safety_tokens=7,
)


def build_recorded_request(dialect, **request):
    return RecordedRequest("POST", DIALECT_PATHS[dialect], {}, json.dumps(build_request(dialect, **request)).encode())


def render_body(mock_response, dialect):
    return json.loads(render_response(mock_response, build_recorded_request(dialect))[0])


def render_events(mock_response, dialect):
    data = [
        chunk.partition(b"data: ")[2]
        for chunk in render_response(mock_response, build_recorded_request(dialect, stream=True))
    ]
    return [json.loads(payload) for payload in data if payload.startswith(b"{")]


def test_chat_streams_step_events_and_lists_steps_in_last_chunk():
    choices = [event["choices"][0] for event in render_events(SEARCH_RESPONSE, "chat")]
    progress = [choice["server_tool_event"] for choice in choices if "server_tool_event" in choice]
    assert [(event["step"], event["type"]) for event in progress] == [
        *[(0, "step_reasoning_done"), (0, "call_started"), (0, "call_completed")],
        *[(1, "step_reasoning_done"), (1, "call_started"), (1, "call_started")],
        *[(1, "call_completed"), (1, "call_completed")],
    ]
    last = choices[-1]["delta"]
    assert [step["reasoning_content"] for step in last["server_tool_calls"]] == ["Search first.", "Open both."]
    listed_ids = [call["id"] for step in last["server_tool_calls"] for call in step["calls"]]
    assert listed_ids == [event["call"]["id"] for event in progress if event["type"] == "call_completed"]
    spans = [
        (annotation["url_citation"]["start_index"], annotation["url_citation"]["end_index"])
        for annotation in last["annotations"]
    ]
    assert spans == [(0, 3), (3, 11)]
    assert render_body(SEARCH_RESPONSE, "chat")["choices"][0]["message"]["reasoning_content"] == "Enough."


def test_messages_orders_tool_calls_before_results_and_splits_blocks_at_citations():
    content = render_body(SEARCH_RESPONSE, "messages")["content"]
    assert [block["type"] for block in content] == [
        *["thinking", "server_tool_use", "web_search_tool_result"],
        *["thinking", "server_tool_use", "server_tool_use", "web_fetch_tool_result", "web_fetch_tool_result"],
        *["thinking", "text", "text", "text"],
    ]
    assert [block["citations"][0]["cited_text"] for block in content if "citations" in block] == ["湖 🌊", " is deep"]
    events = render_events(SEARCH_RESPONSE, "messages")
    started = [event["content_block"]["type"] for event in events if event["type"] == "content_block_start"]
    assert started == [block["type"] for block in content]
    assert [event["index"] for event in events if event["type"] == "content_block_stop"] == list(range(len(content)))


def test_responses_adds_all_tool_calls_of_step_before_completing_them():
    events = render_events(SEARCH_RESPONSE, "responses")
    items = [(event["type"].split(".")[-1], event["output_index"]) for event in events if "item" in event]
    assert items[6:10] == [("added", 3), ("added", 4), ("done", 3), ("done", 4)]
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    assert [event["annotation"] for event in events if "annotation" in event] == output[-1]["content"][0]["annotations"]


def test_usage_sums_steps_and_safety_tokens():
    chat, messages, responses = (render_body(SEARCH_RESPONSE, dialect)["usage"] for dialect in DIALECTS)
    assert (chat["prompt_tokens"], chat["prompt_cache_hit_tokens"], chat["completion_tokens"]) == (300, 180, 20)
    assert (messages["input_tokens"], messages["cache_read_input_tokens"], messages["output_tokens"]) == (120, 180, 20)
    assert responses["output_tokens_details"] == {"reasoning_tokens": 5, "safety_tokens": 7}
    assert chat["server_tool_use"] == {"tool_search": 1, "tool_fetch": 2, "tool_image_search": 0}
    assert render_events(SEARCH_RESPONSE, "messages")[0]["message"]["usage"]["input_tokens"] == 40


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(("finish_reason", "has_failed"), [("drop", False), ("aborted", True)])
def test_running_tool_call_fails_only_with_finish_reason(dialect, finish_reason, has_failed):
    sent = json.dumps(
        render_events(
            mock_completion(
                steps=[WebToolStep(tool_calls=[WebToolCall(has_result=False)])], finish_reason=finish_reason
            ),
            dialect,
        )
    )
    assert "srvtoolu_" in sent
    assert ("unavailable" in sent) == has_failed


@pytest.mark.parametrize("dialect", DIALECTS)
def test_failure_after_any_event_reports_usage(dialect):
    *before, last = render_events(
        mock_completion("One two three", steps=STEPS, finish_reason="failure", max_events=4), dialect
    )
    last = last.get("response", last)
    assert len(before) == 4
    assert last["error"]["message"]
    assert last["usage"]


@pytest.mark.parametrize("dialect", ["chat", "messages"])
def test_completion_with_web_tools_cannot_be_continued(dialect):
    reply = render_body(SEARCH_RESPONSE, dialect)
    message = (
        reply["choices"][0]["message"] if dialect == "chat" else {"role": "assistant", "content": reply["content"]}
    )
    assert "web tool" in request_validation.validate_request(
        build_recorded_request(dialect, messages=[{"role": "user", "content": "Hi"}, message])
    )


@pytest.mark.parametrize("dialect", DIALECTS)
def test_valid_response_searches_and_cites_when_allowed(dialect):
    mock_response = scenarios.build_valid_response(build_recorded_request(dialect, tools=SEARCH_TOOLS))
    assert (len(mock_response.steps), len(mock_response.citations), list(mock_response.tool_calls)) == (1, 1, [])
    assert not scenarios.build_valid_response(
        build_recorded_request(dialect, tools=SEARCH_TOOLS, tool_choice="none")
    ).steps
