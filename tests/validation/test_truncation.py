"""Truncation with a successful finish reason, the reported truncation cause, and repetition loops."""

import json
import random
from pathlib import Path

import pytest

from finish_guard.models.completion import Completion
from finish_guard.models.finish_reasons import INCOMPLETE_FINISH_REASONS
from finish_guard.settings.policy import Policy
from finish_guard.simulator import ToolUse, mock_completion
from finish_guard.validation import checks
from finish_guard.validation.completion import UpstreamCompatibility
from tests.offline import (
    DONE_EVENT,
    build_chat_body,
    build_chat_chunk,
    build_params,
    encode_json_event,
    validate_offline,
)
from tests.validation.all_dialects import DIALECTS, format_verdict, validate_in_all_dialects

ALL_DIALECTS = (*DIALECTS, "fim")
TEXT_MESSAGE = {"content": "Hi"}


@pytest.mark.parametrize(
    ("text", "max_tokens", "completion_tokens", "expected"),
    [
        ("The tide is", 20, 20, "output_truncated/max_tokens"),
        ("The tide is", 9, 9, "output_truncated/max_tokens"),
        ('{"a": [1', 20, 20, "output_truncated/max_tokens"),
        ("3.14159", 20, 20, "output_truncated/max_tokens"),
        ("The tide is", 20, 19, "complete"),
        ("The tide is", 20, 300, "complete"),  # Some upstreams exclude reasoning tokens from `max_tokens`.
        ("positive", 8, 8, "complete"),
        ('{"a": [1]}', 20, 20, "complete"),
    ],
)
def test_usage_equal_to_max_tokens_is_misreported_truncation(text, max_tokens, completion_tokens, expected):
    assert (
        validate_in_all_dialects(
            mock_completion(text, completion_tokens=completion_tokens), ALL_DIALECTS, token_limit=max_tokens
        )
        == expected
    )


@pytest.mark.parametrize(("finish_reason", "expected"), [("stop", "complete"), ("length", "output_truncated")])
def test_usage_equal_to_max_completion_tokens_does_not_imply_truncation(finish_reason, expected):
    mock_response = mock_completion("The tide", finish_reason=finish_reason, completion_tokens=20)

    assert validate_offline(mock_response, max_completion_tokens=20).code == expected


def test_misreported_truncation_follows_length_policy():
    truncated = mock_completion("The tide", completion_tokens=20)
    allow = {"length": "allow"}

    assert validate_offline(truncated, token_limit=20, policy={"draft": True}).verdict.draft == "The tide"
    assert validate_in_all_dialects(truncated, token_limit=20, policy=allow) == "allowed"
    assert (
        validate_in_all_dialects(mock_completion(reasoning="Hm", completion_tokens=20), token_limit=20, policy=allow)
        == "allowed"
    )
    tool_call = mock_completion(tool_calls=[ToolUse()], completion_tokens=20)
    assert (
        validate_in_all_dialects(tool_call, token_limit=20, tools=True, policy=allow) == "output_truncated/max_tokens"
    )


@pytest.mark.parametrize(("completion_tokens", "code"), [(20, "complete"), (40, "output_truncated")])
def test_max_tokens_is_compared_per_choice(completion_tokens, code):
    assert (
        validate_offline(
            build_chat_body(
                ("stop", TEXT_MESSAGE), ("stop", TEXT_MESSAGE), usage={"completion_tokens": completion_tokens}
            ),
            n=2,
            token_limit=20,
        ).code
        == code
    )


@pytest.mark.parametrize(
    ("extra", "code"),
    [
        pytest.param({"native_finish_reason": "length"}, "output_truncated", id="length"),
        pytest.param({"native_finish_reason": "MAX_TOKENS"}, "output_truncated", id="max-tokens"),
        pytest.param({"native_finish_reason": "SAFETY"}, "content_filter", id="safety"),
        pytest.param({"native_finish_reason": "abort"}, "aborted", id="abort"),
        pytest.param({"native_finish_reason": "error"}, "upstream_error", id="native-error"),
        pytest.param({"error": {"code": 502, "message": "Provider disconnected"}}, "upstream_error", id="error-object"),
        pytest.param({"finish_reason": "error"}, "upstream_error", id="error-reason"),
        pytest.param({"native_finish_reason": "eos_token"}, "complete", id="eos-token"),
        pytest.param({"native_finish_reason": None, "error": {}}, "complete", id="empty-error"),
        pytest.param({"finish_reason": "eos"}, "complete", id="eos"),
    ],
)
@pytest.mark.parametrize("dialect", ["chat", "fim"])
def test_native_finish_reason_and_choice_error_decide_verdict(dialect, extra, code):
    payload = encode_json_event(
        {"choices": [{"delta": TEXT_MESSAGE, "message": TEXT_MESSAGE, "text": "Hi", "finish_reason": "stop"} | extra]}
    )

    assert validate_offline([payload, DONE_EVENT], dialect, stream=True).code == code
    assert validate_offline([payload.removeprefix(b"data: ")], dialect).code == code


