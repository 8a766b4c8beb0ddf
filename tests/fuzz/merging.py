"""For any attempts, the client receives exactly the validated text and tool calls, or no finish reason."""

import json
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

from finish_guard.dialects import DIALECTS
from finish_guard.forwarding.context import RequestContext
from finish_guard.forwarding.downstream import Downstream
from finish_guard.forwarding.memory_writer import MemoryResponseWriter
from finish_guard.forwarding.relay_factory import create_relay
from finish_guard.forwarding.upstream_request import create_overlap_matcher
from finish_guard.models.completion import TokenUsage
from finish_guard.models.errors import ErrorDetail, ProxyError
from finish_guard.retry.policy import RetryContext, StopDecision, decide_retry
from finish_guard.retry.result import AttemptResult
from finish_guard.retry.state import RetryState
from finish_guard.settings.policy import Policy, RetrySettings
from finish_guard.simulator import ToolUse, WebToolCall, WebToolStep, mock_completion
from finish_guard.validation.completion import UpstreamCompatibility, validate_completion
from tests.fuzz.early_flush import assert_output_incomplete
from tests.fuzz.mutation import HEADER_BYTES
from tests.fuzz.samples import (
    REQUEST_VARIANTS,
    build_request_body,
    build_request_params,
    parse_response,
    render_body,
    split_randomly,
)

NEXT_ATTEMPT = b"=====\n\n"
_VARIANTS = [variant for variant in REQUEST_VARIANTS if variant[0] != "fim"]
_POLICIES = [Policy(resume=True, length="continue", stream=mode) for mode in ("auto", "live", "buffered")]
_POLICIES.append(Policy(hold=2, preamble=1))
_CONTINUATIONS = ("prefix", "prefill", "follow_up")


def generate_seeds():
    for (index, variant), policy in product(enumerate(_VARIANTS), range(len(_POLICIES))):
        tool_calls = [ToolUse(arguments='{"city":1}')] if variant[1] == "tools" else []
        failed_in_reasoning = mock_completion(reasoning=["Hm", " so"], finish_reason="aborted")
        truncated_in_text = mock_completion(
            ["West", " Lake"], reasoning=["Hm"], finish_reason="length", completion_tokens=4096
        )
        partial_continuation = mock_completion(
            ["West Lake", " 湖"], finish_reason="drop" if variant[2] else "length", completion_tokens=4096
        )
        text = ['{"city":', '"湖"}'] if variant[1] == "json" else ["West Lake 湖", "\nis"]
        valid = mock_completion(text, reasoning=["Ah"], tool_calls=tool_calls)
        invalid = mock_completion(reasoning=["Hm"], tool_calls=[ToolUse("f")] * len(tool_calls))
        failed_in_search = mock_completion(
            steps=[WebToolStep(["So"]), WebToolStep(["Hm"], [WebToolCall(has_result=False)])], finish_reason="drop"
        )
        searched = replace(valid, steps=[WebToolStep(["So"])], citations={1: "u"})
        pairs = [
            (failed_in_reasoning, valid),
            (truncated_in_text, valid),
            (invalid, valid),
            (failed_in_search, searched),
        ]
        for mock_responses in (*pairs, (truncated_in_text, partial_continuation, valid)):
            attempts = [render_body(response, *variant).removesuffix(b"\n\n") + b"\n\n" for response in mock_responses]
            yield bytes([index, policy, policy, 0]) + NEXT_ATTEMPT.join(attempts)


def check_input(data):
    header = data[:HEADER_BYTES].ljust(HEADER_BYTES)
    sent = bytearray()
    variant = _VARIANTS[header[0] % len(_VARIANTS)]
    try:
        validated = _run_attempts(variant, header, data[HEADER_BYTES:].split(NEXT_ATTEMPT), sent)
    except ProxyError as error:
        assert error.detail.code == "malformed_response"
        validated = None
    if validated is None:
        assert_output_incomplete(variant, bytes(sent))
        return
    received = parse_response(variant, sent)
    assert _extract_output(received, variant) == _extract_output(validated, variant), received.error
    received.token_usage = TokenUsage()  # The summed usage may equal max_tokens.
    assert (
        verdict := validate_completion(build_request_params(*variant), received, Policy(), UpstreamCompatibility())
    ) == "complete", verdict


def _run_attempts(variant, header, responses, sent):
    """Runs the retry loop without I/O. Returns the completion that passed validation, or None."""
    policy = _POLICIES[header[1] % len(_POLICIES)]
    dialect = DIALECTS[variant[0]]
    params = build_request_params(*variant)
    downstream = Downstream(MemoryResponseWriter(), dialect)
    request = SimpleNamespace(dialect=dialect, downstream=downstream)
    context = RequestContext(request, build_request_body(*variant), params, policy)
    host = SimpleNamespace(continuation=_CONTINUATIONS[header[2] % len(_CONTINUATIONS)])
    state = RetryState()
    for response in responses:
        overlap = create_overlap_matcher(context, state.overrides, host)
        relay = create_relay(context, state, overlap)
        for second, chunk in enumerate(split_randomly(response, header)):
            if not relay.completion.error:
                sent += relay.feed(chunk, second).data
        relay.finish()
        verdict = validate_completion(params, relay.completion, policy, UpstreamCompatibility())
        if not isinstance(verdict, ErrorDetail):
            list(relay.finalize_buffered())
            sent += b"".join(relay.iter_buffered())
            return relay.completion
        downstream.record_failed_attempt(relay)
        used_follow_up = overlap is not None and overlap.mode == "follow_up"
        result = AttemptResult(verdict, params, relay, len(state.steps), 200, [], used_follow_up=used_follow_up)
        retry_context = RetryContext(sent_event_kind=downstream.sent_event_kind)
        decision = decide_retry(result, state, retry_context, policy, RetrySettings())
        if isinstance(decision, StopDecision):
            break
        state = decision.state
        downstream.prepare_merger(relay, state.overrides.prefix_text)
    return None


def _extract_output(completion, variant):
    output = [
        (
            choice.text,
            [(tool_call.id, tool_call.name, _parse_arguments(tool_call)) for tool_call in choice.tool_calls.values()],
        )
        for choice in completion.choices.values()
    ]
    if variant[0] != "responses":
        return output
    # Validation reads the final response, which may trim the text and reorder the tool calls of the merged deltas.
    return [(text.rstrip(), sorted(tool_calls, key=repr)) for text, tool_calls in output]


def _parse_arguments(call):
    return json.loads(call.arguments.decode(errors="replace").strip() or "{}")
