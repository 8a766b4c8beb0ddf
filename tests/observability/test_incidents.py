"""The counts, alarms and advice on the status page after each kind of error."""

import json
import re
import socket

import httpx
import pytest

from finish_guard.observability.summary.descriptions import describe_error, describe_step, describe_stop_reason
from finish_guard.observability.summary.outcomes import ErrorKey
from finish_guard.simulator import mock_completion, mock_http_error
from tests.harness import DIALECT_PATHS, build_request, wait_until
from tests.observability.observers import MetricsSnapshot, ParsedStatusPage, fetch_status_page

HTTP_402_REASON = describe_error(ErrorKey("http_error", "HTTP 402"))


def test_search_finds_a_request_that_is_too_old_to_be_listed(guard):
    response = guard.post_completion(scenario="http_503,bad_json*2", json_mode=True)
    for _ in range(50):
        guard.post_completion(scenario="content_filter")
    request_id = response.headers["x-request-id"]

    assert "The latest 20 of 51." in fetch_status_page(guard, request_count=51).text
    text = fetch_status_page(guard, request_id=request_id).text
    assert f"1 request found Back to the overview {request_id} Copy rejected" in text
    assert f"1. first {describe_step('first')} http_error primary HTTP 503" in text
    assert f"2. retry {describe_step('retry')} invalid_json not_json primary HTTP 200" in text
    assert describe_stop_reason(guard.records[0].gave_up) in text


def test_each_truncation_cause_and_http_status_has_specific_advice(guard):
    advice_by_scenario = {
        "length_context": "Shorten the prompt",
        "length_reasoning": "max_tokens to",
        "http_401": "Check the API key",
        "http_402": "Top up",
        "error": "fallback",
    }
    for scenario in advice_by_scenario:
        guard.post_completion(scenario=scenario, token_limit=1000, headers={"x-request-id": scenario})
    overview_text = fetch_status_page(guard, request_count=5).text

    for scenario, advice in advice_by_scenario.items():
        assert advice in overview_text
        assert advice in fetch_status_page(guard, request_id=scenario).text


def test_profile_advice_shows_a_base_url_that_recovers_the_request(guard):
    assert guard.post_completion(scenario="drop,ok", stream=True).outcome == "incomplete_response"
    base_url = next(text for text in fetch_status_page(guard, request_count=1).snippets if text.startswith(guard.url))
    path = base_url.removeprefix(guard.url) + "/chat/completions"
    body = json.dumps(build_request(stream=True, prompt="Where is Hangzhou?"))

    assert guard.send_request("POST", path, body, {"x-simulate": "drop,ok"}).outcome == "ok"
    assert guard.last_record.is_recovered


def test_headline_names_the_error_of_most_requests(guard):
    for scenario in ("ok", *["http_402"] * 40):
        guard.post_completion(scenario=scenario)
    page = fetch_status_page(guard, request_count=41)

    assert page.text.startswith(f"Requests are failing: {HTTP_402_REASON} 40 of 41 requests")
    assert " ago. Top up" in page.text
    assert page.tiles == {"Passed": 1, "Failed": 40}


@pytest.mark.parametrize("enforce", [True, False], ids=["enforcing", "monitoring"])
def test_unreachable_upstream_is_counted_as_failed(harness, enforce):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        guard = harness.start_proxy(f"http://127.0.0.1:{closed_port.getsockname()[1]}", policy={"enforce": enforce})
        assert [guard.post_completion(stream=stream).status for stream in (False, True, False)] == [502] * 3
    page = fetch_status_page(guard, request_count=3)
    reason = describe_error(ErrorKey("upstream_unreachable", "connect"))

    assert page.text.startswith(f"Requests are failing: {reason} 3 of 3 requests")
    assert page.tiles == {"Failed": 3}


def test_client_timeouts_during_generation_are_counted_as_abandoned(guard):
    for number in range(3):
        headers = {"x-simulate": "stall", "x-request-id": f"timeout-{number}"}
        timeout = httpx.Timeout(30, read=0.2)
        with pytest.raises(httpx.ReadTimeout):
            guard.client.post(guard.url + DIALECT_PATHS["chat"], json=build_request(), headers=headers, timeout=timeout)
    page = fetch_status_page(guard, request_count=3)
    reason = describe_error(ErrorKey("client_left", "generating"))

    assert page.text.startswith(f"Requests are failing: {reason} 3 of 3 requests")
    assert page.tiles == {"Abandoned": 3}
    assert all(f"timeout-{number}" in page.text for number in range(3))


