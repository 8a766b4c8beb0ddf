"""Responses rebuilt from public bug reports, and their near misses. They are not kept in this repository."""

import json
import os
import re
from pathlib import Path

import pytest

from finish_guard.simulator import mock_raw_response

CASES_DIRECTORY = Path(os.environ.get("CASES", Path(__file__).parents[3] / "shared" / "cases"))


def parse_events(body):
    """Returns the `data` of each event, without the `finish_guard` field that an allowed stream gains."""
    payloads = re.findall(rb"(?m)^data: (.*)$", body)
    events = [json.loads(payload) if payload.startswith(b"{") else payload for payload in payloads]
    for event in events:
        if isinstance(event, dict):
            event.pop("finish_guard", None)
    return events


@pytest.mark.parametrize("path", sorted(CASES_DIRECTORY.glob("*.json")), ids=lambda path: path.stem)
def test_reported_case_gives_expected_result(deepseek, start_proxy, path):
    case = json.loads(path.read_text())
    # `pass` and `refuse` describe the verdict, so `hand_over` is disabled for them.
    proxy = start_proxy() if case["expected"] == "deliver" else start_proxy(policy={"hand_over": []})
    request_body = json.dumps(case["request"]).encode()
    body = case["body"].encode()
    is_streaming = case["request"]["stream"]
    deepseek.default_response = mock_raw_response(
        *re.split(rb"(?<=\n\n)", body), headers={"content-type": case["content_type"]}
    )
    for prefix in ["", "/p/live", "/p/buffered"] if is_streaming else [""]:
        previous_count = len(deepseek.requests)
        response = proxy.send_request("POST", prefix + case["path"], request_body)
        upstream_bodies = [request.body for request in list(deepseek.requests)[previous_count:]]

        if case["expected"] == "pass":
            assert (response.status, response.aborted, response.body) == (200, False, body)
        elif case["expected"] == "deliver":
            assert (response.status, response.aborted) == (200, False)
            assert upstream_bodies in ([request_body], [request_body] * 2)
            if is_streaming:
                assert parse_events(response.body) == parse_events(body)
            else:
                assert response.body == body
        else:
            assert case["expected"] == "refuse"
            assert response.error["cause"]
            assert not re.search(case.get("message_must_not_match", "^$"), response.error["message"])
