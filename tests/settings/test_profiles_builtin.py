"""The built-in profiles `chat`, `batch` and `agent`."""

import time

import pytest

from finish_guard.simulator import ToolUse, mock_completion, mock_http_error, mock_raw_response, model
from finish_guard.simulator.mock_response import tokenize_text
from tests.continuation.sdk_streams import SdkClients
from tests.harness import DIALECT_PATHS, build_request
from tests.offline import render_chunks

parametrize_stream = pytest.mark.parametrize("stream", [False, True], ids=["non-streaming", "streaming"])

DOCUMENT = " ".join(f"word{number}" for number in range(300))


def create_partial_factory(token_count, finish_reason="aborted"):
    """Returns a response factory that generates at most `token_count` more tokens in each attempt."""

    def create_response(request):
        remaining_tokens = tokenize_text(model.get_remaining_text(DOCUMENT, request))
        return mock_completion(
            remaining_tokens[:token_count],
            finish_reason=finish_reason if len(remaining_tokens) > token_count else "stop",
        )

    return create_response


def test_chat_flushes_text_immediately_when_tools_are_declared(deepseek, start_proxy):
    guard = start_proxy(policy={"preamble": 60, "hold": 60})
    deepseek.enqueue_responses(mock_completion("Hello", finish_reason="stall"))
    request = build_request(stream=True, tools=True)
    with guard.client.stream("POST", guard.url + "/p/chat" + DIALECT_PATHS["chat"], json=request) as response:
        assert any("Hello" in line for line in response.iter_lines())


@pytest.mark.parametrize("dialect", DIALECT_PATHS)
def test_chat_closes_stream_normally_after_error_event(deepseek, guard, dialect):
    deepseek.enqueue_responses(mock_completion("Hello", finish_reason="content_filter"))
    response = guard.post_completion(dialect, stream=True, profile="chat", wait_for_abort=True)

    assert (response.outcome, response.aborted, b"Hello" in response.body) == ("content_filter", False, True)


@pytest.mark.parametrize("profile", ["chat", "agent"])
@pytest.mark.parametrize(("max_tokens", "request_count"), [(1, 1), (16, 1), (17, 2)])
def test_probe_with_small_max_tokens_passes(deepseek, guard, profile, max_tokens, request_count):
    deepseek.enqueue_responses(
        mock_completion(reasoning="Hm", finish_reason="length", completion_tokens=max_tokens), mock_completion("Hi")
    )
    assert (guard.post_completion(token_limit=max_tokens, profile=profile).outcome, len(deepseek.requests)) == (
        "ok",
        request_count,
    )


@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
@pytest.mark.parametrize("profile", ["resume", "chat", "batch"])
def test_resume_within_max_continuations_consumes_no_attempt(deepseek, start_proxy, dialect, profile):
    guard = start_proxy(policy={"max_continuations": 100})
    deepseek.default_response = create_partial_factory(token_count=30)
    response = SdkClients(f"{guard.url}/p/{profile}").assemble_stream(dialect, build_request(dialect))

    assert (response.text, response.recovery_info["recovery"]) == (DOCUMENT, ["resume"])
    assert len(deepseek.requests) > 10


@pytest.mark.parametrize("finish_reason", ["aborted", "length"])
def test_batch_completes_text_over_many_continuations(deepseek, guard, finish_reason):
    deepseek.default_response = create_partial_factory(token_count=30, finish_reason=finish_reason)
    assert guard.post_completion(profile="batch", token_limit=30).text == DOCUMENT


@pytest.mark.parametrize("limit", [{"max_tokens_ceiling": 100}, {"deadline": 0}], ids=str)
def test_uncounted_continuations_are_bounded(deepseek, start_proxy, limit):
    deepseek.default_response = create_partial_factory(token_count=30)
    response = start_proxy(policy={"resume": True, **limit}).post_completion(stream=True)

    assert (response.outcome, len(deepseek.requests) <= 6) == ("aborted", True)


