"""Chooses a smaller token limit after the upstream has rejected one."""

import re
from dataclasses import dataclass, replace
from typing import Literal

_STEP_DOWN_DIVISOR = 4


def _compile_count_pattern(prefix: str, suffix: str = "") -> re.Pattern[str]:
    """Matches a token count between two patterns, as group 1."""
    return re.compile(rf"(?:{prefix})`?(\d{{1,12}})\b{suffix}", re.IGNORECASE)


# These patterns match the error messages of DeepSeek, OpenAI, OpenRouter, Groq, Anthropic, vLLM and SGLang.
_MAX_OUTPUT = _compile_count_pattern(
    r"range of max_tokens is \[1, |supports at most |max_\w*tokens`? must be less than or equal to |max_tokens: \d+ > "
)
_CONTEXT_WINDOW = _compile_count_pattern(
    r"maximum context length (?:is|of) |max_model_len=(?:max_total_tokens=)?|context limit: \d+ \+ \d+ > "
)
# vLLM's "at least N tokens" is always the window plus one. It says nothing about the prompt, and matches neither.
_TOTAL_TOKENS = _compile_count_pattern(r"you requested (?:about )?|a total of ", r" tokens")
_PROMPT_TOKENS = _compile_count_pattern(r"your request has |context limit: ")


@dataclass(frozen=True, slots=True)
class LimitRejection:
    """The cause and maximum parsed from an error message that rejects a token limit."""

    cause: Literal["context", "server_cap"]
    max_limit: int | None = None  # The highest limit that fits, if the message has the numbers.


@dataclass(frozen=True, slots=True)
class TokenLimits:
    """The host's token limits, as learned from the attempts of one request."""

    accepted_limit: int = 0  # The limit of the last truncated attempt.
    min_limit: int = 1  # A lower limit would not help. For a regeneration it is above `accepted_limit`.
    rejection: LimitRejection | None = None  # The latest one. No limit is raised after a rejection.
    rejection_count: int = 0

    def record_rejection(self, rejection: LimitRejection | None) -> TokenLimits:
        latest = rejection or self.rejection or LimitRejection("server_cap")
        return replace(self, rejection=latest, rejection_count=self.rejection_count + 1)


def parse_rejection(message: str, rejected_limit: int) -> LimitRejection | None:
    """Returns None if `message` is not about tokens."""
    if window := _CONTEXT_WINDOW.search(message):
        if total := _TOTAL_TOKENS.search(message):
            return LimitRejection("context", rejected_limit - (int(total[1]) - int(window[1])))
        if prompt := _PROMPT_TOKENS.search(message):
            return LimitRejection("context", int(window[1]) - int(prompt[1]))
    if max_output := _MAX_OUTPUT.search(message):
        return LimitRejection("server_cap", int(max_output[1]))
    if window or re.search(r"context[ _](?:length|window|size|limit)", message, re.IGNORECASE):
        return LimitRejection("context")
    if re.search(r"max_?\w*tokens|\btokens\b", message, re.IGNORECASE):
        return LimitRejection("server_cap")
    return None


def reduce_limit(rejection: LimitRejection | None, rejected_limit: int, accepted_limit: int) -> int:
    """Returns the next limit to try. `accepted_limit` is one that the upstream has accepted, or 0."""
    if rejection is None:
        return accepted_limit
    if rejection.max_limit is not None and rejection.max_limit < rejected_limit:
        return rejection.max_limit
    reduced_limit = rejected_limit // _STEP_DOWN_DIVISOR
    if reduced_limit < accepted_limit < rejected_limit:
        return accepted_limit
    return reduced_limit
