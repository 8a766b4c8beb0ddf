"""Computes the verdict on a completion, independent of its dialect and of streaming.

Errors are reported in this order: finish reason, transport, content checks. So a filtered completion is never retried
because its connection also closed, and no finish reason is inferred from a disconnect.
"""

from dataclasses import dataclass, replace
from typing import Literal

from finish_guard.models.completion import Choice, Completion, FinishKind
from finish_guard.models.errors import ErrorDetail
from finish_guard.models.request import RequestParams
from finish_guard.settings.policy import DEFAULT_UNUSABLE_STATUS, Policy
from finish_guard.validation import checks, truncation

SuccessVerdict = Literal["complete", "allowed", "unchecked"]

_ERRORS_BY_FINISH_KIND = {
    FinishKind.ABORTED: ErrorDetail("aborted"),
    FinishKind.NO_CAPACITY: ErrorDetail("insufficient_system_resource"),
    FinishKind.REPETITION: ErrorDetail(
        "repetition", "the upstream stopped the answer in a repetition loop", cause="repetition"
    ),
    FinishKind.QUEUED: ErrorDetail("unknown_finish_reason"),
    FinishKind.UNKNOWN: ErrorDetail("unknown_finish_reason"),
    FinishKind.FILTERED: ErrorDetail("content_filter"),
}
_SUCCESS_KINDS = (FinishKind.STOP, FinishKind.TOOL_CALLS)
_TRUNCATION_KINDS = (FinishKind.LENGTH, FinishKind.CONTEXT)
_INTERRUPTION_KINDS = {FinishKind.ABORTED, FinishKind.NO_CAPACITY, FinishKind.REPETITION}


@dataclass(frozen=True, slots=True)
class UpstreamCompatibility:
    """How an upstream differs from DeepSeek in terminating a completion."""

    require_done: bool = True
    accept_reasons: frozenset[str] = frozenset()


def validate_completion(
    params: RequestParams, completion: Completion, policy: Policy, compatibility: UpstreamCompatibility
) -> SuccessVerdict | ErrorDetail:
    finish_kind, _ = completion.get_effective_finish_reason(compatibility.accept_reasons) or (None, None)
    if finish_kind is FinishKind.QUEUED and params.background and not completion.error:
        return "unchecked"
    if finish_kind in _SUCCESS_KINDS and truncation.is_misreported_truncation(params, completion):
        effective_kind: FinishKind | None = FinishKind.LENGTH
    else:
        effective_kind = finish_kind

    verdict: SuccessVerdict = "allowed"
    if finish_kind in (FinishKind.STOP, FinishKind.LENGTH) and truncation.is_warm_up_request(params, completion):
        error = _check_delivery(params, completion, compatibility)
    elif effective_kind in _TRUNCATION_KINDS and _is_allowed_truncation(params, completion, policy):
        error = _check_delivery(params, completion, compatibility) or checks.run_checks(
            params, _mark_truncated(completion), policy
        )
    else:
        verdict = "complete"
        error = (
            _check_finish_kind(params, completion, effective_kind)
            or _check_delivery(params, completion, compatibility)
            or checks.run_checks(params, completion, policy)
        )
    if error:
        return add_completion_details(error, completion, policy, compatibility)
    return verdict


def _is_allowed_truncation(params: RequestParams, completion: Completion, policy: Policy) -> bool:
    return _policy_allows_truncation(params, policy) and _is_usable_when_truncated(params, completion)


def find_allowed_truncation(params: RequestParams, completion: Completion) -> ErrorDetail | None:
    """Returns the error that the policy waived for an `allowed` completion, or None for a cache warm-up."""
    if truncation.is_warm_up_request(params, completion):
        return None
    finish_kind, _ = completion.get_effective_finish_reason() or (None, None)
    return truncation.build_truncation_error(
        params, completion, finish_kind if finish_kind in _TRUNCATION_KINDS else FinishKind.LENGTH
    )


