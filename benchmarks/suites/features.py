"""CPU time of expensive features at two input sizes, and the delay that they add to a concurrent stream."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import uvloop

from benchmarks import samples
from benchmarks.client import ClientResponse, LoadClient
from benchmarks.gateways import start_finish_guard
from benchmarks.measure import open_streams
from benchmarks.options import Options
from benchmarks.report import format_number, format_table, format_with_failures
from benchmarks.servers import Server
from benchmarks.upstream import ReplayUpstream, start_replay_upstream
from benchmarks.workloads import (
    Workload,
    build_agent_response,
    build_json_format,
    build_stream_workload,
    truncate_response,
)
from finish_guard.simulator import MockResponse, mock_completion, mock_http_error, model
from finish_guard.simulator.recorded_request import RecordedRequest

_CONCURRENT_STREAM = build_stream_workload(connections=1, rate=200)
_TOOLS = {"tools": samples.build_tools("chat")}
_MILLION_TOKENS_BYTES = 4_000_000
_BYTES_PER_MEGABYTE = 1_000_000
_QUOTED_MARKUP = "A call opens with `<｜DSML｜invoke name=...>`, after `</think>`.\n"


@dataclass(frozen=True)
class LargeInputCase:
    title: str
    workload: Callable[[int], Workload]  # Its argument is the size multiplier.
    settings: dict[str, str] = field(default_factory=dict)
    # Whether a correct response used the code path that the row measures.
    is_expected_path: Callable[[ClientResponse], bool] = lambda _: True


class Cost(NamedTuple):
    cpu_ms: float  # Per request.
    delay_ms: float  # The maximum token delay of the concurrent stream.
    failure_count: int


def _build_correction_workload(scale: int) -> Workload:
    valid_response = build_agent_response(100, 20, 1000, chunk_delay=0)
    invalid_response = replace(valid_response, tool_calls=[replace(valid_response.tool_calls[0], name="no_such_tool")])

    def build_response(request: RecordedRequest) -> MockResponse:
        return valid_response if b"no_such_tool" in request.body else invalid_response

    return Workload(
        valid_response,
        history=samples.generate_conversation(_MILLION_TOKENS_BYTES * scale),
        options=_TOOLS,
        response_factory=build_response,
    )


def _build_continuation_workload(scale: int) -> Workload:
    complete_response = mock_completion(samples.generate_tokens(300))

    def build_response(request: RecordedRequest) -> MockResponse:
        if model.is_prefilled(request):
            return mock_completion(model.get_remaining_text("".join(complete_response.text), request))
        return truncate_response(complete_response, request.max_tokens, "length")

    history = samples.generate_conversation(_MILLION_TOKENS_BYTES * scale)
    return Workload(
        complete_response,
        stream=True,
        profile="continue",
        history=history,
        options={"max_tokens": 200},
        response_factory=build_response,
    )


def _build_adaptation_workload(message_bytes: int, scale: int) -> Workload:
    """The upstream rejects `json_schema` and the `developer` role. After the warm-up, the proxy remembers both."""
    valid_response = mock_completion([samples.generate_records(1000)])

    def build_response(request: RecordedRequest) -> MockResponse:
        if b'"json_schema"' in request.body:
            return mock_http_error(400, "This response_format type is unavailable now")
        if b'"developer"' in request.body:
            return mock_http_error(400, "messages[0].role: unknown variant `developer`")
        return valid_response

    conversation = samples.generate_conversation(_MILLION_TOKENS_BYTES * scale, message_bytes)
    return Workload(
        valid_response,
        history=[{"role": "developer", "content": "List the records."}, *conversation],
        options=build_json_format(samples.RECORDS_SCHEMA),
        response_factory=build_response,
    )


def _build_large_schema_workload(scale: int) -> Workload:
    """Each property takes about 200 bytes of the schema, and the completion has all of them."""
    property_schema = {"type": "integer", "minimum": 0, "description": samples.generate_prose(125)}
    names = [f"field_{index}" for index in range(500 * scale)]
    schema = {"type": "object", "properties": dict.fromkeys(names, property_schema), "required": names}
    return Workload(mock_completion([json.dumps(dict.fromkeys(names, 1))]), options=build_json_format(schema))


def _build_long_tool_call_workload(scale: int) -> Workload:
    """The tool call takes 2 s at either scale, and is flushed after 1 s."""
    valid_response = build_agent_response(0, 0, 20_000 * scale, chunk_delay=0.02)
    return Workload(valid_response, stream=True, options=_TOOLS, events_per_write=50 * scale)


def _was_streamed(response: ClientResponse) -> bool:
    first_arrival_time = next(
        arrival_time
        for chunk, arrival_time in zip(response.chunks, response.arrival_times, strict=True)
        if b"tool_calls" in chunk
    )
    return response.arrival_times[-1] - first_arrival_time > 0.2


def _create_validation_workload_factory(
    generate_text: Callable[[int], str], options: dict
) -> Callable[[int], Workload]:
    return lambda scale: Workload(mock_completion([generate_text(scale * _BYTES_PER_MEGABYTE)]), options=options)


def _generate_quoted_markup(size: int) -> str:
    return _QUOTED_MARKUP * (size // len(_QUOTED_MARKUP.encode()))


def _build_pattern_workload(scale: int) -> Workload:
    """The pattern is in a profile, because the concurrent stream does not match it."""
    text = f"<answer>{samples.generate_prose(scale * _BYTES_PER_MEGABYTE)}</answer>"
    return Workload(mock_completion([text]), profile="tagged")


def _generate_text_ending_in_json(size: int) -> str:
    """Returns text that resembles an inline tool call, so the checks must parse all of it."""
    return f"Here is what write_file stored:\n{json.dumps({'name': 'notes', 'text': samples.generate_prose(size)})}"


ROWS = {
    "correction": LargeInputCase("A correction on a 1M-token prompt", _build_correction_workload),
    "continue": LargeInputCase("`continue` on a 1M-token prompt", _build_continuation_workload),
    "adapted": LargeInputCase("An adapted request with a 1M-token prompt", partial(_build_adaptation_workload, 10_000)),
    "adapted-short": LargeInputCase("The same in messages of 200 bytes", partial(_build_adaptation_workload, 200)),
    "long-call": LargeInputCase(
        "A 20 KB tool call that is streamed", _build_long_tool_call_workload, {"policy__hold": "1"}, _was_streamed
    ),
    "text": LargeInputCase("1 MB of prose", _create_validation_workload_factory(samples.generate_prose, _TOOLS)),
    "markup": LargeInputCase(
        "1 MB of quoted markup", _create_validation_workload_factory(_generate_quoted_markup, _TOOLS)
    ),
    "near-call": LargeInputCase(
        "1 MB of text that ends in JSON", _create_validation_workload_factory(_generate_text_ending_in_json, _TOOLS)
    ),
    "schema": LargeInputCase(
        "1 MB of JSON with a schema",
        _create_validation_workload_factory(samples.generate_records, build_json_format(samples.RECORDS_SCHEMA)),
    ),
    "large-schema": LargeInputCase("A schema of 100 KB", _build_large_schema_workload),
    "pattern": LargeInputCase(
        "`required_pattern` on 1 MB",
        _build_pattern_workload,
        {"profiles__tagged__required_pattern": "(?s)<answer>.*</answer>"},
    ),
}


def measure_row(name: str, options: Options) -> list[Cost]:
    row = ROWS[name]
    workloads = [row.workload(scale) for scale in (1, 10)]
    with (
        start_replay_upstream([_CONCURRENT_STREAM, *workloads]) as upstream,
        start_finish_guard(upstream, options.wrap, **row.settings) as proxy,
    ):
        return [uvloop.run(_measure_cost(row, workload, proxy, upstream, options.rounds)) for workload in workloads]


async def _measure_cost(
    row: LargeInputCase, workload: Workload, proxy: Server, upstream: ReplayUpstream, request_count: int
) -> Cost:
    with LoadClient(proxy.endpoint) as client:
        responses = [await client.run_workload(workload)]  # a warm-up
        await proxy.wait_until_idle()
        initial_cpu_seconds = proxy.get_cpu_seconds()
        responses += [await client.run_workload(workload) for _ in range(request_count)]
        await proxy.wait_until_idle()
        cpu_ms = (proxy.get_cpu_seconds() - initial_cpu_seconds) / request_count
        async with open_streams(proxy.endpoint, upstream, _CONCURRENT_STREAM) as [concurrent_response]:
            # Verified later, because verification would delay the concurrent stream.
            unverified_response = await client.send_request("POST", workload.path, workload.request)
    correct = [
        *(response.is_correct and row.is_expected_path(response) for response in responses),
        unverified_response.parse_completion(workload) == workload.expected_completion,
    ]
    delay_ms = max(arrived - sent for sent, arrived in concurrent_response.iter_token_times())
    return Cost(cpu_ms * 1e3, delay_ms * 1e3, [*correct, concurrent_response.is_correct].count(False))


def format_tables(results: dict[str, list[Cost]]) -> str:
    headers = ["One request", "CPU, ms", "At ten times", "Delay to another stream, ms", "At ten times"]
    lines = [
        [
            ROWS[name].title,
            *(format_with_failures(cost.cpu_ms, cost.failure_count) for cost in costs),
            *(format_number(cost.delay_ms) for cost in costs),
        ]
        for name, costs in results.items()
    ]
    return format_table(headers, lines)
