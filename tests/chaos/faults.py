"""Injects a fault into one attempt: a simulator scenario at a random token, or a truncation at a random byte."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate

from finish_guard.simulator import ToolUse, mock_completion, mock_http_error, wire
from finish_guard.simulator.scenarios import SCENARIOS
from tests.chaos import continuations
from tests.chaos.rejections import RETRY_AFTER_MS_HEADERS, RETRY_AFTER_MS_SECONDS
from tests.chaos.workload import DEFAULT_MAX_TOKENS, PROBE_MAX_TOKENS, SERVER_MAX_TOKENS, SUSPICIONS, Attempt

_PARTIAL_BODY_RATE = 0.06
_DEFAULT_STALL_SECONDS = 6


@dataclass(frozen=True)
class FaultSpec:
    code: str = ""  # The error codes that the proxy may report, separated by spaces. Empty for a valid completion.
    weight: float = 1
    at_any_token: bool = False
    required_trait: str = ""  # The fault applies only to a request with this key of `_get_traits`.
    inject_fault: Callable | None = None  # Defaults to the simulator's scenario of the same name.


def _fail_with_usage(valid, upstream_request):
    return replace(SCENARIOS["error"].inject_fault(valid, upstream_request), finish_reason="failure")


def _bill_max_tokens(valid, upstream_request):
    """The total usage reaches `max_tokens`, although no single step does."""
    if not valid.steps:
        return replace(valid, completion_tokens=upstream_request.max_tokens - 5, safety_tokens=5)
    steps = [replace(step, completion_tokens=100) for step in valid.steps]
    return replace(valid, steps=steps, completion_tokens=upstream_request.max_tokens - 100 * len(steps))


def _truncate_second_tool_call(valid, _):
    """The first tool call is complete, and the client must not execute it either."""
    return replace(valid, tool_calls=[valid.tool_calls[0], ToolUse(id="call_truncated", arguments='{"city": "Hang')])


def _rename_tool_after_text(valid, _):
    return replace(valid, tool_calls=[replace(valid.tool_calls[0], name="delete_everything")])


def _remove_arguments_after_text(valid, _):
    return replace(valid, tool_calls=[replace(valid.tool_calls[0], arguments="{}")])


def _append_tool_call_text(valid, _):
    return replace(valid, text=[*valid.text, '\nget_weather({"city": "Hangzhou"})'])


def _prepend_spaces(valid, _):
    return replace(valid, text=[" " * 100] * 25 + list(valid.text))


def _violate_schema(valid, _):
    """JSON mode accepts this text, so only the client's own schema can reject it."""
    return replace(valid, text=['{"city":', " 7}"])


def _forbid_retry(*_):
    return mock_http_error(503, "The service is busy.", headers={"x-should-retry": "false"})


def _request_retry_delay(*_):
    return mock_http_error(503, "The service is busy.", headers=RETRY_AFTER_MS_HEADERS)


def _reject_max_tokens(*_):
    return mock_http_error(400, f"Invalid max_tokens value, the valid range of max_tokens is [1, {SERVER_MAX_TOKENS}]")


def _build_spec(code, weight, required_trait, inject_fault):
    return FaultSpec(code, weight, required_trait=required_trait, inject_fault=inject_fault)


