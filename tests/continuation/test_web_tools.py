"""Completions that used DeepSeek's web tools: a rescue keeps the steps consistent, and text is never continued."""

import json

import pytest

from finish_guard.simulator import WebToolCall, WebToolStep, mock_completion, model
from finish_guard.simulator.scenarios import TEXT
from tests.offline import render_chunks

parametrize_dialect = pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])

SEARCH_FIELDS = {"tools": [{"type": "deepseek_web_search", "name": "deepseek_web_search"}]}
OLD_URL = "https://example.com/old"
NEW_URL = "https://example.com/new"
FAILED_STEPS = [
    WebToolStep(["Old", " one."], [WebToolCall(url=OLD_URL)]),
    WebToolStep(["Old", " two."], [WebToolCall("open_page", OLD_URL)] * 2),
]
RETRY_RESPONSE = mock_completion(
    ["湖", " is", " deep"],
    reasoning=["Enough."],
    steps=[WebToolStep(["New."], [WebToolCall(url=NEW_URL)])],
    citations={3: NEW_URL},
)


def check_chat(events):
    choices = [event["choices"][0] for event in events]
    reasoning = ""
    steps = []
    started = []
    completed = []
    for choice in choices:
        reasoning += choice["delta"].get("reasoning_content") or ""
        match choice.get("server_tool_event"):
            case {"type": "step_reasoning_done", "step": number}:
                assert number == len(steps)
                steps = [*steps, reasoning]
                reasoning = ""
            case {"type": event_type, "step": number, "call": call}:
                assert number == len(steps) - 1
                (started if event_type == "call_started" else completed).append(call["id"])
    last = choices[-1]["delta"]
    assert [(step["index"], step["reasoning_content"]) for step in last["server_tool_calls"]] == list(enumerate(steps))
    assert started == completed == [call["id"] for step in last["server_tool_calls"] for call in step["calls"]]
    return len(started), [
        (annotation["url_citation"]["url"], annotation["url_citation"]["end_index"])
        for annotation in last["annotations"]
    ]


def check_messages(events):
    blocks = [event["content_block"] for event in events if event["type"] == "content_block_start"]
    for stage in ("start", "stop"):
        assert [event["index"] for event in events if event["type"] == f"content_block_{stage}"] == list(
            range(len(blocks))
        )
    calls = [block["id"] for block in blocks if block["type"] == "server_tool_use"]
    assert calls == [block["tool_use_id"] for block in blocks if block["type"].endswith("_tool_result")]
    cited = [event for event in events if event.get("delta", {}).get("type") == "citations_delta"]
    assert all(blocks[event["index"]]["type"] == "text" for event in cited)
    return len(calls), [(event["delta"]["citation"]["url"], 9) for event in cited]


def assert_responses_output(events):
    output = events[-1]["response"]["output"]
    for stage in ("added", "done"):
        items = [
            (event["output_index"], event["item"]["id"]) for event in events if event["type"].endswith(f"item.{stage}")
        ]
        assert sorted(items) == [(index, item["id"]) for index, item in enumerate(output)]
    calls = [item for item in output if item["type"] == "web_search_call"]
    assert {item["status"] for item in calls} == {"completed"}
    return len(calls), [
        (annotation["url"], annotation["end_index"]) for annotation in output[-1]["content"][0]["annotations"]
    ]


@parametrize_dialect
def test_rescue_at_any_event_keeps_search_steps_consistent(deepseek, start_proxy, dialect):
    guard = start_proxy(retry={"budget_per_second": 1e6})
    counts = set()
    check = {"chat": check_chat, "messages": check_messages, "responses": assert_responses_output}[dialect]
    failed_fields = {"reasoning": ["Old", " three."], "steps": FAILED_STEPS, "finish_reason": "close"}
    for event_count in range(1, len(render_chunks(mock_completion(**failed_fields), dialect, stream=True)) + 1):
        deepseek.enqueue_responses(mock_completion(**failed_fields, max_events=event_count), RETRY_RESPONSE)
        response = guard.post_completion(dialect, stream=True, **SEARCH_FIELDS)

        assert (event_count, response.outcome) == (event_count, "ok")
        calls, citations = check(response.events)
        assert citations == [(NEW_URL, 9)]
        counts.add(calls)
    assert counts == {1, 2, 4}


