"""Early headers, heartbeats and timeouts while the upstream is idle."""

import asyncio
import time

import openai
import pytest

from finish_guard.dialects import DIALECTS
from finish_guard.simulator import ToolUse, mock_completion, mock_raw_response, model
from finish_guard.simulator.scenarios import TEXT
from tests.harness import DIALECT_PATHS, build_request, wait_until
from tests.offline import DONE_EVENT, build_chat_chunk, render_chunks

SHORT_TIMEOUTS = {"hold_stream_headers": 0.05, "heartbeat": 0.05}
PING = b'event: ping\ndata: {"type": "ping"}\n\n'


def test_chat_heartbeat_is_comment_until_chunk_metadata_is_known(deepseek, start_proxy):
    deepseek.enqueue_responses(mock_completion("Hello there", chunk_delay=0.15, headers_delay=0.2))
    response = start_proxy(timeouts=SHORT_TIMEOUTS).post_completion(stream=True)

    assert (response.outcome, response.text, response.body.startswith(b": keep-alive\n\n")) == (
        "ok",
        "Hello there",
        True,
    )
    assert any(event["choices"][0]["delta"] == {} for event in response.events[:-1])
    assert {(event["object"], event["id"], event["model"]) for event in response.events} == {
        ("chat.completion.chunk", response.events[-1]["id"], response.events[-1]["model"])
    }


def test_heartbeats_do_not_prevent_retry(deepseek, start_proxy):
    deepseek.enqueue_responses(
        mock_completion("Stale words", finish_reason="aborted", chunk_delay=0.1),
        mock_completion("Hello there", chunk_delay=0.1),
    )
    with openai.OpenAI(base_url=start_proxy(timeouts=SHORT_TIMEOUTS).url + "/p/buffered", api_key="sk-test") as client:
        with client.chat.completions.stream(**build_request()) as stream:
            ids = {event.chunk.id for event in stream if event.type == "chunk"}
        completion = stream.get_final_completion()

    assert (completion.choices[0].message.content, ids) == ("Hello there", {completion.id})
    assert completion.id


def test_heartbeat_in_merged_stream_uses_first_attempt_id(deepseek, start_proxy):
    deepseek.enqueue_responses(
        mock_completion(TEXT[:40], finish_reason="length"),
        lambda request: mock_completion(model.get_remaining_text(TEXT, request), chunk_delay=0.04),
    )
    guard = start_proxy(timeouts={"heartbeat": 0.02}, policy={"preamble": 60})
    response = guard.post_completion(stream=True, tools=True, token_limit=100, profile="continue")

    assert any(event["choices"][0]["delta"] == {} for event in response.events[:-1])
    assert (response.text, {event["id"] for event in response.events}) == (
        TEXT,
        {guard.last_record.attempts[0].response_id},
    )


def test_responses_keepalive_preserves_sequence_numbers_across_retry(deepseek, start_proxy):
    guard = start_proxy(timeouts={"hold_stream_headers": 0.05, "heartbeat": 0.02}, policy={"stream": "buffered"})
    failed_events = [
        b"id: %d\n%b" % indexed_event
        for indexed_event in enumerate(render_chunks(mock_completion(tool_calls=[ToolUse()]), "responses", stream=True))
    ]
    deepseek.enqueue_responses(
        mock_raw_response(*failed_events[:5], chunk_delay=0.3, queue_delay=0.2, connection_fault="drop"),
        mock_completion(tool_calls=[ToolUse(id="fresh")]),
    )
    client = openai.OpenAI(base_url=guard.url, api_key="sk-test")
    with client.responses.stream(**build_request("responses", tools=True)) as stream:
        events = [(event.type, event.sequence_number) for event in stream]
        [tool_call] = stream.get_final_response().output

    assert (events[0], tool_call.call_id) == (("response.created", 0), "fresh")
    assert {event for event in events if event[0] == "keepalive"} == {("keepalive", 0)}
    assert [number for kind, number in events if kind != "keepalive"] == list(range(events[-1][1] + 1))


