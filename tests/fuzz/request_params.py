"""Any JSON object is accepted as a request, and parsed as the standard library parses it."""

import json

from finish_guard.dialects import DIALECTS
from finish_guard.models.json_decode import ParseError
from tests.chaos.workload import TOOL_ROUNDS
from tests.fuzz.mutation import HEADER_BYTES
from tests.fuzz.samples import REQUEST_VARIANTS, build_request_body, parse_strict_object
from tests.harness import build_request

_DIALECT_NAMES = list(DIALECTS)


def generate_seeds():
    for variant in REQUEST_VARIANTS:
        yield bytes([_DIALECT_NAMES.index(variant[0])] * HEADER_BYTES) + build_request_body(*variant)
    for dialect, messages in TOOL_ROUNDS.items():
        request = build_request(dialect, tools=True, tool_choice="required")
        request["input" if dialect == "responses" else "messages"] += messages
        yield bytes([_DIALECT_NAMES.index(dialect)] * HEADER_BYTES) + json.dumps(request).encode()


def check_input(data):
    dialect = DIALECTS[_DIALECT_NAMES[data[0] % len(_DIALECT_NAMES) if data else 0]]
    body = data[HEADER_BYTES:]
    request = parse_strict_object(body)
    try:
        params = dialect.parse_request(body)
    except ParseError:
        assert request is None, "only the upstream may reject a JSON object"
        return
    params.get_tool_registry()
    params.ends_in_prefix()
    params.follows_tool_result()
    params.has_tool_history()
    params.requires_tool_call()
    params.get_prompt_text()
    if request is None:
        return
    assert params.stream == bool(request.get("stream"))
    match dialect.name, request:
        case (
            ("chat", {"response_format": {"type": "json_object" | "json_schema"}})
            | ("messages", {"output_config": {"format": {"type": "json_schema"}}})
            | ("responses", {"text": {"format": {"type": "json_object" | "json_schema"}}})
        ):
            assert params.json_mode
    if dialect.name != "fim" and isinstance(request.get("tools"), list) and request["tools"]:
        assert params.has_tools
