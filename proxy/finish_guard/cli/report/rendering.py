"""Renders a usage report as text or as JSON."""

from collections.abc import Iterator
from datetime import UTC
from typing import Any

from finish_guard.cli.findings import render_adaptations, render_finding
from finish_guard.cli.terminal import escape_unprintable, format_labelled_lines, format_table
from finish_guard.observability.log_reader import LogReader
from finish_guard.observability.prices import Cost
from finish_guard.observability.summary.advice import Advisor, Finding, Recommendation
from finish_guard.observability.summary.descriptions import (
    APP_ORDER_LABELS,
    OUTCOME_LABELS,
    PRICE_NOTE,
    describe_error,
)
from finish_guard.observability.summary.formatting import (
    format_cost_percent,
    format_count,
    format_error_key,
    format_outcome,
    format_outcome_counts,
    format_percent,
    format_quantity,
    format_usage,
)
from finish_guard.observability.summary.outcomes import ErrorKey
from finish_guard.observability.summary.usage_report import AppOrder, UsageReport

MAX_LISTED_APPS_AT_RISK = 10


def render_text_report(total: UsageReport, reader: LogReader, advisor: Advisor, order: AppOrder) -> Iterator[str]:
    sections = [
        list(_render_overview(total, reader, order)),
        *_render_apps(total.sort_apps(order), advisor),
        _add_heading("What each error means", _render_errors(total, advisor)),
        _add_heading("What each outcome means", _render_outcomes(total)),
        list(_render_notes(total, reader)),
    ]
    for index, section in enumerate(filter(None, sections)):
        if index:
            yield ""
        yield from section


def _render_overview(total: UsageReport, reader: LogReader, order: AppOrder) -> Iterator[str]:
    assert reader.first_timestamp and reader.last_timestamp
    start = f"{reader.first_timestamp.astimezone(UTC):%Y-%m-%d %H:%M}"
    end = f"{reader.last_timestamp.astimezone(UTC):%Y-%m-%d %H:%M}"
    app_count = format_quantity(len(total.apps), "app")
    yield f"{format_quantity(total.request_count, 'request')} from {app_count}, {start} to {end} UTC"
    yield from _render_totals(total)
    if total.wasted.tokens:
        percent = format_cost_percent(total.wasted, total.spent)
        yield from format_labelled_lines("wasted", f"{format_usage(total.wasted)} ({percent})")
    names_at_risk = [name for name, app in total.sort_apps(order).items() if app.is_at_risk]
    if names_at_risk:
        text = ", ".join(names_at_risk[:MAX_LISTED_APPS_AT_RISK])
        if len(names_at_risk) > MAX_LISTED_APPS_AT_RISK:
            text += f" and {len(names_at_risk) - MAX_LISTED_APPS_AT_RISK} more"
        yield from format_labelled_lines("at risk", f"{text} could lose requests with enforce = true")
    if len(total.apps) > 1:
        yield from format_labelled_lines("order", f"apps are listed {APP_ORDER_LABELS[order]}")


def _render_apps(apps: dict[str, UsageReport], advisor: Advisor) -> Iterator[list[str]]:
    """Yields a section for each app that has something to report, and one table for the others."""
    other_rows = []
    for name, app in apps.items():
        request_count = format_quantity(app.request_count, "request")
        if app.errors or app.queued_count or app.adaptations:
            yield [f"{escape_unprintable(name)}: {request_count}", *_render_app(app, advisor)]
        else:
            other_rows.append((name, request_count, format_usage(app.spent)))
    yield _add_heading("Apps with no error", (f"  {row}" for row in format_table(other_rows)))


def _render_app(app: UsageReport, advisor: Advisor) -> Iterator[str]:
    yield from _render_totals(app)
    rows = [_build_error_row(error_key, error_report, app) for error_key, error_report in app.errors.items()]
    yield from format_labelled_lines("errors", *format_table(rows), wrap_lines=False)
    shown: tuple[Recommendation, ...] = ()
    for finding in advisor.build_findings(app):
        recommendations = tuple(
            Recommendation(f"As above: {recommendation.text}") if recommendation in shown else recommendation
            for recommendation in finding.recommendations
        )
        shown += finding.recommendations
        yield from render_finding(finding.title.lower(), finding._replace(recommendations=recommendations))


def _render_totals(report: UsageReport) -> Iterator[str]:
    yield from format_labelled_lines("outcomes", format_outcome_counts(report.outcomes))
    if report.resend_count:
        resends = format_quantity(report.resend_count, "time")
        yield from format_labelled_lines("resent", f"{resends}, by the client's SDK. Each request is counted once.")
    yield from format_labelled_lines("spent", format_usage(report.spent))
    if report.correction_count:
        corrections = format_quantity(report.correction_count, "correction")
        success_count = format_count(report.successful_correction_count)
        yield from format_labelled_lines("corrected", f"{success_count} of {corrections} worked")
    yield from render_adaptations(report)
    if effects := list(_iter_enforcement_effects(report)):
        yield from format_labelled_lines("enforcing", f"would {' and '.join(effects)}")


def _iter_enforcement_effects(report: UsageReport) -> Iterator[str]:
    if report.outcomes["would_refuse"]:
        yield f"reject {format_quantity(report.outcomes['would_refuse'], 'request')}"
    if report.would_retry_count:
        effect = f"retry {format_quantity(report.would_retry_count, 'request')}"
        cost = report.enforcement_cost
        if cost.tokens:
            effect += f", for about {format_usage(cost)} (+{format_cost_percent(cost, report.spent)})"
        yield effect


