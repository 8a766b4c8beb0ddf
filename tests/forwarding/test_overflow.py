"""A 429 from the primary must not become a failure or a flood because of what else is configured or sent."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from finish_guard.simulator import mock_completion, mock_http_error, mock_raw_response
from finish_guard.simulator.scenarios import TEXT

QUOTA_ERROR = mock_raw_response(b'{"error":{"message":"No quota.","code":"insufficient_quota"}}', status=429)


@pytest.mark.parametrize("rejection", [mock_http_error(402), QUOTA_ERROR], ids=["402", "quota-429"])
def test_overflow_that_the_fallback_rejects_waits_for_the_primary(harness, deepseek, start_proxy, rejection):
    deepseek.concurrency.limit = 2
    deepseek.default_response = mock_completion(TEXT, headers_delay=0.1)
    fallback = harness.start_simulator()
    fallback.default_response = rejection
    proxy = start_proxy(
        fallbacks=[{"url": fallback.url, "api_key": "sk-fallback", "proxy": ""}],
        auth={"trust_network": True},
        retry={"budget_ratio": 0, "budget_per_second": 0},
    )
    with ThreadPoolExecutor(6) as executor:
        statuses = list(executor.map(lambda _: proxy.post_completion().status, range(6)))

    assert statuses == [200] * 6
    assert fallback.requests


def test_429_with_a_tiny_retry_after_still_backs_off(deepseek, start_proxy):
    deepseek.default_response = mock_http_error(429, headers={"retry-after-ms": "1"})

    assert start_proxy(timeouts={"hold_json_headers": 0.5}).post_completion().status == 429
    assert len(deepseek.requests) < 10
