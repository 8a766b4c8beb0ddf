import json
import os
import pty
import select
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager

import psutil
import pytest

from finish_guard.simulator import mock_completion
from tests import process
from tests.harness import wait_until

pytestmark = pytest.mark.slow

KEY = "sk-the-real-key"
UNREACHABLE_URL = "http://127.0.0.1:1"
CLIENT_SCRIPT = """
import json, os, urllib.request, urllib.error

def send_request(base, path, **headers):
    body = json.dumps({"model": "deepseek-flash", "messages": [{"role": "user", "content": "Hi"}]}).encode()
    try:
        return urllib.request.urlopen(urllib.request.Request(os.environ[base] + path, body, headers)).status
    except urllib.error.HTTPError as error:
        return error.code

def post_chat(key=os.environ["DEEPSEEK_API_KEY"], **headers):
    return send_request("OPENAI_BASE_URL", "/chat/completions", authorization="Bearer " + key, **headers)
"""


def build_run_arguments(script, *options, upstream=UNREACHABLE_URL):
    return ["run", "--upstream", upstream, *map(str, options), "--", sys.executable, "-c", textwrap.dedent(script)]


def test_command_gets_temporary_key_and_only_configured_key_is_forwarded(deepseek):
    script = """
print(json.dumps(dict(os.environ)))
print(post_chat(**{"x-api-key": "FOREIGN"}), post_chat("FOREIGN"), post_chat(KEY_FROM_A_FILE), end=" ")
print(send_request("ANTHROPIC_BASE_URL", "/v1/messages", **{"x-api-key": os.environ["ANTHROPIC_AUTH_TOKEN"]}))
""".replace("KEY_FROM_A_FILE", repr(KEY))
    other_provider_variables = dict.fromkeys(
        ["OPENAI_API_KEY", "OPENAI_ORG_ID", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"], "FOREIGN"
    )
    proxy_variables = {"DEEPSEEK_API_KEY": KEY, "COPY": KEY, "FINISH_GUARD_UPSTREAM__PROXY": ""}
    result = process.run_cli(
        *build_run_arguments(CLIENT_SCRIPT + script, upstream=deepseek.url),
        **other_provider_variables,
        **proxy_variables,
        http_proxy=UNREACHABLE_URL,
    )

    environment, statuses = result.stdout.splitlines()
    assert statuses == "200 401 200 200"
    assert KEY not in environment and "FOREIGN" not in environment and "FINISH_GUARD_" not in environment
    assert len(deepseek.requests) == 3
    for request in deepseek.requests:
        sent = str(request.headers)
        assert KEY in sent and "FOREIGN" not in sent and json.loads(environment)["DEEPSEEK_API_KEY"] not in sent


def test_run_prints_summary_and_logs_only_to_file(deepseek, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(
        f"""
        server = {{ host = "0.0.0.0", port = 1, root_path = "/shared" }}
        upstream.api_key = "{KEY}"
        retry.backoff = 0
        profiles.mine.resample = 0
        prices.deepseek-flash = {{ cache_hit = 0, cache_miss = 0, output = 500 }}
        """
    )
    deepseek.enqueue_responses(
        mock_completion("Hel", finish_reason="aborted", completion_tokens=4981),
        mock_completion("Hello"),
        mock_completion(completion_tokens=4981),
    )
    options = ("--config", config, "--profile", "mine", "--log", tmp_path / "log")
    result = process.run_cli(
        *build_run_arguments(
            CLIENT_SCRIPT + "print(post_chat(), post_chat()); exit(3)", *options, upstream=deepseek.url
        )
    )

    assert (result.returncode, result.stdout) == (3, "200 422\n")
    assert result.stderr.startswith("finish-guard: 2 requests") and "empty_output" in result.stderr
    logged = [json.loads(line)["verdict"] for line in (tmp_path / "log").read_text().splitlines()]
    assert logged == ["aborted", "complete", "empty_output"]


@pytest.mark.parametrize(
    ("arguments", "key", "code", "expected_text"),
    [
        pytest.param(["--", "true"], "", 2, "set DEEPSEEK_API_KEY", id="missing-key"),
        pytest.param(["--", "true"], '"SECRET"', 2, "DEEPSEEK_API_KEY should be the key alone", id="quoted-key"),
        pytest.param(["--"], KEY, 2, "name a command", id="missing-command"),
        pytest.param(["no-such-command", "--help"], KEY, 127, "cannot run no-such-command", id="command-not-found"),
        pytest.param(["--", os.devnull], KEY, 126, "Permission denied", id="not-executable"),
        pytest.param(["--profile", "nonsense", "--", "true"], KEY, 2, "valid: ", id="unknown-profile"),
    ],
)
def test_usage_error_prints_one_line(arguments, key, code, expected_text):
    result = process.run_cli("run", "--upstream", UNREACHABLE_URL, *arguments, DEEPSEEK_API_KEY=key)

    assert (result.returncode, result.stderr.count("\n")) == (code, 1)
    assert expected_text in result.stderr and "SECRET" not in result.stderr


@pytest.mark.parametrize(
    ("sdk_call", "variable"),
    [
        pytest.param("openai.OpenAI().chat.completions", "OPENAI_API_KEY", id="openai"),
        pytest.param("anthropic.Anthropic().messages", "ANTHROPIC_API_KEY", id="anthropic"),
    ],
)
def test_an_sdk_without_a_key_fails_and_the_summary_names_the_flag_that_fixes_it(deepseek, sdk_call, variable):
    script = f"""
        import {sdk_call.partition(".")[0]}
        {sdk_call}.create(model="deepseek-flash", max_tokens=999, messages=[dict(role="user", content="Hi")])
    """
    failed = process.run_cli(*build_run_arguments(script, upstream=deepseek.url), DEEPSEEK_API_KEY=KEY)
    assert (failed.returncode, len(deepseek.requests)) == (1, 0)
    assert f"--key-env {variable}" in " ".join(failed.stderr.split())

    fixed = process.run_cli(
        *build_run_arguments(script, "--key-env", variable, upstream=deepseek.url), DEEPSEEK_API_KEY=KEY
    )
    assert (fixed.returncode, len(deepseek.requests)) == (0, 1)
    assert "--key-env" not in fixed.stderr


def test_key_env_rejects_an_assignment_without_printing_it():
    result = process.run_cli(*build_run_arguments("", "--key-env", "OPENAI_API_KEY=SECRET"), DEEPSEEK_API_KEY=KEY)

    assert result.returncode == 2
    assert "without a value" in result.stderr and "SECRET" not in result.stderr


@pytest.mark.parametrize("exit_code", [0, 3], ids=["success", "failure"])
def test_the_exit_code_is_preserved_when_the_parent_ignores_sigchld(exit_code):
    parent = (
        "import os, signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); os.execv(sys.argv[1], sys.argv[1:])"
    )
    command = [sys.executable, "-c", parent, *process.COMMAND, *build_run_arguments(f"exit({exit_code})")]
    environment = process.build_clean_environment(DEEPSEEK_API_KEY=KEY)
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)

    assert result.returncode == exit_code
    assert ("--key-env" in result.stderr) == (exit_code != 0)


@contextmanager
def start_without_terminal(script):
    with subprocess.Popen(
        [*process.COMMAND, *build_run_arguments(script)],
        env=process.build_clean_environment(DEEPSEEK_API_KEY=KEY),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as run_process:
        try:
            assert run_process.stdout.readline() == "ready\n"
            # The second child is the signal forwarder.
            wait_until(lambda: len(psutil.Process(run_process.pid).children()) == 2)
            yield run_process
        finally:
            run_process.kill()


@pytest.mark.parametrize("own_group", [False, True])
def test_signals_are_forwarded_once_and_exit_signal_is_propagated(own_group):
    script = f"""
        import os, signal
        signals = [signal.SIGINT, signal.SIGHUP, signal.SIGUSR1]
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        if {own_group}: os.setpgrp()
        print("ready", flush=True)
        while True: print(signal.sigwait(signals).name, flush=True)
    """
    with start_without_terminal(script) as run_process:
        for send in (os.killpg, os.kill, os.killpg):
            for signal_number in (signal.SIGINT, signal.SIGHUP):
                send(run_process.pid, signal_number)
                assert run_process.stdout.readline() == f"{signal_number.name}\n"
                run_process.send_signal(signal.SIGUSR1)  # A duplicate signal would arrive before this one.
                assert run_process.stdout.readline() == "SIGUSR1\n"
        run_process.terminate()
        assert run_process.wait(30) == -signal.SIGTERM
        assert "asked for no answer" in run_process.stderr.read()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets `kill` name a thread")
def test_signal_delivered_to_any_thread_is_forwarded():
    with start_without_terminal("import time; print('ready', flush=True); time.sleep(60)") as run_process:
        time.sleep(0.3)  # By now the main thread is blocked waiting for the command.
        os.kill(
            next(thread.id for thread in psutil.Process(run_process.pid).threads() if thread.id != run_process.pid),
            signal.SIGTERM,
        )
        assert run_process.wait(30) == -signal.SIGTERM


def test_killing_run_sends_sigterm_then_sigkill_to_command():
    script = """
        import os, signal, time
        signal.signal(signal.SIGTERM, lambda *_: print("asked", flush=True))
        print("ready", flush=True)
        time.sleep(60)
        print("still here")
    """
    with start_without_terminal(script) as run_process:
        run_process.kill()
        assert run_process.stdout.read() == "asked\n"


def test_command_has_terminal_single_sigint_and_job_control(tmp_path):
    (tmp_path / "agent.py").write_text(
        textwrap.dedent("""
        import os, signal, time
        seen = []
        signal.signal(signal.SIGINT, lambda *_: seen.append(1))
        print("typed", input("ready? "), "on a terminal:", os.isatty(1), flush=True)
        while not seen: time.sleep(0.01)
        time.sleep(0.3)
        print("interrupts:", len(seen), flush=True)
        os.kill(os.getppid(), signal.SIGINT)
        while len(seen) < 2: time.sleep(0.01)
        print("and one sent to run", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
        exit(7)
        """)
    )
    command = [*process.COMMAND, "run", "--upstream", UNREACHABLE_URL, sys.executable, str(tmp_path / "agent.py")]
    shell = ["bash", "-c", 'set -m; "$@"; echo "back in the shell"; fg; echo "exit code $?"', "-", *command]
    master_fd, slave_fd = pty.openpty()

    def attach_terminal():
        os.login_tty(slave_fd)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def wait_for_output(expected_text):
        output = b""
        while expected_text not in output:
            assert select.select([master_fd], [], [], 30)[0], output
            output += os.read(master_fd, 1)

    run_process = subprocess.Popen(
        shell, env=process.build_clean_environment(DEEPSEEK_API_KEY=KEY), preexec_fn=attach_terminal
    )
    try:
        wait_for_output(b"ready? ")
        os.write(master_fd, b"yes\n")
        wait_for_output(b"typed yes on a terminal: True")
        os.write(master_fd, b"\x03")
        wait_for_output(b"interrupts: 1")
        wait_for_output(b"and one sent to run")
        wait_for_output(b"back in the shell")
        wait_for_output(b"exit code 7")
    finally:
        os.close(master_fd)
        os.close(slave_fd)
        run_process.wait(30)


def test_unknown_agent_gets_connection_hint_before_start():
    result = process.run_cli(*build_run_arguments("exit('started')", "--profile", "agent"), DEEPSEEK_API_KEY=KEY)

    hint, started, *_ = result.stderr.splitlines()
    assert ("OPENAI_BASE_URL" in hint, "/p/agent/v1" in hint, started) == (True, True, "started")
