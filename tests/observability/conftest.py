import pytest

from tests.observability.observers import TraceCollector


@pytest.fixture(autouse=True)
def _no_outbound_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def collector():
    with TraceCollector() as collector:
        yield collector
        collector.can_respond.set()
        collector.shutdown()
