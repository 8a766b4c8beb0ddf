import logging
import os
import signal
from functools import partial

import pytest
from hypothesis import HealthCheck, settings

from tests.harness import Harness

for name in [variable for variable in os.environ if variable.startswith("OTEL_")]:
    del os.environ[name]  # Otherwise in-process proxies would export spans to the developer's collector.

# A background job inherits SIGINT as ignored, and `nohup` also ignores SIGHUP. Reset both, so that the subprocesses
# that tests start do not inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)  # a handler is not inherited

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def _session_harness():
    harness = Harness()
    yield harness
    harness.close()


@pytest.fixture
def harness(_session_harness, caplog):
    """Any traceback that a server logs fails the test, unless the test removes it from `caplog`."""
    yield _session_harness
    _session_harness.stop_servers()
    crashes = [record for record in caplog.get_records("call") if record.exc_info and record.levelno >= logging.ERROR]
    assert not [record for record in crashes if record.exc_info[0].__name__ != "CancelledError"]


@pytest.fixture
def deepseek(harness):
    return harness.start_simulator()


@pytest.fixture
def start_proxy(harness, deepseek):
    """Starts a proxy in front of `deepseek`, with settings by section."""
    return partial(harness.start_proxy, deepseek.url)


@pytest.fixture
def guard(start_proxy):
    return start_proxy()
