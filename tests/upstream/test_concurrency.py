"""The concurrency limiter against a simulated account, on a virtual clock."""

import asyncio
import random
import sys
from contextlib import closing

import pytest

from finish_guard.models.errors import ErrorDetail, UpstreamErrorResponse
from finish_guard.upstream import concurrency
from finish_guard.upstream.concurrency import ConcurrencyLimiter, ConcurrencyLimiters, ConcurrencySnapshot
from finish_guard.upstream.fair_queue import QueueTicket
from finish_guard.upstream.rate_limit_errors import is_quota_exhausted
from tests.upstream.virtual_clock import VirtualClockLoop

DURATION_SECONDS = 20
LATENCY_SECONDS = 0.05
MESSAGE = (
    "Too many requests. Your current concurrency is {}, which exceeds your concurrency limit of {} "
    "based on your remaining balance."
)
parametrize_stated_limit = pytest.mark.parametrize("states_limit", [True, False], ids=["stated", "unstated"])


@pytest.fixture
def run_coroutine(monkeypatch):
    random.seed(1)
    with closing(VirtualClockLoop()) as loop:
        monkeypatch.setattr(concurrency, "monotonic", loop.time)
        yield loop.run_until_complete


def get_time():
    return asyncio.get_running_loop().time()


def build_rejection(message="Too many requests.", retry_after=None):
    response = UpstreamErrorResponse(429, [], b"", retry_after)
    return ErrorDetail("upstream_error", upstream_status=429, upstream_message=message, http_error=response)


def create_ticket(app=None, is_batch=False):
    return QueueTicket(app, is_batch)


class Account:
    def __init__(self, limit, states_limit=True, spread=0.0, retry_after=None):
        self.limit = limit
        self.states_limit = states_limit
        self.spread = spread
        self.retry_after = retry_after
        self.in_flight = 0
        self.rejection_times = []

    async def send(self):
        """Returns the 429, if there is one."""
        await asyncio.sleep(LATENCY_SECONDS * random.uniform(0.5, 1))
        rejection = None
        if self.in_flight >= self.limit:
            self.rejection_times.append(get_time())
            message = MESSAGE.format(self.in_flight + 1, self.limit) if self.states_limit else "Too many requests."
            rejection = build_rejection(message, self.retry_after)
        else:
            self.in_flight += 1
            await asyncio.sleep(DURATION_SECONDS * random.uniform(1 - self.spread, 1 + self.spread))
            self.in_flight -= 1
        await asyncio.sleep(LATENCY_SECONDS * random.uniform(0.5, 1))
        return rejection


async def send_request(limiter, account, is_batch=True):
    ticket = create_ticket(is_batch=is_batch)
    while True:
        with await limiter.acquire(ticket) as permit:
            rejection = await account.send()
            if rejection is None:
                return permit.record_accepted()
            permit.record_rejection(rejection)


async def run_job(limiters, account, request_count):
    """Returns its duration as a multiple of the ideal one."""
    started_at = get_time()
    ideal_seconds = request_count / max(1, account.limit) * DURATION_SECONDS
    await asyncio.gather(*(send_request(limiters[index % len(limiters)], account) for index in range(request_count)))
    assert not any(limiter.is_in_use for limiter in limiters)
    return (get_time() - started_at) / ideal_seconds


async def get_start_order(tickets):
    limiter = ConcurrencyLimiter(1)
    order = []

    async def start(name, ticket):
        with await limiter.acquire(ticket):
            order.append(name)

    with limiter.try_acquire(create_ticket()):
        tasks = [asyncio.create_task(start(name, ticket)) for name, ticket in tickets.items()]
        await asyncio.sleep(0)
    await asyncio.gather(*tasks)
    return order


@parametrize_stated_limit
@pytest.mark.parametrize("spread", [0, 0.5], ids=["equal-durations", "varied-durations"])
def test_bulk_job_takes_nearly_the_ideal_time_with_few_429s(run_coroutine, states_limit, spread):
    account = Account(20, states_limit, spread)
    assert run_coroutine(run_job([ConcurrencyLimiter(None)], account, 500)) < 1.1
    assert len(account.rejection_times) < 1.2 * 500


@parametrize_stated_limit
@pytest.mark.parametrize("spread", [0, 0.5], ids=["equal-durations", "varied-durations"])
def test_three_replicas_converge_on_one_limit(run_coroutine, states_limit, spread):
    account = Account(20, states_limit, spread)
    assert run_coroutine(run_job([ConcurrencyLimiter(None) for _ in range(3)], account, 500)) < 1.25
    assert len(account.rejection_times) < 2 * 500


