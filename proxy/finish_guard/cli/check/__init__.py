"""`finish-guard check`: validates the settings and, with `--live`, tests them against each configured upstream.

    live       the command: its introduction, the order of the probes and the exit code
    probes/    the requests that each probe sends, and its conclusions from the responses
    session    the state that the probes of one upstream share
    requests   the request bodies, in each dialect
    prober     sends one request through the forwarder and records the upstream's response
    report     the results, as a table and as TOML

Without `--live`, no request is sent.
"""

import sys

from finish_guard.cli.profiles import describe_replaced_profiles
from finish_guard.server.process import ProxyServer
from finish_guard.settings import Settings
from finish_guard.settings.formatting import format_settings


def check_settings(settings: Settings, live: bool, model: str | None) -> int:
    """Returns the exit code."""
    ProxyServer(settings)  # Loads the certificates and the proxy variables, as `serve` does.
    for message in describe_replaced_profiles(settings):
        print(f"finish-guard: {message}", file=sys.stderr)
    if live:
        from finish_guard.cli.check.live import run_live_check

        return run_live_check(settings, model)
    print(format_settings(settings), end="")
    return 0
