"""For `enforce = false`: one attempt, relayed whatever its verdict. The record says what enforcing would do."""

from dataclasses import replace
from functools import partial
from time import monotonic

from finish_guard.forwarding.attempt import Attempt, AttemptOptions
from finish_guard.forwarding.context import RequestContext
from finish_guard.forwarding.delivery import deliver_result
from finish_guard.models.errors import ProxyError
from finish_guard.models.records import get_verdict_name
from finish_guard.retry.handover import Handover
from finish_guard.retry.policy import RetryContext, RetryDecision, decide_retry
from finish_guard.retry.result import AttemptResult
from finish_guard.retry.state import RetryState
from finish_guard.upstream.host import UpstreamHost
from finish_guard.validation.schemas.scheduler import SchemaScheduler


async def monitor_completion(context: RequestContext, host: UpstreamHost, schemas: SchemaScheduler) -> None:
    record = context.request.record
    result = await Attempt(context, host, AttemptOptions(), schemas).run()
    verdict_name = get_verdict_name(result.verdict)
    record.verdict = verdict_name
    if result.error:
        await _record_enforced_outcome(context, result, schemas)
        if not result.is_body_complete:  # The response failed for the proxy, so it fails for the client.
            record.gave_up = "not_enforced"
            raise ProxyError.from_detail(replace(result.error, fails_direct_request=result.fails_direct_request))
    record.is_relayed = True
    await deliver_result(context, result, verdict_name)


async def _record_enforced_outcome(context: RequestContext, result: AttemptResult, schemas: SchemaScheduler) -> None:
    record = context.request.record
    decision = decide_retry(result, RetryState(), RetryContext(), context.policy, context.request.settings.retry)
    if isinstance(decision, RetryDecision):
        record.would_have = "tried_again"
        record.would_step = decision.state.steps[-1]
        return
    handover = Handover(context.policy, partial(schemas.find_first_violation, request_id=record.request_id))
    await handover.add_result(result, RetryState(), monotonic())
    record.would_have = "handed_over" if handover.candidate else "refused"
