import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from finish_guard.forwarding.resource_limiter import ResourceLimiter
from finish_guard.models.records import AttemptRecord, RequestRecord
from finish_guard.observability.metrics import MAX_CLIENT_LABELS, MAX_MODEL_LABELS, MetricsSink
from finish_guard.server import listener
from finish_guard.simulator import mock_completion, mock_http_error
from tests.harness import DIALECT_PATHS, wait_until
from tests.observability.observers import (
    HOSTILE_TEXT,
    MONITORING_DIRECTORY,
    MetricsSnapshot,
    load_dashboard_queries,
    send_queued_request,
)


def test_requests_are_counted_by_verdict_and_attempts_by_status_error_and_finish_reason(guard):
    for scenario in ("ok", "http_503,drop,ok", "length", "content_filter", "http_402"):
        guard.post_completion(scenario=scenario)
    guard.send_request("GET", "/models")
    snapshot = MetricsSnapshot(guard)

    assert snapshot.sum_by_labels("requests_total", "dialect", "verdict") == {
        "chat complete": 2,
        "chat output_truncated": 1,
        "chat content_filter": 1,
        "chat http_error": 1,
        "none unchecked": 1,
    }
    assert snapshot.sum_by_labels("attempts_total", "status", "transport_error", "finish_reason") == {
        "200 none stop": 2,
        "503 none none": 1,
        "200 dropped none": 1,
        "200 none length": 1,
        "200 none content_filter": 1,
        "402 none none": 1,
        "200 none none": 1,
    }
    assert snapshot.sum_samples("attempt_verdicts_total", verdict="incomplete_response") == 1
    assert snapshot.sum_by_labels("recoveries_total", "step") == {"retry": 1}
    assert snapshot.sum_by_labels("truncations_total", "cause") == {"default_cap": 1}


def test_every_cause_is_counted_and_only_limits_count_as_truncations():
    metrics = MetricsSink(ResourceLimiter(1, 1), ["primary"], set, dict)
    for verdict, cause in [("output_truncated", "context"), ("invalid_json", "not_json"), ("repetition", "repetition")]:
        metrics.on_attempt_end(RequestRecord("id"), AttemptRecord(1, "first", "primary", verdict=verdict, cause=cause))
    counted_causes = re.findall(r'finish_guard_(\w+)_total{cause="(\w+)"} 1', metrics.render_exposition().decode())

    assert sorted(counted_causes) == [
        ("causes", "context"),
        ("causes", "not_json"),
        ("causes", "repetition"),
        ("truncations", "context"),
    ]
    assert b"_created" not in metrics.render_exposition()


def test_exhausted_retry_budget_is_counted(start_proxy):
    guard = start_proxy(retry={"budget_ratio": 0, "budget_per_second": 0})
    guard.post_completion(scenario="busy")

    assert MetricsSnapshot(guard).sum_by_labels("gave_up_total", "because") == {"budget": 1}


@pytest.mark.parametrize(
    ("profile", "scenario", "fates"),
    [
        (None, "ok", ["delivered"]),
        (None, "length", ["discarded"]),
        (None, "aborted,ok", ["discarded", "delivered"]),
        ("regenerate", "length,ok", ["discarded", "delivered"]),
        ("continue", "length,ok", ["joined", "delivered"]),
        ("continue", "length,content_filter", ["discarded", "discarded"]),
        ("continue", "length,length_reasoning", ["discarded", "discarded"]),
    ],
    ids=["success", "truncated", "retried", "regenerated", "continued", "filtered_continuation", "empty_continuation"],
)
def test_every_token_has_one_fate(guard, profile, scenario, fates):
    guard.post_completion(profile=profile, scenario=scenario, token_limit=100)
    expected = Counter()
    for attempt, fate in zip(guard.last_record.attempts, fates, strict=True):
        expected[fate] += attempt.billed_tokens
    snapshot = MetricsSnapshot(guard)

    if "joined" in fates:
        expected["resent"] = guard.last_record.attempts[-1].token_usage.prompt
        expected["delivered"] -= expected["resent"]
    assert snapshot.sum_by_labels("tokens_total", "fate") == expected
    assert snapshot.sum_samples("tokens_total", fate="discarded") == guard.last_record.discarded_tokens


