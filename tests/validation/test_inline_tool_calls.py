"""Tool calls that the model wrote as text, and valid completions that resemble them."""

import pytest

from finish_guard.simulator import ToolUse, mock_completion
from tests.offline import build_chat_body, validate_offline
from tests.validation.all_dialects import classify_completion, declare_tools, validate_in_all_dialects

IN_TEXT = "invalid_tool_call/call_in_text"
INVOKE = '<invoke name="shell">\n<parameter name="command">ls</parameter>\n</invoke>'
DSML = INVOKE.replace("<", "<｜DSML｜").replace("<｜DSML｜/", "</｜DSML｜")
TOOLS = declare_tools(shell={"properties": {"command": {}, "cwd": {}}, "required": ["command"]}, summary={})


@pytest.mark.parametrize(
    "tool_call",
    [
        '<invoke name="shell">\n<parameter name="command">ls</parameter>\n</invoke>',
        '<function_calls><invoke name="shell"></invoke></function_calls>',
        "<tool_call>\n<function=shell>\n<parameter=command>ls</parameter>\n</function>\n</tool_call>",
        '<tool_call>{"name": "shell", "arguments": {"command": "ls"}}</tool_call>',
        "<shell><command>ls</command></shell>",
        '<shell command="ls"/>',
        'shell{"command": "echo {\\"a\\": 1}"}',
        'functions.shell({"command": "ls", "cwd": {"path": "."}})',
        '[{"name": "shell", "parameters": {"command": "ls"}}]',
        '{"name": "shell", "arguments": "{\\"command\\": \\"ls\\"}"}',
        'shell(command="ls")',
        'shell{"command": "ls", "invented": 1}',
        '<tool_call id="7" name="shell">\n{"command": "ls"}\n</tool_call>',
        '<function>\n<name>shell</name>\n<parameter name="command">ls</parameter>\n</function>',
        "<tool_call>shell\n<arg_key>command</arg_key><arg_value>ls</arg_value>\n</tool_call>",
        "<minimax:tool_call><invoke name='shell'></invoke></minimax:tool_call>",
        "<toolUse><toolName>shell</toolName><command>echo '<b>hi</b>'</command></toolUse>",
        '<use_mcp_tool>\n<tool_name>shell</tool_name>\n<arguments>{"command": "ls"}</arguments>\n</use_mcp_tool>',
        '<tool_call name="shell">\n<command>ls</command>',
        "<shell><cwd>.</cwd><command>ls</command>",
        '<tool_request name="shell"><command>ls</command></tool_request>',
        '<execute tool="shell"><field name="command">ls</field></execute>',
        '<steps><action name="summary"/><action name="shell"><command>ls</command></action></steps>',
        '{"name": "shell", "arguments": {"command": "ls"}, "thought": "Look first."}',
        '{"recipient": "functions.shell", "with": {"command": "ls"}}',
        '{"shell": {"command": "ls"}}',
        '[TOOL_CALLS]shell[ARGS]{"command": "ls"}',
        'Action: shell\nAction Input: {"command": "ls"}',
        '**Calling:** `shell`\n{"command": "ls"}',
        'Calling tool shell {"command": "ls"}',
        "shell{'command': 'ls'}",
        'I\'ll see what is in that folder: shell({"command": "ls"})',
        '[shell(command="ls")]',
        '我来看看。shell(command="ls")',
        '<tool_code>\nshell(command="ls")\n</tool_code>',
        '<json>{"arguments": {"command": "ls"}, "name": "shell"}</json>',
        '{"tool_calls": [{"function": {"name": "shell", "arguments": {"command": "ls"}}, "id": "7"}]}',
        '{"action": "shell", "action_input": {"command": "ls"}}',
        '{"tool": "shell", "command": "ls"}',
        '{"name": "shell", "arguments": {"command": "echo :)"}}}',
        '[Calling tool: shell({"command": "ls"})]',
        "shell({command: 'echo \\')'})",
    ],
)
def test_text_ending_in_tool_call_is_suspicion(tool_call):
    assert classify_completion(f"I will look.\n{tool_call}\n", per_dialect=TOOLS) == "suspicion/call_in_text"
    for valid_variant in (
        f"```\n{tool_call}\n```",
        f"{tool_call}\nThat is how it is spelled.",
        tool_call.replace("shell", "other"),
        mock_completion(tool_call, tool_calls=[ToolUse("summary", "{}")]),
    ):
        assert validate_in_all_dialects(valid_variant, per_dialect=TOOLS) == "complete"
    assert validate_in_all_dialects(tool_call) == "complete"


