"""The argument parser. Each command imports its modules lazily, so that `--help` starts quickly."""

import argparse
import os
import re
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finish_guard import __version__

if TYPE_CHECKING:
    from finish_guard.settings import Settings

_SETTINGS_HELP = (
    "Flags override environment variables (FINISH_GUARD_RETRY__ATTEMPTS=5), which override the file."
    " `finish-guard example-config` prints every setting, with its default and an explanation."
)
_RUN_HELP = (
    "It sets the base URLs of the OpenAI and Anthropic SDKs, and sets up the agents claude, codex, opencode, qwen, pi,"
    " aider, dsh, cline, copilot, kimi and crush."
    " For example: finish-guard run --profile batch --key-env OPENAI_API_KEY -- python batch.py"
)
_COMPLETION_HELP = (
    'For bash, add eval "$(finish-guard completion bash)" to ~/.bashrc.'
    ' For zsh, add eval "$(finish-guard completion zsh)" to ~/.zshrc, after compinit.'
    " For fish, add `finish-guard completion fish | source` to ~/.config/fish/config.fish."
)


def main() -> None:
    try:
        try:
            _dispatch_command(_build_parser().parse_args())
        finally:
            print(end="", flush=True)  # At interpreter exit, a flush error could not be caught.
    except BrokenPipeError:  # The reader closed the pipe, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _dispatch_command(arguments: argparse.Namespace) -> None:
    from finish_guard.settings import SettingsError

    try:
        arguments.run(arguments)
    except SettingsError as error:
        print(f"finish-guard: {error}", file=sys.stderr)
        sys.exit(2)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="finish-guard",
        description="A reverse proxy for DeepSeek: when a request succeeds, the completion is complete.",
        epilog="To get started, run `finish-guard demo`. It needs no API key and no network.",
    )
    parser.add_argument("--version", action="version", version=f"finish-guard {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(handler: object, name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        subparser.set_defaults(run=handler)
        subparser.epilog = epilog
        return subparser

    serve = add_command(_handle_serve, "serve", "run the proxy", _SETTINGS_HELP)
    run = add_command(
        _handle_run, "run", "run one command behind a private proxy that uses DEEPSEEK_API_KEY", _RUN_HELP
    )
    demo = add_command(_handle_demo, "demo", "show each kind of failure with and without the proxy, on the simulator")
    simulate = add_command(
        _handle_simulate, "simulate", "serve a mock DeepSeek API with failure scenarios, to test your code"
    )
    check = add_command(_handle_check, "check", "validate the settings and print the effective ones", _SETTINGS_HELP)
    report = add_command(
        _handle_report, "report", "summarize JSON logs: errors and cost per app, and suggested settings"
    )
    add_command(_print_example_config, "example-config", "print a settings file that explains every setting")
    completion = add_command(_print_completion, "completion", "print a shell completion script", _COMPLETION_HELP)
    file_arguments: list[argparse.Action] = []

    def add_file_argument(subparser: argparse.ArgumentParser, name: str, **options: Any) -> None:
        file_arguments.append(subparser.add_argument(name, metavar="FILE", **options))

    for subparser in (serve, run, check):
        add_file_argument(subparser, "--config", type=Path, help="a TOML settings file")
        subparser.add_argument("--upstream", metavar="URL", help="default: https://api.deepseek.com")
    for subparser in (serve, check):
        subparser.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
        subparser.add_argument("--port", help="the port to listen on, or 0 for any (default: 8417)")
        subparser.add_argument(
            "--profile", metavar="NAMES", default="", help="apply these comma-separated profiles to every request"
        )
    run.add_argument(
        "--profile", metavar="NAMES", help="separated by commas (default: a known agent's profile, or none)"
    )
    run.add_argument("--model", metavar="NAME", default="deepseek-flash", help="for an agent (default: %(default)s)")
    run.add_argument(
        "--key-env",
        action="append",
        default=[],
        type=_parse_variable_name,
        metavar="VARIABLE",
        help="also pass the one-time key in this environment variable, such as OPENAI_API_KEY (repeatable)",
    )
    add_file_argument(run, "--log", type=Path, help="append the proxy's log to this file")
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="with its arguments")
    check.add_argument("--live", action="store_true", help="send a few small requests, to test each upstream")
    check.add_argument("--model", metavar="NAME", help="the model for the requests of --live")
    add_file_argument(report, "files", nargs="*", help="a log, which may be gzipped (default: -, standard input)")
    add_file_argument(report, "--config", type=Path, help="the proxy's TOML settings file, for prices and advice")
    report.add_argument("--json", action="store_true", help="print JSON")
    report.add_argument(
        "--sort",
        choices=("waste", "lost"),
        default="waste",
        help="list apps by wasted money (default) or lost requests",
    )
    demo.add_argument(
        "--watch", action="store_true", help="then keep running with simulated traffic, for the status page"
    )
    demo.add_argument("--port", type=int, default=0, help="the port for --watch (default: any free one)")
    simulate.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    simulate.add_argument("--port", type=int, default=8418, help="the port, or 0 for any (default: %(default)s)")
    simulate.add_argument(
        "--concurrency-limit",
        type=_parse_count,
        metavar="N",
        help="return 429 above N concurrent requests per key and model; "
        "to change it while running, PUT a number or null to /simulator/concurrency-limit",
    )
    simulate.add_argument("--hide-limit", action="store_true", help="do not state that limit in the message of a 429")
    completion.add_argument("shell", choices=["bash", "zsh", "fish"], help="the shell that will load the script")
    completion.set_defaults(parser=parser, file_arguments=file_arguments)
    return parser


