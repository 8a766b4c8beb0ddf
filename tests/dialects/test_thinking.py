"""The thinking mode of a request, and the rules that depend on it."""

import pytest

from finish_guard.models.request import ThinkingMode
from finish_guard.simulator import mock_completion
from tests.offline import build_params, validate_offline

DISABLED = {"thinking": {"type": "disabled"}}
ENABLED = {"thinking": {"type": "enabled"}}


def build_effort(dialect, effort):
    return {
        "chat": {"reasoning_effort": effort},
        "messages": {"output_config": {"effort": effort}},
        "responses": {"reasoning": {"effort": effort}},
    }[dialect]


@pytest.mark.parametrize("dialect", ["chat", "messages", "responses"])
@pytest.mark.parametrize(
    ("effort", "thinking", "default_limit"),
    [
        pytest.param(None, ThinkingMode.DEFAULT, 65536, id="unset"),
        pytest.param("none", ThinkingMode.OFF, 8192, id="none"),
        pytest.param("low", ThinkingMode.REQUESTED, 65536, id="low"),
        pytest.param("max", ThinkingMode.REQUESTED, 131072, id="max"),
    ],
)
def test_effort_selects_thinking_mode_and_default_limit(dialect, effort, thinking, default_limit):
    params = build_params(dialect, **build_effort(dialect, effort))

    assert (params.thinking, params.default_max_tokens) == (thinking, default_limit)


@pytest.mark.parametrize("dialect", ["chat", "messages"])
def test_thinking_parameter_selects_mode(dialect):
    assert build_params(dialect, **ENABLED).thinking is ThinkingMode.REQUESTED
    assert build_params(dialect, **DISABLED, **build_effort(dialect, "high")).thinking is ThinkingMode.OFF


@pytest.mark.parametrize(
    ("tool_type", "parameters", "expected"),
    [
        pytest.param("web_search_20250305", {}, "complete", id="web-search"),
        pytest.param("code_execution_20260120", ENABLED, "complete", id="code-execution"),
        pytest.param("web_search_20250305", DISABLED, "invalid_tool_call", id="thinking-disabled"),
        pytest.param("web_search_20250305", build_effort("messages", "none"), "invalid_tool_call", id="effort-none"),
        pytest.param("bash_20250124", {}, "invalid_tool_call", id="client-tool"),
        pytest.param("custom", {}, "invalid_tool_call", id="custom-tool"),
    ],
)
def test_messages_any_means_auto_with_server_tool_and_thinking(tool_type, parameters, expected):
    tools = [{"name": "get_weather", "input_schema": {}}, {"type": tool_type, "name": "other"}]
    result = validate_offline(
        mock_completion("It is sunny."), "messages", tools=tools, tool_choice={"type": "any"}, **parameters
    )

    assert result.code == expected


def test_named_tool_is_still_required_with_server_tool():
    tools = [{"name": "get_weather", "input_schema": {}}, {"type": "web_search_20250305", "name": "web_search"}]

    assert build_params(
        "messages", tools=tools, tool_choice={"type": "tool", "name": "get_weather"}
    ).requires_tool_call()