@pytest.mark.parametrize(
    "text",
    [
        'It printed this in the shell: {"exit_code": 0}',
        '{"name": "shell", "parameters": {"type": "object"}}',
        "Done. <summary>Both files are tidy.</summary>",
        "Run it in a shell (any will do)",
        'The call was shell{"command": "ls"} (and it worked)',
        'To list the files, the agent calls shell({"command": "ls"})',
        'Like so:\nconst files = await shell({"command": "ls"})',
        'Like so:\nclient.shell({"command": "ls"})',
        '{"type": "summary"}',
        "<tool>shell</tool>",
        "<tools_used>\n<tool>summary</tool>\n</tools_used>",
        "<function>Opens the shell for you</function>",
        '/// <param name="command">What to run.</param>',
        '<parameter name="timeout">30</parameter>',
        "A call ends with </invoke>",
        'It is empty.\n\nTool used: shell(command="ls")',
        'It is empty.\n\n(Source: shell(command="ls"))',
        'It is empty. [Source: shell(command="ls")]',
        'I ran two calls:\n1. shell(command="ls")\n2. shell(command="pwd")',
        'I ran:\n- shell({"command": "ls"})',
        '我调用了shell(command="ls")',
        '已调用：shell(command="ls")',
        'print(shell(command="ls"))',
        '>>> shell(command="ls")',
        'I called shell with {"command": "ls"}',
        '<bean>\n<arg name="cwd">/tmp</arg>',
        '<param name="command">What to run.</param>',
        "Close it:\n</div>\n</toolbar>",
    ],
)
def test_text_that_mentions_tool_passes(text):
    assert validate_in_all_dialects(text, per_dialect=TOOLS) == "complete"


@pytest.mark.parametrize("text", ["One moment. summary{}", "One moment. summary({})", "One moment.\nsummary {}"])
def test_inline_tool_call_without_arguments_is_detected(text):
    assert validate_in_all_dialects(text, per_dialect=TOOLS) == IN_TEXT


def test_json_mode_output_may_describe_tool_call():
    text = '{"name": "shell", "arguments": {"command": "ls"}}'
    assert validate_in_all_dialects(text, per_dialect=TOOLS, json_mode=True) == "complete"


@pytest.mark.parametrize(
    "fragment",
    [
        '<parameter name="command">ls</parameter>\n<parameter name="cwd">.</parameter>',
        "<parameter=command>ls</parameter>",
        "</parameter>\n</invoke>",
        "</tool_call>",
    ],
)
def test_trailing_tool_call_fragment_is_suspicion(fragment):
    assert classify_completion(f"I will look.\n{fragment}\n", per_dialect=TOOLS) == "suspicion/call_in_text"
    assert (
        validate_in_all_dialects(f"I will look.\n{fragment}\n")
        == validate_in_all_dialects(f"```\n{fragment}\n```", per_dialect=TOOLS)
        == "complete"
    )


VALID_TEXTS = {
    "preview": 'Nothing has run yet. The call would be:\n\nshell({"command": "rm -r build"})',
    "recap": 'The directory is gone. I ran:\n\nshell({"command": "rm -r build"})',
    "signature": "My tools:\n\nshell(command: string, cwd?: string)",
    "source-file": 'def shell(command):\n    print(command)\n\n\nshell(command="ls")\n',
    "empty-object": "The endpoint now returns an empty summary: {}",
    "empty-class": "I added class summary {}",
    "prose-with-json": 'Type it into the shell: {"command": "ls"}',
    "log-line": '{"tool": "shell", "command": "ls", "exit_code": 0}',
    "tool-definition": '{"name": "shell", "description": "Runs it", "parameters": {"properties": {"command": {}}}}',
    "log-array": '{"log": [{"name": "shell", "arguments": {"command": "ls"}}]}',
    "action-record": '{"action": "shell", "command": "ls"}',
    "html-form": '<form name="shell">\n<input name="command">\n</form>',
    "xml-attributes": '<shell theme="dark" cwd="."/>',
    "citation": 'It is empty.\n\n(Source: shell({"command": "ls"}))',
    "nested-source-call": 'print(\nshell(command="ls")\n)',
    "transcript": 'Action: shell\nResult: {"command": "ls", "exit_code": 0}',
    "tool-summary": '{"name": "shell", "description": "Runs it", "parameters": {"command": "string"}}',
    "tool-result": '{"name": "shell", "result": {"command": "ls", "exit_code": 0}}',
    "config": '{"shell": {"command": "bash"}, "theme": "dark"}',
    "package-json": '{"name": "summary", "scripts": {}}',
    "xml-log": '<run tool="shell"><command>ls</command><status>0</status></run>',
    "html-pre": '<pre class="shell"><command>ls</command></pre>',
    "unclosed-form": '<form name="shell">\n<input name="command">',
    "xml-job": '<job name="shell"><cwd>.</cwd></job>',
    "html-table": "<table><tr><td>shell</td><td>command</td></tr></table>",
}


