"""`finish-guard check --live`: probes each configured upstream and reports whether the settings are safe for it."""

import asyncio
import os
from contextlib import aclosing
from dataclasses import dataclass

from pydantic import SecretStr, TypeAdapter, ValidationError

from finish_guard.cli.check.prober import MAX_REQUESTS, CheckStoppedError, Prober
from finish_guard.cli.check.probes import adaptations, continuation, finish_reasons, routes, tools
from finish_guard.cli.check.report import ProbeReport
from finish_guard.cli.check.requests import MAX_OUTPUT_TOKENS
from finish_guard.cli.check.session import ProbeSession
from finish_guard.cli.terminal import show_progress
from finish_guard.settings import FallbackSettings, Settings, SettingsError, UpstreamSettings
from finish_guard.settings.model import ApiKey

_DEFAULT_MODEL = "deepseek-flash"
_KEY_VARIABLE = "DEEPSEEK_API_KEY"


@dataclass(frozen=True, slots=True)
class _Target:
    name: str
    upstream_config: UpstreamSettings
    model: str  # The name that a client sends, before a fallback maps it.
    key_source: str

    def __str__(self) -> str:
        model = self.model
        if isinstance(self.upstream_config, FallbackSettings):
            model = self.upstream_config.models.get(model, model)
        return f"{self.name}: {self.upstream_config.url}, model {model}, with {self.key_source}"


def run_live_check(settings: Settings, model: str | None) -> int:
    targets = [_build_primary_target(settings.upstream, model)]
    targets += [
        _build_fallback_target(upstream_config, number, model)
        for number, upstream_config in enumerate(settings.fallbacks, 1)
    ]
    print(
        f"Sending at most {MAX_REQUESTS} small requests to each upstream below, one at a time. Each requests a sentence"
        f" or a tool call,\nis limited to {MAX_OUTPUT_TOKENS} output tokens, and is billed as usual."
    )
    print("".join(f"  {target}\n" for target in targets), flush=True)

    reports = []
    for target in targets:
        reports.append(asyncio.run(_probe_target(settings, target)))
        show_progress("")
        print(f"{reports[-1].format_text()}\n", flush=True)

    if not settings.policy.enforce:
        print("Problem: policy.enforce is false, so truncated completions reach clients.\n")
    is_safe = settings.policy.enforce and not any(report.problems for report in reports)
    print("The settings are safe." if is_safe else "The settings are NOT safe.")
    complete_reports = [report for report in reports if report.is_complete]
    if complete_reports:
        print("\n# Settings that these upstreams require. Keep your other keys, such as api_key and models.")
        print("\n\n".join(report.format_toml() for report in complete_reports))
    return 0 if is_safe else 1


def _build_primary_target(upstream_config: UpstreamSettings, model: str | None) -> _Target:
    """`_KEY_VARIABLE` supplies the key that a client would send. It is set as `api_key`, so errors redact it."""
    key_source = "the key in its settings" if upstream_config.get_api_key() else "no key"
    if not upstream_config.get_api_key() and (environment_key := os.environ.get(_KEY_VARIABLE)):
        try:
            key: SecretStr = TypeAdapter(ApiKey).validate_python(environment_key)
        except ValidationError:
            raise SettingsError(f"{_KEY_VARIABLE} must contain only ASCII characters and no spaces") from None
        upstream_config = upstream_config.model_copy(update={"api_key": key})
        key_source = f"the key in {_KEY_VARIABLE}"
    return _Target("primary", upstream_config, model or _DEFAULT_MODEL, key_source)


def _build_fallback_target(upstream_config: FallbackSettings, number: int, model: str | None) -> _Target:
    """A fallback never receives a client's key, so `_KEY_VARIABLE` does not apply to it."""
    default_model = (
        _DEFAULT_MODEL
        if _DEFAULT_MODEL in upstream_config.models
        else next(iter(upstream_config.models), _DEFAULT_MODEL)
    )
    key_source = "the key in its settings" if upstream_config.get_api_key() else "no key"
    return _Target(upstream_config.name or f"fallback-{number}", upstream_config, model or default_model, key_source)


async def _probe_target(settings: Settings, target: _Target) -> ProbeReport:
    async with aclosing(Prober(settings, target.name, target.upstream_config, target.model, show_progress)) as prober:
        session = ProbeSession(prober, target.name, target.upstream_config, settings.policy)
        try:
            await routes.probe_routes(session)
            await finish_reasons.probe_finish_reasons(session)
            chat_modes = [mode for mode in session.complete_results if mode.dialect.name != "fim"]
            for mode in chat_modes:
                await tools.probe_tools(session, mode)
            await continuation.probe_continuation(session, chat_modes)
            for mode in chat_modes:
                if mode.dialect.name == "chat" and not mode.stream:
                    await adaptations.probe_adaptations(session, mode)
            routes.select_dialects(session)
            session.report.is_complete = True
        except CheckStoppedError as error:
            session.report.problems.append(str(error))
        session.report.request_count = prober.request_count
        return session.report
