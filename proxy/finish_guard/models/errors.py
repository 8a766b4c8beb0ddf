"""The table of error codes, and the value that describes one error."""

from dataclasses import dataclass
from typing import Any, Literal

from finish_guard.models import error_classes
from finish_guard.models.error_classes import (
    INVALID_SAMPLE,
    PERMANENT,
    PROXY_UNAVAILABLE,
    TIMEOUT,
    TRANSIENT,
    ErrorClass,
    Retryability,
)
from finish_guard.models.headers import Headers


@dataclass(frozen=True, slots=True)
class ErrorSpec:
    status: int
    error_class: ErrorClass
    description: str
    hint: str
    type: str = "incomplete_completion"


REPETITION_HINT = "More tokens would only make the loop longer. Send the request again, or reword the prompt."
_RETRY_LATER_HINT = "Send the request again later."
_REQUEST_ERROR_TYPE = "invalid_request_error"

# Clients act on words such as "rate limit", "timed out" and "context". tests/dialects/test_errors.py lists them.
# fmt: off
ERROR_SPECS: dict[str, ErrorSpec] = {
    # The upstream is healthy, but the completion is not usable.
    "output_truncated": ErrorSpec(422, PERMANENT,
        "the answer was truncated at a token limit", "Raise max_tokens or ask for a shorter answer."),
    "content_filter": ErrorSpec(422, PERMANENT,
        "the upstream's content filter stopped the answer", "The same request is likely to be stopped again."),
    "empty_output": ErrorSpec(422, INVALID_SAMPLE,
        "the answer has no text, tool call or refusal", "Send the request again or reword the prompt."),
    "invalid_json": ErrorSpec(422, INVALID_SAMPLE,
        "JSON was requested and the text does not parse", "Show an example of the JSON in the prompt."),
    "schema_mismatch": ErrorSpec(422, INVALID_SAMPLE,
        "the JSON violates the request's schema", "Describe the schema in the prompt, or simplify it."),
    "invalid_tool_call": ErrorSpec(422, INVALID_SAMPLE,
        "a tool call is invalid", "No tool call was forwarded. Send the request again."),
    "leaked_markup": ErrorSpec(422, INVALID_SAMPLE,
        "the answer contains the model's internal markup", "Send the request again."),
    "repetition": ErrorSpec(422, INVALID_SAMPLE,
        "the reasoning entered a repetition loop and was cancelled", REPETITION_HINT),
    # The upstream is not healthy.
    "insufficient_system_resource": ErrorSpec(503, TRANSIENT,
        "the upstream ran out of capacity during the answer", _RETRY_LATER_HINT),
    "aborted": ErrorSpec(503, TRANSIENT,
        "the upstream interrupted the answer", _RETRY_LATER_HINT),
    "upstream_error": ErrorSpec(502, TRANSIENT,
        "the upstream sent an error in place of an answer", "Read upstream_message, then send the request again."),
    "incomplete_response": ErrorSpec(502, TRANSIENT,
        "the response ended before the answer did", _RETRY_LATER_HINT),
    "malformed_response": ErrorSpec(502, TRANSIENT,
        "the response is not in this API's format", "If it recurs, check upstream.url and any proxy in between."),
    "unknown_finish_reason": ErrorSpec(502, PERMANENT,
        "the answer ended for a reason that is not known to mean complete",
        "If finish_reason is this server's word for stop, add it to upstream.accept_reasons."),
    "upstream_unreachable": ErrorSpec(502, TRANSIENT,
        "the upstream could not be reached", "Check upstream.url, the network, and the proxy and TLS settings."),
    "upstream_timeout": ErrorSpec(504, TIMEOUT,
        "the upstream stopped sending", _RETRY_LATER_HINT),
    "response_too_large": ErrorSpec(502, PERMANENT,
        "the response is larger than server.max_response_bytes", "Raise that limit or ask for a shorter answer."),
    # This proxy cannot serve the request.
    "shutting_down": ErrorSpec(503, PROXY_UNAVAILABLE,
        "the proxy shut down before the answer was complete", "Send the request again."),
    "overloaded": ErrorSpec(503, PROXY_UNAVAILABLE,
        "the proxy is at capacity", "Send the request again shortly, or add a replica.", "proxy_error"),
    "check_failed": ErrorSpec(503, PERMANENT,
        "a check of the answer could not be finished", "Send the request again. If it recurs, simplify the schema."),
    "internal_error": ErrorSpec(500, PERMANENT,
        "the proxy has a bug", "Please report it, with the log line for this request id.", "proxy_error"),
    # The request is rejected.
    "invalid_request": ErrorSpec(400, PERMANENT,
        "the request cannot be parsed", "Correct it and send it again.", _REQUEST_ERROR_TYPE),
    "unknown_profile": ErrorSpec(400, PERMANENT,
        "that profile does not exist or may not be selected", "Select one of the valid names.", _REQUEST_ERROR_TYPE),
    "invalid_client_key": ErrorSpec(401, PERMANENT,
        "the key is missing or is not one of auth.client_keys", "Use your client key as the API key.",
        "authentication_error"),
    "path_not_open": ErrorSpec(403, PERMANENT,
        "the proxy does not use its API key on this path", "Add the path to auth.open_paths.", "permission_error"),
    "forbidden_origin": ErrorSpec(403, PERMANENT,
        "a web page may not use the proxy's API key", "Add the page's origin to auth.origins.", "permission_error"),
    "request_timeout": ErrorSpec(408, PERMANENT,
        "the request body did not arrive within timeouts.client", "Send it faster or raise that limit.",
        _REQUEST_ERROR_TYPE),
    "request_too_large": ErrorSpec(413, PERMANENT,
        "the request is larger than server.max_request_bytes", "Send less or raise that limit.", _REQUEST_ERROR_TYPE),
}

