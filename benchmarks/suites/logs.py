"""The time and memory that `finish-guard report` takes to read a log."""

import json
import sys
import time
from dataclasses import replace
from subprocess import DEVNULL, PIPE
from tempfile import TemporaryFile

import psutil
import uvloop

from benchmarks.client import Endpoint, LoadClient
from benchmarks.gateways import start_finish_guard
from benchmarks.options import Options
from benchmarks.report import format_number, format_table
from benchmarks.servers import build_environment
from benchmarks.upstream import start_replay_upstream
from benchmarks.workloads import Workload, build_small_json_workload, truncate_response

_CLIENT_COUNT = 25
_REQUESTS_PER_CLIENT = 40
ROWS = {"report": (100_000, 1_000_000)}


def measure_row(name: str, options: Options) -> list[list[str]]:
    sample = _generate_log()
    return [_measure_report(sample, request_count, options) for request_count in ROWS[name]]


def format_tables(results: dict[str, list[list[str]]]) -> str:
    return format_table(["`report`", "Seconds", "Memory, MB"], results.get("report", ()))


def _generate_log() -> bytes:
    """Returns a real proxy log of several clients, in which every tenth completion is truncated."""
    valid_workload = build_small_json_workload()
    truncated_workload = Workload(truncate_response(valid_workload.mock_response, 10, "length"))

    async def send_requests(endpoint: Endpoint) -> None:
        for app in range(_CLIENT_COUNT):
            with LoadClient(replace(endpoint, headers={"x-finish-guard-client": f"app-{app}"})) as client:
                for index in range(_REQUESTS_PER_CLIENT):
                    await client.run_workload(valid_workload if index % 10 else truncated_workload)

    with TemporaryFile() as log:
        with (
            start_replay_upstream([valid_workload, truncated_workload]) as upstream,
            start_finish_guard(upstream, log=log) as proxy,
        ):
            uvloop.run(send_requests(proxy.endpoint))
        log.seek(0)
        return log.read()


def _measure_report(sample: bytes, request_count: int, options: Options) -> list[str]:
    command = [*options.wrap, sys.executable, "-m", "finish_guard", "report", "--json", "-"]
    start = time.monotonic()
    peak_bytes = 0
    with psutil.Popen(command, env=build_environment({}), stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as process:
        for _ in range(request_count // (_CLIENT_COUNT * _REQUESTS_PER_CLIENT)):
            process.stdin.write(sample)
            peak_bytes = max(peak_bytes, process.memory_info().rss)
        reported_count = json.loads(process.communicate()[0])["total"]["calls"]
    if reported_count != request_count:
        raise RuntimeError(f"the report counts {reported_count:,} requests, expected {request_count:,}")
    return [f"{request_count:,} requests", format_number(time.monotonic() - start), format_number(peak_bytes / 1e6)]
