"""Parses the request and response fields that several dialects share."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from finish_guard.dialects.error_codes import ERROR_CLASSES, ErrorClass
from finish_guard.models.completion import PART_OVERHEAD_BYTES, Completion, FinishKind, TokenUsage, check_part_count
from finish_guard.models.errors import ERROR_SPECS, ErrorDetail
from finish_guard.models.finish_reasons import INTERRUPTION_FINISH_REASONS
from finish_guard.models.json_decode import NULL, ParseError, decode_or_default
from finish_guard.models.request import PromptText, ThinkingMode

TOOL_RESULT_ROLES = ("tool", "function")

# The characters of the model's markers, with the escapes that JSON libraries use for them.
_ESCAPES = {(form % ord(character), character.encode()) for character in "<>｜▁" for form in (rb"\u%04x", rb"\u%04X")}
_MAX_MESSAGE_LENGTH = 2000
_MAX_PARAMETER_BYTES = 64 * 1024
# The codes of Alibaba, Azure, OpenAI, Volcengine and DeepSeek. `content_filter_error` is excluded, because it means
# that the filter was unavailable.
_MODERATION_CODE = re.compile(
    r"(?:data_?inspection_?failed|content_filter(?:ed)?|content_policy_violation|moderation_blocked"
    r"|ResponsibleAIPolicyViolation|SensitiveContentDetected)\b",
    re.IGNORECASE,
)
_MODERATION_MESSAGE = re.compile(
    r"content exists risk|data_?inspection_?failed|may contain inappropriate content|content management policy",
    re.IGNORECASE,
)
_REJECTED_ERROR = ErrorDetail(
    "invalid_request", "the upstream rejected the request", "Correct it as upstream_message says."
)
_CONTEXT_OVERFLOW_ERROR = replace(_REJECTED_ERROR, hint="Shorten the prompt.", cause="context")


def decode_field(raw: Raw) -> Any:
    """Decodes a request parameter. Returns None for an oversized one, which could take 20 times its size in memory."""
    return None if raw is NULL or len(raw) > _MAX_PARAMETER_BYTES else decode_or_default(None, _ANY_JSON, raw)


def memoize[T](compute: Callable[[], T]) -> Callable[[], T]:
    """Replaces `functools.cache`, whose setup takes longer than parsing a small request."""
    results: list[T] = []

    def get_result() -> T:
        if not results:
            results.append(compute())
        return results[0]

    return get_result


def as_str(value: object) -> str:
    return value if isinstance(value, str) else ""


def encode_text_field(value: object) -> bytes:
    """Encodes a loosely typed event field as UTF-8. Raises `ParseError` if `value` is not a string."""
    if not isinstance(value, str):
        raise ParseError("a text field is not a string")
    return value.encode()


def as_int(value: object) -> int | None:
    if type(value) is int or type(value) is float:  # `isinstance` would accept a bool.
        return int(value) if 0 <= value < 2**53 else None
    return None


def get_nested(value: object, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def parse_thinking_mode(thinking_type: object, effort: object) -> ThinkingMode:
    """Takes the values of `thinking.type` and of the dialect's effort parameter."""
    if thinking_type == "disabled" or effort == "none":
        return ThinkingMode.OFF
    return ThinkingMode.REQUESTED if thinking_type or effort else ThinkingMode.DEFAULT


def get_default_max_tokens(thinking_enabled: bool, effort: object) -> int:
    if not thinking_enabled:
        return 8 * 1024
    return 128 * 1024 if effort in ("max", "ultra") else 64 * 1024


def get_schema_bytes(raw: Raw) -> bytes | None:
    return None if raw == NULL else bytes(raw)


def is_non_empty_array(raw_list: Raw) -> bool:
    """Whether a JSON array has items, without parsing them."""
    start = b"" if raw_list is NULL else bytes(memoryview(raw_list)[:256])
    return start.startswith(b"[") and not start[1:].lstrip().startswith(b"]")


class OutputFormat(Struct):
    """The output format parameter of Messages and Responses."""

    type: str | None = None
    schema: Raw = NULL

    @property
    def is_json(self) -> bool:
        return self.type in ("json_object", "json_schema")

    @property
    def is_plain_text(self) -> bool:
        return self.type in (None, "text")


