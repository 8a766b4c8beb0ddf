"""curl in a script that checks only the exit status and whether the output parses."""

import json
import subprocess

from tests.clients.adapters import chat_loop
from tests.clients.adapters.job import API_KEY


def run_chat(job):
    def send_request(**request):
        command = ["curl", "--disable", "--silent", "--fail-with-body", "--oauth2-bearer", API_KEY, "--json", "@-"]
        command.append(f"{job.url}/v1/chat/completions")
        process = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True, timeout=60)
        return _iter_chunks(process) if job.stream else _parse_body(process)

    return chat_loop.run_tool_loop(job, send_request)


def _iter_chunks(process):
    """As in a pipeline, the output is used before the exit status is known."""
    yield from (json.loads(line[6:]) for line in process.stdout.splitlines() if line.startswith("data: {"))
    _check_exit_status(process)


def _parse_body(process):
    _check_exit_status(process)
    return json.loads(process.stdout)


def _check_exit_status(process):
    if process.returncode:
        raise RuntimeError(f"curl exited with {process.returncode}: {process.stdout}")
