"""The dialect-independent simulation of DeepSeek's web tools.

The shapes and the order of events follow api-docs.deepseek.com/guides/web_tools and /guides/safety. The guides do not
specify the following, which are assumptions:
- in chat, a chunk with a `server_tool_event` has an empty `delta`, and a failure's `error` has OpenAI's fields;
- in a stream, a tool call that is still running gets its failed result just before the finish reason;
- in Responses, citations follow the text that they cover, and the events have OpenAI's fields.
Unlike DeepSeek, the simulator does not strip the text and thinking from a filtered non-streaming response.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from finish_guard.simulator.mock_response import MockResponse, WebToolCall

PAGE_TITLE = "A page on the web"

_ID_PREFIXES = {"search": "s", "deep_search": "ds", "read_link": "rl"}


@dataclass(frozen=True)
class WebToolExecution:
    """One execution of a web tool call by the upstream."""

    tool_call: WebToolCall
    index: int  # The index within its step.
    id: str
    kind: str

    @property
    def is_search(self) -> bool:
        return self.tool_call.action == "search"

    @property
    def tool(self) -> str:
        return "deepseek_read_url" if self.kind == "read_link" else "deepseek_web_search"

    @property
    def arguments(self) -> dict[str, Any]:
        return {"queries": [self.tool_call.query]} if self.is_search else {"url": self.tool_call.url}

    @property
    def result(self) -> dict[str, Any]:
        """The result in the format of Chat and Responses."""
        if not self.tool_call.has_result:
            return {"status": "failed", "error": {"code": "unavailable"}}
        page = {"url": self.tool_call.url, "title": PAGE_TITLE, "published_at": None}
        source = {"type": "url", **page, "snippet": "", "site_name": None, "site_icon": None}
        return {"status": "completed", **({"sources": [source]} if self.is_search else {"page": page})}

    @property
    def signature(self) -> dict[str, str]:
        """The encrypted page of a `read_link` tool call, which the client sends with its next request."""
        return {"signature": f"page-of-{self.id}"} if self.kind == "read_link" and self.tool_call.has_result else {}


@dataclass(frozen=True)
class TextSpan:
    """The text up to a citation, or after the last one."""

    tokens: Sequence[str]
    start: int  # The offset in code points.
    url: str | None

    @property
    def text(self) -> str:
        return "".join(self.tokens)

    @property
    def citation(self) -> dict[str, Any]:
        return {
            "url": self.url,
            "title": PAGE_TITLE,
            "start_index": self.start,
            "end_index": self.start + len(self.text),
        }


class WebToolActivity:
    def __init__(self, mock_response: MockResponse, thinking_enabled: bool) -> None:
        self.thinking_enabled = thinking_enabled
        self.steps = [
            (
                step.reasoning,
                [
                    self._create_execution(tool_call, step_index, index)
                    for index, tool_call in enumerate(step.tool_calls)
                ],
            )
            for step_index, step in enumerate(mock_response.steps)
        ]
        self.executions = [execution for _, executions in self.steps for execution in executions]
        self.text_spans = list(_iter_text_spans(mock_response))

    @property
    def billed_counts(self) -> dict[str, int]:
        searches = [execution.is_search for execution in self.executions if execution.tool_call.has_result]
        return {"tool_search": searches.count(True), "tool_fetch": searches.count(False), "tool_image_search": 0}

    def _create_execution(self, tool_call: WebToolCall, step: int, index: int) -> WebToolExecution:
        if tool_call.action == "read_link":
            kind = "read_link"
        elif self.thinking_enabled:
            kind = "deep_search"
        else:
            kind = "search"
        return WebToolExecution(tool_call, index, f"srvtoolu_{_ID_PREFIXES[kind]}_{step:02}_{uuid4().hex}", kind)


def _iter_text_spans(mock_response: MockResponse) -> Iterator[TextSpan]:
    token_index = start = 0
    for end in sorted({len(mock_response.text), *mock_response.citations}):
        if token_index < end <= len(mock_response.text):
            span = TextSpan(mock_response.text[token_index:end], start, mock_response.citations.get(end))
            yield span
            token_index = end
            start += len(span.text)
