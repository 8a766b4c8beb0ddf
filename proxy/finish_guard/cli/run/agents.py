"""Configures each known agent with variables, arguments and temporary files, without editing the agent's files."""

import json
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from finish_guard.settings.loading import SettingsError

API_KEY_VARIABLE = "DEEPSEEK_API_KEY"
# DeepSeek's limits.
_MAX_CONTEXT_TOKENS = 1_000_000
_MAX_OUTPUT_TOKENS = 384_000
_QWEN_SYSTEM_SETTINGS = "QWEN_CODE_SYSTEM_SETTINGS_PATH"
_QWEN_SYSTEM_DIRECTORIES = ("/etc/qwen-code", "/Library/Application Support/QwenCode")


@dataclass(frozen=True)
class ProxyTarget:
    url: str
    key: str
    model: str
    directory: Path  # A private temporary directory, removed when the command exits.

    def write_json_file(self, name: str, content: object) -> str:
        (self.directory / name).write_text(json.dumps(content))
        return str(self.directory / name)


@dataclass(frozen=True)
class AgentInvocation:
    """The agent's command line and environment, before `AgentSetup` is applied."""

    command: Sequence[str]  # The launcher, if any, and the program name.
    arguments: Sequence[str]
    variables: Mapping[str, str]


@dataclass(frozen=True)
class AgentSetup:
    variables: Mapping[str, str] = field(default_factory=dict)
    arguments: Sequence[str] = ()  # Inserted before the user's arguments, which therefore take precedence.
    insert_index: int = 0  # The number of user arguments that must precede `arguments`.


def _build_claude_code_setup(target: ProxyTarget, _: AgentInvocation) -> AgentSetup:
    long_context_model = f"{target.model}[1m]"  # Without the suffix, Claude Code compacts at 200K tokens.
    return AgentSetup(
        {
            # Claude Code prompts for approval of a new API key, but not of a token.
            "ANTHROPIC_AUTH_TOKEN": target.key,
            "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",  # Overrides a base URL in the user's settings.json.
            "ANTHROPIC_MODEL": long_context_model,
            "ANTHROPIC_DEFAULT_OPUS_MODEL": long_context_model,
            "ANTHROPIC_DEFAULT_SONNET_MODEL": long_context_model,
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": target.model,
        }
    )


def _build_codex_setup(target: ProxyTarget, invocation: AgentInvocation) -> AgentSetup:
    provider = {
        "name": "DeepSeek",
        "base_url": f"{target.url}/v1",
        "env_key": API_KEY_VARIABLE,
        "wire_api": "responses",
    }
    options = {"model": target.model, "model_provider": "finish-guard"}
    options |= {f"model_providers.finish-guard.{name}": value for name, value in provider.items()}
    try:
        options["model_catalog_json"] = target.write_json_file(
            "models.json", {"models": [_build_codex_model_entry(target.model, invocation)]}
        )
    except subprocess.SubprocessError, ValueError, LookupError:
        print("finish-guard: `codex debug models` failed, so Codex gets a 258K window. Update it.", file=sys.stderr)
    return AgentSetup(arguments=[f"--config={name}={json.dumps(value)}" for name, value in options.items()])


def _build_codex_model_entry(name: str, invocation: AgentInvocation) -> dict[str, object]:
    """Codex gives a model without a catalog entry a small context window and no `apply_patch`."""
    # An entry must include the system prompt. The prompt of Codex's oldest model requires the fewest special tools.
    command = [*invocation.command, "debug", "models", "--bundled"]
    result = subprocess.run(command, env=invocation.variables, input="", capture_output=True, check=True, timeout=120)
    visible_models = [model for model in json.loads(result.stdout)["models"] if model["visibility"] == "list"]
    return {
        "slug": name,
        "display_name": name,
        "base_instructions": max(visible_models, key=lambda model: model["priority"])["base_instructions"],
        "context_window": _MAX_CONTEXT_TOKENS,
        "apply_patch_tool_type": "freeform",
        "shell_type": "unified_exec",
        "default_reasoning_level": "high",
        "supported_reasoning_levels": [{"effort": effort, "description": effort} for effort in ("low", "high", "max")],
        "truncation_policy": {"mode": "tokens", "limit": 10_000},
        "visibility": "list",
        "priority": 1,
        "supported_in_api": True,
        "support_verbosity": False,
        "experimental_supported_tools": [],
    }