class OutputOptions(Struct):
    format: OutputFormat | None = None
    effort: str | None = None


class RequestMessage(Struct, gc=False):
    """A message, or an item of a Responses input."""

    role: Any = None
    type: Any = None
    prefix: Any = None
    content: Raw = NULL
    output: Raw = NULL
    tools: Raw = NULL
    tool_calls: Raw = NULL


_OPTIONS = Decoder(OutputOptions | None)
_ITEMS = Decoder(list[Raw])
_MESSAGE = Decoder(RequestMessage)
_MESSAGES = Decoder(list[RequestMessage])
_ANY_JSON: Decoder[object] = Decoder()


def parse_output_options(raw: Raw) -> OutputOptions:
    return decode_or_default(None, _OPTIONS, raw) or OutputOptions()


def split_array(raw_list: Raw) -> list[Raw]:
    """Returns the undecoded items, so that one malformed item does not prevent decoding the others."""
    if bytes(memoryview(raw_list)[:1]) != b"[":  # Avoids a slow decoding error for each string `content`.
        return []
    return decode_or_default([], _ITEMS, raw_list)


def parse_messages(raw_messages: Raw) -> list[RequestMessage]:
    """Returns one message for each item. The message of an item that is not an object has no fields."""
    if messages := decode_or_default([], _MESSAGES, raw_messages):
        return messages
    return [decode_or_default(RequestMessage(), _MESSAGE, raw) for raw in split_array(raw_messages)]


def iter_messages_reversed(raw_messages: Raw) -> Iterator[RequestMessage]:
    return (decode_or_default(RequestMessage(), _MESSAGE, raw) for raw in reversed(split_array(raw_messages)))


def get_last_message(raw_messages: Raw) -> RequestMessage:
    return next(iter_messages_reversed(raw_messages), RequestMessage())


def build_prompt_text(history: list[RequestMessage], *instructions: Raw, tools: Raw = NULL) -> PromptText:
    """Excludes earlier assistant messages, because leaked markup in them would disable the markup checks."""
    input_messages = [
        message for message in history[:-1] if message.role != "assistant" and message.type != "reasoning"
    ] + history[-1:]
    user_parts = [*instructions]
    tool_parts = [tools]
    for message in input_messages:
        tool_parts += (message.output, message.tools)
        if message.role in TOOL_RESULT_ROLES:
            tool_parts.append(message.content)
            continue
        blocks = split_array(message.content)
        if not blocks:
            user_parts.append(message.content)
        for block in blocks:
            if decode_or_default(RequestMessage(), _MESSAGE, block).type == "tool_result":
                tool_parts.append(block)
            else:
                user_parts.append(block)
    prompt_text = _join_and_unescape(user_parts)
    return PromptText(prompt_text, prompt_text + _join_and_unescape(tool_parts))


def _join_and_unescape(parts: list[Raw]) -> bytes:
    joined = b"\n".join(parts)
    if rb"\u" in joined:
        for escape, character in _ESCAPES:
            joined = joined.replace(escape, character)
    return joined


def parse_stop_sequences(raw: Raw) -> tuple[str, ...]:
    value = decode_field(raw)
    return tuple(filter(None, map(as_str, value if isinstance(value, list) else [value])))


def set_finish_reason(completion: Completion, index: int, reason: str, known_reasons: Mapping[str, FinishKind]) -> None:
    finish_reasons = completion.get_or_create_choice(index).finish_reasons
    if finish_reasons and reason not in finish_reasons:
        check_part_count(len(finish_reasons))
        completion.overhead_bytes += PART_OVERHEAD_BYTES + len(reason)
    finish_reasons[reason] = known_reasons.get(reason, FinishKind.UNKNOWN)


