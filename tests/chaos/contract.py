"""The guarantees that the manual states for each profile. The oracle reads them here, and never from the proxy."""

import math
from dataclasses import dataclass, replace

PREAMBLE_SECONDS = 0.5
HOLD_SECONDS = 0.4
RECOVERY_LIMIT_TOKENS = 131_072  # The token limit after a truncation, unless `max_tokens_ceiling` is lower.
MIN_CORRECTION_SECONDS = 8  # The minimum timeout of a correction while a handover candidate exists.
MAX_STREAM_HEADERS_SECONDS = 50
MAX_JSON_HEADERS_SECONDS = 280
MAX_STREAM_SILENCE_SECONDS = 4  # While the upstream sends bytes, for a client that announces no timeout.
ANNOUNCED_TIMEOUT_FRACTION = 0.8  # A client that announces a timeout gets a byte within this fraction of it.

_DEFAULT_HAND_OVER = frozenset({"unknown_tool", "missing_arguments", "empty_after_tool", "suspicion"})


@dataclass(frozen=True)
class ProfileContract:
    stream: str = "auto"
    preamble: float = PREAMBLE_SECONDS
    length: str = "reject"
    resume: bool = False
    hand_over: frozenset[str] = _DEFAULT_HAND_OVER
    max_probe_tokens: int = 0  # A truncation is allowed if `max_tokens` is at most this value.
    attempts: int = 3
    max_tokens_ceiling: int = 65_536
    # These two are the billing bound, for a `max_tokens` of up to 8,192.
    max_output_requests: int = 3
    max_billed_tokens: int = 24_576
    closes_after_error: bool = False  # The response ends normally after an error event, and is not aborted.
    queue: str = "interactive"

    @property
    def can_recover_truncation(self):
        return self.length in ("regenerate", "continue")

    @property
    def is_buffered(self):
        return self.stream == "buffered" or (self.stream == "auto" and self.length == "regenerate")

    @property
    def buffer_seconds(self):
        """How long a tool call or a JSON completion is buffered."""
        if self.stream == "live":
            return 0
        return math.inf if self.is_buffered or self.can_recover_truncation else HOLD_SECONDS


def _build_billing_bound(max_output_requests, max_billed_tokens):
    return {"max_output_requests": max_output_requests, "max_billed_tokens": max_billed_tokens}


_RECOVERY_FIELDS = {
    "length": "continue",
    "resume": True,
    "max_probe_tokens": 16,
    "max_tokens_ceiling": 393_216,
    **_build_billing_bound(9, 2_228_224),
}
_FIELDS_BY_PROFILE = {
    "live": {"stream": "live"},
    "buffered": {"stream": "buffered"},
    "resume": {"resume": True, **_build_billing_bound(7, 57_344)},
    "continue": {"length": "continue", **_build_billing_bound(8, 335_872)},
    "regenerate": {"length": "regenerate", **_build_billing_bound(4, 204_800)},
    "allow-length": {"length": "allow"},
    "agent": {**_RECOVERY_FIELDS, "hand_over": _DEFAULT_HAND_OVER | {"bad_arguments"}},
    "chat": {**_RECOVERY_FIELDS, "preamble": 0, "closes_after_error": True},
    "batch": {
        **_RECOVERY_FIELDS,
        "stream": "buffered",
        "attempts": 8,
        "queue": "batch",
        **_build_billing_bound(111, 4_194_304),
    },
    # The run's settings file defines these two.
    "strict": {"hand_over": frozenset()},
    "brief": {},
}


def build_contract(profiles):
    contract = ProfileContract()
    for name in profiles:
        contract = replace(contract, **_FIELDS_BY_PROFILE[name])
    return contract
