"""Computes the usage of a merged completion, from which clients measure their context, and the total usage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from finish_guard.models.completion import Completion, TokenUsage

Usage = dict[str, Any]  # A `usage` object, with the dialect's field names.

_PROMPT_FIELD_PREFIXES = ("prompt_", "input_", "cache_")
# A prior for the ratio of tokens to bytes. It dominates while the attempts with a token count are small.
_PRIOR_TOKENS = 250
_PRIOR_BYTES = 1000


@dataclass(frozen=True, slots=True)
class AttemptUsage:
    """The usage of one attempt that contributed to the merged completion."""

    usage: Usage | None
    token_usage: TokenUsage
    has_token_count: bool  # An interrupted attempt has no output count, or only that of its first event.
    is_continuation: bool  # If True, its prompt included the earlier text, and its reasoning was dropped.
    reasoning_bytes: int
    output_bytes: int  # The text and tool arguments that this attempt generated.
    delivered_fraction: float  # The fraction of `output_bytes` that the client receives, from 0 to 1.

    @classmethod
    def from_completion(
        cls, completion: Completion, prefix_bytes: int, delivered_bytes: int | None = None
    ) -> AttemptUsage:
        choice = completion.get_or_create_choice()
        output = max(0, len(choice.text) - prefix_bytes) + sum(
            len(tool_call.arguments) for tool_call in choice.tool_calls.values()
        )
        is_finished = bool(choice.finish_reasons or (completion.error and completion.error.code == "upstream_error"))
        is_counted = is_finished and (completion.token_usage.completion or 0) > 1
        reasoning = len(choice.reasoning) + choice.trimmed_reasoning_bytes
        fraction = 1 if delivered_bytes is None else min(1, delivered_bytes / (output or 1))
        return cls(completion.usage, completion.token_usage, is_counted, prefix_bytes > 0, reasoning, output, fraction)

    @classmethod
    def from_first_event(cls, completion: Completion) -> AttemptUsage:
        """For an attempt that sent only its first event, which may have the prompt token counts."""
        return cls(completion.usage, TokenUsage(completion.token_usage.prompt), True, False, 0, 0, 0)

    def estimate_delivered_tokens(self, tokens_per_byte: float) -> tuple[int, int]:
        """Returns the reasoning tokens and the other output tokens that the client receives from this attempt."""
        size = self.reasoning_bytes + self.output_bytes
        completion_tokens = self.token_usage.completion or 0
        if not self.has_token_count:
            completion_tokens = max(completion_tokens, round(size * tokens_per_byte))
        # A token is at least one byte.
        estimated_reasoning_tokens = min(
            self.reasoning_bytes, round(completion_tokens * self.reasoning_bytes / (size or 1))
        )
        reasoning_tokens = min(completion_tokens, self.token_usage.reasoning or estimated_reasoning_tokens)
        return 0 if self.is_continuation else reasoning_tokens, round(
            (completion_tokens - reasoning_tokens) * self.delivered_fraction
        )


def compute_merged_usage(attempts: Sequence[AttemptUsage]) -> Usage | None:
    """Counts one prompt and the delivered output. The last of `attempts` is the one that passed validation."""
    last = attempts[-1]
    if not last.usage:
        return None
    tokens_per_byte = _estimate_tokens_per_byte(attempts)
    delivered = [attempt.estimate_delivered_tokens(tokens_per_byte) for attempt in attempts]
    reasoning_tokens = sum(reasoning for reasoning, _ in delivered)
    completion_tokens = sum(map(sum, delivered))

    prefix_tokens = sum(map(sum, delivered[:-1])) if last.is_continuation else 0
    prompt_usage = _find_original_prompt_usage(attempts) or _subtract_prefix_tokens(last.usage, prefix_tokens)
    usage = {name: value for name, value in last.usage.items() if not name.startswith(_PROMPT_FIELD_PREFIXES)}
    usage |= {name: value for name, value in prompt_usage.items() if name.startswith(_PROMPT_FIELD_PREFIXES)}
    prompt_tokens = sum(usage[name] for name in ("prompt_tokens", "input_tokens") if type(usage.get(name)) is int)
    counts = {
        "completion_tokens": completion_tokens,
        "output_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "reasoning_tokens": reasoning_tokens,
        "thinking_tokens": reasoning_tokens,
    }
    return _replace_counts(usage, counts)


def _estimate_tokens_per_byte(attempts: Sequence[AttemptUsage]) -> float:
    counted = [attempt for attempt in attempts if attempt.has_token_count]
    token_count = _PRIOR_TOKENS + sum(attempt.token_usage.completion or 0 for attempt in counted)
    byte_count = _PRIOR_BYTES + sum(attempt.reasoning_bytes + attempt.output_bytes for attempt in counted)
    return token_count / byte_count


def _find_original_prompt_usage(attempts: Sequence[AttemptUsage]) -> Usage | None:
    """Returns the earliest one, because a Messages client has already received its counts in `message_start`."""
    for attempt in attempts:
        if attempt.usage and attempt.token_usage.prompt and not attempt.is_continuation:
            return attempt.usage
    return None


def _subtract_prefix_tokens(usage: Usage, prefix_tokens: int) -> Usage:
    """Subtracts `prefix_tokens` from the prompt counts. The prefix ended the prompt, so it was not cached."""
    reported_tokens = usage.get("prompt_tokens", usage.get("input_tokens"))
    if type(reported_tokens) is not int or not prefix_tokens:
        return usage
    prompt = max(1, reported_tokens - prefix_tokens)
    miss_tokens = usage.get("prompt_cache_miss_tokens")
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached = details.get("cached_tokens") if isinstance(details, dict) else None
    if type(miss_tokens) is int:
        cached = reported_tokens - miss_tokens
    hit_tokens = min(cached, prompt) if type(cached) is int else 0
    cache_counts = {
        "prompt_cache_hit_tokens": hit_tokens,
        "cached_tokens": hit_tokens,
        "prompt_cache_miss_tokens": prompt - hit_tokens,
    }
    return _replace_counts(usage, {"prompt_tokens": prompt, "input_tokens": prompt, **cache_counts})


def _replace_counts(usage: Usage, counts: dict[str, int]) -> Usage:
    """Replaces the fields of `usage` that `counts` names, including those in `*_details` objects."""
    return {
        name: _replace_counts(value, counts)
        if isinstance(value, dict) and name.endswith("_details")
        else counts.get(name, value)
        for name, value in usage.items()
    }


def sum_usage(first: Usage | None, second: Usage | None) -> Usage | None:
    """Adds all numeric fields, including those that are specific to one upstream."""
    if not first or not second:
        return first or second
    total = dict(first)
    for name, value in second.items():
        existing = total.get(name)
        if isinstance(existing, dict) and isinstance(value, dict):
            total[name] = sum_usage(existing, value)
        elif type(existing) in (int, float) and type(value) in (int, float):
            total[name] = existing + value
        elif value is not None or name not in total:
            total[name] = value
    return total
