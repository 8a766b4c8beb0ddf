"""`finish-guard report`, on logs that real proxies wrote."""

import gzip
import json
import subprocess
import tracemalloc
from contextlib import suppress
from pathlib import Path

import openai
import pytest

from finish_guard.cli.report import inputs, print_report
from finish_guard.models.records import RequestRecord
from finish_guard.observability import log_reader
from finish_guard.observability.logs import AccessLogSink
from finish_guard.observability.summary.counts import LabelLimiter, RequestCounts
from finish_guard.observability.summary.usage_report import UsageReport
from finish_guard.settings import Settings
from finish_guard.settings.model import Price
from tests import process
from tests.harness import build_request, wait_until
from tests.observability.observers import HOSTILE_TEXT

# Each log was written by that release, in front of its own simulator.
RELEASE_LOGS = {path.stem: path for path in (Path(__file__).parents[1] / "observability" / "logs").glob("*.jsonl")}
SAMPLE_LOG = RELEASE_LOGS["0.1.0"]
SETTINGS = Settings(prices={"deepseek-flash": Price(cache_hit=100, cache_miss=1000, output=2000)})


@pytest.fixture
def write_log(tmp_path):
    def write_records(records, name="log"):
        with (tmp_path / name).open("wb") as file:
            sink = AccessLogSink(file.fileno(), use_text_format=False)
            for record in records:
                for attempt in record.attempts:
                    sink.on_attempt_end(record, attempt)
                sink.on_request_end(record)
            sink.close()
        return tmp_path / name

    return write_records


@pytest.fixture
def get_json_report(capsys):
    def get_report(*files):
        assert print_report(list(map(str, files)), SETTINGS, as_json=True) == 0
        report = json.loads(capsys.readouterr().out)
        return report | {"apps": {app["name"]: app for app in report["apps"]}}

    return get_report


def get_records(proxy):
    assert proxy.last_record  # This waits for the last request to be recorded.
    return proxy.records


def build_app_header(name):
    return {"x-finish-guard-client": name}


def get_outcomes(group):
    return {name: count for name, count in group["outcomes"].items() if count}


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_monitor_only_logs_show_the_apps_at_risk_and_their_changes(start_proxy, write_log, tmp_path):
    replicas = [start_proxy(policy={"enforce": False}) for _ in range(2)]
    for proxy in replicas:
        for name in ("healthy", "digest", "support", "flaky") * 5:
            proxy.post_completion(headers=build_app_header(name))
        for _ in range(3):
            proxy.post_completion(scenario="length", token_limit=1000, headers=build_app_header("digest"))
        proxy.post_completion(scenario="aborted", stream=True, headers=build_app_header("support"))
        proxy.post_completion(scenario="empty", headers=build_app_header("flaky"))
    config_file = tmp_path / "config.toml"
    config_file.write_text("server.port = 9000\nprices.deepseek-flash = {cache_hit = 1, cache_miss = 9, output = 20}")
    logs = [write_log(get_records(proxy), f"log-{index}") for index, proxy in enumerate(replicas)]
    result = process.run_cli("report", "--config", config_file, *logs)
    total, digest, support, flaky, healthy, *_, notes = result.stdout.split("\n\n")

    assert result.returncode == 0
    assert result.stderr == ""
    assert total.startswith("50 requests from 4 apps")
    assert "enforcing  would reject 8 requests and retry 2 requests, for about" in total
    assert "at risk    digest, support" in total
    assert "apps are listed by wasted money" in total
    assert "lost       6 of 16 requests" in digest
    assert "advice     Raise max_tokens to 65,536" in digest
    assert "  http://127.0.0.1:9000/p/chat/v1\n" in support
    assert "  enforce = true\n" in support
    assert "2 × empty_output" in flaky
    assert "2 would be retried" in flaky
    assert "costing" in flaky
    assert healthy.startswith("Apps with no error\n  healthy  10 requests")
    assert "DeepSeek charges double" in notes