def test_allowed_truncations_are_not_counted_as_passed(guard):
    for _ in range(5):
        assert guard.post_completion(scenario="length", profile="allow-length").status == 200
    page = fetch_status_page(guard, request_count=5)

    assert page.headline == "5 truncated completions allowed"
    assert page.tiles == {"Allowed": 5}


def test_handover_is_counted_as_allowed_and_not_as_a_recovery(start_proxy):
    guard = start_proxy(policy={"hand_over": ["unknown_tool"]})
    assert guard.post_completion(scenario="unknown_tool", tools=True).status == 200
    page = fetch_status_page(guard, request_count=1)

    assert page.headline == "1 bad completion allowed"
    assert "invalid_tool_call unknown_tool 1 allowed" in page.text
    assert len(guard.last_record.attempts) == 2
    assert MetricsSnapshot(guard).sum_samples("recoveries_total") == 0


# An aborted stream would not be retried, because its text would already have been sent.
@pytest.mark.parametrize(("stream", "retry_count"), [(False, 3), (True, 2)], ids=["non_streaming", "streaming"])
def test_monitor_mode_separates_would_retry_from_would_reject(start_proxy, stream, retry_count):
    guard = start_proxy(policy={"enforce": False})
    for scenario in ("busy", "aborted", "empty", "length", "content_filter", "unknown_reason", "http_503"):
        guard.post_completion(scenario=scenario, stream=stream)
    page = fetch_status_page(guard, request_count=7)
    billed_tokens = sum(record.attempts[0].billed_tokens for record in guard.records)

    assert page.tiles == {"Would be retried": retry_count, "Would be rejected": 6 - retry_count, "Failed": 1}
    assert f"Tokens in bad completions {billed_tokens:,} " in page.text


def test_monitor_mode_counts_a_dropped_stream_as_failed(start_proxy):
    guard = start_proxy(policy={"enforce": False})
    guard.post_completion(scenario="drop", stream=True)

    assert fetch_status_page(guard, request_count=1).tiles == {"Failed": 1}


def test_monitor_mode_says_that_a_bad_completion_reached_the_app(start_proxy):
    guard = start_proxy(policy={"enforce": False})
    guard.post_completion(scenario="cut_tool_call", tools=True, headers={"x-request-id": "truncated"})
    overview = fetch_status_page(guard, request_count=1)

    for page in (overview, fetch_status_page(guard, request_id="truncated")):
        assert re.search(r"With enforce = false, the app got the \w+ unchanged", page.text)
        assert "was passed on" not in page.text
    assert "Enforcing would add about" in overview.text


def test_profile_with_enforce_false_is_counted_separately(start_proxy):
    guard = start_proxy(profiles={"trial": {"enforce": False}})
    guard.post_completion(scenario="length")
    guard.post_completion(scenario="length", profile="trial")

    assert fetch_status_page(guard, request_count=2).tiles == {"Would be rejected": 1, "Rejected": 1}


def test_alarm_clears_when_the_upstream_recovers(guard):
    for scenario in ["http_503"] * 20 + ["ok"] * 3:
        guard.post_completion(scenario=scenario)
    page = fetch_status_page(guard, request_count=23)

    assert page.headline == "20 requests failed"
    assert "The last failure was" in page.text


def test_successful_model_list_does_not_clear_the_alarm(guard):
    for _ in range(3):
        guard.post_completion(scenario="http_402")
    for _ in range(20):
        guard.send_request("GET", "/models")

    assert fetch_status_page(guard, request_count=23).headline.startswith("Requests are failing")


