"""Ranks the possible changes by what they would have saved on the recorded requests."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from finish_guard.observability.prices import Cost, sum_costs
from finish_guard.observability.summary.changes import Change, ChangeCatalog, Snippet
from finish_guard.observability.summary.descriptions import describe_stop_reason
from finish_guard.observability.summary.formatting import (
    format_cost_percent,
    format_count,
    format_error_key,
    format_percent,
    format_quantity,
    format_usage,
)
from finish_guard.observability.summary.outcomes import MONITOR_ONLY_OUTCOMES, ErrorKey
from finish_guard.observability.summary.usage_report import UsageReport
from finish_guard.retry.profile_hint import build_check_hint
from finish_guard.settings import Settings

MAX_RECOMMENDATIONS = 2  # For each finding.

FindingKind = Literal["lost_calls", "waste", "queueing", "error"]
_FINDING_TITLES: dict[FindingKind, str] = {"lost_calls": "Lost", "waste": "Waste", "queueing": "Queueing"}


class Recommendation(NamedTuple):
    text: str
    estimate: str = ""
    snippets: tuple[Snippet, ...] = ()

    def to_text(self) -> str:
        snippets = (f"({snippet.label}: {' '.join(snippet.text.split())})" for snippet in self.snippets)
        return _join_sentences([self.text, *snippets, self.estimate])


class Finding(NamedTuple):
    kind: FindingKind
    summary: str
    recommendations: tuple[Recommendation, ...] = ()  # In descending order of savings.

    @property
    def title(self) -> str:
        return _FINDING_TITLES.get(self.kind, "")

    def to_text(self) -> str:
        return _join_sentences([self.summary, *(recommendation.to_text() for recommendation in self.recommendations)])


@dataclass
class _Estimate:
    """The savings of one change, summed over the errors that it addresses."""

    change: Change
    request_count: float = 0
    cost: Cost = field(default_factory=Cost)
    error_keys: list[ErrorKey] = field(default_factory=list)


class Advisor:
    def __init__(self, settings: Settings, base_url: str | None) -> None:
        """`base_url` is the proxy's URL without `/v1`. If it is None, a profile is shown as an option of `run`."""
        self._settings = settings
        self._catalog = ChangeCatalog(settings, base_url and base_url.rstrip("/"))

    def build_findings(self, report: UsageReport) -> list[Finding]:
        """Lost requests and waste are ranked separately, so that neither hides the other. `report` is of one app."""
        estimates = self._estimate_changes(report)
        findings = []
        if report.lost_count:
            useful = [estimate for estimate in estimates if round(estimate.request_count)]
            findings.append(
                Finding("lost_calls", _describe_loss(report), _build_recommendation(useful, _get_loss_sort_key))
            )
        if report.error_cost.tokens:
            useful = [estimate for estimate in estimates if estimate.cost.tokens]
            findings.append(
                Finding("waste", _describe_waste(report), _build_recommendation(useful, _get_waste_sort_key))
            )
        if queueing_finding := self.build_queueing_finding(report):
            findings.append(queueing_finding)
        return findings

    def build_error_finding(self, error_key: ErrorKey, report: UsageReport) -> Finding:
        """`report` has only the requests with this error."""
        estimates = self._estimate_changes(report)
        is_harmless = report.outcomes["recovered"] == report.request_count and not report.error_cost.tokens
        if is_harmless and report.request_count:
            estimates = []
        summary = _join_sentences(_iter_error_notes(error_key, report))
        return Finding("error", summary, _build_recommendation(estimates, _get_loss_sort_key))

    def build_queueing_finding(self, report: UsageReport) -> Finding | None:
        if not report.queued_count:
            return None
        queueing = report.queueing
        queue_milliseconds = queueing["queue_milliseconds"]
        summary = f"The concurrency limit delayed {format_quantity(report.queued_count, 'request')}."
        if queue_milliseconds:
            percent = format_percent(queue_milliseconds, max(queue_milliseconds, queueing["total_milliseconds"]))
            average_seconds = queue_milliseconds / report.queued_count / 1000
            summary += f" The wait in the queue was {average_seconds:,.1f} s on average, or {percent} of their time."
        if queueing["rate_limits"]:
            summary += f" The upstream returned HTTP 429 {format_quantity(queueing['rate_limits'], 'time')}."
        recommendations = [Recommendation("Check the account's balance, because a low one lowers DeepSeek's limit.")]
        max_concurrency = self._settings.upstream.max_concurrency
        if max_concurrency:
            text = f"Raise upstream.max_concurrency, which is {max_concurrency}, if the account allows more."
            recommendations.insert(0, Recommendation(text))
        return Finding("queueing", summary, tuple(recommendations))

    def _estimate_changes(self, report: UsageReport) -> list[_Estimate]:
        max_tokens = max((key.suggested_max_tokens for key in report.counts.requests), default=0)
        estimates: dict[Change, _Estimate] = {}
        for error_key, error_report in report.errors.items():
            for saving in self._catalog.iter_savings(error_key, error_report, max_tokens):
                estimate = estimates.setdefault(saving.change, _Estimate(saving.change))
                estimate.request_count += saving.request_count
                estimate.cost = sum_costs([estimate.cost, saving.cost])
                estimate.error_keys.append(error_key)
        return list(estimates.values())


