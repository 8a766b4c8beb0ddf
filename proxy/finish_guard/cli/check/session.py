"""The state that the probes of one upstream share: the prober, the results so far and the report."""

from collections.abc import Sequence

from finish_guard.cli.check.prober import Prober, ProbeResult
from finish_guard.cli.check.report import Column, ProbeReport
from finish_guard.cli.check.requests import JsonObject, RequestMode
from finish_guard.dialects.base import Dialect
from finish_guard.settings import FallbackSettings, UpstreamSettings
from finish_guard.settings.policy import Policy


class ProbeSession:
    def __init__(self, prober: Prober, name: str, upstream_config: UpstreamSettings, policy: Policy) -> None:
        self.prober = prober
        self.upstream_config = upstream_config
        self.policy = policy
        self.is_continuation_enabled = policy.resume or policy.length == "continue"
        self.report = ProbeReport(name, upstream_config)
        self.paths: dict[Dialect, str] = {}
        self.complete_results: dict[RequestMode, ProbeResult] = {}
        self.truncated_results: dict[RequestMode, ProbeResult] = {}
        self.unsupported_dialects: set[str] = set()  # Dialects with a problem that no setting fixes.
        self.can_disable_thinking = True

    async def send_probe(
        self, mode: RequestMode, request: JsonObject, purpose: str | None, replays: Sequence[bytes] = ()
    ) -> ProbeResult:
        """Sends `request` with `report.required_settings`, as the earlier probes have updated them."""
        return await self.prober.send_probe(
            self.report.required_settings, self.paths[mode.dialect], mode, request, purpose, replays
        )

    def update_required_settings(self, **settings: object) -> None:
        self.report.required_settings = self.report.required_settings.model_copy(update=settings)

    def is_in_use(self, mode: RequestMode) -> bool:
        return (
            not isinstance(self.upstream_config, FallbackSettings) or mode.dialect.name in self.upstream_config.dialects
        )

    def record_failure(self, result: ProbeResult, column: Column, description: str) -> None:
        self.report.set_cell(result.mode, column, result.status_label)
        self.record_problem(result.mode, f"{description}: {result.failure_description}")

    def record_problem(self, mode: RequestMode, description: str) -> None:
        """Marks the dialect as unsupported. This is a problem only if the settings route it to this upstream."""
        self.unsupported_dialects.add(mode.dialect.name)
        if self.is_in_use(mode):
            self.report.problems.append(f"{mode.dialect.name}: {description}")
