"""Streams that a client would accumulate incorrectly, and harmless variations that upstreams send."""

import json
from codecs import BOM_UTF8

import pytest

from finish_guard.dialects import fields
from finish_guard.simulator import ToolUse, mock_completion, mock_raw_response
from tests.offline import DONE_EVENT, build_params, encode_json_event, render_chunks, validate_offline
from tests.validation.all_dialects import format_verdict

DIALECTS = ["chat", "fim", "messages", "responses"]
STARTED_OVER = "malformed_response/started_over"
WORDS = ["The West", " Lake lies", " in", " Hangzhou."]


def validate_stream(chunks, dialect="chat", **request):
    return format_verdict(validate_offline(chunks, dialect, stream=True, **request).verdict)


def build_chunk(id_, text=None, role=False, reason=None, **extra_fields):
    delta = {"content": text, **extra_fields} | ({"role": "assistant"} if role else {})
    return encode_json_event({"id": id_, "choices": [{"delta": delta, "text": text, "finish_reason": reason}]})


def build_attempt_chunks(id_, words=WORDS, role=False):
    return [build_chunk(id_, "", role=True), *(build_chunk(id_, word, role) for word in words)]


CHAT_STREAMS = {
    "a new id and other words": (
        [*build_attempt_chunks("a", WORDS[:2]), *build_attempt_chunks("b", ["It is", " far."])],
        STARTED_OVER,
    ),
    "the same id and the same words": (
        [*build_attempt_chunks("a", WORDS[:2]), *build_attempt_chunks("a")],
        STARTED_OVER,
    ),
    "with the role on every chunk": (
        [*build_attempt_chunks("a", role=True), *build_attempt_chunks("b", ["No."], True)],
        STARTED_OVER,
    ),
    "with no role chunk": ([*build_attempt_chunks("a"), *build_attempt_chunks("b")[1:]], STARTED_OVER),
    "after a finish reason": (
        [*build_attempt_chunks("a"), build_chunk("a", reason="stop"), *build_attempt_chunks("a", ["No."])],
        STARTED_OVER,
    ),
    "in the reasoning": (
        [
            *build_attempt_chunks("a"),
            build_chunk("b", role=True),
            build_chunk("b", reasoning_content="Hm"),
            build_chunk("b", "No."),
        ],
        STARTED_OVER,
    ),
    "a second role chunk before any output": ([*build_attempt_chunks("a", []), *build_attempt_chunks("b")], "complete"),
    "an id for each chunk": ([build_chunk(str(index), "Again and again. ") for index in range(9)], "complete"),
    "an id and the role in each chunk": (
        [build_chunk(str(index), "Again and again. ", True) for index in range(9)],
        "complete",
    ),
    "an id for each second": (
        [build_chunk(str(index // 3), f"word {index} ", True) for index in range(30)],
        "complete",
    ),
    "a heartbeat with the role": (
        [*build_attempt_chunks("a", WORDS[:2]), *build_attempt_chunks("a", WORDS[2:])],
        "complete",
    ),
    "heartbeats with their own id": (
        [*build_attempt_chunks("a"), *build_attempt_chunks("k", []) * 2, build_chunk("a", " Yes.")],
        "complete",
    ),
    "the role again after the reasoning": (
        [build_chunk("a", role=True), build_chunk("a", reasoning_content="Let me think."), *build_attempt_chunks("a")],
        "complete",
    ),
}


@pytest.mark.parametrize("name", CHAT_STREAMS)
def test_chat_stream_restart_is_detected(name):
    chunks, expected = CHAT_STREAMS[name]
    assert validate_stream([*chunks, build_chunk("z", reason="stop"), DONE_EVENT]) == expected


@pytest.mark.parametrize("dialect", DIALECTS)
def test_two_attempts_in_one_stream_are_rejected(dialect):
    first, second = (
        render_chunks(mock_completion(WORDS, finish_reason=finish_reason), dialect, stream=True)
        for finish_reason in ("close", "stop")
    )
    result = validate_offline([*first, *second], dialect, stream=True)

    assert format_verdict(result.verdict) == STARTED_OVER
    assert result.sent_bytes.count(b"Hangzhou") == 1


def test_resume_does_not_continue_restarted_stream(deepseek, guard):
    restarted_response = mock_raw_response(
        *build_attempt_chunks("a"), *build_attempt_chunks("a"), headers={"content-type": "text/event-stream"}
    )
    deepseek.enqueue_responses(restarted_response, restarted_response)

    assert guard.post_completion(stream=True, profile="resume").error["cause"] == "started_over"
    deepseek.reset()
    deepseek.enqueue_responses(restarted_response)
    assert guard.post_completion(stream=True, profile="buffered").body == deepseek.responses[-1]


def render_mutated_stream(dialect, mock_response, marker, mutate):
    """Returns the stream's chunks, with `mutate` applied to the payload of each event that contains `marker`."""
    chunks = render_chunks(mock_response, dialect, stream=True)
    for index, chunk in enumerate(chunks):
        if marker in chunk:
            head, _, data = chunk.partition(b"data: ")
            payload = json.loads(data)
            mutate(payload)
            chunks[index] = head + encode_json_event(payload)
    return chunks


TOOL_CALL_RESPONSE = mock_completion("Let me look.", reasoning="Hm", tool_calls=[ToolUse()])


@pytest.mark.parametrize(
    ("marker", "index"),
    [(b"text_delta", 0), (b"text_delta", 7), (b"text_delta", -1), (b"input_json_delta", 1), (b'"type":"text"', 0)],
)
def test_messages_event_for_wrong_block_is_malformed(marker, index):
    chunks = render_mutated_stream("messages", TOOL_CALL_RESPONSE, marker, lambda payload: payload.update(index=index))
    assert validate_stream(chunks, "messages", tools=True) == "malformed_response/inconsistent"


def test_messages_stream_requires_start_event_and_event_names():
    chunks = render_chunks(TOOL_CALL_RESPONSE, "messages", stream=True)
    unnamed = [chunk.partition(b"\n")[2] if b"text_delta" in chunk else chunk for chunk in chunks]

    assert validate_stream(chunks[1:], "messages", tools=True) == "malformed_response/inconsistent"
    assert validate_stream(unnamed, "messages", tools=True) == "malformed_response/inconsistent"
    assert validate_stream([chunks[0], *chunks], "messages", tools=True) == "complete"


def edit_final_response(mutate):
    return b"response.completed", lambda event: mutate(event["response"])


def edit_done_item(item_type, **changes):
    return b"output_item.done", lambda payload: payload["item"].update(
        changes if payload["item"]["type"] == item_type else {}
    )


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        pytest.param(edit_final_response(lambda payload: payload.update(output=[])), "inconsistent", id="empty-output"),
        pytest.param(
            edit_final_response(lambda payload: payload["output"][2].update(arguments="")),
            "inconsistent",
            id="other-arguments",
        ),
        pytest.param(
            edit_final_response(lambda payload: payload["output"][2].update(name="other")),
            "inconsistent",
            id="other-name",
        ),
        pytest.param(
            edit_done_item("message", content=[{"type": "output_text", "text": "Let me"}]),
            "inconsistent",
            id="other-item-text",
        ),
        pytest.param(
            edit_done_item("function_call", arguments='{"city": "Paris"}'), "inconsistent", id="other-item-arguments"
        ),
        pytest.param(edit_done_item("function_call", status="incomplete"), "cut_call", id="incomplete-call"),
        pytest.param(edit_final_response(lambda payload: payload.pop("output")), None, id="no-output"),
        pytest.param(edit_final_response(lambda payload: payload.update(id="another")), None, id="other-id"),
        pytest.param(
            edit_final_response(
                lambda payload: payload["output"][2].update(call_id="b", arguments='{"city":"H\\u0061ngzhou"}')
            ),
            None,
            id="equivalent-arguments",
        ),
        pytest.param(edit_final_response(lambda payload: payload["output"].pop(0)), None, id="no-reasoning"),
        pytest.param(edit_done_item("reasoning", status="incomplete"), None, id="incomplete-reasoning"),
        pytest.param((b"output_index", lambda payload: payload.pop("output_index")), None, id="no-output-index"),
    ],
)
def test_responses_deltas_items_and_final_response_must_agree(edit, expected):
    result = validate_stream(render_mutated_stream("responses", TOOL_CALL_RESPONSE, *edit), "responses", tools=True)
    assert result == (f"incomplete_response/{expected}" if expected else "complete")


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "field",
    [
        *(b'"error":' + value for value in (b"false", b'""', b"{}", b"0", b'{"code":0,"message":""}')),
        b'"logprobs":[{"token":"\\"","logprob":-Infinity},{"logprob": -Infinity}]',
        b'"logprobs":{"token_logprobs":[-0.1,-Infinity],"top_logprobs":[{"\\\\":-Infinity,"a": NaN}]}',
    ],
)
def test_field_that_sdks_ignore_is_accepted(dialect, stream, field):
    text = '{"logprob": -Infinity, "a":NaN}'
    chunks = [
        chunk.replace(b"{", b"{%b," % field, 1)
        for chunk in render_chunks(mock_completion([text]), dialect, stream=stream)
    ]
    result = validate_offline(chunks, dialect, stream=stream)

    assert (result.code, result.completion.get_or_create_choice().text) == ("complete", text.encode())


