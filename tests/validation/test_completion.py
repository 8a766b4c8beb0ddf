import json
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest

from finish_guard.models.errors import ERROR_SPECS, ErrorCause, ErrorDetail
from finish_guard.settings.policy import Policy
from finish_guard.simulator import ToolUse, mock_completion
from finish_guard.validation.completion import UpstreamCompatibility, validate_completion
from tests.offline import (
    DONE_EVENT,
    build_chat_body,
    build_chat_chunk,
    build_params,
    encode_json_event,
    validate_offline,
)

TEXT_CHUNK = build_chat_chunk(content="Hi")
STOP_CHUNK = build_chat_chunk("stop")
ERROR_EVENT = encode_json_event({"error": {"message": "Out of luck"}})
TOOL_CALL_CHUNK = build_chat_chunk(tool_calls=[{"index": 0, "function": {"arguments": "{"}}])
TEXT_MESSAGE = {"content": "Hi"}

STREAMS = {
    "plain": ([TEXT_CHUNK, STOP_CHUNK, DONE_EVENT], "complete"),
    "a repeated terminal chunk": ([TEXT_CHUNK, STOP_CHUNK, STOP_CHUNK, DONE_EVENT], "complete"),
    "a null reason after the terminal chunk": ([TEXT_CHUNK, STOP_CHUNK, build_chat_chunk(), DONE_EVENT], "complete"),
    "an empty reason in mid-stream": ([build_chat_chunk("", content="Hi"), STOP_CHUNK, DONE_EVENT], "complete"),
    "chunks with no choices": (
        [encode_json_event({"choices": []}), TEXT_CHUNK, STOP_CHUNK, encode_json_event({"usage": {}}), DONE_EVENT],
        "complete",
    ),
    "no blank line after the end marker": ([TEXT_CHUNK, STOP_CHUNK, b"data: [DONE]"], "complete"),
    "no space after the colon": ([TEXT_CHUNK.replace(b": ", b":", 1), STOP_CHUNK, b"data:[DONE]\n\n"], "complete"),
    "comments, ids and empty events": (
        [b": hi\n\nid: 1\nretry: 5\n", TEXT_CHUNK, b"data:\n\n \n\n", STOP_CHUNK, DONE_EVENT],
        "complete",
    ),
    "data over two lines": (
        [TEXT_CHUNK.replace(b'"choices"', b'\ndata: "choices"'), STOP_CHUNK, DONE_EVENT],
        "complete",
    ),
    "half a surrogate pair": ([build_chat_chunk(content="\ud83d"), STOP_CHUNK, DONE_EVENT], "complete"),
    "only a refusal": ([build_chat_chunk(refusal="No."), STOP_CHUNK, DONE_EVENT], "complete"),
    "only an image": ([build_chat_chunk(images=[{}]), STOP_CHUNK, DONE_EVENT], "complete"),
    "usage after the end marker": (
        [TEXT_CHUNK, STOP_CHUNK, DONE_EVENT, encode_json_event({"choices": []})],
        "complete",
    ),
    "nothing": ([], "incomplete_response"),
    "only the end marker": ([DONE_EVENT], "incomplete_response"),
    "no reason": ([TEXT_CHUNK, DONE_EVENT], "incomplete_response"),
    "one choice unfinished": (
        [TEXT_CHUNK, build_chat_chunk(index=1, content="Ho"), STOP_CHUNK, DONE_EVENT],
        "incomplete_response",
    ),
    "a partial last event": ([TEXT_CHUNK, STOP_CHUNK[:20]], "incomplete_response"),
    "a partial field name": ([TEXT_CHUNK, b"dat"], "incomplete_response"),
    "length after stop": ([TEXT_CHUNK, STOP_CHUNK, build_chat_chunk("length"), DONE_EVENT], "output_truncated"),
    "stop after length": ([TEXT_CHUNK, build_chat_chunk("length"), STOP_CHUNK, DONE_EVENT], "output_truncated"),
    "the reason that forbids a retry": (
        [build_chat_chunk("aborted"), build_chat_chunk("content_filter", 1), DONE_EVENT],
        "content_filter",
    ),
    "an error after the terminal chunk": ([TEXT_CHUNK, STOP_CHUNK, ERROR_EVENT, DONE_EVENT], "upstream_error"),
    "an error after the end marker": ([TEXT_CHUNK, STOP_CHUNK, DONE_EVENT, ERROR_EVENT], "upstream_error"),
    "an error after a bad reason": ([TEXT_CHUNK, build_chat_chunk("length"), ERROR_EVENT], "output_truncated"),
    "an error beside its own reason": (
        [encode_json_event({"error": {}, "choices": [{"finish_reason": "error"}]})],
        "upstream_error",
    ),
    "an error event in plain text": ([TEXT_CHUNK, b"event: error\ndata: oh no\n\n"], "upstream_error"),
    "an error as bare JSON": ([b": keep-alive\n\n", b'{\n"error": {"message": "x"}\n}'], "upstream_error"),
    "text after the end marker": ([TEXT_CHUNK, STOP_CHUNK, DONE_EVENT, TEXT_CHUNK], "malformed_response"),
    "the reason after the end marker": ([TEXT_CHUNK, DONE_EVENT, STOP_CHUNK], "malformed_response"),
    "arguments after the end marker": (
        [TOOL_CALL_CHUNK, STOP_CHUNK, DONE_EVENT, TOOL_CALL_CHUNK],
        "malformed_response",
    ),
    "unclosed text after the end marker": (
        [TEXT_CHUNK, STOP_CHUNK, DONE_EVENT, TEXT_CHUNK.rstrip()],
        "malformed_response",
    ),
    "excessive events after the end marker": ([TEXT_CHUNK, STOP_CHUNK, DONE_EVENT * 200], "malformed_response"),
    "excessive choices": (
        [*(build_chat_chunk("stop", index, content="Hi") for index in range(1025)), DONE_EVENT],
        "malformed_response",
    ),
    "a partial field name after the end marker": ([TEXT_CHUNK, STOP_CHUNK, DONE_EVENT, b"eve"], "complete"),
    "a partial event in the middle": ([TEXT_CHUNK, TEXT_CHUNK[3:], STOP_CHUNK, DONE_EVENT], "malformed_response"),
    "a non-streaming body": (build_chat_body(("stop", TEXT_MESSAGE)), "malformed_response"),
    "an HTML page": ([b"<html>Sign in</html>"], "malformed_response"),
    "content of the wrong type": ([build_chat_chunk(content=5), STOP_CHUNK, DONE_EVENT], "malformed_response"),
    "bytes that are not UTF-8": ([TEXT_CHUNK.replace(b"Hi", b"\xff"), STOP_CHUNK, DONE_EVENT], "malformed_response"),
    "excessive nesting": ([b'data: {"x":' + b"[" * 100_000 + b"\n\n"], "malformed_response"),
}
BODIES = {
    "blank lines first": ([b"\n\n", *build_chat_body(("stop", TEXT_MESSAGE))], "complete"),
    "invalid usage": (
        build_chat_body(("stop", TEXT_MESSAGE), usage={"prompt_tokens": "many", "completion_tokens": -1}),
        "complete",
    ),
    "an error of null": (build_chat_body(("stop", TEXT_MESSAGE), error=None), "complete"),
    "empty": ([], "incomplete_response"),
    "no choices": (build_chat_body(), "incomplete_response"),
    "a null reason": (build_chat_body((None, TEXT_MESSAGE)), "incomplete_response"),
    "a second choice with the same index": (
        build_chat_body(("stop", TEXT_MESSAGE), (None, TEXT_MESSAGE)),
        "incomplete_response",
    ),
    "a second choice that is empty": (build_chat_body(("stop", TEXT_MESSAGE), ("stop", {})), "empty_output"),
    "an error with a completion": (build_chat_body(("stop", TEXT_MESSAGE), error="no"), "upstream_error"),
    "an uppercase reason": (build_chat_body(("STOP", TEXT_MESSAGE)), "unknown_finish_reason"),
    "a filter with malformed content": (build_chat_body(("content_filter", {"content": {}})), "content_filter"),
    "stop with malformed content": (build_chat_body(("stop", {"content": {}})), "malformed_response"),
    "a list": ([b"[]"], "malformed_response"),
    "two bodies": (build_chat_body(("stop", TEXT_MESSAGE)) * 2, "malformed_response"),
}


