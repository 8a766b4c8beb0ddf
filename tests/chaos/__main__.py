import argparse
import signal
import sys
import textwrap
from pathlib import Path
from tempfile import TemporaryDirectory

import uvloop

from tests.chaos.proxy import ProxyOptions
from tests.chaos.runner import ChaosRunner
from tests.tls import create_server_context


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.chaos",
        description="Exits with status 1 if an invariant is violated. SIGTERM skips the remaining mixed requests.",
    )
    parser.add_argument(
        "--calls", type=int, default=5000, help="the number of mixed requests before the outage (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=1, help="determines the requests and faults, but not their timing")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a proxy setting that the oracle does not know"
    )
    parser.add_argument("--tls", action="store_true", help="connect to the upstreams over TLS")
    parser.add_argument(
        "--stall",
        type=float,
        default=6,
        help="the proxy's timeouts.stall in seconds; raise it on a busy machine (default: %(default)s)",
    )
    parser.add_argument(
        "--default-heartbeat", action="store_true", help="leave timeouts.heartbeat unset, instead of shortening it"
    )
    parser.add_argument("--brief", action="store_true", help="skip the outage and the leak checks")
    parser.add_argument("--replay", type=int, metavar="NUMBER", help="send only this request, and print its exchanges")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    overrides = dict(setting.split("=", 1) for setting in arguments.set)
    with TemporaryDirectory() as directory:
        options = ProxyOptions(Path(directory), arguments.stall, arguments.default_heartbeat, overrides)
        tls_context = create_server_context(f"{directory}/ca.pem") if arguments.tls else None
        runner = ChaosRunner(arguments.seed, tls_context, options)
        signal.signal(signal.SIGTERM, lambda *_: runner.skip_mixed_requests())
        if arguments.replay is not None:
            uvloop.run(runner.replay_request(arguments.replay))
        elif arguments.brief:
            uvloop.run(runner.run_mixed_phase_only(arguments.calls))
        else:
            uvloop.run(runner.run_all_phases(arguments.calls))
    print(textwrap.fill(", ".join(f"{name}={count:,}" for name, count in runner.event_counts.most_common()), 120))
    for invariant, count in runner.violation_counts.items():
        print(f"VIOLATION {invariant}: {count:,} times")
    if not runner.violation_counts:
        print("No invariant was violated.")
    return bool(runner.violation_counts)


sys.exit(main())
