"""Boundary values of the checks. Mutation testing showed that no other test covers these thresholds."""

import json

import pytest

from finish_guard.simulator import ToolUse, mock_completion
from tests.harness import CITY_SCHEMA
from tests.offline import build_chat_body, validate_offline
from tests.validation.all_dialects import declare_tools, format_verdict, validate_in_all_dialects

LEAK = "<｜User｜>"


def validate_truncated(completion_tokens, prompt_tokens=50, reasoning_tokens=0, **request):
    details = {"reasoning_tokens": reasoning_tokens}
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "completion_tokens_details": details,
    }
    return validate_offline(build_chat_body(("length", {"content": "The West"}), usage=usage), **request).verdict


@pytest.mark.parametrize(
    ("completion_tokens", "prompt_tokens", "cause"),
    [
        (8996, 50, "max_tokens"),
        (8995, 20, "server_cap"),
        (206, 50, "context"),
        (78, 50, "server_cap"),  # A total of 128 tokens is too small for a context window.
        (3022, 50, "context"),
        (2950, 50, "context"),
        (2951, 50, "context"),
        (2952, 50, "server_cap"),
        (2946, 50, "context"),
        (2945, 50, "server_cap"),
        (2998, 4, "server_cap"),  # With a 4-token prompt, either count could be the round number.
        (777, 16384, "context"),
        (777, 16383, "server_cap"),
        (4096, 28672, "context"),
        (4096, 28000, "server_cap"),
    ],
)
def test_truncation_cause_follows_token_counts(completion_tokens, prompt_tokens, cause):
    assert validate_truncated(completion_tokens, prompt_tokens, token_limit=9000).cause == cause


@pytest.mark.parametrize(
    ("completion_tokens", "cause"), [(65536, "default_cap"), (65540, "default_cap"), (65541, "context")]
)
def test_default_limit_takes_precedence_over_long_prompt(completion_tokens, cause):
    assert validate_truncated(completion_tokens, prompt_tokens=65536).cause == cause


@pytest.mark.parametrize(("reasoning_tokens", "cause"), [(50, "max_tokens"), (51, "reasoning")])
def test_cause_is_reasoning_above_half_of_tokens(reasoning_tokens, cause):
    error = validate_truncated(100, reasoning_tokens=reasoning_tokens, token_limit=100)

    assert error.cause == cause
    assert "max_tokens=100" in error.description and f" {reasoning_tokens} " in error.description
    assert "max_completion_tokens" not in error.hint


@pytest.mark.parametrize(("max_tokens", "is_probe"), [(None, False), (1, True), (16, True), (17, False)])
def test_probe_hint_requires_small_max_tokens(max_tokens, is_probe):
    assert ("probe" in validate_truncated(max_tokens or 100, token_limit=max_tokens).hint) == is_probe


def test_repetition_in_tool_arguments_is_detected():
    mock_response = mock_completion(
        "I will.", tool_calls=[ToolUse(arguments='{"city": "' + "again and " * 200)], finish_reason="length"
    )

    assert validate_offline(mock_response, tools=True).verdict.cause == "repetition"


@pytest.mark.parametrize(
    ("text", "is_quoted"),
    [
        (f"Like so:\n\nmore\n\n    {LEAK}\n\nDone.", True),
        (f"Like so:\n\nmore\n    {LEAK}\n\nDone.", False),
        (f"<code>a</code> and <code>{LEAK}</code>", True),
        (f"<code>a</code> <code>b</code> {LEAK} <code>c</code>", False),
        (f"A{LEAK} and <code>c</code>", False),
        (f"`a`{LEAK} `b`", False),
        (f"``a`` and ``{LEAK}``", True),
        (f"They write ```\n{LEAK}\n```\n", False),
        (f"<｜begin <｜Assistant｜>` {LEAK}", False),
        (f"`<｜EOT｜>`{LEAK}", False),
    ],
)
def test_marker_passes_only_inside_markdown_quotation(text, is_quoted):
    assert validate_in_all_dialects(text) == ("complete" if is_quoted else "leaked_markup/control_token")


@pytest.mark.parametrize(
    ("text", "is_tool_call"),
    [
        ('<invoke name="look"/>', True),
        ('Use <invoke name="look"> with care.<br/>', False),
        ('<invoke name="look">a</invoke> is wrong, and so is <invoke name="other">a</invoke>', False),
        ("<look>anything</look>", True),
        ("Do <look>closely</look>", False),
        ("Do <look>closely</look>:\n<look><city>a</city></look>", True),
        ("First this.\nThen:\nlook(city=1)", True),
        ('look({"city": {"a": 1}})', True),
        ("ping({})", True),
        ('ping({"a": 1})', False),
        ('look({"town": 1})', False),
    ],
)
def test_inline_tool_call_detection_boundaries(text, is_tool_call):
    verdict = validate_in_all_dialects(text, per_dialect=declare_tools(look=CITY_SCHEMA, ping={"type": "object"}))

    assert verdict == ("invalid_tool_call/call_in_text" if is_tool_call else "complete")