@pytest.mark.parametrize("case", STREAMS)
def test_stream_gets_expected_verdict(case):
    chunks, expected = STREAMS[case]
    assert validate_offline(chunks, stream=True).code == expected


@pytest.mark.parametrize("case", BODIES)
def test_body_gets_expected_verdict(case):
    chunks, expected = BODIES[case]
    assert validate_offline(chunks).code == expected


@pytest.mark.parametrize(
    ("chunks", "stream", "expected"),
    [
        pytest.param([TEXT_CHUNK, build_chat_chunk("content_filter")], True, "content_filter", id="filtered-stream"),
        pytest.param(build_chat_body(("content_filter", TEXT_MESSAGE)), False, "content_filter", id="filtered-body"),
        pytest.param([TEXT_CHUNK, ERROR_EVENT], True, "upstream_error", id="error-stream"),
        pytest.param([b'{"error": "no"}'], False, "upstream_error", id="error-body"),
        pytest.param([TEXT_CHUNK, STOP_CHUNK], True, "incomplete_response", id="stream-without-done"),
        pytest.param(build_chat_body(("stop", TEXT_MESSAGE)), False, "incomplete_response", id="body-with-stop"),
        pytest.param([TEXT_CHUNK, STOP_CHUNK, DONE_EVENT], True, "complete", id="stream-with-done"),
    ],
)
def test_data_before_dropped_connection_decides_verdict(chunks, stream, expected):
    assert (
        validate_offline(
            chunks, stream=stream, drop_connection=True, compatibility=UpstreamCompatibility(require_done=False)
        ).code
        == expected
    )