def set_usage(completion: Completion, usage: object) -> None:
    """Records `usage`. A malformed value is ignored, because usage does not affect completeness."""
    if not isinstance(usage, dict):
        return
    completion.usage = usage
    prompt = as_int(usage.get("prompt_tokens", usage.get("input_tokens")))
    prompt_details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    output_details = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or usage
    cache_hit_tokens = as_int(usage.get("prompt_cache_hit_tokens", get_nested(prompt_details, "cached_tokens")))
    if prompt is not None and "cache_read_input_tokens" in usage:
        # Messages excludes cached tokens from `input_tokens`.
        cache_hit_tokens = as_int(usage["cache_read_input_tokens"])
        prompt += (cache_hit_tokens or 0) + (as_int(usage.get("cache_creation_input_tokens")) or 0)
    reasoning = get_nested(output_details, "thinking_tokens") or get_nested(output_details, "reasoning_tokens")
    completion.token_usage = TokenUsage(
        prompt=prompt,
        completion=as_int(usage.get("completion_tokens", usage.get("output_tokens"))),
        reasoning=as_int(reasoning),
        safety=as_int(get_nested(output_details, "safety_tokens")),
        cache_hit=cache_hit_tokens,
        cache_miss=None if prompt is None or cache_hit_tokens is None else max(0, prompt - cache_hit_tokens),
    )


def get_upstream_message(error: object) -> str | None:
    """Returns the message of an error object, or of a body that wraps one."""
    message = as_str(error) or as_str(get_nested(error, "message")) or as_str(get_nested(error, "error", "message"))
    return (message or as_str(get_nested(error, "error")))[:_MAX_MESSAGE_LENGTH] or None


def is_error(value: object) -> bool:
    """Some servers send an `error` field with every response, and leave it empty or false."""
    return any(value.values()) if isinstance(value, dict) else bool(value)


def is_moderation_error(error: object) -> bool:
    """Whether a content filter blocked the request or its output. `error` is an error object, a body or text."""
    for candidate in (
        error,
        get_nested(error, "error"),
        get_nested(error, "error", "innererror"),
        get_nested(error, "innererror"),
    ):
        names = f"{as_str(get_nested(candidate, 'code'))} {as_str(get_nested(candidate, 'type'))}"[:_MAX_MESSAGE_LENGTH]
        if _MODERATION_CODE.search(names) or get_nested(candidate, "metadata", "flagged_input"):
            return True
        if ErrorClass.POLICY in _classify_error(candidate):
            return True
    return bool(_MODERATION_MESSAGE.search(get_upstream_message(error) or ""))


def set_upstream_error(completion: Completion, error: object) -> None:
    if is_moderation_error(error):
        # The `FILTERED` finish kind takes precedence over any error, so the request is not retried.
        set_finish_reason(completion, 0, "content_filter", {"content_filter": FinishKind.FILTERED})
    completion.set_error(replace(_select_error_detail(error), upstream_message=get_upstream_message(error)))


def _classify_error(error: object) -> set[ErrorClass]:
    code = as_str(get_nested(error, "code"))
    classes = {ERROR_CLASSES[name] for name in (code, as_str(get_nested(error, "type"))) if name in ERROR_CLASSES}
    # An unknown code can be a bad sample: Groq sends `tool_use_failed` with the type `invalid_request_error`.
    # A code in `ERROR_SPECS` is from another finish-guard, whose `type` is reliable.
    if code and code not in ERROR_CLASSES and code not in ERROR_SPECS:
        classes.add(ErrorClass.TEMPORARY)
    return classes


def _select_error_detail(error: object) -> ErrorDetail:
    """An error is retried unless its `code` or `type` marks it as permanent, and neither marks it as temporary."""
    classes = _classify_error(error) | _classify_error(get_nested(error, "error"))
    if ErrorClass.CONTEXT_OVERFLOW in classes:
        return _CONTEXT_OVERFLOW_ERROR
    if ErrorClass.PERMANENT in classes and ErrorClass.TEMPORARY not in classes:
        return _REJECTED_ERROR
    return ErrorDetail("upstream_error")


def set_interruption_error(completion: Completion, error: object) -> None:
    """Records `error`, and also a finish reason if its `code` or `type` is an interruption reason."""
    for reason in (as_str(get_nested(error, "code")), as_str(get_nested(error, "type"))):
        if reason in INTERRUPTION_FINISH_REASONS:
            set_finish_reason(completion, 0, reason, INTERRUPTION_FINISH_REASONS)
    set_upstream_error(completion, error)


def parse_lenient(data: bytes) -> object:
    """Returns `data` decoded as JSON, or as text if it is not JSON."""
    return decode_or_default(data[:_MAX_MESSAGE_LENGTH].decode(errors="replace").strip(), _ANY_JSON, data)
