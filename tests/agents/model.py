"""A mock model for one task: it writes a list with the shell tool, then reports. One fault is injected."""

import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from uuid import uuid4

from finish_guard.simulator import ToolUse, mock_completion, mock_http_error, mock_raw_response, wire
from tests.agents.programs import TASK, read_output_file

# All words are distinct, so a missing word is detectable. A truncated command is still a valid command.
LIST = " ".join(f"item{number:02}" for number in range(40))
REPORT = " ".join(f"word{number:02}" for number in range(60)) + "."
PLAN = " ".join(f"plan{number:02}" for number in range(60)) + "."

_REASONING = "The user wants a list and then a report."
_SUMMARY = "SUMMARY: the list is written, and only the report is left to give."
_SUMMARY_REQUEST_PATTERN = re.compile(
    r"(?i)context checkpoint|state_snapshot|compaction engine"
    r"|detailed summary of (the|our) conversation|(anchored|handoff) summary"
)
_CORRECTION_MARKER = "Do not mention this note"
_SLOW_STREAM_SECONDS = 3  # Exceeds policy.preamble, so the text is flushed before the fault.
_OUTAGE_SECONDS = 4
_CONTEXT_WINDOW_TOKENS = 1_000_000
_DEFAULT_MAX_TOKENS = 65536
INTERRUPTED = "insufficient_system_resource"


class MockModel:
    def __init__(self, agent, fault, home):
        self.faulted_requests = []
        self._agent = agent
        self._fault = fault
        self._home = home
        self._first_request_time = None
        self._first_request = None  # The first request that was eligible for the fault.

    def __call__(self, request):
        if request.dialect is None:
            return mock_http_error(404)
        if _is_summary_request(request):
            return mock_completion(f"<summary><state_snapshot>{_SUMMARY}</state_snapshot></summary>")
        messages = json.dumps(request.messages)
        if (self._agent.build_shell_call and not request.tools) or not (TASK in messages or _SUMMARY in messages):
            return mock_completion("A title")
        if self._agent.final_tool_call and REPORT.split()[-1] in _serialize_assistant_messages(request):
            return mock_completion(tool_calls=[build_tool_use(*self._agent.final_tool_call, "call_last")])
        is_list_written = not self._agent.build_shell_call or LIST in read_output_file(self._home)
        valid_response = (
            self._build_report_response(request) if is_list_written else self._build_tool_call_response(request)
        )
        if self._fault.in_tool_call == is_list_written:
            return valid_response
        if not self._first_request:
            self._first_request = request
            self._first_request_time = time.monotonic()
        if not self._fault.is_active(self, request):
            return valid_response
        self.faulted_requests.append(request)
        return self._fault.inject_fault(valid_response, request)

    def _build_tool_call_response(self, request):
        tool_call = build_tool_use(*self._agent.build_shell_call(f"echo >>out.txt {LIST}"), f"call_{uuid4().hex}")
        text = _get_remaining_text(PLAN, request) if self._fault.after_text else "I will write it."
        return mock_completion(text, reasoning=_REASONING if request.thinking_enabled else "", tool_calls=[tool_call])

    def _build_report_response(self, request):
        return mock_completion(
            _get_remaining_text(REPORT, request),
            reasoning=_REASONING if request.thinking_enabled and request.prefix is None else "",
        )

    # Predicates for `FaultScenario.is_active`.

    def is_first_request(self, _):
        return not self.faulted_requests

    def is_conversation_unchanged(self, request):
        """Resampling reproduces the fault. Only a new message in the conversation clears it."""
        return _serialize_conversation(request) == _serialize_conversation(self._first_request)

    def is_uncorrected_by_agent(self, request):
        """The proxy's correction prompt does not clear the fault."""
        return self.is_conversation_unchanged(request) or _CORRECTION_MARKER in json.dumps(request.messages)

    def is_max_tokens_unchanged(self, request):
        return self.is_conversation_unchanged(request) and (request.max_tokens or _DEFAULT_MAX_TOKENS) <= (
            self._first_request.max_tokens or _DEFAULT_MAX_TOKENS
        )

    def is_uncompacted(self, request):
        return not any(marker in json.dumps(request.messages) for marker in (_SUMMARY, "Earlier context was compacted"))

    def is_always_active(self, _):
        return True

    def is_within_outage(self, _):
        return time.monotonic() - self._first_request_time < _OUTAGE_SECONDS


