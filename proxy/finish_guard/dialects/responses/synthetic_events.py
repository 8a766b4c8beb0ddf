"""Builds the events that the proxy adds to a Responses stream: heartbeats and errors."""

import re

from msgspec.json import encode

from finish_guard.dialects.errors import OPENAI_ERROR_FORMAT, ClientAction, ClientError, build_unparsable_event
from finish_guard.models.completion import Completion
from finish_guard.streaming import sse

# Older SDKs raise on a `keepalive` event, so it is sent only often enough for the idle timeouts that ignore comments:
# LangChain's 120 s and Codex's 300 s.
_HEARTBEATS_PER_EVENT = 7
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number":\s*(\d{1,15})')
# `response.error.code` accepts only this API's codes. Codex retries only on `server_error`.
_ERROR_CODES = {
    ClientAction.RETRY: "server_error",
    ClientAction.COMPACT_CONTEXT: "context_length_exceeded",
    ClientAction.FAIL: "invalid_prompt",
}


def _get_last_sequence_number(events: bytes) -> int:
    return max(map(int, _SEQUENCE_NUMBER.findall(events)), default=-1)


def build_heartbeat(last_chunk: bytes, count: int) -> bytes:
    if not last_chunk:
        return sse.KEEP_ALIVE_COMMENT
    if count % _HEARTBEATS_PER_EVENT == 0:
        # Reuse the last sequence number. The upstream will send the next one, which a deduplicating client must not
        # drop.
        event = {"type": "keepalive", "sequence_number": max(0, _get_last_sequence_number(last_chunk))}
        return sse.encode_event(encode(event), b"keepalive")
    return sse.build_comment(last_chunk)


def build_error_events(error: ClientError, completion: Completion | None, last_chunk: bytes) -> bytes:
    """Ends a failed stream with an `error` event for the SDKs, then `response.failed` for Codex."""
    fields = error.format_fields(OPENAI_ERROR_FORMAT, in_stream=True)
    completion = completion or Completion()
    sequence_number = _get_last_sequence_number(last_chunk) + 1
    # The Responses error event has these fields at the top level. The openai SDK raises only if `error` is set too.
    top_level_fields = {name: fields[name] for name in ("code", "message", "param")}
    response: dict[str, object] = {
        "id": completion.id or fields["request_id"],
        "object": "response",
        "created_at": completion.created,
        "model": completion.model,
        "status": "failed",
        "output": [],
        "error": {"code": _ERROR_CODES[error.action], "message": fields["message"]},
    }
    error_event = {"type": "error", **top_level_fields, "sequence_number": sequence_number, "error": fields}
    failed_event = {"type": "response.failed", "sequence_number": sequence_number + 1, "response": response}
    events = sse.encode_event(encode(error_event), b"error") + sse.encode_event(
        encode(failed_event), b"response.failed"
    )
    return events + build_unparsable_event(fields["message"])
