"""Agents estimate their context size from the last `usage`, so a recovered request must count the prompt once."""

import json
from dataclasses import replace
from functools import partial

import pytest

from finish_guard.simulator import mock_completion
from tests.agents.model import INTERRUPTED, REPORT, build_tool_use, set_prompt_tokens
from tests.agents.programs import AGENTS, run_agent

INTERRUPTION = mock_completion(reasoning="Let me think.", finish_reason=INTERRUPTED, chunk_delay=0.05)


def build_recovery_responses(prompt_tokens, completion):
    return [partial(set_prompt_tokens, prompt_tokens, response) for response in (INTERRUPTION, completion)]


def test_recovery_at_130k_tokens_does_not_trigger_codex_compaction(deepseek, guard, tmp_path):
    window_option = "--config=model_context_window=272000"  # Codex's default for a model that is not in its catalog.
    codex = replace(AGENTS["codex"], command=["codex", window_option, *AGENTS["codex"].command[1:]])
    deepseek.enqueue_responses(
        *build_recovery_responses(
            130_000,
            mock_completion(reasoning="Go.", tool_calls=[build_tool_use(*codex.build_shell_call("true"), "call_1")]),
        )
    )
    deepseek.default_response = mock_completion(REPORT)
    result = run_agent(guard.url, codex, tmp_path)

    assert (result.exit_code, guard.records[0].is_recovered) == (0, True), result.output
    assert "compacted" not in result.output
    assert [request.tool_result_ids for request in deepseek.requests] == [set(), set(), {"call_1"}]


def test_recovery_at_510k_tokens_preserves_pi_final_output(deepseek, guard, tmp_path):
    deepseek.enqueue_responses(*build_recovery_responses(510_000, mock_completion(REPORT, reasoning="Go.")))
    deepseek.default_response = mock_completion("A summary.")
    result = run_agent(guard.url, AGENTS["pi"], tmp_path)

    assert (result.exit_code, result.output.strip(), guard.records[0].is_recovered) == (0, REPORT, True)
    [session] = tmp_path.glob(".pi/agent/sessions/**/*.jsonl")
    context_tokens = json.loads(session.read_text().splitlines()[-1])["message"]["usage"]["totalTokens"]
    assert context_tokens == pytest.approx(510_000, abs=1000)
