import json
import logging
import os
import pty
import re
import threading
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest

from finish_guard.models.records import Reporter, RequestRecord
from finish_guard.observability.formatters import TextFormatter
from finish_guard.observability.log_writer import MAX_QUEUED_LINES, BackgroundLogWriter
from finish_guard.observability.logs import AccessLogSink, RedactingLogHandler
from finish_guard.simulator import mock_http_error
from tests import process
from tests.observability.observers import HOSTILE_TEXT, RemoteProxy, send_queued_request


@contextmanager
def open_access_log(path, use_text_format=False):
    with path.open("wb") as file:
        logs = AccessLogSink(file.fileno(), use_text_format)
        yield logs
        logs.close()


@pytest.fixture
def log_record(tmp_path):
    """Returns a function that logs a record and returns the lines, which are parsed if they are JSON."""

    def write_record(record, use_text_format=False):
        with open_access_log(tmp_path / "log", use_text_format) as logs:
            for attempt in record.attempts:
                logs.on_attempt_end(record, attempt)
            logs.on_request_end(record)
        written = (tmp_path / "log").read_text().splitlines()
        return written if use_text_format else [json.loads(line) for line in written]

    return write_record


def test_successful_first_attempt_logs_one_line_with_every_field(start_proxy, log_record):
    guard = start_proxy(auth={"client_keys": {"billing": "key-1"}})
    response = guard.post_completion(stream=True, json_mode=True, headers={"authorization": "Bearer key-1"})
    [line] = log_record(guard.last_record)
    last_event = response.events[-1]
    usage = last_event["usage"]

    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+Z", line.pop("time"))
    assert 0 <= line.pop("first_output_seconds") <= line.pop("attempt_seconds") <= line.pop("seconds")
    assert line == {
        "level": "info",
        "event": "request",
        "verdict": "complete",
        "request_id": response.headers["x-request-id"],
        "client": "billing",
        "dialect": "chat",
        "model": "deepseek-flash",
        "stream": True,
        "json": True,
        "tools": False,
        "status": 200,
        "gave_up": None,
        "enforced": True,
        "profiles": "",
        "would_have": None,
        "would_step": None,
        "recovery": None,
        "discarded_tokens": 0,
        "adaptations": None,
        "client_retry_count": 0,
        "queue_seconds": 0,
        "rate_limit_count": 0,
        "disconnect_phase": None,
        "attempt": 1,
        "upstream": "primary",
        "upstream_status": 200,
        "transport_error": None,
        "finish_reason": "stop",
        "cause": None,
        "response_id": last_event["id"],
        "response_model": last_event["model"],
        "ds_trace_id": response.headers["x-ds-trace-id"],
        "upstream_request_id": None,
        "system_fingerprint": last_event["system_fingerprint"],
        "prompt_tokens": usage["prompt_tokens"],
        "completion_tokens": usage["completion_tokens"],
        "reasoning_tokens": usage["completion_tokens_details"]["reasoning_tokens"],
        "cache_hit_tokens": usage["prompt_cache_hit_tokens"],
        "cache_miss_tokens": usage["prompt_cache_miss_tokens"],
    }


def test_each_attempt_logs_one_line_and_the_last_has_the_stop_reason(guard, log_record):
    guard.post_completion(scenario="http_503,drop,aborted")
    field_names = ("event", "attempt", "upstream_status", "transport_error", "finish_reason", "next_step", "gave_up")

    assert [tuple(map(line.get, field_names)) for line in log_record(guard.last_record)] == [
        ("attempt", 1, 503, None, None, "retry", None),
        ("attempt", 2, 200, "dropped", None, "retry", None),
        ("request", 3, 200, None, "aborted", None, "attempts"),
    ]


def test_logged_cause_belongs_to_the_error_that_the_client_got(guard, log_record):
    response = guard.post_completion(scenario="length,http_402", profile="regenerate", token_limit=100)
    line = log_record(guard.last_record)[-1]

    assert line["verdict"] == response.error["code"]
    assert line["cause"] == "max_tokens"
    assert line["upstream_status"] == 402


