"""Controls the proxy process under test, and reads its log and its resource usage."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections import Counter, deque
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from tests.chaos.contract import HOLD_SECONDS, MAX_STREAM_SILENCE_SECONDS, PREAMBLE_SECONDS
from tests.chaos.workload import FALLBACK_MODELS
from tests.process import start_proxy_process

# The timeouts are short, so that stalls end and heartbeats are sent. The retry budget covers the run's fault rate.
_SETTINGS_TEMPLATE = """
server = {{ max_in_flight = 400 }}
retry = {{ backoff = 0.02, budget_ratio = 1, skip_for = 0.5 }}
policy = {{ preamble = {preamble}, hold = {hold} }}
profiles = {{ strict = {{ hand_over = [] }}, brief = {{ outage_wait = 0.2 }} }}
reporting = {{ logs = "json" }}
auth = {{ trust_network = true }}
upstream = {{ {ca_setting} }}

[timeouts]
stall = {stall_timeout}
queue = {queue_timeout}
non_stream = {stall_timeout}
connect = {connect_timeout}
{heartbeat_setting}

[[fallbacks]]
url = "{fallback_url}"
api_key_file = "{key_file}"
models = {{ {models} }}
dialects = ["chat", "messages", "responses"]
continuation = "prefill"
{ca_setting}
"""
_MAX_RECENT_LOG_LINES = 2000
_GAUGES = ("finish_guard_requests_in_flight", "finish_guard_held_bytes")
_REQUEST_LINE = re.compile(r'\{"time":"[^"]+","level":"(info|warning)","event":"(request|attempt)",')
_RELOAD_LINE = re.compile(r'\{"time":"[^"]+","level":"info","event":"settings reloaded"')
# These limits depend on other requests or on timing, so the oracle cannot predict them.
_SHARED_LIMIT = re.compile(r'"gave_up":"(budget|outage|header_hold|concurrency_limit)"')
_NONZERO_QUEUE_SECONDS = re.compile(r'"queue_seconds":[0.]*[1-9]')


@dataclass(frozen=True)
class ProxyOptions:
    directory: Path  # If the upstreams use TLS, it contains their CA certificate as ca.pem.
    stall_timeout: float
    uses_default_heartbeat: bool
    overrides: dict[str, str]


class ProxyProcess:
    def __init__(self, process, key_file):
        self.port = httpx.URL(process.url).port
        self.log_line_count = 0
        self.unexpected_log_lines = []
        self.limit_counts = Counter()
        self.limited_request_numbers = set()
        self.queued_request_count = 0
        self.reload_count = 0  # The reloads that the log has confirmed.
        self.requested_reload_count = 0
        self._recent_log_lines = deque(maxlen=_MAX_RECENT_LOG_LINES)
        self._process = process
        self._key_file = key_file
        self._process_info = psutil.Process(process.pid)
        threading.Thread(target=self._read_log, daemon=True).start()

    def _read_log(self):
        for line in self._process.stderr:
            self.log_line_count += 1
            self._recent_log_lines.append(line)
            if limit_match := _SHARED_LIMIT.search(line):
                self.limit_counts[limit_match[1]] += 1
                self.limited_request_numbers.add(int(re.search(r"caller-(\d+)-", line)[1]))
            if _NONZERO_QUEUE_SECONDS.search(line):
                self.queued_request_count += 1
            if _RELOAD_LINE.match(line):
                self.reload_count += 1
            elif not _REQUEST_LINE.match(line) or "sk-" in line:
                self.unexpected_log_lines.append(line.strip())

    def print_log_lines(self, marker):
        """Prints the recent lines that contain `marker`."""
        for line in self._recent_log_lines.copy():  # The log thread appends concurrently.
            if marker in line:
                print(f"    {line.strip()}", flush=True)

    def rotate_fallback_key(self):
        """Writes a new key and sends SIGHUP, unless the previous reload is still pending."""
        if self.reload_count == self.requested_reload_count:
            self.requested_reload_count += 1
            self._key_file.write_text(f"sk-fallback-{self.requested_reload_count}")
            self._process.send_signal(signal.SIGHUP)

    def get_cpu_seconds(self):
        return sum(self._process_info.cpu_times()[:2])

    def get_resource_usage(self):
        """Blocks the event loop, so call it only while no request is active."""
        self._process.send_signal(signal.SIGUSR1)
        report = next(line for line in self._process.stdout if re.match(r"\d|probe failed", line))
        if not report[0].isdigit():
            raise RuntimeError(report)
        task_count, block_count, permit_count, queue_depth = map(int, report.split())
        # Each schema worker has a pair of Unix sockets, and the number of workers may grow to a fixed limit.
        unix_socket_count = len(self._process_info.net_connections("unix"))
        return {
            "tasks": task_count,
            "descriptors": self._process_info.num_fds() - unix_socket_count,
            "memory blocks": block_count,
            "resident MB": self._process_info.memory_info().rss >> 20,
            "permits": permit_count,
            "queue entries": queue_depth,
        }

    def get_gauges(self):
        """Returns the gauges that must be zero while no request is active."""
        page = httpx.get(f"{self._process.url}/metrics", trust_env=False, timeout=None).text
        return {name: float(re.search(rf"(?m)^{name} (\S+)", page)[1]) for name in _GAUGES}


@contextmanager
def start_chaos_proxy(primary_url, fallback_url, options):
    config_file = options.directory / "config.toml"
    key_file = options.directory / "key"
    ca_file = options.directory / "ca.pem"
    key_file.write_text("sk-fallback-0")
    settings = _SETTINGS_TEMPLATE.format(
        fallback_url=fallback_url,
        key_file=key_file,
        ca_setting=f'ca_file = "{ca_file}"' if ca_file.exists() else "",
        heartbeat_setting="" if options.uses_default_heartbeat else "heartbeat = 0.3",
        stall_timeout=options.stall_timeout,
        # The fault `queued_until_heartbeat` waits for two periods of silence.
        queue_timeout=options.stall_timeout + 2 * MAX_STREAM_SILENCE_SECONDS,
        connect_timeout=10 * options.stall_timeout,
        preamble=PREAMBLE_SECONDS,
        hold=HOLD_SECONDS,
        models=", ".join(f'{model} = "{fallback_model}"' for model, fallback_model in FALLBACK_MODELS.items()),
    )
    config_file.write_text(settings)
    environment = {
        "FINISH_GUARD_" + name.upper().replace(".", "__"): value for name, value in options.overrides.items()
    }
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).with_name("probe")), *sys.path])
    with start_proxy_process(primary_url, "--config", config_file, stderr=subprocess.PIPE, **environment) as process:
        yield ProxyProcess(process, key_file)
