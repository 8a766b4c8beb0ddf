"""Checks a response that ended with an error, or whose client disconnected."""

import json

from tests.chaos import parsing
from tests.chaos.oracle import predicates, retries, timing
from tests.chaos.oracle.invariants import (
    CLOSED,
    LEAKED,
    NOT_ADAPTED,
    NOT_HANDED_OVER,
    VALID_REJECTED,
    WRONG_ERROR,
    WRONG_TERMINATION,
    WRONG_TEXT,
)

_RESTART_CODES = {"upstream_unreachable", "incomplete_response"}  # For an attempt that no server recorded.


def check_disconnect(request, response, body):
    if response.status == 200 and request.stream and not any(predicates.iter_deliverable_attempts(request, response)):
        events = parsing.split_error(parsing.trim_partial_frame(body))[0]
        yield from _check_sent_output(request, response, events, parsing.parse_response(request.dialect, True, events))


def check_failure(request, response, body):
    is_past_deadline = predicates.is_past_headers_deadline(request, response)
    if request.attempts and _must_be_delivered(request.attempts[-1]) and not is_past_deadline:
        yield VALID_REJECTED, f"HTTP {response.status}, ending with {body[-600:]}"
    # After a failed recovery, or a failed failover for a 402, the proxy reports the original error.
    sources = request.attempts if request.can_recover or is_past_deadline else request.attempts[-1:]
    sources = [*sources, *(attempt for attempt in request.attempts if attempt.fault_name == "http_402")]
    if response.status != 200 and response.headers.get("x-finish-guard-verdict") == "unchecked":
        yield from _check_relayed_error(request, response, body, sources)
        yield from _check_missed_recovery(request, response, parsing.ParsedResponse())
    else:
        yield from _check_proxy_error(request, response, body, sources)


def _check_relayed_error(request, response, body, sources):
    if response.status == 429:
        yield from timing.check_rate_limit_error(request, response)
    elif any(_is_relayed(response, body, rejection) for rejection in request.rejections):
        # After a restart, the proxy cannot read the message of a truncated body.
        if not any(rejection.is_interrupted for rejection in request.rejections):
            yield NOT_ADAPTED, f"the client got {body[:200]}"
    elif not any(_is_relayed(response, body, attempt) for attempt in sources):
        yield WRONG_ERROR, f"HTTP {response.status} is not the upstream's response: {body[:200]}"


def _check_proxy_error(request, response, body, sources):
    if response.status == 200:
        output, error = parsing.split_error(body)
    else:
        output = b""
        error = json.loads(body)["error"]
    parsed = parsing.ParsedResponse()
    if request.stream:
        events = parsing.trim_partial_frame(output) if error is None else output
        parsed = parsing.parse_response(request.dialect, True, events)
        yield from _check_sent_output(request, response, events, parsed)
    elif output.strip():
        yield LEAKED, f"the body starts with {output[:200]}"
    if error is None:
        yield WRONG_ERROR, f"the response was aborted without an error, after {body[-200:]}"
        return

    yield from _check_error_object(request, response, error, sources)
    is_termination_known = response.status == 200 and request.stream and not response.closed_on_error
    if is_termination_known and response.is_complete != request.contract.closes_after_error:
        yield WRONG_TERMINATION, "the response ended normally" if response.is_complete else "the response was aborted"
    yield from _check_missed_recovery(request, response, parsed)


def _check_error_object(request, response, error, sources):
    expected_codes = {code for attempt in sources for code in attempt.codes}
    if request.overlaps_restart:
        expected_codes |= _RESTART_CODES
    if error["code"] not in expected_codes:
        yield WRONG_ERROR, f"{error['code']}, {error['message']}"
    is_count_known = not (request.overlaps_restart or predicates.is_past_headers_deadline(request, response))
    if is_count_known and error["attempts"] != len(request.attempts):
        yield WRONG_ERROR, f"the error reports {error['attempts']} attempts"


