"""The behaviour of every client behind the proxy, with and without streaming."""

import re
from dataclasses import replace

import pytest

from finish_guard.simulator import ToolUse, mock_completion, mock_http_error
from finish_guard.simulator.scenarios import SCENARIOS
from tests.clients.adapters import parametrize_clients, parametrize_stream, parametrize_tool_clients
from tests.clients.adapters.job import FORECAST

TEXT = "Rain, 西湖."
REASONING = "Look it up."
VALID_TEXT = mock_completion(TEXT, reasoning="Be brief.")
VALID_TOOL_CALL = mock_completion(reasoning=REASONING, tool_calls=[ToolUse()])
REJECTED_TOOL_CALL = mock_completion(reasoning="Guess.", tool_calls=[ToolUse(arguments='{"city": "Rejected"}')])

# Each delay exceeds the heartbeat interval, so heartbeats are sent before the first event and between later ones.
FAST_HEARTBEATS = {"hold_stream_headers": 0.01, "hold_json_headers": 0.01, "heartbeat": 0.01}
DELAYS = {"queue_delay": 0.1, "chunk_delay": 0.025}
HEARTBEAT = re.compile(rb'^\n$|^:|^event: ping|"delta":\{\}')

pytestmark = parametrize_stream


def get_last_request_body(deepseek):
    """Returns the last request's body, with the simulator's random UUIDs replaced by a constant."""
    return re.sub(r"[0-9a-f]{8}-[0-9a-f-]{27}", "ID", deepseek.requests[-1].body.decode())


def get_direct_request_body(client, stream, deepseek):
    deepseek.enqueue_responses(VALID_TOOL_CALL, VALID_TEXT)
    assert client.run_job(deepseek.url, stream, has_tool=True).output == TEXT
    return get_last_request_body(deepseek)


def assert_succeeded(job, invocations=()):
    assert job.error is None
    assert job.output == TEXT
    assert job.tool_invocations == list(invocations)


def assert_failed(job, error_pattern, invocations=()):
    assert job.output is None
    assert job.tool_invocations == list(invocations)
    assert re.search(error_pattern, job.error)


@parametrize_clients
def test_valid_completion_is_delivered(client, stream, deepseek, guard):
    deepseek.enqueue_responses(VALID_TEXT)
    assert_succeeded(client.run_job(guard.url, stream))
    assert [(request.dialect, request.stream) for request in deepseek.requests] == [(client.dialect, stream)]


@parametrize_tool_clients
def test_tool_loop_sends_same_request_with_and_without_proxy(client, stream, deepseek, guard):
    deepseek.enqueue_responses(VALID_TOOL_CALL, VALID_TEXT)
    assert_succeeded(client.run_job(guard.url, stream, has_tool=True), invocations=["Hangzhou"])
    sent = get_last_request_body(deepseek)
    assert FORECAST in sent
    assert (REASONING in sent) == client.returns_reasoning
    assert sent == get_direct_request_body(client, stream, deepseek)


@parametrize_clients
def test_interruptions_before_any_output_are_recovered(client, stream, deepseek, guard):
    deepseek.enqueue_responses(
        mock_completion(finish_reason="insufficient_system_resource"), mock_completion(finish_reason="drop"), VALID_TEXT
    )
    assert_succeeded(client.run_job(guard.url, stream))
    assert len(guard.last_record.attempts) == 3  # The proxy retried, and the client did not.


@parametrize_tool_clients
def test_interrupted_tool_call_is_retried_when_buffered(client, stream, deepseek, guard):
    deepseek.enqueue_responses(replace(REJECTED_TOOL_CALL, finish_reason="aborted"), VALID_TOOL_CALL, VALID_TEXT)
    assert_succeeded(client.run_job(f"{guard.url}/p/buffered", stream, has_tool=True), invocations=["Hangzhou"])
    assert get_last_request_body(deepseek) == get_direct_request_body(client, stream, deepseek)


@parametrize_tool_clients
def test_interruption_after_reasoning_and_preamble_is_recovered(client, stream, deepseek, guard):
    deepseek.enqueue_responses(
        replace(REJECTED_TOOL_CALL, text=["One moment."], finish_reason="aborted", chunk_delay=0.01),
        VALID_TOOL_CALL,
        VALID_TEXT,
    )
    assert_succeeded(client.run_job(guard.url, stream, has_tool=True), invocations=["Hangzhou"])
    assert len(deepseek.requests) == 3


@parametrize_clients
def test_an_interruption_in_the_text_raises(client, stream, deepseek, start_proxy):
    deepseek.default_response = mock_completion("It is", finish_reason="aborted", chunk_delay=0.01)
    assert_failed(client.run_job(start_proxy(retry={"attempts": 1}, statuses={"aborted": 424}).url, stream), "aborted")


@parametrize_clients
def test_full_context_raises_without_retry(client, stream, deepseek, guard):
    deepseek.enqueue_responses(
        lambda request: SCENARIOS["length_context"].inject_fault(mock_completion("It is raining"), request)
    )
    assert_failed(client.run_job(guard.url, stream), "output_truncated")
    assert len(deepseek.requests) == 1
    assert guard.last_record.attempts[0].cause == "context"


