"""Probes which adaptations the upstream needs for chat requests that OpenAI accepts, and whether each one works."""

from finish_guard.cli.check import requests
from finish_guard.cli.check.prober import UNSUPPORTED_STATUSES, ProbeResult
from finish_guard.cli.check.requests import JsonObject, RequestMode
from finish_guard.cli.check.session import ProbeSession
from finish_guard.models.adaptations import AdaptationName
from finish_guard.settings.policy import Policy

_PROBE_POLICY = Policy(resample=0, hand_over=())
_REQUESTS_PER_PROBE = 2  # The request that may be rejected, and the adapted one.
_QUESTION = {"role": "user", "content": "Name the capital of France."}
_CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
_TOOL_CALL = {"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city":"Paris"}'}}


async def probe_adaptations(session: ProbeSession, mode: RequestMode) -> None:
    for name, request in _build_requests(mode).items():
        result = await session.prober.send_probe(
            session.report.required_settings,
            session.paths[mode.dialect],
            mode,
            request,
            f"the {name} adaptation",
            policy=_PROBE_POLICY,
            max_requests=_REQUESTS_PER_PROBE,
        )
        session.report.adaptations[name] = _describe_result(name, result)
        if name in result.adaptations and name not in session.policy.adaptations:
            session.report.notes.append(f"This upstream needs {name}, which policy.adaptations does not list.")


def _describe_result(name: AdaptationName, result: ProbeResult) -> str:
    is_needed = name in result.adaptations
    if result.status in UNSUPPORTED_STATUSES:
        return f"needed, but still {result.status_label}" if is_needed else f"no adaptation for {result.status_label}"
    if result.status != 200:
        return f"unknown ({result.status_label})"
    if not is_needed:
        return "not needed"
    return f"needed, but the result was {result.error.code}" if result.error else "needed, and it worked"


def _build_requests(mode: RequestMode) -> dict[AdaptationName, JsonObject]:
    """Each request has the one feature that its adaptation is for."""
    tool_request = requests.build_tool_call_request(mode)
    text_request = {name: value for name, value in tool_request.items() if name != "tools"} | {"messages": [_QUESTION]}
    [tool] = tool_request["tools"]
    strict_tool = {"type": "function", "function": {"name": "get_time", "strict": True, "parameters": _CITY_SCHEMA}}
    schema_format = {"type": "json_schema", "json_schema": {"name": "city", "strict": True, "schema": _CITY_SCHEMA}}
    tool_messages = [
        {"role": "assistant", "content": "", "tool_calls": [_TOOL_CALL]},
        {"role": "tool", "tool_call_id": _TOOL_CALL["id"], "content": "Sunny."},
    ]
    greeting = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello.", "tool_calls": []}]
    return {
        "json_keyword": text_request | {"response_format": {"type": "json_object"}},
        "json_schema": text_request | {"response_format": schema_format},
        "thinking_off": tool_request | {"tool_choice": "required"},
        "tool_choice_auto": tool_request | {"tool_choice": "required", "reasoning_effort": "high"},
        "missing_reasoning": tool_request | {"messages": [*tool_request["messages"], *tool_messages]},
        "developer_role": text_request | {"messages": [{"role": "developer", "content": "Be brief."}, _QUESTION]},
        "strict_tools": tool_request | {"tools": [tool, strict_tool]},
        "empty_tool_calls": text_request | {"messages": [*greeting, _QUESTION]},
    }
