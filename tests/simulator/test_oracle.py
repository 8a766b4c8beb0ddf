"""The chaos oracle detects violations that no setting can cause. Each test corrupts a real exchange."""

import json
import re
from dataclasses import replace

import pytest

from finish_guard.simulator import ToolUse, WebToolCall, WebToolStep, mock_completion, mock_raw_response, wire
from finish_guard.simulator.recorded_request import RecordedRequest
from tests.chaos import oracle
from tests.chaos.appended_messages import CORRECTION_MARKER, parse_appended_messages
from tests.chaos.client import ClientResponse
from tests.chaos.oracle import invariants, retries, timing
from tests.chaos.workload import Attempt, Sample, generate_request

DIALECTS = ["chat", "messages", "responses"]
TOOL_CALL = ToolUse(arguments='{"city": "Hangzhou, by the lake"}')


def build_chaos_request(dialect, kind, **changes):
    defaults = {
        "stream": True,
        "profiles": [],
        "client_behavior": "normal",
        "has_short_timeout": False,
        "is_large": False,
        "max_tokens": None,
    }
    defaults |= {"has_web_search": False, "is_after_tool": False, "forbids_tools": False}
    defaults |= {"model": "deepseek-flash", "account": None, "rejected_features": frozenset(), "is_strict": False}
    return replace(generate_request(1, 0), dialect=dialect, kind=kind, **defaults | changes)


@pytest.fixture
def exchange_runner(deepseek, start_proxy):
    """Sends a request, given pairs of mock response and error code, and returns the client response."""

    def run_exchange(chaos_request, *attempts):
        for mock_response, code in attempts:
            chunks = wire.render_response(
                mock_response, RecordedRequest("POST", chaos_request.path, {}, chaos_request.body)
            )
            deepseek.enqueue_responses(mock_raw_response(*chunks))
            attempt = Attempt(
                "primary", mock_response.finish_reason, {code} - {None}, not code, 200, b"".join(chunks), Sample([], [])
            )
            attempt.reasoning = "".join(
                token for step in (*mock_response.steps, mock_response) for token in step.reasoning
            )
            attempt.text = "".join(mock_response.text)
            attempt.tool_calls = [(tool_call.id, tool_call.arguments) for tool_call in mock_response.tool_calls]
            attempt.has_web_search = bool(mock_response.steps)
            chaos_request.attempts.append(attempt)
        guard = start_proxy(policy={"hold": 0})
        response = guard.send_request(
            "POST", chaos_request.path, chaos_request.body, {"authorization": f"Bearer {chaos_request.key}"}
        )
        return ClientResponse(
            response.status,
            dict(response.headers),
            response.body,
            is_complete=not response.error,
            closed_on_error=bool(response.error),
            seconds=1,
        )

    return run_exchange


def find_violations(chaos_request, response, pattern=rb"\A", replacement=b""):
    corrupted_body, count = re.subn(pattern, replacement, response.body)
    assert count
    return {invariant for invariant, _ in oracle.check_response(chaos_request, replace(response, body=corrupted_body))}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_oracle_detects_corrupted_rescue(exchange_runner, dialect):
    chaos_request = build_chaos_request(dialect, "text", has_web_search=True)
    counts = {"prompt_tokens": 1000, "cached_tokens": 0}
    dropped = mock_completion(
        reasoning=["Hm", " so"], steps=[WebToolStep(["First"])], finish_reason="aborted", **counts
    )
    valid_response = mock_completion(
        ["West", " Lake"],
        reasoning=["Ah"],
        steps=[WebToolStep(["Again"], [WebToolCall(url="u")])],
        citations={1: "u"},
        **counts,
    )
    response = exchange_runner(chaos_request, (dropped, "aborted"), (valid_response, None))

    assert not find_violations(chaos_request, response)
    assert invariants.WRONG_USAGE in find_violations(
        chaos_request, response, rb'(prompt|input)_tokens":2000', rb'\1_tokens":4000'
    )
    assert invariants.WRONG_USAGE in find_violations(
        chaos_request, response, rb'(prompt|input)_tokens":4000', rb'\1_tokens":2000'
    )
    assert invariants.WRONG_TEXT in find_violations(chaos_request, response, rb'"url":"u"', rb'"url":"v"')
    assert invariants.LEAKED in find_violations(chaos_request, response, rb"Ah", CORRECTION_MARKER.encode())
    search_end_pattern = (
        rb"(?:event: .*\n)?data: .*(?:call_completed|web_search_tool_result|web_search_call.completed).*\n\n"
    )
    assert invariants.INVALID_ACCEPTED in find_violations(chaos_request, response, search_end_pattern)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_oracle_detects_rejected_tool_call_that_parses(exchange_runner, dialect):
    chaos_request = build_chaos_request(dialect, "tools")
    response = exchange_runner(
        chaos_request, (mock_completion(tool_calls=[TOOL_CALL], finish_reason="content_filter"), "content_filter")
    )

    assert not find_violations(chaos_request, response)
    assert invariants.CLOSED in find_violations(chaos_request, response, rb'he lak"', rb'\\"}"')