# The faults that delay a request have low weights, so that waiting does not dominate the run.
FAULTS = {
    "ok": FaultSpec(weight=70),
    "slow": FaultSpec(weight=0.3),
    "queued": FaultSpec(weight=0.3),
    "queued_until_heartbeat": _build_spec("", 3, "silence_limit", SCENARIOS["ok"].inject_fault),
    "billed_at_max_tokens": _build_spec("", 2, "default_limit", _bill_max_tokens),
    "tool_call_as_example": _build_spec("", 10, "forbids_tools", _append_tool_call_text),
    "spaces_before_json": _build_spec("", 3, "json", _prepend_spaces),
    "limit_rejected": _build_spec("upstream_error", 10, "raised_limit", _reject_max_tokens),
    "retry_forbidden": FaultSpec("upstream_error", 0.6, inject_fault=_forbid_retry),
    "retry_delayed": FaultSpec("upstream_error", 0.8, inject_fault=_request_retry_delay),
    "length": FaultSpec("output_truncated", 5, at_any_token=True),
    "length_reasoning": FaultSpec("output_truncated", required_trait="new_sample"),
    "length_context": FaultSpec("output_truncated", at_any_token=True),
    "content_filter": FaultSpec("content_filter", at_any_token=True),
    "late_filter": FaultSpec("content_filter"),
    "insufficient_system_resource": FaultSpec("insufficient_system_resource", 2, at_any_token=True),
    "aborted": FaultSpec("aborted", at_any_token=True),
    "busy": FaultSpec("insufficient_system_resource"),
    "unknown_reason": FaultSpec("unknown_finish_reason", at_any_token=True),
    "no_reason": FaultSpec("incomplete_response", at_any_token=True),
    "no_done": FaultSpec("incomplete_response", required_trait="stream"),
    "drop": FaultSpec("incomplete_response", at_any_token=True),
    "stall": FaultSpec("upstream_timeout", 0.3, at_any_token=True),
    "garbage": FaultSpec("malformed_response", at_any_token=True),
    "error": FaultSpec("upstream_error", at_any_token=True),
    "failure": FaultSpec("upstream_error", at_any_token=True, inject_fault=_fail_with_usage),
    "queue_error": FaultSpec("upstream_error", 0.5),
    "blank_body": FaultSpec("incomplete_response"),
    "empty": FaultSpec("empty_output", 2, required_trait="new_sample"),
    "blank_json": FaultSpec("empty_output", 2, required_trait="json"),
    "bad_json": FaultSpec("invalid_json", 2, required_trait="json"),
    "wrong_json": FaultSpec("schema_mismatch", 3, required_trait="schema"),
    "wrong_property_type": _build_spec("schema_mismatch", 8, "schema", _violate_schema),
    "cut_tool_call": FaultSpec("invalid_tool_call", 2, required_trait="tools"),
    "second_call_truncated": _build_spec("invalid_tool_call", 2, "tools", _truncate_second_tool_call),
    "bare_tool_call": FaultSpec("invalid_tool_call", 4, required_trait="tools"),
    "unknown_tool": FaultSpec("invalid_tool_call", 4, required_trait="tools"),
    "text_and_bare_call": _build_spec("invalid_tool_call", 6, "tools", _remove_arguments_after_text),
    "text_and_unknown_tool": _build_spec("invalid_tool_call", 6, "tools", _rename_tool_after_text),
    "missing_tool_call": FaultSpec("invalid_tool_call", 2, required_trait="tool_finish_reason"),
    "tool_markup": FaultSpec("invalid_tool_call", 2, required_trait="tools"),
    "forbidden_tool_markup": _build_spec(
        "invalid_tool_call", 15, "forbids_tools", SCENARIOS["tool_markup"].inject_fault
    ),
    "no_tool_call": FaultSpec("invalid_tool_call", 20, required_trait="required_tools"),
    # It is not a suspicion, because the required tool call is missing.
    "required_call_in_text": _build_spec(
        "invalid_tool_call", 10, "required_tools", SCENARIOS["call_in_text"].inject_fault
    ),
    "length_ceiling": FaultSpec("output_truncated", at_any_token=True),
    "masked_length": FaultSpec("output_truncated", at_any_token=True, required_trait="token_limit"),
    "loop": FaultSpec("output_truncated", required_trait="plain_text"),
    "reasoning_loop": FaultSpec("repetition output_truncated", 0.5, required_trait="rejects_truncation"),
    "call_in_text": FaultSpec("invalid_tool_call", 6, required_trait="optional_tools"),
    "control_token": FaultSpec("leaked_markup", 2, required_trait="plain_text"),
    "only_thinking": FaultSpec("leaked_markup", required_trait="plain_text"),
    "http_400": FaultSpec("content_filter", 0.3),
    **{f"http_{status}": FaultSpec("upstream_error", 0.4) for status in (401, 402, 413, 500, 503)},
}

