"""The status page's history, search and rendering. test_incidents.py and test_diagnosis.py cover its diagnosis."""

import re
import subprocess
import sys
from dataclasses import replace
from time import monotonic
from typing import get_args

import pytest

from finish_guard.forwarding.resource_limiter import ResourceLimiter
from finish_guard.models.completion import TokenUsage
from finish_guard.models.errors import ERROR_SPECS
from finish_guard.models.records import AttemptRecord, RequestRecord
from finish_guard.observability.status.history import MAX_APPS, MAX_FAILED_REQUESTS, WINDOWS, RequestHistory
from finish_guard.observability.status.page import StatusPage
from finish_guard.observability.summary.descriptions import OUTCOME_LABELS, PRICE_NOTE, describe_adaptation
from finish_guard.observability.summary.formatting import format_cost, format_count, format_duration, format_percent
from finish_guard.observability.summary.outcomes import Outcome
from finish_guard.observability.summary.usage_report import UsageReport
from finish_guard.settings import Settings
from finish_guard.simulator import mock_completion
from tests.observability.observers import HOSTILE_TEXT, ParsedStatusPage, fetch_status_page

PRICE = {"cache_hit": 0, "cache_miss": 0.25, "output": 1}


class FakeClock:
    now = 1_800_000_000.0

    def __call__(self):
        return self.now


def build_record(verdict="complete", request_id="id", **attempt_fields):
    attempt = AttemptRecord(1, "first", "primary", verdict=verdict, upstream_status=200, token_usage=TokenUsage(10, 5))
    return RequestRecord(request_id, dialect="chat", attempts=[replace(attempt, **attempt_fields)], verdict=verdict)


def build_history(*records):
    history = RequestHistory(FakeClock())
    add_records(history, *records, interval=0)
    return history


def add_records(history, *records, interval):
    for record in records:
        history.clock.now += interval
        history.on_request_end(record)


def start_requests(history, count, age_seconds, **attempt_fields):
    started_at = monotonic() - age_seconds
    for _ in range(count):
        record = replace(build_record(None, started_at=started_at, **attempt_fields), started_at=started_at)
        history.on_request_start(record, b"", {})


def render_html(history, settings=None, **query):
    return StatusPage(history, ResourceLimiter(1, 1), lambda: settings or Settings(), dict).render(
        query, "http://guard"
    )


def render_page(history, settings=None, **query):
    return ParsedStatusPage(render_html(history, settings, **query).encode())


def test_each_request_is_counted_on_one_tile(guard):
    for scenario in ("ok", "ok", "ok", "ok", "busy,ok", "http_402", "length"):
        guard.post_completion(scenario=scenario)
    guard.post_completion(scenario="length", profile="allow-length")
    guard.send_request("GET", "/models")
    page = fetch_status_page(guard, request_count=9)

    assert page.tiles == {"Passed": 4, "Unchecked": 1, "Recovered": 1, "Allowed": 1, "Rejected": 1, "Failed": 1}
    assert page.headline == "1 bad completion rejected, 1 request failed"
    assert "9 requests ended since this process started" in page.text
    assert f"Tokens wasted {sum(record.discarded_tokens for record in guard.records):,} " in page.text
    assert "insufficient_system_resource 1 recovered" in page.text
    assert OUTCOME_LABELS["allowed"].description in page.text
    assert set(OUTCOME_LABELS) == set(get_args(Outcome))


def test_earlier_successes_do_not_hide_new_failures():
    history = build_history(*[build_record()] * 1000)
    history.clock.now += 120
    add_records(history, *[build_record("upstream_unreachable")] * 3, interval=0)
    reason = ERROR_SPECS["upstream_unreachable"].description

    assert f"Requests are failing: {reason} 3 of 3 requests in the last minute" in render_page(history).text
    history.clock.now += 120
    assert f"Requests were failing: {reason} The last 3 requests" in render_page(history).text
    assert "The last failure was 2 min ago." in render_page(history).text
    history.clock.now += 300
    assert render_page(history, last="5m").headline == "No requests have ended"


@pytest.mark.parametrize("failure_count", [45, 1200], ids=["short_outage", "long_outage"])
def test_three_consecutive_successes_clear_the_alarm_after_an_outage(failure_count):
    history = build_history()
    failures = [build_record("upstream_unreachable")] * failure_count
    add_records(history, *[build_record()] * 60, *failures, build_record(), interval=1)
    assert render_page(history).headline.startswith("Requests are failing")

    add_records(history, build_record(), build_record(), interval=1)
    assert render_page(history).headline == f"{failure_count:,} requests failed"
    assert "The last failure was 3 s ago." in render_page(history).text


def test_successes_that_are_probable_at_the_failure_rate_do_not_clear_the_alarm():
    mixed_records = [build_record(verdict) for verdict in ("aborted", "complete", "complete")] * 30
    history = build_history(*mixed_records, *[build_record()] * 3)

    assert render_page(history).headline.startswith("Requests are failing")