def test_upstream_compatibility_relaxes_done_and_finish_reason_checks():
    assert validate_offline([TEXT_CHUNK, STOP_CHUNK], stream=True).code == "incomplete_response"
    assert (
        validate_offline(
            [TEXT_CHUNK, STOP_CHUNK], stream=True, compatibility=UpstreamCompatibility(require_done=False)
        ).code
        == "complete"
    )
    assert (
        validate_offline([TEXT_CHUNK], stream=True, compatibility=UpstreamCompatibility(require_done=False)).code
        == "incomplete_response"
    )
    eos = UpstreamCompatibility(accept_reasons=frozenset({"eos", "length"}))
    assert validate_offline(mock_completion("Hi", finish_reason="eos"), compatibility=eos).code == "complete"
    assert validate_offline(mock_completion("", finish_reason="eos"), compatibility=eos).code == "empty_output"
    assert (
        validate_offline(mock_completion("Hi", finish_reason="other"), compatibility=eos).code
        == "unknown_finish_reason"
    )
    assert (
        validate_offline(
            [TEXT_CHUNK, build_chat_chunk("eos"), build_chat_chunk("length"), DONE_EVENT],
            stream=True,
            compatibility=eos,
        ).code
        == "output_truncated"
    )


def test_only_output_events_are_flushed_in_order():
    role = build_chat_chunk(role="assistant", content="")
    tool_call = build_chat_chunk(tool_calls=[{"index": 0}])
    reasoning = build_chat_chunk(reasoning="Hm")

    assert validate_offline([role, b": keep-alive\n\n", build_chat_chunk()], stream=True).sent_bytes == b""
    assert (
        validate_offline(
            [role, reasoning, TEXT_CHUNK, build_chat_chunk(), tool_call, TEXT_CHUNK], stream=True
        ).sent_bytes
        == role + reasoning + TEXT_CHUNK
    )
    assert (
        validate_offline([TEXT_CHUNK, build_chat_chunk("stop", content="!"), DONE_EVENT], stream=True).sent_bytes
        == TEXT_CHUNK
    )
    assert validate_offline([role, TEXT_CHUNK], stream=True, live=False).sent_bytes == b""


def test_error_has_finish_reason_usage_and_upstream_message():
    error = validate_offline(mock_completion("Hi", finish_reason="aborted")).verdict
    assert (error.finish_reason, error.usage["completion_tokens"]) == ("aborted", 1)
    error = validate_offline([TEXT_CHUNK, ERROR_EVENT], stream=True).verdict
    assert (error.finish_reason, error.upstream_message) == (None, "Out of luck")
    assert "luck" not in error.message


