"""Requests that an app written for OpenAI sends and DeepSeek rejects, one or more for each adaptation."""

from tests.harness import CITY_SCHEMA, build_request

USER = {"role": "user", "content": "Where is the West Lake?"}
SYSTEM = {"role": "system", "content": "Be brief."}
DEVELOPER = SYSTEM | {"role": "developer"}

CHAT_CALL = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}],
}
CHAT_RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"}
RESPONSES_CALL = {"type": "function_call", "call_id": "call_1", "name": "get_weather", "arguments": "{}"}
RESPONSES_RESULT = {"type": "function_call_output", "call_id": "call_1", "output": "Sunny"}
MESSAGES_CALL = {
    "role": "assistant",
    "content": [{"type": "tool_use", "id": "call_1", "name": "get_weather", "input": {}}],
}
MESSAGES_RESULT = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": "Sunny"}]}

THINKING = {
    "chat": {"reasoning_effort": "high"},
    "responses": {"reasoning": {"effort": "high"}},
    "messages": {"thinking": {"type": "enabled", "budget_tokens": 1024}},
}
NAMED_CHOICE = {
    "chat": {"type": "function", "function": {"name": "get_weather"}},
    "responses": {"type": "function", "name": "get_weather"},
    "messages": {"type": "tool", "name": "get_weather"},
}


def build_schema_format(schema=CITY_SCHEMA, **fields):
    return {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema, **fields}}


def build_tool(name, dialect="chat", **fields):
    function = {"name": name, "parameters": CITY_SCHEMA, **fields}
    return {"type": "function", "function": function} if dialect == "chat" else {"type": "function", **function}


def _build_mixed_tools(dialect):
    return [build_tool("get_weather", dialect, strict=True), build_tool("get_time", dialect)]


_NAMESPACE = {
    "type": "namespace",
    "name": "weather",
    "description": "Forecasts",
    "tools": [build_tool("get_weather", "responses", strict=True)],
}
_REFERENCE = {"type": "item_reference", "id": "rs_1"}
_SUMMARY = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look it up."}]}

# The id, the dialect, the request's options, and the adaptations that it needs.
# fmt: off
_ROWS = [
    ("json_schema", "chat", {"response_format": build_schema_format()}, ["json_schema"]),
    ("array_schema", "chat", {"response_format": build_schema_format({"type": "array"})}, ["json_schema"]),
    ("required", "chat", {"tools": True, "tool_choice": "required"}, ["thinking_off"]),
    ("required", "responses", {"tools": True, "tool_choice": "required"}, ["thinking_off"]),
    *(("named", dialect, {"tools": True, "tool_choice": choice}, ["thinking_off"])
      for dialect, choice in NAMED_CHOICE.items()),
    *(("named_with_thinking", dialect, {"tools": True, "tool_choice": choice, **THINKING[dialect]},
       ["tool_choice_auto"]) for dialect, choice in NAMED_CHOICE.items()),
    ("tool_loop", "chat", {"tools": True, "messages": [USER, CHAT_CALL, CHAT_RESULT]}, ["missing_reasoning"]),
    ("null_reasoning", "chat",
     {"tools": True, "messages": [USER, CHAT_CALL | {"reasoning_content": None}, CHAT_RESULT]}, ["missing_reasoning"]),
    ("tool_loop", "messages", {"tools": True, "messages": [USER, MESSAGES_CALL, MESSAGES_RESULT]},
     ["missing_reasoning"]),
    ("item_reference", "responses", {"tools": True, "input": [USER, _REFERENCE, RESPONSES_CALL, RESPONSES_RESULT]},
     ["missing_reasoning"]),
    ("summary_only", "responses", {"tools": True, "input": [USER, _SUMMARY, RESPONSES_CALL, RESPONSES_RESULT]},
     ["missing_reasoning"]),
    ("developer", "chat", {"messages": [DEVELOPER, USER]}, ["developer_role"]),
    ("json_object", "chat", {"response_format": {"type": "json_object"}, "messages": [USER]}, ["json_keyword"]),
    ("json_object", "responses", {"text": {"format": {"type": "json_object"}}, "input": "Hi"}, ["json_keyword"]),
    ("strict_mix", "chat", {"tools": _build_mixed_tools("chat")}, ["strict_tools"]),
    ("strict_mix", "responses", {"tools": _build_mixed_tools("responses")}, ["strict_tools"]),
    ("strict_namespace", "responses", {"tools": [_NAMESPACE, build_tool("get_time", "responses")]}, ["strict_tools"]),
    ("empty_tool_calls", "chat", {"messages": [USER, CHAT_CALL | {"tool_calls": []}, USER]}, ["empty_tool_calls"]),
    ("several", "chat",
     {"tools": True, "response_format": build_schema_format(), "messages": [DEVELOPER, USER, CHAT_CALL, CHAT_RESULT]},
     ["json_schema", "missing_reasoning", "developer_role", "strict_tools"]),
]
# fmt: on
REJECTED_REQUESTS = {
    f"{dialect}-{name}": (dialect, build_request(dialect, **options), names) for name, dialect, options, names in _ROWS
}
