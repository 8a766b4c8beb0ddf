"""Counts requests and tokens. Every key starts with an app and an error, so the counts can be grouped by either."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from finish_guard.models.records import SUCCESS_VERDICTS, AttemptRecord, RequestRecord, TokenKind
from finish_guard.observability.cardinality import CardinalityLimiter
from finish_guard.observability.prices import ModelNames, get_billed_models, split_tokens_by_kind
from finish_guard.observability.summary.outcomes import (
    CLEAN_OUTCOMES,
    LOST_OUTCOMES,
    MONITOR_ONLY_OUTCOMES,
    NO_ERROR,
    TRUNCATED_CODE,
    ErrorKey,
    Outcome,
    get_attempt_error_key,
    get_outcome,
    get_request_error_key,
)
from finish_guard.retry.profile_hint import suggest_profile

UNNAMED_APP = "(unnamed)"
OTHER_APPS = "(others)"
MAX_TOKENS_ERROR_KEYS = frozenset(
    ErrorKey(TRUNCATED_CODE, cause) for cause in ("max_tokens", "default_cap", "reasoning")
)
MAX_PROFILE_LISTS = 100
# A truncated completion does not show the length that it needed, and unused tokens are not billed. So the suggested
# limits are generous. The last is DeepSeek's maximum.
_SUGGESTED_TOKEN_LIMITS = (65536, 131072, 393216)

# The last two categories are for unusable completions that `enforce = false` delivered.
TokenCategory = Literal["used", "wasted", "would_retry", "monitored"]
QueueMeasure = Literal["requests", "queue_milliseconds", "total_milliseconds", "rate_limits"]


class LossContext(NamedTuple):
    """The facts that decide which profile or setting could have saved a lost request."""

    dialect: str | None
    profiles: tuple[str, ...]
    is_enforced: bool
    stop_reason: str | None
    suggested_profile: str | None


class CountKey(NamedTuple):
    """Everything that is retained about a request, apart from its tokens."""

    app: str
    error_key: ErrorKey
    outcome: Outcome
    is_resend: bool = False  # The client's SDK sent the request again after an error.
    would_retry: bool = False  # With `enforce = true`, the proxy would have made a further attempt.
    suggested_max_tokens: int = 0  # Set if the request's token limit truncated an attempt.
    loss_context: LossContext | None = None


class LabelLimiter:
    """Bounds the number of distinct apps, models and profile lists in the counts, because clients choose them."""

    def __init__(self, max_apps: int, max_models: int) -> None:
        self._apps = CardinalityLimiter[str](max_apps)
        self._models = CardinalityLimiter[ModelNames](max_models)
        self._profile_lists = CardinalityLimiter[tuple[str, ...]](MAX_PROFILE_LISTS)

    def get_app_label(self, name: str | None) -> str:
        if not name:
            return UNNAMED_APP
        return name if self._apps.admit(name) else OTHER_APPS

    def get_model_labels(self, names: ModelNames) -> ModelNames:
        return names if self._models.admit(names) else ()

    def get_profile_labels(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return names if self._profile_lists.admit(names) else ()

    def retain_labels(self, counts: RequestCounts) -> None:
        """Frees the capacity of the labels that `counts` does not use."""
        self._apps.retain(key.app for key in counts.requests)
        self._models.retain(models for _, _, _, models, _ in counts.tokens)
        self._profile_lists.retain(key.loss_context.profiles for key in counts.requests if key.loss_context)


def _create_counter() -> dict[Any, int]:
    return defaultdict(int)  # An increment takes half the time that it takes in a `Counter`.


@dataclass(slots=True)
class RequestCounts:
    requests: dict[CountKey, int] = field(default_factory=_create_counter)
    # This includes the errors of attempts that a further attempt recovered from.
    errors: dict[tuple[str, ErrorKey], int] = field(default_factory=_create_counter)
    # The key has the error of the previous attempt, the step, and whether the attempt succeeded.
    further_attempts: dict[tuple[str, ErrorKey, str, bool], int] = field(default_factory=_create_counter)
    tokens: dict[tuple[str, ErrorKey, TokenCategory, ModelNames, TokenKind], int] = field(
        default_factory=_create_counter
    )
    queueing: dict[tuple[str, ErrorKey, QueueMeasure], int] = field(default_factory=_create_counter)
    adaptations: dict[tuple[str, ErrorKey, str], int] = field(default_factory=_create_counter)

    def record_request(self, request: RequestRecord, labels: LabelLimiter) -> CountKey:
        app = labels.get_app_label(request.client)
        outcome = get_outcome(request)
        if outcome in CLEAN_OUTCOMES:  # This is the fast path for nearly every request.
            key = _get_clean_key(app, outcome, request.client_retry_count > 0)
            for attempt in request.attempts:
                models = labels.get_model_labels(get_billed_models(request, attempt))
                for kind, token_count in split_tokens_by_kind(attempt.token_usage):
                    if token_count:
                        self.tokens[app, NO_ERROR, "used", models, kind] += token_count
        else:
            key = _build_key(request, app, outcome, labels)
            attempt_errors = [get_attempt_error_key(request, attempt) for attempt in request.attempts]
            self._record_errors(request, key, attempt_errors)
            self._record_tokens(request, key, attempt_errors, labels)
        self.requests[key] += 1
        if request.queue_seconds or request.rate_limit_count:
            self._record_queueing(request, app)
        for name in request.adaptations:
            self.adaptations[app, NO_ERROR, name] += 1
        return key

    def count_by_outcome(self, app: str | None = None) -> Counter[Outcome]:
        outcomes = Counter[Outcome]()
        for key, count in self.requests.items():
            if not app or key.app == app:
                outcomes[key.outcome] += count
        return outcomes

    def iter_keys(self, outcomes: Iterable[Outcome]) -> Iterator[CountKey]:
        return (key for key in self.requests if key.outcome in outcomes)

    def count_requests(self, outcomes: Iterable[Outcome]) -> int:
        return sum(self.requests[key] for key in self.iter_keys(outcomes))

    def group_by_app(self) -> dict[str, RequestCounts]:
        return self._group_by(0)

    def group_by_error(self) -> dict[ErrorKey, RequestCounts]:
        groups = self._group_by(1)
        groups.pop(NO_ERROR, None)
        return groups

    def merge_counts(self, other: RequestCounts, multiplier: int = 1) -> None:
        """A `multiplier` of -1 subtracts counts that were merged earlier."""
        for counter, other_counter in zip(self._get_counters(), other._get_counters(), strict=True):
            for key, count in other_counter.items():
                counter[key] += count * multiplier
                if not counter[key]:
                    del counter[key]

    def _record_errors(self, request: RequestRecord, key: CountKey, attempt_errors: list[ErrorKey]) -> None:
        for error_key in attempt_errors:
            if error_key != NO_ERROR:
                self.errors[key.app, error_key] += 1
        if key.error_key != NO_ERROR and key.error_key not in attempt_errors:  # It happened outside any attempt.
            self.errors[key.app, key.error_key] += 1
        for previous_error, attempt in zip(attempt_errors, request.attempts[1:], strict=False):
            is_success = request.get_attempt_verdict(attempt) in SUCCESS_VERDICTS
            self.further_attempts[key.app, previous_error, attempt.step, is_success] += 1

    def _record_tokens(
        self, request: RequestRecord, key: CountKey, attempt_errors: list[ErrorKey], labels: LabelLimiter
    ) -> None:
        """Attributes each token to an error. A prompt that was sent again belongs to the previous attempt's error."""
        delivered_category = _get_delivered_category(key)
        previous_error = NO_ERROR
        for attempt, attempt_error in zip(request.attempts, attempt_errors, strict=True):
            models = labels.get_model_labels(get_billed_models(request, attempt))
            for kind, token_count in split_tokens_by_kind(attempt.token_usage):
                if not token_count:
                    continue
                fate = request.get_token_fate(attempt, kind)
                category: TokenCategory = "wasted" if fate in ("discarded", "resent") else delivered_category
                error_key = previous_error if fate == "resent" else attempt_error
                if error_key == NO_ERROR:
                    error_key = key.error_key
                self.tokens[key.app, error_key, category, models, kind] += token_count
            previous_error = attempt_error

    def _record_queueing(self, request: RequestRecord, app: str) -> None:
        measures: dict[QueueMeasure, int] = {
            "requests": 1,
            "queue_milliseconds": round(request.queue_seconds * 1000),
            "total_milliseconds": round(request.seconds * 1000),
            "rate_limits": request.rate_limit_count,
        }
        for measure, value in measures.items():
            self.queueing[app, NO_ERROR, measure] += value

    def _group_by(self, key_index: int) -> dict[Any, RequestCounts]:
        groups = defaultdict[Any, RequestCounts](RequestCounts)
        for counter_index, counter in enumerate(self._get_counters()):
            for key, count in counter.items():
                groups[key[key_index]]._get_counters()[counter_index][key] = count
        return groups

    def _get_counters(self) -> tuple[dict[Any, int], ...]:
        return self.requests, self.errors, self.further_attempts, self.tokens, self.queueing, self.adaptations


