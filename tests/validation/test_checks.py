import json

import pytest

from finish_guard.settings.policy import Policy
from finish_guard.simulator import ToolUse, mock_completion
from finish_guard.validation import checks
from tests.harness import CITY_SCHEMA
from tests.offline import DONE_EVENT, build_chat_body, build_chat_chunk, build_params, validate_offline
from tests.validation.all_dialects import format_verdict

PREFIX_MESSAGES = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "Hi", "prefix": True}]
SCHEMA_FIELDS = {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": CITY_SCHEMA}}}


def build_function_tool(name="get_weather", **extra_fields):
    return {"type": "function", "function": {"name": name, **extra_fields}}


def build_tool_fields(*tools):
    return {"tools": list(tools)}


@pytest.mark.parametrize(
    ("mock_response", "request_fields", "code", "expected_text"),
    [
        pytest.param(mock_completion(" \n\u3000\u200b"), {}, "empty_output", "has no text", id="whitespace"),
        pytest.param(mock_completion(reasoning="Hm"), {}, "empty_output", "reasoning but no text", id="only-reasoning"),
        pytest.param(
            mock_completion(reasoning="Hm"),
            {"stop": ["\n"]},
            "empty_output",
            "stop strings may have fired early",
            id="reasoning-with-stop",
        ),
        pytest.param(mock_completion(), {"stop": ["\n"]}, "empty_output", "has no text", id="empty-with-stop"),
        pytest.param(mock_completion(), {"stop": []}, "empty_output", "", id="empty-stop-list"),
        pytest.param(
            mock_completion('{"a": 1'), {"json_mode": True}, "invalid_json", "does not parse", id="unclosed-json"
        ),
        pytest.param(
            mock_completion('{"a": 1'),
            {"json_mode": True, "stop": "}"},
            "invalid_json",
            "stop strings may have cut it",
            id="unclosed-json-with-stop",
        ),
        pytest.param(
            mock_completion("```json\n{}\n```"), {"json_mode": True}, "invalid_json", "byte 0", id="fenced-json"
        ),
        pytest.param(mock_completion("{} and more"), SCHEMA_FIELDS, "invalid_json", "", id="trailing-text"),
        pytest.param(mock_completion('{"a": NaN}'), {"json_mode": True}, "invalid_json", "", id="nan"),
        pytest.param(
            mock_completion(completion_tokens=1),
            {"json_mode": True, "stop": "}"},
            "invalid_json",
            "",
            id="empty-json-with-stop",
        ),
        pytest.param(
            mock_completion("Hi", finish_reason="tool_calls"),
            {"tools": True, "json_mode": True},
            "invalid_tool_call",
            "there are none",
            id="text-without-tool-calls",
        ),
        pytest.param(
            mock_completion(finish_reason="tool_calls"),
            {"tools": True},
            "invalid_tool_call",
            "there are none",
            id="no-tool-calls",
        ),
        pytest.param(
            mock_completion(tool_calls=[ToolUse(id="")]),
            {"tools": True},
            "invalid_tool_call",
            "call 1 of 1 has no id",
            id="missing-id",
        ),
        pytest.param(
            mock_completion(tool_calls=[ToolUse(), ToolUse()]),
            {"tools": True},
            "invalid_tool_call",
            "call 2 of 2 repeats the id",
            id="duplicate-id",
        ),
        pytest.param(
            mock_completion(tool_calls=[ToolUse()]),
            {},
            "invalid_tool_call",
            "type that the request did not declare",
            id="no-tools-declared",
        ),
        pytest.param(
            mock_completion(tool_calls=[ToolUse("rm")]),
            {"tools": True},
            "invalid_tool_call",
            "function that the request did not",
            id="unknown-tool",
        ),
        pytest.param(
            mock_completion(tool_calls=[ToolUse(arguments="[]")]),
            {"tools": True},
            "invalid_tool_call",
            "not a JSON object",
            id="array-arguments",
        ),
        pytest.param(
            mock_completion(tool_calls=[ToolUse(arguments="{")], finish_reason="stop"),
            {"tools": True},
            "invalid_tool_call",
            "not a JSON",
            id="unclosed-arguments",
        ),
        pytest.param(
            mock_completion(tool_calls=[ToolUse(arguments=" ")]),
            {"tools": True},
            "invalid_tool_call",
            "its tool requires some",
            id="blank-arguments",
        ),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_unusable_completion_fails_unless_its_check_is_skipped(
    mock_response, request_fields, code, expected_text, stream
):
    error = validate_offline(mock_response, stream=stream, **request_fields).verdict

    assert error.code == code
    assert expected_text in error.message
    all_codes = ["empty_output", "invalid_json", "schema_mismatch", "invalid_tool_call"]
    assert (
        validate_offline(mock_response, stream=stream, policy={"skip_checks": all_codes}, **request_fields).code
        == "complete"
    )
    other_codes = [other_code for other_code in all_codes if other_code != code]
    assert (
        validate_offline(mock_response, stream=stream, policy={"skip_checks": other_codes}, **request_fields).code
        == code
    )


@pytest.mark.parametrize(
    ("mock_response", "request_fields"),
    [
        pytest.param(mock_completion(completion_tokens=1), {"stop": ["\n"]}, id="immediate-stop-sequence"),
        pytest.param(mock_completion(reasoning="Hm"), {"stop": ["END", "</think>"]}, id="stop-at-think-end"),
        pytest.param(
            mock_completion(reasoning="Hm"),
            {"dialect": "messages", "stop_sequences": ["</think>"]},
            id="messages-stop-at-think-end",
        ),
        pytest.param(mock_completion("<think>Hm"), {"stop": "</think>"}, id="inline-reasoning"),
        pytest.param(mock_completion(), {"messages": PREFIX_MESSAGES}, id="empty-after-prefix"),
        pytest.param(mock_completion(), {"dialect": "fim"}, id="empty-fim"),
        pytest.param(
            mock_completion(), {"dialect": "responses", "input": [{"type": "compaction_trigger"}]}, id="compaction"
        ),
        pytest.param(mock_completion(), {"dialect": "messages", "messages": PREFIX_MESSAGES}, id="messages-prefix"),
        pytest.param(
            mock_completion(finish_reason="pause_turn"), {"dialect": "messages", "json_mode": True}, id="pause-turn"
        ),
        pytest.param(mock_completion(' [1e999, "\\ud83d"]\n'), {"json_mode": True}, id="unusual-json"),
        pytest.param(mock_completion("not JSON"), {"response_format": {"type": "text"}}, id="text-format"),
        pytest.param(
            mock_completion("Let me look.", tool_calls=[ToolUse()], finish_reason="stop"),
            {"json_mode": True, "tools": True},
            id="tool-call-in-json-mode",
        ),
        pytest.param(
            mock_completion(tool_calls=[ToolUse(id="a"), ToolUse(id="b")]), {"tools": True}, id="two-tool-calls"
        ),
        pytest.param(
            mock_completion(tool_calls=[ToolUse(arguments="")]),
            build_tool_fields(build_function_tool()),
            id="no-parameters",
        ),
        pytest.param(
            mock_completion(tool_calls=[ToolUse(arguments="")]),
            build_tool_fields(build_function_tool(parameters={"required": []})),
            id="no-required-parameters",
        ),
        pytest.param(
            mock_completion(tool_calls=[ToolUse(arguments="")]),
            build_tool_fields(build_function_tool(parameters=True)),
            id="boolean-schema",
        ),
        pytest.param(
            mock_completion(tool_calls=[ToolUse("f99")]),
            build_tool_fields(*(build_function_tool(f"f{number}") for number in range(100))),
            id="many-tools",
        ),
        pytest.param(
            mock_completion(tool_calls=[ToolUse()]),
            build_tool_fields({"type": "deepseek_web_search"}, 7, {"function": 7}, build_function_tool()),
            id="malformed-tool-entries",
        ),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_valid_completion_passes(mock_response, request_fields, stream):
    assert validate_offline(mock_response, stream=stream, **request_fields).code == "complete"


@pytest.mark.parametrize(
    "usage",
    [pytest.param(None, id="no-usage"), pytest.param({"prompt_tokens": 0, "completion_tokens": 0}, id="zero-usage")],
)
def test_empty_output_with_stop_sequence_passes_without_token_counts(usage):
    assert validate_offline(build_chat_body(("stop", {"content": ""}), usage=usage), stop="\n").code == "complete"


def test_refusal_passes_in_json_mode():
    assert validate_offline(build_chat_body(("stop", {"refusal": "No."})), json_mode=True).code == "complete"


def test_custom_tool_call_needs_no_json_arguments():
    tool_calls = [{"id": "a", "type": "custom", "custom": {"name": "sh", "input": "ls"}}, {"id": "b", "type": "custom"}]
    body = build_chat_body(("tool_calls", {"tool_calls": tool_calls}))

    assert validate_offline(body, **build_tool_fields({"type": "custom", "custom": {"name": "sh"}})).code == "complete"
    assert validate_offline(body, tools=True).code == "invalid_tool_call"


def test_tool_call_fragments_without_index_are_merged():
    def build_fragment(id_=None, name=None, arguments=None):
        return build_chat_chunk(tool_calls=[{"id": id_, "function": {"name": name, "arguments": arguments}}])

    stream = [
        build_fragment("a", "get_"),
        build_fragment(None, "weather", "{"),
        build_fragment("a", "get_weather", "}"),
    ]
    tools = build_tool_fields(build_function_tool())
    result = validate_offline(
        [*stream, build_fragment("b", "get_weather", "{}"), build_chat_chunk("stop"), DONE_EVENT], stream=True, **tools
    )

    assert (
        result.code,
        [tool_call.id for tool_call in result.completion.get_or_create_choice().tool_calls.values()],
    ) == (
        "complete",
        ["a", "b"],
    )


@pytest.mark.parametrize(
    "markup", ["<｜DSML｜tool_calls>", "<｜｜DSML｜｜ calls>", "<|DSML|x>", "<｜tool▁calls▁begin｜>"]
)
@pytest.mark.parametrize(
    ("template", "is_unquoted"),
    [
        ("{}", True),
        ("I will call `f`: {}", True),
        ("A stray ` and {}", True),
        ("```\ncode\n```\n{}", True),
        ("```\n{}", True),
        ("```\n{}\nmore", True),
        ("```x``` {}", True),
        ("It starts with `{}`.", False),
        ("``{}`` and a stray `", False),
        ("Like so:\n```xml\n{}\n```\nDone.", False),
        ("> ```\n> {}\n> ```", False),
        ("1. ```\n   {}\n   ```", False),
        ("<code>{}</code>", False),
        ("`a` `{}` `b", False),
        ("  ~~~\n{}\n  ~~~", False),
        ("````\n```\n{}\n```\n````", False),
        ("```\n{}\n```\n```\nnever closed", False),
    ],
)
def test_tool_markup_is_rejected_unless_quoted_as_code(markup, template, is_unquoted):
    result = validate_offline(mock_completion(list(template.format(markup))), stream=True, tools=True)
    assert result.code == ("invalid_tool_call" if is_unquoted else "complete")


@pytest.mark.parametrize(
    ("text", "skipped", "code"),
    [
        pytest.param(" " * 1999, [], None, id="below-limit"),
        pytest.param("{" + " " * 1999, [], None, id="below-limit-after-brace"),
        pytest.param(" " * 2000 + "{", [], None, id="ended-by-brace"),
        pytest.param('{"' + " " * 2000, [], "invalid_json", id="inside-string"),
        pytest.param("{" + " \n" * 1000, [], "invalid_json", id="after-brace"),
        pytest.param(" " * 2000, [], "empty_output", id="only-whitespace"),
        pytest.param(" " * 2000, ["empty_output"], "invalid_json", id="empty-output-skipped"),
    ],
)
def test_stream_checker_detects_whitespace_run(text, skipped, code):
    error = checks.create_stream_checker(build_params(json_mode=True), Policy(skip_checks=skipped))(
        validate_offline(mock_completion([text])).completion
    )
    assert (error and error.code) == code
    assert error is None or error.cause == "blank_run"


@pytest.mark.parametrize(
    ("text", "finish_reason", "expected"),
    [
        pytest.param(" " * 50_000 + "{}", "stop", "complete", id="leading"),
        pytest.param('{"a":' + " \n" * 25_000 + "1}", "stop", "complete", id="inner"),
        pytest.param("{}" + "\n" * 50_000, "stop", "complete", id="trailing"),
        pytest.param(" " * 50_000, "stop", "empty_output/no_text", id="only-whitespace"),
        pytest.param("{" + " " * 50_000, "stop", "invalid_json/not_json", id="unclosed"),
        pytest.param(" " * 50_000, "length", "output_truncated/repetition", id="only-whitespace-truncated"),
        pytest.param("{" + " " * 50_000, "length", "output_truncated/repetition", id="unclosed-truncated"),
    ],
)
def test_finished_json_is_validated_regardless_of_whitespace(text, finish_reason, expected):
    assert (
        format_verdict(validate_offline(mock_completion([text], finish_reason=finish_reason), json_mode=True).verdict)
        == expected
    )


def collect_schema_checks(mock_response, policy=None, **request):
    schema_checks = checks.iter_schema_checks(
        build_params(**request), validate_offline(mock_response, **request).completion, Policy(**policy or {})
    )
    return [(json.loads(check.schema), check.document, check.build_error("#/type").message) for check in schema_checks]


def test_schema_checks_follow_request_and_policy():
    [(schema, document, message)] = collect_schema_checks(mock_completion("{}"), **SCHEMA_FIELDS)
    assert (schema, document) == (CITY_SCHEMA, b"{}")
    assert message.startswith("schema_mismatch: the JSON violates the request's schema at #/type.")
    assert not collect_schema_checks(mock_completion("{}"), {"skip_checks": ["schema_mismatch"]}, **SCHEMA_FIELDS)
    assert not collect_schema_checks(mock_completion("{}"), json_mode=True)

    tools = build_tool_fields(
        build_function_tool("lax", parameters={}),
        build_function_tool(parameters=CITY_SCHEMA, strict=True),
        build_function_tool("bare"),
    )
    tool_calls = mock_completion(tool_calls=[ToolUse("lax", "", "a"), ToolUse(id="b"), ToolUse("bare", id="c")])
    [(schema, document, message)] = collect_schema_checks(tool_calls, **tools, **SCHEMA_FIELDS)
    assert (schema, document) == (CITY_SCHEMA, b'{"city": "Hangzhou"}')
    assert message.startswith("invalid_tool_call: tool call 2 of 3 violates its tool's schema at #/type.")
    assert [check[:2] for check in collect_schema_checks(tool_calls, {"tool_schemas": "all"}, **tools)] == [
        ({}, b"{}"),
        (CITY_SCHEMA, document),
    ]
    assert not collect_schema_checks(tool_calls, {"tool_schemas": "off"}, **tools)
    assert not collect_schema_checks(tool_calls, {"skip_checks": ["invalid_tool_call"]}, **tools)
