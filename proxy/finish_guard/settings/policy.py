"""The settings that validation and the retry policy depend on."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from finish_guard.models.adaptations import DEFAULT_ADAPTATIONS, AdaptationName
from finish_guard.models.errors import SkippableCheck
from finish_guard.models.request import RequestParams


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.PatternError, OverflowError, RecursionError) as error:
        raise ValueError(f"should be a valid regular expression ({error})") from None
    return pattern


Integer = Annotated[int, BeforeValidator(_reject_boolean)]
NonNegativeInt = Annotated[Integer, Field(ge=0)]
PositiveInt = Annotated[Integer, Field(ge=1)]
NonNegativeFloat = Annotated[float, BeforeValidator(_reject_boolean), Field(ge=0, allow_inf_nan=False)]
PositiveSeconds = Annotated[NonNegativeFloat, Field(gt=0)]

# The violations that some clients recover from themselves, and `suspicion`, which may not be a violation.
HandoverKind = Literal[
    "unknown_tool", "missing_arguments", "bad_arguments", "broken_arguments",
    "empty_after_tool", "empty_output", "invalid_json", "cut_text", "cut_call", "full_context", "suspicion",
]  # fmt: skip
DEFAULT_UNUSABLE_STATUS = 422  # For a completion from a healthy upstream that cannot be used.

ContinuationMode = Literal["prefix", "prefill", "follow_up"]


class SettingsSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, ser_json_inf_nan="constants")


class RetrySettings(SettingsSection):
    attempts: PositiveInt = 3
    backoff: NonNegativeFloat = 0.5
    max_backoff: NonNegativeFloat = 20
    deadline: NonNegativeFloat = 900
    budget_ratio: NonNegativeFloat = 0.2
    budget_per_second: NonNegativeFloat = 10
    skip_after: PositiveInt = 5
    skip_for: PositiveSeconds = 30


class Policy(SettingsSection):
    enforce: bool = True
    stream: Literal["auto", "live", "buffered"] = "auto"
    preamble: NonNegativeFloat = 2
    hold: Annotated[float, BeforeValidator(_reject_boolean), Field(ge=0)] = 8  # It may be inf.
    length: Literal["reject", "allow", "regenerate", "continue"] = "reject"
    allow_length_up_to: NonNegativeInt = 0
    max_tokens_ceiling: PositiveInt = 65536
    max_continuations: NonNegativeInt = 3
    draft: bool = False
    resample: NonNegativeInt = 1
    adaptations: tuple[AdaptationName, ...] = DEFAULT_ADAPTATIONS
    tool_schemas: Literal["strict", "all", "off"] = "strict"
    required_pattern: Annotated[str, AfterValidator(_check_pattern)] = ""
    skip_checks: tuple[SkippableCheck, ...] = ()
    resume: bool = False
    hand_over: tuple[HandoverKind, ...] = ("unknown_tool", "missing_arguments", "empty_after_tool", "suspicion")
    after_error: Literal["abort", "close"] = "abort"
    attempts: PositiveInt | None = None  # This and `deadline` override those of `RetrySettings`.
    deadline: NonNegativeFloat | None = None
    outage_wait: NonNegativeFloat = 0
    queue: Literal["interactive", "batch"] = "interactive"  # How a request waits at the upstream's concurrency limit.
    unusable_status: Annotated[Integer, Field(ge=400, le=499)] = DEFAULT_UNUSABLE_STATUS

    def get_deadline(self, retry_settings: RetrySettings) -> float:
        """The seconds from the start of a request within which an attempt may start."""
        return retry_settings.deadline if self.deadline is None else self.deadline

    def can_rescue(self, params: RequestParams) -> bool:
        """Whether a new attempt may follow reasoning that the client has received."""
        return params.choice_count == 1 and (self.stream == "auto" or self.resume)

    @property
    def is_buffered(self) -> bool:
        return self.stream == "buffered" or (self.stream == "auto" and self.length == "regenerate")
