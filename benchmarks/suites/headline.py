"""CPU, token delay and memory beside other gateways, with default settings and TLS to the upstream."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import uvloop

from benchmarks import chart, gateways, samples
from benchmarks.measure import POOL_WARM_UP_WORKLOAD, Rounds, measure_requests, measure_stream_window
from benchmarks.options import Options
from benchmarks.report import (
    format_number,
    format_table,
    format_with_failures,
    print_progress,
)
from benchmarks.servers import pin_to_cores
from benchmarks.upstream import start_replay_upstream
from benchmarks.workloads import (
    Workload,
    build_agent_response,
    build_json_format,
    build_small_json_workload,
    build_stream_workload,
)
from finish_guard.simulator import MockResponse, mock_completion

_FINISH_GUARD = "finish-guard"
_ROUTER = "vllm-router"
_PORTKEY = "Portkey"
_CHUNK_DELAY_SECONDS = 1 / 50

type Result = dict[str, Rounds]  # by gateway


@dataclass(frozen=True)
class HeadlineCase:
    title: str
    workload: Workload
    peer: str = _ROUTER
    one_core: bool = False  # The gateway is then saturated, so its CPU time per token is not reported.

    @property
    def unit(self) -> str:
        return "token" if self.workload.stream else "request"

    def get_cpu_microseconds(self, rounds: Rounds) -> float:
        is_measured_per_stream = self.workload.stream and not self.workload.is_endless
        return rounds.get_median("cpu_seconds") * 1e6 / (len(self.workload.events) if is_measured_per_stream else 1)


def _build_paced_workload(mock_response: MockResponse, ramp: float = 1, **options) -> Workload:
    return Workload(
        replace(mock_response, chunk_delay=_CHUNK_DELAY_SECONDS),
        stream=True,
        connections=200,
        ramp_seconds=ramp,
        **options,
    )


_TOOLS = {"tools": samples.build_tools("chat")}
_PROMPT = samples.generate_conversation(400_000)
_DOCUMENT = samples.split_into_chunks(samples.generate_records(800), 4)
ROWS = {
    "200": HeadlineCase("200 streams at 50 tokens a second", build_stream_workload(200, 50)),
    "2500": HeadlineCase("2,500 streams at 5", build_stream_workload(2500, 5)),
    "1200": HeadlineCase(
        "1,200 streams at 50, on one core",
        build_stream_workload(1200, 50),
        one_core=True,
    ),
    "arguments": HeadlineCase(
        "Buffered tool arguments",
        _build_paced_workload(build_agent_response(0, 0, 1200, _CHUNK_DELAY_SECONDS), options=_TOOLS),
    ),
    "json": HeadlineCase(
        "Buffered JSON", _build_paced_workload(mock_completion(_DOCUMENT), options=build_json_format())
    ),
    "agent": HeadlineCase(
        "Agent turn",
        _build_paced_workload(
            build_agent_response(100, 20, 1400, _CHUNK_DELAY_SECONDS), ramp=2, history=_PROMPT, options=_TOOLS
        ),
    ),
    "prompt": HeadlineCase("400 KB prompt, not streamed", build_small_json_workload(history=_PROMPT, connections=8)),
    "small": HeadlineCase("Small JSON, 64 connections", build_small_json_workload(connections=64), peer=_PORTKEY),
    "open": HeadlineCase(
        "2,000 open requests of 1 s",
        Workload(mock_completion(samples.generate_tokens(30), headers_delay=1), connections=2000, ramp_seconds=1),
        peer=_PORTKEY,
    ),
}


def measure_row(name: str, options: Options) -> Result:
    row = ROWS[name]
    result = defaultdict(Rounds)
    starters = gateways.get_gateway_starters(options.peers, options.wrap)
    gateway_names = options.gateways or [_FINISH_GUARD, row.peer, "direct"]
    cores = os.sched_getaffinity(0)
    load_cores, gateway_cores = ({min(cores)}, {max(cores)}) if row.one_core else (cores, cores)
    with (
        pin_to_cores(load_cores),
        start_replay_upstream([row.workload, POOL_WARM_UP_WORKLOAD]) as upstream,
        ExitStack() as stack,
    ):
        with pin_to_cores(gateway_cores):
            servers = {
                gateway: stack.enter_context(starters[gateway](upstream))
                for gateway in gateway_names
                if gateway in starters
            }
        for round_index in range(options.rounds):
            for gateway, server in servers.items():
                print_progress(f"{row.title}: round {round_index + 1}, {gateway}, pid {server.process.pid}")
                if row.workload.is_endless:
                    measurement = measure_stream_window(server, upstream, row.workload, options.seconds)
                else:
                    measurement = measure_requests(
                        server, row.workload, options.seconds / 2, is_first_round=round_index == 0
                    )
                result[gateway].rounds.append(uvloop.run(measurement))
        if row.workload.is_endless and "direct" in gateway_names:
            result["direct"].rounds.append(
                uvloop.run(measure_stream_window(None, upstream, row.workload, options.seconds))
            )
    return dict(result)


def format_tables(results: dict[str, Result]) -> str:
    cpu_headers = ["CPU, µs", "Per", _FINISH_GUARD, "Peer", "Its CPU", "Ratio"]
    delay_headers = ["Live streams", "Through", "Tokens a second", "Median delay, ms", "p99, ms", "Memory, MB"]
    rows = [(ROWS[name], result) for name, result in results.items()]
    cpu_table = format_table(cpu_headers, (_format_cpu_row(row, result) for row, result in rows if not row.one_core))
    return cpu_table + format_table(
        delay_headers,
        (line for row, result in rows if row.workload.is_endless for line in _format_delay_rows(row, result)),
    )


def render_svg(results: dict[str, Result]) -> str:
    values = {
        f"{row.title}, per {row.unit}": {
            gateway: row.get_cpu_microseconds(rounds) for gateway, rounds in result.items()
        }
        for name, result in results.items()
        if not (row := ROWS[name]).one_core
    }
    return chart.render_chart(values, highlight=_FINISH_GUARD)


def _format_cpu_row(row: HeadlineCase, result: Result) -> list[str]:
    guard_rounds = result.get(_FINISH_GUARD, Rounds())
    peer_rounds = result.get(row.peer, Rounds())
    guard_cpu = format_with_failures(row.get_cpu_microseconds(guard_rounds), guard_rounds.failure_count)
    peer_cpu = format_with_failures(row.get_cpu_microseconds(peer_rounds), peer_rounds.failure_count)
    return [row.title, row.unit, guard_cpu, row.peer, peer_cpu, format_number(guard_rounds.get_cpu_ratio(peer_rounds))]


def _format_delay_rows(row: HeadlineCase, result: Result) -> Iterator[list[str]]:
    for gateway, rounds in result.items():
        yield [
            row.title if gateway == _FINISH_GUARD else "",
            gateway,
            format_with_failures(rounds.get_median("rate"), rounds.failure_count),
            format_number(rounds.get_median("p50") * 1e3),
            format_number(rounds.get_median("p99") * 1e3),
            format_number(rounds.get_median("megabytes")),
        ]