@pytest.mark.parametrize(
    ("last_sent_event", "comment"),
    [
        pytest.param(b"data: {}\n\n", b": keep-alive\n\n", id="without-event-id"),
        pytest.param(b"id: 1\ndata: {}\n\n", b": keep-alive\n", id="with-event-id"),
    ],
)
def test_responses_short_idle_period_sends_sdk_compatible_comments(last_sent_event, comment):
    assert {DIALECTS["responses"].build_heartbeat(None, last_sent_event, count) for count in range(1, 7)} == {comment}


@pytest.mark.parametrize("dialect", DIALECT_PATHS)
def test_headers_are_sent_within_buffer_timeout_without_extra_bytes(deepseek, start_proxy, dialect):
    guard = start_proxy(policy={"hold": 0.05})
    deepseek.enqueue_responses(
        mock_completion("Hi", queue_delay=60, headers={"x-ds-trace-id": "trace"}),
        mock_completion("Hi", chunk_delay=0.1),
    )
    with guard.client.stream(
        "POST", guard.url + DIALECT_PATHS[dialect], json=build_request(dialect, stream=True)
    ) as response:
        assert (response.status_code, response.headers["x-ds-trace-id"]) == (200, "trace")

    assert guard.post_completion(dialect, stream=True).body == deepseek.responses[-1]


def test_buffered_stream_keeps_error_status_past_buffer_timeout(deepseek, start_proxy):
    deepseek.enqueue_responses(mock_completion("Hi", queue_delay=0.3, finish_reason="length"))
    assert start_proxy(policy={"hold": 0.05, "stream": "buffered"}).post_completion(stream=True).status == 422


def test_queued_stream_does_not_trigger_stall_timeout(deepseek, start_proxy):
    deepseek.enqueue_responses(
        mock_raw_response(
            *[b": keep-alive\n\n"] * 30,
            build_chat_chunk(content="Hi"),
            build_chat_chunk("stop"),
            DONE_EVENT,
            chunk_delay=0.05,
        )
    )
    response = start_proxy(timeouts={"stall": 0.8}).post_completion(stream=True)

    assert (response.outcome, len(deepseek.requests)) == ("ok", 1)


@pytest.mark.parametrize(
    ("mock_response", "timeouts", "setting_name"),
    [
        (mock_raw_response(*[PING] * 500, chunk_delay=0.02), {"queue": 0.3}, "timeouts.queue"),
        (mock_raw_response(PING, PING, chunk_delay=60), {"stall": 0.3}, "timeouts.stall"),
        (mock_completion("Hi", finish_reason="stall"), {"stall": 0.3}, "timeouts.stall"),
    ],
    ids=["queued", "silent", "keep-alives after output"],
)
def test_timeout_error_names_expired_setting(deepseek, start_proxy, mock_response, timeouts, setting_name):
    deepseek.enqueue_responses(mock_response)
    error = start_proxy(timeouts=timeouts, retry={"attempts": 1}).post_completion("messages", stream=True).error

    assert (error["code"], setting_name in error["message"]) == ("upstream_timeout", True)


@pytest.mark.parametrize("stream", [False, True])
def test_response_received_while_event_loop_was_blocked_does_not_time_out(harness, start_proxy, deepseek, stream):
    """The simulator shares the proxy's event loop, so its response and the timeout fire in the same iteration."""
    guard = start_proxy(timeouts={"stall": 0.4, "non_stream": 0.4}, retry={"attempts": 1})
    deepseek.enqueue_responses(mock_completion("Hello", headers_delay=0.5))

    async def block_event_loop():
        while not deepseek.responses:  # The simulator has started its delay once it has recorded a response.
            await asyncio.sleep(0.005)
        time.sleep(1)

    harness.run_coroutine(block_event_loop())
    assert guard.post_completion(stream=stream).text == "Hello"


def test_first_output_seconds_records_arrival_time(deepseek, guard):
    deepseek.enqueue_responses(mock_completion("one two three four five", chunk_delay=0.1))
    guard.post_completion(stream=True)
    [attempt] = wait_until(lambda: guard.last_record.attempts)

    assert 0.05 < attempt.first_output_seconds < attempt.seconds - 0.2
