"""Each kind of advice is followed: the same traffic is sent again with the change, and must lose or waste less."""

import itertools
import json
import re
import socket
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import get_args

import pytest

from finish_guard.models.adaptations import AdaptationName
from finish_guard.models.errors import ErrorCause
from finish_guard.observability.summary.advice import Advisor
from finish_guard.observability.summary.counts import LabelLimiter, RequestCounts
from finish_guard.observability.summary.descriptions import describe_adaptation, describe_error, describe_stop_reason
from finish_guard.observability.summary.outcomes import ErrorKey
from finish_guard.observability.summary.usage_report import UsageReport
from finish_guard.retry.failure import StopReason
from finish_guard.settings import Settings
from finish_guard.settings.model import Price
from finish_guard.simulator import mock_completion
from tests.harness import build_request, wait_until

PRICES = {"deepseek-flash": Price(cache_hit=100, cache_miss=1000, output=2000)}
BASE_URL = "http://proxy.test"
ENDPOINTS = {"chat": "/chat/completions", "messages": "/v1/messages"}


@dataclass(frozen=True)
class Workload:
    """Requests, and everything about them and the proxy that advice can change."""

    scenarios: list[str]
    options: dict = field(default_factory=dict)  # For `build_request`.
    settings: dict = field(default_factory=dict)
    base_path: str = "/v1"
    dialect: str = "chat"
    upstream_url: str | None = None
    concurrency: int = 1


@dataclass(frozen=True)
class Result:
    report: UsageReport
    advisor: Advisor

    @property
    def findings(self):
        return {finding.kind: finding for finding in self.advisor.build_findings(self.report)}

    @property
    def text(self):
        errors = [self.advisor.build_error_finding(*item) for item in self.report.errors.items()]
        return " ".join(finding.to_text() for finding in [*self.findings.values(), *errors])

    def get_best(self, kind):
        return self.findings[kind].recommendations[0]

    def find_recommendation(self, text):
        [recommendation] = [found for found in self.findings["lost_calls"].recommendations if text in found.text]
        return recommendation


def build_report(records):
    counts = RequestCounts()
    labels = LabelLimiter(max_apps=10, max_models=10)
    for record in records:
        counts.record_request(record, labels)
    return UsageReport(counts, PRICES)


@pytest.fixture
def run_workload(harness, deepseek):
    """Sends a workload through a new proxy. Each run has its own prompts, so that scenario sequences restart."""
    run_numbers = itertools.count()

    def run(workload):
        run_number = next(run_numbers)
        proxy = harness.start_proxy(workload.upstream_url or deepseek.url, **workload.settings)

        def send_request(index, scenario):
            options = dict(workload.options)
            options["prompt"] = f"Request {index} of run {run_number}. {options.get('prompt', '')}"
            body = json.dumps(build_request(workload.dialect, **options)).encode()
            proxy.send_request("POST", workload.base_path + ENDPOINTS[workload.dialect], body, {"x-simulate": scenario})

        with ThreadPoolExecutor(workload.concurrency) as executor:
            list(executor.map(send_request, itertools.count(), workload.scenarios))
        wait_until(lambda: len(proxy.records) == len(workload.scenarios))
        return Result(build_report(proxy.records), Advisor(Settings(**workload.settings), BASE_URL))

    return run


def apply_recommendation(workload, recommendation):
    """Makes the change by copying from the recommendation, as its reader would."""
    if max_tokens := re.match(r"Raise max_tokens to ([\d,]+\d)", recommendation.text):
        return replace(workload, options=workload.options | {"token_limit": int(max_tokens[1].replace(",", ""))})
    assert recommendation.snippets
    for snippet in recommendation.snippets:
        if snippet.label == "base URL":
            workload = replace(workload, base_path=snippet.text.removeprefix(BASE_URL))
        else:
            workload = replace(workload, settings=merge_tables(workload.settings, tomllib.loads(snippet.text)))
    return workload


def merge_tables(base, override):
    merged = dict(base)
    for key, value in override.items():
        merged[key] = merge_tables(base.get(key, {}), value) if isinstance(value, dict) else value
    return merged


def respond_with_long_completion(request):
    """A request needs 1,500 tokens, unless its scenario is `short`. The prompt has 20,000."""
    required_tokens = 100 if request.headers["x-simulate"] == "short" else 1500
    token_count = min(required_tokens, request.max_tokens)
    finish_reason = "stop" if token_count == required_tokens else "length"
    return mock_completion("Words.", finish_reason=finish_reason, completion_tokens=token_count, prompt_tokens=20_000)


