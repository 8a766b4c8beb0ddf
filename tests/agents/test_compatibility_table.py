"""The table in docs/testing.md matches the agents' behaviour and satisfies the proxy's guarantees."""

import re
from pathlib import Path

import pytest

from finish_guard.models.errors import ERROR_SPECS
from finish_guard.settings.profiles import BUILT_IN_PROFILES
from tests.agents.model import FAULTS
from tests.agents.programs import AGENTS
from tests.agents.trial import AGENT, DEFAULT, DIRECT, ERROR, FINISHED, ROUTES, run_trial

# For each `hand_over` value of a named profile, the row that shows its benefit. test_agent_specific.py covers the other
# values.
FAULT_BY_HAND_OVER_KIND = {"broken_arguments": "stays_unclosed", "cut_call": "stays_cut"}
# The cases that CI runs for agents with a slow startup. test_launch.py adds `cut_text` under the agent's profile.
CI_CASES = {("reasoning", DEFAULT), ("meant_empty", DEFAULT), ("arguments", DEFAULT), ("cut_late", AGENT)}
FAULTS_WITHOUT_PROXY_ERROR = ("outage", "context", "meant_empty")  # The upstream or the agent generates the error.
FILTERED_REQUEST_COUNTS = {"claude-code": 3, "cline": 4, "kimi": 5}  # No error message prevents these retries.


def parse_outcome(cell, agent_title):
    """A cell lists agents by outcome, as in `**Error:** Codex, pi.` An agent that it does not list has finished."""
    for outcome, agent_titles in re.findall(r"\*\*(.+?):\*\* (.+?)\.", cell):
        if agent_titles == "all" or agent_title in agent_titles.split(", "):
            return outcome
    return FINISHED


def read_documented_outcomes():
    """Returns the outcome of each route, by agent and fault. An agent's name is the route of its own profile."""
    lines = (Path(__file__).parents[2] / "docs/testing.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]
    cells_by_title = {row[0]: row[1:] for row in rows}
    table = {}
    for key, fault in FAULTS.items():
        *route_cells, own_profile_cell = cells_by_title[fault.title]
        for name, agent in AGENTS.items():
            if fault.needs_tools and not agent.build_shell_call:
                continue
            outcomes = {
                route: parse_outcome(cell, agent.title) for route, cell in zip(ROUTES, route_cells, strict=True)
            }
            if agent.title in own_profile_cell.split(", "):
                outcomes[name] = FINISHED
            table[name, key] = outcomes
    return table


TABLE = read_documented_outcomes()


def iter_cases():
    for (name, fault), cell in TABLE.items():
        for route in cell:
            in_ci = route == name or (route != DIRECT and AGENTS[name].starts_quickly) or (fault, route) in CI_CASES
            yield pytest.param(name, fault, route, marks=() if in_ci else pytest.mark.every_cell)


@pytest.mark.parametrize(("name", "fault", "route"), list(iter_cases()))
def test_outcome_matches_documented_cell(name, fault, route, harness, tmp_path):
    trial = run_trial(harness, AGENTS[name], FAULTS[fault], route, tmp_path)

    assert trial.outcome == TABLE[name, fault][route], trial.result.output
    if route != DIRECT and trial.outcome == ERROR and fault not in FAULTS_WITHOUT_PROXY_ERROR:
        assert any(f"{code}: " in trial.result.output for code in ERROR_SPECS), trial.result.output
    if route != DIRECT and fault == "filter":
        assert len(trial.faulted_requests) == FILTERED_REQUEST_COUNTS.get(name, 1)


def test_proxied_routes_have_no_silent_failure_or_partial_execution():
    for cell_key, cell in TABLE.items():
        assert {cell[route] for route in {*cell, *ROUTES} - {DIRECT}} <= {FINISHED, ERROR}, cell_key


def test_task_that_finishes_directly_finishes_through_proxy():
    for (name, key), cell in TABLE.items():
        if cell[DIRECT] == FINISHED and not FAULTS[key].is_persistent:
            assert cell[AGENT] == FINISHED, (name, key)
            assert cell[DEFAULT] == FINISHED or FAULTS[key].is_truncation, (name, key)


@pytest.mark.parametrize("name", sorted(AGENTS.keys() & BUILT_IN_PROFILES.keys()))
def test_extra_hand_over_kinds_of_named_profile_improve_outcome(name):
    extra_kinds = {*BUILT_IN_PROFILES[name]["hand_over"]} - {*BUILT_IN_PROFILES[AGENT]["hand_over"], "invalid_json"}
    for fault in extra_kinds:
        cell = TABLE[name, FAULT_BY_HAND_OVER_KIND[fault]]
        assert (cell[AGENT], cell[name]) == (ERROR, FINISHED), fault
