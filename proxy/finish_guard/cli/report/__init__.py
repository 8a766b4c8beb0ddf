"""`finish-guard report` summarizes each app's requests from the JSON logs of any number of replicas.

inputs      reads the lines of plain or gzipped files
rendering   renders the report as text or as JSON
"""

import json
import sys
from collections.abc import Sequence

from finish_guard.cli.report.inputs import LogFiles
from finish_guard.cli.report.rendering import build_json_report, render_text_report
from finish_guard.observability.log_reader import LogReader
from finish_guard.observability.summary.advice import Advisor
from finish_guard.observability.summary.counts import LabelLimiter, RequestCounts
from finish_guard.observability.summary.formatting import format_quantity
from finish_guard.observability.summary.usage_report import AppOrder, UsageReport
from finish_guard.settings import Settings

MAX_APPS = 5000
MAX_MODELS = 200
_WILDCARD_HOSTS = ("0.0.0.0", "::")


def print_report(files: Sequence[str], settings: Settings, as_json: bool, order: AppOrder = "waste") -> int:
    """Returns the exit code, which is 1 if the logs have no request or a file could not be read to its end."""
    log_files = LogFiles(files)
    reader = LogReader()
    counts = RequestCounts()
    labels = LabelLimiter(MAX_APPS, MAX_MODELS)
    for line in log_files.iter_lines():
        if request := reader.parse_line(line):
            counts.record_request(request, labels)

    report = UsageReport(counts, settings.prices)
    advisor = Advisor(settings, _build_base_url(settings))
    if as_json:
        print(json.dumps(build_json_report(report, reader, advisor, order), indent=2))
    elif report.request_count:
        print("\n".join(render_text_report(report, reader, advisor, order)))

    errors = list(log_files.errors)
    if not report.request_count:
        line_count = format_quantity(reader.skipped_lines, "line")
        errors.append(f'no request in {line_count}. The log must be JSON: reporting.logs = "json"')
    for error in errors:
        print(f"finish-guard: {error}", file=sys.stderr)
    return 1 if errors else 0


def _build_base_url(settings: Settings) -> str:
    """The log does not record the proxy's URL, so it is derived from `[server]`."""
    server = settings.server
    scheme = "https" if server.tls_cert else "http"
    host = "localhost" if server.host in _WILDCARD_HOSTS else server.host
    if ":" in host:
        host = f"[{host}]"
    return f"{scheme}://{host}:{server.port}{server.root_path}"
