"""Detects truncation, identifies the limit that caused it, and suggests what the user can change."""

from finish_guard.models.completion import Completion, FinishKind, is_blank
from finish_guard.models.errors import REPETITION_HINT, ErrorDetail, TruncationCause
from finish_guard.models.request import RequestParams
from finish_guard.validation.checks import repetition, text

_TOLERANCE_TOKENS = 4  # Servers stop up to this many tokens before a limit.
_MAX_EXACT_FIT_TOKENS = 8  # A `max_tokens` this small is sized for a label, which may use all of it.
_MAX_PROBE_TOKENS = 16
_MAX_TOKEN_BYTES = 32
_MIN_LARGE_PROMPT_TOKENS = 16 * 1024


def is_misreported_truncation(params: RequestParams, completion: Completion) -> bool:
    """Whether a completion with a successful finish reason used exactly `max_tokens`, which indicates truncation.

    `max_completion_tokens` is no evidence: DeepSeek ignores it, so a complete output can have exactly that length.
    """
    max_tokens = params.max_tokens
    if (
        not max_tokens
        or _count_output_tokens(completion) != max_tokens * len(completion.choices)
        or _has_server_tool_calls(completion)
    ):
        return False
    if max_tokens <= _MAX_EXACT_FIT_TOKENS and not params.max_tokens_overridden:
        return False
    # Valid JSON arguments prove nothing, because a server may close truncated arguments itself.
    return any(choice.tool_calls or not text.is_complete_json(choice.text) for choice in completion.choices.values())


def is_warm_up_request(params: RequestParams, completion: Completion) -> bool:
    """A `max_tokens` of 0 only warms the cache. Some servers still generate one token, and some treat 0 as no limit."""
    if 0 not in (params.max_tokens, params.max_completion_tokens) or any(
        choice.tool_calls for choice in completion.choices.values()
    ):
        return False
    if (output_tokens := _count_output_tokens(completion)) is not None:
        return output_tokens <= len(completion.choices)
    return all(len(choice.text) + len(choice.reasoning) <= _MAX_TOKEN_BYTES for choice in completion.choices.values())


def _count_output_tokens(completion: Completion) -> int | None:
    """Returns the number of tokens that count against `max_tokens`."""
    tokens = completion.token_usage
    return tokens.completion and max(0, tokens.completion - (tokens.safety or 0))


def _has_server_tool_calls(completion: Completion) -> bool:
    """With server tools, `max_tokens` applies to each step and usage is their sum, so usage proves no truncation."""
    return any(choice.server_tool_names for choice in completion.choices.values())


def _find_truncated_choice(completion: Completion, finish_kind: FinishKind) -> int:
    """Returns the index of the first choice with `finish_kind`, or of the first choice if it was misreported."""
    return max(completion.choices, key=lambda index: finish_kind in completion.choices[index].finish_reasons.values())


def is_probe_request(params: RequestParams) -> bool:
    return (
        not params.max_tokens_overridden
        and 0 < (params.max_tokens or params.max_completion_tokens or 0) <= _MAX_PROBE_TOKENS
    )


def build_truncation_error(params: RequestParams, completion: Completion, finish_kind: FinishKind) -> ErrorDetail:
    cause = _find_cause(params, completion, finish_kind)
    choice_index = _find_truncated_choice(completion, finish_kind)
    description, hint = _describe_cause(cause, params, completion)
    if cause != "repetition" and repetition.is_repetition_suspected(completion.choices[choice_index]):
        hint = f"It may be looping, and then more tokens will not help. If it is not: {hint[0].lower()}{hint[1:]}"
    if params.max_completion_tokens and cause not in ("context", "repetition"):
        hint += " The request set only max_completion_tokens, which DeepSeek ignores."
    return ErrorDetail("output_truncated", description, hint, cause=cause, choice_index=choice_index)


