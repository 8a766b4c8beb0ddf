"""Checks a response that ended without an error."""

import re

from tests.chaos import parsing
from tests.chaos.contract import MIN_CORRECTION_SECONDS
from tests.chaos.oracle import predicates, retries, usage
from tests.chaos.oracle.invariants import ALTERED, INVALID_ACCEPTED, WRONG_ADAPTATIONS_HEADER, WRONG_TEXT, WRONG_VERDICT

_VERDICT_FIELD = re.compile(rb',"finish_guard":\{"verdict":[^{}]*\}')
# The finish reason, and then the end marker of a stream.
_TEXT_FINISH_REASONS = {
    "chat": ["stop", "[DONE]"],
    "messages": ["end_turn", "message_stop"],
    "responses": ["completed"],
}
_TOOL_FINISH_REASONS = {
    "chat": ["tool_calls", "[DONE]"],
    "messages": ["tool_use", "message_stop"],
    "responses": ["completed"],
}


def check_success(request, response, body):
    """The body must be the valid completion of the last attempt, or a completion that may be handed over."""
    candidates = [*predicates.iter_deliverable_attempts(request, response)]
    if not candidates:
        yield INVALID_ACCEPTED, f"the body ends with {body[-200:]}"
        return
    is_past_correction_deadline = predicates.is_past_correction_deadline(request, response)
    may_be_abandoned = is_past_correction_deadline or predicates.is_past_headers_deadline(request, response)
    if candidates[0].must_pass and not may_be_abandoned:
        del candidates[1:]
    violations_by_attempt = {attempt: [*_check_completion(attempt, request, response, body)] for attempt in candidates}
    attempt = min(candidates, key=lambda candidate: len(violations_by_attempt[candidate]))
    yield from violations_by_attempt[attempt]

    verdict = response.headers["x-finish-guard-verdict"]
    if verdict == "complete":
        names = set(filter(None, response.headers.get("x-finish-guard-adaptations", "").split(",")))
        if names != attempt.adaptations:
            yield WRONG_ADAPTATIONS_HEADER, f"it lists {names}, and the request had {set(attempt.adaptations)}"
    if attempt.violation:
        if verdict not in ("allowed", "pending"):
            yield INVALID_ACCEPTED, f"a completion with a violation has the verdict {verdict}"
        if (not request.stream or request.contract.is_buffered) and response.seconds < MIN_CORRECTION_SECONDS / 2:
            yield from retries.check_stop_decision(request, parsing.ParsedResponse())


def _check_completion(attempt, request, response, body):
    if request.stream:
        yield from _check_terminal_verdict(attempt, request, body)
        body = _VERDICT_FIELD.sub(b"", body, count=1)
    if predicates.is_merged(response) or attempt.continuation_mode or attempt.retained_text:
        parsed = parsing.parse_response(request.dialect, request.stream, body)
        yield from _check_merged_content(attempt, request, parsed)
        yield from _check_merged_searches(attempt, request, parsed)
        yield from _check_merged_structure(attempt, request, parsed)
        yield from _check_merge_metadata(attempt, request, parsed)
        return
    missing = predicates.get_unreceived_bytes(request, body, attempt.body)
    if missing is None:
        yield ALTERED, "the body differs from the upstream's"
    elif missing.strip() or (missing and not attempt.is_interrupted):  # A restart can directly follow the end marker.
        yield ALTERED, f"the body lacks {missing[:200]}"
    elif body != attempt.body:
        parsing.parse_response(request.dialect, request.stream, body)  # It raises an error for an invalid heartbeat.


def _check_terminal_verdict(attempt, request, body):
    """A stream's headers may say `pending`, so only its terminal event can say `allowed`."""
    is_allowed = bool(attempt.violation) or attempt.fault_name == "allowed"
    if not is_allowed:
        if b'"verdict":' in body:
            yield WRONG_VERDICT, "the terminal event of a valid completion has a verdict"
        return
    fields = parsing.parse_response(request.dialect, True, body).recovery_info or {}
    has_cause = fields.get("cause") or ("cause" in fields and fields.get("code") == "empty_output")
    if fields.get("verdict") != "allowed" or not has_cause:
        yield WRONG_VERDICT, f"the terminal event of an allowed completion has {fields}"


