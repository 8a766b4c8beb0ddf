"""An adapted request is valid JSON, differs from the original only by its edits, and needs no second adaptation."""

import json

from finish_guard.adaptation.table import ADAPTATIONS, adapt_request
from finish_guard.dialects import DIALECTS
from finish_guard.models.json_decode import ParseError
from tests.adaptation.samples import REJECTED_REQUESTS
from tests.fuzz.mutation import HEADER_BYTES
from tests.fuzz.samples import parse_strict_object
from tests.harness import build_request

_DIALECT_NAMES = ("chat", "messages", "responses")
_HISTORY_FIELDS = {"messages", "input"}
_EDITABLE_FIELDS = {
    "json_schema": {"response_format", "messages"},
    "thinking_off": {"thinking", "reasoning"},
    "tool_choice_auto": {"tool_choice", "system", *_HISTORY_FIELDS},
    "missing_reasoning": _HISTORY_FIELDS,
    "developer_role": {"messages"},
    "json_keyword": _HISTORY_FIELDS,
    "strict_tools": {"tools"},
    "empty_tool_calls": {"messages"},
    "output_format": {"system"},
    "max_completion_tokens": {"max_tokens", "max_completion_tokens"},
}
_INSTRUCTION_NAMES = {"json_schema", "tool_choice_auto", "json_keyword"}
_BLANK_REASONING = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": " "}]}


def generate_seeds():
    requests = [(dialect, request) for dialect, request, _ in REJECTED_REQUESTS.values()]
    requests += [
        (dialect, build_request(dialect, prompt="half \ud83d", json_mode=True, max_completion_tokens=9))
        for dialect in _DIALECT_NAMES
    ]
    for dialect, request in requests:
        for is_predicted in (0, 1):
            yield bytes([_DIALECT_NAMES.index(dialect), 255, 255, is_predicted]) + json.dumps(request).encode()


def check_input(data):
    header = data[:HEADER_BYTES].ljust(HEADER_BYTES)
    body = data[HEADER_BYTES:]
    dialect = DIALECTS[_DIALECT_NAMES[header[0] % len(_DIALECT_NAMES)]]
    mask = int.from_bytes(header[1:3])
    names = [adaptation.name for index, adaptation in enumerate(ADAPTATIONS) if mask >> index & 1]
    selection = ((), names) if header[3] % 2 else (names, ())
    try:
        params = dialect.parse_request(body)
    except ParseError:
        return

    adapted = adapt_request(dialect.name, body, params, *selection)
    if not adapted.names:
        assert adapted.body is body
        return
    assert set(adapted.names) <= set(names)
    adapted_params = dialect.parse_request(adapted.body)
    original = parse_strict_object(body)
    if original is None:
        return
    _check_edits(original, json.loads(adapted.body.decode()), adapted.names)
    assert adapt_request(dialect.name, adapted.body, adapted_params, *selection).names == ()


def _check_edits(original, edited, names):
    editable_fields = set().union(*(_EDITABLE_FIELDS[name] for name in names))
    assert _omit_fields(edited, editable_fields) == _omit_fields(original, editable_fields)
    for field in _HISTORY_FIELDS:
        if isinstance(original.get(field), list):
            _check_messages(original[field], edited[field], names)


def _check_messages(original, edited, names):
    original = [message for message in original if message != _BLANK_REASONING]
    edited = [message for message in edited if message != _BLANK_REASONING]
    if len(edited) > len(original):
        assert _INSTRUCTION_NAMES & set(names)
        assert edited.pop(0)["role"] == "system"
    for index, (before, after) in enumerate(zip(original, edited, strict=True)):
        if before == after:
            continue
        editable_fields = {
            "assistant": {"reasoning_content", "tool_calls", "content"},
            "developer": {"role", "content"},
            "system": {"content"},
        }[before["role"]]
        assert _omit_fields(after, editable_fields) == _omit_fields(before, editable_fields)
        assert not before.get("tool_calls") or after["tool_calls"] == before["tool_calls"]
        assert not before.get("reasoning_content") or after["reasoning_content"] == before["reasoning_content"]
        _check_content(before.get("content"), after.get("content"), index == 0 and before["role"] != "assistant")


def _check_content(before, after, may_have_instruction):
    if before == after or not isinstance(before, str | list):
        return
    if may_have_instruction:
        assert not before or after[: len(before)] == before
    else:
        assert after[0]["type"] == "thinking"
        assert after[1:] == (before if isinstance(before, list) else [{"type": "text", "text": before}])


def _omit_fields(value, names):
    return {name: item for name, item in value.items() if name not in names}
