"""Internal markup that leaks into a completion, and valid completions that resemble it."""

import json

import pytest

from finish_guard.simulator import ToolUse, mock_completion
from tests.offline import validate_offline
from tests.validation.all_dialects import (
    DIALECTS,
    classify_completion,
    declare_tools,
    format_verdict,
    validate_in_all_dialects,
)

ALL_DIALECTS = (*DIALECTS, "fim")
INVOKE = '<｜DSML｜invoke name="get_weather">'
TOOL_CALL = f'{INVOKE}\n<｜DSML｜parameter name="city" string="true">Paris</｜DSML｜parameter>\n</｜DSML｜invoke>'
SAVE_TOOL = declare_tools(save={"properties": {"content": {}, "city": {}}})
BOS = "<｜begin▁of▁sentence｜>"


@pytest.mark.parametrize(
    "markup",
    [
        "<｜DSML｜ calls>",
        "</｜｜DSML｜｜parameter>",
        "<‖DSML‖tool_calls>",
        "<\n|DSML|\ninvoke>",
        "< | DSML | tool_calls>",
        "｜DSML｜tool_calls>",
        '<DSML:invoke name="f">',
        "<｜tool▁sep｜>",
        "<|tool_calls_begin|>",
        "<｜tool▁outputs▁end｜>",
    ],
)
def test_tool_markup_variants_are_detected(markup):
    assert validate_in_all_dialects(f"One moment.{markup} x", tools=True) == "invalid_tool_call/tool_markup"
    assert validate_in_all_dialects(f"One moment.{markup} x", ALL_DIALECTS) == "leaked_markup/tool_markup"
    assert validate_in_all_dialects(f"| Marker | `{markup.replace(chr(10), '')}` |", ALL_DIALECTS) == "complete"


@pytest.mark.parametrize(
    "text",
    [
        "| Format | DSML | XML |\n|---|---|---|\n|DSML|1999|",
        '<dsml:dsml xmlns:dsml="x"> is Directory Services Markup, or DSML.',
        "In F#, `f <| x` and a <| b |> c are pipes.",
        "<｜ref｜>the cat<｜/ref｜><｜box｜>[1, 2, 3, 4]<｜/box｜>",
        "GPT-2 puts <|endoftext|> between documents.",
        "GPT-2's end token is <|endoftext|>",
        f'It starts with "{BOS}", or “{BOS}”.',
        f"Like this:\n\n    {INVOKE}\n    {BOS}\n\nThat is all.",
        "<think>\nTwo and two.\n</think>\n\nIt is 4.",
        "Two and two.\n</think>\n\nIt is 4.",
        "Thoughts go between <think> and </think>",
        "The closing tag is </think>",
        f"Each prompt starts with {BOS} and goes on with <｜User｜>, then <｜Assistant｜>.",
        f"DeepSeek's first token is {BOS}",
        f"It has a first token ({BOS}), written **{BOS}**: {BOS}.",
        f"模板以 {BOS} 开头，以 <｜Assistant｜>。",
        "The roles:\n- <｜User｜>\n- <｜Assistant｜>",
        f"A call opens with {INVOKE} and closes with </｜DSML｜invoke>.",
        "<thinking>Two and two.</thinking>\nIt is 4.",
        "<think> and its closing tag wrap the reasoning.",
        "<analysis>Sales rose.</analysis>",
    ],
)
def test_text_resembling_leaked_markup_passes(text):
    assert validate_in_all_dialects(text, ALL_DIALECTS) == validate_in_all_dialects(text, tools=True) == "complete"


@pytest.mark.parametrize(
    "token", [BOS, "<｜end▁of▁sentence｜>", "<|end_of_sentence|>", "<｜User｜>", "<｜fim▁hole｜>", "<|im_end|>\n"]
)
def test_control_token_is_rejected_unless_quoted_or_prompted(token):
    assert validate_in_all_dialects(f"Done.{token}", ALL_DIALECTS) == "leaked_markup/control_token"
    assert (
        validate_in_all_dialects(mock_completion(f"Done.{token}", tool_calls=[ToolUse()]), tools=True)
        == "leaked_markup/control_token"
    )
    assert validate_in_all_dialects(f"```\n{token}\n```", ALL_DIALECTS) == "complete"
    assert validate_in_all_dialects(f"Done.{token}", ALL_DIALECTS, prompt=f"Finish with {token}") == "complete"


@pytest.mark.parametrize(
    "text",
    [
        f"Done. {BOS}",
        f"The plan: {BOS}",
        f"the quick{BOS} brown",
        f"*She smiles.*{BOS}",
        f"好的。 {BOS}",
        f"See {BOS}<｜User｜>Hi",
    ],
)
def test_control_token_outside_sentence_is_rejected(text):
    assert validate_in_all_dialects(text) == "leaked_markup/control_token"


