"""The command line."""

import argparse
import gc
import os
import platform
import re
import resource
import shlex
import signal
import sys
import time
import traceback
from pathlib import Path
from types import ModuleType

from benchmarks import gateways
from benchmarks.options import Options
from benchmarks.report import print_progress
from benchmarks.suites import concurrency, features, headline, limits, logs, recovery
from finish_guard import __version__

SUITES = {
    "headline": headline,
    "limits": limits,
    "features": features,
    "logs": logs,
    "recovery": recovery,
    "concurrency": concurrency,
}


def main() -> None:
    parser = _build_parser()
    arguments = vars(parser.parse_args())
    names, page, chart, timeout = map(arguments.pop, ("names", "page", "chart", "timeout"))
    names = names or list(SUITES)
    options = Options(**arguments)
    known = {*SUITES, *(row for suite in SUITES.values() for row in suite.ROWS)}
    installed = {"direct", *gateways.get_gateway_starters(options.peers, ())}
    if unknown := (set(names) - known) | (set(options.gateways) - installed):
        parser.error(f"unknown or not installed: {', '.join(sorted(unknown))}")
    if page and (set(names) - set(SUITES) or options.gateways):
        parser.error("--page replaces entire tables, so it requires entire suites and every gateway")

    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # The servers inherit this limit.
    gc.set_threshold(1_000_000)  # A GC pause in the client or upstream would count as gateway latency.
    machine = f"{platform.system()} {platform.machine()}, {os.process_cpu_count()} cores"
    print(f"finish-guard {__version__}, Python {platform.python_version()}, {machine}\n", flush=True)
    failure_count = 0
    for name, suite in SUITES.items():
        if not (rows := [row for row in suite.ROWS if name in names or row in names]):
            continue
        results = {row: result for row in rows if (result := _measure_with_timeout(suite, row, options, timeout))}
        tables = suite.format_tables(results)
        if failed_rows := [row for row in rows if row not in results]:
            tables += f"**Failed, and not measured:** {', '.join(failed_rows)}.\n\n"
            failure_count += len(failed_rows)
        print(f"## {name.capitalize()}\n\n{tables}", end="", flush=True)
        if page:
            _update_page(page, name, tables)
        if chart and suite is headline and results:
            chart.write_text(headline.render_svg(results))
    sys.exit(bool(failure_count))


def _measure_with_timeout(suite: ModuleType, row: str, options: Options, timeout: int) -> object | None:
    """Returns None if `row` fails or exceeds `timeout`, so that the remaining rows still run."""
    # An event loop propagates SystemExit.
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"timed out after {timeout} s"))
    signal.alarm(timeout)
    start = time.monotonic()
    try:
        result = suite.measure_row(row, options)
    except Exception, SystemExit:
        traceback.print_exc()
        return None
    finally:
        signal.alarm(0)
    print_progress(f"{row}: {time.monotonic() - start:.0f} s\n{suite.format_tables({row: result})}")
    return result


def _update_page(page: Path, name: str, tables: str) -> None:
    before, _, after = re.split(f"<!-- /?{name} -->", page.read_text())
    page.write_text(f"{before}<!-- {name} -->\n\n{tables}<!-- /{name} -->{after}")


def _build_parser() -> argparse.ArgumentParser:
    suites = [
        f"  {name:13}{suite.__doc__.splitlines()[0]}\n{'':15}{', '.join(suite.ROWS)}" for name, suite in SUITES.items()
    ]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measures finish-guard on loopback, and prints Markdown tables.",
        epilog="\n".join(["suites, and their rows:", *suites]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_argument = parser.add_argument
    add_argument("names", nargs="*", metavar="NAME", help="suites or single rows (default: all)")
    add_argument("--peers", type=Path, metavar="DIR", help="the directory passed to benchmarks/peers/install")
    add_argument(
        "--gateways",
        type=lambda value: value.split(","),
        default=[],
        metavar="NAMES",
        help="such as finish-guard,direct",
    )
    add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    add_argument("--seconds", type=float, default=2, help="measurement window on open streams (default: %(default)s)")
    add_argument("--timeout", type=int, default=300, metavar="SECONDS", help="for each row (default: %(default)s)")
    add_argument(
        "--wrap", type=shlex.split, default=[], metavar="COMMAND", help="such as 'py-spy record -o cpu.svg --'"
    )
    add_argument("--page", type=Path, metavar="FILE", help="replace the tables in docs/benchmarks.md")
    add_argument(
        "--chart", type=Path, metavar="FILE", help="draw the headline's CPU as SVG, such as docs/images/cpu.svg"
    )
    return parser


if __name__ == "__main__":
    main()
