import pytest
from hypothesis import given
from hypothesis import strategies as st

from finish_guard.continuation import usage
from finish_guard.models.errors import ErrorDetail
from finish_guard.retry.limiter import RetryBudget
from finish_guard.retry.policy import RetryContext, decide_retry
from finish_guard.retry.state import RetryState
from finish_guard.settings.policy import Policy, RetrySettings
from finish_guard.streaming.relay import SentOutput
from finish_guard.streaming.response_parser import TEXT
from finish_guard.upstream.headers import parse_retry_after
from finish_guard.upstream.outlier_detection import OutlierDetector
from tests.offline import build_failed_result, build_params


def build_decision(code="aborted", state=None, settings=None, sent_output=None, jitter=1, **context):
    result = build_failed_result(ErrorDetail(code), build_params(), sent_output=sent_output)
    retry_context = RetryContext(jitter=jitter, **context)
    return decide_retry(result, state or RetryState(), retry_context, Policy(), settings or RetrySettings())


def test_backoff_doubles_up_to_its_limit_with_full_jitter():
    state = RetryState()
    delays = []
    for _ in range(5):
        decision = build_decision(state=state, settings=RetrySettings(attempts=9, max_backoff=3))
        state = decision.state
        delays.append(decision.delay)

    assert delays == [0.5, 1, 2, 3, 3]
    assert build_decision(jitter=0).delay == 0
    assert build_decision(jitter=0, retry_after=7).delay == 7
    assert build_decision(has_untried_host=True).delay == 0


@pytest.mark.parametrize(
    ("arguments", "expected_reason"),
    [
        pytest.param({"state": RetryState(counted_attempts=3)}, "attempts", id="last-attempt"),
        pytest.param({"elapsed": 899.9}, "deadline", id="backoff-passes-deadline"),
        pytest.param({"retry_after": 3600}, "deadline", id="retry-after-passes-deadline"),
        pytest.param({"retry_after": 3, "seconds_until_status_deadline": 3.2}, "header_hold", id="headers-due"),
        pytest.param({"retry_denial": "budget"}, "budget", id="no-budget"),
        pytest.param({"sent_output": SentOutput(TEXT, b"Hi")}, "output_sent", id="text-sent"),
        pytest.param({"can_merge": False}, "output_sent", id="events-cannot-be-merged"),
        pytest.param({"code": "content_filter"}, "not_retryable", id="content-filter"),
        pytest.param({"code": "upstream_timeout"}, "not_retryable", id="non-streaming-timeout"),
        pytest.param({"code": "empty_output", "state": RetryState(("first", "resample"))}, "resamples", id="resampled"),
    ],
)
def test_stop_decision_has_the_error_and_a_reason(arguments, expected_reason):
    decision = build_decision(**arguments)

    assert decision.reason == expected_reason
    assert decision.error == ErrorDetail(arguments.get("code", "aborted"), stop_reason=expected_reason)


@given(st.lists(st.tuples(st.floats(0, 0.2), st.integers(0, 5)), max_size=300))
def test_retries_never_exceed_budget(requests):
    budget = RetryBudget(0.2, 1, now=0)
    now = 0
    retries = 0
    for delay, retry_count in requests:
        now += delay
        budget.deposit()
        for _ in range(retry_count):
            if budget.can_withdraw(now):
                budget.withdraw()
                retries += 1
    assert retries <= 0.2 * len(requests) + now + 10 + 1e-6


def test_requests_and_elapsed_time_both_refill_budget():
    by_requests = RetryBudget(0.2, 0, now=0)
    by_time = RetryBudget(0, 0.05, now=0)
    for _ in range(5):
        assert not by_requests.can_withdraw(0)
        by_requests.deposit()
    assert by_requests.can_withdraw(0)
    assert (by_time.can_withdraw(0), by_time.can_withdraw(10)) == (False, True)


def test_failing_host_is_ejected_then_probed_by_one_request():
    detector = OutlierDetector(skip_after=2, skip_for=30)
    detector.record_failure(0)
    assert not detector.is_ejected(1)
    detector.record_failure(1)
    assert (detector.is_ejected(30), detector.is_ejected(31)) == (True, False)
    detector.start_probe(31)
    assert detector.is_ejected(32)
    detector.record_success()
    assert not detector.is_ejected(32)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        pytest.param(b"2", 2, id="seconds"),
        pytest.param(b"Thu, 01 Jan 1970 00:01:00 GMT", 50, id="http-date"),
        pytest.param(b"-1", None, id="negative"),
        pytest.param(b"nan", None, id="nan"),
        pytest.param(b"\xff", None, id="non-ascii"),
        pytest.param(None, None, id="absent"),
    ],
)
def test_retry_after_is_parsed_to_seconds(value, seconds):
    assert parse_retry_after(value, unix_time=10) == seconds


def test_usage_is_summed_per_field():
    first = {"a": 1, "b": {"c": 2}, "d": 1, "tier": "x"}
    second = {"a": 2, "b": {"c": 3}, "d": None, "e": 4, "tier": "y"}
    assert usage.sum_usage(first, second) == {"a": 3, "b": {"c": 5}, "d": 1, "e": 4, "tier": "y"}
