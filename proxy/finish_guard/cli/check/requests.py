"""The request bodies of a live check, in each dialect. They use few parameters, so any upstream accepts them."""

import json
from dataclasses import dataclass
from typing import Any

from finish_guard.dialects.base import Dialect
from finish_guard.models.completion import Choice
from finish_guard.streaming.sse import SSEDecoder

JsonObject = dict[str, Any]

MAX_OUTPUT_TOKENS = 1024  # Includes the reasoning tokens.
PROBE_SENTENCE = (
    "The old ferry leaves the harbor at dawn, crosses the wide grey lake, and brings fresh bread and letters to the"
    " small island before noon."
)
_REPEAT_PROMPT = f"Repeat this sentence exactly: {PROBE_SENTENCE}"
_TOOL_PROMPT = "Use the {} tool for the capital of France. Without it, just answer: what is the capital of France?"
_TOOL_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL_RESULT = "Sunny."


@dataclass(frozen=True, slots=True)
class RequestMode:
    """A dialect, with or without streaming."""

    dialect: Dialect
    stream: bool

    def __str__(self) -> str:
        return f"{self.dialect.name}, {'streaming' if self.stream else 'non-streaming'}"


def build_complete_request(mode: RequestMode) -> JsonObject:
    request = _build_repeat_request(mode, MAX_OUTPUT_TOKENS)
    if mode.stream and mode.dialect.name in ("chat", "fim"):
        request["stream_options"] = {"include_usage": True}
    return request


def build_truncated_request(mode: RequestMode, max_tokens: int, without_thinking: bool) -> JsonObject:
    """`without_thinking` makes `max_tokens` truncate the text instead of the reasoning, so it can be continued."""
    request = _build_repeat_request(mode, max_tokens)
    if not without_thinking or mode.dialect.name == "fim":
        return request
    if mode.dialect.name == "responses":
        return request | {"reasoning": {"effort": "none"}}
    return request | {"thinking": {"type": "disabled"}}


def build_tool_call_request(mode: RequestMode, name: str = "get_weather") -> JsonObject:
    """Omits `tool_choice`, because DeepSeek rejects a forced tool call in thinking mode."""
    tool: JsonObject = {"name": name, "description": "Tells the weather in a city."}
    tools: dict[str, JsonObject] = {
        "chat": {"type": "function", "function": tool | {"parameters": _TOOL_PARAMETERS}},
        "messages": tool | {"input_schema": _TOOL_PARAMETERS},
        "responses": {"type": "function", **tool, "parameters": _TOOL_PARAMETERS},
    }
    return _build_request(mode, _TOOL_PROMPT.format(name), MAX_OUTPUT_TOKENS) | {"tools": [tools[mode.dialect.name]]}


def build_next_turn_request(mode: RequestMode, stream: bytes, choice: Choice) -> JsonObject:
    """Builds the request that follows `build_tool_call_request`: the turn in `stream`, then its tool results."""
    request = build_tool_call_request(mode)
    tool_calls = list(choice.tool_calls.values())
    events = [json.loads(data) for _, data, _ in SSEDecoder().feed(stream) if data.lstrip().startswith(b"{")]
    results: list[JsonObject]
    if mode.dialect.name == "chat":
        messages = [_build_chat_message(choice)]
        results = [{"role": "tool", "tool_call_id": tool_call.id, "content": _TOOL_RESULT} for tool_call in tool_calls]
    elif mode.dialect.name == "messages":
        messages = [{"role": "assistant", "content": _build_content_blocks(events, choice)}]
        blocks = [
            {"type": "tool_result", "tool_use_id": tool_call.id, "content": _TOOL_RESULT} for tool_call in tool_calls
        ]
        results = [{"role": "user", "content": blocks}]
    else:
        messages = next(event["response"].get("output") or [] for event in reversed(events) if "response" in event)
        results = [
            {"type": "function_call_output", "call_id": tool_call.id, "output": _TOOL_RESULT}
            for tool_call in tool_calls
        ]
    history = request["input" if mode.dialect.name == "responses" else "messages"]
    history += [*messages, *(results if tool_calls else [{"role": "user", "content": "Thank you."}])]
    return request


def _build_chat_message(choice: Choice) -> JsonObject:
    message: JsonObject = {
        "role": "assistant",
        "content": choice.text.decode(),
        "reasoning_content": choice.reasoning.decode(),
    }
    tool_calls = [
        {
            "id": tool_call.id,
            "type": "function",
            "function": {"name": tool_call.name, "arguments": tool_call.arguments.decode()},
        }
        for tool_call in choice.tool_calls.values()
    ]
    return message | {"tool_calls": tool_calls} if tool_calls else message


def _build_content_blocks(events: list[JsonObject], choice: Choice) -> list[JsonObject]:
    """Rebuilds the content blocks of a Messages stream, with the signatures that the proxy's parser discards."""
    blocks: list[JsonObject] = []
    arguments = {tool_call.id: tool_call.arguments for tool_call in choice.tool_calls.values()}
    for event in events:
        if block := event.get("content_block"):
            is_tool_call = block.get("id") in arguments
            blocks.append(block | {"input": json.loads(arguments[block["id"]] or "{}")} if is_tool_call else block)
        if not blocks:
            continue
        for field in ("thinking", "signature", "text"):
            if fragment := (event.get("delta") or {}).get(field):
                blocks[-1][field] = (blocks[-1].get(field) or "") + fragment
    return blocks


def _build_repeat_request(mode: RequestMode, max_tokens: int) -> JsonObject:
    if mode.dialect.name == "fim":  # A FIM model ignores instructions, but continues a pattern.
        prompt = f"{PROBE_SENTENCE}\n{PROBE_SENTENCE}\n{PROBE_SENTENCE.split()[0]}"
        return _build_request(mode, prompt, max_tokens) | {"stop": ["\n"]}
    return _build_request(mode, _REPEAT_PROMPT, max_tokens)


def _build_request(mode: RequestMode, prompt: str, max_tokens: int) -> JsonObject:
    messages = [{"role": "user", "content": prompt}]
    fields_by_dialect: dict[str, JsonObject] = {
        "chat": {"messages": messages, "max_tokens": max_tokens},
        "fim": {"prompt": prompt, "max_tokens": max_tokens},
        "messages": {"messages": messages, "max_tokens": max_tokens},
        "responses": {"input": messages, "max_output_tokens": max_tokens},
    }
    return {**fields_by_dialect[mode.dialect.name], "stream": mode.stream, "temperature": 0}
