"""Explains each outcome, cause, stop reason, step and adaptation in words that need no documentation."""

from typing import NamedTuple

from finish_guard.models.errors import ERROR_SPECS
from finish_guard.models.records import CLIENT_LEFT, HTTP_ERROR
from finish_guard.observability.summary.outcomes import ErrorKey, Outcome
from finish_guard.observability.summary.usage_report import AppOrder


class OutcomeLabel(NamedTuple):
    title: str
    description: str


OUTCOME_LABELS: dict[Outcome, OutcomeLabel] = {
    "passed": OutcomeLabel("Passed", "The first completion passed every check."),
    "unchecked": OutcomeLabel("Unchecked", "The request was not for a completion, so it was only relayed."),
    "recovered": OutcomeLabel("Recovered", "A later attempt gave a usable completion."),
    "allowed": OutcomeLabel("Allowed", "The completion failed a check, and the policy let the app have it."),
    "would_hand_over": OutcomeLabel(
        "Would be allowed", "The app got a bad completion, which enforcing would allow too."
    ),
    "would_retry": OutcomeLabel("Would be retried", "The app got a bad completion. Enforcing would try again."),
    "would_refuse": OutcomeLabel("Would be rejected", "The app got a bad completion. Enforcing would send an error."),
    "refused": OutcomeLabel("Rejected", "The completion was unfinished or unusable, so the app got an error."),
    "failed": OutcomeLabel("Failed", "No completion arrived, so the app got an error."),
    "abandoned": OutcomeLabel("Abandoned", "The app disconnected before the completion ended."),
    "turned_away": OutcomeLabel("Other path", "A request that was not for a completion got a 4xx status."),
}
APP_ORDER_LABELS: dict[AppOrder, str] = {"waste": "by wasted money", "lost": "by lost requests"}
PRICE_NOTE = "Costs use one rate per model, from [prices]. At peak hours, DeepSeek charges double its off-peak rate."