def test_app_whose_requests_mostly_need_a_retry_is_at_risk(start_proxy, write_log, get_json_report):
    proxy = start_proxy(policy={"enforce": False})
    for _ in range(4):
        proxy.post_completion(scenario="bad_json", json_mode=True, headers=build_app_header("tagger"))
    app = get_json_report(write_log(get_records(proxy)))["apps"]["tagger"]

    assert app["at_risk"] is True
    assert app["enforcing"] == {"further_attempts": 4, "extra": app["spent"]}


def test_report_counts_successful_corrections(guard, write_log, get_json_report):
    for scenario in ("bad_json,ok", "bad_json,ok", "bad_json*2"):
        guard.post_completion(scenario=scenario, json_mode=True)

    assert get_json_report(write_log(get_records(guard)))["total"]["corrections"] == {"tried": 3, "worked": 2}


def test_sdk_resends_are_counted_separately_from_requests(start_proxy, write_log, get_json_report):
    proxy = start_proxy(retry={"attempts": 1})
    http_client = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="dummy", http_client=http_client) as client:
        for scenario in ("ok", "http_400", "content_filter", "http_503,ok", "http_500"):
            with suppress(openai.APIError):
                client.chat.completions.create(**build_request(), extra_headers={"x-simulate": scenario})
    wait_until(lambda: len(proxy.records) == 8)
    total = get_json_report(write_log(proxy.records))["total"]

    assert total["calls"] == 5
    assert total["resends"] == 3
    assert get_outcomes(total) == {"passed": 2, "refused": 1, "failed": 2}


def test_report_shows_queueing_and_adaptations(write_log, get_json_report, capsys):
    record = RequestRecord("a", client="bulk", dialect="chat", verdict="complete", status=200, seconds=40)
    record.queue_seconds = 30
    record.rate_limit_count = 2
    record.adaptations = ("json_schema", "developer_role")
    log = write_log([record, record])
    app = get_json_report(log)["apps"]["bulk"]
    print_report([str(log)], SETTINGS, as_json=False)
    text = " ".join(capsys.readouterr().out.split())

    assert app["queueing"] == {"calls": 2, "seconds": 60, "rate_limits": 4}
    assert app["adaptations"] == {"json_schema": 2, "developer_role": 2}
    assert "The concurrency limit delayed 2 requests. The wait in the queue was 30.0 s on average, or 75.0%" in text
    assert "a low one lowers DeepSeek's limit" in text
    assert "2 × developer_role: the developer role was sent as system." in text


def test_log_yields_the_same_counts_as_the_records(start_proxy, write_log):
    proxy = start_proxy(profiles={"trial": {"enforce": False}, "lenient": {"hand_over": ["unknown_tool"]}})
    for scenario, profile, options in [
        ("ok", None, {}),
        ("busy,aborted,ok", None, {}),
        ("length,length,ok", "continue", {"token_limit": 8}),
        ("length,length_reasoning,ok", "continue", {"token_limit": 256}),
        ("length,http_402", "regenerate", {"token_limit": 256}),
        ("length,empty*2", "regenerate", {"token_limit": 256}),
        ("aborted,ok", "resume", {"stream": True}),
        ("bad_json,ok", None, {"json_mode": True}),
        ("unknown_tool", "lenient", {"tools": True}),
        ("unknown_tool,http_402", "lenient", {"tools": True}),
        ("length", "allow-length", {}),
        ("length", "agent", {"token_limit": 8}),
        ("empty", "trial", {}),
        ("http_503", "trial", {}),
        ("drop", "trial", {"stream": True}),
        ("ok", "no-such-profile", {}),
    ]:
        proxy.post_completion(scenario=scenario, profile=profile, headers=build_app_header(scenario), **options)
    proxy.send_request("GET", "/nowhere")
    records = get_records(proxy)
    lines = write_log(records).read_bytes().splitlines()

    def count_records(records):
        counts = RequestCounts()
        labels = LabelLimiter(max_apps=100, max_models=100)
        for record in filter(None, records):
            counts.record_request(record, labels)
        return counts

    assert count_records(map(log_reader.LogReader().parse_line, lines)) == count_records(records)
    billed_tokens = sum(attempt.billed_tokens for record in records for attempt in record.attempts)
    assert UsageReport(count_records(records), {}).spent.tokens == billed_tokens


