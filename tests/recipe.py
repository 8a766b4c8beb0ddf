"""DeepSeek's own request validator and output parser, `deepseek-recipe`, for chat, Messages and Responses.

`render_response` converts the model's raw tokens to the bytes that a client would receive:

    render_response("chat", request, [*tokenize_reasoning("Hm."), *tokenize_tool_call("get_weather", city="Hangzhou")])

Thinking is on unless the request disables it, so all tokens are reasoning until the end token of `tokenize_reasoning`.
"""

import json
import re
from uuid import uuid4

import deepseek_recipe as recipe

_PROTOCOLS = {
    "chat": (recipe.ChatCompletionRequest, recipe.ChatCompletionResponse),
    "messages": (recipe.MessagesRequest, recipe.MessagesResponse),
    "responses": (recipe.ResponsesRequest, recipe.ResponsesResponse),
}
DIALECTS = tuple(_PROTOCOLS)

_FINISH_REASONS = {
    "stop": recipe.InferenceFinishReason.Stop,
    "length": recipe.InferenceFinishReason.Length,
    "content_filter": recipe.InferenceFinishReason.ContentFilter,
}
_DSML = "｜DSML｜"


def tokenize_text(text):
    """Splits `text` into one token per word, each with its leading whitespace."""
    return re.findall(rf"{_DSML}|\s*\w+|\s*\S|\s+", text)


def tokenize_reasoning(text=""):
    """Returns the tokens of `text` and the end-of-reasoning token. For truncated reasoning, use `tokenize_text`."""
    return [*tokenize_text(text), "</think>"]


def tokenize_tool_call(name, **arguments):
    return tokenize_tool_calls((name, arguments))


def tokenize_tool_calls(*tool_calls):
    """Returns the tokens of parallel tool calls, each given as a pair of name and arguments."""
    lines = [f"\n\n<{_DSML} calls>"]
    for name, arguments in tool_calls:
        lines.append(f'<{_DSML} invoke name="{name}">')
        for key, value in arguments.items():
            is_string, serialized = ("true", value) if isinstance(value, str) else ("false", json.dumps(value))
            lines.append(f'<{_DSML} parameter name="{key}" string="{is_string}">{serialized}</{_DSML} parameter>')
        lines.append(f"</{_DSML} invoke>")
    return tokenize_text("\n".join([*lines, f"</{_DSML} calls>"]))


def validate_request(dialect, request):
    """Returns the error message if the recipe rejects `request`, or None."""
    try:
        _convert_request(dialect, request)
    except (recipe.ConversionError, ValueError) as error:  # A malformed body raises ValueError.
        return str(error)
    return None


def parse_conversation(dialect, request):
    """Returns the model's input messages, with `role`, `content`, `reasoning_content`, `tool_calls` and `prefix`."""
    return _convert_request(dialect, request).conversation.messages


def render_response(dialect, request, tokens, finish="stop"):
    """Returns the events of a stream, or a list with one body. With `finish=None` the stream is unterminated."""
    protocol, response_type = _PROTOCOLS[dialect]
    converted = _convert_request(dialect, request)
    response_id = str(uuid4())
    model = request["model"]
    generator = protocol.chunk_generator(converted, response_id, model)
    if dialect == "responses":
        generator = generator.with_namespace_tool_map(protocol(request).namespace_tool_map(_build_options(request)))
        generator = generator.with_echo(protocol(request).echo())
    usage = recipe.PromptUsage(prompt_tokens=len(json.dumps(request)) // 4)
    inputs = [recipe.InferenceChunk.ready(prompt_usage=usage, system_fingerprint="fp_recipe")]
    inputs += [recipe.InferenceChunk.text(token, 1) for token in tokens]
    inputs += [recipe.InferenceChunk.finish(_FINISH_REASONS[finish])] if finish else []
    processor = recipe.StreamProcessor(generator, converted.parsing_options)
    # A stop string finishes the processor early.
    events = [event for chunk in inputs if not processor.finished for event in processor.push(chunk)]

    if not converted.stream:
        response = response_type(response_id, model, 1_790_000_000, usage.prompt_tokens, 0)
        for event in events:
            response.accumulate(event)
        return [response.to_json().encode()]
    encoded_events = [_encode_event(response_type.sse_event_name(event), event.to_json()) for event in events]
    end_marker = response_type.sse_done_data()
    return [*encoded_events, _encode_event(None, end_marker)] if end_marker and processor.finished else encoded_events


def _encode_event(name, data):
    return (f"event: {name}\ndata: {data}\n\n" if name else f"data: {data}\n\n").encode()


def _build_options(request):
    """The hosted API requires reasoning to be sent back, and accepts many model names."""
    options = recipe.ConversionOptions(reasoning_content_behavior=recipe.ReasoningContentBehavior.Reject)
    return options.with_model_alias(str(request.get("model")), recipe.ModelVersion.DeepseekV41Flash)


def _convert_request(dialect, request):
    return _PROTOCOLS[dialect][0](request).convert(_build_options(request))
