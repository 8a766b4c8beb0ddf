"""A request that the simulator received, with dialect-independent access to its parameters."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

_DIALECTS_BY_PATH_SUFFIX = {
    "/chat/completions": "chat",
    "/completions": "fim",
    "/messages": "messages",
    "/responses": "responses",
}
_WEB_TOOLS = ("deepseek_web_search", "deepseek_read_url")

Message = dict[str, Any]


def get_message_text(message: Message) -> str:
    """Returns the text of `message`, including the text of its tool results."""
    content = message.get("content") or message.get("output") or message.get("text") or ""
    return content if isinstance(content, str) else "".join(map(get_message_text, content))


def is_tool_result(message: Message) -> bool:
    kinds = {message.get("role"), message.get("type"), *(block.get("type") for block in _get_content_blocks(message))}
    return bool(kinds & {"tool", "function_call_output", "tool_result"})


def has_server_tool_call(message: Message) -> bool:
    return bool(message.get("server_tool_calls")) or any(
        block.get("type") == "server_tool_use" for block in _get_content_blocks(message)
    )


def has_tool_call(message: Message) -> bool:
    types = {message.get("type"), *(block.get("type") for block in _get_content_blocks(message))}
    return bool(message.get("tool_calls") or types & {"function_call", "tool_use"})


def has_reasoning(message: Message) -> bool:
    """Empty reasoning counts as present, except in Responses."""
    if message.get("type") == "reasoning":
        return bool(get_message_text(message))
    has_thinking_block = any(block.get("type") == "thinking" for block in _get_content_blocks(message))
    return has_thinking_block or message.get("reasoning_content") is not None


def is_from_model(message: Message) -> bool:
    return message.get("role") == "assistant" or message.get("type") in ("function_call", "reasoning")


def _get_content_blocks(message: Message) -> list[dict[str, Any]]:
    return message["content"] if isinstance(message.get("content"), list) else []


@dataclass
class RecordedRequest:
    method: str
    path: str  # Includes the query string.
    headers: dict[str, str]
    body: bytes
    client_disconnected: bool = False  # True if the client disconnected before the response ended.
    chunks_sent: int = 0

    @property
    def dialect(self) -> str | None:
        path = self.path.partition("?")[0]
        return next(
            (
                name
                for suffix, name in _DIALECTS_BY_PATH_SUFFIX.items()
                if self.method == "POST" and path.endswith(suffix)
            ),
            None,
        )

    @cached_property
    def json(self) -> dict[str, Any]:
        parsed = json.loads(self.body)
        if not isinstance(parsed, dict):
            raise ValueError("not an object")
        return parsed

    @property
    def stream(self) -> bool:
        return bool(self.json.get("stream"))

    @property
    def max_tokens(self) -> int | None:
        return self.json.get("max_output_tokens" if self.dialect == "responses" else "max_tokens")

    @property
    def messages(self) -> list[Message]:
        messages = self.json.get("messages") or self.json.get("input") or self.json.get("prompt") or []
        return [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)

    @property
    def thinking_enabled(self) -> bool:
        is_disabled = (self.json.get("thinking") or {}).get("type") == "disabled"
        effort = self.json.get("reasoning_effort") or (self.json.get("reasoning") or {}).get("effort")
        return self.dialect != "fim" and not is_disabled and effort != "none"

    @property
    def response_format(self) -> str:
        options = self.json.get("text") or self.json.get("output_config") or {}
        return str((self.json.get("response_format") or options.get("format") or {}).get("type", "text"))

    @property
    def tools(self) -> list[dict[str, Any]]:
        declared = [tool.get("function", tool) for tool in self.json.get("tools") or ()]
        return [tool for tool in declared if "name" in tool and tool.get("type") not in _WEB_TOOLS]

    @property
    def permitted_tools(self) -> list[dict[str, Any]]:
        """The functions that `tool_choice` permits. A namespace is replaced with its members."""
        choice = self.json.get("tool_choice")
        if choice in ("none", {"type": "none"}):
            return []
        name = choice.get("function", choice).get("name") if isinstance(choice, dict) else None
        functions = [member for tool in self.tools for member in tool.get("tools", [tool])]
        return [function for function in functions if name in (None, function["name"])]

    @property
    def forces_tool_call(self) -> bool:
        """If a web tool is declared, `required` and `any` are equivalent to `auto`."""
        choice = self.json.get("tool_choice")
        choice_type = choice.get("type") if isinstance(choice, dict) else choice
        return choice_type in ("function", "tool") or (choice_type in ("required", "any") and not self.web_tools)

    @property
    def system_text(self) -> str:
        messages = [message for message in self.messages if message.get("role") in ("system", "developer")]
        top_level = {"content": self.json.get("system") or self.json.get("instructions")}
        return "\n".join(map(get_message_text, [top_level, *messages]))

    @property
    def prompt_text(self) -> str:
        return "\n".join([self.system_text, *map(get_message_text, self.messages)])

    @property
    def web_tools(self) -> list[str]:
        return [tool["type"] for tool in self.json.get("tools") or () if tool.get("type") in _WEB_TOOLS]

    @property
    def tool_call_ids(self) -> set[str]:
        """The ids of the tool calls in the message history."""
        chat = {tool_call["id"] for message in self.messages for tool_call in message.get("tool_calls") or ()}
        return (
            chat | self._collect_ids("type", "tool_use", "id") | self._collect_ids("type", "function_call", "call_id")
        )

    @property
    def tool_result_ids(self) -> set[str]:
        chat = self._collect_ids("role", "tool", "tool_call_id")
        messages = self._collect_ids("type", "tool_result", "tool_use_id")
        return chat | messages | self._collect_ids("type", "function_call_output", "call_id")

    def _collect_ids(self, tag: str, kind: str, field: str) -> set[str]:
        blocks = [block for message in self.messages for block in _get_content_blocks(message)]
        return {item[field] for item in (*self.messages, *blocks) if item.get(tag) == kind}

    @property
    def prefix(self) -> str | None:
        last = self.messages[-1] if self.messages else {}
        return str(last.get("content") or "") if last.get("prefix") and last.get("role") == "assistant" else None
