"""The summary that `run` prints when its command exits."""

import json
import re
import signal
import subprocess
import sys

import pytest

from finish_guard.cli.run.summary import RunSummarySink
from finish_guard.models.records import RequestRecord
from finish_guard.settings import Settings
from tests import process
from tests.harness import wait_until

pytestmark = pytest.mark.slow

# Each argument is `request id:scenario`. Requests with the same id have the same prompt.
CLIENT_SCRIPT = """
import contextlib, sys, openai
client = openai.OpenAI()
for name, scenario in (argument.split(":") for argument in sys.argv[1:]):
    with contextlib.suppress(openai.APIError):
        client.chat.completions.create(
            model="deepseek-flash", messages=[{"role": "user", "content": name}], max_tokens=256,
            extra_headers={"x-request-id": name, "x-simulate": scenario})
"""
ENVIRONMENT = {
    "DEEPSEEK_API_KEY": "dummy",
    "FINISH_GUARD_RETRY__ATTEMPTS": "1",
    "FINISH_GUARD_PRICES": '{"deepseek-flash": {"cache_hit": 0, "cache_miss": 0, "output": 1000}}',
}


def build_arguments(deepseek, *requests, options=()):
    options = ("--key-env", "OPENAI_API_KEY", *options)
    return ["run", "--upstream", deepseek.url, *options, "--", sys.executable, "-c", CLIENT_SCRIPT, *requests]


def collapse_whitespace(text):
    return " ".join(text.split())


def get_summary(deepseek, *requests, options=()):
    arguments = build_arguments(deepseek, *requests, options=options)
    return collapse_whitespace(process.run_cli(*arguments, **ENVIRONMENT).stderr)


def test_summary_lists_lost_requests_with_advice_and_counts_a_resend_once(deepseek):
    summary = get_summary(deepseek, "a:ok", "b:length", "c:length", "d:content_filter", "e:http_503", "f:http_503,ok")

    assert len(deepseek.requests) == 9  # The SDK sent e three times, and f twice.
    assert summary.startswith("finish-guard: 6 requests")
    assert re.search(r"rejected 2 × output_truncated [^×]* ids: b c [^×]*Raise max_[^×]* --profile batch", summary)
    assert re.search(r"rejected 1 × content_filter: [^×]* ids: d\b", summary)
    assert re.search(r"failed 1 × HTTP 503: [^×]* ids: e\b", summary)
    assert "4 × HTTP 503" in summary
    assert "recovered 1 request" in summary
    assert "resent 3 times" in summary


def test_repeated_request_is_not_counted_as_a_resend(deepseek):
    assert "rejected 2 × content_filter" in get_summary(deepseek, "a:content_filter", "a:content_filter")


def test_summary_shows_the_cost_and_counts_a_resent_prompt_as_waste(deepseek, tmp_path):
    summary = get_summary(deepseek, "a:length,ok", options=("--profile", "batch", "--log", tmp_path / "log"))
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    prompt_tokens = [line["prompt_tokens"] for line in lines]
    completion_tokens = sum(line["completion_tokens"] for line in lines)

    assert f"spent {sum(prompt_tokens) + completion_tokens} tokens, costing {completion_tokens / 1000:.2f}" in summary
    assert f"wasted {prompt_tokens[1]} tokens" in summary
    assert "DeepSeek charges double" in summary


def test_summary_names_the_concurrency_limit_and_the_balance():
    sink = RunSummarySink(Settings())
    sink.on_request_end(RequestRecord("a", dialect="chat", verdict="complete", seconds=40, queue_seconds=30))
    summary = collapse_whitespace(" ".join(sink.render_lines(command_failed=False)))

    assert "The concurrency limit delayed 1 request. The wait in the queue was 30.0 s on average, or 75.0%" in summary
    assert "balance" in summary


def test_request_cancelled_by_sigint_is_listed(deepseek):
    command = [*process.COMMAND, *build_arguments(deepseek, "a:ok", "slow:stall")]
    environment = process.build_clean_environment(**ENVIRONMENT)
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True) as run:
        wait_until(lambda: len(deepseek.requests) == 2, 60)
        run.send_signal(signal.SIGINT)
        summary = collapse_whitespace(run.communicate(timeout=60)[1])

    assert "finish-guard: 2 requests" in summary
    assert re.search("abandoned 1 × client_left.* ids: slow$", summary)