@pytest.mark.parametrize(("reason", "expected"), [("abort", "aborted/None"), ("repetition", "repetition/repetition")])
def test_no_setting_accepts_an_interruption(reason, expected):
    lenient = {
        "compatibility": UpstreamCompatibility(accept_reasons=frozenset({reason})),
        "policy": {"length": "allow"},
    }

    assert validate_in_all_dialects(mock_completion("Hi", finish_reason=reason), ALL_DIALECTS, **lenient) == expected
    assert (
        validate_offline(
            [build_chat_chunk("length", content="Hi"), build_chat_chunk(reason), DONE_EVENT], stream=True, **lenient
        ).code
        != "allowed"
    )
    assert reason in INCOMPLETE_FINISH_REASONS


@pytest.mark.parametrize(
    ("prompt", "completion_tokens", "cause", "hint"),
    [
        (50, 65536, "server_cap", "shorter answer"),
        (50, 777, "server_cap", "shorter answer"),
        (120_000, 8192, "server_cap", "shorter answer"),
        (1_040_000, 8576, "context", "Shorten the prompt"),
        (1_040_384, 8192, "context", "Shorten the prompt"),
        (163_000, 500, "context", "Shorten the prompt"),
        (3000, 1095, "context", "Shorten the prompt"),
        (50, 4046, "context", "shorter answer"),
    ],
)
def test_context_cause_requires_evidence(prompt, completion_tokens, cause, hint):
    usage = {"prompt_tokens": prompt, "completion_tokens": completion_tokens}
    error = validate_offline(build_chat_body(("length", TEXT_MESSAGE), usage=usage), token_limit=384_000).verdict

    assert (error.cause, hint in error.message, "will not help" in error.message) == (cause, True, True)


@pytest.mark.parametrize("dialect", ALL_DIALECTS)
def test_rejected_probe_error_names_setting_that_allows_it(dialect):
    truncated = mock_completion("Hi", finish_reason="length")
    message = validate_offline(truncated, dialect, token_limit=1).verdict.message

    assert "policy.allow_length_up_to = 1 " in message
    assert "allow-length" in message
    assert validate_offline(truncated, dialect, token_limit=1, policy={"allow_length_up_to": 1}).code == "allowed"
    assert "allow" not in validate_offline(truncated, dialect, token_limit=500).verdict.message


rng = random.Random(1)
LOOPS = {
    "one sentence": "Let me check that once more. " * 500,
    "shuffled phrases": "".join(rng.choices(["Right.\n", "Here goes.\n", "Doing it.\n", "Yes.\n"], k=2000)),
    "numbered": "".join(f"{number}. So the worker waits for itself.\n" for number in range(500)),
    "Chinese": "等等，让我再检查一遍。" * 1500,
}
NON_REPEATING = {
    "code": "".join(file.read_text() for file in sorted(Path(checks.__file__).parent.glob("*.py")))[:30_000],
    "counting": ", ".join(map(str, range(5000))),
    "a table": "".join(f"| {number} | {rng.random():.4f} | yes |\n" for number in range(1000)),
    "Chinese": "".join(chr(rng.randrange(0x4E00, 0x4F00)) for _ in range(15_000)),
    "a loop that ended": "Let me check that once more. " * 200 + ", ".join(map(str, range(5000))),
}


@pytest.mark.parametrize("name", LOOPS)
def test_repetition_is_reported_only_when_truncated(name):
    loop = [NON_REPEATING["counting"], LOOPS[name]]
    for mock_response in (
        mock_completion(loop, finish_reason="length"),
        mock_completion(reasoning=loop, finish_reason="length"),
    ):
        assert validate_in_all_dialects(mock_response, token_limit=2) == "output_truncated/repetition"
    assert (
        "max_tokens"
        not in validate_offline(mock_completion(loop, finish_reason="length"), token_limit=4096).verdict.message
    )
    assert validate_in_all_dialects(mock_completion(loop, reasoning=loop)) == "complete"


@pytest.mark.parametrize("name", NON_REPEATING)
def test_non_repeating_truncated_text_reports_max_tokens(name):
    assert validate_in_all_dialects(
        mock_completion([NON_REPEATING[name]], finish_reason="length", completion_tokens=99), token_limit=99
    ).endswith("/max_tokens")


def find_cancel_offset(reasoning, chunk_size, text=b"", retained_bytes=None):
    """Returns the offset in `reasoning` at which the stream checker reports an error, or None."""
    completion = Completion()
    check_stream = checks.create_stream_checker(build_params(), Policy())
    choice = completion.get_or_create_choice()
    choice.text += text
    for offset in range(0, len(reasoning), chunk_size):
        choice.reasoning += reasoning[offset : offset + chunk_size].encode()
        if retained_bytes:
            choice.trimmed_reasoning_bytes += max(0, len(choice.reasoning) - retained_bytes)
            del choice.reasoning[:-retained_bytes]
        if error := check_stream(completion):
            assert format_verdict(error) == "repetition/repetition"
            return offset
    return None


