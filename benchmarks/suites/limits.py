"""The time to start, and the memory when idle."""

import asyncio
import subprocess
import sys
import time
from itertools import chain
from statistics import median

from benchmarks.client import API_KEY
from benchmarks.gateways import start_finish_guard
from benchmarks.options import Options
from benchmarks.report import format_number, format_table
from benchmarks.servers import build_environment
from benchmarks.upstream import ReplayUpstream, start_replay_upstream


def _measure_serve_command(upstream: ReplayUpstream, options: Options) -> list[list[str]]:
    seconds = []
    megabytes = []
    for _ in range(options.rounds):
        with start_finish_guard(upstream, options.wrap) as proxy:
            asyncio.run(proxy.wait_until_idle(window=0.5))
            seconds.append(proxy.seconds_to_ready)
            megabytes.append(proxy.get_memory_megabytes())
    return [_format_row("From start to ready", seconds, "s"), _format_row("Idle memory", megabytes, "MB")]


def _measure_run_command(upstream: ReplayUpstream, options: Options) -> list[list[str]]:
    command = [*options.wrap, sys.executable, "-m", "finish_guard", "run", "--", "true"]
    environment = build_environment({"FINISH_GUARD_UPSTREAM__URL": upstream.url, "DEEPSEEK_API_KEY": API_KEY})
    seconds = []
    for _ in range(options.rounds):
        start = time.monotonic()
        subprocess.run(command, env=environment, check=True, capture_output=True)
        seconds.append(time.monotonic() - start)
    return [_format_row("`finish-guard run -- true`, from start to exit", seconds, "s")]


def _format_row(label: str, values: list[float], unit: str) -> list[str]:
    return [label, f"{format_number(median(values))} {unit}"]


ROWS = {"serve": _measure_serve_command, "run": _measure_run_command}


def measure_row(name: str, options: Options) -> list[list[str]]:
    with start_replay_upstream([]) as upstream:
        return ROWS[name](upstream, options)


def format_tables(results: dict[str, list[list[str]]]) -> str:
    return format_table(["What", "Measured"], chain.from_iterable(results.values()))
