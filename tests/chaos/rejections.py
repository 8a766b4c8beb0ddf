"""Rejects a request before generation: with a 400 for a feature that DeepSeek lacks, or with a 429."""

from dataclasses import dataclass

from finish_guard.simulator import mock_http_error, request_validation
from finish_guard.simulator.mock_response import MockResponse

REJECTION_NAMES = ("unsupported_feature", "concurrency_limit", "retry_after", "retry_after_ms")
RETRY_AFTER_MS_SECONDS = 0.05
# A proxy that prefers `retry-after` stops at once, because the delay exceeds its deadline.
RETRY_AFTER_MS_HEADERS = {"retry-after-ms": f"{RETRY_AFTER_MS_SECONDS * 1000:g}", "retry-after": "7200"}

_MAX_CONCURRENCY = 2  # For each shared account at the primary, and for all of them together at the fallback.
_RETRY_AFTER_RATE = 0.015


@dataclass(frozen=True)
class Rejection:
    name: str
    response: MockResponse
    retry_after: float = 0


def find_validation_error(server_name, upstream_request):
    """The primary validates a request as DeepSeek does, and the fallback also accepts OpenAI's features."""
    return request_validation.validate_request(upstream_request, accepts_openai_features=server_name == "fallback")


def select_rejection(request, server_name, validation_error, in_flight):
    """`in_flight` counts the other active requests under the same concurrency limit. Returns None to accept."""
    if validation_error:
        return Rejection("unsupported_feature", mock_http_error(400, validation_error))
    if request.shares_account and in_flight >= _MAX_CONCURRENCY:
        message = "Too many requests."
        if server_name == "primary":
            message += f" Your current concurrency exceeds your concurrency limit of {_MAX_CONCURRENCY}."
        return Rejection("concurrency_limit", mock_http_error(429, message))

    # A 429 delays each request with the same key and model, and the oracle expects that only on a shared account.
    # The fallback has one key for all requests, so it sends no 429 for the other models.
    rng = request.upstream_rng
    if rng.random() >= _RETRY_AFTER_RATE or not (server_name == "primary" or request.shares_account):
        return None
    if rng.random() < 0.6 or request.shares_account:
        response = mock_http_error(429, "Too many requests.", headers=RETRY_AFTER_MS_HEADERS)
        return Rejection("retry_after_ms", response, RETRY_AFTER_MS_SECONDS)
    return Rejection("retry_after", mock_http_error(429, "Too many requests.", headers={"retry-after": "1"}), 1)