def _build_error_row(error_key: ErrorKey, report: UsageReport, app: UsageReport) -> tuple[str, ...]:
    share = f"{format_percent(report.request_count, app.request_count)} of requests" if report.request_count else ""
    occurrences = f"{format_count(report.error_count)} × {format_error_key(error_key)}"
    return occurrences, share, format_outcome_counts(report.outcomes)


def _render_errors(total: UsageReport, advisor: Advisor) -> Iterator[str]:
    for error_key, report in total.errors.items():
        yield escape_unprintable(f"  {format_error_key(error_key)}: {describe_error(error_key)}.")
        finding = advisor.build_error_finding(error_key, report)
        yield from render_finding("", finding._replace(recommendations=finding.recommendations[:1]))


def _render_outcomes(total: UsageReport) -> Iterator[str]:
    rows = [
        (format_outcome(outcome), label.description)
        for outcome, label in OUTCOME_LABELS.items()
        if total.outcomes[outcome]
    ]
    return (f"  {row}" for row in format_table(rows))


def _render_notes(total: UsageReport, reader: LogReader) -> Iterator[str]:
    if reader.skipped_lines:
        yield f"Skipped {format_quantity(reader.skipped_lines, 'line')} that had no request in JSON."
    if reader.dropped_lines:
        dropped_lines = format_quantity(reader.dropped_lines, "line")
        yield f"The proxy dropped {dropped_lines} of its log, so the counts are too low."
    if reader.unfinished_calls:
        yield f"Omitted {format_quantity(reader.unfinished_calls, 'request')} whose last line is missing."
    if reader.inferred_calls:
        inferred_calls = format_quantity(reader.inferred_calls, "request")
        yield f"For {inferred_calls} logged before 0.3, what enforcing would do is inferred."
    if total.spent.is_priced:
        yield PRICE_NOTE
    if total.spent.unpriced_tokens:
        yield "To see what all tokens cost, give --config a file with [prices] for each model."
    if total.lost_count:
        yield "The advice assumes this command's settings, so give --config the file that the proxy uses."


def _add_heading(heading: str, lines: Iterator[str]) -> list[str]:
    """Returns no lines if `lines` is empty."""
    body = list(lines)
    return [heading, *body] if body else []


def build_json_report(total: UsageReport, reader: LogReader, advisor: Advisor, order: AppOrder) -> dict[str, Any]:
    return {
        "from": reader.first_timestamp and reader.first_timestamp.isoformat(),
        "to": reader.last_timestamp and reader.last_timestamp.isoformat(),
        "skipped_lines": reader.skipped_lines,
        "dropped_lines": reader.dropped_lines,
        "unfinished_calls": reader.unfinished_calls,
        "inferred_calls": reader.inferred_calls,
        "app_order": order,
        "total": _serialize_report(total, advisor),
        "apps": [_serialize_app(name, app, advisor) for name, app in total.sort_apps(order).items()],
    }


def _serialize_app(name: str, app: UsageReport, advisor: Advisor) -> dict[str, Any]:
    findings = advisor.build_findings(app)
    best_changes = (finding.recommendations[0].to_text() for finding in findings if finding.recommendations)
    return {
        "name": name,
        "at_risk": app.is_at_risk,
        "change": next(best_changes, None),
        "findings": [_serialize_finding(finding) for finding in findings],
        **_serialize_report(app, advisor),
    }


def _serialize_finding(finding: Finding) -> dict[str, Any]:
    recommendations = [
        {
            "text": recommendation.text,
            "estimate": recommendation.estimate or None,
            "snippets": [snippet._asdict() for snippet in recommendation.snippets],
        }
        for recommendation in finding.recommendations
    ]
    return {"kind": finding.kind, "summary": finding.summary, "recommendations": recommendations}


def _serialize_report(report: UsageReport, advisor: Advisor) -> dict[str, Any]:
    return {
        "calls": report.request_count,
        "resends": report.resend_count,
        "outcomes": {outcome: report.outcomes[outcome] for outcome in OUTCOME_LABELS},
        "spent": _serialize_cost(report.spent),
        "wasted": _serialize_cost(report.wasted),
        "enforcing": {"further_attempts": report.would_retry_count, "extra": _serialize_cost(report.enforcement_cost)},
        "corrections": {"tried": report.correction_count, "worked": report.successful_correction_count},
        "queueing": {
            "calls": report.queued_count,
            "seconds": report.queueing["queue_milliseconds"] / 1000,
            "rate_limits": report.queueing["rate_limits"],
        },
        "adaptations": report.adaptations,
        "faults": [
            {
                "code": error_key.code,
                "detail": error_key.detail or None,
                "times": error_report.error_count,
                "outcomes": error_report.outcomes,
                "wasted": _serialize_cost(error_report.wasted),
                "advice": advisor.build_error_finding(error_key, error_report).to_text(),
            }
            for error_key, error_report in report.errors.items()
        ],
    }


def _serialize_cost(cost: Cost) -> dict[str, Any]:
    has_price = cost.is_priced or not cost.tokens
    return {**cost._asdict(), "money": round(cost.money, 6) if has_price else None}
