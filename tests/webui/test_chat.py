"""What Open WebUI displays when DeepSeek fails."""

import re
from functools import partial

import pytest
from playwright.sync_api import expect

from finish_guard.simulator import ToolUse, mock_completion, mock_http_error
from tests.harness import wait_until
from tests.webui.model import REASONING, TAG, TEXT, TEXT_PREFIX, TITLE, build_completion

INTERRUPTED = "insufficient_system_resource"
OUTAGE = [mock_http_error(503, "The service is too busy.")] * 10
COMPLETE_REPLY_PATTERN = re.compile(
    rf"^\s*Thought for [\w ]+?\s+{re.escape(TEXT)}\s*$"
)  # The text appears once, with no error.


def test_text_streams_from_first_token_when_tools_are_declared(chat, model):
    model.enqueue_responses(mock_completion("Hangzhou", finish_reason="stall"))
    chat.send_question()
    expect(chat.reply).to_contain_text("Hangzhou")
    [request] = model.requests["reply"]
    assert request.tools
    assert not request.client_disconnected


@pytest.mark.parametrize(
    "failing_response",
    [
        pytest.param(
            mock_completion(reasoning="The user asks where", finish_reason=INTERRUPTED), id="interrupted-reasoning"
        ),
        pytest.param(
            mock_completion(TEXT_PREFIX, reasoning=REASONING, finish_reason=INTERRUPTED), id="interrupted-text"
        ),
        pytest.param(mock_completion(TEXT_PREFIX, reasoning=REASONING, finish_reason="drop"), id="dropped-text"),
        pytest.param(
            mock_completion(TEXT_PREFIX, reasoning=REASONING, finish_reason="length", completion_tokens=65536),
            id="length",
        ),
        pytest.param(mock_http_error(503), id="short-outage"),
    ],
)
def test_completion_is_complete_after_recovery(chat, model, failing_response):
    model.enqueue_responses(failing_response)
    chat.send_question()
    for reply in chat.iter_replies_across_reload():
        expect(reply).to_have_text(COMPLETE_REPLY_PATTERN, use_inner_text=True)
    assert len(model.requests["reply"]) == 2


def test_tool_call_interrupted_after_text_runs_once(chat, model):
    preamble = "Let me look at the clock first."
    tool = "get_current_timestamp"
    model.enqueue_responses(
        mock_completion(preamble, reasoning=REASONING, tool_calls=[ToolUse(tool, "{")], finish_reason=INTERRUPTED),
        partial(build_completion, preamble, tool_calls=[ToolUse(tool, "{}")]),
    )
    chat.send_question()
    expect(chat.reply).to_contain_text(TEXT)
    assert chat.reply.inner_text().count(preamble) == 1
    [result] = [message for message in model.requests["reply"][-1].messages if message["role"] == "tool"]
    assert "current_timestamp" in result["content"]


@pytest.mark.parametrize(
    ("finish_reason", "message"),
    [("content_filter", "content_filter: "), ("drop", "incomplete_response: .* HTTP 503")],
    ids=["filter", "outage"],
)
def test_unrecoverable_error_displays_partial_text_and_error_message(chat, model, finish_reason, message):
    model.enqueue_responses(mock_completion(TEXT_PREFIX, reasoning=REASONING, finish_reason=finish_reason), *OUTAGE)
    chat.send_question()
    for reply in chat.iter_replies_across_reload():
        expect(reply).to_contain_text(re.compile(rf"{TEXT_PREFIX}\s+{message}"))


def test_default_profile_abort_hides_error_message(chat, model):
    """This is why the `chat` profile sets `after_error = "close"`."""
    model.enqueue_responses(mock_completion(TEXT_PREFIX, reasoning=REASONING, finish_reason="content_filter"))
    chat.send_question("default")
    expect(chat.reply).to_contain_text("TransferEncodingError")


def test_persistent_outage_displays_upstream_message(chat, model):
    model.enqueue_responses(*OUTAGE)
    chat.send_question()
    for reply in chat.iter_replies_across_reload():
        expect(reply).to_contain_text("The service is too busy.")


@pytest.mark.parametrize("finish_reason", [INTERRUPTED, "length"])
def test_title_and_tag_requests_are_recovered(chat, model, finish_reason):
    model.enqueue_responses(
        mock_completion('{"title": "Finding the', finish_reason=finish_reason, completion_tokens=1000), task="title"
    )
    model.enqueue_responses(mock_completion('{"tags": ["geo', finish_reason=INTERRUPTED), task="tags")
    chat.send_question()
    wait_until(lambda: chat.get_labels() == (TITLE, [TAG]), timeout=60)
    expect(chat.page).to_have_title(re.compile(TITLE))
    assert len(model.requests["title"]) == len(model.requests["tags"]) == 2
