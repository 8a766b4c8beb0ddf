"""Finds the `continuation` mode that extends a truncated text to the text of the complete response."""

from typing import get_args

from finish_guard.cli.check import requests
from finish_guard.cli.check.prober import get_first_choice, parse_response
from finish_guard.cli.check.requests import RequestMode
from finish_guard.cli.check.session import ProbeSession
from finish_guard.settings.policy import ContinuationMode, Policy


async def probe_continuation(session: ProbeSession, modes: list[RequestMode]) -> None:
    """One setting applies to all dialects, so the first streaming mode selects it and the other modes verify it."""
    for mode in modes:
        session.report.set_cell(mode, "continuation mode", "not tried")
    eligible_modes = [mode for mode in modes if _can_probe_continuation(session, mode)]
    for index, mode in enumerate(sorted(eligible_modes, key=lambda mode: not mode.stream)):
        session.report.set_cell(mode, "continuation mode", "none")
        candidates = get_args(ContinuationMode) if index == 0 else [session.report.required_settings.continuation]
        for continuation in candidates:
            if await _is_continuation_correct(session, mode, continuation):
                session.update_required_settings(continuation=continuation)
                session.report.set_cell(mode, "continuation mode", _get_effective_continuation(continuation, mode))
                break
            if continuation == session.upstream_config.continuation and index == 0:
                remarks = session.report.problems if session.is_continuation_enabled else session.report.notes
                remarks.append(
                    f'continuation = "{continuation}" fails on this upstream. Only resume and continue use it.'
                )


def _get_effective_continuation(continuation: ContinuationMode, mode: RequestMode) -> ContinuationMode:
    """Returns the mode that is really used: `follow_up` if the dialect does not support `continuation`."""
    return mode.dialect.select_continuation_mode(continuation, mode.dialect.parse_request(b"{}"))


def _can_probe_continuation(session: ProbeSession, mode: RequestMode) -> bool:
    """A stream is interrupted artificially. A non-streaming completion needs text truncated by `max_tokens`."""
    if mode.dialect.name in session.unsupported_dialects:
        return False
    if mode.stream:
        return bool(session.complete_results[mode].text)
    truncated = session.truncated_results[mode]
    return bool(truncated.text and truncated.error and truncated.error.code == "output_truncated")


async def _is_continuation_correct(session: ProbeSession, mode: RequestMode, continuation: ContinuationMode) -> bool:
    complete = session.complete_results[mode]
    upstream_config = session.report.required_settings.model_copy(update={"continuation": continuation})
    if mode.stream:
        first_result = complete
        policy = Policy(resume=True)
        replay = complete.get_stream_prefix(lambda partial: len(partial.text) * 3 >= len(complete.text) * 2)
    else:
        first_result = session.truncated_results[mode]
        policy = Policy(length="continue", max_tokens_ceiling=requests.MAX_OUTPUT_TOKENS)
        replay = first_result.body
    path = session.paths[mode.dialect]
    purpose = f"a continuation by {_get_effective_continuation(continuation, mode)}"
    result = await session.prober.send_probe(
        upstream_config, path, mode, first_result.request, purpose, [replay], policy
    )
    if result.error or result.status != 200:
        return False
    merged_text = get_first_choice(parse_response(mode, result.delivered_body)).text.decode().strip()
    # An upstream that ignores the prefill generates the full sentence again. One that echoes the prefill returns the
    # same text, but reports fewer completion tokens.
    completion_tokens = result.completion.token_usage.completion
    has_restarted = result.text == merged_text and (
        completion_tokens is None or completion_tokens >= len(merged_text.split())
    )
    return merged_text in (complete.text, requests.PROBE_SENTENCE) and (
        continuation == "follow_up" or not has_restarted
    )
