"""Turns an error into the status, the headers and the message that a client gets."""

from dataclasses import replace

from finish_guard.dialects.errors import ClientAction, ClientError, get_client_action
from finish_guard.forwarding.downstream import Downstream
from finish_guard.forwarding.guard_headers import build_guard_headers
from finish_guard.models.error_classes import ClientRetry
from finish_guard.models.errors import ErrorDetail, UpstreamErrorResponse
from finish_guard.models.headers import Headers
from finish_guard.models.records import RequestRecord
from finish_guard.settings import Settings
from finish_guard.settings.policy import DEFAULT_UNUSABLE_STATUS, Policy


async def send_error(
    downstream: Downstream, error: ErrorDetail, record: RequestRecord, policy: Policy, settings: Settings
) -> bool:
    """Returns True if the caller must abort the connection after the client has read the error."""
    action = get_client_action(error)
    client_error = ClientError(error.to_error_object(record.request_id, len(record.attempts)), action)
    if error.http_error:
        headers = error.http_error.headers + build_guard_headers(record, "unchecked")
        response = replace(error.http_error, headers=headers)
    else:
        headers = [(b"content-type", b"application/json"), *build_guard_headers(record, error.code)]
        response = UpstreamErrorResponse(
            _select_status(error, action, policy, settings),
            headers + _build_retry_headers(error),
            downstream.dialect.build_error_body(client_error),
            retry_after=None,
        )
    return await downstream.send_error(response, client_error, close_cleanly=policy.after_error == "close")


def _select_status(error: ErrorDetail, action: ClientAction, policy: Policy, settings: Settings) -> int:
    if error.code in settings.statuses:
        return settings.statuses[error.code]
    if action is ClientAction.COMPACT_CONTEXT:
        return 400
    return policy.unusable_status if error.spec.status == DEFAULT_UNUSABLE_STATUS else error.spec.status


def _build_retry_headers(error: ErrorDetail) -> Headers:
    """A client keeps its own retries wherever a direct request would have given it a reason to use them."""
    client_retry = error.error_class.client_retry
    if client_retry is ClientRetry.ON_OTHER_REPLICA:
        return [(b"retry-after", b"1")]
    if client_retry is ClientRetry.ALWAYS and error.fails_direct_request:
        return []
    return [(b"x-should-retry", b"false")]
