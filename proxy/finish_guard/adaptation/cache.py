"""Caches the adaptations that each host requires, so that later requests avoid a rejection and a resend."""

from collections.abc import Iterable
from typing import NamedTuple

from finish_guard.models.adaptations import AdaptationName

TTL_SECONDS = 600
MAX_ENTRY_COUNT = 1024


class CacheKey(NamedTuple):
    dialect_name: str
    model: str


class AdaptationCache:
    """Using an entry does not renew it, so a host that starts to accept a feature is noticed within `TTL_SECONDS`."""

    def __init__(self) -> None:
        # A client chooses the length of the model's name, so only the hash of a key is kept.
        self._expiry_times: dict[int, dict[AdaptationName, float]] = {}

    def get_names(self, key: CacheKey, now: float) -> set[AdaptationName]:
        expiry_times = self._expiry_times.get(hash(key), {})
        return {name for name, expires_at in expiry_times.items() if now < expires_at}

    def add_names(self, key: CacheKey, names: Iterable[AdaptationName], now: float) -> None:
        expiry_times = self._expiry_times.pop(hash(key), {})
        self._expiry_times[hash(key)] = expiry_times | dict.fromkeys(names, now + TTL_SECONDS)
        if len(self._expiry_times) > MAX_ENTRY_COUNT:
            del self._expiry_times[next(iter(self._expiry_times))]