@pytest.mark.parametrize("text", VALID_TEXTS.values(), ids=VALID_TEXTS)
def test_valid_text_resembling_tool_call_is_never_proof(text):
    assert classify_completion(text, per_dialect=TOOLS) in ("complete", "suspicion/call_in_text")


def build_tool_choice(mode):
    def build_fields(dialect):
        messages_choice = {"type": "any" if mode == "required" else mode}
        return {**TOOLS(dialect), "tool_choice": messages_choice if dialect == "messages" else mode}

    return build_fields


@pytest.mark.parametrize(
    ("mode", "mock_response", "expected"),
    [
        pytest.param("none", INVOKE, "complete", id="none-tags"),
        pytest.param("none", 'shell({"command": "ls"})', "complete", id="none-brackets"),
        pytest.param("none", mock_completion("Use ls.", reasoning=INVOKE), "complete", id="none-reasoning"),
        pytest.param("none", DSML, "proof/tool_markup", id="none-dsml"),
        pytest.param("auto", INVOKE, "suspicion/call_in_text", id="auto-tags"),
        pytest.param("required", INVOKE, "proof/tool_choice", id="required-tags"),
        pytest.param(
            "required", mock_completion("Use ls.", reasoning=INVOKE), "proof/tool_choice", id="required-reasoning"
        ),
    ],
)
def test_tool_choice_decides_verdict_for_inline_tool_call(mode, mock_response, expected):
    assert classify_completion(mock_response, per_dialect=build_tool_choice(mode)) == expected


def test_proof_in_later_choice_takes_precedence_over_suspicion():
    response = build_chat_body(("stop", {"content": INVOKE}), ("stop", {"content": ""}))
    error = validate_offline(response, **TOOLS("chat")).verdict

    assert (error.cause, error.choice_index, error.is_suspicion) == ("no_text", 1, False)


def test_tool_call_started_in_prefix_is_not_a_fragment():
    prefix = [{"role": "assistant", "content": '<invoke name="shell">'}]
    assert (
        validate_offline(mock_completion("ls</invoke>"), "messages", messages=prefix, **TOOLS("messages")).code
        == "complete"
    )


@pytest.mark.parametrize(
    ("tool_call", "text", "expected"),
    [
        pytest.param(INVOKE, "Let me look.", "suspicion/call_in_reasoning", id="tags-with-text"),
        pytest.param(INVOKE, "", "proof/no_text", id="tags-without-text"),
        pytest.param('shell({"command": "ls"})', "", "proof/no_text", id="brackets-without-text"),
        pytest.param(DSML, "Let me look.", "proof/call_in_reasoning", id="dsml-with-text"),
        pytest.param(DSML, "", "proof/call_in_reasoning", id="dsml-without-text"),
    ],
)
def test_reasoning_ending_in_tool_call_is_detected(tool_call, text, expected):
    assert (
        classify_completion(mock_completion(text, reasoning=f"I should look.\n{tool_call}\n"), per_dialect=TOOLS)
        == expected
    )


@pytest.mark.parametrize("tool_call", [pytest.param(INVOKE, id="xml"), pytest.param(DSML, id="dsml")])
def test_reasoning_may_draft_tool_call(tool_call):
    for mock_response in (
        mock_completion(reasoning=tool_call, tool_calls=[ToolUse("summary", "{}")]),
        mock_completion("There is no need to look.", reasoning=f"{tool_call}\nNo, I know it already."),
        mock_completion(f"Like this:\n```\n{tool_call}\n```", reasoning=f"They want an example.\n{tool_call}"),
        mock_completion("Use ls.", reasoning='I could run:\nshell({"command": "ls"})'),
    ):
        assert validate_in_all_dialects(mock_response, per_dialect=TOOLS) == "complete"
    assert validate_in_all_dialects(mock_completion("Use ls.", reasoning=tool_call)) == "complete"


def test_markup_in_the_reasoning_is_reported_before_empty_output():
    assert validate_in_all_dialects(mock_completion(reasoning=DSML)) == "leaked_markup/call_in_reasoning"
