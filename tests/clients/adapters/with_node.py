"""Sends jobs to the adapters in ../node. One process runs all jobs, because loading the SDKs is slow."""

import json
import subprocess
from functools import cache
from pathlib import Path

import pytest

from tests.clients.adapters.job import API_KEY, FORECAST, MODEL, PROMPT, WEATHER_TOOL

DIRECTORY = Path(__file__).parents[1] / "node"


@cache
def _get_worker():
    """The worker exits at EOF on its stdin, which is when this process exits."""
    return subprocess.Popen(
        ["node", "worker.js"], cwd=DIRECTORY, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def run_adapter(adapter, job):
    message = {"adapter": adapter, "url": job.url, "stream": job.stream, "tool": WEATHER_TOOL if job.has_tool else None}
    message |= {"key": API_KEY, "model": MODEL, "prompt": PROMPT, "forecast": FORECAST}
    print(json.dumps(message), file=_get_worker().stdin, flush=True)
    line = _get_worker().stdout.readline()
    if not line:
        _get_worker.cache_clear()
        # `fail` raises a BaseException, so `run_job` does not record it as the client's error.
        pytest.fail("The Node worker exited unexpectedly.")
    result = json.loads(line)
    job.tool_invocations += result["toolInvocations"]
    job.error = result.get("error")
    return result.get("output")