@pytest.mark.parametrize("chunk_size", [4, 200])
def test_stream_checker_cancels_soon_after_reasoning_repeats(chunk_size):
    for loop in LOOPS.values():
        assert 0 < find_cancel_offset(NON_REPEATING["code"] + loop, chunk_size) - len(NON_REPEATING["code"]) < 13_000
        assert find_cancel_offset(loop, chunk_size, text=b"Hi") is None
    assert [find_cancel_offset(text, chunk_size) for text in NON_REPEATING.values()] == [None] * len(NON_REPEATING)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_repeating_reasoning_is_resampled_except_on_last_attempt(deepseek, guard, dialect):
    deepseek.enqueue_responses(
        mock_completion(reasoning=[LOOPS["one sentence"]] * 2, finish_reason="stall"), mock_completion("Hi")
    )
    assert guard.post_completion(dialect, stream=True).outcome == "ok"
    assert len(deepseek.requests) == 2
    error = guard.post_completion(dialect, scenario="reasoning_loop", stream=True).error
    assert (error["code"], error["cause"]) == ("output_truncated", "repetition")


def test_stream_checker_needs_only_reasoning_suffix():
    assert find_cancel_offset(NON_REPEATING["counting"] * 4 + LOOPS["one sentence"] * 4, 200, retained_bytes=65536)


@pytest.mark.parametrize(("sentences", "is_suspect"), [(40, True), (90, False)])
def test_long_period_repetition_keeps_cause_and_adds_hint(sentences, is_suspect):
    letters = random.Random(2)
    loop = "".join("".join(letters.choices("abcdefghijklmnop ", k=38)) + ".\n" for _ in range(sentences)) * 20
    error = validate_offline(
        mock_completion(reasoning=[loop], finish_reason="length", completion_tokens=99), token_limit=99
    ).verdict

    assert (error.cause, "may be looping" in error.message) == ("reasoning", is_suspect)
    assert find_cancel_offset(loop, 200) is None


def validate_with_usage(reason, completion_tokens, safety=0, has_server_tools=True, **request):
    usage = {"prompt_tokens": 30_000, "completion_tokens": completion_tokens}
    usage["completion_tokens_details"] = {"safety_tokens": safety}
    message = TEXT_MESSAGE | ({"server_tool_calls": [{"index": 0}]} if has_server_tools else {})
    return format_verdict(validate_offline(build_chat_body((reason, message), usage=usage), **request).verdict)


def test_server_tool_steps_summing_to_max_tokens_are_not_truncation():
    assert validate_with_usage("stop", 500, token_limit=500) == "complete"
    assert validate_with_usage("length", 777, token_limit=500) == "output_truncated/max_tokens"
    assert validate_with_usage("length", 300, token_limit=500) == "output_truncated/context"
    assert validate_with_usage("length", 70_001) == "output_truncated/default_cap"


def test_safety_tokens_do_not_count_toward_max_tokens():
    assert validate_with_usage("stop", 500, safety=20, has_server_tools=False, token_limit=500) == "complete"
    assert (
        validate_with_usage("stop", 520, safety=20, has_server_tools=False, token_limit=500)
        == "output_truncated/max_tokens"
    )
    assert validate_with_usage("length", 65_556, safety=20, has_server_tools=False) == "output_truncated/default_cap"


@pytest.mark.parametrize(
    "mock_response",
    [
        pytest.param(mock_completion(finish_reason="length"), id="empty-length"),
        pytest.param(mock_completion(), id="empty-stop"),
        pytest.param(mock_completion("Hi", finish_reason="length"), id="one-token"),
    ],
)
def test_zero_max_tokens_requires_no_output(mock_response):
    for json_mode in (False, True):
        assert (
            validate_in_all_dialects(mock_response, json_mode=json_mode, max_tokens=0, max_output_tokens=0) == "allowed"
        )


def test_zero_max_tokens_does_not_allow_other_errors():
    assert (
        validate_offline(mock_completion("The tide is", finish_reason="length"), max_tokens=0).code
        == "output_truncated"
    )
    assert (
        validate_offline(build_chat_body(("length", {"content": "The tide is high. " * 9})), max_tokens=0).code
        == "output_truncated"
    )
    assert validate_offline(mock_completion(finish_reason="aborted"), max_tokens=0).code == "aborted"
    assert validate_offline([build_chat_chunk("length")], max_tokens=0, stream=True).code == "incomplete_response"


@pytest.mark.parametrize("profile", ["agent", "regenerate", "continue"])
def test_no_profile_retries_cache_warm_up(deepseek, guard, profile):
    deepseek.default_response = mock_completion(finish_reason="length")
    request = {"model": "deepseek-flash", "max_tokens": 0, "messages": [{"role": "user", "content": "Warm"}]}
    response = guard.send_request("POST", f"/p/{profile}/anthropic/v1/messages", json.dumps(request).encode())

    assert (response.status, [response.body]) == (200, [*deepseek.responses])


def test_responses_cache_warm_up_requires_no_output():
    assert (
        validate_in_all_dialects(mock_completion(), ["responses"], prompt_cache_options={"prewarm": True}) == "allowed"
    )
