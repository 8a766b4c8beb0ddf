"""The recovery strategies `regenerate`, `continue` and `resume`, and the responses that they merge."""

import json
from dataclasses import replace

import pytest

from finish_guard.simulator import ToolUse, mock_completion, mock_http_error, mock_raw_response, model
from finish_guard.simulator.scenarios import REASONING, TEXT
from finish_guard.simulator.wire import render_response
from tests import recipe
from tests.continuation.deepseek_model import FAULTS, create_response_factory, create_token_factory
from tests.continuation.sdk_streams import SdkClients
from tests.harness import DIALECT_PATHS, build_request
from tests.offline import DONE_EVENT, build_chat_body, build_chat_chunk

parametrize_stream = pytest.mark.parametrize("stream", [False, True], ids=["non-streaming", "streaming"])
parametrize_dialect = pytest.mark.parametrize("dialect", recipe.DIALECTS)
parametrize_delivery = pytest.mark.parametrize(
    ("stream", "profile"), [(False, "continue"), (True, "continue"), (True, "continue,buffered")]
)
NO_THINKING = {"thinking": {"type": "disabled"}}
PARTIAL_TEXT = "The West Lake lies"
EDGE_CASE_TEXT = "id,n\n1,10\n2,20\n\ndef f(x):\n    if x:\n        return 1\n\n西湖，在杭州。\n很美 🌸 ha ha ha ha end"


def mock_truncated(text, **extra_fields):
    return mock_completion(text, finish_reason="length", completion_tokens=100, **extra_fields)


def create_continuation_factory(suffix, **options):
    """Returns a response factory that repeats the anchor and appends `suffix`."""

    def create_response(request):
        anchor = model.get_anchor(request) or text_history[-1].removeprefix(request.messages[-1]["content"])
        text_history.append(text_history[-1] + suffix)
        return mock_completion(anchor + suffix, **options)

    text_history = options.pop("text_history", [PARTIAL_TEXT])
    return create_response


def extract_text(dialect, body):
    if dialect == "chat":
        return body["choices"][0]["message"]["content"]
    messages = [body] if dialect == "messages" else [item for item in body["output"] if item["type"] == "message"]
    return "".join(part.get("text", "") for message in messages for part in message["content"])


def fetch_completion_text(guard, dialect, stream, profile):
    if stream:
        sdk_clients = SdkClients(f"{guard.url}/p/{profile}")
        return sdk_clients.assemble_stream(dialect, build_request(dialect, token_limit=100)).text
    return extract_text(dialect, json.loads(guard.post_completion(dialect, profile=profile, token_limit=100).body))


@pytest.mark.parametrize("dialect", DIALECT_PATHS)
@parametrize_stream
def test_regenerate_raises_max_tokens_in_one_step(deepseek, guard, dialect, stream):
    response = guard.post_completion(dialect, stream=stream, token_limit=6, profile="regenerate", user="西")

    assert (response.body, response.headers["x-finish-guard-recovery"]) == (deepseek.responses[-1], "regenerate")
    token_limits = [6, 65536]
    expected = [build_request(dialect, stream=stream, token_limit=limit, user="西") for limit in token_limits]
    assert [request.json for request in deepseek.requests] == expected
    assert (
        int(response.headers["x-finish-guard-discarded-tokens"]) == guard.last_record.discarded_tokens > token_limits[0]
    )


def test_regenerate_stops_at_ceiling_and_skips_context_truncation(deepseek, start_proxy):
    guard = start_proxy(policy={"length": "regenerate", "max_tokens_ceiling": 10_000})

    assert "tokens=10000" in guard.post_completion(scenario="length", **NO_THINKING).error["message"]
    assert ([request.max_tokens for request in deepseek.requests], guard.last_record.gave_up) == (
        [None, 10_000],
        "ceiling",
    )
    deepseek.enqueue_responses(mock_completion("Hel", finish_reason="model_context_window_exceeded"))
    assert (guard.post_completion("messages", token_limit=999).error["attempts"], guard.last_record.gave_up) == (
        1,
        "context",
    )
    assert guard.post_completion(scenario="length", token_limit=999, stream=True, profile="live").error["attempts"] == 1


def test_regenerate_runs_once_without_usage(deepseek, guard):
    deepseek.default_response = mock_raw_response(
        build_chat_chunk(content=" ".join(map(str, range(400)))), build_chat_chunk("length"), DONE_EVENT
    )  # The response has no usage.
    response = guard.post_completion(stream=True, token_limit=500, profile="regenerate")

    assert (response.outcome, [request.max_tokens for request in deepseek.requests]) == (
        "output_truncated",
        [500, 65536],
    )


