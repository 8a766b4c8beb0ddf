"""Real traffic, replayed. The recordings are other projects' data and are not kept in this repository."""

import json
import os
import random
import re
from itertools import pairwise
from pathlib import Path

import pytest

from finish_guard.simulator import mock_raw_response

RECORDINGS_DIRECTORY = Path(os.environ.get("RECORDINGS", Path(__file__).parents[3] / "shared" / "recordings"))
RECORDINGS = sorted(meta.parent for meta in RECORDINGS_DIRECTORY.glob("*/meta.json"))


def is_valid_stream(directory):
    meta = json.loads((directory / "meta.json").read_text())
    return meta["stream"] and meta["expected"] == "pass"


def iter_chunk_splits(body, seed):
    rng = random.Random(seed)
    yield [body]
    yield re.split(rb"(?<=\n\n)", body)
    for _ in range(2):
        offsets = sorted(rng.sample(range(len(body) + 1), min(len(body), 40)))
        yield [body[start:end] for start, end in pairwise([0, *offsets, len(body)])]


@pytest.mark.parametrize("directory", RECORDINGS, ids=lambda directory: directory.name)
def test_recording_gives_expected_result(deepseek, start_proxy, directory):
    meta = json.loads((directory / "meta.json").read_text())
    body = (directory / "response.body").read_bytes()
    request = (directory / "request.json").read_bytes() if meta["method"] == "POST" else None
    guard = start_proxy(retry={"budget_per_second": 1000})
    for prefix in ["", "/p/live", "/p/buffered"] if meta["stream"] else [""]:
        for chunks in iter_chunk_splits(body, directory.name):
            mock_response = mock_raw_response(
                *chunks, status=meta["status"], headers={"content-type": meta["content_type"]}
            )
            deepseek.enqueue_responses(mock_response, mock_response, mock_response)
            response = guard.send_request(meta["method"], prefix + meta["path"], request)
            deepseek.reset()

            if meta["expected"] in ("pass", "relayed"):
                assert (response.status, response.aborted, response.body) == (meta["status"], False, body)
            else:
                assert response.outcome == meta["expected"]


@pytest.mark.parametrize(
    "directory",
    [recording for recording in RECORDINGS if is_valid_stream(recording)],
    ids=lambda directory: directory.name,
)
def test_recorded_stream_merges_with_its_own_prefix(deepseek, start_proxy, directory):
    meta = json.loads((directory / "meta.json").read_text())
    body = (directory / "response.body").read_bytes()
    events = re.split(rb"(?<=\n\n)", body)
    guard = start_proxy(retry={"budget_per_second": 1000})
    outcomes = set()
    for count in range(1, len(events), len(events) // 8 + 1):
        deepseek.enqueue_responses(mock_raw_response(*events[:count]), mock_raw_response(body), mock_raw_response(body))
        outcomes.add(
            guard.send_request("POST", "/p/resume" + meta["path"], (directory / "request.json").read_bytes()).outcome
        )
        deepseek.reset()

    # A stream that is interrupted after its last text delta cannot be continued.
    assert outcomes - {"incomplete_response"} == {"ok"}
