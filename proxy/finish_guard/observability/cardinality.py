"""Bounds the number of distinct label values, which clients and upstreams choose."""

from collections.abc import Hashable, Iterable


class CardinalityLimiter[T: Hashable]:
    """Admits the first `max_size` distinct values."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._values: set[T] = set()

    def __contains__(self, value: T) -> bool:
        return value in self._values

    def admit(self, value: T) -> bool:
        """Returns True if `value` was admitted earlier, or if there is capacity for it now."""
        if value in self._values:
            return True
        if len(self._values) >= self._max_size:
            return False
        self._values.add(value)
        return True

    def retain(self, values: Iterable[T]) -> None:
        """Frees the capacity of every admitted value that is not in `values`."""
        self._values.intersection_update(values)