def add_completion_details(
    error: ErrorDetail, completion: Completion, policy: Policy, compatibility: UpstreamCompatibility
) -> ErrorDetail:
    """Returns `error` with the finish reason, the usage and, if `policy.draft` is set, the rejected output."""
    _, reason = completion.get_effective_finish_reason(compatibility.accept_reasons) or (None, None)
    includes_draft = policy.draft and error.spec.status == DEFAULT_UNUSABLE_STATUS and error.code != "content_filter"
    choice = completion.choices.get(error.choice_index) if includes_draft else None
    return replace(error, finish_reason=reason, usage=completion.usage, draft=_build_draft(choice) if choice else None)


def _build_draft(choice: Choice) -> str:
    tool_calls = (
        f"{tool_call.name or tool_call.type}({tool_call.arguments.decode()})"
        for tool_call in choice.tool_calls.values()
    )
    return "\n".join(filter(None, (choice.text.decode(), *tool_calls)))


def _policy_allows_truncation(params: RequestParams, policy: Policy) -> bool:
    max_tokens = None if params.max_tokens_overridden else params.max_tokens or params.max_completion_tokens
    return policy.length == "allow" or bool(max_tokens and max_tokens <= policy.allow_length_up_to)


def _is_usable_when_truncated(params: RequestParams, completion: Completion) -> bool:
    if params.json_mode or params.requires_tool_call():
        return False
    return not any(
        choice.tool_calls or _INTERRUPTION_KINDS & set(choice.finish_reasons.values())
        for choice in completion.choices.values()
    )


def _mark_truncated(completion: Completion) -> Completion:
    """Adds `LENGTH` to a misreported truncation, so that the checks do not require it to have text."""
    if any(
        finish_kind in _TRUNCATION_KINDS
        for choice in completion.choices.values()
        for finish_kind in choice.finish_reasons.values()
    ):
        return completion
    truncated_choices = {
        index: replace(choice, finish_reasons=choice.finish_reasons | {"": FinishKind.LENGTH})
        for index, choice in completion.choices.items()
    }
    return replace(completion, choices=truncated_choices)


def _check_finish_kind(
    params: RequestParams, completion: Completion, finish_kind: FinishKind | None
) -> ErrorDetail | None:
    if finish_kind in _TRUNCATION_KINDS:
        error = truncation.build_truncation_error(params, completion, finish_kind)
        if truncation.is_probe_request(params) and _is_usable_when_truncated(params, completion):
            max_tokens = params.max_tokens or params.max_completion_tokens
            probe_hint = (
                f"If this is a probe, set policy.allow_length_up_to = {max_tokens} or use the allow-length profile."
            )
            error = replace(error, hint=f"{error.hint} {probe_hint}")
        return error
    if finish_kind not in _ERRORS_BY_FINISH_KIND:
        return None
    return replace(
        _ERRORS_BY_FINISH_KIND[finish_kind],
        upstream_message=completion.error.upstream_message if completion.error else None,
    )


def _check_delivery(
    params: RequestParams, completion: Completion, compatibility: UpstreamCompatibility
) -> ErrorDetail | None:
    if completion.error:
        return completion.error
    if not completion.choices:
        return ErrorDetail("incomplete_response", "the response has no choices")
    if not all(choice.finish_reasons for choice in completion.choices.values()):
        return ErrorDetail("incomplete_response", "the response ended without a finish reason")
    if compatibility.require_done and not completion.is_terminated:
        return ErrorDetail(
            "incomplete_response",
            "the stream ended without its end marker",
            "Send the request again. If this server never sends one, set upstream.require_done = false.",
        )
    if len(completion.choices) < params.choice_count:
        description = (
            f"the response has {len(completion.choices)} of the {params.choice_count} choices that were requested"
        )
        hint = "If this server ignores n, send one request for each choice."
        return ErrorDetail("incomplete_response", description, hint, cause="too_few_choices")
    return None