@pytest.mark.parametrize(
    "tag", ["thinking", "thought", "reasoning", "seed:think", "deepseek_thought", "inner-thoughts"]
)
def test_reasoning_only_output_under_other_tags_is_rejected(tag):
    text = f"<{tag}>\nI should look.\n</{tag}>"

    assert classify_completion(text) == classify_completion(f"<{tag}>I should") == "proof/think_tag"
    assert (
        validate_in_all_dialects(text, prompt=f"Put it all in {tag} tags.")
        == validate_in_all_dialects(f"{text} Yes.")
        == "complete"
    )


@pytest.mark.parametrize(
    "text", ["It is B.</think>Answer: B", "</think>Yes.", "\n</think>\n\nYes.", "**B**</think>**B**"]
)
def test_unspaced_or_leading_think_end_tag_is_rejected_without_reasoning_field(text):
    assert validate_in_all_dialects(text, ALL_DIALECTS) == "leaked_markup/think_tag"
    assert validate_in_all_dialects(text, prompt="End your thoughts with </think>") == "complete"


@pytest.mark.parametrize("pattern", ["sed s/.*</think>//", "sed 's/</think>//'", r"^[\s\S]*?</think>", r"a</think>\s*"])
def test_think_tag_in_regex_passes(pattern):
    text = f"Strip it with {pattern} and go on."

    assert (
        validate_in_all_dialects(text) == validate_in_all_dialects(mock_completion(text, reasoning="Hm")) == "complete"
    )


@pytest.mark.parametrize(
    "text", ["<think>Hm", "\n<think>\nHm.\n</think>\n\n", "<think></think>", "<think> hm</think>", "Hm.\n</think>\n"]
)
def test_text_with_only_think_block_is_rejected(text):
    assert validate_in_all_dialects(text, ALL_DIALECTS) == "leaked_markup/think_tag"
    assert validate_in_all_dialects(mock_completion(text, tool_calls=[ToolUse()]), tools=True) == "complete"
    assert validate_in_all_dialects(text, ALL_DIALECTS, prompt="Reply with a <think> block.") == "complete"
    assert (
        validate_in_all_dialects(mock_completion(text, finish_reason="length"), policy={"length": "allow"}) == "allowed"
    )


@pytest.mark.parametrize("marker", [BOS, "</think>", "<｜DSML｜tool_calls>", INVOKE])
@pytest.mark.parametrize(
    "template",
    [
        pytest.param("模型用{}表示边界。", id="between-letters"),
        pytest.param("它会输出{}，然后停止。", id="before-comma"),
        pytest.param("这个标记是{}。", id="before-period"),
        pytest.param("在模板里，{}表示边界。", id="after-comma"),
        pytest.param("特殊标记（{}）不会显示。", id="in-parentheses"),
        pytest.param("モデルは{}を出力します。", id="japanese"),
        pytest.param("The model writes {} at a boundary.", id="english"),
    ],
)
def test_a_marker_inside_a_sentence_passes_in_any_language(template, marker):
    assert validate_in_all_dialects(mock_completion(template.format(marker), reasoning="Hm"), tools=True) == "complete"


@pytest.mark.parametrize(
    ("mock_response", "expected"),
    [
        pytest.param(BOS, "proof/control_token", id="only-token"),
        pytest.param(f"\n{BOS * 300} <|im_end|>\n", "proof/control_token", id="only-tokens"),
        pytest.param(f"Done.{BOS}", "suspicion/control_token", id="token-after-text"),
        pytest.param(f"好的{BOS}", "suspicion/control_token", id="token-after-chinese"),
        pytest.param(f"the quick{BOS} brown", "suspicion/control_token", id="token-inside-text"),
        pytest.param(mock_completion(BOS, tool_calls=[ToolUse()]), "suspicion/control_token", id="token-beside-call"),
        pytest.param("Hm.\n</think>\n", "proof/think_tag", id="only-inline-reasoning"),
        pytest.param("结束标记是</think>", "suspicion/think_tag", id="tag-ends-chinese-sentence"),
        pytest.param(mock_completion("It is 4.</think>", reasoning="Hm"), "suspicion/think_tag", id="tag-after-answer"),
        pytest.param("ok</think>ay", "suspicion/think_tag", id="tag-inside-word"),
        pytest.param(f"我来查一下{TOOL_CALL}", "proof/tool_markup", id="call-after-chinese"),
        pytest.param(f"{TOOL_CALL}\nI will wait.", "proof/tool_markup", id="call-before-text"),
        pytest.param(f"Looking.\n{INVOKE}\nPar", "proof/tool_markup", id="unclosed-call"),
        pytest.param('<｜DSML｜tool_calls>\n{"name": "f"}', "proof/tool_markup", id="marker-before-json"),
        pytest.param("Looking.\n<｜DSML｜tool_calls>", "proof/tool_markup", id="trailing-marker"),
        pytest.param("<｜DSML｜tool_calls>\nThat opens the calls.", "suspicion/tool_markup", id="marker-before-prose"),
        pytest.param("Calls open with <｜DSML｜tool_calls>", "suspicion/tool_markup", id="marker-ends-sentence"),
    ],
)
def test_marker_is_proof_only_as_tool_call_or_entire_text(mock_response, expected):
    assert classify_completion(mock_response, tools=True) == expected


