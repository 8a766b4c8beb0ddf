"""The requests that DeepSeek rejects, according to its API reference and its validator, `deepseek-recipe`."""

from collections.abc import Iterator
from itertools import chain

from finish_guard.simulator.recorded_request import (
    Message,
    RecordedRequest,
    has_reasoning,
    has_server_tool_call,
    has_tool_call,
    is_from_model,
    is_tool_result,
)

_MAX_OUTPUT_TOKENS = 393_216
_REASONING_FIELDS = {"chat": "reasoning_content", "responses": "reasoning_text", "messages": "content[].thinking"}

Rules = Iterator[tuple[object, str]]  # For each rule: whether it is violated, and its error message.


def validate_request(request: RecordedRequest, accepts_openai_features: bool = False) -> str | None:
    if request.dialect in (None, "fim"):
        return None
    rules = (
        _iter_common_rules(request)
        if accepts_openai_features
        else chain(_iter_openai_feature_rules(request), _iter_common_rules(request))
    )
    return next((message for is_violated, message in rules if is_violated), None)


def _iter_common_rules(request: RecordedRequest) -> Rules:
    body = request.json
    max_tokens = request.max_tokens
    stop_sequences = body.get("stop") if request.dialect == "chat" else body.get("stop_sequences")
    is_limit_clamped = request.dialect == "messages"
    yield not request.messages, "There must be at least one message."
    yield max_tokens is not None and max_tokens < 1, "max_tokens must be at least 1."
    yield (
        max_tokens and max_tokens > _MAX_OUTPUT_TOKENS and not is_limit_clamped,
        f"max_tokens must be at most {_MAX_OUTPUT_TOKENS}.",
    )
    yield isinstance(stop_sequences, list) and len(stop_sequences) > 16, "There may be at most 16 stop strings."
    yield not 0 <= (body.get("temperature") or 0) <= 2, "temperature must be from 0 to 2."
    tool_call_ids = request.tool_call_ids
    tool_result_ids = request.tool_result_ids
    yield tool_call_ids - tool_result_ids, "Each tool call must be followed by its result."
    yield tool_result_ids - tool_call_ids, "Each tool result must follow its tool call."
    last_message = request.messages[-1]
    yield has_server_tool_call(last_message), "The last assistant message used a web tool and cannot be continued."
    if request.web_tools:
        yield request.response_format != "text", "Web tools require a text response format."
        yield (
            request.dialect == "responses" and is_from_model(last_message),
            "An assistant message cannot be continued in Responses.",
        )
    if request.dialect == "chat":
        yield from _iter_chat_rules(request)


def _iter_chat_rules(request: RecordedRequest) -> Rules:
    body = request.json
    yield body.get("n") not in (None, 1), "n must be 1."
    yield body.get("stream_options") is not None and not request.stream, "stream_options needs stream = true."
    yield any(message.get("prefix") for message in request.messages[:-1]), "Only the last message may be a prefix."
    if request.prefix is not None:
        yield "/beta/" not in request.path, "A prefix needs the /beta path."
        yield request.tools or request.tool_call_ids, "A prefix cannot be used with tools, or after a tool call."
        yield request.response_format != "text", "A prefix cannot be used with JSON mode."


def _iter_openai_feature_rules(request: RecordedRequest) -> Rules:
    """The features that OpenAI accepts and DeepSeek rejects, with the hosted API's error messages."""
    if request.dialect == "chat":
        yield from _iter_chat_message_rules(request.messages)
        yield request.response_format == "json_schema", "This response_format type is unavailable now"
    if request.thinking_enabled:
        yield request.tools and request.forces_tool_call, "Thinking mode does not support this tool_choice"
        field = _REASONING_FIELDS[str(request.dialect)]
        yield _lacks_reasoning(request), f"The `{field}` in the thinking mode must be passed back to the API."
    if request.dialect == "messages":
        return
    yield (
        request.response_format == "json_object" and "json" not in request.prompt_text.lower(),
        "Prompt must contain the word 'json' in some form to use 'response_format' of type 'json_object'.",
    )
    yield from _iter_strict_rules(request)


def _iter_chat_message_rules(messages: list[Message]) -> Rules:
    for index, message in enumerate(messages):
        yield (
            message.get("role") == "developer",
            f"Failed to deserialize the JSON body into the target type: messages[{index}].role: unknown variant "
            "`developer`, expected one of `system`, `user`, `assistant`, `tool`, `latest_reminder`",
        )
        yield (
            message.get("role") == "assistant" and message.get("tool_calls") == [],
            f"Invalid 'messages[{index}].tool_calls': empty array. "
            "Expected an array with minimum length 1, but got an empty array instead.",
        )


def _iter_strict_rules(request: RecordedRequest) -> Rules:
    strict_flags = {tool.get("strict") is True for tool in request.permitted_tools}
    yield len(strict_flags) > 1, "Cannot use strict tool with non-strict tool in the same request"
    has_format = request.response_format != "text" or request.json.get("response_format")
    yield True in strict_flags and has_format, "response_format should not be used with tools"


def _lacks_reasoning(request: RecordedRequest) -> bool:
    """Whether a tool call after the last user message is in a turn that has no reasoning."""
    is_missing = False
    turn_has_reasoning = False
    for message in request.messages:
        if is_tool_result(message):
            turn_has_reasoning = False
        elif message.get("role") == "user":
            is_missing = False
            turn_has_reasoning = False
        else:
            turn_has_reasoning = turn_has_reasoning or has_reasoning(message)
            is_missing = is_missing or (has_tool_call(message) and not turn_has_reasoning)
    return is_missing
