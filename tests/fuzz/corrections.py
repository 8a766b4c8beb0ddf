"""For any invalid completion, the correction only appends messages, and DeepSeek accepts the resulting request."""

import json

from finish_guard.continuation.request_editor import RequestEditor
from finish_guard.dialects import DIALECTS
from finish_guard.models.completion import FinishKind
from finish_guard.models.errors import ErrorDetail
from finish_guard.retry.correction import build_correction
from finish_guard.retry.handover import can_hand_over
from finish_guard.settings.policy import Policy
from finish_guard.simulator import ToolUse, mock_completion, model, request_validation
from finish_guard.simulator.recorded_request import RecordedRequest
from finish_guard.validation.completion import UpstreamCompatibility, validate_completion
from tests.fuzz.mutation import HEADER_BYTES
from tests.fuzz.samples import REQUEST_VARIANTS, build_request_body, build_request_params, parse_response, render_body
from tests.harness import DIALECT_PATHS

_VARIANTS = [variant for variant in REQUEST_VARIANTS if variant[0] != "fim"]
_POLICY = Policy()
_INVALID_RESPONSES = {
    "text": [mock_completion(reasoning=["Hm"]), mock_completion(["So<｜User｜>"])],
    "json": [mock_completion(['{"city":'], reasoning=["Hm"]), mock_completion(["12"])],
    "tools": [
        mock_completion(
            ["So"],
            reasoning=["Hm"],
            tool_calls=[ToolUse("other", '{"a":"湖"}'), ToolUse(arguments='{"city":1}', id="b")],
        ),
        mock_completion(tool_calls=[ToolUse(arguments="{}")]),
        mock_completion(tool_calls=[ToolUse("other", "")]),
        mock_completion(tool_calls=[ToolUse(arguments='{"ci')]),
    ],
}


def generate_seeds():
    for index, variant in enumerate(_VARIANTS):
        for mock_response in _INVALID_RESPONSES[variant[1]]:
            yield bytes([index, 0, 0, 0]) + render_body(mock_response, *variant)


def check_input(data):
    variant = _VARIANTS[data[0] % len(_VARIANTS) if data else 0]
    params = build_request_params(*variant)
    completion = parse_response(variant, data[HEADER_BYTES:])
    error = validate_completion(params, completion, _POLICY, UpstreamCompatibility())
    if not isinstance(error, ErrorDetail) or completion.choices.keys() != {0}:
        return
    if error.is_suspicion:
        assert can_hand_over(params, completion, error, _POLICY.hand_over)
        assert build_correction(params, error, completion.get_or_create_choice()) is None
        assert completion.is_terminated and completion.get_or_create_choice().finish_reasons and not completion.error
        return
    if can_hand_over(params, completion, error, _POLICY.hand_over):
        _assert_tool_calls_complete(completion)
    if correction := build_correction(params, error, completion.get_or_create_choice()):
        DIALECTS[variant[0]].append_correction(editor := RequestEditor(build_request_body(*variant)), correction)
        _assert_only_appended(
            RecordedRequest("POST", DIALECT_PATHS[variant[0]], {}, editor.build_body()), build_request_body(*variant)
        )


def _assert_tool_calls_complete(completion):
    choice = completion.get_or_create_choice()
    assert completion.is_terminated and choice.finish_reasons and choice.tool_calls
    assert {*choice.finish_reasons.values()} <= {FinishKind.STOP, FinishKind.PAUSED, FinishKind.TOOL_CALLS}
    for tool_call in choice.tool_calls.values():
        if tool_call.type == "function":
            assert tool_call.id and tool_call.name and isinstance(json.loads(tool_call.arguments.decode()), dict)


def _assert_only_appended(request, original):
    before = json.loads(original)
    name = "input" if request.dialect == "responses" else "messages"
    after = json.loads(request.body.decode(), parse_constant=_reject_constant)
    assert after | {name: after[name][: len(before[name])]} == before
    assert model.is_corrected(request)
    assert not (rejection := request_validation.validate_request(request)), rejection


def _reject_constant(constant):
    raise ValueError(f"{constant} is not JSON")
