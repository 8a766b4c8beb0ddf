"""Sends prompts, completions, tool arguments and keys with a marker through every error. No report may contain it."""

import json
import socket
import sys
from pathlib import Path

import pytest

from finish_guard.models.errors import ERROR_SPECS
from finish_guard.simulator import ToolUse, mock_completion, mock_http_error, mock_raw_response
from finish_guard.simulator.scenarios import SCENARIOS
from tests import process
from tests.forwarding.test_scenarios import get_dialect_faults
from tests.harness import DIALECT_PATHS, build_request, wait_until
from tests.observability.observers import MetricsSnapshot, RemoteProxy

MARKER = "Zq7Xv"
# The simulator's own completions, reasoning, arguments and error messages must not be reported either.
SIMULATOR_STRINGS = (
    "West Lake",
    "Hang",
    "user wants",
    "DSML",
    "delete_everything",
    "Content Exists",
    "Authentication Fails",
)
PRIVATE_HEADERS = {"authorization": f"Bearer client-{MARKER}", "x-note": MARKER, "cookie": f"session={MARKER}"}
SCHEMA = {"type": "object", "properties": {MARKER: {"type": "integer", "description": MARKER}}, "required": [MARKER]}
SETTINGS = """
server = {{ lame_duck = 0, drain = 0, max_request_bytes = 20000, max_response_bytes = 100000, max_held_bytes = 50000 }}
upstream = {{ api_key = "sk-upstream-{marker}", proxy = "" }}
fallbacks = [{{ url = "{fallback_url}", api_key = "sk-fallback-{marker}", proxy = "", dialects = ["fim"] }}]
auth = {{ {auth} }}
timeouts = {{ stall = 0.5, non_stream = 0.5, client = 0.5 }}
retry = {{ backoff = 0, attempts = 2, budget_per_second = 1000 }}
reporting.logs = "{log_format}"
profiles.watch = {{ enforce = false }}
profiles.backtracking = {{ required_pattern = "^{marker}(a+)+$" }}
"""


class RecordingClient(RemoteProxy):
    """Sends requests with the marker, and saves the status page regularly, because it lists only the latest errors."""

    def __init__(self, url, client):
        super().__init__(url, client)
        self.pages = []
        self.response_bodies = []

    def send_request(self, method, path, content=None, headers=None, wait_for_abort=False):
        headers = PRIVATE_HEADERS | {"x-request-id": "recorded"} | (headers or {})
        response = super().send_request(method, f"{path}?key={MARKER}", content, headers, wait_for_abort)
        self.response_bodies.append(response.body)
        if len(self.response_bodies) % 10 == 0:  # The page lists 20 requests.
            self.save_status_pages()
        return response

    def save_status_pages(self):
        for query in ("", "?request_id=recorded"):
            page = self.client.get(f"{self.url}/status{query}", headers=PRIVATE_HEADERS).content
            self.pages.append(page[page.index(b"<main>") : page.index(b"</main>")])

    def post_completion(self, dialect="chat", prompt="", **request):
        return super().post_completion(dialect, prompt=f"{MARKER} {prompt}", **request)

    def open_raw_request(self, body, length=None, **headers):
        """Sends a request and returns its socket without reading the response."""
        connection = socket.create_connection(("127.0.0.1", int(self.url.rpartition(":")[2])))
        headers = PRIVATE_HEADERS | {"host": "127.0.0.1", "content-length": length or len(body), **headers}
        header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        connection.sendall(f"POST {DIALECT_PATHS['chat']} HTTP/1.1\r\n{header_lines}\r\n{body}".encode())
        return connection


def build_tools(parameters):
    return [{"type": "function", "function": {"name": f"f_{MARKER}", "strict": True, "parameters": parameters}}]


def send_simulated_faults(guard, dialects):
    guard.post_completion("fim", scenario="busy")  # Fails over to the fallback, whose port is closed.
    for dialect in dialects:
        for scenario, _, _, _, request_options in get_dialect_faults(dialect):
            for stream in (False, True):
                guard.post_completion(dialect, scenario=scenario, stream=stream, **request_options)
    for scenario in SCENARIOS:
        if scenario.startswith("http_") and scenario != "http_429":  # The 429 has a Retry-After delay.
            guard.post_completion(scenario=scenario)