@pytest.mark.parametrize(
    "scenarios",
    [
        pytest.param(["long"] * 3, id="every-call-truncated"),
        pytest.param(["long"] * 2 + ["short"] * 18, id="two-of-twenty-truncated"),
    ],
)
def test_suggested_max_tokens_ends_loss_and_waste_in_one_step(deepseek, run_workload, scenarios):
    deepseek.default_response = respond_with_long_completion
    workload = Workload(scenarios, {"token_limit": 256})
    before = run_workload(workload)
    recommendation = before.get_best("lost_calls")
    after = run_workload(apply_recommendation(workload, recommendation))

    assert recommendation.text.startswith("Raise max_tokens to 65,536")
    assert before.get_best("waste") == recommendation
    assert (
        f"up to {scenarios.count('long')} requests and {before.report.wasted.tokens:,} tokens"
        in recommendation.estimate
    )
    assert after.report.lost_count == 0
    assert after.report.wasted.tokens == 0


@pytest.mark.parametrize(
    ("token_limit", "expected_text"),
    [
        pytest.param(65536, "Raise max_tokens to 131,072", id="high-limit"),
        pytest.param(200_000, "Raise max_tokens to 393,216", id="above-half-the-maximum"),
        pytest.param(393216, "Request shorter completions", id="maximum-limit"),
    ],
)
def test_suggested_max_tokens_is_above_the_current_limit(run_workload, token_limit, expected_text):
    result = run_workload(Workload(["length"], {"token_limit": token_limit}))

    assert result.get_best("waste").text.startswith(expected_text)


def test_one_lost_request_does_not_hide_the_waste_from_invalid_json(deepseek, run_workload):
    respond_with_scenario = deepseek.default_response

    def respond(request):
        if b"Example:" in request.body and request.headers["x-simulate"] != "http_503":
            return mock_completion('{"city": "Hangzhou"}')
        return respond_with_scenario(request)

    deepseek.default_response = respond
    workload = Workload(["bad_json,ok"] * 5 + ["http_503"], {"json_mode": True})
    before = run_workload(workload)
    after = run_workload(replace(workload, options=workload.options | {"prompt": 'Example: {"city": "Paris"}'}))

    assert before.get_best("waste").text == "Show an example of the JSON in the prompt."
    assert "batch" not in before.findings["waste"].to_text()
    assert "HTTP 503" in before.findings["lost_calls"].summary
    assert before.report.wasted.tokens > 0
    assert after.report.wasted.tokens == 0


def test_waste_below_a_tenth_of_the_bill_gets_advice(run_workload):
    result = run_workload(Workload(["bad_json,ok"] + ["ok"] * 14, {"json_mode": True}))

    assert result.report.wasted.tokens < result.report.spent.tokens / 10
    assert "JSON" in result.get_best("waste").text


MONITOR = {"policy": {"enforce": False}}
MONITOR_PROFILE = {"profiles": {"trial": {"enforce": False}}}


@pytest.mark.parametrize(
    ("workload", "expected_text"),
    [
        pytest.param(Workload(["http_503*3,ok"]), "batch profile", id="batch"),
        pytest.param(Workload(["aborted,ok"], {"stream": True}), "chat profile", id="chat"),
        pytest.param(Workload(["length,ok"], {"tools": True, "token_limit": 256}), "agent profile", id="agent"),
        pytest.param(
            Workload(["length,ok"], {"token_limit": 256}, base_path="/anthropic", dialect="messages"),
            "batch profile",
            id="messages-base-url",
        ),
        pytest.param(Workload(["empty*2,ok", "empty,ok", "empty,ok"] * 2), "once more", id="resample"),
        pytest.param(
            Workload(["empty,ok"], settings={"profiles": {"lean": {"resample": 0}}}, base_path="/p/lean/v1"),
            "once more",
            id="resample-in-custom-profile",
        ),
        pytest.param(
            Workload(["empty*3,ok", "empty,ok", "empty,ok"] * 2, settings={"policy": {"resample": 2}}),
            "once more",
            id="resample-needs-more-attempts",
        ),
        pytest.param(Workload(["http_503,ok"], settings=MONITOR), "Set enforce = true", id="enforce"),
        pytest.param(
            Workload(["http_503,ok"], settings=MONITOR_PROFILE, base_path="/p/trial/v1"),
            "Set enforce = true",
            id="enforce-in-custom-profile",
        ),
        pytest.param(
            Workload(["aborted,ok"], {"stream": True}, MONITOR), "once you set enforce", id="profile-with-enforce"
        ),
        pytest.param(
            Workload(["ok"], {"stream": True, "prompt": "x" * 1500}, {"server": {"max_request_bytes": 1000}}),
            "raise the limit",
            id="size-limit",
        ),
        pytest.param(
            Workload(["queued"], settings={"timeouts": {"non_stream": 1.6}}), "raise the timeouts", id="timeouts"
        ),
    ],
)
def test_applying_the_snippets_prevents_the_lost_requests(run_workload, workload, expected_text):
    before = run_workload(workload)
    after = run_workload(apply_recommendation(workload, before.find_recommendation(expected_text)))

    assert before.report.lost_count > 0
    assert after.report.lost_count == 0


