"""Renders findings for a terminal, for `report` and for the summary of `run`."""

from collections.abc import Iterator

from finish_guard.cli.terminal import format_labelled_lines
from finish_guard.observability.summary.advice import Finding
from finish_guard.observability.summary.descriptions import describe_adaptation
from finish_guard.observability.summary.formatting import format_count
from finish_guard.observability.summary.usage_report import UsageReport


def render_finding(label: str, finding: Finding) -> Iterator[str]:
    """A snippet is never wrapped, so that it can be copied."""
    yield from format_labelled_lines(label, finding.summary)
    for index, recommendation in enumerate(finding.recommendations):
        advice_label = "or" if index else "advice"
        yield from format_labelled_lines(advice_label, f"{recommendation.text} {recommendation.estimate}")
        for snippet in recommendation.snippets:
            indented_lines = (f"    {line}" for line in snippet.text.splitlines())
            yield from format_labelled_lines("", *indented_lines, wrap_lines=False)


def render_adaptations(report: UsageReport) -> Iterator[str]:
    paragraphs = (
        f"{format_count(count)} × {name}: {describe_adaptation(name)}."
        for name, count in report.adaptations.most_common()
    )
    yield from format_labelled_lines("adapted", *paragraphs)
