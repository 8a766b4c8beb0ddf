"""Two replicas behind each load balancer restart sequentially under load, and no request fails or is truncated."""

import asyncio
import itertools
import re
from collections import Counter

import httpx
import pytest

from tests.deploy import daemons
from tests.harness import DIALECT_PATHS, build_request, wait_until
from tests.process import start_cli

WORKER_COUNT = 240
SHAPES = [
    (dialect, {"stream": stream, **extra})
    for dialect in DIALECT_PATHS
    for stream in (True, False)
    for extra in ([{}] if dialect == "fim" else [{}, {"tools": True}, {"json_mode": True}])
]
# The length, 7, is coprime with the 20 request shapes, so every combination occurs.
SCENARIOS = ["slow", "queued", "slow", "busy,slow", "slow", "ok", "slow"]
# IDs, timestamps and keep-alives differ between two valid responses. All other bytes must match.
NONDETERMINISTIC_BYTES = re.compile(rb'[0-9a-f]{8}-[0-9a-f-]{27}|"created(_at)?": ?\d+|: keep-alive\n\n|\A\n+')
# Without these settings, the proxy would insert heartbeat events on a slow machine.
NO_HEARTBEATS = {
    f"FINISH_GUARD_{name}": "600" for name in ("TIMEOUTS__HEARTBEAT", "TIMEOUTS__HOLD_STREAM_HEADERS", "POLICY__HOLD")
}
# The `output_format` adaptation lengthens a Messages prompt, so its usage would differ from the direct response's.
NO_ADAPTATIONS = {"FINISH_GUARD_POLICY__ADAPTATIONS": "[]"}


def create_client(url):
    """Each worker needs its own client, because httpx's pool is slow when hundreds of tasks share it."""
    return httpx.AsyncClient(base_url=url, timeout=300, trust_env=False, verify=False, http2=True)


class LoadGenerator:
    """Workers that send requests back to back and never retry."""

    def __init__(self):
        self.outcomes = Counter()
        self.in_flight = set()
        self.is_stopping = False
        self._request_numbers = itertools.count()
        self._expected_bodies = []

    async def record_expected_bodies(self, simulator_url):
        async with create_client(simulator_url) as client:
            for shape in SHAPES:
                status, body = await self._send_request(client, shape, "ok", 0)
                assert status == 200
                self._expected_bodies.append(body)

    async def run_worker(self, url):
        async with create_client(url) as client:
            while not self.is_stopping:
                self.in_flight.add(number := next(self._request_numbers))
                self.outcomes[await self._get_outcome(client, number)] += 1
                self.in_flight.remove(number)

    async def wait_for_requests(self, request_count):
        target = self.outcomes.total() + request_count
        while self.outcomes.total() < target:
            await asyncio.sleep(0.05)

    async def _get_outcome(self, client, number):
        index = number % len(SHAPES)
        try:
            status, body = await self._send_request(client, SHAPES[index], SCENARIOS[number % len(SCENARIOS)], number)
        except httpx.HTTPError as error:
            return repr(error)
        return (
            "complete"
            if (status, body) == (200, self._expected_bodies[index])
            else f"{status} {SHAPES[index]} {body[-200:]}"
        )

    async def _send_request(self, client, shape, scenario, number):
        dialect, options = shape
        path = DIALECT_PATHS[dialect].removeprefix("/v1")
        # JSON mode requires the word JSON in the prompt.
        body = build_request(dialect, prompt=f"Question {number:08}, in JSON", **options)
        response = await client.post(path, json=body, headers={"x-simulate": scenario})
        return response.status_code, NONDETERMINISTIC_BYTES.sub(b"", response.content)


def count_logged_requests(log):
    return log.read_text().count('"event":"request"')


@pytest.mark.parametrize("name", ["nginx", "haproxy-3.0", "traefik"])
def test_rolling_restart_fails_and_truncates_no_request(exit_stack, tmp_path, pki, name):
    simulator = exit_stack.enter_context(start_cli("simulate", "--port", 0))
    ports = [daemons.find_free_port(), daemons.find_free_port()]
    logs = []

    def start_replica(port):
        logs.append(tmp_path / f"replica-{len(logs)}.log")
        log = exit_stack.enter_context(logs[-1].open("w"))
        arguments = ["serve", "--port", port, "--upstream", simulator.url]
        return exit_stack.enter_context(start_cli(*arguments, stderr=log, **NO_HEARTBEATS, **NO_ADAPTATIONS))

    replicas = {port: start_replica(port) for port in ports}
    balancer = exit_stack.enter_context(daemons.BALANCERS[name](tmp_path, pki, *ports))

    async def restart_each_under_load():
        async with asyncio.timeout(600):
            load_generator = LoadGenerator()
            await load_generator.record_expected_bodies(simulator.url)
            workers = asyncio.gather(*(load_generator.run_worker(balancer.url) for _ in range(WORKER_COUNT)))
            for port in ports:
                await load_generator.wait_for_requests(WORKER_COUNT)
                assert len(load_generator.in_flight) == WORKER_COUNT
                replicas[port].terminate()
                assert await asyncio.to_thread(replicas[port].wait, 150) == 0
                await asyncio.to_thread(start_replica, port)
                # The balancer routes to it again.
                await asyncio.to_thread(wait_until, lambda: count_logged_requests(logs[-1]), 120)
            await load_generator.wait_for_requests(WORKER_COUNT)
            load_generator.is_stopping = True
            await workers
            return load_generator.outcomes

    outcomes = asyncio.run(restart_each_under_load())
    request_counts = [count_logged_requests(log) for log in logs]
    print(f"{dict(outcomes)}, by process: {request_counts}")
    assert list(outcomes) == ["complete"]
    assert len(request_counts) == 4 and all(request_counts)
    assert not any('"level":"error"' in log.read_text() for log in logs)
