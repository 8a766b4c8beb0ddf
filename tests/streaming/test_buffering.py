"""The buffer timeout: a long tool call or JSON document is streamed, but its end waits for the verdict."""

import json
import math
from dataclasses import replace

import pytest

from finish_guard.dialects import DIALECTS
from finish_guard.settings.policy import Policy
from finish_guard.settings.profiles import ProfileRegistry
from finish_guard.simulator import ToolUse, mock_completion
from finish_guard.streaming.flush_policy import build_flush_policy
from finish_guard.streaming.stream_parser import StreamParser
from finish_guard.streaming.stream_relay import StreamRelay
from tests.harness import DIALECT_PATHS, build_request
from tests.offline import build_chat_chunk, build_params, render_chunks

parametrize_dialect = pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])

DOCUMENT = json.dumps({"city": 'def f(): return {"a": [1]} ' * 20})
LONG_TOOL_CALL = ToolUse(arguments=DOCUMENT)
SHORT_TOOL_CALL = ToolUse(id="short")
END_MARKERS = (b"content_block_stop", b".done", b"message_delta", b"response.completed", b'finish_reason":"', b"[DONE]")


def run_relay(mock_response, dialect, *, seconds, profile=(), policy=None, **request):
    """Feeds the events evenly over `seconds`. Returns the flushed chunks by time, and the bytes still buffered."""
    policy = ProfileRegistry(Policy(**policy or {}), {}, None).resolve_policy(profile)
    relay = StreamRelay(
        DIALECTS[dialect].create_parser(), build_flush_policy(build_params(dialect, stream=True, **request), policy)
    )
    events = render_chunks(mock_response, dialect, stream=True, **request)
    times = [seconds * index / len(events) for index in range(len(events))]
    sent = {now: chunk for now, event in zip(times, events, strict=True) if (chunk := relay.feed(event, now).data)}
    buffered = b"".join(relay.iter_buffered())
    assert b"".join([*sent.values(), buffered]) == b"".join(events)
    return sent, buffered


def parse_sent_choice(dialect, sent):
    parser = StreamParser(DIALECTS[dialect].create_parser())
    parser.parse_chunk(sent)
    return parser.completion.get_or_create_choice()


def is_valid_json(document):
    try:
        json.loads(document or "{}")
    except ValueError:
        return False
    return True


@pytest.mark.parametrize(
    ("dialect", "tool_calls"),  # The simulator interleaves chat tool calls, so a second one would start immediately.
    [
        pytest.param("chat", [LONG_TOOL_CALL], id="chat"),
        pytest.param("messages", [LONG_TOOL_CALL], id="messages"),
        pytest.param("responses", [LONG_TOOL_CALL], id="responses"),
        pytest.param("messages", [LONG_TOOL_CALL, SHORT_TOOL_CALL], id="messages-two-calls"),
        pytest.param("responses", [LONG_TOOL_CALL, SHORT_TOOL_CALL], id="responses-two-calls"),
    ],
)
def test_long_tool_call_is_flushed_after_buffer_timeout_without_its_end(dialect, tool_calls):
    sent, _ = run_relay(
        mock_completion("One moment.", tool_calls=tool_calls), dialect, seconds=45, tools=True, policy={"preamble": 8}
    )
    sent_bytes = b"".join(sent.values())
    choice = parse_sent_choice(dialect, sent_bytes)
    [tool_call] = choice.tool_calls.values()

    assert 8 <= min(sent) < 12
    assert choice.text == b"One moment."
    assert len(tool_call.arguments) > len(DOCUMENT) - 20
    assert not is_valid_json(tool_call.arguments)
    assert not any(terminator in sent_bytes.partition(b"get_weather")[2] for terminator in END_MARKERS)


@parametrize_dialect
@pytest.mark.parametrize(
    ("tool_calls", "seconds"),
    [([LONG_TOOL_CALL], 7), ([SHORT_TOOL_CALL, LONG_TOOL_CALL], 45)],
    ids=["ends before timeout", "earlier tool call ended"],
)
def test_tool_call_that_ends_before_buffer_timeout_stays_buffered(dialect, tool_calls, seconds):
    assert run_relay(mock_completion(tool_calls=tool_calls), dialect, seconds=seconds, tools=True)[0] == {}


@parametrize_dialect
def test_json_is_buffered_but_its_reasoning_is_flushed(dialect):
    mock_response = mock_completion(DOCUMENT, reasoning="Hm")
    quick, _ = run_relay(mock_response, dialect, seconds=7, json_mode=True)
    slow, _ = run_relay(mock_response, dialect, seconds=45, json_mode=True)
    early, late = (parse_sent_choice(dialect, b"".join(sent.values())) for sent in (quick, slow))

    assert (early.reasoning, early.text) == (b"Hm", b"")
    assert len(late.text) > len(DOCUMENT) - 20
    assert not is_valid_json(late.text)