def _check_merged_content(last, request, parsed):
    text = last.complete_text if last.continuation_mode else last.retained_text + last.text
    if last.continuation_mode and last.fault_name == "allowed":  # The text ends where this attempt was truncated.
        attempt_text = last.text.lstrip()
        text = text[: len(parsed.text)] if parsed.text.endswith(attempt_text) else attempt_text
    if parsed.text != text:
        yield WRONG_TEXT, f"the text is {parsed.text[-200:]!r}, not {text[-200:]!r}"
    if predicates.parse_tool_calls(parsed.tool_calls) != predicates.parse_tool_calls(last.tool_calls):
        yield WRONG_TEXT, f"the tool calls are {parsed.tool_calls}, not {last.tool_calls}"
    source = next(attempt for attempt in request.attempts if attempt.sample is last.sample)
    if source.retained_from and parsed.text.startswith(source.retained_text):
        source = source.retained_from
    if not predicates.is_attempt_reasoning(request, parsed.reasoning) or not parsed.reasoning.endswith(
        source.reasoning
    ):
        yield WRONG_TEXT, f"the reasoning is {parsed.reasoning[-200:]!r}"


def _check_merged_searches(last, request, parsed):
    expected = parsing.ParsedResponse()
    if last.has_web_search:
        expected = parsing.parse_response(request.dialect, request.stream, last.body)
    if parsed.citations != expected.citations:
        yield WRONG_TEXT, f"the citations are {parsed.citations}, not {expected.citations}"
    if missing_ids := expected.searches.keys() - parsed.searches.keys():
        yield WRONG_TEXT, f"the searches {missing_ids} are missing"
    if parsed.step_reasoning and not parsed.reasoning.startswith("".join(parsed.step_reasoning)):
        yield WRONG_TEXT, f"the steps' reasoning is {parsed.step_reasoning}, and the stream's is {parsed.reasoning!r}"


def _check_merged_structure(last, request, parsed):
    kinds = [part.kind for part in parsed.parts]
    pattern = "(reasoning|search|result)*(text)*(call)*" if request.has_web_search else "(reasoning)*(text)?(call)*"
    if not re.fullmatch(pattern, "".join(kinds)):
        yield ALTERED, f"the parts are {kinds}"
    expected_reasons = (_TOOL_FINISH_REASONS if last.tool_calls else _TEXT_FINISH_REASONS)[request.dialect]
    if not request.stream:
        expected_reasons = expected_reasons[:1]
    if last.fault_name != "allowed" and parsed.finish_reasons != expected_reasons:
        yield ALTERED, f"the finish reasons are {parsed.finish_reasons}"
    phases = [part.closing_object.get("phase") for part in parsed.parts if part.kind == "text" and part.closing_object]
    if last.tool_calls and "final_answer" in phases:
        yield ALTERED, "a message before a tool call has the phase final_answer"


def _check_merge_metadata(last, request, parsed):
    index = request.attempts.index(last)
    if not any(parsed.id.encode() in attempt.body for attempt in request.attempts[:index]):
        yield ALTERED, "the completion was rewritten, although it contains nothing from an earlier attempt"
    if not parsed.recovery_info:
        yield ALTERED, "the merged completion has no finish_guard field"
        return
    # A deadline can end the request at a 429 or during a resend, and the proxy counts that last request.
    expected_counts = {index + 1, len(request.attempts), len(request.attempts) + predicates.can_be_queued(request)}
    if parsed.recovery_info["attempts"] not in expected_counts and not request.overlaps_restart:
        yield ALTERED, f"the finish_guard field is {parsed.recovery_info}"
    yield from usage.check_merged_usage(last, request, parsed)