@pytest.mark.parametrize("profile", ["regenerate", "continue"])
def test_repetition_is_not_retried_with_higher_max_tokens(deepseek, guard, profile):
    deepseek.enqueue_responses(mock_truncated(["So the worker waits for itself. " * 600]))
    error = guard.post_completion(token_limit=100, profile=profile).error

    assert (error["cause"], error["attempts"], guard.last_record.gave_up) == ("repetition", 1, "repetition")


def test_regenerate_sends_only_one_token_limit_field(deepseek, guard):
    deepseek.enqueue_responses(mock_truncated("Hel"))
    guard.post_completion(max_completion_tokens=100, profile="regenerate")

    assert deepseek.requests[1].json == build_request(token_limit=65536)


@parametrize_delivery
def test_continue_merges_attempts_into_one_completion(deepseek, guard, stream, profile):
    deepseek.enqueue_responses(mock_truncated(PARTIAL_TEXT, reasoning=REASONING))
    response = guard.post_completion(stream=stream, profile=profile, token_limit=100)

    assert (response.outcome, response.text, response.body.count(b"sentences")) == ("ok", TEXT, 1)
    first, second = deepseek.requests
    assert (first.path, second.path) == ("/chat/completions", "/beta/chat/completions")
    prefix = {"role": "assistant", "content": "The West", "reasoning_content": REASONING, "prefix": True}
    assert second.json == first.json | {"messages": [*first.json["messages"], prefix], "max_tokens": 65436}

    parts = response.events or [json.loads(response.body)]
    assert {part["id"] for part in parts} == {guard.last_record.attempts[0].response_id}
    assert [response.body.count(marker) for marker in (b'"role"', b'"finish_reason":"', b"[DONE]")] == [
        1,
        1,
        int(stream),
    ]
    total_usage = parts[-1]["finish_guard"].pop("usage")
    assert (parts[-1]["finish_guard"], total_usage["completion_tokens"]) == (
        {"recovery": ["continue"], "attempts": 2},
        115,
    )
    completion_tokens = [attempt.token_usage.completion for attempt in guard.last_record.attempts]
    assert (completion_tokens, parts[-1]["usage"]["completion_tokens"], guard.last_record.discarded_tokens) == (
        [100, 15],
        115,
        0,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dialect", "options"),
    [("chat", {}), ("chat", NO_THINKING), ("chat", {"tools": True}), ("messages", {}), ("responses", {})],
    ids=["prefix", "prefix without thinking", "chat with tools", "messages", "responses"],
)
def test_merge_is_exact_at_every_offset_with_deepseek_parser(deepseek, start_proxy, dialect, options):
    guard = start_proxy(retry={"budget_per_second": 1e6}, policy={"resume": True, "length": "continue", "preamble": 0})
    sdk_clients = SdkClients(guard.url)
    request = build_request(dialect, token_limit=1000, **options)
    reasoning_tokens = [] if options is NO_THINKING else recipe.tokenize_reasoning("Let me think.")
    for offset in range(1, len(EDGE_CASE_TEXT)):
        partial_output = [*reasoning_tokens, *recipe.tokenize_text(EDGE_CASE_TEXT[:offset])]
        deepseek.reset()
        fault = FAULTS[offset // 3 % len(FAULTS)] if offset % 3 == 0 else None
        deepseek.enqueue_responses(
            create_response_factory(partial_output, "length", fault),
            create_response_factory(create_token_factory(EDGE_CASE_TEXT)),
        )
        if offset % 3 == 1:
            response = guard.send_request("POST", DIALECT_PATHS[dialect], json.dumps(request))
            assert (offset, extract_text(dialect, json.loads(response.body))) == (offset, EDGE_CASE_TEXT)
        else:
            completion = sdk_clients.assemble_stream(dialect, request)
            assert (offset, completion.text, completion.reasoning) == (
                offset,
                EDGE_CASE_TEXT,
                "".join(reasoning_tokens[:-1]),
            )
        assert len(deepseek.requests) == 2


@parametrize_dialect
@pytest.mark.parametrize("profile", ["continue", "continue,buffered"])
def test_multiple_continuations_merge_with_final_tool_call(deepseek, start_proxy, dialect, profile):
    guard = start_proxy(policy={"preamble": 60 if "buffered" in profile else 0})
    tokens = create_token_factory(TEXT, trailing_tokens=recipe.tokenize_tool_call("get_weather", city="杭州"))
    deepseek.enqueue_responses(
        *(create_response_factory(tokens, "length", fault_after=after) for after in (10, 14, 14)),
        create_response_factory(tokens),
    )
    request = build_request(dialect, tools=True)
    history_field = "input" if dialect == "responses" else "messages"
    response = SdkClients(f"{guard.url}/p/{profile}").assemble_stream(dialect, request)

    assert (response.reasoning, response.text, response.tool_calls) == (
        "Let me think.",
        TEXT,
        [("get_weather", {"city": "杭州"})],
    )
    assert response.recovery_info == {"recovery": ["continue"], "attempts": 4}
    assert (
        recipe.validate_request(dialect, request | {history_field: request[history_field] + response.next_messages})
        is None
    )


@parametrize_dialect
@pytest.mark.parametrize("failure", ["length", "aborted", "unknown tool"])
def test_failed_tool_call_after_flushed_text_is_requested_again(deepseek, start_proxy, dialect, failure):
    guard = start_proxy(policy={"preamble": 0, "resume": True, "length": "continue"})
    failed_response = mock_truncated(
        TEXT, reasoning="Hm", tool_calls=[ToolUse("rm" if failure == "unknown tool" else "get_weather", id="stale")]
    )
    failed_response = (
        failed_response
        if failure == "length"
        else replace(failed_response, finish_reason=failure.replace("unknown tool", "tool_calls"), completion_tokens=9)
    )
    deepseek.enqueue_responses(
        failed_response,
        create_response_factory(
            create_token_factory(TEXT, trailing_tokens=recipe.tokenize_tool_call("get_weather", city="杭州"))
        ),
    )
    response = SdkClients(guard.url).assemble_stream(dialect, build_request(dialect, tools=True, token_limit=100))

    assert (response.text, response.tool_calls) == (TEXT, [("get_weather", {"city": "杭州"})])
    assert deepseek.requests[1].max_tokens == (65536 if failure == "length" else 100)


def test_tool_history_disables_prefix_continuation(deepseek, guard):
    tool_call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    history = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": "a", "content": "Sunny"},
    ]
    deepseek.enqueue_responses(
        create_response_factory(create_token_factory(TEXT), fault="drop", fault_after=10),
        create_response_factory(create_token_factory(TEXT)),
    )

    assert guard.post_completion(stream=True, profile="resume", messages=history).text == TEXT