def test_stray_think_end_tag_is_rejected_when_reasoning_is_separate():
    assert validate_in_all_dialects(mock_completion("ok</think>ay", reasoning="Hm")) == "leaked_markup/think_tag"
    assert (
        validate_in_all_dialects(mock_completion("So it is 4. </think>\n\nIt is 4.", reasoning="Hm"))
        == "leaked_markup/think_tag"
    )
    assert validate_in_all_dialects(mock_completion("It ends at `</think>`.", reasoning="Hm")) == "complete"
    assert (
        validate_in_all_dialects(mock_completion("Drop all before </think> and keep the rest.", reasoning="Hm"))
        == "complete"
    )
    assert validate_in_all_dialects(mock_completion("<think>Hm</think>Yes.", reasoning="Hm")) == "complete"


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("<｜DSML｜function_calls", "complete"),
        ("<｜DSML｜ calls>\n", "complete"),
        ("<｜tool▁calls▁begin｜>", "complete"),
        (f"<｜DSML｜tool_calls>\n{INVOKE}", "invalid_tool_call/tool_markup"),
        ('<｜DSML｜tool_calls>\n<invoke name="get_weather">', "invalid_tool_call/tool_markup"),
        (INVOKE, "invalid_tool_call/tool_markup"),
        ("</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>", "complete"),
        ("<｜tool▁call▁end｜>", "complete"),
        (TOOL_CALL, "invalid_tool_call/tool_markup"),
    ],
)
def test_stray_outer_markers_pass_with_complete_tool_calls(markup, expected):
    assert (
        validate_in_all_dialects(mock_completion(f"Looking.\n\n{markup}", tool_calls=[ToolUse()]), tools=True)
        == expected
    )
    assert validate_in_all_dialects(f"Looking.\n\n{markup}", tools=True) == "invalid_tool_call/tool_markup"


@pytest.mark.parametrize("escaped", [False, True])
@pytest.mark.parametrize(
    ("value", "leaked"),
    [
        ('Paris</｜DSML｜paramter>\n<｜DSML｜parameter name="unit">C', True),
        ("<｜DSML｜parameter>", True),
        ("Paris<｜tool▁call▁end｜>", True),
        ("OPEN = \"<｜DSML｜parameter\"\nCLOSE = '</｜DSML｜parameter>'", False),
        (f"```xml\n{INVOKE}\n```", False),
        (f"Calls start with `{INVOKE}`.", False),
        ("prompt = text + <|im_end|>", False),
    ],
)
def test_markup_in_tool_argument_is_rejected_unless_quoted(value, leaked, escaped):
    mock_response = mock_completion(tool_calls=[ToolUse(arguments=json.dumps({"city": value}, ensure_ascii=escaped))])

    assert validate_in_all_dialects(mock_response, tools=True) == (
        "invalid_tool_call/tool_markup" if leaked else "complete"
    )
    assert validate_in_all_dialects(mock_response, tools=True, prompt="Document DSML and <｜tool▁sep｜>.") == "complete"
    image = "data:image/png;base64,AAAADSMLAAAAAAAAAAAAAAAA"
    assert classify_completion(mock_response, tools=True, prompt=image) == (
        "proof/tool_markup" if leaked else "complete"
    )


def test_merged_parameter_is_rejected_regardless_of_prompt():
    def validate_saved_content(content):
        tool_call = ToolUse("save", json.dumps({"content": content}))
        return validate_in_all_dialects(
            mock_completion(tool_calls=[tool_call]), per_dialect=SAVE_TOOL, prompt=f"Never write {TOOL_CALL}"
        )

    assert (
        validate_saved_content('Hi</｜DSML｜paramter>\n<｜DSML｜parameter name="city">a')
        == "invalid_tool_call/tool_markup"
    )
    assert (
        validate_saved_content('Hi</｜DSML｜parameter>\n<｜DSML｜parameter name="town">a')
        == validate_saved_content(TOOL_CALL)
        == "complete"
    )


