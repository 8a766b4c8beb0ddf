"""Renders the status page as one HTML document, which loads no other resource and fetches only its own URL."""

from base64 import b64encode
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from importlib.resources import files
from itertools import islice, takewhile
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from finish_guard import __version__
from finish_guard.models.records import ConcurrencyByUpstream, RequestRecord, ResourceUsage
from finish_guard.observability.prices import Prices
from finish_guard.observability.status.chart import build_chart
from finish_guard.observability.status.history import MAX_FAILED_REQUESTS, WINDOWS, RequestHistory, TimeWindow
from finish_guard.observability.status.notices import build_notices, format_period
from finish_guard.observability.status.scope import build_empty_scope, build_scopes
from finish_guard.observability.status.search import SearchResult, search_history
from finish_guard.observability.status.waiting import describe_pending_requests
from finish_guard.observability.summary import descriptions, formatting
from finish_guard.observability.summary.advice import Advisor
from finish_guard.observability.summary.counts import UNNAMED_APP, LabelLimiter, RequestCounts
from finish_guard.observability.summary.outcomes import CLEAN_OUTCOMES
from finish_guard.observability.summary.usage_report import UsageReport
from finish_guard.settings import Settings

MAX_LISTED_ROWS = 20

_DEFAULT_WINDOW = WINDOWS[1]
_MAX_QUERY_CHARS = 200
_PACKAGE = "finish_guard.observability.status"
_TOKEN_FATE_DESCRIPTIONS = {
    "delivered": "delivered",
    "joined": "continued by the next attempt",
    "discarded": "discarded",
}

_TemplateContext = dict[str, Any]


def _read_asset(name: str) -> str:
    return files(_PACKAGE).joinpath("templates", name).read_text("utf-8")


def _compute_csp_hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"


_STYLE = _read_asset("page.css")
_SCRIPT = _read_asset("page.js")

SECURITY_HEADERS = {
    "content-security-policy": (
        f"default-src 'none'; style-src {_compute_csp_hash(_STYLE)}; script-src {_compute_csp_hash(_SCRIPT)};"
        " connect-src 'self'; img-src data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "cache-control": "no-store",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


@dataclass(frozen=True)
class StatusPage:
    history: RequestHistory
    resource_usage: ResourceUsage
    get_settings: Callable[[], Settings]
    get_concurrency: Callable[[], ConcurrencyByUpstream]

    def render(self, query: Mapping[str, str], base_url: str) -> str:
        """`base_url` is the URL of the proxy's main port as clients see it, including any `server.root_path`."""
        settings = self.get_settings()
        advisor = Advisor(settings, base_url)
        window = next((window for window in WINDOWS if window.name == query.get("last")), _DEFAULT_WINDOW)
        search_text = query.get("request_id", "").strip()[:_MAX_QUERY_CHARS]
        result = self._search_history(search_text) if search_text else None
        if result and (result.failed_requests or not result.is_exact):
            template_name = "search.html"
            context = _build_search_context(result, settings.prices)
        else:
            template_name = "overview.html"
            app = result.query if result else query.get("app")
            context = self._build_overview_context(app or None, window, advisor)

        now = self.history.clock()
        requested_order = query.get("order")
        context |= {
            "advisor": advisor,
            "window": window,
            "app_order": requested_order if requested_order in descriptions.APP_ORDER_LABELS else None,
            "search_text": search_text,
            "base_url": base_url,
            "is_enforcing": settings.policy.enforce,
            "prices": settings.prices,
            "now": now,
            "uptime": now - self.history.started_at,
            "in_flight": self.resource_usage.in_flight,
        }
        html = _create_template_environment().get_template(template_name).render(context)
        return html.encode(errors="replace").decode()  # A model name from JSON can contain a lone surrogate.

    def _search_history(self, search_text: str) -> SearchResult:
        apps = set(self.history.get_total_counts(WINDOWS[-1]).group_by_app())
        apps.update(request.app for request in self.history.pending_requests.values())
        return search_history(search_text, self.history.failed_requests, apps)

    def _build_overview_context(self, app: str | None, window: TimeWindow, advisor: Advisor) -> _TemplateContext:
        """`app` is None for the overview of all apps."""
        history = self.history
        settings = self.get_settings()
        scope, scopes_by_app = build_scopes(history, window, settings.prices)
        app_scopes = list(scopes_by_app.values())
        if app:
            scope = scopes_by_app.get(app) or build_empty_scope(app, scope)
            app_scopes = [scope]
        entries = takewhile(lambda entry: entry.timestamp >= scope.window_start, history.failed_requests)
        app_entries = (entry for entry in entries if app in (None, entry.count_key.app))
        counts = scope.report.counts
        return {
            "app": app,
            "report": scope.report,
            "notices": build_notices(scope, app_scopes, advisor, self.get_concurrency(), settings),
            "period": format_period(history, window),
            "pending_description": describe_pending_requests(scope.pending_requests),
            "chart": build_chart(
                [bucket.count_by_outcome(app) for bucket in history.get_bucket_counts(window)], window
            ),
            "failed_requests": list(islice(app_entries, MAX_LISTED_ROWS)),
            "failed_request_count": counts.count_by_outcome().total() - counts.count_requests(CLEAN_OUTCOMES),
        }


def _build_search_context(result: SearchResult, prices: Prices) -> _TemplateContext:
    entries = result.failed_requests[:MAX_LISTED_ROWS]
    matches = [(entry, _build_request_report(entry.request, prices)) for entry in entries]
    return {"app": None, "result": result, "matches": matches}


def _build_request_report(request: RequestRecord, prices: Prices) -> UsageReport:
    counts = RequestCounts()
    counts.record_request(request, LabelLimiter(max_apps=1, max_models=len(request.attempts)))
    return UsageReport(counts, prices)


@cache
def _create_template_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(_PACKAGE),
        autoescape=True,
        undefined=StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (
        descriptions.describe_adaptation,
        descriptions.describe_error,
        descriptions.describe_step,
        formatting.format_cost,
        formatting.format_cost_percent,
        formatting.format_count,
        formatting.format_duration,
        formatting.format_outcome,
        formatting.format_percent,
        formatting.format_quantity,
        formatting.format_timestamp,
        formatting.format_usage,
    )
    environment.filters.update({function.__name__: function for function in filters})
    environment.filters["format_position"] = "{:.2f}%".format
    environment.globals.update(
        style=_STYLE,
        script=_SCRIPT,
        logo=_read_asset("logo.svg"),
        version=__version__,
        APP_ORDER_LABELS=descriptions.APP_ORDER_LABELS,
        MAX_FAILED_REQUESTS=MAX_FAILED_REQUESTS,
        MAX_LISTED_ROWS=MAX_LISTED_ROWS,
        OUTCOME_LABELS=descriptions.OUTCOME_LABELS,
        PRICE_NOTE=descriptions.PRICE_NOTE,
        TOKEN_FATE_DESCRIPTIONS=_TOKEN_FATE_DESCRIPTIONS,
        UNNAMED_APP=UNNAMED_APP,
        WINDOWS=WINDOWS,
    )
    return environment
