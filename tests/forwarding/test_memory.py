"""`server.max_held_bytes` bounds a real process's memory."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from finish_guard.simulator import mock_completion, mock_raw_response, model
from tests import process
from tests.harness import DIALECT_PATHS, build_request
from tests.offline import DONE_EVENT, build_chat_body, build_chat_chunk

MIB = 1024 * 1024
MAX_HELD_BYTES = 16 * MIB
# Random enough to avoid repetition detection and to compress poorly.
PROSE = random.Random(1).randbytes(32 * 1024).hex()

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="peak memory is read from /proc"),
]


@pytest.fixture
def measure_memory(deepseek):
    """A function that sends concurrent requests, and returns their outcomes and the growth in peak memory."""

    def read_peak_bytes():
        return int(Path(f"/proc/{proxy.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    def get_outcome(profile, request):
        tail = b""
        headers = {"x-finish-guard-profile": profile}
        with (
            suppress(httpx.RemoteProtocolError),
            httpx.stream(
                "POST", proxy.url + DIALECT_PATHS["chat"], json=request, headers=headers, trust_env=False, timeout=60
            ) as response,
        ):
            for chunk in response.iter_raw():
                tail = (tail + chunk)[-1000:]
                if b"overloaded" in tail:
                    return "overloaded"
        return "ok" if b'"stop"' in tail else tail

    def measure_memory(request_count, profile="", **request):
        with ThreadPoolExecutor(request_count) as pool:
            outcomes = set(pool.map(lambda _: get_outcome(profile, build_request(**request)), range(request_count)))
        return outcomes, read_peak_bytes() - idle_bytes

    limits = {f"FINISH_GUARD_SERVER__MAX_{name}_BYTES": str(MAX_HELD_BYTES) for name in ("HELD", "REQUEST")}
    with process.start_proxy_process(deepseek.url, FINISH_GUARD_REPORTING__LOGS="off", **limits) as proxy:
        get_outcome("", build_request())
        idle_bytes = read_peak_bytes()
        yield measure_memory


def build_long_stream(field):
    return mock_raw_response(
        *[build_chat_chunk(**{field: PROSE})] * 320, build_chat_chunk("stop", content="Done."), DONE_EVENT
    )  # 20 MiB


def test_text_retained_for_validation_counts_toward_limit(deepseek, measure_memory):
    deepseek.default_response = build_long_stream("content")
    outcomes, growth = measure_memory(4, stream=True)

    assert outcomes == {"overloaded"}
    assert growth < 3 * MAX_HELD_BYTES


@pytest.mark.parametrize("mode", ["", "live"])
def test_sent_reasoning_is_not_retained(deepseek, measure_memory, mode):
    deepseek.default_response = build_long_stream("reasoning_content")
    outcomes, growth = measure_memory(2, mode, stream=True)

    assert outcomes == {"ok"}
    assert growth < MAX_HELD_BYTES


def test_non_streaming_bodies_and_parsed_text_count_toward_limit(deepseek, measure_memory):
    deepseek.default_response = mock_raw_response(*build_chat_body(("stop", {"content": PROSE * 80})))  # 5 MiB
    assert measure_memory(1)[0] == {"ok"}
    outcomes, growth = measure_memory(4)

    assert outcomes <= {"ok", "overloaded"}
    assert growth < 3 * MAX_HELD_BYTES


def test_continuation_text_counts_toward_limit(deepseek, measure_memory):
    def build_continuation(request):
        overlap = generated[0].removeprefix(request.prefix) if model.is_prefilled(request) else ""
        generated[0] += (new_text := f" {PROSE}" * 30)
        return mock_completion([overlap + new_text], finish_reason="length", completion_tokens=100)

    generated = [""]
    deepseek.default_response = build_continuation
    outcomes, growth = measure_memory(1, "continue", token_limit=100)

    assert outcomes == {"overloaded"}
    assert growth < 3 * MAX_HELD_BYTES