def _build_opencode_setup(target: ProxyTarget, invocation: AgentInvocation) -> AgentSetup:
    model = {
        "reasoning": True,
        "interleaved": {"field": "reasoning_content"},  # DeepSeek requires this field with each tool result.
        "limit": {"context": _MAX_CONTEXT_TOKENS, "output": _MAX_OUTPUT_TOKENS},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": target.key},
        "models": {target.model: model},
    }
    name = f"deepseek/{target.model}"
    overrides = {"model": name, "small_model": name, "provider": {"deepseek": provider}}
    try:
        config = json.loads(invocation.variables.get("OPENCODE_CONFIG_CONTENT") or "{}") | overrides
    except ValueError, TypeError:
        raise SettingsError("OPENCODE_CONFIG_CONTENT should be a JSON object") from None
    return AgentSetup({"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


def _build_qwen_code_setup(target: ProxyTarget, invocation: AgentInvocation) -> AgentSetup:
    variables = {"OPENAI_MODEL": target.model, "OPENAI_API_KEY": target.key}
    # The user's `modelProviders` override variables and flags, and only system settings override them. Existing system
    # settings may contain an administrator's policy, so they are never replaced.
    if _QWEN_SYSTEM_SETTINGS not in invocation.variables and not any(
        Path(directory).exists() for directory in _QWEN_SYSTEM_DIRECTORIES
    ):
        variables[_QWEN_SYSTEM_SETTINGS] = str(Path(__file__).with_name("qwen-settings.json"))
    return AgentSetup(variables, ["--auth-type=openai"])


def _build_pi_setup(target: ProxyTarget, _: AgentInvocation) -> AgentSetup:
    model = {
        "id": target.model,
        "name": target.model,
        "reasoning": True,
        "input": ["text"],
        "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0},
        "contextWindow": _MAX_CONTEXT_TOKENS,
        "maxTokens": _MAX_OUTPUT_TOKENS,
        "compat": {
            "thinkingFormat": "deepseek",
            "requiresReasoningContentOnAssistantMessages": True,
            "supportsDeveloperRole": False,
            "supportsStore": False,
            "maxTokensField": "max_tokens",
        },
    }
    provider = {"baseUrl": f"{target.url}/v1", "apiKey": target.key, "api": "openai-completions", "models": [model]}
    extension = Path(__file__).with_name("pi-extension.js")
    arguments = ["--extension", str(extension), "--model", f"finish-guard/{target.model}"]
    return AgentSetup({"PI_FINISH_GUARD_PROVIDER": json.dumps(provider)}, arguments)


def _build_aider_setup(target: ProxyTarget, _: AgentInvocation) -> AgentSetup:
    return AgentSetup(
        {
            "DEEPSEEK_API_BASE": f"{target.url}/beta",  # Aider continues a truncated completion with a prefix.
            "AIDER_MODEL": f"deepseek/{target.model}",
            "AIDER_SHOW_MODEL_WARNINGS": "false",  # Aider otherwise prompts about any model that it does not know.
        }
    )


def _build_dsh_setup(target: ProxyTarget, invocation: AgentInvocation) -> AgentSetup:
    patch = [
        {"id": "agent-default-model", "config": {"provider": "deepseek-official", "model": target.model}},
        {"id": "web-deepseek-api", "config": {"baseURL": f"{target.url}/v1/tools"}},
    ]
    anthropic_url = f"{target.url}/anthropic"
    first_argument = next(iter(invocation.arguments), "-")
    return AgentSetup(
        {"DEEPSEEK_BASE_URL": anthropic_url, "DEEPSEEK_SEARCH_BASE_URL": f"{anthropic_url}/v1"},
        [] if first_argument == "plugin" else ["--patch", target.write_json_file("patch.yml", patch)],
        # In `dsh web`, the profile name must be the first argument.
        insert_index=0 if first_argument.startswith("-") else 1,
    )


def _build_cline_setup(target: ProxyTarget, _: AgentInvocation) -> AgentSetup:
    settings = {"provider": "deepseek", "baseUrl": f"{target.url}/v1", "apiKey": target.key, "model": target.model}
    provider = {"settings": settings, "tokenSource": "manual", "updatedAt": f"{datetime.now(UTC):%FT%TZ}"}
    providers = {"version": 1, "lastUsedProvider": "deepseek", "providers": {"deepseek": provider}}
    return AgentSetup(
        {
            "CLINE_PROVIDER_SETTINGS_PATH": target.write_json_file("providers.json", providers),
            "CLINE_SESSION_BACKEND_MODE": "local",  # Cline's background hub would use the user's providers.
        }
    )


def _build_copilot_setup(target: ProxyTarget, _: AgentInvocation) -> AgentSetup:
    return AgentSetup(
        {
            "COPILOT_PROVIDER_BASE_URL": f"{target.url}/v1",
            "COPILOT_PROVIDER_API_KEY": target.key,
            "COPILOT_PROVIDER_MAX_PROMPT_TOKENS": str(_MAX_CONTEXT_TOKENS),
            "COPILOT_MODEL": target.model,
        }
    )


def _build_kimi_code_setup(target: ProxyTarget, _: AgentInvocation) -> AgentSetup:
    return AgentSetup(
        {
            "KIMI_MODEL_PROVIDER_TYPE": "openai",
            "KIMI_MODEL_BASE_URL": f"{target.url}/v1",
            "KIMI_MODEL_API_KEY": target.key,
            "KIMI_MODEL_NAME": target.model,
            "KIMI_MODEL_MAX_CONTEXT_SIZE": str(_MAX_CONTEXT_TOKENS),
        }
    )


def _build_crush_setup(target: ProxyTarget, _: AgentInvocation) -> AgentSetup:
    model = {
        "id": target.model,
        "name": target.model,
        "context_window": _MAX_CONTEXT_TOKENS,
        "default_max_tokens": 65_536,
    }
    provider = {"type": "openai-compat", "base_url": f"{target.url}/v1", "api_key": target.key, "models": [model]}
    model_selection = {"provider": "finish-guard", "model": target.model}
    target.write_json_file(
        "crush.json",
        {"providers": {"finish-guard": provider}, "models": {"large": model_selection, "small": model_selection}},
    )
    # Crush merges the file in this directory over the user's settings.
    return AgentSetup({"CRUSH_GLOBAL_DATA": str(target.directory)})


@dataclass(frozen=True)
class Agent:
    package: str  # The package name for `npx` or `uvx`.
    profile: str
    build_setup: Callable[[ProxyTarget, AgentInvocation], AgentSetup]


AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code", "claude-code", _build_claude_code_setup),
    "codex": Agent("@openai/codex", "codex", _build_codex_setup),
    "opencode": Agent("opencode-ai", "opencode", _build_opencode_setup),
    "qwen": Agent("@qwen-code/qwen-code", "qwen-code", _build_qwen_code_setup),
    "pi": Agent("@earendil-works/pi-coding-agent", "pi", _build_pi_setup),
    "aider": Agent("aider-chat", "aider", _build_aider_setup),
    "dsh": Agent("deepseek-harness-runtime-bin", "agent", _build_dsh_setup),
    "cline": Agent("cline", "agent", _build_cline_setup),
    "copilot": Agent("@github/copilot", "agent", _build_copilot_setup),
    "kimi": Agent("@moonshot-ai/kimi-code", "agent", _build_kimi_code_setup),
    "crush": Agent("@charmland/crush", "agent", _build_crush_setup),
}