# The causes of `output_truncated`. Each names the limit that truncated the completion.
TruncationCause = Literal["reasoning", "max_tokens", "default_cap", "server_cap", "context", "repetition", "unknown"]
# What the checks can find in a completion that arrived to its end with a successful finish reason.
ViolationCause = Literal[
    "no_text", "blank_run", "not_json", "json_scalar", "response_schema", "required_pattern",
    "no_call", "tool_choice", "call_id", "unknown_tool", "bad_arguments", "missing_arguments", "tool_schema",
    "call_in_text", "call_in_reasoning", "tool_markup", "control_token", "think_tag",
]
ErrorCause = Literal[
    TruncationCause, ViolationCause, "cut_call", "started_over", "inconsistent", "too_few_choices", "misfit",
]
# The values of `policy.skip_checks`: the error code of a check, or one of its causes.
SkippableCheck = Literal[
    "empty_output", "invalid_json", "schema_mismatch", "invalid_tool_call", "leaked_markup", "repetition",
    ViolationCause,
]
# fmt: on


@dataclass(frozen=True, slots=True)
class UpstreamErrorResponse:
    """A response whose status is not a 2xx. The client gets it unchanged."""

    status: int
    headers: Headers
    body: bytes
    retry_after: float | None  # In seconds.


@dataclass(frozen=True, slots=True)
class ErrorDetail:
    code: str
    description: str = ""  # Replaces `ErrorSpec.description`. It must not quote the prompt or the completion.
    hint: str = ""  # Replaces `ErrorSpec.hint`.
    finish_reason: str | None = None
    cause: ErrorCause | None = None
    usage: dict[str, Any] | None = None
    upstream_message: str | None = None
    upstream_status: int | None = None
    choice_index: int = 0  # Of the choice that has the error.
    schema_path: str = ""  # A percent-encoded pointer to the violated keyword in the client's schema.
    draft: str | None = None
    http_error: UpstreamErrorResponse | None = None
    forbids_retry: bool = False  # The upstream sent `x-should-retry: false`, or would frame a retry just as badly.
    is_quota_exhausted: bool = False  # For a 429 that waiting does not resolve.
    is_suspicion: bool = False  # A good completion can look the same, so this does not prove that it is wrong.
    # These two are set when no further attempt is made.
    stop_reason: str | None = None
    fails_direct_request: bool = False  # A client without the proxy would have got an error too.

    @property
    def spec(self) -> ErrorSpec:
        return ERROR_SPECS[self.code]

    @property
    def error_class(self) -> ErrorClass:
        if self.is_quota_exhausted:
            return error_classes.OUT_OF_QUOTA
        error_class = error_classes.CLASS_BY_CAUSE.get(self.cause, self.spec.error_class)
        if self.upstream_status and error_class is TRANSIENT:
            error_class = error_classes.classify_status(self.upstream_status, is_relayed=self.http_error is not None)
        if self.forbids_retry and error_class.retryability is Retryability.ALWAYS:
            return error_classes.RETRY_FORBIDDEN
        return error_class

    @property
    def message(self) -> str:
        return f"{self.code}: {self.description or self.spec.description}. {self.hint or self.spec.hint}"

    def to_error_object(self, request_id: str, attempts: int) -> dict[str, Any]:
        """Returns the `error` object that every dialect wraps."""
        optional_fields = {
            "cause": self.cause,
            "upstream_message": self.upstream_message,
            "upstream_status": self.upstream_status,
            "draft": self.draft,
        }
        return {
            "type": self.spec.type,
            "code": self.code,
            "param": None,
            "message": self.message,
            "finish_reason": self.finish_reason,
            "attempts": attempts,
            "request_id": request_id,
            "usage": self.usage or {},
            **{name: value for name, value in optional_fields.items() if value is not None},
        }


STREAM_RESTARTED_ERROR = ErrorDetail(
    "malformed_response", "the stream restarted after part of the answer", cause="started_over"
)


class ProxyError(Exception):
    """Raises an `ErrorDetail`."""

    def __init__(self, code: str, description: str = "") -> None:
        super().__init__(code)
        self.detail = ErrorDetail(code, description)

    @classmethod
    def from_detail(cls, detail: ErrorDetail) -> ProxyError:
        error = cls(detail.code)
        error.detail = detail
        return error
