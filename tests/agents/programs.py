"""The agents: the non-interactive, offline command line of each, and the format of its shell tool call."""

import json
import os
import signal
import socket
import sqlite3
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from finish_guard.cli.run.agents import ProxyTarget
from finish_guard.cli.run.environment import build_child_environment

INSTALL_DIRECTORY = Path(__file__).parents[2] / ".venv-agents"
TASK = "Write the list to out.txt, then give your report."
_TIMEOUT_SECONDS = 240


@dataclass(frozen=True)
class Agent:
    title: str
    command: Sequence[str]  # `TASK` is appended to it.
    # Returns the tool name and arguments that run a shell command.
    build_shell_call: Callable[[str], tuple[str, dict]] | None = None
    final_tool_call: tuple[str, dict] | None = None  # The tool call that the agent requires to finish a task.
    variables: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # Paths are relative to HOME.
    error_markers: Sequence[str] = ()  # Output that indicates a failure despite exit code 0.
    starts_quickly: bool = False


def _build_described_bash_call(command):
    return "bash", {"description": "Writes the list", "command": command}


AGENTS = {
    "codex": Agent(
        "Codex",
        ["codex", "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"],
        lambda command: ("exec_command", {"login": False, "cmd": command}),
        files={
            ".codex/config.toml": """
                check_for_update_on_startup = false
                analytics.enabled = false
                feedback.enabled = false
                features = { plugins = false, apps = false, shell_snapshot = false }
            """
        },
        starts_quickly=True,
    ),
    "claude-code": Agent(
        "Claude Code",
        ["claude", "--allowedTools", "Bash", "--output-format", "stream-json", "--verbose", "--print"],
        lambda command: ("Bash", {"command": command}),
        variables={"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"},
        starts_quickly=True,
    ),
    "opencode": Agent(
        "opencode",
        ["opencode", "run", "--title", "test"],
        _build_described_bash_call,
        variables={
            f"OPENCODE_DISABLE_{suffix}": "1"
            for suffix in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
        },
    ),
    "qwen-code": Agent(
        "Qwen Code",
        ["qwen", "--yolo", "--output-format", "stream-json", "--prompt"],
        lambda command: ("run_shell_command", {"command": command}),
        files={
            ".qwen/settings.json": json.dumps(
                {
                    "privacy": {"usageStatisticsEnabled": False},
                    "general": {"enableAutoUpdate": False},
                    "memory": {"enableManagedAutoMemory": False},
                }
            )
        },
    ),
    "pi": Agent("pi", ["pi", "--print"], lambda command: ("bash", {"command": command}), variables={"PI_OFFLINE": "1"}),
    "aider": Agent(
        "aider",
        [
            *("aider", "--no-git", "--no-pretty", "--yes-always"),
            *("--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-detect-urls", "--message"),
        ],
        variables={"LITELLM_LOCAL_MODEL_COST_MAP": "True", "COLUMNS": "2000"},
        files={  # With network access, aider downloads this metadata.
            ".aider.model.metadata.json": json.dumps(
                {"deepseek/deepseek-flash": {"litellm_provider": "deepseek", "supports_assistant_prefill": True}}
            )
        },
        error_markers=("litellm.", "has hit a token limit", "Empty response received"),
    ),
    "dsh": Agent(
        "dsh",
        ["dsh", "headless"],
        _build_described_bash_call,
        variables={"DSH_PERMISSION_MODE": "danger-full-access", "DSH_TELEMETRY_DISABLED": "1"},
    ),
    "cline": Agent(
        "Cline",
        ["cline"],
        lambda command: ("run_commands", {"commands": [command]}),
        final_tool_call=("submit_and_exit", {"summary": "There is nothing more to do.", "verified": True}),
        variables={"CLINE_NO_AUTO_UPDATE": "1", "CLINE_TELEMETRY_DISABLED": "1"},
    ),
    "copilot": Agent(
        "Copilot",
        ["copilot", "--allow-all-tools", "--no-auto-update", "--prompt"],
        _build_described_bash_call,
        variables={"COPILOT_OFFLINE": "true", "COPILOT_PKG_CACHE_HOME": f"{INSTALL_DIRECTORY}/copilot-cache"},
    ),
    "kimi": Agent(
        "Kimi",
        ["kimi", "--prompt"],
        lambda command: ("Bash", {"command": command}),
        variables={
            "KIMI_DISABLE_TELEMETRY": "1",
            "KIMI_CODE_NO_AUTO_UPDATE": "1",
            "KIMI_LOOP_MAX_ATTEMPTS_PER_STEP": "5",  # The default of 10 attempts takes minutes.
        },
    ),
    "crush": Agent(
        "Crush",
        ["crush", "run", "--quiet"],
        _build_described_bash_call,
        variables={"CRUSH_DISABLE_METRICS": "1", "CRUSH_DISABLE_PROVIDER_AUTO_UPDATE": "1"},
        starts_quickly=True,
    ),
}


@dataclass(frozen=True)
class AgentResult:
    exit_code: int | None  # None if the process was killed.
    output: str
    file_content: str  # The content of out.txt.


def create_home(agent, home):
    """Creates the `home` directory and returns the complete environment, which inherits no variable."""
    (home / "project").mkdir(parents=True)
    for name, text in agent.files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    return {
        "HOME": str(home),
        "TMPDIR": str(home),
        "DSH_HOME": str(home / ".dsh"),
        "PATH": f"{INSTALL_DIRECTORY}/agents:/usr/bin:/bin",
        "NODE_COMPILE_CACHE": f"{INSTALL_DIRECTORY}/compile-cache",
        **agent.variables,
    }


def run_agent(url, agent, home, **options):
    """Runs `agent` against `url` with the configuration that `finish-guard run` generates."""
    environment = create_home(agent, home)
    (home / "setup").mkdir()
    target = ProxyTarget(url, "dummy", "deepseek-flash", home / "setup")
    return run_command(*build_child_environment(target, [*agent.command, TASK], environment), **options)


def run_command(command, environment, is_stuck=lambda: False):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "start this with .ci/suites/agents, which is offline"
    home = Path(environment["HOME"])
    with (home / "screen").open("w") as output_file:
        process = subprocess.Popen(
            command,
            env=environment,
            cwd=home / "project",
            stdin=subprocess.DEVNULL,
            stdout=output_file,
            stderr=output_file,
            start_new_session=True,
        )
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    try:
        while (exit_code := process.poll()) is None and not is_stuck():
            assert time.monotonic() < deadline, (home / "screen").read_text(errors="replace")
            time.sleep(0.1)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Also kills its remaining child processes.
        process.wait()
    return AgentResult(
        exit_code, (home / "screen").read_text(errors="replace") + _read_crush_messages(home), read_output_file(home)
    )


def _read_crush_messages(home):
    """Reads the stored messages, because `crush run` may exit before it prints the end of a fast completion."""
    if not (database_path := home / "project/.crush/crush.db").exists():
        return ""
    with closing(sqlite3.connect(database_path)) as database:
        return str(database.execute("select parts from messages where role = 'assistant'").fetchall())


def read_output_file(home):
    output_path = home / "project/out.txt"
    return output_path.read_text() if output_path.exists() else ""
