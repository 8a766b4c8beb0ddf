"""Pins the names that users depend on. Adding a name passes; renaming or removing one fails."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from finish_guard.models.errors import ERROR_SPECS
from finish_guard.settings import Settings
from finish_guard.settings.profiles import BUILT_IN_PROFILES
from tests import process
from tests.harness import DIALECT_PATHS, build_request, wait_until

UPSTREAM_SETTINGS = """url api_key api_key_file ca_file client_cert client_key proxy require_done accept_reasons
    continuation"""
POLICY_SETTINGS = """enforce stream preamble hold length allow_length_up_to max_tokens_ceiling max_continuations draft
    resample tool_schemas skip_checks resume hand_over after_error attempts deadline outage_wait unusable_status"""
SETTINGS = {
    "server": """host port root_path max_request_bytes max_upload_bytes max_response_bytes max_held_bytes max_in_flight
        keep_alive lame_duck drain tls_cert tls_key""",
    "upstream": UPSTREAM_SETTINGS,
    "fallbacks": f"{UPSTREAM_SETTINGS} name models dialects paths",
    "auth": "client_keys trust_network open_paths origins profiles",
    "auth.client_keys": "key profile",
    "timeouts": "connect stall queue non_stream hold_stream_headers hold_json_headers heartbeat client",
    "retry": "attempts backoff max_backoff deadline budget_ratio budget_per_second skip_after skip_for",
    "policy": POLICY_SETTINGS,
    "profiles": POLICY_SETTINGS,
    "statuses": "",
    "prices": "cache_hit cache_miss output reasoning",
    "reporting": "logs metrics status host port",
}

CHECK_CODES = "empty_output invalid_json schema_mismatch invalid_tool_call leaked_markup repetition"
COMPLETION_ERROR_CODES = f"""{CHECK_CODES} output_truncated content_filter insufficient_system_resource aborted
    upstream_error incomplete_response malformed_response unknown_finish_reason upstream_unreachable upstream_timeout
    response_too_large shutting_down check_failed"""
ERROR_CODES = f"""{COMPLETION_ERROR_CODES} overloaded internal_error invalid_request unknown_profile invalid_client_key
    path_not_open forbidden_origin request_timeout request_too_large"""
ERROR_FIELDS = "type code param message finish_reason attempts request_id usage cause draft upstream_message"
VIOLATION_CAUSES = """no_text blank_run not_json json_scalar response_schema no_call tool_choice call_id unknown_tool
    bad_arguments missing_arguments tool_schema call_in_text call_in_reasoning tool_markup control_token think_tag"""
TRUNCATION_CAUSES = "reasoning max_tokens default_cap server_cap context repetition unknown"
CAUSES = f"{VIOLATION_CAUSES} {TRUNCATION_CAUSES} cut_call started_over inconsistent too_few_choices misfit"
DIALECT_NAMES = "chat fim messages responses"
RETRY_STEPS = "retry resample correct rescue regenerate continue resume"

SETTING_VALUES = {
    "upstream.continuation": "prefix prefill follow_up",
    "fallbacks.dialects": DIALECT_NAMES,
    "policy.stream": "auto live buffered",
    "policy.length": "reject allow regenerate continue",
    "policy.tool_schemas": "strict all off",
    "policy.skip_checks": f"{CHECK_CODES} {VIOLATION_CAUSES}",
    "policy.hand_over": """unknown_tool missing_arguments bad_arguments broken_arguments empty_after_tool empty_output
        invalid_json cut_text cut_call full_context""",
    "policy.after_error": "abort close",
    "reporting.logs": "auto json text off",
}
PROFILES = """chat batch agent buffered live allow-length draft regenerate continue resume claude-code codex opencode
    qwen-code pi aider"""

RESPONSE_HEADERS = """x-request-id x-should-retry x-finish-guard-verdict x-finish-guard-attempts x-finish-guard-recovery
    x-finish-guard-discarded-tokens"""
VERDICT_HEADER_VALUES = "complete allowed unchecked pending output_truncated"

COMMON_LOG_FIELDS = """time level event verdict request_id client dialect model stream json tools cause carries_on
    attempt upstream upstream_status transport_error finish_reason response_id response_model ds_trace_id
    upstream_request_id system_fingerprint attempt_seconds first_output_seconds prompt_tokens completion_tokens
    reasoning_tokens cache_hit_tokens cache_miss_tokens"""
LOG_FIELDS = {
    "attempt": f"{COMMON_LOG_FIELDS} next_step joined",
    "request": f"""{COMMON_LOG_FIELDS} status seconds gave_up enforced profiles would_have would_step recovery
        discarded_tokens attempt_verdict attempt_cause handed_over""",
}
# The metrics label every verdict, cause, step and stop reason, so LABEL_VALUES pins the rest of those.
LOG_VALUES = {
    "level": "info warning",
    "dialect": DIALECT_NAMES,
    "verdict": "complete allowed unchecked http_error output_truncated",
    "upstream": "primary",
    "transport_error": "dropped timeout",
    "next_step": "retry correct continue",
    "gave_up": "not_retryable attempts resamples",
    "would_have": "tried_again refused handed_over",
}

METRIC_LABELS = {
    "requests_total": "client dialect model verdict enforced",
    "attempts_total": "upstream status transport_error finish_reason",
    "attempt_verdicts_total": "upstream stream verdict",
    "recoveries_total": "step",
    "further_attempts_total": "step passed",
    "gave_up_total": "because",
    "causes_total": "cause",
    "truncations_total": "cause",
    "tokens_total": "client model kind fate",
    "request_duration_seconds_bucket": "dialect stream le",
    "first_output_seconds_bucket": "upstream le",
    "requests_in_flight": "",
    "held_bytes": "",
    "max_held_bytes": "",
    "build_info": "version",
}
LABEL_VALUES = {
    "attempt_verdicts_total.verdict": f"complete allowed unchecked http_error client_left {COMPLETION_ERROR_CODES}",
    "recoveries_total.step": RETRY_STEPS,
    "further_attempts_total.step": RETRY_STEPS,
    "gave_up_total.because": """not_retryable output_sent attempts resamples deadline budget outage header_hold context
        repetition ceiling continuations not_enforced""",
    "causes_total.cause": CAUSES,
    "truncations_total.cause": TRUNCATION_CAUSES,
    "tokens_total.kind": "cache_hit cache_miss reasoning output",
    "tokens_total.fate": "delivered joined resent discarded",
}
ALERTS = """FinishGuardTruncationRose FinishGuardFilteringRose FinishGuardInterruptionsRose
    FinishGuardStreamsWithNoEnding FinishGuardUnknownFinishReason FinishGuardRetryBudgetSpent
    FinishGuardMemoryNearlyFull"""

GROUP_KEYS = "calls outcomes spent wasted enforcing corrections faults"
COST_KEYS = "tokens money unpriced_tokens"
REPORT_KEYS = {
    "report": "from to skipped_lines dropped_lines unfinished_calls inferred_calls total apps",
    "report.apps": f"name at_risk change {GROUP_KEYS}",
    "report.total": GROUP_KEYS,
    "report.total.outcomes": """passed unchecked recovered allowed would_hand_over would_retry would_refuse refused
        failed abandoned turned_away""",
    "report.total.spent": COST_KEYS,
    "report.total.wasted": COST_KEYS,
    "report.total.enforcing": "further_attempts extra",
    "report.total.corrections": "tried worked",
    "report.total.faults": "code detail times outcomes wasted advice",
}

COMMAND_FLAGS = {
    "serve": "--config --upstream --host --port",
    "run": "--config --upstream --profile --model --log",
    "demo": "--watch --port",
    "simulate": "--host --port --concurrency-limit --hide-limit",
    "check": "--config --upstream --host --port --live --model",
    "report": "--config --json",
}

PROXY_CONFIG = """
reporting.logs = "json"
retry.backoff = 0
timeouts.stall = 1
profiles.monitor.enforce = false
profiles.single-attempt.attempts = 1
profiles.no-resample.resample = 0
"""
# A dialect, a simulator scenario, a profile and request options. Together they produce every pinned name.
TRAFFIC = [
    *((dialect, "ok", "", {}) for dialect in DIALECT_PATHS),
    ("chat", "ok", "", {"stream": True}),
    ("chat", "ok", "", {"prompt": "A prompt that is long enough for a cache hit. " * 20}),
    ("chat", "length", "draft", {}),
    ("chat", "length,ok", "continue", {"max_tokens": 256}),
    ("chat", "unknown_tool", "", {"tools": True}),
    ("chat", "drop,ok", "", {}),
    ("chat", "error", "single-attempt", {}),
    ("chat", "http_402", "", {}),
    ("chat", "stall", "single-attempt,buffered", {"stream": True}),
    ("chat", "busy", "monitor", {}),
    ("chat", "content_filter", "monitor", {}),
    ("chat", "unknown_tool", "monitor,no-resample", {"tools": True}),
]


@dataclass
class ProxyOutput:
    responses: list
    log_file: Path
    metric_samples: list

    @property
    def log_lines(self):
        return [json.loads(line) for line in self.log_file.read_text().splitlines()]


@pytest.fixture(scope="module")
def proxy_output(tmp_path_factory):
    """The responses, logs and metrics of a real proxy process that served `TRAFFIC`."""
    directory = tmp_path_factory.mktemp("public_names")
    config_file = directory / "config.toml"
    config_file.write_text(PROXY_CONFIG)
    log_file = directory / "proxy.log"
    with (
        log_file.open("w") as log_stream,
        process.start_cli("simulate", "--port", 0) as simulator_process,
        process.start_proxy_process(simulator_process.url, "--config", config_file, stderr=log_stream) as proxy_process,
        httpx.Client(base_url=proxy_process.url, trust_env=False, timeout=30) as http_client,
    ):
        responses = []
        for dialect, scenario, profile, options in TRAFFIC:
            headers = {"x-simulate": scenario, "x-finish-guard-profile": profile}
            responses.append(
                http_client.post(DIALECT_PATHS[dialect], json=build_request(dialect, **options), headers=headers)
            )
        responses.append(http_client.get("/v1/models"))
        wait_until(lambda: log_file.read_text().count('"event":"request"') == len(responses))
        families = text_string_to_metric_families(http_client.get("/metrics").text)
    return ProxyOutput(responses, log_file, [sample for family in families for sample in family.samples])


def assert_names_exist(expected_names, actual_names):
    """`expected_names` is a whitespace-separated string."""
    assert set(expected_names.split()) - set(actual_names) == set()


def get_setting_schema(dotted_name):
    """The JSON Schema of a setting. For a list or a table of named entries, that of one entry."""
    root_schema = Settings.model_json_schema()
    schema = root_schema
    for name in dotted_name.split("."):
        schema = schema["properties"][name]
        entry_schemas = [schema.get("items"), schema.get("additionalProperties")]
        entry_schemas += schema.get("patternProperties", {}).values()
        schema = next(filter(None, entry_schemas), schema)
        if "$ref" in schema:
            schema = root_schema["$defs"][schema["$ref"].removeprefix("#/$defs/")]
    return schema


@pytest.mark.parametrize("section", SETTINGS)
def test_settings_keep_their_names(section):
    assert_names_exist(SETTINGS[section], get_setting_schema(section).get("properties", ()))


@pytest.mark.parametrize("setting", SETTING_VALUES)
def test_settings_keep_their_enumerated_values(setting):
    assert_names_exist(SETTING_VALUES[setting], get_setting_schema(setting)["enum"])


def test_profiles_keep_their_names():
    assert_names_exist(PROFILES, BUILT_IN_PROFILES)


def test_errors_keep_their_codes():
    assert_names_exist(ERROR_CODES, ERROR_SPECS)


def test_error_objects_keep_their_fields(proxy_output):
    error_objects = [response.json()["error"] for response in proxy_output.responses if response.is_error]
    assert_names_exist(ERROR_FIELDS, {name for error_object in error_objects for name in error_object})


def test_response_headers_keep_their_names(proxy_output):
    assert_names_exist(RESPONSE_HEADERS, {name for response in proxy_output.responses for name in response.headers})


def test_verdict_header_keeps_its_values(proxy_output):
    verdicts = {response.headers["x-finish-guard-verdict"] for response in proxy_output.responses}
    assert_names_exist(VERDICT_HEADER_VALUES, verdicts)


@pytest.mark.parametrize("event_name", LOG_FIELDS)
def test_log_lines_keep_their_fields(proxy_output, event_name):
    field_names = {name for line in proxy_output.log_lines if line["event"] == event_name for name in line}
    assert_names_exist(LOG_FIELDS[event_name], field_names)


@pytest.mark.parametrize("field_name", LOG_VALUES)
def test_log_fields_keep_their_enumerated_values(proxy_output, field_name):
    assert_names_exist(LOG_VALUES[field_name], {line.get(field_name) for line in proxy_output.log_lines})


def get_label_sets(proxy_output, metric_name):
    return [sample.labels for sample in proxy_output.metric_samples if sample.name == f"finish_guard_{metric_name}"]


@pytest.mark.parametrize("metric_name", METRIC_LABELS)
def test_metrics_keep_their_names_and_labels(proxy_output, metric_name):
    label_sets = get_label_sets(proxy_output, metric_name)
    assert label_sets
    assert_names_exist(METRIC_LABELS[metric_name], label_sets[0])


@pytest.mark.parametrize("dotted_label", LABEL_VALUES)
def test_metric_labels_keep_their_enumerated_values(proxy_output, dotted_label):
    metric_name, label_name = dotted_label.split(".")
    label_values = {labels[label_name] for labels in get_label_sets(proxy_output, metric_name)}
    assert_names_exist(LABEL_VALUES[dotted_label], label_values)


def test_alerts_keep_their_names():
    rules_file = Path(__file__).parents[1] / "docker/monitoring/alerts.yml"
    assert_names_exist(ALERTS, re.findall(r"- alert: (\w+)", rules_file.read_text()))


@pytest.fixture(scope="module")
def json_report(proxy_output):
    return json.loads(process.run_cli("report", "--json", proxy_output.log_file).stdout)


@pytest.mark.parametrize("dotted_key", REPORT_KEYS)
def test_json_report_keeps_its_keys(json_report, dotted_key):
    json_value = {"report": json_report}
    for key in dotted_key.split("."):
        json_value = json_value[key]
        if isinstance(json_value, list):
            json_value = json_value[0]
    assert_names_exist(REPORT_KEYS[dotted_key], json_value)


@pytest.mark.parametrize("command_name", COMMAND_FLAGS)
def test_commands_keep_their_names_and_flags(command_name):
    result = process.run_cli(command_name, "--help")
    assert result.returncode == 0, result.stderr
    assert_names_exist(COMMAND_FLAGS[command_name], re.findall(r"(?m)^  (--[\w-]+)", result.stdout))