@parametrize_delivery
@pytest.mark.parametrize("dialect", ["chat", "messages"])
@pytest.mark.parametrize("echoes", [False, True])
def test_prefill_is_continued_with_or_without_echo(deepseek, start_proxy, dialect, stream, profile, echoes):
    guard = start_proxy(upstream={"continuation": "prefill"})
    deepseek.enqueue_responses(
        mock_truncated(PARTIAL_TEXT + " "),
        lambda request: mock_completion(TEXT if echoes else model.get_remaining_text(TEXT, request)),
    )
    text = fetch_completion_text(guard, dialect, stream, profile)

    first, second = deepseek.requests
    assert (text, second.path, second.prefix, second.messages[-1]["role"]) == (TEXT, first.path, None, "assistant")
    assert 'The West"' in second.body.decode()


@parametrize_delivery
def test_ignored_prefix_falls_back_to_follow_up(deepseek, start_proxy, stream, profile):
    deepseek.enqueue_responses(mock_truncated(PARTIAL_TEXT), mock_completion("The lake is in Hangzhou."))
    response = start_proxy(retry={"attempts": 1}).post_completion(stream=stream, profile=profile, token_limit=100)

    assert (response.text, model.get_anchor(deepseek.requests[2])) == (TEXT, PARTIAL_TEXT)


@parametrize_stream
def test_upstream_reasoning_field_name_is_preserved(deepseek, guard, stream):
    partial_output = {"role": "assistant", "reasoning": "Hm", "content": PARTIAL_TEXT}
    deepseek.enqueue_responses(
        mock_raw_response(
            *(
                [build_chat_chunk(**partial_output), build_chat_chunk("length"), DONE_EVENT]
                if stream
                else build_chat_body(("length", partial_output))
            )
        )
    )
    response = guard.post_completion(stream=stream, profile="continue,buffered", token_limit=100)

    assert (response.text, b'"reasoning":"Hm"' in response.body, b'"reasoning_content":"H' in response.body) == (
        TEXT,
        True,
        False,
    )
    assert deepseek.requests[1].messages[-1]["reasoning"] == "Hm"


