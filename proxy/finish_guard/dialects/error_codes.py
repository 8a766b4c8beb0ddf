"""Classifies the `code` and `type` values of upstream errors, as the openai and anthropic SDKs define them."""

from enum import Enum, auto


class ErrorClass(Enum):
    TEMPORARY = auto()  # A retry, or another upstream, can succeed.
    PERMANENT = auto()  # The request is invalid, so a retry fails in the same way.
    CONTEXT_OVERFLOW = auto()
    POLICY = auto()  # A safety or usage policy blocked the request, so it is never retried or failed over.


_NAMES_BY_CLASS = {
    ErrorClass.TEMPORARY: (
        # openai
        "server_error",
        "rate_limit_exceeded",
        "vector_store_timeout",
        "failed_to_download_image",
        # anthropic
        "api_error",
        "overloaded_error",
        "rate_limit_error",
        "timeout_error",
        "conflict_error",
        "billing_error",  # Like HTTP 402, it permits a failover to an upstream with another account.
    ),
    ErrorClass.PERMANENT: (
        # openai
        "invalid_prompt",
        "data_residency_mismatch",
        "invalid_image",
        "invalid_image_format",
        "invalid_base64_image",
        "invalid_image_url",
        "invalid_image_mode",
        "image_too_large",
        "image_too_small",
        "image_parse_error",
        "image_file_too_large",
        "image_file_not_found",
        "unsupported_image_media_type",
        "empty_image_file",
        # anthropic
        "invalid_request_error",
        "authentication_error",
        "permission_error",
        "not_found_error",
        "memory_precondition_failed_error",
        "memory_path_conflict_error",
    ),
    ErrorClass.CONTEXT_OVERFLOW: ("context_length_exceeded",),
    ErrorClass.POLICY: (
        "bio_policy",
        "cyber_policy",
        "misalignment_policy_violation",
        "image_content_policy_violation",
    ),
}
ERROR_CLASSES = {name: error_class for error_class, names in _NAMES_BY_CLASS.items() for name in names}
