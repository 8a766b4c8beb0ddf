"""Runs the alert rules and the dashboard's queries in a real Prometheus."""

import json
import re
import subprocess
from pathlib import Path

from tests.harness import wait_until
from tests.observability.observers import (
    MONITORING_DIRECTORY,
    MetricsSnapshot,
    load_dashboard_queries,
    send_queued_request,
)

GRAFANA_VARIABLES = {"$job": "guard", "$__rate_interval": "1m", "$__range": "1m"}


def run_promtool(*arguments, **options):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def test_alert_rules_pass_their_unit_tests():
    run_promtool("check", "rules", MONITORING_DIRECTORY / "alerts.yml")
    run_promtool("test", "rules", Path(__file__).with_name("alerts_test.yml"))


def test_metrics_follow_the_prometheus_naming_rules(guard):
    guard.post_completion(scenario="busy,length", stream=True)
    run_promtool("check", "metrics", input=MetricsSnapshot(guard).text)


def test_every_panel_has_data_and_an_alert_fires(deepseek, start_proxy, tmp_path):
    guard = start_proxy(profiles={"trial": {"enforce": False}})
    config = tmp_path / "prometheus.yml"
    log = tmp_path / "log"
    scrape_config = {"job_name": "guard", "static_configs": [{"targets": [f"127.0.0.1:{guard.port}"]}]}
    intervals = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    rules = [str(MONITORING_DIRECTORY / "alerts.yml")]
    config.write_text(json.dumps({"global": intervals, "rule_files": rules, "scrape_configs": [scrape_config]}))
    options = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/data", "--web.listen-address=127.0.0.1:0"]

    def has_data(query):
        for name, value in GRAFANA_VARIABLES.items():
            query = query.replace(name, value)
        response = guard.client.get(f"http://{address}/api/v1/query", params={"query": query}).json()
        assert response["status"] == "success", (query, response)
        return any(float(series["value"][1]) > 0 or "rate(" not in query for series in response["data"]["result"])

    def poll_pending_queries():
        for scenario in ("ok", "busy,ok", "length", "unknown_reason"):
            guard.post_completion(scenario=scenario, stream=True)
        guard.post_completion(scenario="length", profile="trial")
        send_queued_request(deepseek, guard)
        pending_queries[:] = [query for query in pending_queries if not has_data(query)]
        return not pending_queries

    pending_queries = [target["expr"] for target in load_dashboard_queries()]
    pending_queries.append('ALERTS{alertname="FinishGuardUnknownFinishReason", alertstate="firing"}')
    pending_queries.append('ALERTS{alertname="FinishGuardTruncationRose", alertstate="pending"}')
    with log.open("wb") as stderr, subprocess.Popen(["prometheus", *options], stderr=stderr) as prometheus:
        try:
            wait_until(lambda: "ready to receive web requests" in log.read_text(), 60)
            address = re.search(r'"Listening on".* address=(127\.0\.0\.1:\d+)', log.read_text())[1]
            wait_until(poll_pending_queries, 60)
        finally:
            prometheus.kill()
            print("Without data:", *pending_queries, sep="\n")