def build_tool_use(name, arguments, call_id):
    return ToolUse(name, json.dumps(arguments), call_id)


def _serialize_assistant_messages(request):
    return json.dumps([message for message in request.messages if message.get("role") == "assistant"])


def _serialize_conversation(request):
    return re.sub(r', "cache_control": \{.*?\}', "", json.dumps(request.messages))


def _is_summary_request(request):
    last_message = json.dumps(request.messages[-1:])
    return _SUMMARY not in last_message and bool(_SUMMARY_REQUEST_PATTERN.search(last_message))


def _get_remaining_text(text, request):
    """Returns the part of `text` that the conversation lacks, starting at the `<last>` anchor if there is one."""
    if anchor := re.search(r"<last>(.*?)</last>", json.dumps(request.messages[-1])):
        return text[text.index(anchor[1]) :]
    assistant_text = _serialize_assistant_messages(request)
    words = [word for word in text.split() if word in assistant_text]
    if not words or text.endswith(words[-1]):
        return text
    return text.partition(words[-1])[2]


def _create_truncation_injector(finish_reason, is_slow=False):
    def inject_fault(valid_response, request):
        tool_calls = [
            replace(tool_call, arguments=tool_call.arguments[: len(tool_call.arguments) // 2])
            for tool_call in valid_response.tool_calls
        ]
        text = valid_response.text if tool_calls else valid_response.text[: len(valid_response.text) // 2]
        completion_tokens = (request.max_tokens or _DEFAULT_MAX_TOKENS) if finish_reason == "length" else None
        reasoning = ["".join(valid_response.reasoning)] if valid_response.reasoning else []
        return mock_completion(
            text,
            reasoning=reasoning,
            tool_calls=tool_calls,
            finish_reason=finish_reason,
            completion_tokens=completion_tokens,
            chunk_delay=_compute_chunk_delay(text, is_slow),
        )

    return inject_fault


def _interrupt_reasoning(*_):
    return mock_completion(reasoning=_REASONING, finish_reason=INTERRUPTED)


def _exhaust_context_window(valid_response, request):
    # The output that filled the context window is now in the prompt.
    if valid_response.text[0].strip() != REPORT.split()[0]:
        return mock_http_error(
            400, f"This model's maximum context length is {_CONTEXT_WINDOW_TOKENS} tokens. However, you requested more."
        )
    return set_prompt_tokens(
        _CONTEXT_WINDOW_TOKENS - 100,
        mock_completion(valid_response.text[:5], reasoning=valid_response.reasoning, finish_reason="length"),
        request,
    )


def set_prompt_tokens(token_count, mock_response, request):
    # The simulator counts four bytes as one token.
    padded_request = replace(request, body=request.body.ljust(4 * token_count))
    return mock_raw_response(
        *wire.render_response(mock_response, padded_request), chunk_delay=mock_response.chunk_delay
    )


def _build_overload_response(*_):
    return mock_raw_response(
        b'{"error": {"message": "The service is busy.", "type": "service_unavailable_error"}}', status=503
    )


def _build_empty_response(valid_response, _):
    return mock_completion(reasoning=valid_response.reasoning)


def _create_tool_call_injector(is_slow=False, **changes):
    return lambda valid_response, _: replace(
        valid_response,
        tool_calls=[replace(valid_response.tool_calls[0], **changes)],
        chunk_delay=_compute_chunk_delay(valid_response.text, is_slow),
    )


def _compute_chunk_delay(text, is_slow):
    return _SLOW_STREAM_SECONDS / len(text) if is_slow else 0


@dataclass(frozen=True)
class FaultScenario:
    title: str  # The row title in the table. Faults with equal outcomes may share a row.
    inject_fault: Callable
    is_active: Callable = MockModel.is_first_request
    in_tool_call: bool = False  # If False, the fault is injected into the report.
    after_text: bool = False
    needs_report: bool = True
    # Reasons why the proxy may fail where a direct request succeeds: by default, and also under `agent`.
    is_truncation: bool = False
    is_persistent: bool = False

    @property
    def needs_tools(self):
        return self.in_tool_call or not self.needs_report


_INVALID_TOOL_CALL_TITLE = "Unknown tool, missing arguments"
_create_unknown_tool_injector = partial(_create_tool_call_injector, name="write_list")
_build_tool_call_fault = partial(FaultScenario, in_tool_call=True)

FAULTS = {
    "reasoning": FaultScenario("Interrupted reasoning", _interrupt_reasoning),
    "text": FaultScenario("Interrupted text", _create_truncation_injector(INTERRUPTED, is_slow=True)),
    "call": _build_tool_call_fault("Interrupted tool call", _create_truncation_injector(INTERRUPTED)),
    "drop": FaultScenario("Dropped connection", _create_truncation_injector("drop", is_slow=True)),
    "outage": FaultScenario("Short outage", _build_overload_response, MockModel.is_within_outage),
    "empty": FaultScenario("Empty turn", _build_empty_response, MockModel.is_conversation_unchanged),
    "meant_empty": FaultScenario(
        "Empty on purpose", _build_empty_response, MockModel.is_uncorrected_by_agent, needs_report=False
    ),
    "unknown": _build_tool_call_fault(
        _INVALID_TOOL_CALL_TITLE, _create_unknown_tool_injector(), MockModel.is_conversation_unchanged
    ),
    "unknown_late": _build_tool_call_fault(
        _INVALID_TOOL_CALL_TITLE,
        _create_unknown_tool_injector(is_slow=True),
        MockModel.is_conversation_unchanged,
        after_text=True,
    ),
    "arguments": _build_tool_call_fault(
        _INVALID_TOOL_CALL_TITLE, _create_tool_call_injector(arguments='{"a": 1}'), MockModel.is_uncorrected_by_agent
    ),
    "unclosed": _build_tool_call_fault(
        "Unclosed arguments", _create_truncation_injector("tool_calls"), MockModel.is_conversation_unchanged
    ),
    "stays_unclosed": _build_tool_call_fault(
        "Unclosed arguments, persistent",
        _create_truncation_injector("tool_calls"),
        MockModel.is_uncorrected_by_agent,
        is_persistent=True,
    ),
    "cut_text": FaultScenario(
        "Truncated text",
        _create_truncation_injector("length", is_slow=True),
        MockModel.is_max_tokens_unchanged,
        is_truncation=True,
    ),
    "cut_call": _build_tool_call_fault(
        "Truncated tool call",
        _create_truncation_injector("length"),
        MockModel.is_max_tokens_unchanged,
        is_truncation=True,
    ),
    "cut_late": _build_tool_call_fault(
        "Truncated tool call",
        _create_truncation_injector("length", is_slow=True),
        MockModel.is_max_tokens_unchanged,
        after_text=True,
        is_truncation=True,
    ),
    "stays_cut": _build_tool_call_fault(
        "Truncated tool call, persistent",
        _create_truncation_injector("length"),
        MockModel.is_uncorrected_by_agent,
        is_persistent=True,
    ),
    "context": FaultScenario("Full context", _exhaust_context_window, MockModel.is_uncompacted, is_persistent=True),
    "filter": FaultScenario(
        "Content filter", _create_truncation_injector("content_filter"), MockModel.is_always_active, is_persistent=True
    ),
}
