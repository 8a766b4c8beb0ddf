import pytest

from tests.llama.servers import RecordingProxy, start_llama_server


@pytest.fixture(scope="session")
def llama():
    with start_llama_server() as process:
        yield process


@pytest.fixture
def recording_proxy(llama):
    with RecordingProxy(llama.url) as proxy:
        yield proxy


@pytest.fixture
def guard(harness, recording_proxy):
    """The proxy, with the settings that docs/hosts.md gives for llama-server."""
    return harness.start_proxy(f"{recording_proxy.url}/v1", upstream={"continuation": "prefill"})


@pytest.fixture
def print_report(capsys):
    def print_line(line):
        with capsys.disabled():
            print(f"\n{line}")

    return print_line