@pytest.mark.parametrize("header", ["x-request-id", "request-id"])
def test_upstream_request_id_is_logged(deepseek, guard, log_record, header):
    deepseek.enqueue_responses(mock_http_error(400, headers={header: "req_theirs"}))
    guard.post_completion(headers={"x-request-id": "ours"})
    [line] = log_record(guard.last_record)

    assert line["request_id"] == "ours"
    assert line["upstream_request_id"] == "req_theirs"


def test_queue_time_rate_limits_resends_and_adaptations_are_logged(deepseek, guard, log_record):
    record = send_queued_request(deepseek, guard)
    [line] = log_record(record)
    [text_line] = log_record(record, use_text_format=True)

    assert 0 < line["queue_seconds"] <= line["seconds"]
    assert line["rate_limit_count"] == 1
    assert line["client_retry_count"] == 1
    assert line["adaptations"] == "developer_role"
    assert "rate_limit_count=1 client_retry_count=1 adaptations=developer_role" in text_line


def test_text_format_prints_all_fields_only_for_a_failure(guard, log_record):
    response = guard.post_completion(scenario="busy,ok", tools=True, headers={"x-request-id": "r-1"})
    attempt_line, request_line = log_record(guard.last_record, use_text_format=True)

    assert re.fullmatch(
        r"\d\d:\d\d:\d\d  200 complete +[\d.]+s  chat deepseek-flash tools  \d+ in, \d+ out"
        r"  attempt=2 discarded_tokens=\d+  request_id=r-1",
        request_line,
    )
    assert all(text in attempt_line for text in ("... insufficient_system_resource", "next_step=retry", "ds_trace_id="))
    assert response.status == 200


def test_client_strings_are_escaped_in_both_formats(guard, log_record):
    guard.post_completion(model=HOSTILE_TEXT, scenario="length", headers={"x-request-id": 'a"b=c'})
    [line] = log_record(guard.last_record)
    [text_line] = log_record(guard.last_record, use_text_format=True)

    assert line["model"] == HOSTILE_TEXT
    assert line["request_id"] == 'a"b=c'
    assert line["level"] == "warning"
    assert text_line.isascii()
    assert text_line.isprintable()
    assert json.dumps(HOSTILE_TEXT) in text_line


def test_lone_surrogate_in_a_model_name_is_logged_as_a_replacement_character(guard, log_record):
    guard.post_completion(model="cut \ud83d")

    assert [line["model"] for line in log_record(guard.last_record)] == ["cut \ufffd"]


@pytest.mark.parametrize(("no_color", "expects_color"), [("", True), ("1", False)], ids=["unset", "set"])
def test_terminal_output_has_color_unless_no_color_is_set(monkeypatch, no_color, expects_color):
    monkeypatch.setenv("NO_COLOR", no_color)
    master_fd, slave_fd = pty.openpty()
    logs = AccessLogSink(slave_fd, use_text_format=True)
    Reporter([logs]).on_request_end(RequestRecord("id", verdict="invalid_client_key", status=401))
    output = os.read(master_fd, 1000)
    logs.close()
    os.close(slave_fd)
    os.close(master_fd)

    assert b"401 invalid_client_key" in output
    assert (b"\x1b[31m" in output) == expects_color


@pytest.mark.parametrize(
    ("level", "color"), [("info", b"32"), ("warning", b"33"), ("error", b"31")], ids=["info", "warning", "error"]
)
def test_message_has_the_color_of_its_level(level, color):
    line = TextFormatter(use_color=True)({"time": datetime.now(UTC), "level": level, "event": "settings reloaded"})
    assert b"\x1b[%bm%b: settings reloaded" % (color, level.encode()) in line


