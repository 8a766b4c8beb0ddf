"""A merged completion reports the usage of one completion, because clients derive their context size from it."""

import json

import pytest

from finish_guard.dialects import DIALECTS
from finish_guard.simulator import ToolUse, mock_completion, model
from finish_guard.simulator.mock_response import tokenize_text
from finish_guard.simulator.scenarios import TEXT
from finish_guard.streaming.stream_parser import StreamParser

parametrize_dialect = pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])

PROMPT_USAGE = {"prompt_tokens": 130_000, "cached_tokens": 100_000}
WORDS = tokenize_text(TEXT)


def parse_merged_response(dialect, response):
    response_parser = DIALECTS[dialect].create_parser()
    parser = StreamParser(response_parser)
    if response.events:
        parser.parse_chunk(response.body)
    else:
        response_parser.parse_body(response.body)
    annotation = next(filter(None, map(get_annotation, response.events or [json.loads(response.body)])))
    return parser.completion, annotation["usage"]


def get_annotation(event):
    return event.get("finish_guard") or event.get("response", {}).get("finish_guard")


def mock_continuation(request):
    extra_fields = {"prompt_tokens": 130_000 + 10, "cached_tokens": 130_000}
    return mock_completion(
        model.get_remaining_text(TEXT, request),
        reasoning="" if model.is_prefilled(request) else "It was cut.",
        **extra_fields,
    )


@parametrize_dialect
def test_rescued_usage_counts_one_prompt_and_flushed_reasoning(deepseek, guard, dialect):
    failed_response = mock_completion(
        "Stale words", reasoning=["a", " b", " c"], tool_calls=[ToolUse()], finish_reason="failure", **PROMPT_USAGE
    )
    deepseek.enqueue_responses(
        failed_response,
        mock_completion(["Hi", " there"], reasoning=["d"], prompt_tokens=130_000, cached_tokens=130_000),
    )
    response = guard.post_completion(dialect, stream=True, tools=True)
    completion, total_usage = parse_merged_response(dialect, response)

    assert (completion.token_usage.prompt, completion.token_usage.cache_hit) == (130_000, 100_000)
    if guard.last_record.attempts[0].token_usage.reasoning:
        assert (completion.token_usage.completion, completion.token_usage.reasoning) == (6, 4)
    else:  # The reasoning tokens are estimated from the byte count.
        assert 3 < completion.token_usage.completion <= 6
    assert completion.usage.get("total_tokens", 130_006) == 130_006
    assert sum(attempt.token_usage.prompt for attempt in guard.last_record.attempts) == 260_000
    assert (
        total_usage.get(
            "prompt_tokens", total_usage.get("input_tokens", 0) + total_usage.get("cache_read_input_tokens", 0)
        )
        == 260_000
    )
    if dialect == "messages":
        initial_usage = response.events[0]["message"]["usage"]
        final_usage = response.events[-2]["usage"]
        assert all(final_usage[name] == initial_usage[name] for name in initial_usage if "input" in name)


@parametrize_dialect
@pytest.mark.parametrize(("stream", "profile"), [(False, "continue"), (True, "continue"), (True, "continue,buffered")])
def test_continued_usage_counts_client_prompt_without_discarded_reasoning(deepseek, guard, dialect, stream, profile):
    deepseek.enqueue_responses(
        mock_completion(WORDS[:10], reasoning=["a", " b"], finish_reason="length", **PROMPT_USAGE), mock_continuation
    )
    completion, _ = parse_merged_response(
        dialect, guard.post_completion(dialect, stream=stream, token_limit=12, profile=profile)
    )

    assert (
        completion.get_or_create_choice().text.decode(),
        completion.token_usage.prompt,
        completion.token_usage.cache_hit,
    ) == (
        TEXT,
        130_000,
        100_000,
    )
    assert 0 <= completion.token_usage.completion - (2 + len(WORDS)) <= 6  # The excess is the repeated anchor.


@parametrize_dialect
def test_usage_of_dropped_attempt_is_estimated(deepseek, guard, dialect):
    deepseek.enqueue_responses(mock_completion(WORDS[:10], finish_reason="drop", **PROMPT_USAGE), mock_continuation)
    completion, _ = parse_merged_response(dialect, guard.post_completion(dialect, stream=True, profile="resume"))
    counts = completion.token_usage

    assert abs(counts.completion - len(WORDS)) <= 12
    assert abs(counts.prompt - 130_000) <= 12
    assert counts.cache_hit + counts.cache_miss == counts.prompt


@parametrize_dialect
def test_short_last_continuation_does_not_skew_estimate(deepseek, guard, dialect):
    words = [f" {number:03}" for number in range(600)]
    deepseek.enqueue_responses(mock_completion(words, reasoning=words, finish_reason="drop", **PROMPT_USAGE))
    deepseek.enqueue_responses(
        lambda request: mock_completion(model.get_remaining_text("".join(words) + ".", request), prompt_tokens=131_200)
    )
    counts = parse_merged_response(dialect, guard.post_completion(dialect, stream=True, profile="chat"))[0].token_usage

    assert abs(counts.completion - 1201) < 100
    assert abs(counts.prompt - 130_000) < 100


def test_error_usage_sums_all_attempts(deepseek, guard):
    deepseek.default_response = mock_completion(reasoning="Hm", finish_reason="aborted", **PROMPT_USAGE)
    assert guard.post_completion(stream=True).error["usage"]["prompt_tokens"] == 390_000