def test_apps_are_sorted_by_wasted_money_or_by_lost_requests(deepseek, start_proxy):
    guard = start_proxy(prices={"deepseek-flash": {"cache_hit": 0.1, "cache_miss": 1, "output": 2}})
    for _ in range(3):
        truncated = mock_completion("Hel", finish_reason="length", completion_tokens=30_000)
        deepseek.enqueue_responses(truncated, mock_completion("Hello"))
        guard.post_completion(profile="regenerate", token_limit=30_000, headers={"x-finish-guard-client": "digest"})
    for scenario in ("content_filter", "ok", "ok", "ok", "ok") * 4:
        guard.post_completion(scenario=scenario, headers={"x-finish-guard-client": "helpdesk"})
    text = fetch_status_page(guard, request_count=23).text
    apps, errors = text.partition("Apps, by wasted money")[2].split("Errors, and what to do")
    apps_by_loss = fetch_status_page(guard, order="lost").text.partition("Apps, by lost")[2]

    assert apps.index("digest") < apps.index("max_tokens to") < apps.index("helpdesk")
    assert errors.index("output_truncated") < errors.index("max_tokens to") < errors.index("content_filter")
    assert apps_by_loss.index("helpdesk") < apps_by_loss.index("digest")


def test_search_finds_an_app_by_its_name_or_a_substring(guard):
    guard.post_completion(scenario="length", headers={"x-finish-guard-client": "invoices"})
    guard.post_completion(scenario="content_filter", headers={"x-finish-guard-client": "helpdesk"})

    for query in ({"request_id": "invoices"}, {"app": "invoices"}):
        page = fetch_status_page(guard, request_count=2, **query)
        assert page.tiles == {"Rejected": 1}
        assert "content_filter" not in page.text
    assert "Apps with a matching name: invoices" in fetch_status_page(guard, request_id="Invo").text


def test_503_on_the_model_list_is_counted_as_failed(deepseek, guard):
    deepseek.enqueue_responses(mock_http_error(503))
    assert guard.send_request("GET", "/models", headers={"x-request-id": "listing"}).status == 503

    assert fetch_status_page(guard, request_count=1).tiles == {"Failed": 1}
    assert describe_error(ErrorKey("http_error", "HTTP 503"))[1:] in fetch_status_page(guard, request_id="listing").text


@pytest.mark.parametrize("auth", [{}, {"client_keys": {"app": "key-1"}}], ids=["no_auth", "client_keys"])
def test_favicon_requests_without_a_key_raise_no_alarm(start_proxy, auth):
    guard = start_proxy(auth=auth, reporting={"port": 0})
    assert all(guard.send_request("GET", "/favicon.ico").status in (401, 404) for _ in range(5))
    wait_until(lambda: len(guard.records) == 5)
    page = ParsedStatusPage(guard.client.get(f"http://127.0.0.1:{guard.listeners[1].getsockname()[1]}/status").content)

    assert page.headline == "No bad completions"
    assert page.tiles == {"Other path": 5}


def test_alarm_for_mixed_errors_counts_the_most_common_one(guard):
    for scenario in ("http_402", "content_filter", "length", "content_filter", "unknown_reason"):
        guard.post_completion(scenario=scenario)
    text = fetch_status_page(guard, request_count=5).text

    assert text.startswith("Requests are failing, for 4 reasons 5 of 5 requests")
    assert f"The most common reason, for 2 of them: {describe_error(ErrorKey('content_filter'))}" in text


def test_alarm_title_names_an_error_that_most_failures_share(guard):
    for scenario in ("http_402", "http_402", "length"):
        guard.post_completion(scenario=scenario)
    text = fetch_status_page(guard, request_count=3).text

    assert text.startswith(f"Requests are failing, most because {HTTP_402_REASON} 3 of 3 requests")
    assert "got no usable completion, 2 for that reason." in text


def test_search_reports_a_prefix_match_and_accepts_a_pasted_field(guard):
    guard.post_completion(scenario="length", headers={"x-request-id": "doc-17"})
    text = fetch_status_page(guard, request_count=1, request_id="doc-1").text

    assert text.startswith("No exact match for doc-1 ")
    assert "1 other request whose id has this prefix" in text
    for query in ('"doc-17"', "'doc-17'", "request_id=doc-17", '"request_id": "doc-17",', "X-Request-Id: doc-17"):
        assert fetch_status_page(guard, request_id=query).headline == "1 request found", query
