"""Builds the arguments and the environment that direct a command to the proxy, and to no other provider."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from finish_guard.cli.run.agents import AGENTS, API_KEY_VARIABLE, Agent, AgentInvocation, ProxyTarget
from finish_guard.settings.loading import ENVIRONMENT_PREFIX

# Many agents select a provider by the API keys that are set, and ignore that provider's base URL variable.
_VENDOR_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
# These variables would add another provider's credentials, or route requests to another provider.
_OTHER_PROVIDER_PREFIXES = (
    *("OPENAI_ORG", "OPENAI_PROJECT", "OPENAI_ADMIN_KEY", "OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"),
    *("CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY"),
    "COPILOT_PROVIDER_",
)
# Matches what can precede the program name: a launcher, an option, a number or a variable assignment.
_LAUNCHER_WORD = re.compile(r"(.*/)?(npx|pnpx|bunx|uvx|env|nice|nohup|time|timeout)|[-\d].*|\w+=.*")


def detect_agent(command: Sequence[str]) -> tuple[Agent | None, int]:
    """Returns the known agent that `command` starts, if any, and the index of the program's first argument."""
    index = next((index for index, word in enumerate(command) if not _LAUNCHER_WORD.fullmatch(word)), 0)
    program = re.sub(r"(?<=\w)@[^/]*$", "", command[index])  # Removes a package version.
    agent_by_package = next((agent for agent in AGENTS.values() if agent.package == program), None)
    return AGENTS.get(Path(program).name) or agent_by_package, index + 1


def build_child_environment(
    target: ProxyTarget, command: Sequence[str], inherited: Mapping[str, str], key_variables: Sequence[str] = ()
) -> tuple[list[str], dict[str, str]]:
    """Returns the command and its complete environment. Each name in `key_variables` is set to `target.key`."""
    variables = {
        name: value
        for name, value in inherited.items()
        if name not in _VENDOR_KEYS and not name.upper().startswith((ENVIRONMENT_PREFIX, *_OTHER_PROVIDER_PREFIXES))
    }
    variables |= _build_common_variables(target) | _build_no_proxy_variables(inherited)
    variables |= dict.fromkeys(key_variables, target.key)
    agent, index = detect_agent(command)
    if agent is None:
        return list(command), variables | _replace_vendor_keys(target, inherited)
    setup = agent.build_setup(target, AgentInvocation(command[:index], command[index:], variables))
    index += setup.insert_index
    return [*command[:index], *setup.arguments, *command[index:]], {**variables, **setup.variables}


def _build_common_variables(target: ProxyTarget) -> dict[str, str]:
    openai = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "DEEPSEEK_BASE_URL", "DEEPSEEK_API_BASE")
    anthropic = ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE")
    return {
        **dict.fromkeys(openai, f"{target.url}/v1"),
        **dict.fromkeys(anthropic, f"{target.url}/anthropic"),
        API_KEY_VARIABLE: target.key,
        # If a script starts Crush, it would otherwise send `target.key` to OpenAI.
        "CRUSH_DISABLE_DEFAULT_PROVIDERS": "1",
    }


def _replace_vendor_keys(target: ProxyTarget, inherited: Mapping[str, str]) -> dict[str, str]:
    """Creates no variable: a program that found one and ignored the base URL would send its prompt to that vendor."""
    return {name: target.key for name in _VENDOR_KEYS if inherited.get(name)}


def _build_no_proxy_variables(inherited: Mapping[str, str]) -> dict[str, str]:
    """Most clients send even loopback requests to `HTTP_PROXY`. Some read `no_proxy`, and others `NO_PROXY`."""
    no_proxy = inherited.get("no_proxy") or inherited.get("NO_PROXY")
    hosts = no_proxy if no_proxy == "*" else ",".join(filter(None, (no_proxy, "127.0.0.1")))
    return {"no_proxy": hosts, "NO_PROXY": hosts}