@parametrize_dialect
@pytest.mark.parametrize("profile", ["buffered", "regenerate", "continue", "agent", "claude-code", "chat", "batch"])
def test_recovery_profiles_buffer_entire_tool_call(dialect, profile):
    assert (
        run_relay(mock_completion(tool_calls=[LONG_TOOL_CALL]), dialect, seconds=600, profile=[profile], tools=True)[0]
        == {}
    )


@pytest.mark.parametrize("policy", [{"hold": math.inf}, {"after_error": "close", "stream": "live"}], ids=str)
def test_policy_can_buffer_entire_tool_call(policy):
    assert (
        run_relay(mock_completion(tool_calls=[LONG_TOOL_CALL]), "chat", seconds=600, policy=policy, tools=True)[0] == {}
    )


@parametrize_dialect
@pytest.mark.parametrize("arguments", ["", "  ", "12345", '"text"', "{}"])
def test_arguments_without_open_object_are_never_flushed(dialect, arguments):
    mock_response = mock_completion(tool_calls=[ToolUse(arguments=arguments)])
    assert run_relay(mock_response, dialect, seconds=600, profile=["live"], tools=True)[0] == {}


@pytest.mark.parametrize(
    "terminator",
    [
        build_chat_chunk(content="\n"),
        build_chat_chunk(tool_calls=[{"index": 1, "id": "b"}]),
        build_chat_chunk(index=1, tool_calls=[{"index": 0}]),
    ],
    ids=["text", "another call", "another choice"],
)
def test_chunk_that_could_end_tool_call_is_buffered(terminator):
    relay = StreamRelay(
        DIALECTS["chat"].create_parser(), build_flush_policy(build_params(tools=True), Policy(stream="live"))
    )
    fragment = build_chat_chunk(tool_calls=[{"index": 0, "id": "a", "function": {"name": "f", "arguments": '{"a": "'}}])

    assert [relay.feed(chunk, 0).data for chunk in (fragment, terminator, fragment)] == [fragment, b"", b""]


def test_blank_text_delays_reasoning_until_buffer_timeout():
    relay = StreamRelay(DIALECTS["chat"].create_parser(), build_flush_policy(build_params(), Policy()))
    blank = build_chat_chunk(content="\n")
    reasoning = build_chat_chunk(reasoning_content="Hm")

    assert [relay.feed(chunk, now).data for chunk, now in [(blank, 0), (reasoning, 7), (reasoning, 8)]] == [
        b"",
        b"",
        blank + reasoning * 2,
    ]


@parametrize_dialect
def test_buffered_output_is_flushed_at_deadline_while_upstream_is_idle(deepseek, start_proxy, dialect):
    guard = start_proxy(policy={"hold": 0.2})
    deepseek.enqueue_responses(
        mock_completion(tool_calls=[ToolUse(arguments='{"city": "Hangz')], finish_reason="stall")
    )
    request = build_request(dialect, stream=True, tools=True)
    with guard.client.stream("POST", guard.url + DIALECT_PATHS[dialect], json=request) as response:
        assert any("city" in line for line in response.iter_lines())


@parametrize_dialect
@pytest.mark.parametrize("finish_reason", ["length", "aborted", "content_filter", "drop"])
@pytest.mark.parametrize("profile", [None, "resume"])
def test_failure_after_flushed_tool_call_is_not_retried(deepseek, start_proxy, dialect, finish_reason, profile):
    deepseek.enqueue_responses(mock_completion("One moment.", tool_calls=[LONG_TOOL_CALL], finish_reason=finish_reason))
    response = start_proxy(policy={"hold": 0}).post_completion(dialect, stream=True, tools=True, profile=profile)
    [tool_call] = parse_sent_choice(dialect, response.body).tool_calls.values()

    assert (response.status, bool(response.error), len(deepseek.requests), is_valid_json(tool_call.arguments)) == (
        200,
        True,
        1,
        False,
    )


@parametrize_dialect
def test_flushed_tool_call_is_unchanged_and_unknown_tool_is_handed_over(deepseek, start_proxy, dialect):
    guard = start_proxy(policy={"hold": 0})
    for tool_call, verdict in ((LONG_TOOL_CALL, "complete"), (replace(LONG_TOOL_CALL, name="rm"), "allowed")):
        deepseek.enqueue_responses(mock_completion("One moment.", tool_calls=[tool_call, SHORT_TOOL_CALL]))

        assert guard.post_completion(dialect, stream=True, tools=True).body_without_verdict == deepseek.responses[-1]
        assert (guard.last_record.verdict, len(guard.last_record.attempts)) == (verdict, 1)
