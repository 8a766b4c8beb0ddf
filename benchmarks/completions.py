"""Parses a response as a client would. It shares no code with the proxy, whose output it verifies."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import DecodeError
from msgspec.json import decode


class Completion(NamedTuple):
    text: str
    tool_calls: list[tuple[str, str]]  # The name and arguments of each tool call.
    is_complete: bool  # The response reports a successful finish.


class _ReportedError(Exception):
    """The response reports a failure."""


def parse_completion(dialect: str, body: bytes, stream: bool) -> Completion | None:
    """Returns None if a client would raise an error. Non-streaming bodies are supported only for chat."""
    documents = [line[5:] for line in body.split(b"\n") if line.startswith(b"data:")] if stream else [body]
    try:
        events = [decode(document) for document in documents if document.strip() != b"[DONE]"]
        if any(event.get("error") or event.get("type") == "error" for event in events):
            return None
        return {"chat": _parse_chat_events, "messages": _parse_messages_events, "responses": _parse_responses_events}[
            dialect
        ](events)
    except DecodeError, _ReportedError:
        return None


def _parse_chat_events(events: Iterable[dict]) -> Completion:
    text = ""
    tool_calls = {}
    finish_reason = None
    for choice in (choice for event in events for choice in event["choices"]):
        part = choice.get("delta") or choice.get("message") or {}
        text += part.get("content") or ""
        for tool_call in part.get("tool_calls") or ():
            (name, arguments) = tool_calls.get(tool_call["index"], ("", ""))
            fragment = tool_call["function"]
            tool_calls[tool_call["index"]] = (
                name + (fragment.get("name") or ""),
                arguments + (fragment.get("arguments") or ""),
            )
        finish_reason = choice.get("finish_reason") or finish_reason
    return Completion(text, list(tool_calls.values()), finish_reason in ("stop", "tool_calls"))


def _parse_messages_events(events: Iterable[dict]) -> Completion:
    text = ""
    tool_calls = {}
    finish_reason = None
    is_terminated = False
    for event in events:
        match event:
            case {"delta": {"type": "text_delta", "text": fragment}} | {
                "content_block": {"type": "text", "text": fragment}
            }:
                text += fragment
            case {"content_block": {"type": "tool_use", "name": name}, "index": index}:
                tool_calls[index] = name, ""
            case {"delta": {"partial_json": fragment}, "index": index}:
                name, arguments = tool_calls.get(index, ("", ""))
                tool_calls[index] = name, arguments + fragment
            case {"type": "message_delta"}:
                finish_reason = event["delta"]["stop_reason"]
            case {"type": "message_stop"}:
                is_terminated = True
    return Completion(text, list(tool_calls.values()), is_terminated and finish_reason in ("end_turn", "tool_use"))


def _parse_responses_events(events: Iterable[dict]) -> Completion:
    """Some clients read the deltas and some the final object, so the two must agree."""
    text = ""
    tool_calls = {}
    final = None
    for event in events:
        match event["type"].removeprefix("response."):
            case "output_text.delta":
                text += event["delta"]
            case "output_item.added" if event["item"]["type"] == "function_call":
                tool_calls[event["output_index"]] = event["item"]["name"], event["item"]["arguments"]
            case "function_call_arguments.delta":
                name, arguments = tool_calls.get(event["output_index"], ("", ""))
                tool_calls[event["output_index"]] = name, arguments + event["delta"]
            case "completed":
                items = event["response"]["output"]
                final = (
                    "".join(part["text"] for item in items if item["type"] == "message" for part in item["content"]),
                    [(item["name"], item["arguments"]) for item in items if item["type"] == "function_call"],
                )
            case "failed":
                raise _ReportedError
    return Completion(text, list(tool_calls.values()), final == (text, list(tool_calls.values())))