def _describe_cause(cause: TruncationCause, params: RequestParams, completion: Completion) -> tuple[str, str]:
    """Returns the description and the hint of the error."""
    tokens = completion.token_usage
    field = params.max_tokens_field
    limit = _format_limit(params, completion)
    after = "" if tokens.completion is None else f" after {tokens.completion} tokens"
    match cause:
        case "reasoning":
            reasoning_tokens = f"{tokens.reasoning} tokens" if tokens.reasoning else "its tokens"
            description = f"the answer stopped at {limit} after spending {reasoning_tokens} on reasoning"
            hint = f"Raise {field} or turn thinking off."
        case "max_tokens" | "default_cap":
            description = f"the answer stopped at {limit}{after}".rstrip(",")
            if tokens.reasoning:
                description += f", {tokens.reasoning} of them reasoning"
            hint = f"Set a higher {field} or ask for a shorter answer."
        case "server_cap":
            description = f"the answer stopped at a limit of the server's own{after}, short of {limit}"
            hint = f"Ask for a shorter answer; raising {field} will not help."
        case "context":
            description = f"the prompt and the answer filled the model's context window{after}"
            is_prompt_short = tokens.prompt and tokens.prompt * 10 < (tokens.completion or 0)
            action = "Ask for a shorter answer" if is_prompt_short else "Shorten the prompt"
            hint = f"{action}; raising {field} will not help."
        case "repetition":
            description = f"the answer repeated itself until it was truncated{after}"
            hint = REPETITION_HINT
        case "unknown":
            description = "the answer stopped at a limit, and the upstream sent no usage to tell which"
            hint = f"Raise {field}, or shorten the prompt if it takes up most of what the model can hold."
    return description, hint


def _format_limit(params: RequestParams, completion: Completion) -> str:
    if _has_reached_limit(params.max_completion_tokens, _count_output_tokens(completion), exactly=True):
        return f"max_completion_tokens={params.max_completion_tokens}"
    if params.max_tokens:
        return f"{params.max_tokens_field}={params.max_tokens}"
    return f"the default limit, as the request set no {params.max_tokens_field},"


def _find_cause(params: RequestParams, completion: Completion, finish_kind: FinishKind) -> TruncationCause:
    if repetition.ends_in_repetition(completion.choices[_find_truncated_choice(completion, finish_kind)]):
        return "repetition"
    if finish_kind is FinishKind.CONTEXT:
        return "context"
    limit = _identify_limit(params, completion)
    if limit not in ("context", "server_cap") and _is_mostly_reasoning(completion):
        return "reasoning"
    return limit


def _identify_limit(params: RequestParams, completion: Completion) -> TruncationCause:
    """Infers from the token counts which limit was reached."""
    output_tokens = _count_output_tokens(completion)
    if not output_tokens:
        return "unknown"
    if _has_server_tool_calls(completion):
        # If the sum is below the limit, no step reached it, so the tool results filled the context window.
        if not _has_reached_limit(params.max_tokens or params.default_max_tokens, output_tokens):
            return "context"
        return "max_tokens" if params.max_tokens else "default_cap"
    if _has_reached_limit(params.max_tokens, output_tokens) or _has_reached_limit(
        params.max_completion_tokens, output_tokens, exactly=True
    ):
        return "max_tokens"
    if not params.max_tokens and _has_reached_limit(params.default_max_tokens, output_tokens, exactly=True):
        return "default_cap"
    if _is_context_window_full(completion.token_usage.prompt or 0, output_tokens):
        return "context"
    # Other models and servers have other default limits.
    return "server_cap" if params.max_tokens else "default_cap"


def _is_context_window_full(prompt_tokens: int, output_tokens: int) -> bool:
    """Responses do not report the context window. Limits are round numbers, so a round count has reached one."""
    if _is_round(output_tokens):
        return prompt_tokens >= _MIN_LARGE_PROMPT_TOKENS and (prompt_tokens + output_tokens).bit_count() == 1
    candidate_limits = range(prompt_tokens + output_tokens - 1, prompt_tokens + output_tokens + _TOLERANCE_TOKENS + 1)
    return prompt_tokens >= _MIN_LARGE_PROMPT_TOKENS or (
        prompt_tokens > _TOLERANCE_TOKENS and any(map(_is_round, candidate_limits))
    )


def _is_round(count: int) -> bool:
    return count >= 256 and (count.bit_count() == 1 or count % 1024 == 0 or count % 1000 == 0)


def _has_reached_limit(max_tokens: int | None, output_tokens: int | None, exactly: bool = False) -> bool:
    if not max_tokens or not output_tokens:
        return False
    return output_tokens >= max_tokens - _TOLERANCE_TOKENS and (
        not exactly or output_tokens <= max_tokens + _TOLERANCE_TOKENS
    )


def _is_mostly_reasoning(completion: Completion) -> bool:
    if completion.token_usage.reasoning and completion.token_usage.completion:
        return completion.token_usage.reasoning * 2 > completion.token_usage.completion
    return all(
        choice.reasoning and not choice.tool_calls and is_blank(choice.text) for choice in completion.choices.values()
    )
