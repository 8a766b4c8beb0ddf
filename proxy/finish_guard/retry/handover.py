"""Delivers a completion that failed a check, if `policy.hand_over` lists its violations and no better one arrives."""

import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator

from finish_guard.continuation.relay import MergingRelay
from finish_guard.continuation.usage import Usage
from finish_guard.models.completion import Choice, Completion, FinishKind, ToolCall, is_blank
from finish_guard.models.errors import ErrorDetail
from finish_guard.models.request import RequestParams
from finish_guard.retry.result import AttemptResult
from finish_guard.retry.state import RetryState
from finish_guard.settings.policy import HandoverKind, Policy
from finish_guard.streaming.flush_policy import build_flush_policy
from finish_guard.validation.checks import SchemaCheck, iter_schema_checks
from finish_guard.validation.checks.tool_calls import validate_tool_call

type FindSchemaViolation = Callable[[Iterable[SchemaCheck]], Awaitable[ErrorDetail | None]]
type HandoverKinds = tuple[HandoverKind, ...]  # For one violation. Any of these kinds allows it.

_MIN_CORRECTION_TIMEOUT_SECONDS = 8
_KINDS_BY_CAUSE: dict[str | None, HandoverKinds] = {
    "unknown_tool": ("unknown_tool",),
    "missing_arguments": ("missing_arguments", "bad_arguments"),
    "tool_schema": ("bad_arguments",),
    "bad_arguments": ("broken_arguments",),  # Some clients complete invalid JSON, and then run a partial command.
    "cut_call": ("cut_call",),
}
_KINDS_ALLOWING_SCHEMA_VIOLATIONS = frozenset({"bad_arguments", "broken_arguments", "cut_call"})


class Handover:
    """Keeps the failed attempt of one request that would be handed over."""

    def __init__(self, policy: Policy, find_schema_violation: FindSchemaViolation) -> None:
        self.candidate: AttemptResult | None = None
        # A direct request would already have delivered a candidate that is not truncated. Later attempts are then
        # buffered, and must finish by this time.
        self.deadline = math.inf
        self._policy = policy
        self._find_schema_violation = find_schema_violation

    async def add_result(self, result: AttemptResult, state: RetryState, now: float) -> None:
        """Makes a failed `result` the candidate if the policy allows it. `state` is the one that it ran with."""
        assert result.error
        if not self._can_replace_candidate(result.error, state) or not await self._is_allowed(result, result.error):
            return
        self.candidate = result
        is_truncated = result.error.code == "output_truncated"
        self.deadline = math.inf if is_truncated else now + self._get_correction_timeout(result)

    def discard_candidate(self) -> None:
        self.candidate = None
        self.deadline = math.inf

    def get_memory_usage(self) -> int:
        return self.candidate.relay.get_memory_usage() if self.candidate else 0

    def select_result(
        self, last_error: ErrorDetail, state: RetryState, total_usage: Usage | None
    ) -> AttemptResult | None:
        """When no further attempt is made: the result to deliver, or None if the client gets an error."""
        if self.candidate is None:
            return None
        is_correction_filtered = last_error.http_error and state.overrides.is_corrected
        if last_error.code == "content_filter" and not is_correction_filtered and not self._has_suspected_candidate:
            return None
        if isinstance(self.candidate.relay, MergingRelay):
            self.candidate.relay.set_final_totals(len(state.steps), total_usage)
        return self.candidate

    @property
    def _has_suspected_candidate(self) -> bool:
        return bool(self.candidate and self.candidate.error and self.candidate.error.is_suspicion)

    def _can_replace_candidate(self, error: ErrorDetail, state: RetryState) -> bool:
        if self._has_suspected_candidate:  # A completion that may be good is better than a proven violation.
            return False
        if error.is_suspicion or state.resampled_codes <= {error.code}:
            return True
        # One kind of violation does not replace another, and an empty reply to a correction is never intended.
        return self.candidate is None and error.code != "empty_output"

    async def _is_allowed(self, result: AttemptResult, error: ErrorDetail) -> bool:
        allowed_kinds = self._policy.hand_over
        if not can_hand_over(result.params, result.completion, error, allowed_kinds):
            return False
        if error.is_suspicion or error.code == "output_truncated":
            return True
        # Validation stopped at the first violation, so it did not run the tool schemas or the required pattern.
        causes = {"required_pattern"}
        if _KINDS_ALLOWING_SCHEMA_VIOLATIONS.isdisjoint(allowed_kinds):
            causes.add("tool_schema")
        checks = iter_schema_checks(result.params, result.completion, self._policy)
        return not await self._find_schema_violation(check for check in checks if check.cause in causes)

    def _get_correction_timeout(self, result: AttemptResult) -> float:
        timeout = max(self._policy.hold, _MIN_CORRECTION_TIMEOUT_SECONDS)
        params = result.params
        buffers_tool_calls = not params.stream or build_flush_policy(params, self._policy).tool_call_delay == math.inf
        return max(timeout, 2 * result.duration) if buffers_tool_calls else timeout


