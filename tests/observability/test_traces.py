import subprocess
import sys
import time

import pytest

from finish_guard.observability.tracing import create_trace_sink
from finish_guard.settings import SettingsError
from tests import process
from tests.harness import wait_until
from tests.observability.observers import open_request

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
CALLER_SPAN_ID = "00f067aa0ba902b7"
LOOPBACK_ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}
# Values of OTLP's enumerations.
SPAN_KIND_SERVER = 2
SPAN_KIND_CLIENT = 3
STATUS_CODE_ERROR = 2


@pytest.fixture
def start_traced_proxy(start_proxy, collector, monkeypatch):
    """No span is exported before the proxy stops, unless a test lowers OTEL_BSP_SCHEDULE_DELAY."""

    def start_with_environment(**environment):
        defaults = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "600000"}
        for name, value in (defaults | environment).items():
            monkeypatch.setenv(name, value)
        return start_proxy()

    return start_with_environment


def flush_spans(guard, collector):
    guard.server.should_exit = True
    return wait_until(lambda: collector.spans)


def test_each_attempt_is_a_span_in_the_callers_trace(deepseek, start_traced_proxy, collector):
    guard = start_traced_proxy()
    test_started_at = time.time_ns()
    headers = {"traceparent": f"00-{TRACE_ID}-{CALLER_SPAN_ID}-01"}
    response = guard.post_completion(scenario="busy,ok", stream=True, headers=headers)
    spans = flush_spans(guard, collector)
    failed_span, retry_span, request_span = spans
    last_event = response.events[-1]

    assert [(span.proto.name, span.proto.kind, span.proto.status.code == STATUS_CODE_ERROR) for span in spans] == [
        ("chat deepseek-flash", SPAN_KIND_CLIENT, True),
        ("chat deepseek-flash", SPAN_KIND_CLIENT, False),
        ("finish-guard chat", SPAN_KIND_SERVER, False),
    ]
    assert {span.proto.trace_id.hex() for span in spans} == {TRACE_ID}
    assert failed_span.proto.parent_span_id == retry_span.proto.parent_span_id == request_span.proto.span_id
    assert request_span.proto.parent_span_id.hex() == CALLER_SPAN_ID
    timestamps = [
        test_started_at,
        request_span.proto.start_time_unix_nano,
        failed_span.proto.start_time_unix_nano,
        failed_span.proto.end_time_unix_nano,
        retry_span.proto.start_time_unix_nano,
        retry_span.proto.end_time_unix_nano,
        request_span.proto.end_time_unix_nano,
        time.time_ns(),
    ]
    assert timestamps == sorted(timestamps)
    assert failed_span.attributes["error.type"] == "insufficient_system_resource"
    assert request_span.attributes["finish_guard.request_id"] == response.headers["x-request-id"]
    assert request_span.resource["service.name"] == "finish-guard"
    assert retry_span.attributes.items() >= {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "deepseek",
        "gen_ai.request.model": "deepseek-flash",
        "gen_ai.response.id": last_event["id"],
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": last_event["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": last_event["usage"]["completion_tokens"],
        "server.port": int(deepseek.url.rpartition(":")[2]),
        "finish_guard.step": "retry",
    }.items()  # fmt: skip


def test_missing_finish_reason_is_reported_as_error_or_interrupted(start_traced_proxy, collector):
    guard = start_traced_proxy()
    guard.post_completion(scenario="http_503,drop,aborted")
    with open_request(guard, {"x-simulate": "stall"}, stream=True) as connection:
        connection.recv(1)
    wait_until(lambda: len(guard.records) == 2)
    attempt_spans = [span for span in flush_spans(guard, collector) if span.proto.kind == SPAN_KIND_CLIENT]

    finish_reasons = [span.attributes["gen_ai.response.finish_reasons"] for span in attempt_spans]
    assert finish_reasons == [["error"], ["error"], ["aborted"], ["interrupted"]]


def test_standard_variables_and_the_callers_sampling_flag_apply(start_traced_proxy, collector):
    guard = start_traced_proxy(OTEL_SERVICE_NAME="edge", OTEL_EXPORTER_OTLP_HEADERS="x-team=search")
    guard.post_completion(headers={"traceparent": f"00-{TRACE_ID}-{CALLER_SPAN_ID}-00"})
    guard.post_completion("fim", headers={"traceparent": "nonsense"})
    guard.send_request("GET", "/models")
    spans = flush_spans(guard, collector)
    [(path, headers)] = collector.requests

    assert [span.proto.name for span in spans] == [
        "text_completion deepseek-flash",
        "finish-guard fim",
        "upstream",
        "finish-guard passthrough",
    ]
    assert path == "/v1/traces"
    assert headers["x-team"] == "search"
    assert spans[0].resource["service.name"] == "edge"


def test_unresponsive_collector_blocks_no_request(start_traced_proxy, collector):
    collector.can_respond.clear()
    guard = start_traced_proxy(OTEL_BSP_SCHEDULE_DELAY="1", OTEL_EXPORTER_OTLP_TIMEOUT="600")
    guard.post_completion()
    wait_until(lambda: collector.bodies)

    assert {guard.post_completion().outcome for _ in range(10)} == {"ok"}
    assert len(collector.bodies) == 1
    collector.can_respond.set()
    wait_until(lambda: len(collector.spans) == 22)


@pytest.mark.parametrize(
    "environment",
    [
        pytest.param({}, id="no_variables"),
        pytest.param({"OTEL_SERVICE_NAME": "edge", "OTEL_EXPORTER_OTLP_ENDPOINT": " "}, id="blank_endpoint"),
        pytest.param(LOOPBACK_ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"}, id="sdk_disabled"),
        pytest.param(LOOPBACK_ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, id="exporter_none"),
    ],
)
def test_tracing_is_off_unless_enabled(environment):
    assert create_trace_sink(environment, {}) is None


@pytest.mark.parametrize(
    ("name", "value", "expected_message"),
    [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "OTEL_EXPORTER_OTLP_PROTOCOL should be http/protobuf"),
        ("OTEL_TRACES_EXPORTER", "zipkin", "OTEL_TRACES_EXPORTER should be otlp or none"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "127.0.0.1:4318", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT should be a URL"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "variable has an invalid value"),
    ],
    ids=["protocol", "exporter", "endpoint", "queue_size"],
)
def test_unsupported_variable_value_prevents_startup(start_traced_proxy, name, value, expected_message):
    with pytest.raises(SettingsError, match=expected_message):
        start_traced_proxy(**{name: value})


@pytest.mark.slow
def test_missing_otel_extra_is_a_one_line_error_only_when_tracing_is_enabled(collector):
    program = """
import os, sys
sys.modules["opentelemetry.sdk"] = sys.modules["opentelemetry.exporter"] = None
from finish_guard.cli.main import main
try:
    main()
except SystemExit as exception:
    assert not exception.code
os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = os.environ["COLLECTOR"]
main()
"""
    environment = process.build_clean_environment(COLLECTOR=collector.url)
    result = subprocess.run([sys.executable, "-c", program, "check"], env=environment, capture_output=True, text=True)
    [line] = result.stderr.splitlines()

    assert result.returncode == 2
    assert result.stdout.count("[reporting]") == 1
    assert line.startswith("finish-guard: OTEL_EXPORTER_OTLP_ENDPOINT enables tracing, which needs the otel extra")
