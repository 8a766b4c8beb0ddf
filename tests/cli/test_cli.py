import os
import re
import shlex
import socket
import subprocess
import tomllib
from pathlib import Path

import httpx
import pytest

from finish_guard import __version__
from tests import process
from tests.harness import build_request, wait_until

OLD_LOG = Path(__file__).parents[1] / "observability" / "logs" / "0.2.0.jsonl"


def test_version_flag_prints_version():
    assert process.run_cli("--version").stdout == f"finish-guard {__version__}\n"


@pytest.mark.slow
def test_check_prints_the_effective_settings_with_secrets_redacted():
    secrets = {"UPSTREAM__API_KEY": "SECRET", "AUTH__CLIENT_KEYS__APP": "SECRET", "UPSTREAM__PROXY": "me:SECRET@host"}
    result = process.run_cli("check", "--port", 9, **{f"FINISH_GUARD_{name}": value for name, value in secrets.items()})

    assert (result.returncode, tomllib.loads(result.stdout)["server"]["port"]) == (0, 9)
    assert "SECRET" not in result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "environment", "expected_message"),
    [
        (["serve", "--config", "absent.toml"], {}, "cannot read absent.toml"),
        (["check"], {"FINISH_GUARD_UPSTREAM__CA_FILE": __file__}, "upstream.ca_file"),
        (["check"], {"FINISH_GUARD_SERVER__TLS_CERT": __file__}, "server.tls_cert"),
        pytest.param(["serve", "--profile", "nonsense"], {}, "--profile: ", id="unknown profile"),
        (["check"], {"HTTPS_PROXY": "ftp://127.0.0.1"}, "HTTPS_PROXY"),
    ],
    ids=["missing config", "invalid CA file", "invalid certificate", "unknown profile", "invalid proxy"],
)
def test_invalid_setting_prints_one_line_and_exits_2(arguments, environment, expected_message):
    result = process.run_cli(*arguments, **environment)

    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert expected_message in result.stderr


def test_example_config_prints_the_repositorys_file():
    assert process.run_cli("example-config").stdout == (Path(__file__).parents[2] / "config.example.toml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        pytest.param("se", "serve", id="command"),
        pytest.param("run --k", "--key-env", id="option"),
        pytest.param("serve --config se", "settings.toml", id="file"),
    ],
)
def test_bash_completes(line, expected, tmp_path):
    (tmp_path / "settings.toml").touch()
    script = f"""
        eval "$({shlex.join(process.COMMAND)} completion bash)"
        COMP_WORDS=(finish-guard {line}) COMP_CWORD={len(line.split())}
        $(complete -p finish-guard | sed -E 's/.*-F ([^ ]+).*/\\1/')
        echo "${{COMPREPLY[@]}}"
    """
    output = subprocess.check_output(
        ["bash", "-c", script], cwd=tmp_path, env=process.build_clean_environment(), text=True
    )

    assert output.split() == [expected]


@pytest.mark.slow
def test_check_reports_a_custom_profile_that_replaces_a_built_in_one():
    profiles = '{"batch": {"resample": 1}, "nightly": {"resample": 1}, "live": {"stream": "live"}}'
    result = process.run_cli("check", FINISH_GUARD_PROFILES=profiles)

    [message] = result.stderr.splitlines()
    assert result.returncode == 0
    assert "[profiles.batch] replaces the entire built-in profile" in message
    assert "outage_wait" in message and "resample" not in message


@pytest.mark.slow
def test_serve_applies_its_profile_before_the_requests_own(deepseek):
    profiles = '{"strict": {"length": "reject"}}'
    with process.start_proxy_process(
        deepseek.url, "--profile", "allow-length", FINISH_GUARD_PROFILES=profiles
    ) as proxy:

        def get_status(prefix):
            url = f"{proxy.url}{prefix}/v1/chat/completions"
            return httpx.post(url, json=build_request(model="simulate:length"), trust_env=False).status_code

        assert (get_status(""), get_status("/p/strict")) == (200, 422)


@pytest.mark.slow
def test_port_in_use_exits_2():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = process.run_cli("serve", "--port", listener.getsockname()[1], "--upstream", "http://127.0.0.1:1")

    assert (result.returncode, "already in use" in result.stderr) == (2, True)


def test_serve_forwards_to_simulate_command():
    with process.start_cli("simulate", "--port", 0) as simulator, process.start_proxy_process(simulator.url) as proxy:

        def post_completion(model):
            return httpx.post(proxy.url + "/v1/chat/completions", json=build_request(model=model), trust_env=False)

        assert post_completion("simulate:busy*2,ok").headers["x-finish-guard-attempts"] == "3"
        assert post_completion("simulate:length").json()["error"]["code"] == "output_truncated"
        assert "Valid ones: ok," in post_completion("simulate:nonsense").text


def test_demo_shows_both_outcomes():
    result = process.run_cli("demo")

    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(
        r"is interrupted once +200 .*Poets have\" +200 .*thousand years.\" \(attempt 2: retry\)", result.stdout
    )
    assert re.search(r"unknown tool once +200 call delete.* +200 call weather.* \(attempt 2: correct\)", result.stdout)
    assert re.search(
        r"always calls an unknown tool +200 call delete.* +200 call delete.* \(handed over\)", result.stdout
    )
    assert re.search(r"truncates tool arguments +200 call .* +422 invalid_tool_call", result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ["demo"],
        ["--help"],
        ["check"],
        ["report", OLD_LOG],
        ["simulate", "--port", "0"],
        ["serve", "--port", "0", "--upstream", "http://127.0.0.1:1"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_closed_stdout_pipe_causes_no_traceback(arguments):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with os.fdopen(write_fd) as broken_pipe:
        command = [*process.COMMAND, *arguments]
        environment = process.build_clean_environment(PYTHONUNBUFFERED="")
        result = subprocess.run(command, stdout=broken_pipe, stderr=subprocess.PIPE, env=environment, timeout=60)

    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.slow
def test_demo_status_page_starts_healthy_and_lists_apps():
    command = [*process.COMMAND, "demo", "--watch"]
    environment = process.build_clean_environment()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as demo:
        try:
            url = next(line for line in demo.stdout if "/status" in line).split()[-1]
            page = wait_until(
                lambda: "Apps, by wasted money" in (html := httpx.get(url, trust_env=False).text) and html
            )
        finally:
            demo.kill()

    assert 'class="headline alarm"' not in page