@pytest.mark.parametrize(
    ("version", "allowed_outcomes", "inferred_calls"),
    [
        pytest.param("0.1.0", {}, 3, id="0.1.0"),
        pytest.param("0.2.0", {"allowed": 1}, 3, id="0.2.0"),
        pytest.param("0.3.0", {"allowed": 1}, 0, id="0.3.0"),
    ],
)
def test_report_reads_the_log_of_each_release(get_json_report, version, allowed_outcomes, inferred_calls):
    report = get_json_report(RELEASE_LOGS[version])
    apps = report["apps"]
    lines = read_json_lines(RELEASE_LOGS[version])
    [continued_line] = [line for line in lines if line.get("recovery") == "continue"]
    billed_tokens = sum(line.get(name) or 0 for line in lines for name in ("prompt_tokens", "completion_tokens"))
    discarded_tokens = sum(line.get("discarded_tokens", 0) for line in lines)

    assert get_outcomes(apps["batch"]) == {"recovered": 2, "refused": 1}
    assert get_outcomes(apps["trial"]) == {"passed": 1, "would_retry": 1, "would_refuse": 2}
    assert get_outcomes(apps["chat"]) == {"passed": 1, "recovered": 1, "refused": 1, "failed": 1} | allowed_outcomes
    assert apps["batch"]["change"].startswith("Raise max_tokens to 65,536")
    assert report["total"]["spent"]["tokens"] == billed_tokens
    assert report["total"]["wasted"]["tokens"] == discarded_tokens + continued_line["prompt_tokens"]
    assert report["total"]["wasted"]["unpriced_tokens"] == 0
    assert report["inferred_calls"] == inferred_calls