def test_consecutive_failures_raise_the_alarm_at_a_low_request_rate():
    history = build_history(*[build_record()] * 60)
    add_records(history, build_record("aborted"), build_record("aborted"), interval=30)
    assert render_page(history).headline == "2 bad completions rejected"

    add_records(history, build_record("aborted"), interval=30)
    reason = ERROR_SPECS["aborted"].description
    assert render_page(history).text.startswith(f"Requests are failing: {reason} The last 3 requests")


def test_old_failures_of_one_app_are_listed_below_the_headline():
    history = build_history(*[replace(build_record("aborted"), client="nightly")] * 3)
    add_records(history, *[replace(build_record(), client="web")] * 10, interval=30)
    page = render_page(history)

    assert not page.is_alarm
    assert "Requests from nightly were failing" in page.text


@pytest.mark.parametrize(
    ("age_seconds", "expected_headline"),
    [
        pytest.param(30, "No bad completions", id="usual"),
        pytest.param(45, "25 requests are still in progress", id="slow"),
    ],
)
def test_requests_are_overdue_at_twice_the_usual_duration(age_seconds, expected_headline):
    history = build_history(replace(build_record(), seconds=20))
    start_requests(history, 25, age_seconds, last_received_at=monotonic())
    page = render_page(history)

    assert page.headline == expected_headline
    assert f"In progress: 25 queued or being generated at the upstream, the longest for {age_seconds} s." in page.text


@pytest.mark.parametrize(
    ("usual_seconds", "silence_seconds", "is_alarm_expected"),
    [
        pytest.param(1, 20, False, id="brief_silence"),
        pytest.param(1, 35, True, id="long_silence"),
        pytest.param(60, 100, False, id="usual_for_a_slow_host"),
        pytest.param(60, 125, True, id="twice_as_long_as_usual"),
    ],
)
def test_silence_alarm_allows_for_the_usual_duration(usual_seconds, silence_seconds, is_alarm_expected):
    history = build_history(replace(build_record(), seconds=usual_seconds))
    start_requests(history, 3, silence_seconds)

    assert render_page(history).is_alarm == is_alarm_expected


def test_period_starts_at_the_process_start_until_the_window_is_full():
    history = build_history()
    add_records(history, build_record(), interval=600)

    assert "1 request ended since this process started 10 min ago." in render_page(history).text
    assert "1 request ended in the last 5 minutes." in render_page(history, last="5m").text


@pytest.mark.parametrize("code", ERROR_SPECS)
def test_every_error_code_has_a_description_and_self_contained_advice(code):
    history = build_history(build_record(code))

    for query in ({}, {"request_id": "id"}):
        error_section = render_html(history, **query).partition('<p class="description">')[2]
        advice = re.findall(r'<p class="advice">(.+?)</p>', error_section)
        assert advice
        assert ERROR_SPECS[code].description[1:] in render_page(history, **query).text
        assert not re.search(r"upstream_message|\bfinish_reason|was passed on", " ".join(advice))


def test_request_list_is_limited_to_the_selected_window():
    history = build_history(build_record("aborted", "early"))
    add_records(history, build_record("aborted", "late"), interval=600)

    def get_listed_ids(**query):
        text = render_page(history, **query).text
        return [request_id for request_id in ("early", "late") if f" {request_id} Copy" in text]

    assert get_listed_ids(last="5m") == ["late"]
    assert get_listed_ids(last="1h") == ["early", "late"]
    assert get_listed_ids() == ["early", "late"]
    history.clock.now += 7200
    assert get_listed_ids() == []
    assert get_listed_ids(last="24h") == ["early", "late"]


def test_search_finds_the_oldest_retained_request_and_prefers_an_exact_id():
    failures = (build_record("aborted", f"doc-{number}") for number in range(MAX_FAILED_REQUESTS + 1))
    history = build_history(*failures, build_record())

    assert "No exact match for doc-0" in render_page(history, request_id="doc-0").text
    assert render_page(history, request_id=" doc-1\n").headline == "1 request found"
    assert "10,000 other requests whose id has this prefix." in render_page(history, request_id="doc-").text


def test_waste_uses_the_current_prices_and_reports_unpriced_tokens():
    usage = TokenUsage(prompt=1_000_000, completion=2_000_000)
    history = build_history(*(build_record("aborted", token_usage=usage, response_model=name) for name in ("a", "b")))
    one_price = Settings(prices={"a": PRICE})

    assert "Cost" not in render_page(history).text
    assert "Cost 2.25 of 2.25; no price for 3M tokens" in render_page(history, one_price).text
    assert f"Cost 4.50 of 4.50 {PRICE_NOTE}" in render_page(history, Settings(prices={"a": PRICE, "b": PRICE})).text
    assert f"costing 2.25. {PRICE_NOTE}" in render_page(history, one_price, request_id="id").text


