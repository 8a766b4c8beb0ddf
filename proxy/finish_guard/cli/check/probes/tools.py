"""Probes whether a tool call passes validation, and whether the upstream accepts a correction and a rescued turn."""

from finish_guard.cli.check import requests
from finish_guard.cli.check.prober import UNSUPPORTED_STATUSES, ProbeResult, get_first_choice, parse_response
from finish_guard.cli.check.requests import RequestMode
from finish_guard.cli.check.session import ProbeSession

_RENAMED_TOOL = "get_forecast"


async def probe_tools(session: ProbeSession, mode: RequestMode) -> None:
    result = await session.send_probe(mode, requests.build_tool_call_request(mode), "a tool call")
    if result.status in UNSUPPORTED_STATUSES:
        session.report.set_cell(mode, "tool call", result.status_label)
        session.report.notes.append(
            f"{mode.dialect.name}: a request with tools is rejected: {result.failure_description}"
        )
    # Output that reaches `max_tokens` does not indicate a wrong setting.
    elif result.error and result.error.code == "output_truncated":
        session.report.set_cell(mode, "tool call", "truncated")
    elif result.error:
        session.record_failure(result, "tool call", "the response to a request with tools fails validation")
    else:
        session.report.set_cell(
            mode, "tool call", "yes" if get_first_choice(result.completion).tool_calls else "none made"
        )
        if mode.stream:
            await _probe_rescued_turn(session, result)
        elif get_first_choice(result.completion).tool_calls:
            await _probe_correction(session, result)


async def _probe_correction(session: ProbeSession, tool_call_result: ProbeResult) -> None:
    """Replays the upstream's tool call for a request that renames the tool, so the proxy sends a correction."""
    mode = tool_call_result.mode
    result = await session.send_probe(
        mode, requests.build_tool_call_request(mode, _RENAMED_TOOL), "a correction", [tool_call_result.body]
    )
    names = {tool_call.name for tool_call in get_first_choice(result.completion).tool_calls.values()}
    if result.status in UNSUPPORTED_STATUSES:
        session.report.set_cell(mode, "corrected call", result.status_label)
        session.report.notes.append(f"{mode.dialect.name}: a correction is rejected, so a violation is only resampled.")
    elif not result.completion.has_output():
        session.report.set_cell(mode, "corrected call", result.status_label)
        session.record_problem(mode, "a correction received no usable response.")
    else:
        session.report.set_cell(mode, "corrected call", "yes" if names == {_RENAMED_TOOL} else "not corrected")


async def _probe_rescued_turn(session: ProbeSession, tool_call_result: ProbeResult) -> None:
    """Interrupts a stream during its reasoning, then sends the rescued turn to the upstream as history."""
    mode = tool_call_result.mode
    complete = session.complete_results[mode]
    reasoning_bytes = len(get_first_choice(complete.completion).reasoning)
    if not reasoning_bytes:
        session.report.set_cell(mode, "rescued turn", "no thinking")
        return
    interrupted_stream = complete.get_stream_prefix(lambda partial: len(partial.reasoning) * 2 >= reasoning_bytes)
    result = await session.send_probe(mode, tool_call_result.request, None, [interrupted_stream, tool_call_result.body])
    if not result.error:
        history = requests.build_next_turn_request(
            mode, result.delivered_body, get_first_choice(parse_response(mode, result.delivered_body))
        )
        result = await session.send_probe(mode, history, "a rescued turn as history")
    if result.status == 200 and result.completion.has_output():
        session.report.set_cell(mode, "rescued turn", "yes")
    else:
        session.record_failure(
            result, "rescued turn", 'a rescued turn is not accepted (policy.stream = "live" disables rescues)'
        )
