"""A request and its response, rendered by the simulator's wire encoder."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count

from benchmarks import samples
from benchmarks.completions import Completion
from finish_guard.simulator import MockResponse, mock_completion, wire
from finish_guard.simulator.mock_response import ToolUse
from finish_guard.simulator.recorded_request import RecordedRequest
from finish_guard.simulator.wire.base import split_arguments

MODEL = "deepseek-flash"
WORKLOAD_MARKER = "<workload "  # Placed in the prompt, the only field that every gateway forwards.
QUESTION = "What should I do next?"
TIMESTAMP_PLACEHOLDER = "@0000000000"  # The upstream replaces it with the token's send time in microseconds.
TIMESTAMP_MODULUS = 10**10
DIALECT_PATHS = {
    "chat": "/v1/chat/completions",
    "messages": "/anthropic/v1/messages",
    "responses": "/v1/responses",
}
_MAX_STREAM_SECONDS = 60


@dataclass(eq=False)
class Workload:
    mock_response: MockResponse  # The expected response, with its `chunk_delay` and `headers_delay`.
    stream: bool = False
    dialect: str = "chat"
    profile: str = ""
    history: list[dict] = field(default_factory=list)
    options: dict = field(default_factory=dict)  # Additional request fields.
    connections: int = 1
    ramp_seconds: float = 0  # The period over which the connections open.
    is_endless: bool = False  # The stream continues until `ReplayUpstream.end_streams`.
    # Builds the response to each attempt, if attempts differ from `mock_response`.
    response_factory: Callable[[RecordedRequest], MockResponse] | None = None
    events_per_write: int = 1
    number: int = field(default_factory=count().__next__, init=False)

    @property
    def path(self) -> str:
        return (f"/p/{self.profile}" if self.profile else "") + DIALECT_PATHS[self.dialect]

    @cached_property
    def request(self) -> bytes:
        question = f"{WORKLOAD_MARKER}{self.number}> {QUESTION}"
        messages = [*self.history, {"role": "user", "content": question}]
        prompt = {
            "chat": {"messages": messages},
            "messages": {"messages": messages, "max_tokens": 65536},
            "responses": {"input": messages},
        }[self.dialect]
        return json.dumps({"model": MODEL, **prompt, "stream": self.stream, **self.options}).encode()

    @cached_property
    def events(self) -> list[bytes]:
        return wire.render_response(self.mock_response, RecordedRequest("POST", self.path, {}, self.request))

    @cached_property
    def body(self) -> bytes:
        return b"".join(self.events)

    @cached_property
    def expected_completion(self) -> Completion:
        return build_expected_completion(self.mock_response)

    def build_terminal_events(self, token_count: int) -> bytes:
        """Returns the last events of an endless stream. Their usage lets the client verify that no token was lost."""
        usage = b'"completion_tokens":%d'
        return b"".join(self.events[-2:]).replace(usage % len(self.mock_response.text), usage % token_count)


def build_expected_completion(mock_response: MockResponse) -> Completion:
    return Completion(
        "".join(mock_response.text),
        [(tool_call.name, tool_call.arguments) for tool_call in mock_response.tool_calls],
        is_complete=True,
    )


def build_small_json_workload(**options) -> Workload:
    return Workload(mock_completion(samples.generate_tokens(30)), **options)


def build_stream_workload(connections: int, rate: int) -> Workload:
    """Chat streams of `rate` tokens a second, in which each token carries its sending time."""
    mock_response = mock_completion(
        [token + TIMESTAMP_PLACEHOLDER for token in samples.generate_tokens(rate * _MAX_STREAM_SECONDS)],
        chunk_delay=1 / rate,
    )
    return Workload(
        mock_response, stream=True, is_endless=True, connections=connections, ramp_seconds=connections / 800
    )


def build_agent_response(reasoning: int, preamble: int, file_size: int, chunk_delay: float) -> MockResponse:
    """Returns reasoning, a text preamble, and a `write_file` tool call from `samples.build_tools`."""
    tool_call = ToolUse(
        "write_file", json.dumps({"path": "docs/notes.md", "content": samples.generate_prose(file_size)})
    )
    return mock_completion(
        samples.generate_tokens(preamble),
        reasoning=samples.generate_tokens(reasoning),
        tool_calls=[tool_call],
        chunk_delay=chunk_delay,
    )


def count_tokens(mock_response: MockResponse) -> int:
    return (
        len(mock_response.reasoning)
        + len(mock_response.text)
        + sum(len(split_arguments(tool_call.arguments)) for tool_call in mock_response.tool_calls)
    )


def truncate_response(mock_response: MockResponse, token_count: int, finish_reason: str) -> MockResponse:
    """Returns the first `token_count` tokens of `mock_response`, which has at most one tool call."""
    reasoning = mock_response.reasoning[:token_count]
    text = mock_response.text[: token_count - len(reasoning)]
    remaining_tokens = token_count - len(reasoning) - len(text)
    tool_calls = [
        replace(tool_call, arguments="".join(split_arguments(tool_call.arguments)[:remaining_tokens]))
        for tool_call in mock_response.tool_calls
        if remaining_tokens
    ]
    return mock_completion(
        text,
        reasoning=reasoning,
        tool_calls=tool_calls,
        finish_reason=finish_reason,
        chunk_delay=mock_response.chunk_delay,
    )


def build_json_format(schema: dict | None = None) -> dict:
    schema_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return {"response_format": schema_format if schema else {"type": "json_object"}}
