"""A bulk job against an account's concurrency limit.

The upstream is the simulator, in this process. Requests are not streamed, and the client never retries.
"""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from statistics import mean, median

from benchmarks.client import Endpoint, LoadClient
from benchmarks.gateways import start_finish_guard_at
from benchmarks.options import Options
from benchmarks.report import format_number, format_table
from benchmarks.servers import Server
from finish_guard.server import listener
from finish_guard.simulator import MockResponse, Simulator, mock_completion
from finish_guard.simulator.concurrency_limit import ConcurrencyLimit
from finish_guard.simulator.recorded_request import RecordedRequest
from finish_guard.simulator.scenarios import TEXT
from finish_guard.simulator.server import create_simulator_server

RESPONSE_SECONDS = 1.5  # Scaled down from a typical 20 s, so fixed costs weigh more here.
LIMIT = 20
REQUEST_COUNT = 500
_IDEAL_SECONDS = REQUEST_COUNT / LIMIT * RESPONSE_SECONDS
_SAMPLE_SECONDS = 0.05


@dataclass
class _Testbed:
    concurrency: ConcurrencyLimit
    proxies: list[Server] = field(default_factory=list)
    batch_clients: list[LoadClient] = field(default_factory=list)
    start_times: list[float] = field(default_factory=list)  # Of each request that the simulator accepted.
    start_time_by_prompt: dict[str, float] = field(default_factory=dict)

    def build_response(self, request: RecordedRequest) -> MockResponse:
        self.start_times.append(time.monotonic())
        self.start_time_by_prompt[request.messages[0]["content"]] = self.start_times[-1]
        return mock_completion(TEXT, headers_delay=RESPONSE_SECONDS)

    async def run_job(self, request_count: int, semaphore: AbstractAsyncContextManager | None = None) -> int:
        """Submits all requests at once, and returns how many failed."""

        async def send_job_request(index: int) -> bool:
            async with semaphore or nullcontext():
                return await _send_request(self.batch_clients[index % len(self.batch_clients)], f"Item {index}")

        results = await asyncio.gather(*map(send_job_request, range(request_count)))
        return results.count(False)


async def _send_request(client: LoadClient, prompt: str) -> bool:
    body = json.dumps({"model": "deepseek-flash", "messages": [{"role": "user", "content": prompt}]})
    response = await client.send_request("POST", "/v1/chat/completions", body.encode())
    return response.status == 200 and response.is_complete and TEXT.encode() in response.body


@asynccontextmanager
async def _start_testbed(options: Options, replica_count: int = 1, is_stated: bool = True) -> AsyncIterator[_Testbed]:
    """With no replica, the client connects to the simulator."""
    testbed = _Testbed(ConcurrencyLimit(LIMIT, is_stated))
    simulator = Simulator(concurrency=testbed.concurrency)
    simulator.default_response = testbed.build_response
    listening_socket = listener.bind_socket("127.0.0.1", 0)
    url = listener.get_listener_url(listening_socket)
    async with listener.run_server(create_simulator_server(simulator), listening_socket):
        with ExitStack() as stack:
            for _ in range(replica_count):
                testbed.proxies.append(stack.enter_context(start_finish_guard_at(url, options.wrap)))
            ports = [proxy.endpoint.port for proxy in testbed.proxies] or [listening_socket.getsockname()[1]]
            for port in ports:
                client = LoadClient(Endpoint(port, {"x-finish-guard-profile": "batch"}))
                testbed.batch_clients.append(stack.enter_context(client))
            yield testbed


@dataclass(frozen=True)
class _Job:
    label: str
    replica_count: int = 1
    is_stated: bool = True
    has_semaphore: bool = False


async def _measure_job(job: _Job, options: Options) -> list[str]:
    async with _start_testbed(options, job.replica_count, job.is_stated) as testbed:
        started_at = time.monotonic()
        failure_count = await testbed.run_job(REQUEST_COUNT, asyncio.Semaphore(LIMIT) if job.has_semaphore else None)
        time_ratio = (time.monotonic() - started_at) / _IDEAL_SECONDS
    rejection_ratio = testbed.concurrency.rejection_count / REQUEST_COUNT
    measured = f"{rejection_ratio:.2f} 429s a request"
    if not failure_count:
        measured = f"{time_ratio:.2f} times the ideal time, {measured}"
    return [job.label, str(failure_count), measured]


async def _measure_utilization(concurrency: ConcurrencyLimit, interval_count: int) -> list[float]:
    """Returns the mean fraction of the limit in use for each of `interval_count` response durations."""
    assert concurrency.limit
    utilizations = []
    for _ in range(interval_count):
        samples = []
        deadline = time.monotonic() + RESPONSE_SECONDS
        while time.monotonic() < deadline:
            await asyncio.sleep(_SAMPLE_SECONDS)
            samples.append(concurrency.in_flight / concurrency.limit)
        utilizations.append(mean(samples))
    return utilizations