def _parse_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("should be a non-negative integer")
    return int(text)


def _parse_variable_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text):  # The error omits `text`, which may contain a key.
        raise argparse.ArgumentTypeError("should be the name of an environment variable, without a value")
    return text


def _load_effective_settings(arguments: argparse.Namespace) -> Settings:
    from finish_guard.cli.profiles import resolve_policy
    from finish_guard.settings import load_settings

    flags = {"server.host": arguments.host, "server.port": arguments.port, "upstream.url": arguments.upstream}
    settings = load_settings(
        arguments.config, os.environ, {name: value for name, value in flags.items() if value is not None}
    )
    return settings.model_copy(update={"policy": resolve_policy(settings, arguments.profile)})


def _handle_serve(arguments: argparse.Namespace) -> None:
    from finish_guard.server.process import serve_proxy

    serve_proxy(lambda: _load_effective_settings(arguments))


def _handle_run(arguments: argparse.Namespace) -> None:
    from finish_guard.cli.run.launch import run_command
    from finish_guard.settings import SettingsError

    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise SettingsError("name a command to run, as in: finish-guard run -- python batch.py")
    flags = {} if arguments.upstream is None else {"upstream.url": arguments.upstream}
    run_command(command, arguments.config, flags, arguments.profile, arguments.model, arguments.log, arguments.key_env)


def _handle_check(arguments: argparse.Namespace) -> None:
    from finish_guard.cli.check import check_settings

    sys.exit(check_settings(_load_effective_settings(arguments), arguments.live, arguments.model))


def _handle_report(arguments: argparse.Namespace) -> None:
    from finish_guard.cli.report import print_report
    from finish_guard.settings import load_settings

    settings = load_settings(arguments.config, os.environ, {})
    sys.exit(print_report(arguments.files, settings, arguments.json, arguments.sort))


def _handle_demo(arguments: argparse.Namespace) -> None:
    from finish_guard.cli.demo import run_demo

    run_demo(arguments.port, arguments.watch)


def _handle_simulate(arguments: argparse.Namespace) -> None:
    from finish_guard.simulator.concurrency_limit import ConcurrencyLimit
    from finish_guard.simulator.server import run_simulator

    concurrency = ConcurrencyLimit(arguments.concurrency_limit, is_stated=not arguments.hide_limit)
    run_simulator(arguments.host, arguments.port, concurrency)


def _print_example_config(_: argparse.Namespace) -> None:
    from importlib.resources import read_text

    print(read_text("finish_guard", "config.example.toml", encoding="utf-8"), end="")


def _print_completion(arguments: argparse.Namespace) -> None:
    import shtab

    for file_argument in arguments.file_arguments:
        file_argument.complete = shtab.FILE
    print(shtab.complete(arguments.parser, arguments.shell))
