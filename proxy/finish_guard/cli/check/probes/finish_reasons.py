"""Probes the finish reason that the upstream reports for a complete and for a truncated completion."""

from finish_guard.cli.check import requests
from finish_guard.cli.check.prober import ProbeResult, get_first_choice
from finish_guard.cli.check.requests import RequestMode
from finish_guard.cli.check.session import ProbeSession
from finish_guard.models.completion import FinishKind
from finish_guard.models.finish_reasons import INCOMPLETE_FINISH_REASONS
from finish_guard.settings import FallbackSettings


async def probe_finish_reasons(session: ProbeSession) -> None:
    """Collects all results before checking any, because one result can change the settings that apply to another."""
    for dialect in session.paths:
        await _collect_results(session, RequestMode(dialect, stream=False))
        await _collect_results(session, RequestMode(dialect, stream=True))
    _infer_finish_settings(session)
    for mode in session.complete_results:
        await _check_complete_result(session, mode)
        _check_truncated_result(session, mode)


async def _collect_results(session: ProbeSession, mode: RequestMode) -> None:
    session.report.set_cell(mode, "route and key", session.paths[mode.dialect])
    if mode not in session.complete_results:
        session.complete_results[mode] = await session.send_probe(
            mode, requests.build_complete_request(mode), "a complete response"
        )
    # A word is at least one token, so this limit truncates the text, and one continuation can complete it.
    max_tokens = max(1, len(session.complete_results[mode].text.split()) * 5 // 6)
    truncated = await session.send_probe(
        mode, requests.build_truncated_request(mode, max_tokens, session.can_disable_thinking), "a truncated response"
    )
    # The upstream may reject DeepSeek's `thinking` parameter.
    if truncated.status in (400, 422) and session.can_disable_thinking:
        session.can_disable_thinking = False
        truncated = await session.send_probe(
            mode,
            requests.build_truncated_request(mode, max_tokens, False),
            "a truncated response, with thinking enabled",
        )
    session.truncated_results[mode] = truncated


def _infer_finish_settings(session: ProbeSession) -> None:
    """Adds to `accept_reasons` each unknown reason that ends a complete sentence and never a truncated one."""
    complete = [
        result
        for mode, result in session.complete_results.items()
        if session.is_in_use(mode) and result.text.endswith(".")
    ]
    truncated = [
        result
        for mode, result in session.truncated_results.items()
        if session.is_in_use(mode) and _is_truncated(session, mode)
    ]
    configured_reasons = set(session.upstream_config.accept_reasons)
    stop_reasons = (
        configured_reasons | _get_unknown_reasons(complete) - INCOMPLETE_FINISH_REASONS
    ) - _get_unknown_reasons(truncated)
    for reason in configured_reasons - stop_reasons:
        session.report.problems.append(
            f'accept_reasons has "{reason}", which this upstream reports for a truncated response.'
        )
    lacks_marker = any(
        get_first_choice(result.completion).finish_reasons
        and not result.completion.is_terminated
        and not result.completion.error
        for result in complete
    )
    session.update_required_settings(
        accept_reasons=tuple(sorted(stop_reasons)),
        require_done=session.upstream_config.require_done and not lacks_marker,
    )


async def _check_complete_result(session: ProbeSession, mode: RequestMode) -> None:
    complete = session.complete_results[mode]
    if mode.stream and complete.status == 200:
        session.report.set_cell(mode, "end marker", "yes" if complete.completion.is_terminated else "no")
    if complete.status == 200:
        truncated = session.truncated_results[mode]  # Its request did not set `include_usage`.
        if not complete.completion.usage:
            session.report.set_cell(mode, "usage", "no")
        elif truncated.completion.usage or truncated.status != 200:
            session.report.set_cell(mode, "usage", "yes")
        else:
            session.report.set_cell(mode, "usage", "on request")
    if not complete.error:
        session.report.set_cell(mode, "completion passes", "yes")
    elif complete.status == 200 and not (await session.send_probe(mode, complete.request, None, [complete.body])).error:
        session.report.set_cell(mode, "completion passes", "with TOML")
        session.report.problems.append("Complete responses are rejected until the settings below are applied.")
    else:
        session.record_failure(complete, "completion passes", "a complete response fails validation")


def _check_truncated_result(session: ProbeSession, mode: RequestMode) -> None:
    truncated = session.truncated_results[mode]
    finish_kind, reason = truncated.completion.get_effective_finish_reason(
        frozenset(session.report.required_settings.accept_reasons)
    ) or (None, None)
    if finish_kind in (FinishKind.LENGTH, FinishKind.CONTEXT):
        session.report.set_cell(mode, "truncation reported", "yes")
    # The proxy rejects this response, but not as `output_truncated`.
    elif finish_kind is FinishKind.UNKNOWN and _is_truncated(session, mode):
        session.report.set_cell(mode, "truncation reported", f'as "{reason}"')
    elif finish_kind is not FinishKind.STOP:
        session.record_failure(truncated, "truncation reported", "the truncation probe failed")
    elif _is_truncated(session, mode):
        session.report.set_cell(mode, "truncation reported", "NO")
        if isinstance(session.upstream_config, FallbackSettings):
            advice = "Remove it from dialects."
        else:
            advice = "Do not use this dialect."
        session.record_problem(
            mode, f'a truncated response has the finish reason "{reason}", so truncation may go undetected. {advice}'
        )
    else:
        session.report.set_cell(mode, "truncation reported", "not truncated")
        session.record_problem(mode, "the response did not stop at max_tokens, so truncation could not be tested.")


def _is_truncated(session: ProbeSession, mode: RequestMode) -> bool:
    """Ignores the finish reason. Usage below `max_tokens` shows that the model generated a shorter text instead."""
    truncated = session.truncated_results[mode]
    complete_text = session.complete_results[mode].text
    if len(truncated.text) >= len(complete_text):
        return False
    max_tokens = truncated.request.get("max_tokens") or truncated.request["max_output_tokens"]
    completion_tokens = truncated.completion.token_usage.completion
    return complete_text.startswith(truncated.text) or completion_tokens is None or completion_tokens >= max_tokens


def _get_unknown_reasons(results: list[ProbeResult]) -> set[str]:
    finish_reasons = (pair for result in results for pair in get_first_choice(result.completion).finish_reasons.items())
    return {reason for reason, finish_kind in finish_reasons if finish_kind is FinishKind.UNKNOWN}