def test_oracle_detects_correction_that_modifies_original_request(deepseek, exchange_runner):
    chaos_request = build_chaos_request("chat", "tools", stream=False)
    exchange_runner(
        chaos_request,
        (mock_completion(tool_calls=[ToolUse("other")]), "invalid_tool_call"),
        (mock_completion(tool_calls=[TOOL_CALL]), None),
    )
    chaos_request.attempts.pop()
    first, corrected = deepseek.requests

    def has_violation(body):
        request = RecordedRequest("POST", chaos_request.path, corrected.headers, body)
        return bool(
            [
                *oracle.check_request(
                    chaos_request,
                    "primary",
                    request,
                    parse_appended_messages(chaos_request, "primary", request),
                    follows_surplus=False,
                )
            ]
        )

    assert not has_violation(corrected.body)
    assert has_violation(first.body)
    assert has_violation(corrected.body.replace(b'"caller-0- json"', b'"caller-0- json, please"'))
    assert has_violation(corrected.body.replace(b"Hangzhou", b"Suzhou"))
    assert has_violation(json.dumps(corrected.json | {"temperature": 0}).encode())


@pytest.mark.parametrize(
    ("forbids_tools", "attempted_calls", "is_violation"),
    [
        pytest.param(False, [("id", "{}")], False, id="attempted"),
        pytest.param(False, [], True, id="not attempted"),
        pytest.param(True, [("id", "{}")], True, id="forbidden"),
    ],
)
def test_oracle_detects_correction_that_prompts_unrequested_tool_call(forbids_tools, attempted_calls, is_violation):
    chaos_request = build_chaos_request("chat", "tools", forbids_tools=forbids_tools)
    chaos_request.attempts.append(
        Attempt("primary", "cut_tool_call", {"invalid_tool_call"}, tool_calls=attempted_calls)
    )
    correction = {"role": "user", "content": f"Make it as a real tool call. {CORRECTION_MARKER}"}
    body = json.dumps(chaos_request.json | {"messages": [*chaos_request.json["messages"], correction]}).encode()
    request = RecordedRequest("POST", chaos_request.path, {"authorization": f"Bearer {chaos_request.key}"}, body)
    violations = dict(
        oracle.check_request(
            chaos_request,
            "primary",
            request,
            parse_appended_messages(chaos_request, "primary", request),
            follows_surplus=False,
        )
    )

    assert (invariants.UNREQUESTED_CALL in violations) == is_violation


@pytest.mark.parametrize("dialect", DIALECTS)
def test_oracle_detects_allowed_stream_without_verdict(exchange_runner, dialect):
    chaos_request = build_chaos_request(dialect, "tools")
    response = exchange_runner(chaos_request, (mock_completion(tool_calls=[ToolUse("other")]), "invalid_tool_call"))
    chaos_request.attempts[0].violation = "unknown_tool"

    assert not find_violations(chaos_request, response)
    assert invariants.WRONG_VERDICT in find_violations(chaos_request, response, rb',"finish_guard":\{[^{}]*\}')


def test_oracle_detects_billed_tokens_above_bound():
    chaos_request = build_chaos_request("chat", "text", max_tokens=512, profiles=["agent"])
    for billed_tokens in (512, 131_072):
        chaos_request.attempts.append(
            Attempt("primary", "length_reasoning", set(), reasoning="Hm", billed_tokens=billed_tokens)
        )
    assert not [*retries.check_billing(chaos_request)]

    chaos_request.attempts.append(replace(chaos_request.attempts[0]))
    assert invariants.OVERBILLED in dict(retries.check_billing(chaos_request))


@pytest.mark.parametrize(
    ("old", "new", "is_violation"),
    [
        pytest.param(b"", b"", False, id="unchanged"),
        pytest.param(b"Be brief.", b"Be short.", True, id="system prompt changed"),
        pytest.param(b"near", b"far", True, id="other schema"),
        pytest.param(b'"json_object"', b'"text"', True, id="JSON mode removed"),
        pytest.param(b'"model"', b'"thinking":{"type":"disabled"},"model"', True, id="unneeded adaptation"),
    ],
)
def test_oracle_allows_only_documented_edits_in_adapted_request(deepseek, guard, old, new, is_violation):
    features = frozenset({"json_schema", "developer_role"})
    chaos_request = build_chaos_request("chat", "schema", stream=False, rejected_features=features)
    guard.send_request("POST", chaos_request.path, chaos_request.body, {"authorization": f"Bearer {chaos_request.key}"})
    adapted = deepseek.requests[-1]
    assert adapted.body != chaos_request.body
    assert old in adapted.body

    request = replace(adapted, body=adapted.body.replace(old, new))
    appended = parse_appended_messages(chaos_request, "primary", request)
    violations = dict(oracle.check_request(chaos_request, "primary", request, appended, follows_surplus=False))
    assert (invariants.WRONG_REQUEST in violations) == is_violation


@pytest.mark.parametrize(
    ("delay", "is_violation"), [pytest.param(0.05, False, id="waited"), pytest.param(0.02, True, id="too early")]
)
def test_oracle_detects_retry_before_requested_delay(delay, is_violation):
    chaos_request = build_chaos_request("chat", "text")
    chaos_request.rejections.append(Attempt("primary", "retry_after_ms", set(), received_at=1, retry_after=0.05))
    chaos_request.attempts.append(Attempt("primary", "ok", set(), received_at=1 + delay))

    assert bool([*timing.check_retry_delays(chaos_request)]) == is_violation
