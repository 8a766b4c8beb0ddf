"""Probes the path of each dialect and the API key, and selects the `dialects` of a fallback."""

from finish_guard.cli.check import requests
from finish_guard.cli.check.prober import AUTH_ERROR_STATUSES, UNSUPPORTED_STATUSES, CheckStoppedError, ProbeResult
from finish_guard.cli.check.requests import RequestMode
from finish_guard.cli.check.session import ProbeSession
from finish_guard.dialects import DIALECTS
from finish_guard.dialects.base import Dialect
from finish_guard.settings import FallbackSettings

_DEEPSEEK_PATHS = {"fim": "/beta/completions", "messages": "/anthropic/v1/messages"}


async def probe_routes(session: ProbeSession) -> None:
    failures: list[ProbeResult] = []
    for dialect in DIALECTS.values():
        mode = RequestMode(dialect, stream=False)
        failure = await _find_route(session, mode)
        if failure is None:
            continue
        if not session.paths and failure.status in AUTH_ERROR_STATUSES:
            raise CheckStoppedError(f"The upstream rejects the API key, or requires one: {failure.failure_description}")
        if await _is_under_v1(session, failure):
            remarks = session.report.problems if session.is_in_use(mode) else session.report.notes
            remarks.append(f"The url should end in /v1: {dialect.name} is served only there.")
            session.paths = {}
            session.complete_results = {}
            await probe_routes(session)
            return
        failures.append(failure)
    if not session.paths:
        raise CheckStoppedError(
            f"No dialect returned a completion. Check the url and --model. Chat: {failures[0].failure_description}"
        )
    for failure in failures:
        session.report.set_cell(failure.mode, "route and key", failure.status_label)
        # The primary's HTTP error reaches the client unchanged, so an unsupported dialect is not a problem there.
        if isinstance(session.upstream_config, FallbackSettings) or failure.status not in UNSUPPORTED_STATUSES:
            session.record_problem(failure.mode, f"no completion: {failure.failure_description}")


async def _find_route(session: ProbeSession, mode: RequestMode) -> ProbeResult | None:
    """Records the first path that returns output. If none does, returns a failure, preferably not a 404."""
    dialect = mode.dialect
    failures = []
    paths = [_DEEPSEEK_PATHS.get(dialect.name, dialect.path), dialect.path]
    for path in dict.fromkeys([_get_configured_path(session, dialect) or paths[0], *paths]):
        result = await session.prober.send_probe(
            session.report.required_settings, path, mode, requests.build_complete_request(mode), "a complete response"
        )
        if result.completion.has_output():
            session.paths[dialect] = path
            session.complete_results[mode] = result
            return None
        failures.append(result)
    return next((failure for failure in failures if failure.status != 404), failures[0])


async def _is_under_v1(session: ProbeSession, failure: ProbeResult) -> bool:
    """The proxy strips a client's `/v1` prefix, which DeepSeek does not require but most other upstreams do."""
    upstream_config = session.report.required_settings
    mode = failure.mode
    is_another_api = failure.status == 200 and not (failure.error and failure.error.upstream_message)
    if upstream_config.url.endswith("/v1") or not (failure.status in (404, 405) or is_another_api):
        return False
    v1_config = upstream_config.model_copy(update={"url": f"{upstream_config.url}/v1"})
    result = await session.prober.send_probe(
        v1_config, mode.dialect.path, mode, requests.build_complete_request(mode), "the same request under /v1"
    )
    if not result.completion.has_output():
        return False
    session.report.required_settings = v1_config
    return True


def _get_configured_path(session: ProbeSession, dialect: Dialect) -> str | None:
    """Returns a fallback's configured path, or None for the primary, whose path the client selects."""
    if not isinstance(session.upstream_config, FallbackSettings):
        return None
    return next((path for name, path in session.upstream_config.paths.items() if name == dialect.name), dialect.path)


def select_dialects(session: ProbeSession) -> None:
    fallback = session.upstream_config
    if not isinstance(fallback, FallbackSettings):
        return
    paths = {dialect.name: path for dialect, path in session.paths.items() if path != dialect.path}
    for dialect, path in session.paths.items():
        if dialect.name in fallback.dialects and path != _get_configured_path(session, dialect):
            session.report.problems.append(f"{dialect.name}: it is served at {path}, which must be set in paths.")
    supported = [dialect.name for dialect in session.paths if dialect.name not in session.unsupported_dialects]
    session.update_required_settings(
        paths=paths, dialects=tuple(name for name in fallback.dialects if name in supported) or fallback.dialects
    )
    unlisted = [name for name in supported if name not in fallback.dialects]
    if unlisted:
        session.report.notes.append(
            f"dialects could also include {', '.join(unlisted)}. However, no probe can force an abort, and some"
            " upstreams report an aborted completion as complete in these dialects: see docs/hosts.md."
        )