def can_hand_over(
    params: RequestParams, completion: Completion, error: ErrorDetail, allowed_kinds: Collection[HandoverKind]
) -> bool:
    """Whether `completion` arrived to its end and `allowed_kinds` covers each violation. Schemas are not checked."""
    if completion.error or not completion.choices:
        return False
    if error.is_suspicion:  # It is reported only if no choice has a proven violation.
        return "suspicion" in allowed_kinds
    if error.code == "output_truncated":
        return completion.is_terminated and _get_truncation_kind(completion, error) in allowed_kinds
    if len(completion.choices) > 1:
        return False
    violations = _iter_violations(params, completion.get_or_create_choice(), error)
    return all(any(kind in allowed_kinds for kind in kinds) for kinds in violations)


def _get_truncation_kind(completion: Completion, error: ErrorDetail) -> HandoverKind | None:
    choices = completion.choices.values()
    finish_kinds = {kind for choice in choices for kind in choice.finish_reasons.values()}
    if not finish_kinds <= {FinishKind.LENGTH, FinishKind.CONTEXT}:
        return None  # A client that sees a successful finish reason would use the truncated text or tool call.
    if error.cause == "context":
        return "full_context"
    if error.cause == "repetition":
        return None  # A client would only request more of the loop.
    return "cut_call" if any(choice.tool_calls for choice in choices) else "cut_text"


def _iter_violations(params: RequestParams, choice: Choice, error: ErrorDetail) -> Iterator[HandoverKinds]:
    if error.code == "empty_output":
        may_be_intended = error.cause == "no_text" and not params.json_mode and params.follows_tool_result()
        yield ("empty_output", "empty_after_tool") if may_be_intended else ("empty_output",)
    elif error.code == "invalid_json":
        yield ("invalid_json",)
    else:
        yield from _iter_tool_call_violations(params, choice, error)


def _iter_tool_call_violations(params: RequestParams, choice: Choice, error: ErrorDetail) -> Iterator[HandoverKinds]:
    """`error` is only the first violation that validation found, so each tool call is checked again."""
    kinds_by_call = [_get_tool_call_kinds(params, tool_call) for tool_call in choice.tool_calls.values()]
    violations = [kinds for kinds in kinds_by_call if kinds is not None]
    restricts_tools = params.tool_choice is not None and params.tool_choice.allowed_names is not None
    # The tool that `tool_choice` names may have been called by a name that the client matches loosely.
    is_misspelled_name = error.cause == "tool_choice" and not restricts_tools and ("unknown_tool",) in violations
    if not is_misspelled_name:
        yield _KINDS_BY_CAUSE.get(error.cause, ())
    yield from violations


def _get_tool_call_kinds(params: RequestParams, tool_call: ToolCall) -> HandoverKinds | None:
    violation = validate_tool_call(params, tool_call)
    if violation is None:
        return None
    if tool_call.type == "function" and is_blank(tool_call.arguments):  # A truncated tool call can look like this.
        return _KINDS_BY_CAUSE["bad_arguments"]
    tool = params.get_tool_registry().find_tool(tool_call.name, tool_call.namespace)
    if violation.cause == "missing_arguments" and tool and tool.strict:
        return _KINDS_BY_CAUSE["tool_schema"]
    return _KINDS_BY_CAUSE.get(violation.cause, ())