_CAUSE_DESCRIPTIONS = {
    "max_tokens": "the completion reached the request's token limit",
    "default_cap": "the request set no max_tokens, and the completion reached the upstream's default limit",
    "reasoning": "the model used most of the token limit for reasoning, and did not finish the completion",
    "server_cap": "the upstream truncated the completion at its own limit, which is below the request's",
    "context": "the prompt and the completion filled the model's context window",
    "repetition": "the model repeated itself until it reached the token limit",
    "unknown": "the completion was truncated, and the upstream did not say at which limit",
    "no_text": "the completion has no text and no tool call",
    "blank_run": "the model kept writing whitespace, so the attempt was cancelled",
    "not_json": "the request asked for JSON, and the completion is not valid JSON",
    "json_scalar": "the request asked for a JSON object, and the completion is a single value",
    "response_schema": "the completion is JSON that does not match the request's schema",
    "required_pattern": "the completion does not match policy.required_pattern",
    "no_call": "the upstream announced a tool call and sent none",
    "tool_choice": "the model did not obey the request's tool_choice",
    "call_id": "a tool call has a missing or duplicate id",
    "unknown_tool": "the model called a tool that the request does not declare",
    "bad_arguments": "a tool call's arguments are not a JSON object",
    "missing_arguments": "a tool call omits a required argument",
    "tool_schema": "a tool call's arguments do not match the tool's schema",
    "cut_call": "a tool call ends in the middle of its arguments",
    "call_in_text": "the model wrote a tool call as text, where the app would not run it",
    "call_in_reasoning": "the model wrote a tool call in its reasoning, where the app would not run it",
    "tool_markup": "the completion contains the model's internal markup for tool calls",
    "control_token": "the completion contains one of the model's control tokens",
    "think_tag": "the completion contains the tags that should enclose only reasoning",
    "started_over": "the stream restarted after part of the completion",
    "inconsistent": "two parts of the response contradict each other",
    "too_few_choices": "the response has fewer choices than the request's n",
    "max_concurrency": "the request waited too long behind upstream.max_concurrency other requests",
    "misfit": "a continuation did not match the text that it was to continue",
}
_TRANSPORT_ERROR_DESCRIPTIONS = {
    "dns": "the upstream's host name could not be resolved",
    "connect": "the connection to the upstream was refused or could not be made",
    "tls": "the TLS handshake with the upstream did not succeed",
    "proxy": "the outbound HTTP proxy did not connect to the upstream",
    "protocol": "the upstream's response is not valid HTTP, or cannot be decoded",
    "dropped": "the upstream closed the connection before the completion ended",
}
_DISCONNECT_DESCRIPTIONS = {
    "proxy_queue": "the client disconnected while the request waited for the concurrency limit",
    "retry_delay": "the client disconnected while the proxy waited to retry an upstream error",
    "upstream_silent": "the upstream sent nothing before the client disconnected",
    "upstream_queue": "the client disconnected while the request waited in the upstream's queue",
}
_HTTP_STATUS_MEANINGS = {
    400: "it rejects the request",
    401: "it rejects the API key",
    402: "the account's balance is used up",
    403: "the API key lacks permission",
    404: "it has no such path or model",
    413: "the request is too large",
    422: "it rejects a parameter",
    429: "the account is at its concurrency or rate limit",
    503: "it is overloaded",
}
_STOP_REASON_DESCRIPTIONS = {
    "not_retryable": "The policy does not retry this error.",
    "output_sent": "The app had already received part of the completion, so a new attempt could not replace it.",
    "attempts": "The maximum number of attempts was used.",
    "resamples": "The model was asked again as often as the policy allows, and no completion was usable.",
    "deadline": "Another attempt would have started after the request's deadline.",
    "budget": "So many requests were being retried that the proxy's retry budget was used up.",
    "outage": "Recent retries had not succeeded, so the proxy had paused retrying this upstream.",
    "header_hold": "The app had to be sent a status before its own timeout, so it got the upstream's error.",
    "context": "The model's context window has no space for a longer completion.",
    "repetition": "The model was repeating itself, so more tokens would not have helped.",
    "ceiling": "The completion had reached the highest token limit that the policy or the upstream allows.",
    "continuations": "The completion had been continued as often as the policy allows.",
    "not_enforced": "With enforce = false, the proxy makes only one attempt.",
    "concurrency_limit": "The account was at its concurrency limit for as long as the request could wait in the queue.",
}
_STEP_DESCRIPTIONS = {
    "first": "the first attempt",
    "retry": "the same request, sent again after an upstream error",
    "resample": "the same request, sent again after an unusable completion",
    "correct": "the request with a message that tells the model what was wrong",
    "rescue": "a new attempt after an interruption during reasoning",
    "regenerate": "a new attempt with a higher token limit",
    "continue": "a request for the rest of a truncated completion",
    "resume": "a request for the rest of an interrupted completion",
}
_ADAPTATION_DESCRIPTIONS = {
    "json_schema": "json_schema was sent as json_object, with the schema in the prompt",
    "thinking_off": "thinking was turned off, so that a tool could be forced",
    "tool_choice_auto": "a forced tool was requested in the prompt, with tool_choice auto",
    "missing_reasoning": "empty reasoning was added to earlier assistant messages",
    "developer_role": "the developer role was sent as system",
    "json_keyword": "a sentence with the word JSON was added to the prompt",
    "strict_tools": "strict was removed from the tools, and the proxy enforced their schemas",
    "empty_tool_calls": "an empty tool_calls list was removed",
    "output_format": "the schema in output_config.format was added to the prompt",
    "max_completion_tokens": "max_completion_tokens was sent as max_tokens",
}


def describe_error(error_key: ErrorKey) -> str:
    """Returns a clause that starts in lower case."""
    code, detail = error_key
    if code == CLIENT_LEFT:
        return _DISCONNECT_DESCRIPTIONS.get(detail, "the client disconnected before the completion ended")
    if code == HTTP_ERROR:
        description = f"the upstream responded with {detail or 'an HTTP error'}"
        meaning = _HTTP_STATUS_MEANINGS.get(error_key.http_status or 0)
        return f"{description} ({meaning})" if meaning else description
    if code not in ERROR_SPECS:
        return "the log does not say what went wrong"
    specific_description = _CAUSE_DESCRIPTIONS.get(detail) or _TRANSPORT_ERROR_DESCRIPTIONS.get(detail)
    return specific_description or ERROR_SPECS[code].description


def describe_stop_reason(stop_reason: str) -> str:
    """Returns a sentence for a value of the log field `gave_up`."""
    return _STOP_REASON_DESCRIPTIONS.get(stop_reason, f"No further attempt was made ({stop_reason}).")


def describe_step(step: str) -> str:
    return _STEP_DESCRIPTIONS.get(step, step)


def describe_adaptation(name: str) -> str:
    return _ADAPTATION_DESCRIPTIONS.get(name, "the request was adapted")
