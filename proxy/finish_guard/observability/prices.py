"""Computes the cost of tokens from the `[prices]` settings."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from finish_guard.models.completion import TokenUsage
from finish_guard.models.records import AttemptRecord, RequestRecord, TokenKind
from finish_guard.settings.model import Price

ModelNames = tuple[str | None, ...]  # The keys under which a price is looked up, in order.
Prices = Mapping[str, Price]

_TOKENS_PER_PRICE_UNIT = 1_000_000


class Cost(NamedTuple):
    tokens: int = 0
    money: float = 0  # In the currency of the prices.
    unpriced_tokens: int = 0  # The part of `tokens` whose model has no price, and which `money` therefore omits.

    @property
    def is_priced(self) -> bool:
        return self.unpriced_tokens < self.tokens

    def scale(self, factor: float) -> Cost:
        return Cost(round(self.tokens * factor), self.money * factor, round(self.unpriced_tokens * factor))


def split_tokens_by_kind(usage: TokenUsage) -> tuple[tuple[TokenKind, int], ...]:
    """Returns disjoint counts. None is negative, even if the upstream reports a subtotal that exceeds its total."""
    prompt_tokens = usage.prompt or 0
    completion_tokens = usage.completion or 0
    cached_tokens = usage.cache_hit or 0
    reasoning_tokens = usage.reasoning or 0
    if cached_tokens > prompt_tokens or reasoning_tokens > completion_tokens:
        cached_tokens = min(cached_tokens, prompt_tokens)
        reasoning_tokens = min(reasoning_tokens, completion_tokens)
    return (
        ("cache_hit", cached_tokens),
        ("cache_miss", prompt_tokens - cached_tokens),
        ("reasoning", reasoning_tokens),
        ("output", completion_tokens - reasoning_tokens),
    )


def get_billed_models(request: RequestRecord, attempt: AttemptRecord) -> ModelNames:
    """The response's model is billed. The requested model is a second choice, except on a fallback, which maps it."""
    if attempt.upstream == "primary":
        return attempt.response_model, request.model
    return attempt.response_model, None


def compute_cost(token_counts: Iterable[tuple[ModelNames, TokenKind, int]], prices: Prices) -> Cost:
    return sum_costs(_compute_kind_cost(models, kind, count, prices) for models, kind, count in token_counts)


def sum_costs(costs: Iterable[Cost]) -> Cost:
    tokens, money, unpriced_tokens = map(sum, zip(Cost(), *costs, strict=True))
    return Cost(tokens, money, unpriced_tokens)


def _compute_kind_cost(models: ModelNames, kind: TokenKind, token_count: int, prices: Prices) -> Cost:
    price = next((prices[model] for model in models if model and model in prices), None)
    if price is None:
        return Cost(token_count, unpriced_tokens=token_count)
    unit_price = getattr(price, kind)
    if unit_price is None:  # `reasoning` is optional.
        unit_price = price.output
    return Cost(token_count, token_count * unit_price / _TOKENS_PER_PRICE_UNIT)
