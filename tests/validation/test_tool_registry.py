"""Tools that a request declares outside its list of tools, or that only the server can list."""

import json

import pytest

from finish_guard.dialects import DIALECTS
from finish_guard.settings.policy import Policy
from finish_guard.simulator import ToolUse, mock_completion
from finish_guard.validation.completion import UpstreamCompatibility, validate_completion
from tests.harness import CITY_SCHEMA, build_request
from tests.offline import validate_offline
from tests.validation.all_dialects import format_verdict, validate_in_all_dialects

LOOK_TOOL = {"name": "look", "input_schema": CITY_SCHEMA}
ADDITION = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": LOOK_TOOL}}


def mock_tool_call(name, arguments="{}"):
    return mock_completion(tool_calls=[ToolUse(name, arguments)])


def build_message_fields(*blocks):
    return {"messages": [{"role": "user", "content": [*blocks, {"type": "text", "text": "Go"}]}]}


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(ADDITION, id="tool-addition"),
        pytest.param({"type": "compaction", "content": "So far", "tool_changes": [ADDITION]}, id="compaction"),
    ],
)
def test_tool_defined_in_message_is_validated_against_its_schema(block):
    def get_cause(mock_response):
        return validate_in_all_dialects(mock_response, ["messages"], **build_message_fields(block)).rpartition("/")[2]

    assert get_cause(mock_tool_call("look", '{"city": "a"}')) == "complete"
    assert get_cause(mock_tool_call("look")) == "missing_arguments"
    assert get_cause(mock_tool_call("other")) == "unknown_tool"
    assert get_cause('look{"city": "a"}') == "call_in_text"


def test_tool_definition_in_text_declares_no_tool():
    request = build_message_fields({"type": "text", "text": json.dumps(ADDITION)})
    assert validate_in_all_dialects(mock_tool_call("look"), ["messages"], **request) == "invalid_tool_call/unknown_tool"


UPDATE = {"type": "configuration_update", "tools": {"add": []}}


@pytest.mark.parametrize(
    ("dialect", "extra_fields"),
    [
        pytest.param("messages", {"tools": [LOOK_TOOL, {"type": "computer_toolset_20260801"}]}, id="toolset"),
        pytest.param("messages", {"thread": {"type": "continue", "previous_message_id": "m"}}, id="thread"),
        pytest.param("responses", {"prompt": {"id": "pmpt_1"}}, id="stored-prompt"),
        pytest.param("responses", {"previous_response_id": "resp_1"}, id="previous-response"),
        pytest.param("responses", {"conversation": "conv_1"}, id="conversation"),
        pytest.param("responses", {"input": [UPDATE, {"role": "user", "content": "Go"}]}, id="configuration-update"),
    ],
)
def test_unknown_tool_passes_when_tool_list_is_incomplete(dialect, extra_fields):
    declared_tool = {
        "messages": LOOK_TOOL,
        "responses": {"type": "function", "name": "look", "parameters": CITY_SCHEMA},
    }[dialect]

    def get_cause(name, arguments, fields):
        params = DIALECTS[dialect].parse_request(
            json.dumps(build_request(dialect, tools=[declared_tool]) | fields).encode()
        )
        verdict = validate_completion(
            params,
            validate_offline(mock_tool_call(name, arguments), dialect).completion,
            Policy(),
            UpstreamCompatibility(),
        )
        return format_verdict(verdict).rpartition("/")[2]

    assert get_cause("screenshot", "{}", extra_fields) == "complete"
    assert get_cause("screenshot", "{}", {}) == "unknown_tool"
    assert get_cause("screenshot", "[]", extra_fields) == "bad_arguments"
    assert get_cause("look", "{}", extra_fields) == "missing_arguments"


def test_toolset_member_ignores_schema_of_tool_with_same_name():
    block = {"type": "tool_use", "id": "a", "name": "look", "input": {}, "toolset_name": "browser"}
    body = json.dumps({"content": [block], "stop_reason": "tool_use"}).encode()

    assert (
        validate_offline([body], "messages", tools=[LOOK_TOOL, {"type": "browser_toolset_20260801"}]).code == "complete"
    )


def test_tool_call_without_name_reports_call_id():
    assert (
        validate_in_all_dialects(mock_completion(tool_calls=[ToolUse("", '{"city": "a"}')]), tools=True)
        == "invalid_tool_call/call_id"
    )
