"""A completion must satisfy the request's `tool_choice`, tool schemas, JSON mode and choice count."""

import json

import pytest

from finish_guard.settings.policy import Policy
from finish_guard.simulator import ToolUse, mock_completion
from finish_guard.validation import checks
from tests.offline import DONE_EVENT, build_chat_body, build_chat_chunk, build_params, validate_offline
from tests.validation.all_dialects import declare_tools, format_verdict, validate_in_all_dialects

TOOL_CHOICE_ERROR = "invalid_tool_call/tool_choice"
TOOLS = declare_tools(a={}, b={})
TEXT_MESSAGE = {"content": "Hi"}


def mock_tool_calls(*names):
    return mock_completion(tool_calls=[ToolUse(name, "{}", name) for name in names])


def build_tool_choice(chat_choice, messages_choice=None, responses_choice=None):
    choice_by_dialect = {"chat": chat_choice, "messages": messages_choice, "responses": responses_choice or chat_choice}
    return lambda dialect: TOOLS(dialect) | {"tool_choice": choice_by_dialect[dialect]}


AUTO = build_tool_choice("auto", {"type": "auto"})
NONE = build_tool_choice("none", {"type": "none"})
REQUIRED = build_tool_choice("required", {"type": "any"})
NAMED = build_tool_choice(
    {"type": "function", "function": {"name": "a"}}, {"type": "tool", "name": "a"}, {"type": "function", "name": "a"}
)


@pytest.mark.parametrize(
    ("choice", "passing", "failing"),
    [
        pytest.param(AUTO, ["Hi", mock_tool_calls("b")], [], id="auto"),
        pytest.param(NONE, ["Hi"], [mock_tool_calls("a")], id="none"),
        pytest.param(REQUIRED, [mock_tool_calls("b")], ["Hi"], id="required"),
        pytest.param(
            NAMED, [mock_tool_calls("a"), mock_tool_calls("b", "a")], ["Hi", mock_tool_calls("b")], id="named"
        ),
    ],
)
def test_tool_choice_is_enforced(choice, passing, failing):
    assert [validate_in_all_dialects(output, per_dialect=choice) for output in passing] == ["complete"] * len(passing)
    assert [validate_in_all_dialects(output, per_dialect=choice) for output in failing] == [TOOL_CHOICE_ERROR] * len(
        failing
    )


