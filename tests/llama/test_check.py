"""`check --live` must detect the behaviour of llama-server without any configuration."""

import re
import subprocess
import tomllib

from tests import process
from tests.llama.servers import start_llama_server


def run_live_check(url, key):
    command = [*process.COMMAND, "check", "--live", "--upstream", url]
    environment = process.build_clean_environment(DEEPSEEK_API_KEY=key)
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def test_check_detects_llama_server_behaviour(llama):
    result = run_live_check(llama.url, "sk-dummy")
    print(result.stdout)  # pytest shows this if the test fails.
    rows = [re.split(r" {2,}", line) for line in re.findall(r"^\w+, (?:non-)?streaming .*", result.stdout, re.M)]
    _, _, passes, truncation, end_marker, usage, _, _, _, continuation = zip(*rows, strict=True)

    assert passes == ("yes",) * 8
    assert truncation == ("yes",) * 6 + ("NO",) * 2
    assert end_marker[1::2] == ("yes",) * 4
    assert usage[:2] == ("yes", "on request")
    assert (*continuation[:2], *continuation[4:6]) == ("prefill",) * 4
    assert result.returncode == 1
    assert "responses: a truncated response has the finish reason" in result.stdout
    suggested_settings = tomllib.loads(result.stdout[result.stdout.index("[upstream]") :])["upstream"]
    assert suggested_settings == {
        "url": f"{llama.url}/v1",
        "require_done": True,
        "accept_reasons": [],
        "continuation": "prefill",
    }
    assert result.stderr.count("primary: request") <= 48  # Eight of them probe the adaptations.


def test_check_reports_rejected_key():
    with start_llama_server("--api-key", "sk-the-right-one") as server:
        result = run_live_check(f"{server.url}/v1", "sk-a-wrong-one")
    assert result.returncode == 1
    assert "rejects the API key" in result.stdout
    assert "sk-" not in result.stdout + result.stderr