@parametrize_clients
@pytest.mark.parametrize("text", ["", "It is"], ids=["no-text", "partial-text"])
@pytest.mark.parametrize(
    ("finish_reason", "code"),
    [("length", "output_truncated"), ("content_filter", "content_filter")],
    ids=["length", "content_filter"],
)
def test_truncation_and_content_filter_raise_without_retry(client, stream, deepseek, guard, text, finish_reason, code):
    deepseek.enqueue_responses(mock_completion(text, finish_reason=finish_reason))
    assert_failed(client.run_job(guard.url, stream), code)
    assert len(deepseek.requests) == 1


@parametrize_tool_clients
@pytest.mark.parametrize("text", ["", "It is"], ids=["no-text", "partial-text"])
def test_truncated_second_completion_fails_tool_loop(client, stream, deepseek, guard, text):
    # Without reasoning, the text would be buffered, and the error would be an HTTP status.
    deepseek.enqueue_responses(VALID_TOOL_CALL, mock_completion(text, reasoning=text, finish_reason="length"))
    job = client.run_job(guard.url, stream, has_tool=True)
    if client.swallows_later_http_errors and stream and not text:
        deepseek.enqueue_responses(VALID_TOOL_CALL, mock_http_error(400))
        assert job.output == client.run_job(deepseek.url, stream, has_tool=True).output == ""
        assert "output_truncated" in job.error
    else:
        assert_failed(job, "output_truncated", invocations=["Hangzhou"])


@parametrize_clients
def test_an_outage_raises(client, stream, deepseek, start_proxy):
    deepseek.default_response = mock_completion(finish_reason="insufficient_system_resource")
    assert_failed(client.run_job(start_proxy(retry={"attempts": 1}).url, stream), "insufficient_system_resource")
    assert len(deepseek.requests) == (3 if client.resends_5xx else 1)


# Each completion contains one tool call that is complete and valid.
REJECTED_COMPLETIONS = {
    "output_truncated": replace(REJECTED_TOOL_CALL, finish_reason="length"),
    "content_filter": replace(REJECTED_TOOL_CALL, finish_reason="content_filter"),
    "insufficient_system_resource": replace(REJECTED_TOOL_CALL, finish_reason="insufficient_system_resource"),
    "incomplete_response": replace(REJECTED_TOOL_CALL, finish_reason="drop", connection_fault="drop"),
    "invalid_tool_call": replace(
        REJECTED_TOOL_CALL,
        tool_calls=[*REJECTED_TOOL_CALL.tool_calls, ToolUse(arguments='{"city": "Ha', id="truncated")],
    ),
}


@parametrize_tool_clients
@pytest.mark.parametrize("code", REJECTED_COMPLETIONS)
def test_no_tool_runs_from_rejected_completion(client, stream, deepseek, start_proxy, code):
    deepseek.enqueue_responses(REJECTED_COMPLETIONS[code])
    guard = start_proxy(
        retry={"attempts": 1}, statuses={"insufficient_system_resource": 424, "incomplete_response": 424}
    )
    assert_failed(client.run_job(guard.url, stream, has_tool=True), code)
    assert len(deepseek.requests) == 1  # Even the clients that retry a 5xx do not retry a 424.


@parametrize_clients
def test_heartbeats_and_retry_do_not_change_completion(client, stream, deepseek, start_proxy, sent_chunks):
    deepseek.enqueue_responses(mock_completion(finish_reason="aborted", **DELAYS), replace(VALID_TEXT, **DELAYS))
    assert_succeeded(client.run_job(start_proxy(timeouts=FAST_HEARTBEATS).url, stream))
    assert len(deepseek.requests) == 2
    assert any(map(HEARTBEAT.search, sent_chunks))


@parametrize_tool_clients
def test_heartbeats_do_not_change_tool_loop(client, stream, deepseek, start_proxy, sent_chunks):
    deepseek.enqueue_responses(replace(VALID_TOOL_CALL, **DELAYS), VALID_TEXT)
    assert_succeeded(
        client.run_job(start_proxy(timeouts=FAST_HEARTBEATS).url, stream, has_tool=True), invocations=["Hangzhou"]
    )
    assert get_last_request_body(deepseek) == get_direct_request_body(client, stream, deepseek)
    assert any(map(HEARTBEAT.search, sent_chunks))


@parametrize_clients
def test_error_after_only_heartbeats_raises_without_retry(client, stream, deepseek, start_proxy):
    deepseek.enqueue_responses(mock_completion(finish_reason="length", **DELAYS))
    guard = start_proxy(timeouts=FAST_HEARTBEATS)
    # After the headers of a non-streaming response, an error is sent as invalid JSON, so the client reports only that.
    assert_failed(client.run_job(guard.url, stream), "output_truncated" if stream else "JSON|Expecting value")
    assert guard.last_record.status == 200
    assert guard.last_record.verdict == "output_truncated"
    assert len(deepseek.requests) == 1