@pytest.mark.parametrize(("mode", "text_verdict"), [("auto", "complete"), ("required", TOOL_CHOICE_ERROR)])
def test_allowed_tools_is_enforced(mode, text_verdict):
    nested = {"mode": mode, "tools": [{"type": "function", "function": {"name": "a"}}]}
    flat = {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": "a"}]}
    choice = build_tool_choice({"type": "allowed_tools", "allowed_tools": nested}, responses_choice=flat)
    verdict = [
        validate_in_all_dialects(output, ["chat", "responses"], choice)
        for output in (mock_tool_calls("a"), mock_tool_calls("a", "b"), "Hi")
    ]

    assert verdict == ["complete", TOOL_CHOICE_ERROR, text_verdict]


def test_ignored_tool_choice_is_resampled(deepseek, guard):
    response = guard.post_completion(scenario="no_tool_call,ok", thinking={"type": "disabled"}, **REQUIRED("chat"))
    assert (response.body, len(deepseek.requests)) == (deepseek.responses[-1], 2)


def test_tool_choice_is_not_enforced_on_refusal_or_without_tools():
    assert validate_offline(build_chat_body(("stop", {"refusal": "No."})), **REQUIRED("chat")).code == "complete"
    assert validate_offline(mock_completion("Hi"), tool_choice="required").code == "complete"


def test_truncation_is_not_allowed_when_tool_call_is_required():
    verdict = validate_in_all_dialects(
        mock_completion("Hi", finish_reason="length"), per_dialect=REQUIRED, token_limit=99, policy={"length": "allow"}
    )
    assert verdict.startswith("output_truncated")


def test_server_tool_use_satisfies_tool_choice():
    def validate_chat(message, choice):
        tools = [{"type": "deepseek_web_search"}, *TOOLS("chat")["tools"]]
        return format_verdict(
            validate_offline(build_chat_body(("stop", TEXT_MESSAGE | message)), tools=tools, tool_choice=choice).verdict
        )

    def validate_messages(choice):
        content = [{"type": "server_tool_use", "name": "web_search"}, {"type": "text", "text": "Hi"}]
        body = json.dumps({"content": content, "stop_reason": "end_turn"}).encode()
        return format_verdict(validate_offline([body], "messages", **TOOLS("messages"), tool_choice=choice).verdict)

    def validate_responses(choice):
        output = [{"type": "web_search_call"}, {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}]
        body = json.dumps({"output": output, "status": "completed"}).encode()
        return format_verdict(validate_offline([body], "responses", **TOOLS("responses"), tool_choice=choice).verdict)

    search_fields = {"server_tool_calls": [{"index": 0}]}
    assert (
        validate_chat(search_fields, "required")
        == validate_chat(search_fields, {"type": "deepseek_web_search"})
        == "complete"
    )
    assert (
        validate_chat({}, {"type": "deepseek_web_search"})
        == validate_chat(search_fields, NAMED("chat")["tool_choice"])
        == TOOL_CHOICE_ERROR
    )
    assert validate_messages({"type": "any"}) == validate_messages({"type": "tool", "name": "web_search"}) == "complete"
    assert validate_responses("required") == validate_responses({"type": "web_search_preview"}) == "complete"
    assert (
        validate_messages({"type": "tool", "name": "a"})
        == validate_responses({"type": "file_search"})
        == TOOL_CHOICE_ERROR
    )


@pytest.mark.parametrize(
    ("tool_type", "expected"),
    [("deepseek_web_search", "complete"), ("deepseek_read_url", "complete"), ("computer_20251124", TOOL_CHOICE_ERROR)],
)
def test_tool_call_is_optional_with_deepseek_web_tools(tool_type, expected):
    def build_fields(dialect):
        fields = REQUIRED(dialect)
        return fields | {"tools": [*fields["tools"], {"type": tool_type, "name": tool_type}]}

    assert validate_in_all_dialects("Hi", per_dialect=build_fields) == expected


def test_ignored_tool_choice_is_reported_before_empty_output():
    assert validate_in_all_dialects(mock_completion(), per_dialect=REQUIRED) == TOOL_CHOICE_ERROR


def test_legacy_function_call_is_validated():
    request = {"functions": [{"name": "f", "parameters": {"required": ["x"]}}], "function_call": {"name": "f"}}
    chunks = [build_chat_chunk(function_call={"name": "f"}), build_chat_chunk(function_call={"arguments": '{"x": 1}'})]

    assert (
        validate_offline([*chunks, build_chat_chunk("function_call"), DONE_EVENT], stream=True, **request).code
        == "complete"
    )
    assert (
        validate_offline([chunks[0], build_chat_chunk("function_call"), DONE_EVENT], stream=True, **request).code
        == "invalid_tool_call"
    )
    assert format_verdict(validate_offline(mock_completion("Hi"), **request).verdict) == TOOL_CHOICE_ERROR
    assert (
        validate_offline(mock_completion(tool_calls=[ToolUse()], finish_reason="function_call"), tools=True).code
        == "complete"
    )


SAVE_SCHEMA = {"properties": {"path": {}, "text": {}, "wait": {"default": True}}, "required": ["path", "text", "wait"]}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"path": "a", "text": null, "more": 1}', "complete"),
        ('{"p\\u0061th": "a", "text": ""}', "complete"),
        ("{}", "invalid_tool_call/missing_arguments"),
        ('{"path": "text"}', "invalid_tool_call/missing_arguments"),
        ('{"arguments": {"path": "a", "text": ""}}', "invalid_tool_call/missing_arguments"),
        ('["path", "text"]', "invalid_tool_call/bad_arguments"),
    ],
)
def test_required_arguments_are_enforced(arguments, expected):
    assert (
        validate_in_all_dialects(
            mock_completion(tool_calls=[ToolUse("save", arguments)]), per_dialect=declare_tools(save=SAVE_SCHEMA)
        )
        == expected
    )


