"""The upstream's `x-should-retry` and `retry-after-ms` headers are obeyed."""

import pytest

from finish_guard.simulator import mock_completion, mock_http_error

NO_RETRY = {"x-should-retry": "false"}


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("profile", [None, "batch"])
def test_host_that_forbids_retry_gets_one_request(deepseek, guard, status, profile):
    deepseek.enqueue_responses(mock_http_error(status, headers=NO_RETRY))
    response = guard.post_completion(profile=profile)

    assert (response.status, response.headers["x-should-retry"], len(deepseek.requests)) == (status, "false", 1)


def test_rejected_correction_is_not_resent_when_retry_is_forbidden(deepseek, guard):
    deepseek.enqueue_responses(mock_completion(), mock_http_error(422, headers=NO_RETRY))

    assert (guard.post_completion().status, len(deepseek.requests)) == (422, 2)


def test_chained_proxies_do_not_multiply_attempts(harness, deepseek, guard):
    deepseek.default_response = mock_completion(finish_reason="aborted")

    assert (harness.start_proxy(guard.url).post_completion().outcome, len(deepseek.requests)) == ("aborted", 3)


def test_fallback_is_tried_and_host_that_forbids_retry_is_not(harness, deepseek, start_proxy):
    fallback = harness.start_simulator()
    guard = start_proxy(fallbacks=[{"url": fallback.url, "proxy": ""}])
    deepseek.enqueue_responses(mock_http_error(503, headers=NO_RETRY))
    fallback.enqueue_responses(mock_http_error(503), mock_completion("Hi"))

    assert (guard.post_completion().text, len(deepseek.requests), len(fallback.requests)) == ("Hi", 1, 2)


@pytest.mark.parametrize(
    ("headers", "min_delay_seconds"),
    [
        pytest.param({"retry-after-ms": "200", "retry-after": "9999"}, 0.19, id="milliseconds take precedence"),
        pytest.param({"retry-after-ms": "soon", "retry-after": "0.2"}, 0.19, id="invalid milliseconds are ignored"),
    ],
)
def test_retry_is_delayed_by_header(deepseek, guard, headers, min_delay_seconds):
    deepseek.enqueue_responses(mock_http_error(503, headers=headers), mock_completion("Hi"))

    assert guard.post_completion().text == "Hi"
    first, second = guard.last_record.attempts
    assert second.started_at - first.started_at >= min_delay_seconds
