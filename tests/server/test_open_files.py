"""A proxy subprocess under a low file descriptor limit."""

import asyncio
import json
import resource
from collections import Counter

import httpx
import psutil
import pytest

from finish_guard.simulator import mock_completion
from tests import process
from tests.harness import build_request, wait_until

pytestmark = pytest.mark.slow

REQUEST_COUNT = 700


@pytest.fixture
def limited_proxy(deepseek, tmp_path, monkeypatch):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    # The test's own sockets need the higher limit.
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit if hard_limit > 0 else 4096, hard_limit))
    monkeypatch.setattr(process, "COMMAND", ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *process.COMMAND])
    with (tmp_path / "log").open("w") as log, process.start_proxy_process(deepseek.url, stderr=log) as proxy:
        proxy.read_log_lines = lambda: [json.loads(line) for line in (tmp_path / "log").read_text().split("\n")[:-1]]
        yield proxy


async def send_request(port, disconnect_barrier):
    """Sends the body after the headers, and keeps the connection open unless the response closes it."""
    body = json.dumps(build_request(prompt="x" * 20_000)).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"POST /chat/completions HTTP/1.1\r\nhost: guard\r\ncontent-length: %d\r\n\r\n" % len(body))
    await asyncio.sleep(0.05)
    writer.write(body)
    header_block = await reader.readuntil(b"\r\n\r\n")
    if b"connection: close" in header_block:
        header_block += await reader.read()  # Raises if the connection was reset.
    await disconnect_barrier.wait()
    writer.close()
    return (
        "overloaded"
        if header_block.startswith(b"HTTP/1.1 503") and b"open files" in header_block
        else header_block[9:12].decode()
    )


def test_every_request_gets_200_or_503_and_a_log_line(deepseek, limited_proxy):
    async def send_burst():
        barrier = asyncio.Barrier(REQUEST_COUNT)
        port = httpx.URL(limited_proxy.url).port
        async with asyncio.timeout(60):
            return await asyncio.gather(*(send_request(port, barrier) for _ in range(REQUEST_COUNT)))

    deepseek.enqueue_responses(*[mock_completion("Hi", queue_delay=1)] * REQUEST_COUNT)
    outcomes = Counter(asyncio.run(send_burst()))

    assert set(outcomes) == {"200", "overloaded"}
    assert outcomes["200"] >= 60
    wait_until(lambda: len(limited_proxy.read_log_lines()) == 1 + REQUEST_COUNT)
    warning, *requests = limited_proxy.read_log_lines()
    assert Counter(log_line["verdict"] for log_line in requests)["overloaded"] == outcomes["overloaded"]
    assert warning["event"] == "the limit on open files is too low for server.max_in_flight"
    assert (warning["open_files"], warning["calls_at_once"], warning["advice"][-5:]) == (256, 80, "20128")
    wait_until(lambda: psutil.Process(limited_proxy.pid).num_fds() < 150)
    assert httpx.post(
        limited_proxy.url + "/chat/completions", json=build_request(), trust_env=False, timeout=30
    ).is_success
