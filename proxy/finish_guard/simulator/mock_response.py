"""The dialect-independent specification of one simulated response."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

# Values of `MockResponse.finish_reason` that inject a fault. Any other value is sent as the finish reason.
STREAM_FAULTS = (
    "error",  # An error object with status 200.
    "failure",  # The dialect's documented error after generation has started, with the billed usage.
    "close",  # The body ends cleanly, without a finish reason.
    "drop",  # The connection closes before the end of the body.
    "stall",  # Keep-alives are sent indefinitely.
    "garbage",  # An event or a body that is not JSON.
    "no_done",  # A successful finish reason, without the end marker.
)


@dataclass(frozen=True)
class ToolUse:
    name: str = "get_weather"
    arguments: str = '{"city": "Hangzhou"}'
    id: str = "call_00_sim"


@dataclass(frozen=True)
class WebToolCall:
    """A web tool call, which the upstream executes itself."""

    action: Literal["search", "open_page", "read_link"] = "search"
    url: str = "https://example.com/west-lake"  # The requested page, or the search result.
    query: str = "West Lake"
    has_result: bool = True  # If false, the response ends while the tool call is running.


@dataclass(frozen=True)
class WebToolStep:
    """One step of reasoning and web tool calls that precedes the final output."""

    reasoning: Sequence[str] = ()
    tool_calls: Sequence[WebToolCall] = (WebToolCall(),)
    completion_tokens: int | None = None  # Defaults to the number of tokens sent.


@dataclass(frozen=True)
class MockResponse:
    text: Sequence[str] = ()  # One element per token.
    reasoning: Sequence[str] = ()
    tool_calls: Sequence[ToolUse] = ()
    # A Chat finish reason, which each renderer maps to its dialect, or one of `STREAM_FAULTS`.
    finish_reason: str = "stop"
    steps: Sequence[WebToolStep] = ()
    citations: Mapping[int, str] = field(default_factory=dict)  # Maps a token offset in `text` to a cited URL.
    max_events: int | None = None  # The maximum number of events that a stream sends before a fault.
    # The token counts of the last step. The usage adds those of `steps`, each of which is billed for the prompt.
    completion_tokens: int | None = None  # Defaults to the number of tokens sent.
    prompt_tokens: int | None = None  # Includes cached tokens. Defaults to a quarter of the request's size in bytes.
    cached_tokens: int | None = None  # Defaults to about half of `prompt_tokens`.
    safety_tokens: int = 0  # Billed as output tokens.
    queue_delay: float = 0  # Seconds of keep-alives before the first event.
    headers_delay: float = 0  # Seconds before the headers.
    chunk_delay: float = 0  # Seconds between events.
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    chunks: Sequence[bytes] | None = None  # If set, these bytes replace the rendered body.
    connection_fault: Literal["drop", "stall"] | None = None  # Replaces the clean end of the body.


def tokenize_text(text: str | Sequence[str]) -> Sequence[str]:
    return re.findall(r"\s*[!-~]{1,12}|\s*\S|\s+", text) if isinstance(text, str) else text


def mock_completion(
    text: str | Sequence[str] = "", *, reasoning: str | Sequence[str] = "", **fields: Any
) -> MockResponse:
    fields.setdefault("finish_reason", "tool_calls" if fields.get("tool_calls") else "stop")
    if fields["finish_reason"] in ("drop", "stall"):
        fields["connection_fault"] = fields["finish_reason"]
    return MockResponse(tokenize_text(text), tokenize_text(reasoning), **fields)


def mock_raw_response(*chunks: bytes, **fields: Any) -> MockResponse:
    return MockResponse(chunks=chunks, **fields)


def mock_http_error(status: int, message: str = "The request was refused.", **fields: Any) -> MockResponse:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": "invalid_request_error"}
    headers = {"content-type": "application/octet-stream", **fields.pop("headers", {})}
    return mock_raw_response(json.dumps({"error": error}).encode(), status=status, headers=headers, **fields)