def _must_be_delivered(last):
    """The proxy may cancel a run of whitespace only if another attempt follows, and none followed `last`."""
    return last.must_pass or (last.fault_name == "spaces_before_json" and last.is_delivered)


def _is_output_filtered(attempt):
    """A continuation's request contains the model's text. A correction's prompt may itself be what was filtered."""
    is_filtered_request = attempt.continuation_mode and not attempt.is_corrected
    return "content_filter" in attempt.codes and (attempt.status == 200 or is_filtered_request)


def _check_missed_recovery(request, response, parsed):
    yield from retries.check_stop_decision(request, parsed)
    was_filtered = any(map(_is_output_filtered, request.attempts))
    for attempt in predicates.iter_deliverable_attempts(request, response):
        if was_filtered and not attempt.is_suspicion:  # A direct request would have delivered a suspected completion.
            continue
        earlier_attempts = request.attempts[: request.attempts.index(attempt)]
        may_be_unintended = attempt.fault_name == "empty" and predicates.filter_non_empty_violations(earlier_attempts)
        may_be_abandoned = attempt is request.attempts[-1] and predicates.is_past_headers_deadline(request, response)
        if attempt.violation and not (attempt.is_interrupted or may_be_unintended or may_be_abandoned):
            yield NOT_HANDED_OVER, f"HTTP {response.status}, ending with {bytes(response.body[-300:])}"


def _check_sent_output(request, response, events, parsed):
    """Checks the events that a client received from a completion that did not pass."""
    if parsed.finish_reasons:
        yield LEAKED, f"the client received the finish reasons {parsed.finish_reasons}"
    yield from _check_structured_output(request, response, parsed)
    if request.contract.is_buffered and (parsed.parts or parsed.searches):
        yield LEAKED, "a buffered stream sent output"
    yield from _check_preamble_delay(request, response, parsed)
    source = next((attempt for attempt in request.attempts if parsed.id and parsed.id.encode() in attempt.body), None)
    if source and source is not request.attempts[-1]:
        has_attempt_text = any(predicates.has_text_prefix(attempt, parsed.text) for attempt in request.attempts)
        if not has_attempt_text or not predicates.is_attempt_reasoning(request, parsed.reasoning):
            yield WRONG_TEXT, f"the partial output is {parsed.reasoning[-200:]!r}, {parsed.text[-200:]!r}"
    elif predicates.get_unreceived_bytes(request, events, source.body if source else b"") is None:
        yield LEAKED, "the events are not those of the last attempt"


def _check_preamble_delay(request, response, parsed):
    contract = request.contract
    is_continued = any(attempt.continuation_mode for attempt in request.attempts)
    if request.kind != "tools" or contract.stream != "auto" or is_continued:
        return
    min_seconds = min(contract.preamble, contract.buffer_seconds) - predicates.TIMER_TOLERANCE_SECONDS
    if parsed.text and not parsed.tool_calls and response.seconds < min_seconds:
        yield LEAKED, "text was sent before policy.preamble had elapsed"


def _check_structured_output(request, response, parsed):
    """A tool call or a JSON text may be sent early, but it must not look complete."""
    parts = [part for part in parsed.parts if part.kind == "call" or (part.kind == "text" and request.json_mode)]
    for part in parts:
        if part.closing_object or part.is_done or parsing.is_valid_json(part.content):
            yield CLOSED, f"the client could use {part.content[-200:]!r}"
    if len(parsed.tool_calls) > 1:
        yield CLOSED, f"a second tool call implies that the first is complete: {parsed.tool_calls}"
    if parts and response.seconds < request.contract.buffer_seconds - predicates.TIMER_TOLERANCE_SECONDS:
        yield LEAKED, f"{parts[0].content[:200]!r} was sent before policy.hold had elapsed"


def _is_relayed(response, body, attempt):
    has_same_body = attempt.body.startswith(body) if attempt.is_interrupted else body == attempt.body
    return response.is_complete and response.status == attempt.status and has_same_body
