"""Checks that a merged completion has the usage of one completion, and the total usage in its `finish_guard` field."""

import json
import re
from dataclasses import dataclass

from tests.chaos.oracle.invariants import WRONG_USAGE

_USAGE_FIELD = re.compile(r'"usage":(?=\{)')
_FULLY_READ_FAULTS = {"length", "masked_length", "aborted", "insufficient_system_resource", "unknown_tool", "failure"}


@dataclass(frozen=True)
class TokenUsage:
    prompt: int = 0  # Includes the cached tokens.
    cached: int = 0
    completion: int = 0


def check_merged_usage(last, request, parsed):
    attempts = request.attempts[: request.attempts.index(last) + 1]
    usage = _parse_usage(parsed.usage)
    if not _is_usage_of_one_prompt(usage, attempts):
        yield WRONG_USAGE, f"{parsed.usage} does not count exactly one prompt"
    if not _get_min_completion_tokens(request, attempts) <= usage.completion <= _get_max_completion_tokens(attempts):
        yield WRONG_USAGE, f"{parsed.usage} does not count the delivered completion"
    expected_total = usage.prompt + usage.completion
    if parsed.usage.get("total_tokens", expected_total) != expected_total:
        yield WRONG_USAGE, f"total_tokens in {parsed.usage} is not {expected_total}"

    total_usage = _parse_usage(parsed.recovery_info["usage"])
    counted_attempts = [attempt for attempt in attempts if attempt is last or _is_fully_read(attempt)]
    for name in ("prompt", "completion"):
        min_tokens = sum(getattr(_get_final_usage(attempt), name) for attempt in counted_attempts)
        max_tokens = sum(getattr(_get_final_usage(attempt), name) for attempt in request.attempts)
        if not min_tokens <= getattr(total_usage, name) <= max_tokens:
            yield WRONG_USAGE, f"the {name} tokens of the total {total_usage} are not from {min_tokens} to {max_tokens}"


def _is_usage_of_one_prompt(usage, attempts):
    """If only a continuation reported prompt tokens, the proxy must subtract an estimate for the continued text."""
    last = attempts[-1]
    new_samples = [attempt for attempt in attempts if not attempt.continuation_mode]
    prompt_counts = {
        (reported.prompt, reported.cached) for attempt in new_samples for reported in _list_usages(attempt)
    }
    if (usage.prompt, usage.cached) in prompt_counts:
        return True
    source = next(attempt for attempt in new_samples if attempt.sample is last.sample)
    is_estimate = last.continuation_mode and not _is_fully_read(source)
    return is_estimate and usage.cached <= usage.prompt <= _get_final_usage(last).prompt and usage.prompt > 0


def _get_min_completion_tokens(request, attempts):
    """The reasoning of a continuation is discarded, and not every dialect counts it separately."""
    last = attempts[-1]
    source = next(attempt for attempt in attempts if attempt.sample is last.sample)
    if source is last and not last.retained_text:
        return _get_final_usage(last).completion
    has_only_text = not source.tool_calls and not request.has_reasoning
    is_fully_included = source.fault_name == "length" and source.is_delivered and has_only_text
    return _get_final_usage(source).completion if is_fully_included and not request.stream else 1


def _get_max_completion_tokens(attempts):
    """The proxy estimates an attempt that reports no count, or only the 1 at the start of a Messages stream."""
    counts = [_get_final_usage(attempt).completion for attempt in attempts]
    max_tokens_per_byte = 1 + sum(counts) / 1000  # A simulated truncation bills far more tokens than it sends.
    estimated_bytes = sum(
        _count_output_bytes(attempt)
        for attempt, count in zip(attempts, counts, strict=True)
        if count <= 1 or not (attempt is attempts[-1] or _is_fully_read(attempt))
    )
    return sum(counts) + max_tokens_per_byte * estimated_bytes


def _count_output_bytes(attempt):
    return len("".join([attempt.reasoning, attempt.text, *(arguments for _, arguments in attempt.tool_calls)]).encode())


def _is_fully_read(attempt):
    return attempt.is_delivered and attempt.fault_name in _FULLY_READ_FAULTS and not attempt.continuation_mode


def _get_final_usage(attempt):
    usages = _list_usages(attempt)
    return usages[-1] if usages else TokenUsage()


def _list_usages(attempt):
    text = attempt.body.decode(errors="replace")
    usages = []
    for field_match in _USAGE_FIELD.finditer(text):
        try:
            usages.append(_parse_usage(json.JSONDecoder().raw_decode(text, field_match.end())[0]))
        except ValueError:  # The body is truncated inside the object.
            break
    return usages


def _parse_usage(usage):
    if "prompt_tokens" in usage:
        return TokenUsage(usage["prompt_tokens"], usage["prompt_cache_hit_tokens"], usage["completion_tokens"])
    if "cache_read_input_tokens" in usage:
        cached_tokens = usage["cache_read_input_tokens"]
        return TokenUsage(usage["input_tokens"] + cached_tokens, cached_tokens, usage["output_tokens"])
    return TokenUsage(usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"])