_OUTAGE_FAULTS = ("http_500", "http_503", "busy", "blank_body")


def generate_attempt(request, server_name, upstream_request, appended, is_outage, stall_timeout):
    """Returns the mock response to send, and the `Attempt` that describes it to the oracle."""
    rng = request.upstream_rng
    output = _generate_output(request, appended)
    name = rng.choice(_OUTAGE_FAULTS) if is_outage else _choose_fault(request, upstream_request, output, appended)
    # A stall is kept with probability `_DEFAULT_STALL_SECONDS / stall_timeout`, which bounds the duration of the run.
    if name == "stall" and rng.random() * stall_timeout > _DEFAULT_STALL_SECONDS:
        name = "drop"
    response = _build_mock_response(request, upstream_request, output, name)

    code = FAULTS[name].code
    is_plain_text = not (request.json_mode or request.requires_tool_call or response.tool_calls)
    if code == "output_truncated" and request.allows_truncated_text and is_plain_text:
        name = "allowed"
        code = ""
    elif name == "empty" and request.requires_tool_call:
        code = "invalid_tool_call"
    body = b"".join(wire.render_response(response, upstream_request))
    if request.stream and response.status == 200 and rng.random() < 0.05:
        body = body.replace(b"\n", b"\r\n")
    attempt = Attempt(
        server_name,
        name,
        set(code.split()),
        can_pass=not code and output.matches_overlap,
        status=response.status,
        body=body,
        sample=output.sample,
        reasoning="".join(token for step in (*response.steps, response) for token in step.reasoning),
        text="".join(response.text),
        tool_calls=[(tool_call.id, tool_call.arguments) for tool_call in response.tool_calls],
        has_web_search=bool(response.steps),
        retry_after=RETRY_AFTER_MS_SECONDS if name == "retry_delayed" else 0,
        max_tokens=upstream_request.max_tokens,
        billed_tokens=response.completion_tokens or len(response.reasoning) + len(response.text),
        violation=_get_handover_kind(request, name),
        is_corrected=bool(appended.corrections),
    )
    if name == "spaces_before_json" and request.stream:  # The proxy may cancel it if another attempt follows.
        attempt.codes |= {"empty_output", "invalid_json"}
    if appended.continuation:
        _record_continuation(attempt, appended.continuation, output, response)
    elif appended.corrections:
        _record_retained_text(request, attempt, appended.corrections[-1])

    if response.status == 200 and not response.connection_fault and not is_outage and rng.random() < _PARTIAL_BODY_RATE:
        _truncate_body(attempt, rng)
        if "incomplete_response" in attempt.codes and rng.random() < 0.5:  # A complete body must end normally.
            response = replace(response, connection_fault="drop")
    return response, attempt


def _generate_output(request, appended):
    if appended.continuation:
        return continuations.generate_continuation(request, appended.continuation)
    output = continuations.generate_initial_output(request)
    if appended.corrections and output.sample.tool_calls and request.upstream_rng.random() < 0.3:
        rejected_text = appended.corrections[-1].text
        sample = replace(output.sample, text=[rejected_text] if rejected_text else [])
        return replace(output, sample=sample, text=sample.text)
    return output


def _record_continuation(attempt, continuation, output, response):
    attempt.continuation_mode = continuation.mode
    attempt.continuation_behavior = output.behavior
    attempt.complete_text = output.complete_text
    may_end_in_anchor = attempt.fault_name == "allowed" and len(response.text) < len(output.text)
    if not output.matches_overlap or output.may_be_rejected or may_end_in_anchor:
        attempt.codes.add("malformed_response")