def test_monitor_mode_counts_the_verdict_and_discards_no_tokens(start_proxy):
    guard = start_proxy(policy={"enforce": False})
    assert guard.post_completion(scenario="length").status == 200
    snapshot = MetricsSnapshot(guard)

    assert snapshot.sum_by_labels("requests_total", "verdict", "enforced") == {"output_truncated false": 1}
    assert set(snapshot.sum_by_labels("tokens_total", "fate")) == {"delivered"}


def test_histograms_contain_the_recorded_durations(guard):
    guard.post_completion(stream=True)
    record = guard.last_record
    snapshot = MetricsSnapshot(guard)

    for name, seconds in [
        ("request_duration_seconds", record.seconds),
        ("first_output_seconds", record.attempts[0].first_output_seconds),
    ]:
        bounds = [sample.labels["le"] for sample in snapshot.samples if sample.name == f"finish_guard_{name}_bucket"]
        assert snapshot.sum_by_labels(f"{name}_bucket", "le") == {
            bound: 1 for bound in bounds if float(bound) >= seconds
        }
        assert snapshot.sum_samples(f"{name}_count") == 1
        assert snapshot.sum_samples(f"{name}_sum") == pytest.approx(seconds)


def test_gauges_include_a_request_in_progress(guard):
    with ThreadPoolExecutor() as pool:
        pool.submit(guard.post_completion, scenario="stall", prompt="x" * 5000)
        try:
            wait_until(lambda: MetricsSnapshot(guard).sum_samples("held_bytes") > 5000)
            assert MetricsSnapshot(guard).sum_samples("requests_in_flight") == 1
        finally:
            guard.server.should_exit = True
    assert guard.last_record.verdict == "shutting_down"


def test_label_cardinality_is_bounded(deepseek, guard):
    def send_unique_labels(numbers):
        for number in numbers:
            deepseek.enqueue_responses(
                mock_completion("Hi", finish_reason=f"reason-{number}"),
                mock_http_error(450 + number % 40),
                mock_http_error(404),
            )
            guard.post_completion(model=f"model-{number}")
            guard.post_completion(model=f"typo-{number}")
            guard.send_request("GET", f"/path-{number}")
        return MetricsSnapshot(guard)

    before = send_unique_labels(range(MAX_MODEL_LABELS + 1))
    after = send_unique_labels(range(100, 110))

    assert len(after.samples) == len(before.samples)
    assert set(after.sum_by_labels("requests_total", "model")) == {
        "none",
        "other",
        *(f"model-{number}" for number in range(MAX_MODEL_LABELS)),
    }
    assert set(after.sum_by_labels("attempts_total", "status", "finish_reason")) == {
        "200 other",
        "4xx none",
        "404 none",
    }


def test_model_name_is_escaped_in_the_exposition(guard):
    guard.post_completion(model=HOSTILE_TEXT)
    guard.post_completion(model='a"} 1 \\ 模型')

    assert MetricsSnapshot(guard).sum_by_labels("requests_total", "model") == {"other": 1, 'a"} 1 \\ 模型': 1}


@pytest.mark.parametrize("dialect", DIALECT_PATHS)
def test_finish_reasons_of_each_dialect_are_label_values(guard, dialect):
    for scenario in ("ok", "length", "content_filter", "aborted", "busy"):
        guard.post_completion(dialect, scenario=scenario)
    guard.post_completion(dialect, tools=dialect != "fim")

    label_values = set(MetricsSnapshot(guard).sum_by_labels("attempts_total", "finish_reason"))
    assert label_values == {attempt.finish_reason or "none" for record in guard.records for attempt in record.attempts}


def test_two_proxies_in_one_process_have_separate_counters(start_proxy):
    busy = start_proxy()
    idle = start_proxy()
    busy.post_completion()

    assert MetricsSnapshot(busy).sum_samples("requests_total") == 1
    assert MetricsSnapshot(idle).sum_samples("requests_total") == 0


