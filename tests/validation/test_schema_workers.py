"""Schema checks in worker processes: timeouts, worker crashes and pathological schemas."""

import asyncio
import json
import sys

import psutil
import pytest

from finish_guard.simulator import ToolUse, mock_completion
from finish_guard.validation.checks import SchemaCheck
from finish_guard.validation.schemas.scheduler import SchemaScheduler
from tests.harness import CITY_SCHEMA, wait_until

# Each string takes milliseconds to match, and there are thousands.
SLOW_SCHEMA = {"items": {"not": {"pattern": "^(a|aa)+(?=b)\\1$"}}, "maxLength": 1}
SLOW_DOCUMENT = ["a" * 24] * 1000


def post_with_schema(deepseek, guard, schema, document):
    deepseek.enqueue_responses(mock_completion([json.dumps(document)]))
    return guard.post_completion("responses", text={"format": {"type": "json_schema", "name": "x", "schema": schema}})


@pytest.fixture
def guard(start_proxy):
    return start_proxy(policy={"resample": 0}, retry={"attempts": 1})


class SchedulerDriver:
    """A `SchemaScheduler` with a 0.3 s timeout that runs on the harness's event loop."""

    def __init__(self, harness):
        self.harness = harness
        self.scheduler = SchemaScheduler(seconds=0.3)
        self.existing_children = set(psutil.Process().children())

    def submit_check(self, schema, document):
        text = document if isinstance(document, bytes) else json.dumps(document).encode()
        schema_check = SchemaCheck(json.dumps(schema).encode(), text, "schema_mismatch", "broken")
        return self.harness.run_coroutine(self.scheduler.find_first_violation([schema_check], "id"))

    def get_code(self, schema, document):
        error = self.submit_check(schema, document).result(60)
        return error.code if error else "ok"

    def list_processes(self):
        parents = set(psutil.Process().children()) - self.existing_children
        return [process for parent in parents for process in (parent, *parent.children())]

    def close(self):
        self.harness.run_coroutine(self.scheduler.close()).result(10)


@pytest.fixture
def pool(harness):
    pool = SchedulerDriver(harness)
    yield pool
    pool.close()


def test_violation_is_located_without_quoting_output(deepseek, guard):
    schema = {"description": None, "additionalProperties": {"pattern": r"^[\w-.]+\Z", "nullable": True}}
    assert post_with_schema(deepseek, guard, schema, {"a": "杭州", "b": None}).outcome == "ok"

    rejected = post_with_schema(deepseek, guard, schema, {"SECRET": "SECRET!"})
    assert (rejected.outcome, rejected.error["finish_reason"]) == ("schema_mismatch", "completed")
    assert "at #/additionalProperties/pattern" in rejected.error["message"]
    assert b"SECRET" not in rejected.body


def test_error_names_invalid_tool_call(deepseek, guard):
    tools = [
        {"type": "function", "function": {"name": name, "strict": True, "parameters": schema}}
        for name, schema in {"any": {}, "city": CITY_SCHEMA}.items()
    ]
    tool_calls = [ToolUse("city", id="a"), ToolUse("any", '{"city":1}', "b"), ToolUse("city", '{"city":1}', "c")]
    deepseek.enqueue_responses(mock_completion(tool_calls=tool_calls))

    message = guard.post_completion(tools=tools).error["message"]
    assert "tool call 3 of 3 violates its tool's schema at #/properties/city/type" in message


def test_external_reference_is_not_fetched_and_is_logged_once(deepseek, guard, tmp_path, caplog):
    (tmp_path / "never.json").write_text("false")
    for uri in (f"{deepseek.url}/never.json", (tmp_path / "never.json").as_uri()):
        schema = {"$schema": uri, "$ref": uri, "type": "string"}
        assert [post_with_schema(deepseek, guard, schema, document).outcome for document in ("text", 1)] == [
            "ok",
            "schema_mismatch",
        ]

    assert {request.path for request in deepseek.requests} == {"/responses"}
    assert [record.fields["keywords"] for record in caplog.records if record.message == "schema keywords ignored"] == [
        "$ref"
    ] * 2


def test_worker_start_failure_fails_only_current_request(deepseek, guard, monkeypatch, tmp_path):
    (tmp_path / "exits").write_text("#!/bin/sh\n")
    (tmp_path / "exits").chmod(0o755)
    for python in ("missing", "exits"):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", str(tmp_path / python))
            response = post_with_schema(deepseek, guard, CITY_SCHEMA, {"city": "杭州"})
        assert (response.status, response.outcome) == (503, "check_failed")

    assert post_with_schema(deepseek, guard, CITY_SCHEMA, {"city": "杭州"}).outcome == "ok"