def test_text_in_terminal_chunk_is_preserved(deepseek, guard):
    last = b'data: {"id": "a", "choices": [{"delta": {"content": " lies"}, "finish_reason": "length"}]}\n\n'
    deepseek.enqueue_responses(
        lambda request: mock_raw_response(
            *render_response(mock_completion("The West Lake", finish_reason="close"), request), last
        )
    )

    assert guard.post_completion(stream=True, profile="continue").text == TEXT


def test_client_prefix_is_extended_without_repetition(deepseek, guard):
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "The West", "prefix": True}]
    response = guard.send_request(
        "POST", "/p/continue/beta/chat/completions", json.dumps(build_request(messages=messages, token_limit=12))
    )

    assert "The West" + response.text == TEXT
    assert len(deepseek.requests[1].messages) == 2


def build_failing_continuations(case):
    text_history = [PARTIAL_TEXT]
    return {
        "rejected": ([mock_http_error(400, "No prefix here.")] * 2, "not_retryable"),
        "interrupted": ([mock_completion(finish_reason="aborted")] * 3, "attempts"),
        "only reasoning": ([mock_completion(reasoning="Hm")] * 4, "attempts"),
        "no anchor": ([mock_completion("Sure, here is the rest.")] * 4, "attempts"),
        "truncated again": (
            [
                create_continuation_factory(
                    " more", text_history=text_history, finish_reason="length", completion_tokens=100
                )
            ]
            * 3,
            "continuations",
        ),
    }[case]


@parametrize_delivery
@pytest.mark.parametrize("case", ["rejected", "interrupted", "only reasoning", "no anchor", "truncated again"])
def test_failed_continuation_returns_original_error(deepseek, guard, stream, profile, case):
    continuations, stop_reason = build_failing_continuations(case)
    deepseek.enqueue_responses(mock_truncated(PARTIAL_TEXT), *continuations)
    response = guard.post_completion(stream=stream, profile=profile, token_limit=100)

    assert (response.outcome, response.error["cause"], guard.last_record.gave_up) == (
        "output_truncated",
        "max_tokens",
        stop_reason,
    )
    assert (len(deepseek.requests), b"Sure" in response.body) == (1 + len(continuations), False)
    assert response.error["usage"]["completion_tokens"] == sum(
        attempt.token_usage.completion or 0 for attempt in guard.last_record.attempts
    )


def test_ceiling_bounds_all_continuations_and_last_one_is_not_a_probe(deepseek, start_proxy):
    guard = start_proxy(policy={"length": "continue", "max_tokens_ceiling": 210, "allow_length_up_to": 16})
    text_history = [PARTIAL_TEXT]
    deepseek.enqueue_responses(
        mock_truncated(PARTIAL_TEXT),
        *(
            create_continuation_factory(
                " on", text_history=text_history, finish_reason="length", completion_tokens=token_count
            )
            for token_count in (100, 10)
        ),
    )

    assert guard.post_completion(token_limit=100).outcome == "output_truncated"
    assert ([request.max_tokens for request in deepseek.requests], guard.last_record.gave_up) == (
        [100, 110, 10],
        "ceiling",
    )


@pytest.mark.parametrize(
    ("first", "request_fields"),
    [
        pytest.param(mock_truncated('{"a'), {"json_mode": True}, id="json"),
        pytest.param(mock_truncated("Hi", tool_calls=[ToolUse()]), {"tools": True}, id="tool-call"),
        pytest.param(mock_truncated("", reasoning="Hm"), {}, id="reasoning"),
        pytest.param(mock_truncated(PARTIAL_TEXT), {"response_format": {"type": "regex", "regex": ".*"}}, id="regex"),
    ],
)
def test_non_continuable_output_is_regenerated(deepseek, guard, first, request_fields):
    deepseek.enqueue_responses(first)
    response = guard.post_completion(profile="continue", token_limit=100, **request_fields)

    assert (response.body, deepseek.requests[1].max_tokens, deepseek.requests[1].prefix) == (
        deepseek.responses[1],
        65536,
        None,
    )