@pytest.mark.parametrize(
    ("disabled", "enabled"), [("metrics", "status"), ("status", "metrics")], ids=["metrics", "status"]
)
def test_each_report_can_be_disabled(deepseek, start_proxy, disabled, enabled):
    guard = start_proxy(reporting={disabled: False})

    assert guard.send_request("GET", f"/{disabled}").status == 404
    assert guard.send_request("GET", f"/{enabled}").status == 200
    assert not deepseek.requests


def test_reporting_port_serves_reports_and_forwards_no_request(deepseek, start_proxy):
    guard = start_proxy(reporting={"port": 0})
    reporting_url = listener.get_listener_url(guard.listeners[1])

    for path in ("/metrics", "/status"):
        assert guard.send_request("GET", path).status == 404
        assert guard.client.get(reporting_url + path).status_code == 200
    assert guard.client.post(reporting_url + DIALECT_PATHS["chat"], json={}).status_code == 404
    assert not deepseek.requests


def test_dashboard_and_alerts_use_only_exported_names_labels_and_values(deepseek, guard):
    send_queued_request(deepseek, guard)
    guard.post_completion(scenario="length", stream=True)
    exported = {}
    for sample in MetricsSnapshot(guard).samples:
        for label, value in sample.labels.items():
            exported.setdefault(sample.name, {}).setdefault(label, set()).add(value)
        exported.setdefault(sample.name, {})
    verdicts = exported["finish_guard_attempt_verdicts_total"]["verdict"]
    rules = yaml.safe_load((MONITORING_DIRECTORY / "alerts.yml").read_text())["groups"][0]["rules"]

    for query in (entry["expr"] for entry in load_dashboard_queries() + rules):
        names = re.findall(r"finish_guard_\w+", query)
        assert set(names) <= set(exported), query
        assert set("|".join(re.findall(r'verdict[=!~]+"(.*?)"', query)).split("|")) - {""} <= verdicts, query
        used_labels = re.findall(r'(\w+)[=!~]+"', query) + re.findall(
            r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))
        )
        for name in names:
            assert set(used_labels) - {"job"} <= set(exported[name]), query


def test_client_labels_are_bounded_except_for_configured_clients():
    metrics = MetricsSink(ResourceLimiter(1, 1), ["primary"], lambda: {"keyed"}, dict)
    completed_attempts = [AttemptRecord(1, "first", "primary", finish_reason="stop")]
    for name in ("never-answered", *(f"app-{number}" for number in range(MAX_CLIENT_LABELS + 5)), "keyed"):
        metrics.on_request_end(
            RequestRecord("id", client=name, attempts=completed_attempts if name.startswith("app") else [])
        )
    labels = set(re.findall(r'requests_total{client="(.+?)"', metrics.render_exposition().decode()))

    assert labels == {f"app-{number}" for number in range(MAX_CLIENT_LABELS)} | {"keyed", "other"}


def test_further_attempts_are_counted_by_whether_they_passed(guard):
    for scenario in ("bad_json,ok", "bad_json,ok", "bad_json*2"):
        guard.post_completion(scenario=scenario, json_mode=True)

    assert guard.last_record.attempts[1].step == "correct"
    assert MetricsSnapshot(guard).sum_by_labels("further_attempts_total", "step", "passed") == {
        "correct true": 2,
        "correct false": 1,
    }


def test_queue_time_rate_limits_resends_and_adaptations_are_counted(deepseek, guard):
    record = send_queued_request(deepseek, guard)
    snapshot = MetricsSnapshot(guard)

    assert record.queue_seconds > 0
    assert snapshot.sum_samples("queue_seconds_sum") == pytest.approx(record.queue_seconds)
    assert snapshot.sum_samples("rate_limits_total") == 1
    assert snapshot.sum_samples("client_retries_total") == 1
    assert snapshot.sum_by_labels("adaptations_total", "adaptation") == {"developer_role": 1}
