"""The one classification of errors. It tells the retry policy, the host selector and the client what to do."""

from dataclasses import dataclass
from enum import Enum, auto

RETRYABLE_STATUSES = frozenset({408, 429, 500, 502, 503, 504, 524, 529})


class Retryability(Enum):
    """Whether the proxy may send the request again."""

    NEVER = auto()
    ALWAYS = auto()
    IF_STREAMING = auto()  # A non-streaming attempt that timed out has already used the client's own timeout.
    IF_UNTRIED_HOST = auto()
    RESAMPLE = auto()  # Counted against `policy.resample`.


class HostHealth(Enum):
    """What an error shows about the host that caused it."""

    HEALTHY = auto()
    FAILING = auto()
    UNKNOWN = auto()


class ClientRetry(Enum):
    """Whether the client should send the request again."""

    NEVER = auto()
    ALWAYS = auto()
    IF_OUTPUT_SENT = auto()  # Only the output that the client already had prevented a resample.
    ON_OTHER_REPLICA = auto()


@dataclass(frozen=True, slots=True, eq=False)
class ErrorClass:
    retryability: Retryability
    client_retry: ClientRetry
    host_health: HostHealth = HostHealth.HEALTHY
    allows_failover: bool = False  # The retry waits for its backoff, or goes to the next host.
    excludes_host: bool = False  # The host would reject this request again.


# The host failed, and the same request may succeed later.
TRANSIENT = ErrorClass(Retryability.ALWAYS, ClientRetry.ALWAYS, HostHealth.FAILING, allows_failover=True)
TIMEOUT = ErrorClass(Retryability.IF_STREAMING, ClientRetry.ALWAYS, HostHealth.FAILING, allows_failover=True)
RATE_LIMITED = ErrorClass(Retryability.ALWAYS, ClientRetry.ALWAYS, HostHealth.UNKNOWN, allows_failover=True)

# The host is healthy, and the model's output is not usable.
INVALID_SAMPLE = ErrorClass(Retryability.RESAMPLE, ClientRetry.IF_OUTPUT_SENT)
OVERLAP_MISMATCH = ErrorClass(Retryability.ALWAYS, ClientRetry.ALWAYS)

# The host rejects this request or its key.
REJECTED_REQUEST = ErrorClass(Retryability.NEVER, ClientRetry.NEVER, HostHealth.UNKNOWN, excludes_host=True)
REJECTED_BY_FALLBACK = ErrorClass(
    Retryability.ALWAYS, ClientRetry.ALWAYS, HostHealth.UNKNOWN, allows_failover=True, excludes_host=True
)
OUT_OF_QUOTA = ErrorClass(
    Retryability.IF_UNTRIED_HOST, ClientRetry.NEVER, HostHealth.UNKNOWN, allows_failover=True, excludes_host=True
)
RETRY_FORBIDDEN = ErrorClass(
    Retryability.IF_UNTRIED_HOST, ClientRetry.NEVER, HostHealth.FAILING, allows_failover=True, excludes_host=True
)

# No further attempt can help.
PROXY_UNAVAILABLE = ErrorClass(Retryability.NEVER, ClientRetry.ON_OTHER_REPLICA)
PERMANENT = ErrorClass(Retryability.NEVER, ClientRetry.NEVER)

# These causes override the class of their error code.
CLASS_BY_CAUSE: dict[str | None, ErrorClass] = {
    "started_over": INVALID_SAMPLE,  # The text so far cannot be trusted, so it must not be continued.
    "inconsistent": INVALID_SAMPLE,
    "misfit": OVERLAP_MISMATCH,
}


def classify_status(status: int, *, is_relayed: bool = True) -> ErrorClass:
    """For an HTTP error from a host. A fallback's 4xx is not relayed, because it concerns the proxy's own settings."""
    if not is_relayed:
        return REJECTED_BY_FALLBACK
    if status == 402:
        return OUT_OF_QUOTA
    if status not in RETRYABLE_STATUSES:
        return REJECTED_REQUEST if status < 500 else PERMANENT
    return RATE_LIMITED if status == 429 else TRANSIENT
