"""The cost of wasted tokens."""

import pytest

from finish_guard.models.completion import TokenUsage
from finish_guard.models.records import AttemptRecord, RequestRecord
from finish_guard.observability.prices import Cost
from finish_guard.observability.summary.counts import LabelLimiter, RequestCounts
from finish_guard.observability.summary.usage_report import UsageReport
from finish_guard.settings.model import Price

FLASH_PRICE = Price(cache_hit=1, cache_miss=10, output=100)
PRO_PRICE = Price(cache_hit=0, cache_miss=0, output=1)
FREE_REASONING_PRICE = FLASH_PRICE.model_copy(update={"reasoning": 0})
USAGE = TokenUsage(prompt=3_000_000, cache_hit=2_000_000, completion=7_000_000, reasoning=4_000_000)
TOKEN_COUNT = 10_000_000
UNPRICED_COST = Cost(TOKEN_COUNT, unpriced_tokens=TOKEN_COUNT)


@pytest.mark.parametrize(
    ("upstream", "response_model", "prices", "expected_cost"),
    [
        pytest.param("primary", None, {"flash": FLASH_PRICE}, Cost(TOKEN_COUNT, 712), id="each-kind-at-its-price"),
        pytest.param("primary", None, {"flash": FREE_REASONING_PRICE}, Cost(TOKEN_COUNT, 312), id="reasoning-price"),
        pytest.param("primary", "flash-0901", {"flash": FLASH_PRICE}, Cost(TOKEN_COUNT, 712), id="requested-model"),
        pytest.param(
            "primary", "pro", {"flash": FLASH_PRICE, "pro": PRO_PRICE}, Cost(TOKEN_COUNT, 7), id="response-model-first"
        ),
        pytest.param("backup", "other", {"flash": FLASH_PRICE}, UNPRICED_COST, id="fallback-model"),
        pytest.param("primary", None, {}, UNPRICED_COST, id="no-prices"),
    ],
)
def test_waste_is_the_cost_of_the_discarded_attempt(upstream, response_model, prices, expected_cost):
    discarded_attempt = AttemptRecord(
        1, "first", upstream, verdict="aborted", token_usage=USAGE, response_model=response_model, next_step="retry"
    )
    delivered_attempt = AttemptRecord(2, "retry", "primary", token_usage=USAGE)
    request = RequestRecord("id", model="flash", attempts=[discarded_attempt, delivered_attempt], verdict="complete")
    counts = RequestCounts()
    counts.record_request(request, LabelLimiter(max_apps=1, max_models=2))

    assert UsageReport(counts, prices).wasted == pytest.approx(expected_cost)
