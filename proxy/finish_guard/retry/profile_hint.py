"""Suggests the profile or setting that avoids an error, for the error's hint and for summaries."""

from collections.abc import Iterable
from dataclasses import replace
from typing import get_args

from finish_guard.models.error_classes import Retryability
from finish_guard.models.errors import ERROR_SPECS, ErrorDetail, SkippableCheck
from finish_guard.models.request import RequestParams
from finish_guard.settings.profiles import BUILT_IN_PROFILES, ProfileRegistry

_USE_CASE_PROFILES = frozenset(
    name for name, values in BUILT_IN_PROFILES.items() if values.get("length") == "continue" and values.get("resume")
)
# `batch` raises the limit behind each of these stop reasons.
_BATCH_STOP_REASONS = ("attempts", "outage", "budget", "concurrency_limit")
# An error of this kind on every attempt indicates a wrong URL, CA or HTTP proxy, which more attempts do not fix.
_CONNECTION_ERROR_CODES = ("upstream_unreachable", "malformed_response", "incomplete_response")
_UNRECOVERABLE_TRUNCATION_CAUSES = ("context", "repetition")
_MONITOR_STOP_REASONS = (None, "not_enforced")  # With `enforce = false`, no recovery is attempted.
_SKIPPABLE_CHECKS = frozenset(get_args(SkippableCheck))


def add_recovery_hints(
    error: ErrorDetail, params: RequestParams, profiles: Iterable[str], selectable_profiles: ProfileRegistry
) -> ErrorDetail:
    """Extends the hint of `error` for a client that has `profiles`. It names only a profile that it may select."""
    profile = suggest_profile(
        error.code, error.cause, error.stop_reason, stream=params.stream, tools=params.has_tools, profiles=profiles
    )
    hints = [error.hint or error.spec.hint]
    if profile and selectable_profiles.has_builtin_profile(profile):
        hints.append(f"The {profile} profile recovers from this: put /p/{profile} in the base URL.")
    hints.append(build_check_hint(error.code, error.cause, selectable_profiles.has_builtin_profile("draft")))
    return replace(error, hint=" ".join(filter(None, hints)))


def suggest_profile(
    code: str, cause: str | None, gave_up: str | None, *, stream: bool, tools: bool, profiles: Iterable[str]
) -> str | None:
    """Returns the built-in profile that could recover the request, unless `profiles` has one for a use case already."""
    if _USE_CASE_PROFILES.intersection(profiles):
        return None
    use_case_profile = _select_use_case_profile(stream, tools)
    if code == "output_truncated":
        return _suggest_for_truncation(cause, gave_up, use_case_profile)
    retryability = get_retryability(code)
    if gave_up in _BATCH_STOP_REASONS:
        is_temporary = retryability is not Retryability.RESAMPLE and code not in _CONNECTION_ERROR_CODES
        return "batch" if is_temporary else None
    if not stream or gave_up not in ("output_sent", *_MONITOR_STOP_REASONS):
        return None
    if retryability is Retryability.RESAMPLE:
        return "batch"  # Invalid text cannot be resumed, but buffering keeps it from the client.
    return None if retryability is Retryability.NEVER else use_case_profile


def build_check_hint(code: str, cause: str | None, can_select_draft: bool = False) -> str:
    """Says how to inspect and accept a completion that a check rejected. It is empty for any other error."""
    check = cause or code
    if code not in _SKIPPABLE_CHECKS or check not in _SKIPPABLE_CHECKS:
        return ""
    draft_option = "the draft profile" if can_select_draft else "policy.draft = true"
    return f'To see the rejected answer, use {draft_option}. If it is good, add "{check}" to policy.skip_checks.'


def get_retryability(code: str) -> Retryability:
    """`code` is a verdict from a record or a log, so it may not be in `ERROR_SPECS`."""
    return ERROR_SPECS[code].error_class.retryability if code in ERROR_SPECS else Retryability.NEVER


def _select_use_case_profile(stream: bool, tools: bool) -> str:
    if tools:
        return "agent"
    return "chat" if stream else "batch"


def _suggest_for_truncation(cause: str | None, gave_up: str | None, use_case_profile: str) -> str | None:
    if cause in _UNRECOVERABLE_TRUNCATION_CAUSES:
        return None
    if gave_up == "output_sent":
        return "batch"
    return use_case_profile if gave_up in ("not_retryable", *_MONITOR_STOP_REASONS) else None