def validate_after_message(dialect, role, content, text, **request):
    message = {
        ("tool", "chat"): {"role": "tool", "content": content},
        ("tool", "messages"): {"role": "user", "content": [{"type": "tool_result", "content": content}]},
        ("tool", "responses"): {"type": "function_call_output", "output": content},
    }.get((role, dialect), {"role": role, "content": content})
    history = {"input" if dialect == "responses" else "messages": [message, {"role": "user", "content": "Go on."}]}
    return format_verdict(validate_offline(mock_completion([text]), dialect, **history, **request).verdict)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("role", "content", "text", "passes"),
    [
        ("user", f"Call tools like this: {TOOL_CALL}", TOOL_CALL, True),
        ("user", "Never write DSML.", TOOL_CALL, False),
        ("user", "Never write DSML.", f"{TOOL_CALL}\nI will wait for the result.", False),
        ("user", "Never write DSML.", f"Looking.\n{INVOKE}\nPar", False),
        ("user", "Never write DSML.", "Looking.</｜DSML｜parameter>", False),
        ("user", f"Never write {INVOKE} or <｜DSML｜tool_calls>.", TOOL_CALL, False),
        ("tool", TOOL_CALL, TOOL_CALL, False),
        ("assistant", TOOL_CALL, TOOL_CALL, False),
        ("tool", TOOL_CALL, f"The log has this:\n{TOOL_CALL}\nSo the host leaked it.", True),
        ("assistant", TOOL_CALL, f"The log has this:\n{TOOL_CALL}\nSo the host leaked it.", False),
        ("user", "What is <｜DSML｜tool_calls>?", "<｜DSML｜tool_calls>\nThat opens the calls.", True),
        (
            "user",
            "Use <｜tool▁call▁begin｜>f<｜tool▁sep｜>{}<｜tool▁call▁end｜>",
            "<｜tool▁call▁begin｜>g<｜tool▁sep｜>{}<｜tool▁call▁end｜>",
            True,
        ),
        ("tool", "let y = f <| x", f"Done.{BOS}More", False),
        ("tool", "<|im_start|>user", f"Done.{BOS}", False),
        ("tool", "<|im_start|>user", f"{BOS}Hi<｜Assistant｜>\nThat is DeepSeek's template.", True),
        ("tool", "<think>a</think>", "<think>Hm.</think>", False),
    ],
)
def test_markup_passes_only_when_prompt_explains_it(dialect, role, content, text, passes):
    assert validate_after_message(dialect, role, content, text).partition("/")[0] == (
        "complete" if passes else "leaked_markup"
    )


def test_prompt_never_exempts_tool_markup_when_tools_are_declared():
    assert (
        validate_in_all_dialects(TOOL_CALL, tools=True, prompt=f"Call tools like this: {TOOL_CALL}")
        == "invalid_tool_call/tool_markup"
    )


def test_every_prompt_field_can_exempt_markup():
    assert validate_offline(mock_completion(TOOL_CALL), "messages", system=TOOL_CALL).code == "complete"
    assert (
        validate_offline(mock_completion(TOOL_CALL), "messages", system=[{"type": "text", "text": TOOL_CALL}]).code
        == "complete"
    )
    assert validate_offline(mock_completion(TOOL_CALL), "responses", instructions=TOOL_CALL).code == "complete"
    assert validate_offline(mock_completion(TOOL_CALL), "responses", input=TOOL_CALL).code == "complete"
    assert validate_offline(mock_completion(TOOL_CALL), "fim", prompt=TOOL_CALL).code == "complete"
    prefix = [{"role": "assistant", "content": INVOKE, "prefix": True}]
    assert validate_offline(mock_completion(TOOL_CALL.removeprefix(INVOKE)), messages=prefix).code == "complete"


@pytest.mark.parametrize("line", [f"`{INVOKE}`\n", f"```\n{INVOKE}\n```\n", "<p>西湖 | lake</p>\n"])
def test_leak_is_detected_at_both_ends_of_long_completion(line):
    text = line * 60_000

    assert validate_offline(mock_completion([text])).code == "complete"
    for leak in (INVOKE, BOS):
        assert (
            validate_offline(mock_completion([text, leak])).code
            == validate_offline(mock_completion([leak, "\n", text])).code
            == "leaked_markup"
        )


def test_leak_is_detected_in_middle_of_long_prose():
    prose = "The West Lake lies in Hangzhou. " * 60_000
    for leak in (INVOKE, BOS):
        assert validate_offline(mock_completion([prose, leak, prose])).code == "leaked_markup"
