"""Checks a request that the proxy sent to an upstream."""

from tests.chaos import parsing
from tests.chaos.contract import RECOVERY_LIMIT_TOKENS
from tests.chaos.oracle import predicates
from tests.chaos.oracle.invariants import UNREQUESTED_CALL, WRONG_CLIENT, WRONG_REQUEST
from tests.chaos.workload import DEFAULT_MAX_TOKENS, FALLBACK_MODELS, SERVER_MAX_TOKENS

_TOKEN_LIMIT_FIELDS = {"max_tokens", "max_output_tokens"}
_PREFILL_FIELDS = {"continue_final_message", "add_generation_prompt"}


def check_request(request, server_name, upstream_request, appended, follows_surplus):
    yield from _check_credentials(request, server_name, upstream_request)
    errors = [
        *_iter_edit_errors(request, server_name, upstream_request, appended),
        *_iter_continuation_errors(request, server_name, appended.continuation),
    ]
    if request.client_behavior != "disconnects":  # The runner discards the attempts of a disconnected client.
        if follows_surplus:
            yield WRONG_CLIENT, "the connection had a surplus response"
        errors += _iter_history_errors(request, upstream_request, appended)
        errors += _iter_correction_errors(request, appended)
        errors += _iter_token_limit_errors(request, upstream_request)
        if appended.prompts_tool_call and not _can_prompt_tool_call(request):
            yield UNREQUESTED_CALL, "tool_choice is none" if request.forbids_tools else "the model attempted none"
    yield from ((WRONG_REQUEST, error) for error in errors)


def _check_credentials(request, server_name, upstream_request):
    headers = upstream_request.headers
    encoded_headers = repr(headers).encode()
    key = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
    if server_name == "primary" and key != request.key:
        yield WRONG_CLIENT, "the primary received a key other than the client's"
    if server_name == "fallback":
        if b"caller-" in encoded_headers or b"account-" in encoded_headers or not key.startswith("sk-fallback-"):
            yield WRONG_CLIENT, "the fallback received the client's key or headers"
        elif int(key.removeprefix("sk-fallback-")) < request.reload_count:
            yield WRONG_REQUEST, "the fallback received a key that a reload had replaced"
    if predicates.has_foreign_data(request, encoded_headers + upstream_request.body):
        yield WRONG_CLIENT, "the upstream request contains the marker of another request or account"


def _iter_edit_errors(request, server_name, upstream_request, appended):
    expected = dict(appended.base.json)
    sent = dict(upstream_request.json)
    if server_name == "fallback":
        expected["model"] = FALLBACK_MODELS[request.model]
        if request.dialect == "fim":
            yield "the fallback does not support FIM"
    if appended.corrections or appended.continuation:
        field = request.messages_field
        sent[field] = sent[field][: len(expected[field])]  # Any change other than appending remains a difference.
    changed_fields = {name for name in expected.keys() | sent.keys() if expected.get(name) != sent.get(name)}
    if request.contract.can_recover_truncation:
        changed_fields -= _TOKEN_LIMIT_FIELDS
    if appended.continuation:
        changed_fields -= _PREFILL_FIELDS
    if changed_fields or appended.unexpected_messages:
        yield f"the body has changes in {changed_fields}, and the extra messages {appended.unexpected_messages}"
    if upstream_request.json == request.json and upstream_request.body != request.body:
        yield "the body was encoded again without a change"


def _iter_continuation_errors(request, server_name, continuation):
    if not continuation:
        return
    if not request.can_continue:
        yield "the policy does not allow a continuation"
    if continuation.mode not in ("follow_up", "prefix" if server_name == "primary" else "prefill"):
        yield f"the {server_name} received a {continuation.mode}"
    if not continuation.prefix_text.endswith(continuation.anchor):
        yield f"the text does not end with the anchor {continuation.anchor!r}"


def _iter_history_errors(request, upstream_request, appended):
    client_max_tokens = request.json.get("max_output_tokens", request.json.get("max_tokens"))
    if not request.attempts and upstream_request.max_tokens != client_max_tokens:
        yield "the first attempt changes the token limit"
    if continuation := appended.continuation:
        prefix = continuation.prefix_text
        sources = [attempt for attempt in request.attempts if predicates.has_text_prefix(attempt, prefix)]
        if not sources:
            yield f"no attempt started with {prefix[-200:]!r}"
        elif all(attempt.has_web_search for attempt in sources):
            yield "a text that followed a web search was continued"


def _iter_correction_errors(request, appended):
    correctable_codes = predicates.VIOLATION_CODES | {"repetition"}
    invalid_attempts = [
        attempt for attempt in request.attempts if attempt.codes & correctable_codes and not attempt.is_suspicion
    ]
    for correction in appended.corrections:
        if not any(_is_correction_of(correction, attempt) for attempt in invalid_attempts):
            yield f"no invalid attempt matches {correction}"
    if appended.corrections and request.has_web_search:
        yield "a request with web tools was corrected"
    if request.attempts and predicates.has_violation(request.attempts[-1]):
        yield from _iter_resample_errors(request, appended, request.attempts[-1])


def _iter_resample_errors(request, appended, last):
    if last.is_suspicion:
        if appended.corrections or appended.continuation:
            yield "the resample after a suspicion was edited"
        return
    is_unproven_tool_call = last.fault_name == "missing_tool_call" and not request.requires_tool_call
    if request.dialect == "fim" or request.has_web_search or is_unproven_tool_call:
        return
    if not appended.corrections:
        yield "the resample after a violation has no correction"
    elif (last.tool_calls or last.fault_name == "no_tool_call") and not appended.prompts_tool_call:
        yield "the correction does not prompt a tool call"


def _can_prompt_tool_call(request):
    was_attempted = any(attempt.tool_calls or attempt.fault_name == "tool_markup" for attempt in request.attempts)
    return request.requires_tool_call or (was_attempted and not request.forbids_tools)


def _iter_token_limit_errors(request, upstream_request):
    max_tokens = upstream_request.max_tokens
    if not request.attempts or max_tokens is None:
        return
    last = request.attempts[-1]
    ceiling = request.contract.max_tokens_ceiling
    if max_tokens > ceiling:
        yield f"the token limit {max_tokens} exceeds max_tokens_ceiling"
    if last.fault_name == "limit_rejected" and last.is_delivered and max_tokens > SERVER_MAX_TOKENS:
        yield f"the token limit {max_tokens} exceeds the maximum that the server stated"
    is_first_truncation = len(request.attempts) == 1 and last.fault_name == "length" and last.is_delivered
    min_tokens = min(RECOVERY_LIMIT_TOKENS, ceiling - last.billed_tokens)
    is_expected_limit = min_tokens <= max_tokens <= RECOVERY_LIMIT_TOKENS
    if is_first_truncation and request.max_tokens == DEFAULT_MAX_TOKENS and not is_expected_limit:
        yield f"the token limit after a truncation is {max_tokens}, not {min_tokens}"


def _is_correction_of(correction, attempt):
    complete_calls = [
        (call_id, arguments) for call_id, arguments in attempt.tool_calls if parsing.is_valid_json(arguments)
    ]
    has_same_text = correction.text in ("", attempt.retained_text + attempt.text)
    return has_same_text and correction.tool_calls in ([], predicates.parse_tool_calls(complete_calls))
