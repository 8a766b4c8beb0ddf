"""Two load measurements: complete requests, and a time window during open streams."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from statistics import median

from benchmarks.client import ClientResponse, Endpoint, LoadClient
from benchmarks.servers import Server
from benchmarks.upstream import ReplayUpstream
from benchmarks.workloads import Workload, build_small_json_workload

_WINDOW_DELAY_SECONDS = 3  # The delay between opening the last stream and starting the window.
_MAX_PENDING_STREAMS = 600  # Limits the streams that await headers, so a slow machine only lengthens the ramp-up.
_DRAIN_SECONDS = 0.3  # The time for the window's last tokens to arrive before the streams end.
# Each request stays open until all have started, so each leaves an upstream connection in the pool.
POOL_WARM_UP_WORKLOAD = Workload(replace(build_small_json_workload().mock_response, headers_delay=0.5))


def compute_percentile(values: Iterable[float], percent: float) -> float:
    ordered = sorted(values)
    return ordered[math.ceil(len(ordered) * percent / 100) - 1] if ordered else math.nan


@dataclass
class Round:
    cpu_seconds: float  # Per correct request, or per token in a window.
    failure_count: int
    p50: float = math.nan  # Of the request durations or the token delays.
    p99: float = math.nan
    megabytes: float = math.nan
    rate: float = math.nan  # Tokens received per second in a window.


@dataclass
class Rounds:
    """The rounds of one gateway. Gateways alternate, so that machine noise affects them equally."""

    rounds: list[Round] = field(default_factory=list)

    @property
    def failure_count(self) -> int:
        return sum(result.failure_count for result in self.rounds)

    def get_median(self, field_name: str) -> float:
        return median([getattr(result, field_name) for result in self.rounds] or [math.nan])

    def get_cpu_ratio(self, other: Rounds) -> float:
        """The median of the ratios within a round."""
        return median(
            [
                own_round.cpu_seconds / other_round.cpu_seconds
                for own_round, other_round in zip(self.rounds, other.rounds, strict=False)
            ]
            or [math.nan]
        )


def _build_round(
    cpu_seconds: float, count: int, failure_count: int, times: list[float], **extra_fields: float
) -> Round:
    return Round(
        cpu_seconds / count if count else math.nan,
        failure_count,
        compute_percentile(times, 50),
        compute_percentile(times, 99),
        **extra_fields,
    )


async def measure_requests(server: Server, workload: Workload, seconds: float, is_first_round: bool) -> Round:
    """Measures the total CPU time per request, including logging, on established connections."""
    with LoadClient(server.endpoint) as client:
        if workload.mock_response.chunk_delay:
            await asyncio.gather(*(client.run_workload(POOL_WARM_UP_WORKLOAD) for _ in range(workload.connections)))
        else:
            await generate_load(client, workload, server.endpoint.warm_up_seconds if is_first_round else 0)
        await server.wait_until_idle()
        initial_cpu_seconds = server.get_cpu_seconds()
        durations, failure_count = await generate_load(
            client, workload, 0 if workload.mock_response.chunk_delay else seconds
        )
        await server.wait_until_idle()
        return _build_round(server.get_cpu_seconds() - initial_cpu_seconds, len(durations), failure_count, durations)


async def generate_load(client: LoadClient, workload: Workload, seconds: float) -> tuple[list[float], int]:
    """Sends at least one request per connection. Returns the correct requests' durations and the failure count."""
    outcomes = []
    start = time.monotonic()

    async def run_worker(index: int) -> None:
        await asyncio.sleep(workload.ramp_seconds * index / workload.connections)
        while True:
            response = await client.run_workload(workload)
            outcomes.append((response.is_correct, response.seconds))
            if time.monotonic() - start >= seconds:
                return

    await asyncio.gather(*map(run_worker, range(workload.connections)))
    durations = [seconds for correct, seconds in outcomes if correct]
    return durations, len(outcomes) - len(durations)


@asynccontextmanager
async def open_streams(
    endpoint: Endpoint, upstream: ReplayUpstream, workload: Workload
) -> AsyncIterator[list[ClientResponse]]:
    """Opens all endless streams on entry, and ends and verifies them on exit."""
    responses = [ClientResponse() for _ in range(workload.connections)]
    streams = []
    with LoadClient(endpoint) as client:
        start = time.monotonic()
        for index, response in enumerate(responses):
            await asyncio.sleep(start + workload.ramp_seconds * index / len(responses) - time.monotonic())
            if index >= _MAX_PENDING_STREAMS:
                await responses[index - _MAX_PENDING_STREAMS].headers_received.wait()
            streams.append(asyncio.create_task(client.run_workload(workload, response)))
        for response in responses:
            await response.headers_received.wait()
        yield responses
        await asyncio.sleep(_DRAIN_SECONDS)
        with upstream.end_streams():
            await asyncio.gather(*streams)


async def measure_stream_window(
    server: Server | None, upstream: ReplayUpstream, workload: Workload, seconds: float
) -> Round:
    """Measures CPU time and delay per token while all streams are open. If `server` is None, requests are direct."""
    get_cpu_seconds = server.get_cpu_seconds if server else lambda: math.nan
    async with open_streams((server or upstream).endpoint, upstream, workload) as responses:
        await asyncio.sleep(_WINDOW_DELAY_SECONDS)
        initial_cpu_seconds = get_cpu_seconds()
        start = time.monotonic()
        await asyncio.sleep(seconds)
        end = time.monotonic()
        cpu_seconds = get_cpu_seconds() - initial_cpu_seconds
        megabytes = server.get_memory_megabytes() if server else math.nan
    tokens = [times for response in responses if response.is_correct for times in response.iter_token_times()]
    delays = [arrived - sent for sent, arrived in tokens if start <= sent < end]
    delivered_count = sum(start <= arrived < end for _, arrived in tokens)
    failure_count = sum(not response.is_correct for response in responses)
    return _build_round(
        cpu_seconds, delivered_count, failure_count, delays, megabytes=megabytes, rate=delivered_count / (end - start)
    )
