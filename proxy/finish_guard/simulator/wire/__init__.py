"""Renders a `MockResponse` as the bytes of a response body, in each dialect."""

from itertools import islice

from finish_guard.simulator.mock_response import MockResponse
from finish_guard.simulator.recorded_request import RecordedRequest
from finish_guard.simulator.wire.base import ResponseRenderer, as_json
from finish_guard.simulator.wire.chat import ChatRenderer, FimRenderer
from finish_guard.simulator.wire.messages import MessagesRenderer
from finish_guard.simulator.wire.responses import ResponsesRenderer

_RENDERERS: dict[str | None, type[ResponseRenderer]] = {
    "chat": ChatRenderer,
    "fim": FimRenderer,
    "messages": MessagesRenderer,
    "responses": ResponsesRenderer,
}
_QUEUE_TIMEOUT_ERROR = {"error": {"message": "The request waited too long in the queue. Please try again."}}


def render_response(mock_response: MockResponse, request: RecordedRequest) -> list[bytes]:
    """Returns the chunks of the body. A stream has one chunk per event."""
    if mock_response.chunks is not None:
        return list(mock_response.chunks)
    renderer = _RENDERERS[request.dialect](mock_response, request)
    return _render_stream(renderer) if request.stream else _render_body(renderer)


def _render_stream(renderer: ResponseRenderer) -> list[bytes]:
    finish_reason = renderer.mock_response.finish_reason
    if finish_reason == "no_done":
        return [*renderer.iter_events(), *renderer.iter_terminal_events()][:-1]
    if renderer.finish_reason is not None:
        return [*renderer.iter_events(), *renderer.iter_terminal_events()]
    events = list(islice(renderer.iter_events(), renderer.mock_response.max_events))
    if finish_reason == "failure":
        return [*events, renderer.build_failure_event()]
    fault_events = {"error": [b"data: %b\n\n" % as_json(_QUEUE_TIMEOUT_ERROR)], "garbage": [b'data: {"id": oops\n\n']}
    return [*events, *fault_events.get(finish_reason, ())]


def _render_body(renderer: ResponseRenderer) -> list[bytes]:
    finish_reason = renderer.mock_response.finish_reason
    body = as_json(renderer.build_failure_body() if finish_reason == "failure" else renderer.build_body())
    bodies = {
        "error": as_json(_QUEUE_TIMEOUT_ERROR),
        "garbage": b"<html>Bad gateway</html>",
        "drop": body[: len(body) // 2],
    }
    return [] if finish_reason == "stall" else [bodies.get(finish_reason, body)]
