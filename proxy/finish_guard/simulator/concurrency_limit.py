"""DeepSeek's limit on concurrent requests, counted for each API key and model."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from finish_guard.simulator.mock_response import MockResponse, mock_http_error, mock_raw_response
from finish_guard.simulator.recorded_request import RecordedRequest

CONTROL_PATH = "/simulator/concurrency-limit"


@dataclass
class ConcurrencyLimit:
    limit: int | None = None
    is_stated: bool = True  # The message of a 429 states the limit, as DeepSeek's does.
    rejection_count: int = 0
    _in_flight: Counter[tuple[str | None, str]] = field(default_factory=Counter)

    @property
    def in_flight(self) -> int:
        return self._in_flight.total()

    @contextmanager
    def admit_request(self, request: RecordedRequest) -> Iterator[MockResponse | None]:
        """Counts the request until the block ends. Yields the response that replaces its own, if there is one."""
        if request.method == "PUT" and request.path == CONTROL_PATH:
            yield self._update_limit(request.body)
            return
        key = _get_counter_key(request)
        if key is None:
            yield None
        elif self.limit is not None and self._in_flight[key] >= self.limit:
            self.rejection_count += 1
            yield mock_http_error(429, self._format_message(self._in_flight[key] + 1))
        else:
            self._in_flight[key] += 1
            try:
                yield None
            finally:
                self._in_flight[key] -= 1
                if not self._in_flight[key]:
                    del self._in_flight[key]

    def _update_limit(self, body: bytes) -> MockResponse:
        if not re.fullmatch(rb"[0-9]{1,9}|null", body.strip()):
            return mock_http_error(400, "The body must be a non-negative integer, or null for no limit.")
        self.limit = None if b"null" in body else int(body)
        return mock_raw_response(body)

    def _format_message(self, concurrency: int) -> str:
        if not self.is_stated:
            return "Too many requests."
        return (
            f"Too many requests. Your current concurrency is {concurrency}, "
            f"which exceeds your concurrency limit of {self.limit} based on your remaining balance."
        )


def _get_counter_key(request: RecordedRequest) -> tuple[str | None, str] | None:
    """Returns the API key and the model, or None if `request` is not a valid completion request."""
    if request.dialect is None:
        return None
    try:
        model = str(request.json.get("model"))
    except ValueError, RecursionError:
        return None
    bearer_token = request.headers.get("authorization", "").removeprefix("Bearer ")
    return bearer_token or request.headers.get("x-api-key"), model
