"""A mock DeepSeek API, with the real wire formats and every known failure mode.

    mock_response       the specification of one response: `mock_completion("Hel", finish_reason="aborted")`
    scenarios           the named responses that a request can select, and the default valid response
    model               how the simulated model interprets a continuation or a correction
    wire                renders a `MockResponse` as bytes, in each dialect
    recorded_request    a received request and its parameters
    request_validation  the requests that DeepSeek rejects
    concurrency_limit   the limit on concurrent requests per API key and model
    server              the ASGI application

It shares no parser with the proxy, so that a bug in one cannot hide the same bug in the other.
"""

from finish_guard.simulator.mock_response import (
    MockResponse,
    ToolUse,
    WebToolCall,
    WebToolStep,
    mock_completion,
    mock_http_error,
    mock_raw_response,
)
from finish_guard.simulator.server import Simulator

__all__ = [
    "MockResponse",
    "Simulator",
    "ToolUse",
    "WebToolCall",
    "WebToolStep",
    "mock_completion",
    "mock_http_error",
    "mock_raw_response",
]
