"""How the next attempt's request differs from the client's, and what the earlier attempts have used."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from finish_guard.continuation.relay import MergeHistory
from finish_guard.continuation.usage import AttemptUsage, Usage
from finish_guard.models.errors import ErrorDetail
from finish_guard.models.request import RequestParams
from finish_guard.retry.correction import Correction
from finish_guard.retry.token_limit import TokenLimits

RetryKind = Literal["first", "retry", "resample", "correct", "rescue", "regenerate", "continue", "resume"]

# Why there is no further attempt. It is logged as `gave_up`.
StopReason = Literal[
    "not_retryable", "output_sent", "attempts", "resamples", "deadline", "budget", "outage", "header_hold",
    "context", "repetition", "ceiling", "continuations", "not_enforced", "concurrency_limit",
]  # fmt: skip

_REPORTED_KINDS: tuple[RetryKind, ...] = ("correct", "rescue", "regenerate", "continue", "resume")


@dataclass(frozen=True, slots=True)
class RequestOverrides:
    max_tokens: int | None = None
    correction: Correction | None = None
    prefix_text: bytes = b""  # The text of earlier attempts, which this request asks the model to continue.
    use_follow_up: bool = False  # Asks for that continuation in a user message, and not with a prefix or a prefill.
    correction_prompt: str = ""  # Added to that user message, about a tool call that followed `prefix_text`.

    @property
    def is_corrected(self) -> bool:
        return bool(self.correction or self.correction_prompt)

    def apply_to_params(self, params: RequestParams) -> RequestParams:
        if not self.max_tokens:
            return params
        return replace(params, max_tokens=self.max_tokens, max_tokens_overridden=True, max_completion_tokens=None)


@dataclass(frozen=True, slots=True)
class RetryState:
    steps: tuple[RetryKind, ...] = ("first",)  # One for each attempt, including the next.
    overrides: RequestOverrides = field(default_factory=RequestOverrides)
    token_limits: TokenLimits = field(default_factory=TokenLimits)

    counted_attempts: int = 1  # Compared with `retry.attempts`. Excludes attempts that follow new text or a truncation.
    backoff_count: int = 0  # The failures so far. A truncation is not a failure.
    continuation_count: int = 0  # Compared with `policy.max_continuations`.
    completion_tokens: int = 0  # Spent on `prefix_text`. Compared with `policy.max_tokens_ceiling`.
    outage_started_at: float = math.inf  # Seconds since the request started. Infinite after an attempt with output.
    has_resampled_suspicion: bool = False
    resampled_codes: frozenset[str] = frozenset()  # The errors that led to a correction or a resample.

    is_rescued: bool = False  # The client has the reasoning of a failed attempt.
    attempt_usages: tuple[AttemptUsage, ...] = ()  # Of the attempts that are part of the merged completion.
    total_usage: Usage | None = None  # Of all failed attempts.
    original_error: ErrorDetail | None = None  # The error that a recovery began with, or the primary's 402.
    fails_direct_request: bool = False  # An attempt had an HTTP error or a transport error.

    @property
    def recoveries(self) -> list[str]:
        return [kind for kind in _REPORTED_KINDS if kind in self.steps or (kind == "rescue" and self.is_rescued)]

    @property
    def resample_count(self) -> int:
        """Compared with `policy.resample`."""
        return self.steps.count("resample") + self.steps.count("correct")

    def append_step(self, kind: RetryKind) -> Self:
        return replace(self, steps=(*self.steps, kind))

    def override_request(self, **changes: Any) -> Self:
        """`changes` are fields of `RequestOverrides`."""
        return replace(self, overrides=replace(self.overrides, **changes))

    def record_failure(self) -> Self:
        return replace(self, backoff_count=self.backoff_count + 1, counted_attempts=self.counted_attempts + 1)

    def record_original_error(self, error: ErrorDetail) -> Self:
        return replace(self, original_error=self.original_error or error)

    def build_merge_history(self) -> MergeHistory:
        return MergeHistory(
            self.overrides.prefix_text, self.attempt_usages, self.recoveries, len(self.steps), self.total_usage
        )


INITIAL_RETRY_STATE = RetryState()
