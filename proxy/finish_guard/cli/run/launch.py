"""Starts the private proxy with a one-time client key, and runs the command behind it."""

import logging
import os
import secrets
import shutil
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

from finish_guard.cli.profiles import resolve_policy
from finish_guard.cli.run import child
from finish_guard.cli.run.agents import API_KEY_VARIABLE, ProxyTarget
from finish_guard.cli.run.environment import build_child_environment, detect_agent
from finish_guard.cli.run.summary import RunSummarySink
from finish_guard.models.records import RecordSink
from finish_guard.observability.logs import AccessLogSink, RedactingLogHandler
from finish_guard.server import listener
from finish_guard.server.process import ProxyServer, tune_process
from finish_guard.server.routes import parse_profile_names
from finish_guard.settings import Settings, SettingsError, load_settings

# `serve` may share the settings file, so its listener and authentication settings are overridden.
_PRIVATE_PROXY_SETTINGS = {
    "server.host": "127.0.0.1",
    "server.port": 0,
    "server.root_path": "",
    "server.tls_cert": None,
    "server.tls_key": None,
    "server.drain": 0,
    "auth.profiles": None,
    "auth.open_paths": ["/"],
    "reporting.host": None,
    "reporting.port": None,
    "reporting.metrics": False,
    "reporting.status": False,
}
# The exit codes that a shell uses.
_EXIT_NOT_FOUND = 127
_EXIT_NOT_EXECUTABLE = 126
_UNKNOWN_AGENT_HINT = (
    "finish-guard: this agent has no built-in configuration. It must read its base URL from OPENAI_BASE_URL or"
    " ANTHROPIC_BASE_URL. If it cannot, start `finish-guard serve` and put http://127.0.0.1:8417/p/agent/v1"
    " in its settings."
)


def run_command(
    command: Sequence[str],
    config: Path | None,
    flags: Mapping[str, object],
    profile: str | None,
    model: str,
    log: Path | None,
    key_variables: Sequence[str],
) -> NoReturn:
    if not shutil.which(command[0]) and "/" not in command[0]:
        _exit_with_launch_error(command, "there is no such command", _EXIT_NOT_FOUND)
    one_time_key = f"fg-{secrets.token_urlsafe(24)}"
    settings = _load_run_settings(config, flags, one_time_key)
    agent, _ = detect_agent(command)
    if profile is None:
        profile = agent.profile if agent else ""
    prefix = _build_path_prefix(profile, settings)
    if not agent and "agent" in parse_profile_names(profile):
        print(_UNKNOWN_AGENT_HINT, file=sys.stderr)
    upstreams = (settings.upstream, *settings.fallbacks)
    upstream_keys = {key.get_secret_value() for upstream in upstreams if (key := upstream.get_api_key())}
    inherited = {name: one_time_key if value.strip() in upstream_keys else value for name, value in os.environ.items()}

    summary = RunSummarySink(settings)
    with (
        TemporaryDirectory(prefix="finish-guard-") as directory,
        _open_log_sinks(log, settings) as logs,
        _serve_in_thread(ProxyServer(settings, [summary, *logs])) as url,
    ):
        try:
            target = ProxyTarget(url + prefix, one_time_key, model, Path(directory))
            arguments, environment = build_child_environment(target, command, inherited, key_variables)
            # The child would inherit resource limits that were raised before it started.
            code = child.run_child(arguments, environment, on_started=tune_process)
        except OSError as error:
            exit_code = _EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else _EXIT_NOT_EXECUTABLE
            _exit_with_launch_error(command, error.strerror, exit_code)
    try:
        print("\n".join(summary.render_lines(command_failed=code > 0)), file=sys.stderr, flush=True)
    finally:  # Preserves the exit code even if the terminal has closed.
        child.exit_with_child_status(code)


def _load_run_settings(config: Path | None, flags: Mapping[str, object], one_time_key: str) -> Settings:
    client_keys = {"run": one_time_key}
    flags = {**flags, **_PRIVATE_PROXY_SETTINGS, "auth.client_keys": client_keys}
    if configured_key := load_settings(config, os.environ, flags).upstream.get_api_key():
        client_keys["own"] = configured_key.get_secret_value()  # The command may read the real key from a .env file.
        return load_settings(config, os.environ, flags)
    if not (key := os.environ.get(API_KEY_VARIABLE)):
        raise SettingsError(f"set {API_KEY_VARIABLE} to your DeepSeek key")
    client_keys["own"] = key
    try:
        return load_settings(config, os.environ, {**flags, "upstream.api_key": key})
    except SettingsError as error:
        raise SettingsError(f"{API_KEY_VARIABLE} {str(error).partition(': ')[2]}") from None


def _build_path_prefix(profile: str, settings: Settings) -> str:
    resolve_policy(settings, profile)  # rejects an unknown name before the command starts
    names = parse_profile_names(profile)
    return f"/p/{','.join(names)}" if names else ""


@contextmanager
def _open_log_sinks(file: Path | None, settings: Settings) -> Iterator[list[RecordSink]]:
    """The child owns the terminal, so logs are written to `file`, or discarded if it is None."""
    logging.captureWarnings(True)
    if file is None:
        logging.basicConfig(handlers=[logging.NullHandler()])
        yield []
        return
    try:
        log_file = file.open("ab")
    except OSError as error:
        raise SettingsError(f"cannot write {file}: {error.strerror}") from None
    with log_file:
        logs = AccessLogSink(log_file.fileno(), use_text_format=settings.reporting.logs == "text")
        logging.basicConfig(handlers=[RedactingLogHandler(logs)])
        try:
            yield [logs]
        finally:
            logs.close()


@contextmanager
def _serve_in_thread(proxy: ProxyServer) -> Iterator[str]:
    """Serves from a thread, where uvicorn installs no signal handlers. Yields the base URL."""
    listeners = proxy.bind_sockets()
    url = listener.get_listener_url(listeners[0])
    thread = threading.Thread(target=proxy.run, args=[listeners], name="proxy")
    thread.start()
    try:
        yield url
    finally:
        proxy.should_exit = True
        thread.join()


def _exit_with_launch_error(command: Sequence[str], reason: str | None, code: int) -> NoReturn:
    print(f"finish-guard: cannot run {command[0]}: {reason}", file=sys.stderr)
    sys.exit(code)
