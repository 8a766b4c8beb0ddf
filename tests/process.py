"""Runs the installed command as a subprocess."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

COMMAND = [sys.executable, "-m", "finish_guard"]


def build_clean_environment(**overrides):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not re.match(r"FINISH_GUARD_|OTEL_|.*_PROXY$", name.upper())
    }
    return inherited | overrides


def run_cli(*arguments, **environment):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=build_clean_environment(**environment),
        capture_output=True,
        text=True,
        timeout=300,  # It only ends a hang. On a busy machine, importing an SDK can take a minute.
    )


@contextmanager
def start_cli(*arguments, stderr=None, **environment):
    """Yields the process, with the first loopback URL that it prints as `.url`."""
    process = subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        env=build_clean_environment(**environment),
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    )
    try:
        line = next(line for line in process.stdout if "base_url" in line or "listening on" in line)
        process.url = re.search(r"https?://127\.0\.0\.1:\d+", line)[0]
        yield process
    finally:
        process.kill()
        process.wait()
        process.stdout.close()


def start_proxy_process(upstream_url, *arguments, **options):
    return start_cli("serve", "--port", 0, "--upstream", upstream_url, *arguments, **options)
