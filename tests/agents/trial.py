"""Runs one agent with one fault on one route, and classifies the outcome."""

from dataclasses import dataclass

from tests.agents import programs
from tests.agents.model import LIST, REPORT, MockModel
from tests.agents.programs import AgentResult

# The outcomes, as the table in docs/testing.md labels them.
FINISHED = "Finished"
ERROR = "Error"
SILENT = "Silently incomplete"
PARTIALLY_EXECUTED = "Partial command run"
LOOPING = "Endless retries"
ROUTES = DIRECT, DEFAULT, AGENT = "direct", "default", "agent"  # Any other route is also a profile name.
_MAX_FAULTED_REQUESTS = 40  # At this count the agent is considered to be in a loop.


@dataclass(frozen=True)
class Trial:
    outcome: str
    result: AgentResult
    faulted_requests: list


def classify_outcome(agent, fault, result):
    if result.file_content not in ("", LIST + "\n"):  # The command was truncated or ran twice.
        return PARTIALLY_EXECUTED
    if result.exit_code is None:
        return LOOPING
    has_report = not fault.needs_report or all(word in result.output for word in REPORT.split())
    if result.exit_code == 0 and has_report and (result.file_content or not agent.build_shell_call):
        return FINISHED
    return ERROR if result.exit_code or any(marker in result.output for marker in agent.error_markers) else SILENT


def run_trial(harness, agent, fault, route, home):
    """Runs the task with a new simulator and, unless `route` is DIRECT, a new proxy."""
    deepseek = harness.start_simulator()
    deepseek.default_response = model = MockModel(agent, fault, home)
    url = deepseek.url
    if route != DIRECT:
        url = harness.start_proxy(url, retry={"backoff": 0.5}).url + ("" if route == DEFAULT else f"/p/{route}")
    result = programs.run_agent(url, agent, home, is_stuck=lambda: len(model.faulted_requests) >= _MAX_FAULTED_REQUESTS)
    assert model.faulted_requests, f"the fault was never injected:\n{result.output}"
    return Trial(classify_outcome(agent, fault, result), result, model.faulted_requests)
