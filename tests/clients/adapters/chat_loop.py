"""The tool loop of an application that uses a low-level chat client and does no validation.

It never reads a finish reason, and runs a streamed tool call as soon as the arguments parse.
"""

import json
from contextlib import suppress

from tests.clients.adapters.job import MODEL, PROMPT, WEATHER_TOOL


def run_tool_loop(job, send_request):
    """`send_request` takes a request's fields, and returns the body or the chunks as dictionaries."""
    messages = [{"role": "user", "content": PROMPT}]
    tools = job.build_tool_options({"type": "function", "function": WEATHER_TOOL})
    while True:
        results = {}
        response = send_request(model=MODEL, messages=messages, stream=job.stream, **tools)
        for message in _iter_partial_messages(response) if job.stream else [response["choices"][0]["message"]]:
            for tool_call in message.get("tool_calls") or ():
                if tool_call["id"] not in results:
                    with suppress(json.JSONDecodeError):
                        results[tool_call["id"]] = job.run_tool(**json.loads(tool_call["function"]["arguments"]))
        if not results:
            return message["content"]
        messages.append(message)
        for tool_call_id, result in results.items():
            messages.append({"role": "tool", "tool_call_id": tool_call_id, "content": result})


def _iter_partial_messages(chunks):
    """Yields the accumulated message after each delta."""
    message = {"role": "assistant", "content": "", "reasoning_content": ""}
    tool_calls = {}
    for delta in (choice["delta"] for chunk in chunks for choice in chunk.get("choices", ())):
        for name in ("content", "reasoning_content"):
            message[name] += delta.get(name) or ""
        for fragment in delta.get("tool_calls") or ():
            if tool_calls.setdefault(fragment["index"], fragment) is not fragment:
                tool_calls[fragment["index"]]["function"]["arguments"] += fragment["function"]["arguments"]
        yield message | {"tool_calls": list(tool_calls.values())}
