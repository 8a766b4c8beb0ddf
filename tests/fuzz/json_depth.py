"""No flushed prefix of a document parses as JSON. For a valid document, only the last chunk stays buffered."""

import json

from finish_guard.dialects import DIALECTS
from finish_guard.settings.policy import Policy
from finish_guard.simulator import ToolUse, mock_completion
from finish_guard.streaming.flush_policy import build_flush_policy
from finish_guard.streaming.json_depth import JsonDepthTracker
from finish_guard.streaming.stream_relay import StreamRelay
from tests.fuzz.early_flush import assert_output_incomplete, starts_with_json
from tests.fuzz.mutation import HEADER_BYTES
from tests.fuzz.samples import REQUEST_VARIANTS, build_request_params, render_body, split_randomly

_VARIANTS = [(dialect, kind, stream) for dialect, kind, stream in REQUEST_VARIANTS if stream and kind != "text"]
_POLICIES = (Policy(hold=0), Policy(hold=2), Policy(stream="live"))
_DOCUMENTS = (
    '{"city": "a"}',
    ' \n[{"a": [1, {"b": "}]"}], "\\"}": "\\\\"}, "西\\u007d"] ',
    '{"a": 1} {"b": 2}',
    '"{}"',
    "```json\n{}\n```",
)


def generate_seeds():
    for index in range(len(_VARIANTS)):
        for document in _DOCUMENTS:
            yield bytes([index, 0, 0, 0]) + document.encode()


def check_input(data):
    header = data[:HEADER_BYTES].ljust(HEADER_BYTES)
    document = data[HEADER_BYTES:].decode(errors="replace")
    _check_depth_tracker(split_randomly(document.encode(), header))

    variant = _VARIANTS[header[0] % len(_VARIANTS)]
    policy = _POLICIES[header[1] % len(_POLICIES)]
    tool_calls = [ToolUse(arguments=document), *[ToolUse(id="second")] * (header[2] % 2)]
    mock_response = (
        mock_completion(tool_calls=tool_calls)
        if variant[1] == "tools"
        else mock_completion(list(document) if header[2] % 2 else document)
    )
    relay = StreamRelay(
        DIALECTS[variant[0]].create_parser(), build_flush_policy(build_request_params(*variant), policy)
    )
    chunks = split_randomly(render_body(mock_response, *variant), header)
    assert_output_incomplete(variant, b"".join(relay.feed(chunk, second).data for second, chunk in enumerate(chunks)))


def _check_depth_tracker(chunks):
    tracker = JsonDepthTracker()
    received = bytearray()
    for chunk in chunks:
        received += chunk
        if tracker.is_complete(received):
            break
        assert not (received.lstrip().startswith((b"{", b"[")) and starts_with_json(received)), (
            "the tracker missed the end of the document"
        )
    if _is_json(document := b"".join(chunks)):
        assert len(received) >= len(document.rstrip()), "the tracker ended a valid document early"


def _is_json(document):
    try:
        json.loads(document.decode())
    except ValueError, RecursionError:
        return False
    return True
