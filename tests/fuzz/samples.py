"""Sample requests, the simulator's responses to them, and random splits of a byte string."""

import json
import re
from dataclasses import replace
from functools import cache
from itertools import pairwise
from random import Random

from finish_guard.dialects import DIALECTS
from finish_guard.simulator import ToolUse, WebToolStep, mock_completion, wire
from finish_guard.simulator.recorded_request import RecordedRequest
from finish_guard.simulator.scenarios import SCENARIOS
from finish_guard.streaming.relay import BodyRelay
from finish_guard.streaming.stream_parser import StreamParser
from tests.harness import DIALECT_PATHS, build_request

_ID_OR_TIME = re.compile(rb"[0-9a-f-]{32,36}|\d{10}")  # These values would make the seeds differ between runs.
REQUEST_VARIANTS = [
    (dialect, kind, stream)
    for dialect in DIALECT_PATHS
    for kind in (("text",) if dialect == "fim" else ("text", "json", "tools"))
    for stream in (False, True)
]


@cache
def build_request_body(dialect, kind, stream):
    return json.dumps(build_request(dialect, stream=stream, tools=kind == "tools", json_mode=kind == "json")).encode()


@cache
def build_request_params(dialect, kind, stream):
    return DIALECTS[dialect].parse_request(build_request_body(dialect, kind, stream))


def render_body(mock_response, dialect, kind, stream):
    request = RecordedRequest("POST", DIALECT_PATHS[dialect], {}, build_request_body(dialect, kind, stream))
    numbers = {}
    return _ID_OR_TIME.sub(
        lambda match: b"%d" % numbers.setdefault(match[0], len(numbers) + 1),
        b"".join(wire.render_response(mock_response, request)),
    )


def parse_response(variant, response):
    response_parser = DIALECTS[variant[0]].create_parser()
    if variant[2]:
        parser = StreamParser(response_parser)
        parser.parse_chunk(bytes(response))
    else:
        parser = BodyRelay(response_parser)
        parser.feed(bytes(response), 0)
    parser.finish()
    return response_parser.completion


def iter_response_bodies(dialect, kind, stream):
    """Yields one body for each distinct scenario. Bodies are short, so that more mutations hit significant fields."""
    request = RecordedRequest("POST", DIALECT_PATHS[dialect], {}, build_request_body(dialect, kind, stream))
    valid_response = {
        "text": mock_completion(["West", " 湖"], reasoning=["Hm"]),
        "json": mock_completion(['{"city":', "1}"]),
        "tools": mock_completion(
            tool_calls=[ToolUse(arguments='{"city":""}'), ToolUse(arguments='{"city":"a"}', id="second")]
        ),
    }[kind]
    mock_responses = {
        repr(mock_response): mock_response
        for mock_response in (scenario.inject_fault(valid_response, request) for scenario in SCENARIOS.values())
    }
    for mock_response in (
        *mock_responses.values(),
        replace(valid_response, steps=[WebToolStep(["So"])], citations={1: "u"}),
    ):
        if (
            mock_response.status == 200
            and not mock_response.chunk_delay
            and not mock_response.queue_delay
            and len(mock_response.text) < 20
        ):
            yield render_body(mock_response, dialect, kind, stream)


def split_randomly(data, seed):
    """Splits `data` at random offsets, at every line end, or at every byte near the end."""
    rng = Random(seed)
    size = len(data)
    match rng.randrange(4):
        case 0:
            offsets = [offset + rng.randrange(2) for offset, byte in enumerate(data) if byte in b"\r\n"]
        case 1:
            offsets = range(max(0, size - 40), size)
        case _:
            offsets = [rng.randint(0, size) for _ in range(rng.randint(1, 8))]
    return [data[start:end] for start, end in pairwise(sorted({0, *offsets, size}))]


def parse_strict_object(body):
    """Returns `body` as a dict, or None unless every JSON parser would accept it with the same result."""
    try:
        parsed = json.loads(body.decode(), object_pairs_hook=_reject_duplicate_keys)
        json.dumps(parsed, allow_nan=False)
    except ValueError, RecursionError:
        return None
    return parsed if isinstance(parsed, dict) else None


def _reject_duplicate_keys(pairs):
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a name is repeated")
    return members