def send_marked_completions(guard, deepseek):
    text = f"{MARKER} {MARKER}"
    schema_format = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    for stream in (False, True):
        for finish_reason in ("stop", "length", "content_filter", "aborted", "drop", "garbage", "error"):
            for profile in (None, "draft", "continue,resume", "watch"):
                deepseek.default_response = lambda _, finish_reason=finish_reason: mock_completion(
                    text, reasoning=text, finish_reason=finish_reason
                )
                guard.post_completion(stream=stream, profile=profile, token_limit=10)
    for mock_response, request in [
        (mock_completion(text), {"json_mode": True}),
        (mock_completion(text, finish_reason="repetition"), {}),
        (mock_completion(f'<｜DSML｜tool_calls>\n<｜DSML｜invoke name="{MARKER}">'), {}),
        (mock_completion(json.dumps({MARKER: MARKER})), {"response_format": schema_format}),
        (mock_completion(tool_calls=[ToolUse(f"f_{MARKER}", json.dumps({MARKER: MARKER}))]),
            {"tools": build_tools(SCHEMA)}),
        (mock_completion(tool_calls=[ToolUse(f"f_{MARKER}", json.dumps({MARKER: MARKER}))]),
            {"tools": build_tools({"$ref": f"#/{MARKER}"})}),
        (mock_completion(f"{MARKER}{'a' * 80}!"), {"profile": "backtracking"}),
        (mock_completion(tool_calls=[ToolUse(MARKER, f'{{"{MARKER}')]), {"tools": build_tools(SCHEMA)}),
        (mock_raw_response(json.dumps({"error": {"message": MARKER, "code": MARKER, "type": MARKER}}).encode()), {}),
        (mock_raw_response(f"<html>{MARKER}".encode()), {}),
        (mock_http_error(401, f"The key sk-upstream-{MARKER} is wrong."), {}),
        # A live stream is not buffered, so it exceeds max_response_bytes and not max_held_bytes.
        (mock_completion([MARKER] * 500), {"stream": True}),
        (mock_raw_response(MARKER.encode() * 12_000), {}),
        (mock_completion(text, finish_reason="stall"), {}),
    ]:  # fmt: skip
        deepseek.default_response = mock_response
        guard.post_completion(**request)


def send_rejected_and_crashing_requests(guard, deepseek):
    deepseek.default_response = mock_completion(MARKER)
    guard.post_completion(headers={"authorization": f"Bearer wrong-{MARKER}"})
    guard.post_completion(headers={"origin": f"https://{MARKER}.example"})
    guard.post_completion(profile=MARKER)
    guard.post_completion(prompt=MARKER * 5000)
    guard.send_request("POST", DIALECT_PATHS["chat"], f'{{"{MARKER}'.encode())
    guard.send_request("GET", f"/files/{MARKER}")
    guard.send_request("GET", "/models")
    with guard.open_raw_request(f'{{"{MARKER}', length=1000) as unfinished:
        unfinished.recv(1)
    with guard.open_raw_request(MARKER, **{f"bad header {MARKER}": MARKER}) as malformed:
        malformed.recv(1)
    guard.post_completion(prompt="crash in the relay")
    guard.post_completion(prompt="crash in the background")
    guard.send_request("GET", "/crash")


@pytest.fixture
def closed_port_url():
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed_port.getsockname()[1]}"


@pytest.mark.parametrize(
    ("log_format", "dialects", "auth", "unreachable_code"),
    [
        ("json", ["chat", "fim"], f'client_keys.team = "client-{MARKER}"', "forbidden_origin"),
        ("text", ["messages", "responses"], "trust_network = true", "invalid_client_key"),
    ],
    ids=["json", "text"],
)
def test_no_report_contains_a_prompt_a_completion_or_a_key(
    harness, deepseek, collector, closed_port_url, tmp_path, monkeypatch, log_format, dialects, auth, unreachable_code
):
    monkeypatch.setattr(process, "COMMAND", [sys.executable, str(Path(__file__).with_name("with_bugs.py"))])
    config = tmp_path / "config.toml"
    log = tmp_path / "log"
    config.write_text(SETTINGS.format(marker=MARKER, log_format=log_format, auth=auth, fallback_url=closed_port_url))
    tracing = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    with (
        log.open("wb") as stderr,
        process.start_proxy_process(deepseek.url, "--config", config, stderr=stderr, **tracing) as proxy,
    ):
        guard = RecordingClient(proxy.url, harness.client)
        send_simulated_faults(guard, dialects)
        send_marked_completions(guard, deepseek)
        send_rejected_and_crashing_requests(guard, deepseek)

        deepseek.default_response = mock_completion(MARKER * 1000, chunk_delay=0.05)
        slow_request_body = json.dumps(build_request(prompt=MARKER, stream=True))
        with guard.open_raw_request(slow_request_body) as disconnected:
            disconnected.recv(1)
        wait_until(lambda: MetricsSnapshot(guard).sum_samples("requests_total", verdict="client_left"))
        with guard.open_raw_request(slow_request_body) as cancelled:
            cancelled.recv(1)
            guard.save_status_pages()
            metrics = MetricsSnapshot(guard).text
            proxy.terminate()
            assert proxy.wait(30) == 0
        stdout_text = proxy.stdout.read()

    logged = log.read_text()
    reports = {
        "logs": (logged + stdout_text).encode(),
        "metrics": metrics.encode(),
        "spans": b"".join(collector.bodies),
        "page": b"".join(guard.pages),
    }
    transmitted = b"".join([*deepseek.responses, *guard.response_bodies])
    # The word "change" contains the simulator string "Hang".
    searchable_reports = {name: report.lower().replace(b"change", b"") for name, report in reports.items()}
    for marker in (text.encode() for text in (MARKER, *SIMULATOR_STRINGS)):
        assert marker in transmitted
        assert [name for name, report in searchable_reports.items() if marker.lower() in report] == [], marker
    # The search above is valid only if every error and exception occurred and was reported.
    traced_verdicts = {span.attributes["finish_guard.verdict"] for span in collector.spans}
    assert set(ERROR_SPECS) - traced_verdicts == {unreachable_code}
    assert all(code in logged for code in traced_verdicts)
    assert logged.count("RuntimeError") == 4
    assert all(message in logged for message in ("schema keywords ignored", "schema check failed"))
    assert all(b"internal_error" in report for report in reports.values())
