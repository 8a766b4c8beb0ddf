"""Summarizes the command's requests: the lost ones and their causes, the recommended changes, and the cost."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from finish_guard.cli.findings import render_adaptations, render_finding
from finish_guard.cli.terminal import format_labelled_lines
from finish_guard.models.records import CLIENT_LEFT, AttemptRecord, RequestRecord
from finish_guard.observability.summary.advice import Advisor
from finish_guard.observability.summary.counts import LabelLimiter, RequestCounts
from finish_guard.observability.summary.descriptions import PRICE_NOTE, describe_error
from finish_guard.observability.summary.formatting import (
    format_cost_percent,
    format_count,
    format_error_key,
    format_quantity,
    format_usage,
)
from finish_guard.observability.summary.outcomes import (
    FAILURE_OUTCOMES,
    MONITOR_ONLY_OUTCOMES,
    ErrorKey,
    Outcome,
    get_outcome,
)
from finish_guard.observability.summary.usage_report import UsageReport
from finish_guard.settings import Settings

MAX_LISTED_REQUEST_IDS = 100  # For each error and label.
MAX_PENDING_BODY_HASHES = 10_000  # Of lost requests that the command may still resend.
MAX_MODELS = 100
_LABEL_BY_OUTCOME: dict[Outcome, str] = {
    "refused": "rejected",
    "failed": "failed",
    "abandoned": "abandoned",
    **dict.fromkeys(MONITOR_ONLY_OUTCOMES, "unguarded"),
}
_MISSING_KEY_HINT = (
    "If it failed for lack of an API key, name the variable that it reads, as in --key-env OPENAI_API_KEY or"
    " --key-env ANTHROPIC_API_KEY. It must also read OPENAI_BASE_URL or ANTHROPIC_BASE_URL, or it will send its"
    " prompts to that vendor."
)


class _ActiveRequest(NamedTuple):
    body_hash: int
    previous_record: RequestRecord | None  # The lost request that this one resends.


class RunSummarySink:
    """Counts a request that the command resends only once, with all its attempts. A resend has the same body."""

    def __init__(self, settings: Settings) -> None:
        self._prices = settings.prices
        self._advisor = Advisor(settings, base_url=None)
        self._counts = RequestCounts()
        self._labels = LabelLimiter(max_apps=0, max_models=MAX_MODELS)
        self._request_ids = defaultdict[tuple[ErrorKey, str], list[str]](list)  # By error and label.
        self._resend_count = 0
        self._active_requests: dict[int, _ActiveRequest] = {}  # By the `id` of the record.
        self._lost_requests: dict[int, list[RequestRecord]] = {}  # By body hash.

    def on_request_start(self, request: RequestRecord, body: bytes, headers: Mapping[bytes, bytes]) -> None:
        body_hash = hash(body)
        is_new = headers.get(b"x-stainless-retry-count") == b"0"  # The OpenAI and Anthropic SDKs send this header.
        previous_record = None
        if not is_new and self._lost_requests.get(body_hash):
            previous_record = self._lost_requests[body_hash].pop()
        self._active_requests[id(request)] = _ActiveRequest(body_hash, previous_record)

    def on_attempt_end(self, request: RequestRecord, attempt: AttemptRecord) -> None:
        """Whether an attempt's tokens were wasted is known only when its request ends."""

    def on_request_end(self, request: RequestRecord) -> None:
        if not request.dialect:  # This is a request for the list of models, or an agent's connection test.
            return
        active_request = self._active_requests.pop(id(request), None)
        request = replace(request, client_retry_count=0)  # Resends are merged here, so the report must not merge them.
        if request.verdict == "shutting_down":  # The command exited before the response.
            request.verdict = CLIENT_LEFT
        if active_request and active_request.previous_record:
            self._resend_count += 1
            _merge_previous_record(request, active_request.previous_record)
        if active_request is None or get_outcome(request) not in FAILURE_OUTCOMES:
            self._record_request(request)
            return
        self._lost_requests.setdefault(active_request.body_hash, []).append(request)
        if len(self._lost_requests) > MAX_PENDING_BODY_HASHES:
            self._flush_lost_requests(next(iter(self._lost_requests)))

    def render_lines(self, command_failed: bool) -> Iterator[str]:
        for body_hash in list(self._lost_requests):
            self._flush_lost_requests(body_hash)
        report = UsageReport(self._counts, self._prices)
        if not report.request_count:
            yield "finish-guard: the command asked for no answer through the proxy"
            if command_failed:
                yield from format_labelled_lines("hint", _MISSING_KEY_HINT)
            return
        suffix = "" if report.errors else ", nothing caught"
        yield f"finish-guard: {format_quantity(report.request_count, 'request')}{suffix}"
        for label, text in self._iter_totals(report):
            yield from format_labelled_lines(label, text)
        yield from render_adaptations(report)
        for finding in self._advisor.build_findings(report):
            # The lost requests are listed by error below, with the advice for any waste that they caused.
            if finding.kind == "queueing" or (finding.kind == "waste" and report.outcomes["recovered"]):
                yield from render_finding(finding.title.lower(), finding)
        for error_key, error_report in report.errors.items():
            yield from self._render_error(error_key, error_report)

    def _iter_totals(self, report: UsageReport) -> Iterator[tuple[str, str]]:
        caught_errors = [
            f"{format_count(error_report.error_count)} × {format_error_key(error_key)}"
            for error_key, error_report in report.errors.items()
            if error_key.code != CLIENT_LEFT
        ]
        if caught_errors:
            yield "caught", ", ".join(caught_errors)
        if report.outcomes["recovered"]:
            yield "recovered", format_quantity(report.outcomes["recovered"], "request")
        if self._resend_count:
            yield "resent", f"{format_quantity(self._resend_count, 'time')}, by the command itself"
        if report.outcomes["allowed"]:
            yield "allowed", f"{format_quantity(report.outcomes['allowed'], 'completion')} that failed a check"
        if report.spent.tokens:
            yield "spent", format_usage(report.spent)
        if report.wasted.tokens:
            yield "wasted", f"{format_usage(report.wasted)} ({format_cost_percent(report.wasted, report.spent)})"
        if report.spent.is_priced:
            yield "", PRICE_NOTE

    def _render_error(self, error_key: ErrorKey, report: UsageReport) -> Iterator[str]:
        counts_by_label = defaultdict[str, int](int)
        for outcome, label in _LABEL_BY_OUTCOME.items():
            if report.outcomes[outcome]:
                counts_by_label[label] += report.outcomes[outcome]
        for label, count in counts_by_label.items():
            description = f"{format_count(count)} × {format_error_key(error_key)}: {describe_error(error_key)}."
            yield from format_labelled_lines(label, description, self._format_request_ids(error_key, label, count))
        # The usual reason for a disconnection is that the user interrupted the command, which needs no advice.
        if counts_by_label and error_key.code != CLIENT_LEFT:
            yield from render_finding("", self._advisor.build_error_finding(error_key, report))

    def _flush_lost_requests(self, body_hash: int) -> None:
        for request in self._lost_requests.pop(body_hash):
            self._record_request(request)

    def _record_request(self, request: RequestRecord) -> None:
        key = self._counts.record_request(request, self._labels)
        if key.outcome in _LABEL_BY_OUTCOME:
            request_ids = self._request_ids[key.error_key, _LABEL_BY_OUTCOME[key.outcome]]
            if len(request_ids) < MAX_LISTED_REQUEST_IDS:
                request_ids.append(request.request_id)

    def _format_request_ids(self, error_key: ErrorKey, label: str, request_count: int) -> str:
        request_ids = self._request_ids[error_key, label]
        text = f"Request ids: {' '.join(request_ids)}"
        if request_count > len(request_ids):
            text += f" and {format_count(request_count - len(request_ids))} more, which --log FILE would list"
        return text


def _merge_previous_record(request: RequestRecord, previous: RequestRecord) -> None:
    """Prepends the attempts of `previous`, none of whose text `request` uses, and adds its time in the queue."""
    previous_attempts = [
        replace(attempt, verdict=previous.get_attempt_verdict(attempt), joined=False) for attempt in previous.attempts
    ]
    request.attempts = [*previous_attempts, *request.attempts]
    request.seconds += previous.seconds
    request.queue_seconds += previous.queue_seconds
    request.rate_limit_count += previous.rate_limit_count