def validate_single_tool_call(tool_type, name, payload, tools):
    tool_call = {
        "id": "a",
        "type": tool_type,
        tool_type: {"name": name, "input" if tool_type == "custom" else "arguments": payload},
    }
    return format_verdict(
        validate_offline(build_chat_body(("tool_calls", {"tool_calls": [tool_call]})), tools=tools).verdict
    )


@pytest.mark.parametrize(
    ("patch", "is_truncated"),
    [("{}", True), ('{"input": "*** Be', True), ("*** Beg", True), ('{"path": "a"}', False), ("--- a\n+++ b", False)],
)
def test_patch_truncated_before_begin_marker_is_rejected(patch, is_truncated):
    tools = [{"type": "custom", "custom": {"name": "apply_patch"}}]

    assert validate_single_tool_call("custom", "apply_patch", patch, tools) == (
        "invalid_tool_call/cut_call" if is_truncated else "complete"
    )


def test_custom_tool_call_must_name_declared_tool():
    tools = [{"type": "custom", "custom": {"name": "run"}}]

    assert validate_single_tool_call("custom", "walk", "ls", tools) == "invalid_tool_call/unknown_tool"


@pytest.mark.parametrize(
    ("key", "end", "expected"),
    [("city", None, "complete"), ("town", None, "missing_arguments"), ("city", -1, "bad_arguments")],
)
def test_large_arguments_get_same_verdicts(key, end, expected):
    arguments = json.dumps({key: "a" * 600_000})[:end]

    assert validate_single_tool_call(
        "function", "look", arguments, declare_tools(look=CITY_SCHEMA)("chat")["tools"]
    ).endswith(expected)


STRICT_TOOL = {"type": "function", "name": "look", "strict": True, "parameters": CITY_SCHEMA}


def test_tool_call_without_schema_does_not_skip_next_schema_check():
    mock_response = mock_completion("", tool_calls=[ToolUse("ping", "{}", "a"), ToolUse("look", '{"city": 1}', "b")])

    error = validate_offline(
        mock_response, "responses", tools=[{"type": "function", "name": "ping"}, STRICT_TOOL]
    ).verdict

    assert format_verdict(error) == "invalid_tool_call/tool_schema"
    assert "tool call 2 of 2" in error.description


@pytest.mark.parametrize(
    ("namespace", "arguments", "expected"),
    [
        ("strict", '{"city": "a"}', "complete"),
        ("strict", '{"city": 1}', "invalid_tool_call/tool_schema"),
        ("strict", "{}", "invalid_tool_call/missing_arguments"),
        ("loose", "{}", "complete"),
    ],
)
def test_tool_call_is_validated_in_its_namespace(namespace, arguments, expected):
    tools = [
        {"type": "namespace", "name": "strict", "tools": [STRICT_TOOL]},
        {"type": "namespace", "name": "loose", "tools": [{"type": "function", "name": "look"}]},
    ]
    tool_call = {
        "type": "function_call",
        "call_id": "a",
        "name": "look",
        "namespace": namespace,
        "arguments": arguments,
    }
    response = json.dumps({"status": "completed", "output": [tool_call]}).encode()

    assert format_verdict(validate_offline([response], "responses", tools=tools).verdict) == expected


@pytest.mark.parametrize("text", ["[1]", "{}", '"a"'])
def test_closed_json_at_max_tokens_is_complete(text):
    usage = {"prompt_tokens": 5, "completion_tokens": 100}

    assert (
        validate_offline(build_chat_body(("stop", {"content": text}), usage=usage), token_limit=100).verdict
        == "complete"
    )


@pytest.mark.parametrize(("marker", "cause"), [(LEAK, "control_token"), ("<｜DSML｜invoke", "tool_markup")])
def test_json_string_delimiter_does_not_quote_marker(marker, cause):
    verdict = validate_in_all_dialects(
        f'{{"a": "{marker}"}}', dialects=["chat"], response_format={"type": "json_object"}
    )

    assert verdict == f"leaked_markup/{cause}"


def test_text_between_two_think_blocks_passes():
    assert validate_in_all_dialects("<think>Hm.</think>Hangzhou.<think>Done.</think>") == "complete"


def test_trailing_leak_is_detected_far_from_quoted_marker():
    text = f"`{LEAK}`\n" + "Some plain words.\n" * 40_000 + LEAK

    assert (
        format_verdict(validate_offline(build_chat_body(("stop", {"content": text}))).verdict)
        == "leaked_markup/control_token"
    )


@pytest.mark.parametrize("city", ['"an empty look {} here"', '[{"a": 1}]', '"look{"'])
def test_inline_tool_call_with_nested_braces_is_detected(city):
    verdict = validate_in_all_dialects(f'look({{"city": {city}}})', per_dialect=declare_tools(look=CITY_SCHEMA))

    assert verdict == "invalid_tool_call/call_in_text"