def test_timed_out_check_does_not_affect_other_checks(pool, caplog):
    assert pool.get_code(SLOW_SCHEMA, "a") == "ok"
    slow = pool.submit_check(SLOW_SCHEMA, SLOW_DOCUMENT)

    assert [pool.get_code(SLOW_SCHEMA, document) for document in ("a", "ab")] == ["ok", "schema_mismatch"]
    assert slow.result(60).code == "check_failed"
    assert "schema check failed" in caplog.messages
    assert [pool.get_code(SLOW_SCHEMA, document) for document in ("a", "ab")] == ["ok", "schema_mismatch"]


def test_fast_check_is_not_blocked_by_slow_checks_and_close_fails_them(pool):
    slow = [pool.submit_check(SLOW_SCHEMA | {"title": str(index)}, SLOW_DOCUMENT) for index in range(12)]

    assert pool.get_code(CITY_SCHEMA, {}) == "schema_mismatch"
    assert not any(future.done() for future in slow)
    processes = pool.list_processes()
    pool.close()
    assert {future.result(60).code for future in slow} == {"check_failed"}
    wait_until(lambda: not any(map(is_running, processes)))


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_deeply_nested_document_does_not_disable_checks(pool):
    schema = {"uniqueItems": True, "type": "array"}
    for depth in (300, 100_000):
        deep = b"[" * depth + b"]" * depth
        assert pool.get_code(schema, b"[%b,%b]" % (deep, deep)) in ("schema_mismatch", "check_failed")
        assert pool.get_code(schema, b"[%b,1]" % deep) in ("ok", "check_failed")
        assert [pool.get_code(schema, document) for document in ([1, 2], [1, 1], b"[1,")] == [
            "ok",
            *["schema_mismatch"] * 2,
        ]


def test_pattern_searches_entire_long_text(pool):
    schema = {"pattern": r"\bcat\b"}
    text = "a dog " * 100_000

    assert [pool.get_code(schema, text + suffix) for suffix in ("cat", "cats")] == ["ok", "schema_mismatch"]


def test_regex_backtrack_limit_gives_check_failed(pool):
    pattern = {"pattern": "^(?:(a|aa)+(?=b)\\1|a+!)$"}
    text = "a" * 80 + "!"

    assert [pool.get_code(schema, text) for schema in (pattern, {"not": pattern})] == ["check_failed"] * 2


def test_exponential_all_of_still_gets_a_verdict(pool):
    levels = {f"L{n}": {"allOf": [{"$ref": f"#/$defs/L{n + 1}"}] * 2} for n in range(60)}
    schema = {"$defs": levels | {"L60": {"type": "object"}}, "$ref": "#/$defs/L0"}

    assert [pool.get_code(schema, document) for document in ({}, 1)] == ["ok", "schema_mismatch"]


def test_timeout_scales_with_schema_and_document_size(pool):
    schema = {"items": {"properties": {f"field{n}": {"type": "integer"} for n in range(2000)}}}
    rows = [{"field1": n} for n in range(50_000)]

    assert [pool.get_code(schema, document) for document in (rows, [*rows, {"field1999": ""}])] == [
        "ok",
        "schema_mismatch",
    ]


def test_killed_processes_are_replaced(pool):
    # The slices select the workers, their parent, and all processes.
    for selection in (slice(1, None), slice(1), slice(None)):
        assert pool.get_code(CITY_SCHEMA, {"city": "杭州"}) == "ok"
        killed = [process for process in pool.list_processes()[selection] if is_running(process)]
        for process in killed:
            process.kill()
        wait_until(lambda killed=killed: not any(map(is_running, killed)))
        assert pool.get_code(CITY_SCHEMA, {}) == "schema_mismatch"


def test_cancelled_check_does_not_affect_next_result(pool, harness):
    async def cancel_check():
        schema_check = SchemaCheck(b"false", b"1", "schema_mismatch", "broken")
        check = asyncio.create_task(pool.scheduler.find_first_violation([schema_check], "id"))
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        check.cancel()

    assert pool.get_code({}, 1) == "ok"
    harness.run_coroutine(cancel_check()).result(10)
    assert pool.get_code({}, 1) == "ok"
