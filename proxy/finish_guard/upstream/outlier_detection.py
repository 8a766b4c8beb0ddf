"""Ejects a host that keeps failing, so that later requests go to a fallback without waiting for it."""


class OutlierDetector:
    def __init__(self, skip_after: int, skip_for: float) -> None:
        """A host is ejected for `skip_for` seconds after `skip_after` consecutive requests have failed on it."""
        self._skip_after = skip_after
        self._skip_for = skip_for
        self._consecutive_failures = 0
        self._ejected_until = 0.0

    def is_ejected(self, now: float) -> bool:
        return self._consecutive_failures >= self._skip_after and now < self._ejected_until

    def start_probe(self, now: float) -> None:
        """The first request after an ejection is the probe. The host stays ejected for others until that succeeds."""
        if now >= self._ejected_until:
            self._ejected_until = now + self._skip_for

    def record_success(self) -> None:
        self._consecutive_failures = 0

    def record_failure(self, now: float) -> None:
        self._consecutive_failures += 1
        self._ejected_until = now + self._skip_for
