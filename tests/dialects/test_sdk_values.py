"""Every finish reason and error code that the openai and anthropic SDKs define is classified."""

import json
from typing import Literal, get_args, get_origin

import pytest
from anthropic.types import ErrorType, StopReason
from anthropic.types.beta import BetaStopReason
from openai.types import CompletionChoice
from openai.types.chat import chat_completion, chat_completion_chunk
from openai.types.responses import ResponseError, ResponseStatus
from openai.types.responses.response import IncompleteDetails

from finish_guard.dialects import DIALECTS
from finish_guard.dialects.error_codes import ERROR_CLASSES
from finish_guard.models.error_classes import Retryability
from finish_guard.simulator import ToolUse, mock_completion, mock_raw_response
from tests.offline import encode_json_event, render_chunks, validate_offline


def collect_literals(annotation):
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    return {value for argument in get_args(annotation) for value in collect_literals(argument)}


def get_annotation(model, field_name):
    return model.model_fields[field_name].annotation


@pytest.mark.parametrize(
    ("annotation", "table"),
    [
        pytest.param(
            get_annotation(chat_completion.Choice, "finish_reason"), DIALECTS["chat"].finish_reasons, id="chat"
        ),
        pytest.param(
            get_annotation(chat_completion_chunk.Choice, "finish_reason"),
            DIALECTS["chat"].finish_reasons,
            id="chat-chunk",
        ),
        pytest.param(get_annotation(CompletionChoice, "finish_reason"), DIALECTS["fim"].finish_reasons, id="fim"),
        pytest.param(ResponseStatus, DIALECTS["responses"].finish_reasons, id="responses-status"),
        pytest.param(
            get_annotation(IncompleteDetails, "reason"), DIALECTS["responses"].finish_reasons, id="responses-reason"
        ),
        pytest.param(get_annotation(ResponseError, "code"), ERROR_CLASSES, id="responses-error"),
        pytest.param(StopReason, DIALECTS["messages"].finish_reasons, id="messages"),
        pytest.param(BetaStopReason, DIALECTS["messages"].finish_reasons, id="messages-beta"),
        pytest.param(ErrorType, ERROR_CLASSES, id="messages-error"),
    ],
)
def test_each_sdk_value_is_classified(annotation, table):
    values = collect_literals(annotation)

    assert values
    assert values - table.keys() == set()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("upstream_code", "expected_code", "is_retried"),
    [
        pytest.param("bio_policy", "content_filter", False, id="bio-policy"),
        pytest.param("misalignment_policy_violation", "content_filter", False, id="misalignment"),
        pytest.param("image_content_policy_violation", "content_filter", False, id="image-policy"),
        pytest.param("invalid_prompt", "invalid_request", False, id="invalid-prompt"),
        pytest.param("data_residency_mismatch", "invalid_request", False, id="data-residency"),
        pytest.param("context_length_exceeded", "invalid_request", False, id="context-overflow"),
        pytest.param("server_error", "upstream_error", True, id="server-error"),
        pytest.param("unlisted_code", "upstream_error", True, id="unknown-code"),
    ],
)
def test_only_a_temporary_responses_failure_is_retried(
    deepseek, guard, upstream_code, expected_code, is_retried, stream
):
    failed = {"id": "r", "status": "failed", "output": [], "error": {"code": upstream_code, "message": "Details."}}
    if stream:
        terminal_event = encode_json_event({"type": "response.failed", "response": failed}, "response.failed")
        deepseek.default_response = mock_raw_response(terminal_event, headers={"content-type": "text/event-stream"})
    else:
        deepseek.default_response = mock_raw_response(
            json.dumps(failed).encode(), headers={"content-type": "application/json"}
        )
    error = guard.post_completion("responses", stream=stream).error

    assert (error["code"], error["upstream_message"]) == (expected_code, "Details.")
    assert (error.get("cause") == "context") == (upstream_code == "context_length_exceeded")
    assert (len(deepseek.requests) > 1) == is_retried


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        pytest.param({"type": "invalid_request_error"}, Retryability.NEVER, id="permanent"),
        pytest.param({"type": "overloaded_error"}, Retryability.ALWAYS, id="temporary"),
        pytest.param({"type": "rate_limit_error", "code": "invalid_request_error"}, Retryability.ALWAYS, id="both"),
        pytest.param(
            {"type": "invalid_request_error", "code": "tool_use_failed"}, Retryability.ALWAYS, id="unknown-code"
        ),
        pytest.param({"type": "invalid_request_error", "code": "empty_output"}, Retryability.NEVER, id="second-proxy"),
    ],
)
@pytest.mark.parametrize("dialect", ["chat", "messages"])
def test_an_error_event_is_retried_unless_it_is_permanent(dialect, error, expected):
    chunks = [encode_json_event({"type": "error", "error": error}, "error")]

    assert validate_offline(chunks, dialect, stream=True).verdict.error_class.retryability is expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("mock_response", "stop_reason", "expected"),
    [
        pytest.param(mock_completion("{}"), b"end_turn", "schema_mismatch", id="text"),
        pytest.param(mock_completion(tool_calls=[ToolUse()]), b"tool_use", "invalid_tool_call", id="tool-call"),
    ],
)
def test_schema_enforcement_failed_is_resampled(mock_response, stop_reason, expected, stream):
    original = b'"stop_reason":"%b"' % stop_reason
    replacement = b'"stop_reason":"schema_enforcement_failed"'
    chunks = [chunk.replace(original, replacement) for chunk in render_chunks(mock_response, "messages", stream=stream)]
    error = validate_offline(chunks, "messages", stream=stream, tools=True).verdict

    assert (error.code, error.error_class.retryability) == (expected, Retryability.RESAMPLE)
