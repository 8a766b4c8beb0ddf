"""An edited request differs from the client's only in the edits. Any request can be corrected or continued."""

import json
import re

from finish_guard.continuation.overlap import OverlapMatcher
from finish_guard.continuation.request_editor import RequestEditor
from finish_guard.dialects import DIALECTS
from finish_guard.models.completion import Choice
from finish_guard.models.errors import ErrorDetail, ProxyError
from finish_guard.models.json_decode import ParseError
from finish_guard.retry.correction import build_correction
from tests.fuzz.mutation import HEADER_BYTES
from tests.fuzz.samples import parse_strict_object
from tests.harness import build_request

_DIALECT_NAMES = ("chat", "messages", "responses")
_CONTINUATIONS = ("prefix", "prefill", "follow_up")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_TEXT = 'The West Lake lies in "Hangzhou" \\ud83d, 西湖'.encode()


def generate_seeds():
    for index, dialect in enumerate(_DIALECT_NAMES):
        for prompt in ("Hi", "half \ud83d, \\ud83d and 🌊"):
            request = build_request(dialect, prompt=prompt, token_limit=9)
            yield bytes([index, 0, 1, 0]) + json.dumps(request).encode()
            request["input" if dialect == "responses" else "messages"] += [
                {"role": "assistant", "content": [{"type": "text", "text": prompt}], "prefix": True}
            ]
            yield bytes([index, 1, 0, 0]) + json.dumps(request).encode()


def check_input(data):
    header = data[:HEADER_BYTES].ljust(HEADER_BYTES)
    body = data[HEADER_BYTES:]
    dialect = DIALECTS[_DIALECT_NAMES[header[0] % len(_DIALECT_NAMES)]]
    original = parse_strict_object(body)
    try:
        params = dialect.parse_request(body)
        request = RequestEditor(body)
    except ParseError, ProxyError:
        assert original is None or _LONE_SURROGATE.search(
            "".join(original)
        )  # A lone surrogate in a field name is rejected.
        return
    history_field = "input" if dialect.name == "responses" else "messages"
    if header[2] % 2 and (correction := build_correction(params, ErrorDetail("empty_output"), Choice())):
        _check_correction(dialect, body, correction, original, history_field)

    dialect.set_max_tokens(request, params, 7)
    assert dialect.parse_request(request.build_body()).max_tokens == 7
    if original is not None:
        original.pop("max_completion_tokens" if dialect.name == "chat" else params.max_tokens_field, None)
        assert json.loads(request.build_body().decode()) == original | {params.max_tokens_field: 7}

    if params.is_continuable:
        mode = dialect.select_continuation_mode(_CONTINUATIONS[header[1] % len(_CONTINUATIONS)], params)
        dialect.create_merger().build_continuation_request(request, OverlapMatcher(_TEXT, mode))
        assert original is None or dialect.parse_request(request.build_body()).max_tokens == 7
        if original is not None and isinstance(original[history_field], list):
            messages = json.loads(request.build_body().decode())[history_field]
            assert messages[: len(original[history_field]) - 1] == original[history_field][
                :-1
            ] and "The West Lake" in json.dumps(messages[-2:])


def _check_correction(dialect, body, correction, original, history_field):
    request = RequestEditor(body)
    messages = (original or {}).get(history_field, [])
    try:
        dialect.append_correction(request, correction)
    except ProxyError:  # The original request is then retried unchanged.
        assert original is None or not isinstance(messages, list | str)
        return
    if original is not None:
        corrected = json.loads(request.build_body().decode())
        *preserved, correction_message = corrected[history_field]
        assert preserved == ([{"role": "user", "content": messages}] if isinstance(messages, str) else messages)
        assert correction_message["content"] == correction.prompt and corrected | {history_field: 0} == original | {
            history_field: 0
        }