@pytest.mark.parametrize(
    ("mock_response", "request_fields", "cause", "expected_text"),
    [
        pytest.param(
            mock_completion("a b", completion_tokens=256),
            {"token_limit": 256},
            "max_tokens",
            "max_tokens=256",
            id="max-tokens",
        ),
        pytest.param(
            mock_completion(reasoning="a", completion_tokens=256),
            {"token_limit": 256},
            "reasoning",
            "256 tokens on reasoning",
            id="only-reasoning",
        ),
        pytest.param(
            mock_completion("a", reasoning="a " * 90),
            {"token_limit": 92},
            "reasoning",
            "turn thinking off",
            id="mostly-reasoning",
        ),
        pytest.param(
            mock_completion("a b", completion_tokens=65536), {}, "default_cap", "set no max_tokens", id="default-limit"
        ),
        pytest.param(
            mock_completion("a b", completion_tokens=8192),
            {"thinking": {"type": "disabled"}},
            "default_cap",
            "default limit",
            id="default-limit-without-thinking",
        ),
        pytest.param(
            mock_completion("a b", completion_tokens=8192),
            {"max_completion_tokens": 99},
            "default_cap",
            "DeepSeek ignores",
            id="max-completion-tokens-ignored",
        ),
        pytest.param(
            mock_completion("a b", completion_tokens=99),
            {"max_completion_tokens": 99},
            "max_tokens",
            "max_completion_tokens=99",
            id="max-completion-tokens",
        ),
        pytest.param(
            mock_completion("a b", completion_tokens=100),
            {"token_limit": 256},
            "server_cap",
            "the server's own",
            id="server-limit",
        ),
        pytest.param(
            mock_completion("a b", completion_tokens=100), {}, "default_cap", "set no max_tokens", id="no-limit"
        ),
        pytest.param(
            mock_completion("a", completion_tokens=9),
            {"token_limit": 9, "dialect": "responses"},
            "max_tokens",
            "max_output_tokens=9",
            id="max-output-tokens",
        ),
    ],
)
def test_truncation_error_names_token_limit(mock_response, request_fields, cause, expected_text):
    mock_response = mock_completion(
        mock_response.text,
        reasoning=mock_response.reasoning,
        completion_tokens=mock_response.completion_tokens,
        finish_reason="length",
    )
    error = validate_offline(mock_response, **request_fields).verdict

    assert (error.code, error.cause, error.draft) == ("output_truncated", cause, None)
    assert expected_text in error.message


def test_truncation_cause_without_usage_needs_other_evidence():
    assert validate_offline(build_chat_body(("length", TEXT_MESSAGE)), token_limit=5).verdict.cause == "unknown"
    assert validate_offline(build_chat_body(("length", {"reasoning_content": "Hm"}))).verdict.cause == "reasoning"
    assert (
        validate_offline(
            mock_completion("Hi", finish_reason="model_context_window_exceeded"), "messages", token_limit=1
        ).verdict.cause
        == "context"
    )


def test_truncated_completion_passes_only_if_policy_allows():
    truncated = mock_completion("Hi", finish_reason="length")
    allow = {"length": "allow"}
    probe = {"allow_length_up_to": 16}

    assert validate_offline(truncated, policy=allow).code == "allowed"
    assert validate_offline(mock_completion("Hi"), policy=allow).code == "complete"
    assert validate_offline(truncated, policy=allow, tools=True).code == "allowed"
    assert (
        validate_offline(mock_completion(reasoning="Hm", finish_reason="length"), policy=probe, token_limit=16).code
        == "allowed"
    )
    assert validate_offline(truncated, policy=probe, max_completion_tokens=1).code == "allowed"
    assert (
        validate_offline(truncated, policy=probe, token_limit=17).code
        == validate_offline(truncated, policy=probe).code
        == "output_truncated"
    )
    assert validate_offline(truncated, policy=allow, json_mode=True).code == "output_truncated"
    assert (
        validate_offline(mock_completion(tool_calls=[ToolUse()], finish_reason="length"), policy=allow, tools=True).code
        == "output_truncated"
    )
    assert (
        validate_offline([TEXT_CHUNK, build_chat_chunk("length")], stream=True, policy=allow).code
        == "incomplete_response"
    )
    for other in ("aborted", "insufficient_system_resource", "content_filter", "new"):
        assert isinstance(
            validate_offline(build_chat_body(("length", TEXT_MESSAGE), (other, TEXT_MESSAGE)), policy=allow).verdict,
            ErrorDetail,
        )


def test_overridden_max_tokens_is_not_a_probe_request():
    params = replace(build_params(token_limit=5), max_tokens_overridden=True)
    completion = validate_offline(mock_completion("Hi", finish_reason="length")).completion
    assert (
        validate_completion(params, completion, Policy(allow_length_up_to=16), UpstreamCompatibility()).code
        == "output_truncated"
    )


def test_queued_background_response_is_unchecked_but_finished_one_is_validated():
    queued_body = [json.dumps({"id": "r", "status": "queued", "output": []}).encode()]

    assert validate_offline(queued_body, "responses", background=True).code == "unchecked"
    assert validate_offline(queued_body, "responses", background=True, drop_connection=True).code != "unchecked"
    assert validate_offline(queued_body, "responses").code == "unknown_finish_reason"
    assert (
        validate_offline(mock_completion("Hi", finish_reason="length"), "responses", background=True).code
        == "output_truncated"
    )


def test_every_cause_is_documented():
    page = (Path(__file__).parents[2] / "docs/errors.md").read_text()
    assert [cause for cause in get_args(ErrorCause) if f"`{cause}`" not in page] == []


def test_error_messages_avoid_client_retry_triggers():
    for code in ERROR_SPECS:
        for phrase in ("rate limit", "timed out", "maximum context length"):
            assert phrase not in ErrorDetail(code).message.lower()