def _record_retained_text(request, attempt, correction):
    """The text before a rejected tool call is retained, unless `correction` omits it and the model writes new text."""
    rejected_ids = {call_id for call_id, _ in correction.tool_calls}
    sources = [
        earlier
        for earlier in request.attempts
        if earlier.codes == {"invalid_tool_call"} and earlier.tool_calls and earlier.text
        # A restart may have interrupted only the end of the HTTP message, and then `correction` quotes the call.
        if not earlier.is_interrupted or earlier.tool_calls[0][0] in rejected_ids
    ]
    if not sources:
        return
    source = sources[-1]
    text = source.retained_text + source.text
    is_retained = correction.text == text if attempt.text else bool(attempt.tool_calls)
    if is_retained and text.strip() not in attempt.text:
        separator = "\n\n" if attempt.text and not text[-1].isspace() else ""
        attempt.retained_text = text + separator
        attempt.retained_from = source.retained_from or source


def _build_mock_response(request, upstream_request, output, fault_name):
    rng = request.upstream_rng
    sample = output.sample
    fault = FAULTS[fault_name]
    tool_calls = [ToolUse(id=call_id, arguments=arguments) for call_id, arguments in sample.tool_calls]
    valid = mock_completion(
        output.text, reasoning=output.reasoning, tool_calls=tool_calls if output.matches_overlap else []
    )
    if request.max_tokens == PROBE_MAX_TOKENS:  # A completion that reaches `max_tokens` counts as truncated.
        valid = replace(valid, completion_tokens=min(len(valid.reasoning) + len(valid.text), PROBE_MAX_TOKENS // 2))
    if not output.behavior:
        valid = replace(valid, steps=sample.steps, citations=sample.citations)
    inject_fault = fault.inject_fault or SCENARIOS[fault_name].inject_fault
    response = inject_fault(valid, upstream_request)
    if fault.at_any_token:
        response = replace(response, **_choose_partial_output(valid, rng))
    return replace(response, cached_tokens=rng.randint(0, 15))


def _get_handover_kind(request, fault_name):
    argument_kind = "bad_arguments" if request.is_strict else "missing_arguments"
    return {
        **dict.fromkeys(SUSPICIONS, "suspicion"),
        **dict.fromkeys(("unknown_tool", "text_and_unknown_tool"), "unknown_tool"),
        **dict.fromkeys(("bare_tool_call", "text_and_bare_call"), argument_kind),
        "empty": "empty_after_tool" if request.is_after_tool and not request.requires_tool_call else "",
    }.get(fault_name, "")


def _choose_fault(request, upstream_request, output, appended):
    rng = request.upstream_rng
    if output.behavior == "unknown_prefix":
        return "http_400"
    if not output.matches_overlap or output.may_be_rejected:
        # The proxy may stop reading at the mismatch, so it would miss a later fault that forbids a retry.
        return rng.choice(("ok", "ok", "ok", "aborted", "drop"))
    name = _choose_repeated_fault(request, appended) if request.attempts else _choose_recoverable_fault(request)
    if name:
        return name
    names, cumulative_weights = _get_fault_weights(_get_traits(request, upstream_request, bool(appended.continuation)))
    return rng.choices(names, cum_weights=cumulative_weights)[0]


def _choose_recoverable_fault(request):
    """Merging has the most code paths, so many first attempts fail in a way that leads to it."""
    rng = request.upstream_rng
    if request.can_continue and rng.random() < 0.6:
        return "length" if request.contract.length == "continue" else rng.choice(("aborted", "drop"))
    if request.stream and request.has_reasoning and rng.random() < 0.2:
        return rng.choice(("aborted", "drop", "error"))
    return None


def _choose_repeated_fault(request, appended):
    """A real model often repeats its error."""
    rng = request.upstream_rng
    last = request.attempts[-1]
    if appended.corrections and not appended.continuation and rng.random() < 0.3:
        return next((attempt.fault_name for attempt in reversed(request.attempts) if attempt.violation), "ok")
    if last.is_suspicion and rng.random() < 0.5:
        return rng.choice((last.fault_name, last.fault_name, "content_filter"))
    if last.fault_name == "length_reasoning" and rng.random() < 0.7:
        return "length_reasoning"
    return None


def _truncate_body(attempt, rng):
    """A body that loses only the line breaks after its end marker is still complete."""
    size = len(attempt.body)
    offset = max(0, size - rng.randint(1, 20)) if rng.random() < 0.3 else rng.randint(0, size)
    removed = attempt.body[offset:]
    attempt.body = attempt.body[:offset]
    attempt.is_partial = True
    if removed.strip():
        attempt.can_pass = False
        attempt.violation = ""
        attempt.codes |= {"incomplete_response", "malformed_response"}
    elif removed and attempt.fault_name == "garbage":  # Without its blank line, it looks like a truncated event.
        attempt.codes.add("incomplete_response")


def _get_traits(request, upstream_request, is_continuation):
    is_new_sample = request.dialect != "fim" and not is_continuation
    has_tools = is_new_sample and request.kind == "tools"
    max_tokens = upstream_request.max_tokens or 0
    has_silence_limit = request.stream or request.has_short_timeout
    traits = {
        "": True,
        "stream": request.stream,
        "silence_limit": has_silence_limit and request.client_behavior == "normal" and not request.attempts,
        "new_sample": is_new_sample,
        "rejects_truncation": is_new_sample and not request.allows_truncated_text,
        "plain_text": is_new_sample and request.kind == "text",
        "token_limit": max_tokens > PROBE_MAX_TOKENS and not request.json_mode and not request.has_web_search,
        "default_limit": is_new_sample and max_tokens == DEFAULT_MAX_TOKENS,
        "raised_limit": max_tokens > SERVER_MAX_TOKENS and request.max_tokens is not None,
        "forbids_tools": is_new_sample and request.forbids_tools,
        "json": request.json_mode,
        "schema": request.kind == "schema",
        "tools": has_tools,
        "required_tools": has_tools and request.requires_tool_call,
        "optional_tools": has_tools and not request.requires_tool_call,
        "tool_finish_reason": has_tools and request.dialect != "responses",
    }
    return frozenset(filter(traits.get, traits))


@cache
def _get_fault_weights(traits):
    weights = {name: fault.weight for name, fault in FAULTS.items() if fault.required_trait in traits}
    return list(weights), list(accumulate(weights.values()))


def _choose_partial_output(valid, rng):
    """Returns the fields of a mock response that has a random prefix of `valid`, from none of it to all of it."""
    if valid.steps and rng.random() < 0.5:
        return _choose_partial_steps(valid, rng)
    token_count = rng.randint(0, len(valid.reasoning) + len(valid.text) + 3 * len(valid.tool_calls))
    if valid.reasoning and rng.random() < 0.3:
        token_count = rng.randint(1, len(valid.reasoning))
    elif rng.random() < 0.1:  # The output ends with the last token of the text.
        token_count = len(valid.reasoning) + len(valid.text)
    text_token_count = max(0, token_count - len(valid.reasoning))
    tool_calls = valid.tool_calls if text_token_count > len(valid.text) else ()
    return {
        "reasoning": valid.reasoning[:token_count],
        "text": valid.text[:text_token_count],
        "tool_calls": [
            replace(tool_call, arguments=tool_call.arguments[: rng.randint(0, len(tool_call.arguments))])
            for tool_call in tool_calls
        ],
    }


def _choose_partial_steps(valid, rng):
    *finished_steps, last_step = valid.steps[: rng.randint(1, len(valid.steps))]
    tool_calls = [replace(tool_call, has_result=rng.random() < 0.4) for tool_call in last_step.tool_calls]
    return {
        "steps": [*finished_steps, replace(last_step, tool_calls=tool_calls)],
        "reasoning": (),
        "text": (),
        "tool_calls": (),
        "max_events": rng.choice((None, rng.randint(1, 20))),
    }
