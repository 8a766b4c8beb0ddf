"""Agent-specific behaviour that the compatibility table does not cover."""

import json
from dataclasses import replace

import pytest

from finish_guard.simulator import mock_completion, mock_http_error
from tests.agents.model import build_tool_use
from tests.agents.programs import AGENTS, run_agent


def test_heartbeats_prevent_codex_idle_timeout_during_long_tool_call(deepseek, start_proxy, tmp_path):
    """In production the idle timeout is 300 s and the heartbeat interval is 15 s."""
    idle_timeout_option = "--config=model_providers.finish-guard.stream_idle_timeout_ms=4000"
    codex = replace(AGENTS["codex"], command=["codex", idle_timeout_option, *AGENTS["codex"].command[1:]])
    tool_call = build_tool_use(*codex.build_shell_call("echo done >out.txt".ljust(200)), "call_long")
    deepseek.enqueue_responses(
        mock_completion(reasoning="Go.", tool_calls=[tool_call], chunk_delay=0.2), mock_completion("Written.")
    )
    result = run_agent(f"{start_proxy(timeouts={'heartbeat': 0.2}).url}/p/codex", codex, tmp_path)

    assert (result.exit_code, result.file_content, len(deepseek.requests)) == (0, "done\n", 2), result.output


@pytest.mark.parametrize(
    ("profile", "is_hook_applied"),
    [pytest.param("claude-code", True, id="claude-code"), pytest.param("agent", False, id="agent")],
)
def test_claude_code_prompt_hook_receives_fenced_json(profile, is_hook_applied, deepseek, guard, tmp_path):
    hooks = {"Stop": [{"hooks": [{"type": "prompt", "prompt": "Is the task done?"}]}]}
    claude = replace(AGENTS["claude-code"], files={".claude/settings.json": json.dumps({"hooks": hooks})})

    def build_response(request):
        if request.dialect is None:
            return mock_http_error(404)
        if request.response_format == "text":
            return mock_completion("Goodbye." if b"Say goodbye" in request.body else "Hello.")
        return mock_completion(
            f"```json\n{json.dumps({'ok': b'Goodbye.' in request.body, 'reason': 'Say goodbye'})}\n```"
        )

    deepseek.default_response = build_response
    result = run_agent(f"{guard.url}/p/{profile}", claude, tmp_path)

    assert (result.exit_code, "Goodbye." in result.output) == (0, is_hook_applied), result.output


def test_codex_uses_full_context_window_and_apply_patch(deepseek, tmp_path):
    deepseek.enqueue_responses(mock_completion("Hello."))
    run_agent(deepseek.url, AGENTS["codex"], tmp_path)

    assert "apply_patch" in [tool["name"] for tool in deepseek.requests[0].tools]
    [session] = tmp_path.glob(".codex/sessions/**/*.jsonl")
    assert '"model_context_window":950000' in session.read_text()  # Codex reserves 5% of the window.


@pytest.mark.parametrize(
    ("profile", "is_resent"), [pytest.param("codex", False, id="codex"), pytest.param("agent", True, id="agent")]
)
def test_codex_resends_rejected_request_unless_status_is_400(profile, is_resent, deepseek, guard, tmp_path):
    deepseek.default_response = mock_completion(finish_reason="content_filter")
    run_agent(f"{guard.url}/p/{profile}", AGENTS["codex"], tmp_path, is_stuck=lambda: len(deepseek.requests) > 1)

    assert len(deepseek.requests) > 1 if is_resent else len(deepseek.requests) == 1
