"""The arguments and environment that `run` passes to a command. tests/agents verifies them with real agents."""

import json
from pathlib import Path

import pytest

from finish_guard.cli.run.agents import AGENTS, ProxyTarget
from finish_guard.cli.run.environment import build_child_environment, detect_agent

VENDOR_KEYS = {"OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"}
OTHER_PROVIDER_KEYS = dict.fromkeys([*VENDOR_KEYS, "COPILOT_PROVIDER_BEARER_TOKEN"], "FOREIGN")


@pytest.fixture
def target(tmp_path):
    return ProxyTarget("http://127.0.0.1:1/p/x", "one-time", "some-model", tmp_path)


def create_executable(path, script="exit 1"):
    path.write_text(f"#!/bin/sh\n{script}")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize("name", AGENTS)
def test_agent_gets_model_and_only_required_vendor_keys(name, target, tmp_path_factory):
    path = create_executable(tmp_path_factory.mktemp("bin") / name)
    command, environment = build_child_environment(
        target, [path, "--its", "arguments"], {"HOME": "/home/me", **OTHER_PROVIDER_KEYS}
    )

    assert (command[0], command[-2:], environment["HOME"]) == (path, ["--its", "arguments"], "/home/me")
    assert "some-model" in str((command, environment, [file.read_text() for file in target.directory.iterdir()]))
    assert "one-time" not in str(command) and "FOREIGN" not in str(environment)
    required_keys = {"claude": {"ANTHROPIC_AUTH_TOKEN"}, "qwen": {"OPENAI_API_KEY"}}
    assert VENDOR_KEYS & set(environment) == required_keys.get(name, set())


@pytest.mark.parametrize(
    ("inherited", "key_variables", "expected"),
    [
        pytest.param({}, [], set(), id="unset"),
        pytest.param({"OPENAI_API_KEY": ""}, [], set(), id="empty"),
        *(pytest.param({name: "FOREIGN"}, [], {name}, id=f"{name} already set") for name in sorted(VENDOR_KEYS)),
        pytest.param({}, ["OPENAI_API_KEY", "LLM_KEY"], {"OPENAI_API_KEY", "LLM_KEY"}, id="named by the flag"),
    ],
)
def test_a_script_gets_a_vendor_key_only_if_it_was_set_or_named(inherited, key_variables, expected, target):
    _, environment = build_child_environment(target, ["python"], inherited, key_variables)

    assert {name for name, value in environment.items() if value == target.key} == {"DEEPSEEK_API_KEY", *expected}
    assert VENDOR_KEYS & set(environment) <= expected


def test_a_known_agent_gets_a_variable_that_the_flag_names(target):
    _, environment = build_child_environment(target, ["aider"], OTHER_PROVIDER_KEYS, ["OPENAI_API_KEY"])

    assert {name: environment[name] for name in VENDOR_KEYS & set(environment)} == {"OPENAI_API_KEY": target.key}


@pytest.mark.parametrize(
    ("command_line", "name"),
    [
        pytest.param("npx -y @charmland/crush@latest", "crush", id="npx"),
        pytest.param("bunx opencode-ai", "opencode", id="bunx"),
        pytest.param("uvx --python 3.12 aider-chat", "aider", id="uvx"),
        pytest.param("/usr/bin/env DEBUG=1 timeout 1h /opt/pi", "pi", id="env-and-timeout"),
        pytest.param("python batch.py --judge claude", None, id="argument-only"),
        pytest.param("npx claude-flow", None, id="similar-name"),
        pytest.param("env", None, id="no-command"),
    ],
)
def test_agent_is_detected_behind_launcher(command_line, name):
    agent, index = detect_agent(command_line.split())

    assert agent == AGENTS.get(name)
    assert not agent or index == len(command_line.split())


@pytest.mark.parametrize(
    ("arguments", "expected_arguments"),
    [
        pytest.param("web --port 0", "web --patch FILE --port 0", id="subcommand"),
        pytest.param("--profile web", "--patch FILE --profile web", id="options-only"),
        pytest.param("plugin", "plugin", id="plugin"),
    ],
)
def test_dsh_patch_option_is_inserted_after_subcommand(arguments, expected_arguments, target):
    command, _ = build_child_environment(target, ["dsh", *arguments.split()], {})

    assert command[1:] == expected_arguments.replace("FILE", str(target.directory / "patch.yml")).split()


def test_codex_gets_a_catalog_with_its_own_system_prompt(target, tmp_path, capsys):
    models = [
        {"visibility": visibility, "priority": index, "base_instructions": instructions}
        for index, (visibility, instructions) in enumerate(
            [("list", "Newest"), ("list", "Oldest"), ("hide", "Special")]
        )
    ]
    command, _ = build_child_environment(
        target, [create_executable(tmp_path / "codex", f"echo '{json.dumps({'models': models})}'")], {}
    )

    [model] = json.loads(Path(json.loads(command[-1].partition("catalog_json=")[2])).read_text())["models"]
    assert (model["slug"], model["base_instructions"], capsys.readouterr().err) == ("some-model", "Oldest", "")

    command, _ = build_child_environment(target, [create_executable(tmp_path / "codex")], {})
    assert "catalog_json" not in str(command) and "258K" in capsys.readouterr().err