async def _measure_limit_change(options: Options) -> list[str]:
    interval_counts = []
    async with _start_testbed(options) as testbed:
        job = asyncio.create_task(testbed.run_job(REQUEST_COUNT))
        await asyncio.sleep(3 * RESPONSE_SECONDS)
        for limit in (LIMIT // 2, LIMIT):
            testbed.concurrency.limit = limit
            utilizations = await _measure_utilization(testbed.concurrency, 10)
            counts = (index + 1 for index, utilization in enumerate(utilizations) if 0.9 <= utilization <= 1)
            interval_counts.append(next(counts, math.inf))
        failure_count = await job
    measured = "90% in use within {} and {} response durations".format(*interval_counts)
    return ["The limit halves, then doubles", str(failure_count), measured]


async def _measure_chat(options: Options) -> list[str]:
    sent_time_by_prompt = {}
    async with _start_testbed(options) as testbed:
        job = asyncio.create_task(testbed.run_job(REQUEST_COUNT))
        await asyncio.sleep(2 * RESPONSE_SECONDS)
        with LoadClient(testbed.proxies[0].endpoint) as client:
            chats = []
            for index in range(25):
                prompt = f"Chat {index}"
                sent_time_by_prompt[prompt] = time.monotonic()
                chats.append(asyncio.create_task(_send_request(client, prompt)))
                await asyncio.sleep(1)
            failure_count = (await asyncio.gather(*chats)).count(False) + await job

    end_times = [start_time + RESPONSE_SECONDS for start_time in testbed.start_times]
    job_start_times = [
        offset for prompt, offset in testbed.start_time_by_prompt.items() if prompt not in sent_time_by_prompt
    ]
    delays = []
    overtaking_counts = []
    for prompt, sent_time in sent_time_by_prompt.items():
        next_end_time = min(end_time for end_time in end_times if end_time > sent_time)
        chat_start_time = testbed.start_time_by_prompt.get(prompt, math.inf)
        delays.append(max(0, chat_start_time - next_end_time))
        overtaking_counts.append(sum(next_end_time < start_time < chat_start_time for start_time in job_start_times))
    measured = (
        f"starts {format_number(median(delays) * 1000)} ms after the next request ends "
        f"(maximum {format_number(max(delays) * 1000)} ms), "
        f"behind {median(overtaking_counts)} job requests (maximum {max(overtaking_counts)})"
    )
    return ["One chat request a second during the job", str(failure_count), measured]


async def _measure_cpu_per_start(options: Options, request_count: int) -> tuple[float, int]:
    """Returns the proxy's CPU milliseconds for each request that leaves the queue, and the failure count."""
    async with _start_testbed(options) as testbed:
        proxy = testbed.proxies[0]
        failure_count = await testbed.run_job(2 * LIMIT)  # With the limit learned, the job queues without a burst.
        job = asyncio.create_task(testbed.run_job(request_count))
        await asyncio.sleep(8 * RESPONSE_SECONDS)
        initial_cpu_seconds = proxy.get_cpu_seconds()
        initial_start_count = len(testbed.start_times)
        await asyncio.sleep(8 * RESPONSE_SECONDS)
        cpu_seconds = proxy.get_cpu_seconds() - initial_cpu_seconds
        start_count = len(testbed.start_times) - initial_start_count
        testbed.concurrency.limit = None  # So that the rest of the job ends before the client's timeout.
        return cpu_seconds * 1000 / start_count, failure_count + await job


async def _measure_long_queue(options: Options) -> list[str]:
    short_queue_ms, short_queue_failures = await _measure_cpu_per_start(options, REQUEST_COUNT)
    long_queue_ms, long_queue_failures = await _measure_cpu_per_start(options, 5000)
    failure_count = short_queue_failures + long_queue_failures
    measured = f"{format_number(long_queue_ms)} ms of CPU a start, and {format_number(short_queue_ms)} ms with 500"
    return ["5,000 queued requests", str(failure_count), measured]


_JOBS = {
    "job-direct": _Job("Direct", replica_count=0),
    "job-semaphore": _Job("Direct, with the ideal semaphore", replica_count=0, has_semaphore=True),
    "job": _Job("Through finish-guard"),
    "job-replicas": _Job("Through three replicas", replica_count=3),
    "job-hidden-limit": _Job("With no limit in the message", is_stated=False),
}
ROWS: dict[str, Callable[[Options], Awaitable[list[str]]]] = {
    **{name: partial(_measure_job, job) for name, job in _JOBS.items()},
    "limit-change": _measure_limit_change,
    "chat-during-job": _measure_chat,
    "long-queue": _measure_long_queue,
}


def measure_row(name: str, options: Options) -> list[str]:
    return asyncio.run(ROWS[name](options))


def format_tables(results: dict[str, list[str]]) -> str:
    title = f"{REQUEST_COUNT} requests of {RESPONSE_SECONDS} s, against a limit of {LIMIT}"
    return format_table([title, "Failed", "Measured"], results.values())