@lru_cache(maxsize=1024)
def _get_clean_key(app: str, outcome: Outcome, is_resend: bool) -> CountKey:
    return CountKey(app, NO_ERROR, outcome, is_resend)


def _build_key(request: RequestRecord, app: str, outcome: Outcome, labels: LabelLimiter) -> CountKey:
    error_key = get_request_error_key(request, outcome)
    return CountKey(
        app,
        error_key,
        outcome,
        is_resend=request.client_retry_count > 0,
        would_retry=request.would_have == "tried_again",
        suggested_max_tokens=_suggest_max_tokens(request) if error_key in MAX_TOKENS_ERROR_KEYS else 0,
        loss_context=_build_loss_context(request, error_key, labels) if outcome in LOST_OUTCOMES else None,
    )


def _build_loss_context(request: RequestRecord, error_key: ErrorKey, labels: LabelLimiter) -> LossContext:
    suggested_profile = suggest_profile(
        error_key.code,
        error_key.detail,
        request.gave_up,
        stream=request.stream,
        tools=request.tools,
        profiles=request.profiles,
    )
    profiles = labels.get_profile_labels(tuple(request.profiles))
    return LossContext(request.dialect, profiles, request.enforced, request.gave_up, suggested_profile)


def _get_delivered_category(key: CountKey) -> TokenCategory:
    if key.would_retry:
        return "would_retry"
    return "monitored" if key.outcome in MONITOR_ONLY_OUTCOMES else "used"


def _suggest_max_tokens(request: RequestRecord) -> int:
    """Returns a limit of at least twice the longest completion if there is one, and otherwise the highest limit."""

    def count_output(attempt: AttemptRecord) -> int:
        return attempt.token_usage.completion or 0

    kept_attempts = (attempt for attempt in request.attempts if request.get_token_fate(attempt) != "discarded")
    longest_tokens = max(sum(map(count_output, kept_attempts)), *map(count_output, request.attempts))
    if longest_tokens >= _SUGGESTED_TOKEN_LIMITS[-1]:
        return 0
    sufficient_limits = (limit for limit in _SUGGESTED_TOKEN_LIMITS if limit >= 2 * longest_tokens)
    return next(sufficient_limits, _SUGGESTED_TOKEN_LIMITS[-1])