@pytest.mark.parametrize(
    "prefix",
    [
        pytest.param(b"[pod/guard-7d9/proxy] 2027-01-05T20:40:42.1Z ", id="kubectl"),
        pytest.param(b"guard-1  | ", id="compose"),
        pytest.param(b"\x1b[36mguard-2  | \x1b[0m", id="compose-with-color"),
    ],
)
def test_report_ignores_prefixes_and_counts_foreign_lines(get_json_report, tmp_path, prefix):
    foreign_lines = [
        b"nginx started",
        b'{"event": "request"}',
        b"[]",
        b"\xff\xfe{",
        b'{"a":' * 50_000,
        b'{"time":"2027',
        b'{"time":"0001-01-01T00:00:00+10:00","event":"request","request_id":"a","verdict":"complete"}',
    ]
    lines = foreign_lines + SAMPLE_LOG.read_bytes().splitlines()
    (tmp_path / "log").write_bytes(b"\r\n".join(prefix + line for line in lines))

    assert get_json_report(tmp_path / "log") == get_json_report(SAMPLE_LOG) | {"skipped_lines": len(foreign_lines)}


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")], ids=["compact", "spaced"])
def test_report_reads_the_docker_json_file_format(get_json_report, tmp_path, separators):
    lines = ["finish-guard 0.1.0 started\n", *SAMPLE_LOG.read_text().splitlines(keepends=True)]
    envelopes = [{"log": line, "stream": "stderr", "time": "2027-01-05T20:40:42.123456789Z"} for line in lines]
    (tmp_path / "log").write_text("\n".join(json.dumps(envelope, separators=separators) for envelope in envelopes))

    assert get_json_report(tmp_path / "log") == get_json_report(SAMPLE_LOG) | {"skipped_lines": 1}


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [[], ["-"]], ids=["no-argument", "dash"])
@pytest.mark.parametrize("encode", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_report_reads_standard_input(arguments, encode):
    command = [*process.COMMAND, "report", "--json", *arguments]
    result = subprocess.run(command, input=encode(SAMPLE_LOG.read_bytes()), capture_output=True, check=True)

    assert json.loads(result.stdout)["total"]["calls"] == 11


def test_request_that_spans_rotated_files_is_counted_as_recovered(get_json_report, tmp_path):
    lines = SAMPLE_LOG.read_bytes().splitlines(keepends=True)
    rotated_log = tmp_path / "log.1.gz"
    rotated_log.write_bytes(gzip.compress(b"".join(lines[:2])))
    current_log = tmp_path / "log"
    current_log.write_bytes(b"".join(lines[2:]))
    complete_report = get_json_report(rotated_log, current_log)
    current_total = get_json_report(current_log)["total"]

    assert complete_report == get_json_report(SAMPLE_LOG)
    assert get_json_report(rotated_log)["unfinished_calls"] == 1
    assert current_total["outcomes"]["recovered"] == 3
    assert current_total["wasted"]["tokens"] == complete_report["total"]["wasted"]["tokens"]


def test_requests_that_share_an_id_keep_their_own_attempts(get_json_report, tmp_path):
    attempt_line, request_line = SAMPLE_LOG.read_bytes().splitlines(keepends=True)[1:3]
    (tmp_path / "log").write_bytes(attempt_line * 2 + request_line * 2)
    [error] = get_json_report(tmp_path / "log")["total"]["faults"]

    assert error["times"] == 2
    assert error["outcomes"] == {"recovered": 2}


def test_truncated_gzip_file_is_reported_as_far_as_it_was_read(capsys, tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(SAMPLE_LOG.read_bytes())[:-8])

    assert print_report([str(tmp_path / "log.gz"), str(RELEASE_LOGS["0.2.0"])], SETTINGS, as_json=False) == 1
    output = capsys.readouterr()
    assert output.out.startswith("23 requests")
    assert "log.gz was read only in part" in output.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected_code", "expected_text"),
    [
        pytest.param("absent.log", 2, "cannot read absent.log", id="missing-file"),
        pytest.param(__file__, 1, "JSON", id="not-a-log"),
    ],
)
def test_invalid_input_gets_a_one_line_error(name, expected_code, expected_text):
    result = process.run_cli("report", name)

    assert result.returncode == expected_code
    assert result.stdout == ""
    assert result.stderr.count("\n") == 1
    assert expected_text in result.stderr


def test_control_characters_in_app_names_are_escaped(capsys, tmp_path):
    lines = [line | {"client": HOSTILE_TEXT + line["verdict"]} for line in read_json_lines(SAMPLE_LOG)]
    (tmp_path / "log").write_text("\n".join(map(json.dumps, lines)))
    print_report([str(tmp_path / "log")], SETTINGS, as_json=False)
    output = capsys.readouterr().out

    assert "<img src=x" in output
    assert all(line.isprintable() and not line.startswith("{") for line in output.split("\n"))


def test_slow_read_shows_progress(capsys, monkeypatch):
    monkeypatch.setattr(inputs, "monotonic", iter(range(0, 1000, 10)).__next__)
    print_report([str(SAMPLE_LOG)], SETTINGS, as_json=True)

    assert f"Read 14 lines, 100% of {SAMPLE_LOG}\n" in capsys.readouterr().err


@pytest.mark.slow
def test_memory_does_not_grow_with_the_line_count(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(log_reader, "MAX_UNFINISHED_REQUESTS", 50)
    sample = SAMPLE_LOG.read_text()
    unfinished_line = sample.splitlines(keepends=True)[1]

    def measure_peak_bytes(copy_count):
        with (tmp_path / "log").open("w") as file:
            for index in range(copy_count):
                file.write((sample + unfinished_line).replace("call-", f"call-{index}-"))
        tracemalloc.start()
        print_report([str(tmp_path / "log")], SETTINGS, as_json=True)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(100) * 1.1 > measure_peak_bytes(500)