@pytest.mark.parametrize("dialect", DIALECTS)
def test_bom_is_allowed_before_body_but_not_in_json_output(dialect):
    [body] = render_chunks(mock_completion("Hi"), dialect)
    result = validate_offline([BOM_UTF8 + body], dialect)

    assert (result.code, result.buffered_bytes) == ("complete", BOM_UTF8 + body)
    assert validate_offline(mock_completion(["\ufeff{}"]), json_mode=True).code == "invalid_json"


MODERATION_ERRORS = [
    pytest.param({"code": "data_inspection_failed", "message": "No."}, id="snake-case-code"),
    pytest.param({"code": "DataInspectionFailed"}, id="camel-case-code"),
    pytest.param({"message": "Content Exists Risk", "code": "invalid_request_error"}, id="message"),
    pytest.param({"message": "No.", "innererror": {"code": "ResponsibleAIPolicyViolation"}}, id="inner-error"),
    pytest.param(
        {"code": 403, "message": "No.", "metadata": {"reasons": ["x"], "flagged_input": "…"}}, id="flagged-input"
    ),
    pytest.param("Content Exists Risk", id="string"),
]


@pytest.mark.parametrize("error", MODERATION_ERRORS)
def test_moderation_error_maps_to_content_filter(error):
    assert fields.is_moderation_error(error)
    assert fields.is_moderation_error({"error": error})
    for dialect in DIALECTS:
        partial_stream = render_chunks(mock_completion("Hi", finish_reason="close"), dialect, stream=True)
        assert (
            validate_offline([*partial_stream, encode_json_event({"error": error})], dialect, stream=True).code
            == "content_filter"
        )
        assert validate_offline([json.dumps({"error": error}).encode()], dialect).code == "content_filter"


