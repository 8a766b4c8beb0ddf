"""Reads what the body of a 429 says about its cause."""

import re

_MAX_MESSAGE_CHARS = 2000
_STATED_LIMIT = re.compile(r"concurrency limit(?: of| is|:) ([0-9]{1,9})\b", re.IGNORECASE)
_QUOTA_CODES = ("insufficient_quota", "billing_hard_limit_reached", "exceeded_current_quota_error")
# "Request too large" means that this one request exceeds the quota of tokens per minute.
_QUOTA_MESSAGE = re.compile(r"insufficient (?:balance|credit|quota)|per[ -]day|request too large", re.IGNORECASE)


def parse_stated_limit(message: str) -> int | None:
    match = _STATED_LIMIT.search(message[:_MAX_MESSAGE_CHARS])
    return int(match[1]) if match else None


def mentions_low_balance(message: str) -> bool:
    return "remaining balance" in message


def is_quota_exhausted(error_body: object) -> bool:
    """Whether the parsed body of a 429 names a cause that waiting in a queue does not remove."""
    if not isinstance(error_body, dict):
        return False
    error = error_body.get("error", error_body)
    if not isinstance(error, dict):
        error = {"message": error}
    if error.get("code") in _QUOTA_CODES or error.get("type") in _QUOTA_CODES:
        return True
    message = error.get("message")
    return isinstance(message, str) and _QUOTA_MESSAGE.search(message[:_MAX_MESSAGE_CHARS]) is not None