def test_continuation_tokens_are_discarded_after_regeneration(deepseek, guard):
    deepseek.enqueue_responses(
        mock_truncated(PARTIAL_TEXT),
        mock_completion(PARTIAL_TEXT, tool_calls=[ToolUse()], finish_reason="length", completion_tokens=131072),
    )
    response = guard.post_completion(profile="batch", tools=True, token_limit=100)

    assert response.body == deepseek.responses[2]
    assert [guard.last_record.get_token_fate(attempt) for attempt in guard.last_record.attempts] == [
        "discarded",
        "discarded",
        "delivered",
    ]


@parametrize_delivery
@pytest.mark.parametrize("continuation", ["prefix", "prefill", "follow_up"])
@pytest.mark.parametrize("repeats_anchor", [True, False], ids=["anchor repeated", "anchor ignored"])
def test_identical_rows_are_all_delivered_or_request_fails(
    deepseek, start_proxy, stream, profile, continuation, repeats_anchor
):
    table = "Stock by day:\n\n" + "| widget | 0 | none |\n" * 5 + "\nThat is all."
    offset = table.index("|") + 55
    deepseek.enqueue_responses(mock_truncated(table[:offset]))
    deepseek.default_response = lambda request: mock_completion(
        model.get_remaining_text(table, request) if repeats_anchor else table[offset:]
    )
    response = start_proxy(upstream={"continuation": continuation}).post_completion(
        stream=stream, profile=profile, token_limit=100
    )

    if repeats_anchor:
        assert (response.outcome, response.text, len(deepseek.requests)) == ("ok", table, 2)
    else:
        assert response.outcome == "output_truncated"


@parametrize_delivery
def test_copied_anchor_tag_does_not_leak_into_xml(deepseek, start_proxy, stream, profile):
    def copy_closing_tag(request):
        closing_tag = "<" + request.messages[-1]["content"].rpartition("<")[2]
        return mock_completion(f"{model.get_anchor(request)}{closing_tag}u</last>")

    document = "<first>Bai</first><last>Li</last>\n<first>Fu</first><last>Du</last>"
    deepseek.enqueue_responses(mock_truncated(document.removesuffix("u</last>")), copy_closing_tag)
    deepseek.default_response = lambda request: mock_completion(model.get_remaining_text(document, request))
    response = start_proxy(upstream={"continuation": "follow_up"}).post_completion(
        stream=stream, profile=profile, token_limit=100
    )

    assert b"last2" not in response.body
    assert response.outcome == "output_truncated" or response.text == document


@parametrize_delivery
@pytest.mark.parametrize(
    ("dialect", "continuation"), [("chat", "prefix"), ("chat", "prefill"), ("messages", "prefill")]
)
def test_text_that_ends_exactly_at_max_tokens_is_delivered(
    deepseek, start_proxy, stream, profile, dialect, continuation
):
    guard = start_proxy(upstream={"continuation": continuation})
    deepseek.enqueue_responses(
        mock_truncated(TEXT), lambda request: mock_completion(model.get_remaining_text(TEXT, request))
    )
    text = fetch_completion_text(guard, dialect, stream, profile)

    assert (text, len(deepseek.requests)) == (TEXT, 2)


def test_stalled_stream_is_resumed(deepseek, start_proxy):
    deepseek.enqueue_responses(mock_completion(PARTIAL_TEXT, finish_reason="stall"))
    assert start_proxy(timeouts={"stall": 0.5}).post_completion(stream=True, profile="resume").text == TEXT


def test_live_stream_with_resume_is_rescued_during_reasoning(deepseek, guard):
    deepseek.enqueue_responses(
        mock_completion(reasoning="Hm", tool_calls=[ToolUse(id="stale", arguments="")], finish_reason="aborted")
    )
    response = guard.post_completion(stream=True, tools=True, profile="resume,live")

    assert (response.outcome, b"stale" in response.body, b"call_00_sim" in response.body) == ("ok", False, True)


