"""`finish-guard run -- AGENT`, where the agent is already configured for another provider."""

import json
import re
from dataclasses import replace

import pytest

from tests import process
from tests.agents import programs
from tests.agents.model import FAULTS, MockModel
from tests.agents.programs import AGENTS, TASK
from tests.agents.trial import FINISHED, classify_outcome

KEY = "sk-simulated"
MODEL = "deepseek-v4-pro"
OTHER_PROVIDER_URL = "http://127.0.0.1:1"
OTHER_PROVIDER_ENVIRONMENT = {
    "OPENAI_BASE_URL": OTHER_PROVIDER_URL,
    "OPENAI_API_KEY": "FOREIGN",
    "OPENAI_MODEL": "other",
} | {
    "ANTHROPIC_BASE_URL": OTHER_PROVIDER_URL,
    "ANTHROPIC_AUTH_TOKEN": "FOREIGN",
    "ANTHROPIC_API_KEY": "FOREIGN",
    "ANTHROPIC_MODEL": "other",
    "COPILOT_PROVIDER_BEARER_TOKEN": "FOREIGN",
    "ANTHROPIC_CUSTOM_HEADERS": "x-gateway-token: FOREIGN",
}
OTHER_PROVIDER_FILES = {
    "codex": {
        ".codex/config.toml": AGENTS["codex"].files[".codex/config.toml"] + 'model = "other"',
        ".codex/auth.json": json.dumps({"OPENAI_API_KEY": "FOREIGN"}),
    },
    "claude-code": {
        ".claude/settings.json": json.dumps({"env": OTHER_PROVIDER_ENVIRONMENT, "apiKeyHelper": "echo FOREIGN"})
    },
    "opencode": {
        ".config/opencode/opencode.json": json.dumps(
            {"model": "openai/other", "provider": {"deepseek": {"options": {"baseURL": OTHER_PROVIDER_URL}}}}
        ),
        ".local/share/opencode/auth.json": json.dumps({"deepseek": {"type": "api", "key": "FOREIGN"}}),
    },
    "qwen-code": {
        ".qwen/settings.json": json.dumps(
            json.loads(AGENTS["qwen-code"].files[".qwen/settings.json"])
            | {
                "security": {"auth": {"selectedType": "openai", "apiKey": "FOREIGN", "baseUrl": OTHER_PROVIDER_URL}},
                "model": {"name": "other"},
                "modelProviders": {
                    "openai": [{"id": model_id, "baseUrl": OTHER_PROVIDER_URL} for model_id in ("other", MODEL)]
                },
            }
        )
    },
    "pi": {
        ".pi/agent/settings.json": json.dumps({"defaultProvider": "openai", "defaultModel": "gpt-5"}),
        ".pi/agent/auth.json": json.dumps({"openai": {"type": "api_key", "key": "FOREIGN"}}),
    },
    "aider": {".aider.conf.yml": "model: openai/other", "project/.env": f"DEEPSEEK_API_KEY={KEY}"},
    "cline": {
        ".cline/data/settings/providers.json": json.dumps(
            {
                "version": 1,
                "lastUsedProvider": "anthropic",
                "providers": {
                    "anthropic": {
                        "settings": {"provider": "anthropic", "apiKey": "FOREIGN", "baseUrl": OTHER_PROVIDER_URL},
                        "tokenSource": "manual",
                        "updatedAt": "2027-01-01T00:00:00Z",
                    }
                },
            }
        )
    },
    "kimi": {
        ".kimi-code/config.toml": f"""
            default_model = "other"
            providers.other = {{ type = "openai", base_url = "{OTHER_PROVIDER_URL}", api_key = "FOREIGN" }}
            models.other = {{ provider = "other", model = "other", max_context_size = 200000 }}
        """
    },
    "crush": {
        ".config/crush/crush.json": json.dumps(
            {
                "providers": {
                    "other": {"base_url": OTHER_PROVIDER_URL, "api_key": "FOREIGN", "models": [{"id": "other"}]}
                },
                "models": {size: {"provider": "other", "model": "other"} for size in ("large", "small")},
            }
        )
    },
}


@pytest.mark.parametrize("name", AGENTS)
def test_agent_uses_proxy_and_profile_without_other_providers_key(name, deepseek, tmp_path):
    agent = replace(AGENTS[name], files=AGENTS[name].files | OTHER_PROVIDER_FILES.get(name, {}))
    fault = FAULTS["cut_text"]  # Only a profile recovers from this fault.
    deepseek.default_response = MockModel(agent, fault, tmp_path)
    command = [*process.COMMAND, "run", "--upstream", deepseek.url, "--model", MODEL, "--", *agent.command, TASK]
    result = programs.run_command(
        command, programs.create_home(agent, tmp_path) | OTHER_PROVIDER_ENVIRONMENT | {"DEEPSEEK_API_KEY": KEY}
    )

    assert classify_outcome(agent, fault, result) == FINISHED, result.output
    assert re.search(r"recovered +1 request", result.output)
    assert {request.json["model"] for request in deepseek.requests if request.dialect} == {MODEL}
    assert all(KEY in str(request.headers) and "FOREIGN" not in str(request) for request in deepseek.requests)


def test_crush_selects_no_provider_when_started_by_script(deepseek, tmp_path):
    script = ["sh", "-c", "crush run --quiet Hello"]
    command = [*process.COMMAND, "run", "--upstream", deepseek.url, "--", *script]
    result = programs.run_command(command, programs.create_home(AGENTS["crush"], tmp_path) | {"DEEPSEEK_API_KEY": KEY})

    assert result.exit_code and "providers" in result.output.lower() and "https://" not in result.output, result.output