@pytest.mark.parametrize("use_text_format", [False, True], ids=["json", "text"])
def test_library_messages_keep_their_numbers_and_frames_but_no_text(tmp_path, use_text_format):
    logger = logging.Logger("library")
    secret = "private words"
    with open_access_log(tmp_path / "log", use_text_format) as logs:
        logger.addHandler(RedactingLogHandler(logs))
        logger.warning("Export failed with %s: %s", 503, secret)
        logger.warning("schema skipped", extra={"fields": {"request_id": "r-1", "odd": ValueError(secret)}})
        logger.warning(f"Bad value {secret!r}")
        logger.warning(ValueError(secret))
        try:
            raise RuntimeError(secret) from KeyError(secret)
        except RuntimeError:
            logger.exception(f"Exception in callback f({secret})")
    written = (tmp_path / "log").read_text()

    assert "private" not in written
    for expected in ("Export failed with 503: ...", "r-1", "RuntimeError", "KeyError", "test_library_messages_keep"):
        assert expected in written


def test_only_expected_tls_disconnect_errors_are_suppressed(tmp_path):
    logger = logging.Logger("asyncio")
    with open_access_log(tmp_path / "log") as logs:
        logger.addHandler(RedactingLogHandler(logs))
        for error in (RuntimeError("unable to perform operation on <TCPTransport>; the handler is closed"), KeyError()):
            logger.error("Fatal error on SSL protocol\nprotocol: <SSLProtocol>", exc_info=error)
        for error in (ConnectionResetError(), KeyError()):
            logger.error("Future exception was never retrieved\nfuture: <Future>", exc_info=error)

    assert [json.loads(line)["exception"] for line in (tmp_path / "log").read_text().splitlines()] == ["KeyError"] * 2


@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "non_blocking"])
def test_full_pipe_drops_complete_lines_and_logs_their_count(blocking):
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, blocking)
    writer = BackgroundLogWriter(write_fd, lambda count: b"%d" % count)
    sent_count = 3 * MAX_QUEUED_LINES
    line = b"x" * 200
    for _ in range(sent_count):
        writer.enqueue_line(line)

    written_count = dropped_count = 0
    with os.fdopen(read_fd, "rb") as reader:
        while written_count + dropped_count < sent_count:
            received_line = reader.readline().removesuffix(b"\n")
            if received_line == line:
                written_count += 1
            else:
                dropped_count += int(received_line)
        writer.close()
        os.close(write_fd)
        assert written_count + dropped_count == sent_count
        assert reader.read() == b""
    assert dropped_count > 0


def test_close_flushes_queued_lines_and_stops_the_thread(tmp_path):
    before = set(threading.enumerate())
    with open_access_log(tmp_path / "log") as logs:
        logs.on_request_end(RequestRecord("last"))

    assert json.loads((tmp_path / "log").read_text())["request_id"] == "last"
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name == "logs"]


def fill_pipe(descriptor):
    os.set_blocking(descriptor, False)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(descriptor, b"\n")
    os.set_blocking(descriptor, True)


@pytest.mark.slow
def test_full_or_closed_log_pipe_blocks_no_request(harness, deepseek):
    read_fd, write_fd = os.pipe()
    fill_pipe(write_fd)
    with process.start_proxy_process(deepseek.url, stderr=write_fd) as proxy:
        os.close(write_fd)
        guard = RemoteProxy(proxy.url, harness.client)
        blocked_outcomes = {
            guard.post_completion(scenario="slow", token_limit=2, stream=True).outcome,
            *(guard.post_completion().outcome for _ in range(3)),
        }
        os.close(read_fd)
        closed_outcomes = {
            guard.post_completion(scenario="slow", token_limit=2, stream=True).outcome,
            *(guard.post_completion().outcome for _ in range(3)),
        }

        assert blocked_outcomes == closed_outcomes == {"output_truncated", "ok"}
        assert proxy.poll() is None


@pytest.mark.slow
def test_full_log_pipe_does_not_block_shutdown(harness, deepseek):
    read_fd, write_fd = os.pipe()
    fill_pipe(write_fd)
    with process.start_proxy_process(deepseek.url, stderr=write_fd, FINISH_GUARD_SERVER__LAME_DUCK="0") as proxy:
        assert RemoteProxy(proxy.url, harness.client).post_completion().outcome == "ok"
        proxy.terminate()
        assert proxy.wait(30) == 0
    os.close(read_fd)
    os.close(write_fd)