def test_retry_after_on_every_429_does_not_slow_a_job(run_coroutine):
    assert run_coroutine(run_job([ConcurrencyLimiter(None)], Account(20, spread=0.5, retry_after=1), 500)) < 1.1


@parametrize_stated_limit
@pytest.mark.parametrize("limit", [4, 20, 100])
def test_limit_is_followed_when_it_halves_and_doubles(run_coroutine, states_limit, limit):
    async def change_limit():
        account = Account(limit, states_limit, spread=0.5)
        job = asyncio.create_task(run_job([ConcurrencyLimiter(None)], account, 20 * limit))
        await asyncio.sleep(3 * DURATION_SECONDS)
        for account.limit in (limit // 2, limit, 2 * limit):
            await asyncio.sleep(3 * DURATION_SECONDS)
            samples = [await asyncio.sleep(1, account.in_flight) for _ in range(DURATION_SECONDS)]
            assert 0.9 * account.limit <= sum(samples) / len(samples) <= account.limit
        await job

    run_coroutine(change_limit())


def test_capacity_that_direct_callers_release_is_used(run_coroutine):
    async def share_account():
        account = Account(20, spread=0.5)
        account.in_flight = 15
        limiter = ConcurrencyLimiter(None)
        job = asyncio.create_task(run_job([limiter], account, 200))
        await asyncio.sleep(5 * DURATION_SECONDS)
        assert limiter.limit == 5
        account.in_flight -= 15
        await asyncio.sleep(2 * DURATION_SECONDS)
        assert limiter.limit == 20
        await job

    run_coroutine(share_account())


def test_429s_with_nothing_in_flight_are_paced_by_a_growing_delay(run_coroutine):
    async def fill_account():
        account = Account(0)
        job = asyncio.create_task(run_job([ConcurrencyLimiter(None)], account, 10))
        await asyncio.sleep(60)
        probe_times = account.rejection_times[10:]
        assert 10 < len(probe_times) < 30
        assert probe_times[1] - probe_times[0] < 1 < probe_times[-1] - probe_times[-2]
        account.limit = 10
        await asyncio.sleep(8)
        assert account.in_flight == 10
        await job

    run_coroutine(fill_account())


def test_request_that_is_always_rejected_does_not_block_the_queue(run_coroutine):
    async def run_job_behind_rejected_request():
        limiter = ConcurrencyLimiter(None)
        rejected = asyncio.create_task(send_request(limiter, Account(0, states_limit=False)))
        await asyncio.sleep(30)
        async with asyncio.timeout(7 * DURATION_SECONDS):
            await asyncio.gather(*(send_request(limiter, account) for _ in range(100)))
        rejected.cancel()
        await asyncio.wait([rejected])

    account = Account(20)
    run_coroutine(run_job_behind_rejected_request())


@pytest.mark.parametrize(("retry_after", "expected_seconds"), [(7, 7), (86400, 60)], ids=["short", "capped"])
def test_retry_after_pauses_every_request(run_coroutine, retry_after, expected_seconds):
    async def measure_pause():
        limiter = ConcurrencyLimiter(None)
        limiter.try_acquire(create_ticket()).record_rejection(build_rejection(retry_after=retry_after))
        started_at = get_time()
        await limiter.acquire(create_ticket())
        return get_time() - started_at

    assert run_coroutine(measure_pause()) == pytest.approx(expected_seconds)


def test_stated_limit_applies_from_the_first_429_and_is_forgotten_when_unused(run_coroutine):
    limiters = ConcurrencyLimiters(None)
    limiter = limiters.get_limiter(1, "model")
    permits = [limiter.try_acquire(create_ticket()) for _ in range(50)]
    assert limiters.get_snapshots() == []
    permits[0].record_rejection(build_rejection(MESSAGE.format(6, 5)))
    assert limiters.get_snapshots() == [ConcurrencySnapshot("model", 5, 49, 0, is_low_balance=True)]
    assert limiter.try_acquire(create_ticket()) is None
    assert limiters.get_limiter(2, "model").try_acquire(create_ticket())
    assert limiters.get_limiter(1, "other-model").try_acquire(create_ticket())
    for permit in permits:
        permit.release()
    run_coroutine(asyncio.sleep(concurrency.MAX_UNUSED_LIMIT_SECONDS + 1))
    assert limiters.get_snapshots() == []
    assert all(limiter.try_acquire(create_ticket()) for _ in range(50))


@pytest.mark.parametrize("message", [MESSAGE.format(21, 20), "Too many requests."], ids=["stated", "unstated"])
def test_429s_that_arrive_after_the_accepted_requests_have_finished_do_not_lower_the_limit(run_coroutine, message):
    limiter = ConcurrencyLimiter(None)
    permits = [limiter.try_acquire(create_ticket()) for _ in range(100)]
    for permit in permits[:20]:
        with permit:
            permit.record_accepted()
    for permit in permits[20:]:
        permit.record_rejection(build_rejection(message))
    assert limiter.limit == 20


def test_limit_is_not_raised_while_it_is_not_in_use(run_coroutine):
    async def send_below_limit():
        account = Account(5)
        limiter = ConcurrencyLimiter(None)
        await run_job([limiter], account, 10)
        await run_job([limiter], account, 3)
        return limiter.limit

    assert run_coroutine(send_below_limit()) == 5


def test_max_concurrency_is_never_exceeded(run_coroutine):
    account = Account(5)
    assert run_coroutine(run_job([ConcurrencyLimiter(5)], account, 50)) < 1.1
    assert account.rejection_times == []


def test_apps_are_scheduled_round_robin_and_batch_requests_start_last(run_coroutine):
    names = ["x1", "x2", "y1", "a1", "a2", "a3", "b1", "b2"]
    tickets = {name: create_ticket(app=name[0], is_batch=name[0] in "xy") for name in names}
    assert run_coroutine(get_start_order(tickets)) == ["a1", "b1", "a2", "b2", "a3", "x1", "y1", "x2"]


def test_retry_starts_before_newer_requests(run_coroutine):
    retried_ticket = create_ticket("a")
    ConcurrencyLimiter(None).try_acquire(retried_ticket)
    tickets = {"b1": create_ticket("b"), "a2": create_ticket("a"), "a1": retried_ticket}
    assert run_coroutine(get_start_order(tickets)) == ["a1", "b1", "a2"]


@pytest.mark.parametrize("is_cancelled_first", [True, False], ids=["before-release", "after-release"])
def test_cancellation_during_a_release_leaks_no_permit(run_coroutine, is_cancelled_first):
    async def cancel_waiter():
        limiter = ConcurrencyLimiter(1)
        permit = limiter.try_acquire(create_ticket())
        cancelled, other = (asyncio.create_task(limiter.acquire(create_ticket())) for _ in range(2))
        await asyncio.sleep(0)
        steps = [cancelled.cancel, permit.release]
        for step in steps if is_cancelled_first else reversed(steps):
            step()
        (await other).release()
        assert cancelled.cancelled()
        assert limiter.is_idle

    run_coroutine(cancel_waiter())


@pytest.mark.slow
def test_work_per_request_does_not_grow_with_the_queue(run_coroutine):
    async def count_calls_per_request(request_count):
        limiter = ConcurrencyLimiter(20)
        account = Account(20)
        events = []
        tasks = [asyncio.create_task(send_request(limiter, account)) for _ in range(request_count)]
        sys.setprofile(lambda *_: events.append(None))
        try:
            await asyncio.sleep(1)
            for task in tasks[20::2]:
                task.cancel()
            await asyncio.wait(tasks)
        finally:
            sys.setprofile(None)
        assert limiter.is_idle
        return len(events) / request_count

    assert run_coroutine(count_calls_per_request(5000)) < 1.2 * run_coroutine(count_calls_per_request(500))


def test_model_names_do_not_grow_the_table_or_evict_a_limiter_in_use(run_coroutine):
    limiters = ConcurrencyLimiters(None)
    limiter_in_use = limiters.get_limiter(1, "model")
    limiter_in_use.try_acquire(create_ticket())
    for index in range(3 * concurrency.MAX_UNUSED_LIMITERS):
        limiters.get_limiter(1, f"model-{index}").try_acquire(create_ticket()).record_rejection(build_rejection())
    assert len(limiters) <= concurrency.MAX_UNUSED_LIMITERS + 1
    assert limiters.get_limiter(1, "model") is limiter_in_use


@pytest.mark.parametrize(
    ("error_body", "expected"),
    [
        pytest.param({"error": {"code": "insufficient_quota"}}, True, id="code"),
        pytest.param({"error": {"type": "exceeded_current_quota_error"}}, True, id="type"),
        pytest.param({"error": "Insufficient balance"}, True, id="string-error"),
        pytest.param({"message": "Rate limit exceeded: free-models-per-day"}, True, id="daily-quota"),
        pytest.param({"error": {"message": "Request too large for m on tokens per min"}}, True, id="too-large"),
        pytest.param({"error": {"message": MESSAGE.format(6, 5)}}, False, id="low-balance"),
        pytest.param({"error": {"code": "rate_limit_exceeded", "message": "requests per min"}}, False, id="rate"),
        pytest.param({"error": {"code": [], "message": 1}}, False, id="wrong-types"),
        pytest.param(None, False, id="not-json"),
    ],
)
def test_exhausted_quota_is_distinguished_from_a_limit(error_body, expected):
    assert is_quota_exhausted(error_body) is expected