def _get_loss_sort_key(estimate: _Estimate) -> tuple[float, ...]:
    return estimate.request_count, estimate.cost.money, estimate.cost.tokens


def _get_waste_sort_key(estimate: _Estimate) -> tuple[float, ...]:
    return estimate.cost.money, estimate.cost.tokens, estimate.request_count


def _build_recommendation(
    estimates: list[_Estimate], get_sort_key: Callable[[_Estimate], tuple[float, ...]]
) -> tuple[Recommendation, ...]:
    """The sort is stable, so a change that prevents an error precedes an equal one that recovers from it."""
    best_estimates = sorted(estimates, key=get_sort_key, reverse=True)[:MAX_RECOMMENDATIONS]
    return tuple(
        Recommendation(estimate.change.instruction, _describe_estimate(estimate), estimate.change.snippets)
        for estimate in best_estimates
    )


def _describe_estimate(estimate: _Estimate) -> str:
    savings = []
    if request_count := round(estimate.request_count):
        savings.append(format_quantity(request_count, "request"))
    if estimate.cost.tokens:
        savings.append(format_usage(estimate.cost))
    if not savings:
        return ""
    error_names = ", ".join(dict.fromkeys(map(format_error_key, estimate.error_keys)))
    precision = "up to" if estimate.change.is_upper_bound else "about"
    return f"For {error_names}, this would have saved {precision} {' and '.join(savings)}."


def _describe_loss(report: UsageReport) -> str:
    share = f"{format_count(report.lost_count)} of {format_quantity(report.request_count, 'request')}"
    error_key = max(report.errors, key=lambda error_key: report.errors[error_key].lost_count)
    main_count = report.errors[error_key].lost_count
    result = "got no usable completion" if report.outcomes["would_refuse"] else "got no completion"
    extent = "" if main_count == report.lost_count else f" {format_count(main_count)} of them"
    return f"{share} {result},{extent} because of {format_error_key(error_key)}."


def _describe_waste(report: UsageReport) -> str:
    waste = report.error_cost
    error_key = max(report.errors, key=lambda key: (report.errors[key].error_cost.money, report.errors[key].error_cost))
    main_percent = format_cost_percent(report.errors[error_key].error_cost, waste)
    return (
        f"Errors used {format_usage(waste)}, which is {format_cost_percent(waste, report.spent)} of the bill."
        f" {format_error_key(error_key)} caused {main_percent} of that."
    )


def _iter_error_notes(error_key: ErrorKey, report: UsageReport) -> Iterator[str]:
    outcomes = report.outcomes
    if report.counts.count_requests(MONITOR_ONLY_OUTCOMES):
        yield "With enforce = false, the app got the completion unchanged."
    elif outcomes["allowed"] and not report.lost_count:
        yield "The app got the completion unchanged, because the policy allows that."
    elif outcomes.keys() == {"turned_away"}:
        yield "These requests were not for a completion. Browsers and scanners send such requests too."
    elif outcomes.keys() == {"recovered"}:
        yield "A further attempt recovered each request."
    if stop_reason := _find_main_stop_reason(report):
        yield describe_stop_reason(stop_reason)
    if outcomes["refused"]:
        yield build_check_hint(error_key.code, error_key.detail)


def _find_main_stop_reason(report: UsageReport) -> str | None:
    stop_reasons = Counter[str | None]()
    for key, count in report.counts.requests.items():
        if key.loss_context:
            stop_reasons[key.loss_context.stop_reason] += count
    return max(stop_reasons, key=stop_reasons.__getitem__, default=None)


def _join_sentences(sentences: Iterable[str]) -> str:
    return " ".join(filter(None, sentences))
