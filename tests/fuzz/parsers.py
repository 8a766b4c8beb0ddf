"""Any response gets the same verdict however it is split, and every byte is either flushed or buffered."""

import json

from finish_guard.dialects import DIALECTS
from finish_guard.dialects.errors import ClientError, get_client_action
from finish_guard.models.errors import ErrorDetail
from finish_guard.settings.policy import Policy
from finish_guard.streaming.flush_policy import build_flush_policy
from finish_guard.streaming.relay import BodyRelay
from finish_guard.streaming.stream_relay import StreamRelay
from finish_guard.validation import checks
from finish_guard.validation.completion import UpstreamCompatibility, validate_completion
from tests.fuzz.early_flush import assert_output_incomplete
from tests.fuzz.mutation import HEADER_BYTES
from tests.fuzz.samples import REQUEST_VARIANTS, build_request_params, iter_response_bodies, split_randomly

_POLICIES = (
    Policy(stream="live"),
    Policy(stream="buffered", draft=True),
    Policy(length="allow", tool_schemas="all", hold=0, preamble=0),
)
_DROPPED = ErrorDetail("incomplete_response")


def generate_seeds():
    for index, variant in enumerate(REQUEST_VARIANTS):
        for completion in iter_response_bodies(*variant):
            yield bytes([index, 0, 0, 0]) + completion


def check_input(data):
    header = data[:HEADER_BYTES].ljust(HEADER_BYTES)
    response = data[HEADER_BYTES:]
    variant = REQUEST_VARIANTS[header[0] % len(REQUEST_VARIANTS)]
    policy = _POLICIES[header[1] % len(_POLICIES)]
    dropped = _DROPPED if header[2] > 200 else None

    verdict, completion, sent_bytes = _relay_response(variant, policy, [response], dropped)
    assert (verdict, completion, sent_bytes) == _relay_response(
        variant, policy, split_randomly(response, header), dropped
    )

    params = build_request_params(*variant)
    if sent_bytes:
        assert params.stream and not policy.is_buffered
        assert_output_incomplete(variant, sent_bytes)
    if isinstance(verdict, ErrorDetail):
        DIALECTS[variant[0]].build_error_events(
            ClientError(verdict.to_error_object("id", 1), get_client_action(verdict)), completion, sent_bytes
        )
        return
    list(checks.iter_schema_checks(params, completion, policy))
    _assert_valid(params, completion)


def _relay_response(variant, policy, chunks, dropped):
    """Parses `chunks` as an attempt does, but continues after an error."""
    params = build_request_params(*variant)
    parser = DIALECTS[variant[0]].create_parser()
    relay = StreamRelay(parser, build_flush_policy(params, policy)) if params.stream else BodyRelay(parser)
    sent_bytes = b"".join(relay.feed(chunk, 0).data for chunk in chunks)
    relay.finish(dropped)
    assert sent_bytes + b"".join(relay.iter_buffered()) == b"".join(chunks)
    return (
        validate_completion(params, parser.completion, policy, UpstreamCompatibility()),
        parser.completion,
        sent_bytes,
    )


def _assert_valid(params, completion):
    """Checks an accepted completion with the standard library's JSON parser, which the proxy does not use."""
    assert completion.choices and completion.is_terminated
    for choice in completion.choices.values():
        assert choice.finish_reasons and not {"content_filter", "refusal", "aborted"} & set(choice.finish_reasons)
        for tool_call in choice.tool_calls.values():
            if tool_call.type == "function":
                assert tool_call.id and tool_call.name == "get_weather"
                assert isinstance(json.loads(tool_call.arguments.decode()), dict)
        if params.json_mode and not choice.has_refusal and "pause_turn" not in choice.finish_reasons:
            json.loads(choice.text.decode())
