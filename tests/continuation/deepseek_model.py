"""Mock responses rendered by DeepSeek's own parser, for requests that must pass its own validator."""

import json

from finish_guard.simulator import mock_http_error, mock_raw_response, model
from tests import recipe

_ERROR = b'data: {"error": {"message": "The server is busy."}}\n\n'
FAULTS = ("drop", "close", "error", "aborted", "garbage")


def create_response_factory(tokens, finish="stop", fault=None, fault_after=None):
    """`tokens` is a list or a function of the request. `fault` is injected after `fault_after` tokens."""

    def create_response(request):
        if rejection := recipe.validate_request(request.dialect, request.json):
            return mock_http_error(400, rejection)
        emitted_tokens = (tokens(request) if callable(tokens) else tokens)[:fault_after]
        events = recipe.render_response(request.dialect, request.json, emitted_tokens, None if fault else finish)
        last_event = {
            "error": _ERROR,
            "garbage": b"data: {oops\n\n",
            "aborted": _build_abort_event(request.dialect),
        }.get(fault, b"")
        return mock_raw_response(
            b"".join([*events, last_event]), connection_fault=fault if fault in ("drop", "stall") else None
        )

    return create_response


def create_token_factory(text, trailing_tokens=()):
    """Returns a function that gives the tokens of `text` not yet in a request, then `trailing_tokens`."""

    def generate_tokens(request):
        has_reasoning = request.thinking_enabled and not model.is_prefilled(request)
        reasoning = "It was cut." if model.get_anchor(request) else "Let me think."
        return [
            *(recipe.tokenize_reasoning(reasoning) if has_reasoning else ()),
            *recipe.tokenize_text(model.get_remaining_text(text, request)),
            *trailing_tokens,
        ]

    return generate_tokens


def _build_abort_event(dialect):
    if dialect == "chat":
        return b"data: %b\n\ndata: [DONE]\n\n" % json.dumps({"choices": [{"finish_reason": "aborted"}]}).encode()
    return b'event: error\ndata: {"type": "error", "error": {"type": "aborted"}}\n\n'
