"""Formats an error for clients, which retry, fail or compact their context depending on its `type` and message."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from msgspec.json import encode

from finish_guard.models.error_classes import ClientRetry
from finish_guard.models.errors import ErrorDetail
from finish_guard.streaming import sse

_REQUEST_ERROR_TYPE = "invalid_request_error"
# opencode and pi resend a request when they find one of these statuses in its error, even inside a count of tokens.
_COUNT_CONTAINING_STATUS = re.compile(r"(?<!HTTP )\b(?=\d{3,7}\b)\d*(?:429|50[0234]|52[045])\d*")


class ClientAction(Enum):
    """What a client should do after an error."""

    RETRY = auto()
    FAIL = auto()  # The same request is likely to fail in the same way.
    COMPACT_CONTEXT = auto()


def get_client_action(error: ErrorDetail) -> ClientAction:
    if error.cause == "context":
        return ClientAction.COMPACT_CONTEXT
    client_retry = error.error_class.client_retry
    if client_retry is ClientRetry.IF_OUTPUT_SENT:
        return ClientAction.RETRY if error.stop_reason == "output_sent" else ClientAction.FAIL
    return ClientAction.FAIL if client_retry is ClientRetry.NEVER else ClientAction.RETRY


@dataclass(frozen=True, slots=True)
class ErrorFormat:
    """The error types and phrases that the clients of one dialect recognize."""

    temporary_type: str
    overflow_type: str  # For a full context window, in an error event.
    overflow_message: str  # The phrase by which clients detect a full context window.


OPENAI_ERROR_FORMAT = ErrorFormat(
    "server_error",
    "context_length_exceeded",  # Kimi Code reads only the type.
    # LiteLLM matches only the second half of this phrase, and opencode and pi only the first.
    "context_length_exceeded: this model's maximum context length is used up",
)


@dataclass(frozen=True, slots=True)
class ClientError:
    """An error object, and the action that its client should take."""

    fields: Mapping[str, Any]  # From `ErrorDetail.to_error_object`.
    action: ClientAction

    def format_fields(self, error_format: ErrorFormat, in_stream: bool) -> dict[str, Any]:
        """An error event has no HTTP status, so with `in_stream` its type and message must imply `action`."""
        error_type = self.fields["type"]
        message = self.fields["message"]
        # Only this message has token counts and limit names. Others can quote a schema path or a name, verbatim.
        if self.fields["code"] == "output_truncated":
            message = _remove_retry_triggers(message)
        match self.action:
            case ClientAction.COMPACT_CONTEXT:
                error_type = error_format.overflow_type if in_stream else _REQUEST_ERROR_TYPE
                message = f"{message} ({error_format.overflow_message})"
            case ClientAction.RETRY if in_stream:
                error_type = error_format.temporary_type
                message = f"{message} (503: a temporary server error)"
            case ClientAction.FAIL if in_stream:
                error_type = _REQUEST_ERROR_TYPE  # dsh and Qwen Code retry after an unknown type.
        return {**self.fields, "type": error_type, "message": message}


def build_error_event(error: ClientError) -> bytes:
    """Builds the last events of a failed chat or FIM stream. Each part is required by some clients.

    - go-openai reads the error only if `data: {"error":` opens the event. LangChain4j needs the event name.
    - Spring AI, openai-dotnet and the LiteLLM inside aider read every event as a chunk, and would skip this one.
      An id that is not a string makes them raise, and all but openai-dotnet quote the event.
    - There are no `choices`, beside which `@ai-sdk/deepseek` and Open WebUI ignore an error.
    """
    fields = error.format_fields(OPENAI_ERROR_FORMAT, in_stream=True)
    error_event = b"data: %b\nevent: error\n\n" % encode({"error": fields, "id": {}})
    return error_event + build_unparsable_event(fields["message"])


def build_unparsable_event(message: str) -> bytes:
    """The data is not JSON, so a client that skips the error event fails here, even after a clean close.

    It repeats the message, because Cline shows only the last error.
    """
    return sse.encode_event(" ".join(message.split()).encode())


def _remove_retry_triggers(message: str) -> str:
    """Rewrites the parts of `message` that an agent would mistake for a full context window or an HTTP status."""
    message = message.replace("max_tokens", "max tokens")  # goose compacts its context if it finds this field name.
    return _COUNT_CONTAINING_STATUS.sub(lambda count: _format_rounded_count(int(count[0])), message)


def _format_rounded_count(count: int) -> str:
    """Rounds `count` to two digits, which cannot match an HTTP status."""
    return f"{count / 1e3:.2g}K" if count < 99_500 else f"{count / 1e6:.2g}M"