@parametrize_stream
def test_batch_retries_first_interruption_from_start(deepseek, guard, stream):
    deepseek.enqueue_responses(mock_completion("Some stale words", finish_reason="aborted"), mock_completion("Hello"))
    assert guard.post_completion(stream=stream, profile="batch").body == deepseek.responses[1]


@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
def test_text_only_in_partial_event_is_not_continued(deepseek, guard, dialect):
    events = render_chunks(mock_completion(["word0 word1", " word2"]), dialect, stream=True)
    first_text = next(index for index, event in enumerate(events) if b"word0" in event)
    deepseek.enqueue_responses(
        mock_completion(finish_reason="aborted"),
        mock_raw_response(*events[:first_text], events[first_text].rstrip()),
        mock_completion("Hello"),
    )

    assert guard.post_completion(dialect, stream=True, profile="batch").body == deepseek.responses[2]


@parametrize_stream
def test_batch_regenerates_non_continuable_output(deepseek, guard, stream):
    deepseek.enqueue_responses(
        mock_completion(tool_calls=[ToolUse(arguments='{"ci')], finish_reason="length", completion_tokens=100)
    )
    response = guard.post_completion(stream=stream, profile="batch", tools=True, token_limit=100)

    assert (response.body, [request.max_tokens for request in deepseek.requests]) == (
        deepseek.responses[1],
        [100, 131072],
    )


@parametrize_stream
def test_batch_retries_during_outage_when_retry_budget_is_exhausted(deepseek, start_proxy, stream):
    guard = start_proxy(retry={"budget_ratio": 0, "budget_per_second": 0})
    deepseek.default_response = mock_http_error(503)
    assert {guard.post_completion().status for _ in range(6)} == {503}
    deepseek.reset()
    deepseek.enqueue_responses(mock_http_error(503), mock_completion("Hello"))

    assert guard.post_completion(stream=stream, profile="batch").text == "Hello"


def test_outage_retries_are_rate_limited_and_end_before_client_timeout(deepseek, guard):
    deepseek.default_response = mock_http_error(503)
    started_at = time.monotonic()
    response = guard.post_completion(profile="batch", headers={"x-stainless-read-timeout": "2.5"})

    assert (response.status, guard.last_record.gave_up) == (503, "header_hold")
    assert len(deepseek.requests) <= time.monotonic() - started_at + 1


def test_retries_stop_when_outage_exceeds_outage_wait(deepseek, start_proxy):
    deepseek.default_response = mock_http_error(503)
    guard = start_proxy(policy={"outage_wait": 0.5}, retry={"attempts": 1})

    assert (guard.post_completion().status, guard.last_record.gave_up, len(deepseek.requests)) == (503, "attempts", 2)


def test_user_profile_sets_attempts_and_overrides_builtin_profile(deepseek, start_proxy):
    guard = start_proxy(profiles={"batch": {"attempts": 5}})
    deepseek.default_response = mock_completion("Hel", finish_reason="aborted")
    assert guard.post_completion(profile="batch").error["attempts"] == 5

    deepseek.default_response = mock_completion("Hel", finish_reason="length")
    # The user's `batch` profile would not recover from this error.
    assert "profile" not in guard.post_completion().error["message"]


@pytest.mark.parametrize(
    ("request_fields", "name"),
    [
        pytest.param({}, "batch", id="batch"),
        pytest.param({"stream": True}, "chat", id="chat"),
        pytest.param({"stream": True, "tools": True}, "agent", id="agent"),
    ],
)
def test_error_names_profile_that_recovers_from_it(guard, request_fields, name):
    assert f"/p/{name} " in guard.post_completion(scenario="length", token_limit=100, **request_fields).error["message"]
    assert guard.post_completion(scenario="length,ok", token_limit=100, profile=name, **request_fields).outcome == "ok"
