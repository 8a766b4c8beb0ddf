"""How many requests complete when 20% of all attempts fail."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

import uvloop

from benchmarks import samples
from benchmarks.client import ClientResponse, Endpoint, LoadClient
from benchmarks.gateways import start_finish_guard
from benchmarks.options import Options
from benchmarks.report import format_table, print_progress
from benchmarks.upstream import start_replay_upstream
from benchmarks.workloads import (
    DIALECT_PATHS,
    QUESTION,
    Workload,
    build_agent_response,
    build_expected_completion,
    count_tokens,
    truncate_response,
)
from finish_guard.simulator import MockResponse, mock_completion, model
from finish_guard.simulator.recorded_request import RecordedRequest

_FAULT_PERIOD = 5
_INTERRUPTIONS = ("insufficient_system_resource", "aborted", "error", "close", "drop")
_REQUESTS_PER_SECOND = 25  # The default retry budget allows this rate.
_MAX_CONCURRENT_REQUESTS = 16
_MAX_TOKENS = 4096
# Faster than a model, but with enough writes that tokens are flushed before the interruption.
_CHUNK_DELAY_SECONDS = 0.03
_WRITE_COUNT = 15

type Result = dict[str, Counter[str]]  # the outcomes, by mode


@dataclass(frozen=True)
class RecoveryScenario:
    title: str
    profile: str
    build_response: Callable[[int], MockResponse]  # Builds the expected response from the request number.
    dialects: tuple[str, ...] = tuple(DIALECT_PATHS)
    request_count: int = 125  # in each dialect
    stream: bool = True
    finish_reasons: tuple[str, ...] = _INTERRUPTIONS


def _build_agent_turn(request_number: int) -> MockResponse:
    return replace(
        build_agent_response(150, 20, 700, _CHUNK_DELAY_SECONDS), text=samples.generate_tokens(20, request_number)
    )


def _create_text_factory(tokens: int, reasoning: int = 0) -> Callable[[int], MockResponse]:
    return lambda request_number: mock_completion(
        samples.generate_tokens(tokens, request_number),
        reasoning=samples.generate_tokens(reasoning),
        chunk_delay=_CHUNK_DELAY_SECONDS,
    )


def _build_document_row(title: str, stream: bool) -> RecoveryScenario:
    finish_reasons = (*_INTERRUPTIONS, *["length"] * len(_INTERRUPTIONS))
    return RecoveryScenario(
        title,
        "batch",
        _create_text_factory(3000),
        dialects=("chat",),
        request_count=300,
        stream=stream,
        finish_reasons=finish_reasons,
    )


ROWS = {
    "agent-turn": RecoveryScenario("Agent turn", "agent", _build_agent_turn),
    "thinking-chat": RecoveryScenario("Chat with thinking", "chat", _create_text_factory(200, reasoning=100)),
    "plain-chat": RecoveryScenario("Plain chat", "chat", _create_text_factory(300)),
    "documents": _build_document_row("Document, not streamed", stream=False),
    "streamed-documents": _build_document_row("Document, streamed", stream=True),
}


class _FaultInjector:
    """Injects a fault into exactly 20% of first attempts, 20% of second attempts, and so on.

    With random selection, the sampling error would be nearly as large as the measured failure rate.
    """

    def __init__(self, row: RecoveryScenario) -> None:
        self._row = row
        self._attempts = Counter[int]()

    def __call__(self, request: RecordedRequest) -> MockResponse:
        request_number = int(re.search(rb"This is call (\d+)", request.body)[1])
        attempt_index = self._attempts[request_number]
        mock_response = self._row.build_response(request_number)
        self._attempts[request_number] += 1
        if model.is_prefilled(request) or model.get_anchor(request) is not None:
            has_reasoning = request.thinking_enabled and not model.is_prefilled(request)
            remaining_text = mock_completion(model.get_remaining_text("".join(mock_response.text), request)).text
            mock_response = replace(
                mock_response, text=remaining_text, reasoning=mock_response.reasoning if has_reasoning else ()
            )
        if request_number // _FAULT_PERIOD**attempt_index % _FAULT_PERIOD:
            return mock_response
        rng = Random(f"{request_number} {attempt_index}")  # The seed is equal in every mode.
        truncated_response = truncate_response(
            mock_response, rng.randint(0, max(count_tokens(mock_response) - 1, 0)), rng.choice(self._row.finish_reasons)
        )
        return (
            replace(truncated_response, completion_tokens=request.max_tokens)
            if truncated_response.finish_reason == "length"
            else truncated_response
        )


def _build_workload(row: RecoveryScenario, dialect: str, profile: str) -> Workload:
    mock_response = row.build_response(0)
    options = {"max_output_tokens" if dialect == "responses" else "max_tokens": _MAX_TOKENS}
    if mock_response.tool_calls:
        options["tools"] = samples.build_tools(dialect)
    if not mock_response.reasoning:
        options |= {"reasoning": {"effort": "none"}} if dialect == "responses" else {"thinking": {"type": "disabled"}}
    events_per_write = count_tokens(mock_response) // _WRITE_COUNT
    return Workload(
        mock_response,
        row.stream,
        dialect,
        profile,
        options=options,
        response_factory=_FaultInjector(row),
        events_per_write=events_per_write,
    )


def _classify_outcome(response: ClientResponse, workload: Workload, expected_response: MockResponse) -> str:
    if response.timed_out:
        return "hung"
    completion = response.parse_completion(workload)
    if completion is None:
        return "error"
    return "complete" if completion == build_expected_completion(expected_response) else "silent"


async def _collect_outcomes(row: RecoveryScenario, endpoint: Endpoint, workloads: list[Workload]) -> Counter[str]:
    pending_requests = enumerate(
        (workload, number) for number in range(1, row.request_count + 1) for workload in workloads
    )
    outcomes = Counter[str]()
    start = time.monotonic()

    async def run_worker(client: LoadClient) -> None:
        for index, (workload, number) in pending_requests:
            await asyncio.sleep(start + index / _REQUESTS_PER_SECOND - time.monotonic())
            request = workload.request.replace(QUESTION.encode(), b"This is call %d." % number)
            outcomes[
                _classify_outcome(
                    await client.send_request("POST", workload.path, request), workload, row.build_response(number)
                )
            ] += 1

    with LoadClient(endpoint) as client:
        await asyncio.gather(*(run_worker(client) for _ in range(_MAX_CONCURRENT_REQUESTS)))
    return outcomes


def measure_row(name: str, options: Options) -> Result:
    row = ROWS[name]
    result = {}
    for mode, profile in {"direct": "", "default": "", "profile": row.profile}.items():
        print_progress(f"{row.title}: {profile or mode}")
        workloads = [_build_workload(row, dialect, profile) for dialect in row.dialects]
        with start_replay_upstream(workloads) as upstream, start_finish_guard(upstream, options.wrap) as proxy:
            endpoint = (upstream if mode == "direct" else proxy).endpoint
            result[mode] = uvloop.run(_collect_outcomes(row, endpoint, workloads))
    return result


def format_tables(results: dict[str, Result]) -> str:
    headers = ["Complete / error / silently wrong", "Requests", "Direct", "Default", "With its profile"]
    return format_table(headers, (_format_row(ROWS[name], **result) for name, result in results.items()))


def _format_row(
    row: RecoveryScenario, direct: Counter[str], default: Counter[str], profile: Counter[str]
) -> list[object]:
    return [
        row.title,
        direct.total(),
        _format_counts(direct),
        _format_counts(default),
        f"`{row.profile}` {_format_counts(profile)}",
    ]


def _format_counts(outcomes: Counter[str]) -> str:
    hung = f" (**{outcomes['hung']:,} hung**)" if outcomes["hung"] else ""
    return " / ".join(str(outcomes[outcome]) for outcome in ("complete", "error", "silent")) + hung
