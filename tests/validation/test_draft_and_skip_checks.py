"""Diagnosing a false rejection: `draft` returns the rejected output, and `skip_checks` disables one check."""

import json

import pytest
from pydantic import ValidationError

from finish_guard.settings.policy import Policy
from finish_guard.simulator import ToolUse, mock_completion
from finish_guard.validation.checks import create_stream_checker
from finish_guard.validation.checks.tool_calls import validate_tool_call
from tests.offline import build_chat_body, build_params, validate_offline
from tests.validation.all_dialects import DIALECTS, validate_in_all_dialects

DRAFT_POLICY = {"draft": True}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("mock_response", "draft"),
    [
        pytest.param(mock_completion("The tide", finish_reason="length"), "The tide", id="truncated"),
        pytest.param(mock_completion("ok</think>ay", reasoning="Hm"), "ok</think>ay", id="think-tag"),
        pytest.param(mock_completion(reasoning="Hm"), "", id="only-reasoning"),
        pytest.param(
            mock_completion("On it.", tool_calls=[ToolUse("rm", '{"a":1}', "a"), ToolUse("ls", "[]", "b")]),
            'On it.\nrm({"a":1})\nls([])',
            id="tool-calls",
        ),
        pytest.param(mock_completion("Hi", finish_reason="content_filter"), None, id="filtered"),
        pytest.param(mock_completion("Hi", finish_reason="aborted"), None, id="aborted"),
    ],
)
def test_draft_contains_unusable_output_but_not_filtered_output(dialect, mock_response, draft):
    assert validate_offline(mock_response, dialect, tools=True, policy=DRAFT_POLICY).verdict.draft == draft
    assert validate_offline(mock_response, dialect, tools=True).verdict.draft is None


@pytest.mark.parametrize("reason", ["length", "stop"])
def test_draft_comes_from_invalid_choice(reason):
    body = build_chat_body(("stop", {"content": "A"}), (reason, {"content": "B</think>"}))
    assert validate_offline(body, policy=DRAFT_POLICY).verdict.draft == "B</think>"


def test_filtered_choice_suppresses_draft():
    body = build_chat_body(("length", {"content": "A"}), ("content_filter", {"content": "B"}))
    assert validate_offline(body, policy=DRAFT_POLICY).verdict.draft is None


@pytest.mark.parametrize(
    ("mock_response", "causes"),
    [
        pytest.param(mock_completion("a<｜User｜>b</think>c"), ["control_token", "think_tag"], id="markup"),
        pytest.param(
            mock_completion(tool_calls=[ToolUse("rm", "{}", "a"), ToolUse(arguments="{}")]),
            ["unknown_tool", "missing_arguments", "tool_schema"],
            id="tool-schema",
        ),
        pytest.param(
            mock_completion(reasoning='get_weather{"city": "a"}'),
            ["no_text", "call_in_reasoning"],
            id="call-in-reasoning",
        ),
        pytest.param(
            mock_completion(tool_calls=[ToolUse("rm", "[]", "a"), ToolUse(id="a")]),
            ["call_id", "bad_arguments", "unknown_tool"],
            id="call-id",
        ),
    ],
)
def test_skipping_one_cause_reports_next_cause(mock_response, causes):
    verdicts = [
        validate_in_all_dialects(mock_response, tools=True, policy={"skip_checks": causes[:n]})
        for n in range(len(causes) + 1)
    ]

    assert [verdict.rpartition("/")[2] for verdict in verdicts] == [*causes, "complete"]


def test_skipped_cause_does_not_cancel_stream():
    completion = validate_offline(mock_completion("{" + " " * 40_000)).completion

    assert create_stream_checker(build_params(json_mode=True), Policy())(completion).cause == "blank_run"
    assert create_stream_checker(build_params(json_mode=True), Policy(skip_checks=["blank_run"]))(completion) is None


@pytest.mark.parametrize("name", ["output_truncated", "max_tokens", "cut_call", "started_over", "too_few_choices"])
def test_truncation_and_transport_checks_cannot_be_skipped(name):
    with pytest.raises(ValidationError):
        Policy(skip_checks=[name])


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("get_weather", '{"city": "a"}', None),
        ("get_weather", "{}", "missing_arguments"),
        ("rm", "{}", "unknown_tool"),
        ("rm", '{"path": "/', "bad_arguments"),
        ("apply_patch", json.dumps({"input": "*** Begin Patch"}), "cut_call"),
    ],
)
def test_tool_call_reports_most_severe_violation(name, arguments, cause):
    [tool_call] = (
        validate_offline(mock_completion(tool_calls=[ToolUse(name, arguments)]))
        .completion.get_or_create_choice()
        .tool_calls.values()
    )
    violation = validate_tool_call(build_params(tools=True), tool_call)

    assert (violation and violation.cause) == cause