def test_adaptations_are_counted_and_described():
    records = [replace(build_record(verdict), adaptations=["developer_role"]) for verdict in ("complete", "aborted")]
    history = build_history(*records)
    description = describe_adaptation("developer_role")

    assert f"developer_role 2 {description[0].upper()}{description[1:]}." in render_page(history).text
    assert f"(developer_role): {description}." in render_page(history, request_id="id").text


def test_empty_page_shows_the_base_url():
    assert render_page(build_history()).snippets == ["http://guard/v1"]


def test_page_of_an_unknown_app_is_empty():
    assert render_page(build_history(build_record("aborted")), app="unknown").headline == "No requests have ended"


@pytest.mark.slow
def test_jinja_is_not_imported_before_the_first_page_request():
    program = "import sys, finish_guard.server.app; sys.exit('jinja2' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_strings_from_clients_and_the_upstream_are_escaped(deepseek, guard):
    script = "<script>alert(2)</script>"
    request_id = '"><iframe>'
    deepseek.default_response = mock_completion("Hi", finish_reason=script)
    for _ in range(3):  # The alarm after three failures names the app.
        guard.post_completion(
            model=HOSTILE_TEXT, headers={"x-request-id": request_id, "x-finish-guard-client": "<img>"}
        )
    overview = fetch_status_page(guard, request_count=3)
    search_page = fetch_status_page(guard, request_id=request_id)

    assert overview.is_alarm
    assert all(text in overview.text for text in (HOSTILE_TEXT, request_id))
    assert all(text in search_page.text for text in (HOSTILE_TEXT, script, request_id))
    assert not (overview.tags | search_page.tags) & {"img", "script", "iframe"}
    assert b"<iframe>" not in guard.send_request("GET", f"/status?request_id={request_id}").body


def test_lone_surrogate_in_a_model_name_is_replaced():
    assert "model?" in render_page(build_history(replace(build_record("aborted"), model="model\ud800"))).text


def test_page_has_a_strict_csp_and_is_not_cached(guard):
    response = guard.send_request("GET", "/status?last=<nonsense>&order=nonsense")
    policy = response.headers["content-security-policy"]

    assert response.status == 200
    assert response.headers["cache-control"] == "no-store"
    assert policy.startswith("default-src 'none';")
    assert "unsafe" not in policy
    assert b"nonsense" not in response.body


@pytest.mark.parametrize("window", WINDOWS, ids=lambda window: window.name)
def test_request_moves_to_older_buckets_and_then_expires(window):
    history = build_history(build_record())
    bucket_indexes = []
    for delay in (0, window.bucket_seconds, window.seconds - 2 * window.bucket_seconds, window.bucket_seconds):
        history.clock.now += delay
        buckets = history.get_bucket_counts(window)
        bucket_indexes.append(
            [index for index, bucket in enumerate(buckets) if bucket.count_by_outcome()["passed"] == 1]
        )

    assert bucket_indexes == [[window.bucket_count - 1], [window.bucket_count - 2], [0], []]


@pytest.mark.slow
def test_memory_does_not_grow_with_time_or_traffic():
    history = build_history()
    for number in range(MAX_FAILED_REQUESTS + 1):
        record = replace(build_record("aborted", response_model=f"model-{number}"), client=f"app-{number}")
        add_records(history, record, interval=10)
    report = UsageReport(history.get_total_counts(WINDOWS[2]), {})
    bucket_total = sum(bucket.count_by_outcome().total() for bucket in history.get_bucket_counts(WINDOWS[2]))

    assert all(len(buckets) <= window.bucket_count for window, buckets in history._buckets.items())
    assert len(history.failed_requests) == MAX_FAILED_REQUESTS
    assert len(history.activity_by_app) <= MAX_APPS + 1
    assert len(report.apps) <= MAX_APPS + 1
    assert len(report.counts.tokens) <= 2 * len(report.apps)
    assert report.request_count == bucket_total
    assert report.wasted.tokens == report.request_count * 15
    # The labels of expired apps were reused for later apps.
    assert any(int(name.removeprefix("app-")) > 8000 for name in report.apps if name != "(others)")


def test_formatted_numbers_are_short_and_never_round_to_none_or_all():
    counts = [format_count(count) for count in (0, 99_999, 100_000, 999_999, 1_234_567_890)]
    percentages = [format_percent(count, 10**6) for count in (0, 1, 125_000, 999_999, 10**6)]
    durations = [format_duration(seconds) for seconds in (-1, 5, 90, 86_400, 200_000)]
    costs = [format_cost(money) for money in (0, 0.00001, 0.0123, 1234.5)]

    assert counts == ["0", "99,999", "100k", "1M", "1.23B"]
    assert percentages == ["0%", "<0.1%", "12.5%", ">99.9%", "100%"]
    assert durations == ["0 s", "5 s", "1 min", "24 h", "2 d"]
    assert costs == ["0.00", "<0.0001", "0.0123", "1,234.50"]