@pytest.mark.parametrize(
    ("mock_responses", "request_fields", "code"),
    [
        pytest.param([mock_completion("{", finish_reason="aborted")], {"json_mode": True}, "aborted", id="json"),
        pytest.param([mock_completion(PARTIAL_TEXT, finish_reason="aborted")], {"dialect": "fim"}, "aborted", id="fim"),
        pytest.param(
            [mock_completion(PARTIAL_TEXT, finish_reason="aborted")], {"logprobs": True}, "aborted", id="logprobs"
        ),
        pytest.param(
            [mock_completion(PARTIAL_TEXT, finish_reason="content_filter")], {}, "content_filter", id="filtered"
        ),
        pytest.param(
            [mock_completion(PARTIAL_TEXT + '\n<｜DSML｜invoke name="get_weather">')],
            {"tools": True},
            "invalid_tool_call",
            id="tool-markup",
        ),
        pytest.param(
            [
                mock_completion(PARTIAL_TEXT, finish_reason="aborted"),
                mock_completion(" Lake lies in", finish_reason="content_filter"),
            ],
            {},
            "content_filter",
            id="filtered-continuation",
        ),
        pytest.param(
            [mock_completion(PARTIAL_TEXT, finish_reason="aborted"), mock_http_error(400)],
            {},
            "aborted",
            id="rejected-continuation",
        ),
        pytest.param(
            [
                mock_completion(PARTIAL_TEXT, finish_reason="aborted"),
                *[mock_completion(" La", finish_reason=finish_reason) for finish_reason in ("drop", "error", "drop")],
            ],
            {},
            "aborted",
            id="attempts-exhausted",
        ),
    ],
)
def test_non_resumable_stream_returns_explicit_error(deepseek, guard, mock_responses, request_fields, code):
    deepseek.enqueue_responses(*mock_responses)
    response = guard.post_completion(stream=True, profile="resume,live", **request_fields)

    assert (response.outcome, len(deepseek.requests)) == (code, len(mock_responses))


@parametrize_stream
@pytest.mark.parametrize(
    "field_value", [b'"\xc5"', b"-Infinity", b'"\\ud83d"'], ids=["not UTF-8", "infinite", "lone surrogate"]
)
def test_nonstandard_json_value_does_not_break_merge(deepseek, guard, stream, field_value):
    message = {"content": " Lake lies here."}
    payload = b'{"odd":%b,"choices":[%b]}' % (
        field_value,
        json.dumps({"message": message, "delta": message, "finish_reason": "stop"}).encode(),
    )
    deepseek.enqueue_responses(
        mock_truncated(PARTIAL_TEXT),
        mock_raw_response(b"data: %b\n\n%b" % (payload, DONE_EVENT) if stream else payload),
    )

    assert (
        guard.post_completion(stream=stream, token_limit=100, profile="continue", prompt="\ud83d \\ud83d").text
        == PARTIAL_TEXT + " here."
    )
    assert deepseek.requests[1].messages[0]["content"] == "\ud83d \\ud83d"


@pytest.mark.parametrize(
    "choices",
    [
        [{"finish_reason": "stop"}],
        [{"message": {"content": 0}, "finish_reason": "stop"}],
        [{"message": {"content": " Lake lies here."}, "finish_reason": "stop"}] * 2,
    ],
    ids=["no message", "no text", "two choices"],
)
def test_malformed_continuation_returns_original_truncation_error(deepseek, guard, choices):
    deepseek.enqueue_responses(
        mock_truncated(PARTIAL_TEXT), *[mock_raw_response(json.dumps({"choices": choices}).encode())] * 4
    )
    assert guard.post_completion(token_limit=100, stop=["Lake"], profile="continue").outcome == "output_truncated"


@pytest.mark.parametrize("dialect", ["chat", "messages"])
def test_finished_completion_is_not_resumed(deepseek, guard, dialect):
    deepseek.enqueue_responses(
        mock_completion(PARTIAL_TEXT, finish_reason="no_done"),
        create_continuation_factory(", and that is all that I had to say."),
    )
    response = guard.post_completion(dialect, stream=True, profile="resume")

    assert (response.outcome, len(deepseek.requests)) == ("incomplete_response", 1)


@pytest.mark.parametrize("finish_reason", ["length", "aborted", "drop"])
def test_text_with_flushed_anchor_tag_is_not_continued(deepseek, start_proxy, finish_reason):
    guard = start_proxy(upstream={"continuation": "follow_up"}, policy={"length": "continue", "resume": True})
    leaking_response = mock_completion(
        [PARTIAL_TEXT, " in", "</last>", " the"], finish_reason=finish_reason, completion_tokens=100, chunk_delay=0.02
    )
    deepseek.enqueue_responses(
        mock_truncated(PARTIAL_TEXT),
        leaking_response,
        lambda request: mock_completion(model.get_anchor(request) + " city."),
    )

    assert (guard.post_completion(stream=True, token_limit=100).outcome, len(deepseek.requests)) == (
        "output_truncated",
        2,
    )