@pytest.mark.parametrize(
    "error",
    [
        pytest.param({"code": "content_filter_error"}, id="filter-failure"),
        pytest.param({"message": "The content is too long"}, id="too-long"),
        pytest.param(None, id="null"),
        pytest.param(7, id="number"),
    ],
)
def test_other_errors_are_not_moderation(error):
    assert not fields.is_moderation_error(error)


@pytest.mark.parametrize("is_nested", [False, True])
def test_messages_error_reports_usage(is_nested):
    usage = {"usage": {"output_tokens": 90, "output_tokens_details": {"thinking_tokens": 70}}}
    error = {"type": "error", "error": {"message": "x"} | (usage if is_nested else {})} | ({} if is_nested else usage)
    partial_stream = render_chunks(mock_completion("Hi", finish_reason="close"), "messages", stream=True)
    tokens = validate_offline(
        [*partial_stream, encode_json_event(error, "error")], "messages", stream=True
    ).completion.token_usage

    assert (tokens.completion, tokens.reasoning, tokens.prompt > 0) == (90, 70, True)


@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
@pytest.mark.parametrize("stream", [False, True])
def test_completion_reports_memory_usage(dialect, stream):
    def measure_memory(mock_response):
        return validate_offline(mock_response, dialect, stream=stream, tools=True).completion.get_memory_usage()

    large = "x" * 3000
    assert 6000 < measure_memory(mock_completion([large], reasoning=[large])) < 12_000
    assert (
        6000
        < measure_memory(mock_completion(tool_calls=[ToolUse(arguments=f'{{"city": "{large}"}}', id=large)]))
        < 24_000
    )
    assert measure_memory(mock_completion(tool_calls=[ToolUse("", "", "")] * 100)) > 30_000


@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
def test_too_many_tool_calls_are_rejected(dialect):
    assert (
        validate_offline(mock_completion(tool_calls=[ToolUse()] * 4097), dialect, tools=True).code
        == "malformed_response"
    )


@pytest.mark.parametrize(
    ("dialect", "request_fields", "is_continuable"),
    [
        pytest.param("messages", {"tools": True}, True, id="messages-tools"),
        pytest.param("messages", {"json_mode": True}, False, id="messages-json"),
        pytest.param("messages", {"messages": []}, False, id="messages-empty"),
        pytest.param("responses", {"tools": True}, True, id="responses-tools"),
        pytest.param("responses", {"input": "Hi"}, True, id="responses-string"),
        pytest.param("responses", {"input": ""}, False, id="responses-empty-string"),
        pytest.param("responses", {"input": []}, False, id="responses-empty-list"),
        pytest.param("responses", {"top_logprobs": 2}, False, id="top-logprobs"),
        pytest.param("responses", {"include": ["message.output_text.logprobs"]}, False, id="include-logprobs"),
        pytest.param("responses", {"text": {"format": {"type": "regex"}}}, False, id="responses-regex"),
        pytest.param("chat", {"response_format": {"type": "regex"}}, False, id="chat-regex"),
    ],
)
def test_is_continuable_depends_on_request_fields(dialect, request_fields, is_continuable):
    assert build_params(dialect, **request_fields).is_continuable is is_continuable
