"""The checks on a completion with a successful finish reason. To add one, write a function and list it here."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from finish_guard.models.completion import Completion
from finish_guard.models.errors import ErrorDetail
from finish_guard.models.request import RequestParams
from finish_guard.settings.policy import Policy
from finish_guard.validation.checks import inline_tool_calls, markup, repetition, text, think_tags, tool_calls
from finish_guard.validation.checks.base import Check
from finish_guard.validation.checks.schema_checks import SchemaCheck, iter_schema_checks

__all__ = ["SchemaCheck", "create_stream_checker", "iter_schema_checks", "run_checks"]

# The first proof decides, or else the first suspicion. So a root cause comes before its effects, and an error that
# `policy.hand_over` can allow comes after those that it cannot.
CHECKS = (
    Check("invalid_tool_call", markup.check_markup_with_tools),
    Check("leaked_markup", markup.check_markup_without_tools),
    Check("leaked_markup", markup.check_control_tokens),
    Check("leaked_markup", think_tags.check_think_tags),
    Check("invalid_tool_call", inline_tool_calls.check_tool_call_in_text),
    Check("invalid_tool_call", inline_tool_calls.check_tool_call_in_reasoning),
    Check("invalid_tool_call", tool_calls.check_tool_calls_present),
    Check("invalid_tool_call", tool_calls.check_truncated_patch),
    Check("invalid_tool_call", tool_calls.check_tool_call_ids),
    Check("invalid_tool_call", markup.check_markup_in_arguments),
    Check("invalid_tool_call", tool_calls.check_tool_choice),
    Check("empty_output", text.check_empty_output, create_incremental_check=text.create_whitespace_only_check),
    Check("invalid_tool_call", tool_calls.check_tool_arguments),
    Check("invalid_json", text.check_json, create_incremental_check=text.create_whitespace_run_check),
    Check("repetition", create_incremental_check=repetition.create_repetition_check),
)


def run_checks(params: RequestParams, completion: Completion, policy: Policy) -> ErrorDetail | None:
    """Returns the first proof in any choice. Returns a suspicion only if there is no proof."""
    first_suspicion = None
    for error in _iter_errors(params, completion, policy):
        if not error.is_suspicion:
            return error
        first_suspicion = first_suspicion or error
    return first_suspicion


def _iter_errors(params: RequestParams, completion: Completion, policy: Policy) -> Iterator[ErrorDetail]:
    # With no output tokens, no stop sequence can have matched. A server that counts nothing reports 0 for the prompt.
    if params.stop_sequences and completion.token_usage.completion == 0 and completion.token_usage.prompt != 0:
        params = replace(params, stop_sequences=())
    for check in CHECKS:
        if not check.find_violations or check.code in policy.skip_checks:
            continue
        for index, choice in completion.choices.items():
            for violation in check.find_violations(params, choice):
                if violation.cause not in policy.skip_checks:
                    yield check.build_error(violation, index)


def create_stream_checker(params: RequestParams, policy: Policy) -> Callable[[Completion], ErrorDetail | None]:
    """Returns a function to poll as one stream grows.

    The completion can still be valid after it returns an error, so cancel the attempt only if a retry is possible.
    """
    incremental_checks = [
        (check, check_choice)
        for check in CHECKS
        if check.create_incremental_check
        and check.code not in policy.skip_checks
        and (check_choice := check.create_incremental_check(params))
    ]

    def poll_stream(completion: Completion) -> ErrorDetail | None:
        for check, check_choice in incremental_checks:
            for index, choice in completion.choices.items():
                violation = check_choice(index, choice)
                if violation and violation.cause not in policy.skip_checks:
                    return check.build_error(violation, index)
        return None

    return poll_stream