@pytest.mark.parametrize(
    "schema",
    [
        pytest.param({"required": True}, id="boolean"),
        pytest.param({"required": [7]}, id="non-string"),
        pytest.param({"properties": {"a": {"required": ["b"]}}}, id="nested"),
    ],
)
def test_only_top_level_list_of_required_names_is_enforced(schema):
    assert validate_in_all_dialects(mock_tool_calls("f"), per_dialect=declare_tools(f=schema)) == "complete"


def test_required_keys_of_large_arguments_are_checked(deepseek, start_proxy):
    guard = start_proxy(policy={"hand_over": []})
    request = declare_tools(save=SAVE_SCHEMA)("chat")
    for arguments, cause in (
        ({"path": "a" * 600_000}, "missing_arguments"),
        ({"path": "a" * 600_000, "text": ""}, None),
    ):
        mock_response = deepseek.default_response = mock_completion(tool_calls=[ToolUse("save", json.dumps(arguments))])

        assert list(
            checks.iter_schema_checks(
                build_params(**request), validate_offline(mock_response, **request).completion, Policy()
            )
        )
        assert (guard.post_completion(**request).error or {}).get("cause") == cause


@pytest.mark.parametrize(
    ("patch", "is_complete"),
    [
        ("*** Begin Patch\n*** Delete File: a\n*** End Patch", True),
        ("<<'EOF'\n*** Begin Patch\n*** Delete File: a\n*** End Patch\nEOF\n", True),
        ("  *** Begin Patch\n  *** Delete File: a\n  *** End Patch\n", True),
        ("--- a\n+++ b\n@@ -1 +1 @@\n-x\n+y\n", True),
        ("*** Begin Patch\n*** Add File: a\n+x", False),
        ("*** Begin Patch\n*** Add File: a\n+*** End Patch\n", False),
        ("*** Begin Patch\n*** Delete File: a\n*** End Pa", False),
    ],
)
def test_patch_requires_end_marker(patch, is_complete):
    expected = "complete" if is_complete else "invalid_tool_call/cut_call"
    as_function = mock_completion(tool_calls=[ToolUse("apply_patch", json.dumps({"input": patch}))])
    assert validate_in_all_dialects(as_function, per_dialect=declare_tools(apply_patch={})) == expected
    assert (
        validate_in_all_dialects(
            mock_completion(tool_calls=[ToolUse("a", json.dumps({"input": patch}))]), per_dialect=TOOLS
        )
        == "complete"
    )

    custom = {"type": "custom", "custom": {"name": "apply_patch"}}
    tool_call = {"id": "a", "type": "custom", "custom": {"name": "apply_patch", "input": patch}}
    assert (
        format_verdict(
            validate_offline(build_chat_body(("tool_calls", {"tool_calls": [tool_call]})), tools=[custom]).verdict
        )
        == expected
    )


def test_truncated_tool_call_is_reported_before_unknown_tool():
    mock_response = mock_completion(
        tool_calls=[ToolUse("nonesuch", "{}", "a"), ToolUse("apply_patch", '{"input": "*** Begin Patch"}', "b")]
    )
    assert (
        validate_in_all_dialects(mock_response, per_dialect=declare_tools(apply_patch={}))
        == "invalid_tool_call/cut_call"
    )


@pytest.mark.parametrize("scalar", ["1", ' "{}"', "null", "true"])
def test_json_object_mode_rejects_scalar(scalar):
    assert validate_in_all_dialects(scalar, ["chat", "responses"], json_mode=True) == "invalid_json/json_scalar"
    # The Messages request has a schema that accepts any JSON value.
    assert validate_in_all_dialects(scalar, ["messages"], json_mode=True) == "complete"
    assert validate_in_all_dialects(f" [{scalar}]", json_mode=True) == "complete"


@pytest.mark.parametrize("dialect", ["chat", "fim"])
def test_too_few_choices_is_incomplete(dialect):
    assert validate_in_all_dialects("Hi", [dialect], n=2) == "incomplete_response/too_few_choices"
    assert (
        validate_in_all_dialects("Hi", [dialect], n=1)
        == validate_offline(build_chat_body(("stop", TEXT_MESSAGE), ("stop", TEXT_MESSAGE)), n=2).code
        == "complete"
    )