def test_steps_are_listed_when_last_attempt_did_not_search(deepseek, guard):
    deepseek.enqueue_responses(
        mock_completion(reasoning=["More"], steps=FAILED_STEPS, finish_reason="close"),
        mock_completion("Hello", reasoning="Enough."),
    )
    last = guard.post_completion(stream=True, **SEARCH_FIELDS).events[-1]["choices"][0]["delta"]

    assert [len(step["calls"]) for step in last["server_tool_calls"]] == [1, 2]


@parametrize_dialect
@pytest.mark.parametrize(("finish_reason", "code"), [("length", "output_truncated"), ("drop", "incomplete_response")])
def test_flushed_text_after_web_search_is_never_continued(deepseek, guard, dialect, finish_reason, code):
    deepseek.enqueue_responses(mock_completion(TEXT[:40], steps=[WebToolStep(["Hm"])], finish_reason=finish_reason))
    response = guard.post_completion(dialect, stream=True, token_limit=100, profile="chat", **SEARCH_FIELDS)

    assert (response.outcome, len(deepseek.requests)) == (code, 1)


@parametrize_dialect
@pytest.mark.parametrize("stream", [False, True])
def test_buffered_text_after_web_search_is_regenerated(deepseek, guard, dialect, stream):
    deepseek.enqueue_responses(
        mock_completion(TEXT[:40], steps=[WebToolStep(["Hm"])], finish_reason="length", completion_tokens=100),
        RETRY_RESPONSE,
    )
    response = guard.post_completion(dialect, stream=stream, token_limit=100, profile="batch", **SEARCH_FIELDS)

    assert (response.body, response.headers["x-finish-guard-recovery"]) == (deepseek.responses[1], "regenerate")


@pytest.mark.parametrize("dialect", ["messages", "responses"])
def test_text_with_citations_is_never_continued(deepseek, guard, dialect):
    deepseek.enqueue_responses(mock_completion(TEXT[:40], citations={3: OLD_URL}, finish_reason="drop"))
    assert (guard.post_completion(dialect, stream=True, profile="chat").outcome, len(deepseek.requests)) == (
        "incomplete_response",
        1,
    )


@parametrize_dialect
@pytest.mark.parametrize("stream", [False, True])
def test_continuation_that_searches_is_not_merged(deepseek, guard, dialect, stream):
    deepseek.enqueue_responses(mock_completion(TEXT[:40], finish_reason="length", completion_tokens=100))
    deepseek.default_response = lambda request: mock_completion(
        model.get_remaining_text(TEXT, request), steps=[WebToolStep(["Hm"])], citations={3: NEW_URL}
    )
    response = guard.post_completion(dialect, stream=stream, token_limit=100, profile="continue", **SEARCH_FIELDS)

    assert (response.outcome, NEW_URL in json.dumps(response.events)) == ("output_truncated", False)


@pytest.mark.parametrize(
    ("path", "upstream_path"),
    [
        ("/v1/tools/search", "/v1/tools/search"),
        ("/p/chat/v1/tools/fetch", "/v1/tools/fetch"),
        ("/v1/models", "/models"),
    ],
)
def test_tools_endpoints_are_forwarded_to_documented_paths(deepseek, start_proxy, path, upstream_path):
    keyed_proxy = start_proxy(
        upstream={"api_key": "sk-held"}, auth={"trust_network": True, "open_paths": ["/tools", "/models"]}
    )
    for guard in (start_proxy(), keyed_proxy):
        guard.send_request("POST", path, b"{}")
        assert deepseek.requests.pop().path == upstream_path