def test_applying_the_fallback_advice_prevents_the_lost_requests(harness, deepseek, run_workload):
    fallback = harness.start_simulator()
    fallback.default_response = mock_completion("From the fallback.")
    workload = Workload(["http_503"], settings={"auth": {"trust_network": True}})
    before = run_workload(workload)
    workload = apply_recommendation(workload, before.find_recommendation("Add a fallback"))
    workload.settings["fallbacks"][0]["url"] = fallback.url

    assert before.report.lost_count == 1
    assert run_workload(workload).report.lost_count == 0


@pytest.mark.parametrize(
    ("upstream_limit", "settings", "expected_error"),
    [
        pytest.param(1, {}, "HTTP 429", id="account-limit"),
        pytest.param(None, {"upstream": {"max_concurrency": 1}}, "max_concurrency", id="configured-limit"),
    ],
)
def test_applying_either_concurrency_advice_prevents_the_lost_requests(
    deepseek, run_workload, upstream_limit, settings, expected_error
):
    deepseek.concurrency.limit = upstream_limit
    deepseek.default_response = mock_completion("Done.", queue_delay=0.3)
    workload = Workload(["ok"] * 3, settings=settings | {"timeouts": {"hold_json_headers": 0.2}}, concurrency=3)
    before = run_workload(workload)
    with_batch = run_workload(apply_recommendation(workload, before.find_recommendation("batch profile")))

    assert expected_error in before.findings["lost_calls"].summary
    assert before.get_best("lost_calls").text.startswith("Send fewer requests at once")
    assert run_workload(replace(workload, concurrency=1)).report.lost_count == 0
    assert with_batch.report.lost_count == 0
    assert "The concurrency limit delayed 2 requests" in with_batch.findings["queueing"].summary
    assert "balance" in with_batch.findings["queueing"].to_text()


def test_resample_estimate_uses_the_measured_success_rate(run_workload):
    result = run_workload(Workload(["empty"] * 4 + ["empty,ok"] * 4))

    assert result.find_recommendation("once more").estimate.endswith("about 2 requests.")


def test_resample_is_not_suggested_when_no_correction_has_worked(run_workload):
    result = run_workload(Workload(["unknown_tool", "empty"] * 2, {"tools": True}, {"policy": {"hand_over": []}}))

    assert result.report.lost_count == 4
    assert "resample =" not in result.text
    assert "policy.resample" not in result.text


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"auth": {"profiles": ["draft"]}}, id="forbidden"),
        pytest.param({"profiles": {"batch": {"draft": True}}}, id="replaced-by-custom-profile"),
    ],
)
def test_unavailable_profile_is_not_suggested(run_workload, settings):
    result = run_workload(Workload(["http_503", "length"], {"token_limit": 256}, settings))

    assert result.report.lost_count == 2
    assert "batch" not in result.text


def test_refused_connection_is_fixed_by_the_url_and_not_by_a_profile(run_workload):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        workload = Workload(["ok"], upstream_url=f"http://127.0.0.1:{closed_socket.getsockname()[1]}")
        before = run_workload(workload)

    assert before.get_best("lost_calls").text.startswith("Check upstream.url")
    assert "batch" not in before.text
    assert run_workload(replace(workload, upstream_url=None)).report.lost_count == 0


def test_upstream_that_closes_without_a_byte_is_counted_as_failed(run_workload):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=lambda: listener.accept()[0].close())
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        result = run_workload(Workload(["ok"], settings={"retry": {"attempts": 1}}, upstream_url=url))
        thread.join()

    assert result.report.outcomes == {"failed": 1}
    assert "batch" not in result.text


def test_advice_for_rejected_completion_names_draft_and_skip_checks(run_workload):
    workload = Workload(["only_thinking"])
    before = run_workload(workload)
    check = re.search(r'policy.draft = true.*add "(\w+)" to policy.skip_checks', before.text)[1]
    after = run_workload(replace(workload, settings={"policy": {"skip_checks": [check]}}))

    assert before.report.lost_count == 1
    assert after.report.lost_count == 0


def test_free_errors_do_not_rank_an_app_above_one_that_wastes_money(guard):
    for _ in range(5):
        guard.post_completion(scenario="http_400", headers={"x-finish-guard-client": "typos"})
    guard.post_completion(scenario="bad_json,ok", json_mode=True, headers={"x-finish-guard-client": "tagger"})
    wait_until(lambda: len(guard.records) == 6)
    report = build_report(guard.records)

    assert list(report.apps) == ["tagger", "typos"]
    assert list(report.sort_apps("lost")) == ["typos", "tagger"]


def test_each_cause_has_its_own_description():
    causes = get_args(ErrorCause)
    descriptions = {describe_error(ErrorKey("invalid_tool_call", cause)) for cause in causes}

    assert len(descriptions) == len(causes)
    assert describe_error(ErrorKey("invalid_tool_call")) not in descriptions


@pytest.mark.parametrize("stop_reason", get_args(StopReason))
def test_each_stop_reason_has_a_description(stop_reason):
    assert f"({stop_reason})" not in describe_stop_reason(stop_reason)


@pytest.mark.parametrize("name", get_args(AdaptationName))
def test_each_adaptation_has_a_description(name):
    assert describe_adaptation(name) != describe_adaptation("unknown")
