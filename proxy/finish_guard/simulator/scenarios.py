"""The named scenarios that a request can select. Each injects a fault into the valid response for that request."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from finish_guard.simulator import model
from finish_guard.simulator.mock_response import (
    MockResponse,
    ToolUse,
    WebToolCall,
    WebToolStep,
    mock_completion,
    mock_http_error,
    mock_raw_response,
    tokenize_text,
)
from finish_guard.simulator.recorded_request import RecordedRequest
from finish_guard.simulator.schema_sample import build_sample

_FIRST_SENTENCE = "The West Lake lies in Hangzhou."
TEXT = f"{_FIRST_SENTENCE} Poets have praised its bridges and willows for a thousand years."
REASONING = "The user wants a short answer, so two sentences will do."
JSON = '{"city": "Hangzhou", "lake": "West Lake", "famous": true}'

_REPETITIVE_TOKENS = ["Wait, let me check that once more. " * 20] * 40


def build_valid_response(request: RecordedRequest) -> MockResponse:
    """Returns reasoning and then a call of the first tool, JSON or text, honoring `max_tokens` and a prefix.

    If a web tool is declared, the response first calls it and cites the result.
    """
    reasoning = REASONING if request.thinking_enabled and not model.is_prefilled(request) else ""
    may_use_tools = request.json.get("tool_choice") not in ("none", {"type": "none"})
    if tool := model.select_tool(request):
        response = mock_completion(
            model.get_anchor(request) or "", reasoning=reasoning, tool_calls=[_build_tool_call(tool)]
        )
    else:
        response = mock_completion(model.get_remaining_text(_build_text(request), request), reasoning=reasoning)
    if request.web_tools and may_use_tools and not model.is_prefilled(request):
        tool_call = WebToolCall("search" if "deepseek_web_search" in request.web_tools else "read_link")
        step = WebToolStep(tokenize_text("I should look this up.") if reasoning else (), [tool_call])
        response = replace(response, steps=[step], citations={len(tokenize_text(_FIRST_SENTENCE)): tool_call.url})
    return _apply_max_tokens(response, request.max_tokens)


def _apply_max_tokens(response: MockResponse, max_tokens: int | None) -> MockResponse:
    if not max_tokens or len(response.reasoning) + len(response.text) + len(response.tool_calls) <= max_tokens:
        return response
    remaining_tokens = max(0, max_tokens - len(response.reasoning))
    return replace(
        response,
        text=response.text[:remaining_tokens],
        reasoning=response.reasoning[:max_tokens],
        tool_calls=(),
        finish_reason="length",
    )


def _build_tool_call(tool: dict[str, Any]) -> ToolUse:
    schema = tool.get("parameters") or tool.get("input_schema") or {}
    return ToolUse(tool["name"], json.dumps(build_sample(schema) or {}))


def _build_text(request: RecordedRequest) -> str:
    if schema := model.find_response_schema(request):
        return json.dumps(build_sample(schema))
    return TEXT if request.response_format == "text" else JSON


FaultInjector = Callable[[MockResponse, RecordedRequest], MockResponse]


def _interrupt_output(finish_reason: str) -> FaultInjector:
    def inject_fault(valid: MockResponse, request: RecordedRequest) -> MockResponse:
        tool_calls = [
            replace(tool_call, arguments=tool_call.arguments[: len(tool_call.arguments) // 2])
            for tool_call in valid.tool_calls
        ]
        completion_tokens = None
        if finish_reason == "length":
            completion_tokens = request.max_tokens or (65536 if request.thinking_enabled else 8192)
        text = valid.text[: len(valid.text) // 2]
        partial = mock_completion(
            text,
            reasoning=valid.reasoning,
            tool_calls=tool_calls,
            finish_reason=finish_reason,
            completion_tokens=completion_tokens,
        )
        return replace(partial, steps=valid.steps, citations=valid.citations)

    return inject_fault


def _fill_context_window(valid: MockResponse, request: RecordedRequest) -> MockResponse:
    """Simulates a context window of the smallest power of two that exceeds the prompt by 32 tokens."""
    prompt_tokens = len(request.body) // 4 + 1
    context_window = max(256, 1 << (prompt_tokens + 32).bit_length())
    return replace(_interrupt_output("length")(valid, request), completion_tokens=context_window - prompt_tokens)


def _override_tool_call(name: str | None = None, arguments: str | None = None) -> FaultInjector:
    def inject_fault(valid: MockResponse, _: RecordedRequest) -> MockResponse:
        tool_call = valid.tool_calls[0] if valid.tool_calls else ToolUse()
        tool_call = replace(
            tool_call, name=name or tool_call.name, arguments=tool_call.arguments if arguments is None else arguments
        )
        return mock_completion(reasoning=valid.reasoning, tool_calls=[tool_call])

    return inject_fault


def _render_tool_call_as_text(valid: MockResponse, _: RecordedRequest) -> MockResponse:
    tool_call = valid.tool_calls[0] if valid.tool_calls else ToolUse()
    return mock_completion(f"Let me check.\n{tool_call.name}{tool_call.arguments}", reasoning=valid.reasoning)


def _replace_response(response: MockResponse) -> FaultInjector:
    return lambda *_: response


def _override_fields(**changes: object) -> FaultInjector:
    return lambda valid, _: replace(valid, **changes)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Scenario:
    summary: str
    inject_fault: FaultInjector


# fmt: off
SCENARIOS = {
    "ok": Scenario("a valid response", _override_fields()),
    "slow": Scenario("a valid response, one token every 50 ms", _override_fields(chunk_delay=0.05)),
    "queued": Scenario("two seconds of keep-alives, then a valid response", _override_fields(queue_delay=2)),
    "length": Scenario("truncated at max_tokens", _interrupt_output("length")),
    "length_reasoning": Scenario("truncated at max_tokens during reasoning", lambda _, request: mock_completion(
        reasoning=tokenize_text(REASONING)[: request.max_tokens], finish_reason="length",
        completion_tokens=request.max_tokens or 65536)),
    "length_context": Scenario("truncated by the context window", _fill_context_window),
    "length_ceiling": Scenario("truncated below max_tokens by the upstream's limit", lambda valid, request: replace(
        _interrupt_output("length")(valid, request), completion_tokens=(request.max_tokens or 8192) // 2)),
    "masked_length": Scenario("truncated at max_tokens, but reported as stop", lambda valid, request: replace(
        _interrupt_output("length")(valid, request), finish_reason="stop")),
    "loop": Scenario("the text repeats until max_tokens", lambda _, request: mock_completion(
        _REPETITIVE_TOKENS, finish_reason="length", completion_tokens=request.max_tokens or 65536)),
    "reasoning_loop": Scenario("the reasoning repeats until max_tokens", lambda _, request: mock_completion(
        reasoning=_REPETITIVE_TOKENS, chunk_delay=0.01, finish_reason="length",
        completion_tokens=request.max_tokens or 65536)),
    "content_filter": Scenario("stopped halfway by the content filter", _interrupt_output("content_filter")),
    "late_filter": Scenario("complete output, then content_filter", _override_fields(finish_reason="content_filter")),
    "insufficient_system_resource": Scenario("out of capacity halfway",
        _interrupt_output("insufficient_system_resource")),
    "aborted": Scenario("interrupted halfway", _interrupt_output("aborted")),
    "busy": Scenario("out of capacity before any output",
        _replace_response(mock_completion(finish_reason="insufficient_system_resource"))),
    "unknown_reason": Scenario("an undocumented finish reason", _interrupt_output("rescheduled")),
    "no_reason": Scenario("ends halfway with no finish reason", _interrupt_output("close")),
    "no_done": Scenario("a stream with no end marker", _override_fields(finish_reason="no_done")),
    "drop": Scenario("the connection closes halfway", _interrupt_output("drop")),
    "stall": Scenario("partial output, then only keep-alives", _interrupt_output("stall")),
    "garbage": Scenario("bytes that are not JSON", _interrupt_output("garbage")),
    "error": Scenario("an error object halfway, with status 200", _interrupt_output("error")),
    "queue_error": Scenario("keep-alives, then an error object with status 200",
        _replace_response(mock_completion(finish_reason="error", queue_delay=0.2))),
    "blank_body": Scenario("status 200 with only newlines", _replace_response(mock_raw_response(b"\n\n\n"))),
    "empty": Scenario("stop with reasoning and no text",
        _override_fields(text=(), tool_calls=(), finish_reason="stop")),
    "blank_json": Scenario("stop after only spaces", _replace_response(mock_completion([" " * 100] * 25))),
    "bad_json": Scenario("stop after partial JSON", _replace_response(mock_completion(JSON[:28]))),
    "wrong_json": Scenario("JSON of the wrong type", _replace_response(mock_completion('["Hangzhou"]'))),
    "cut_tool_call": Scenario("tool_calls with truncated arguments", _override_tool_call(arguments='{"city": "Hang')),
    "bare_tool_call": Scenario("a tool call with {} for arguments", _override_tool_call(arguments="{}")),
    "unknown_tool": Scenario("a tool call of an undeclared tool", _override_tool_call(name="delete_everything")),
    "missing_tool_call": Scenario("the finish reason tool_calls with no tool call",
        _replace_response(mock_completion("One moment.", finish_reason="tool_calls"))),
    "tool_markup": Scenario("tool markup in the text",
        _replace_response(mock_completion('<｜DSML｜tool_calls>\n<｜DSML｜invoke name="f">'))),
    "no_tool_call": Scenario("text instead of the tool call that tool_choice requires",
        _replace_response(mock_completion("It may rain."))),
    "call_in_text": Scenario("a tool call written as text", _render_tool_call_as_text),
    "control_token": Scenario("a control token in the text",
        _replace_response(mock_completion("Let me see.<｜begin▁of▁sentence｜>"))),
    "only_thinking": Scenario("the text is only a think block",
        _replace_response(mock_completion(f"<think>\n{REASONING}\n</think>"))),
    "http_400": Scenario("HTTP 400", _replace_response(mock_http_error(400, "Content Exists Risk"))),
    "http_401": Scenario("HTTP 401 in plain text", _replace_response(
        mock_raw_response(b"Authentication Fails", status=401, headers={"content-type": "text/plain"}))),
    "http_402": Scenario("HTTP 402", _replace_response(mock_http_error(402, "Insufficient Balance"))),
    "http_413": Scenario("HTTP 413 in HTML", _replace_response(
        mock_raw_response(b"<html><body>Too large</body></html>", status=413, headers={"content-type": "text/html"}))),
    "http_429": Scenario("HTTP 429 with Retry-After: 1", _replace_response(
        mock_http_error(429, "Too many requests.", headers={"retry-after": "1"}))),
    "http_500": Scenario("HTTP 500", _replace_response(mock_http_error(500, "Internal error."))),
    "http_503": Scenario("HTTP 503", _replace_response(mock_http_error(503, "The service is busy."))),
}
# fmt: on


def parse_scenario_sequence(sequence: str) -> list[Scenario]:
    """Parses a sequence such as `busy*2,ok`, which fails twice and then succeeds."""
    steps = []
    for step in sequence.split(","):
        match = re.fullmatch(r"(\w+)(?:\*([1-9]\d?))?", step.strip())
        if not match or match[1] not in SCENARIOS:
            raise ValueError(f"Unknown scenario. Valid ones: {', '.join(SCENARIOS)}.")
        steps += [SCENARIOS[match[1]]] * int(match[2] or 1)
    return steps
