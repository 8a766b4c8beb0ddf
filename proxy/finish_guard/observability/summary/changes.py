"""Lists the changes that could prevent an error or recover from it, each with what it would have saved."""

from collections.abc import Iterator
from typing import NamedTuple

import tomli_w

from finish_guard.models.errors import ERROR_SPECS
from finish_guard.models.records import CLIENT_LEFT, HTTP_ERROR
from finish_guard.observability.prices import Cost
from finish_guard.observability.summary.counts import MAX_TOKENS_ERROR_KEYS, LossContext
from finish_guard.observability.summary.outcomes import (
    MAX_CONCURRENCY_ERROR_KEY,
    TRUNCATED_CODE,
    ErrorKey,
    build_http_error_key,
    is_transient,
)
from finish_guard.observability.summary.usage_report import UsageReport
from finish_guard.settings import Settings
from finish_guard.settings.profiles import BUILT_IN_PROFILES, ProfileRegistry


class Snippet(NamedTuple):
    """Text for the reader to copy."""

    label: str  # "base URL", "option" or "settings".
    text: str


class Change(NamedTuple):
    instruction: str
    snippets: tuple[Snippet, ...] = ()
    is_upper_bound: bool = True  # If False, the savings are based on a measured success rate.


class Saving(NamedTuple):
    """What `change` would have saved on the recorded requests that had one error."""

    change: Change
    request_count: float
    cost: Cost = Cost()  # Only a change that prevents the error saves tokens. A further attempt is billed.


_PROFILE_BENEFITS = {
    "batch": "which waits and retries for longer, and continues truncated completions",
    "chat": "which continues truncated and interrupted completions",
    "agent": "which continues truncated and interrupted completions",
}
_BASE_PATH_BY_DIALECT: dict[str | None, str] = {"messages": "/anthropic", "fim": "/beta"}
_FALLBACK_CHANGE = Change(
    "Add a fallback, which gets the requests that this upstream cannot serve. Its api_key requires auth.client_keys.",
    (Snippet("settings", '[[fallbacks]]\nurl = "https://HOST/v1"\napi_key = "KEY"'),),
)

# These instructions prevent an error. The hint in `ERROR_SPECS` is used for a code that is not listed.
_INSTRUCTIONS_BY_KEY = {
    ErrorKey(TRUNCATED_CODE, "context"): "Shorten the prompt. A higher max_tokens does not help.",
    ErrorKey(TRUNCATED_CODE, "server_cap"): "Request shorter completions, or raise the limit on the upstream server.",
    ErrorKey(TRUNCATED_CODE, "repetition"): "Reword the prompt. A higher max_tokens only makes the loop longer.",
    ErrorKey(TRUNCATED_CODE, "reasoning"): "Lower the reasoning effort, turn thinking off, or split the task.",
    ErrorKey("upstream_unreachable", "tls"): "Check the upstream's certificate, and set upstream.ca_file to its CA.",
    ErrorKey("upstream_unreachable", "proxy"): "Check upstream.proxy, or the HTTPS_PROXY environment variable.",
    ErrorKey(CLIENT_LEFT, "upstream_silent"): "Check that the upstream is responding, and the network path to it.",
    ErrorKey(CLIENT_LEFT, "upstream_queue"): "The upstream is busy. Let the app wait longer, or send requests later.",
    ErrorKey(CLIENT_LEFT, "proxy_queue"): "Send fewer requests at once, or let the app wait longer.",
    ErrorKey(CLIENT_LEFT, "retry_delay"): "Resolve the upstream error that was being retried.",
    MAX_CONCURRENCY_ERROR_KEY: "Send fewer requests at once, or raise upstream.max_concurrency.",
    build_http_error_key(401): "Check the API key.",
    build_http_error_key(402): "Top up the account's balance.",
    build_http_error_key(403): "Check that the API key may use this model and path.",
    build_http_error_key(404): "Check upstream.url, and the path and model that the app requests.",
    build_http_error_key(413): "Send smaller requests.",
    build_http_error_key(429): "Send fewer requests at once, and top up a low balance, which lowers DeepSeek's limit.",
}
_INSTRUCTIONS_BY_CODE = {
    TRUNCATED_CODE: "Request shorter completions, or raise max_tokens if the model allows that.",
    HTTP_ERROR: "Correct the request. The app's error has the upstream's message, which is not recorded here.",
    CLIENT_LEFT: "If the app or a gateway timed out, raise its timeout or stream the completion.",
    "content_filter": "Reword the prompt, because the same prompt is likely to be filtered again.",
    "empty_output": "Reword the prompt, so that it asks for a reply in text.",
    "invalid_tool_call": "Describe the tools and their parameters more clearly, or declare fewer tools.",
    "leaked_markup": "If only one upstream does this, check its chat template and its tool call parser.",
    "repetition": "Reword the prompt, or lower the reasoning effort.",
    "incomplete_response": "Check the network, and the idle timeout of each gateway between here and the upstream.",
    "malformed_response": "Check upstream.url, and each gateway or HTTP proxy between here and the upstream.",
    "upstream_unreachable": "Check upstream.url, and that the upstream is running and reachable from the proxy.",
    "upstream_timeout": "If the upstream is working but slow, raise the timeouts.",
    "unknown_finish_reason": "If the finish reason means stop on this host, add it to upstream.accept_reasons.",
    "response_too_large": "Request shorter completions, or raise the limit on the size of a response.",
    "request_too_large": "Send smaller requests, or raise the limit on their size.",
    "shutting_down": "Give long completions more time to finish when the proxy stops.",
    "overloaded": "Send fewer requests at once, add a replica, or raise the proxy's limits.",
    "invalid_client_key": "Give the app one of auth.client_keys, as its API key or in x-finish-guard-key.",
    "invalid_request": "Correct the request as the app's error says.",
    "unknown_profile": "Correct the profile's name in the app, or add it to auth.profiles.",
}
# For these codes, the instruction is shown with a settings section in which the listed keys are doubled.
_LIMIT_SETTINGS_BY_CODE = {
    "upstream_timeout": ("timeouts", ("stall", "queue", "non_stream")),
    "response_too_large": ("server", ("max_response_bytes",)),
    "request_too_large": ("server", ("max_request_bytes",)),
    "shutting_down": ("server", ("drain",)),
    "overloaded": ("server", ("max_in_flight", "max_held_bytes")),
}


class ChangeCatalog:
    """Offers only the changes that have an effect under `settings`, and that the client is allowed to make."""

    def __init__(self, settings: Settings, base_url: str | None) -> None:
        """If `base_url` is None, a profile is shown as the `--profile` option of `run`."""
        self._settings = settings
        self._base_url = base_url
        self._profiles = ProfileRegistry(settings.policy, settings.profiles, settings.auth.profiles)

    def iter_savings(self, error_key: ErrorKey, report: UsageReport, max_tokens: int) -> Iterator[Saving]:
        """`report` has the requests with this error. `max_tokens` is the limit to suggest for a truncation."""
        for change in self._iter_preventive_changes(error_key, max_tokens):
            yield Saving(change, report.lost_count, report.error_cost)
        for key, count in report.counts.requests.items():
            if key.loss_context is None:
                continue
            if key.loss_context.is_enforced:
                yield from self._iter_recovery_savings(error_key, report, key.loss_context, count)
            elif enforcement_change := self._build_enforcement_change(key.loss_context, key.would_retry):
                yield Saving(enforcement_change, count)

    def _iter_preventive_changes(self, error_key: ErrorKey, max_tokens: int) -> Iterator[Change]:
        if error_key in MAX_TOKENS_ERROR_KEYS and max_tokens:
            yield _build_max_tokens_change(max_tokens, error_key)
            if error_key.detail != "reasoning":
                return
        if instruction := _get_instruction(error_key):
            yield Change(instruction, self._build_limit_snippets(error_key))

    def _iter_recovery_savings(
        self, error_key: ErrorKey, report: UsageReport, context: LossContext, count: int
    ) -> Iterator[Saving]:
        if change := self._build_profile_change(context):
            yield Saving(change, count)
        if is_transient(error_key) and context.stop_reason != "output_sent":
            yield Saving(_FALLBACK_CHANGE, count)
        if context.stop_reason == "resamples":
            attempt_count, success_count = report.count_further_attempts(("correct", "resample"))
            success_rate = success_count / attempt_count if attempt_count else 1
            change = self._build_resample_change(context, is_measured=attempt_count > 0)
            if change and success_rate:
                yield Saving(change, count * success_rate)

    def _build_profile_change(self, context: LossContext) -> Change | None:
        name = context.suggested_profile
        if name is None or not self._profiles.has_builtin_profile(name):
            return None
        # A profile that comes from a client key need not be selectable, and it stays in effect.
        selectable_names = self._settings.auth.profiles
        kept_names = [kept for kept in context.profiles if selectable_names is None or kept in selectable_names]
        names = ",".join(dict.fromkeys([*kept_names, name]))
        if self._base_url is None:
            snippet = Snippet("option", f"--profile {names}")
        else:
            base_path = _BASE_PATH_BY_DIALECT.get(context.dialect, "/v1")
            snippet = Snippet("base URL", f"{self._base_url}/p/{names}{base_path}")
        return Change(f"Use the {name} profile, {_PROFILE_BENEFITS[name]}. Each attempt is billed.", (snippet,))

    def _build_enforcement_change(self, context: LossContext, would_retry: bool) -> Change | None:
        """With `enforce = false` no profile has an effect, so a profile is offered only together with enforcement."""
        section = self._find_policy_section(context.profiles, "enforce")
        snippets = (_build_settings_snippet(section, {"enforce": True}),) if section else ()
        if would_retry:
            return Change("Set enforce = true, so that the proxy retries these requests.", snippets)
        profile_change = self._build_profile_change(context)
        if profile_change is None:
            return None
        instruction = f"{profile_change.instruction} It takes effect once you set enforce = true."
        return Change(instruction, profile_change.snippets + snippets)

    def _build_resample_change(self, context: LossContext, is_measured: bool) -> Change | None:
        section = self._find_policy_section(context.profiles, "resample")
        if section is None:
            return None
        settings = self._settings
        policy = ProfileRegistry(settings.policy, settings.profiles, None).resolve_policy(context.profiles)
        values = {"resample": policy.resample + 1}
        required_attempts = values["resample"] + 1
        if required_attempts > (policy.attempts or settings.retry.attempts):
            values["attempts"] = required_attempts
        instruction = "Let the proxy ask the model once more after an unusable completion. Each attempt is billed."
        return Change(instruction, (_build_settings_snippet(section, values),), is_upper_bound=not is_measured)

    def _find_policy_section(self, profiles: tuple[str, ...], key: str) -> str | None:
        """Returns the section that decides `key` for a client with `profiles`, unless it is built in or unknown."""
        custom_profiles = self._settings.profiles
        if any(name not in custom_profiles and name not in BUILT_IN_PROFILES for name in profiles):
            return None
        for name in reversed(profiles):
            if name in custom_profiles:
                if key in custom_profiles[name].model_fields_set:
                    return f'profiles."{name}"' if "." in name else f"profiles.{name}"
            elif key in BUILT_IN_PROFILES[name]:
                return None
        return "policy"

    def _build_limit_snippets(self, error_key: ErrorKey) -> tuple[Snippet, ...]:
        if error_key in _INSTRUCTIONS_BY_KEY or error_key.code not in _LIMIT_SETTINGS_BY_CODE:
            return ()
        section_name, keys = _LIMIT_SETTINGS_BY_CODE[error_key.code]
        section = getattr(self._settings, section_name)
        values = {key: 2 * max(round(getattr(section, key)), 1) for key in keys}
        return (_build_settings_snippet(section_name, values),)


def _get_instruction(error_key: ErrorKey) -> str | None:
    if error_key in _INSTRUCTIONS_BY_KEY:
        return _INSTRUCTIONS_BY_KEY[error_key]
    code = error_key.code
    if is_transient(error_key) and (code == HTTP_ERROR or code not in _INSTRUCTIONS_BY_CODE):
        return None  # Only the upstream's operator can prevent it.
    if code in _INSTRUCTIONS_BY_CODE:
        return _INSTRUCTIONS_BY_CODE[code]
    return ERROR_SPECS[code].hint if code in ERROR_SPECS else None


def _build_max_tokens_change(max_tokens: int, error_key: ErrorKey) -> Change:
    instruction = f"Raise max_tokens to {max_tokens:,}, or to the model's maximum. Only the tokens used are billed."
    if error_key.detail == "default_cap":
        instruction += " DeepSeek ignores max_completion_tokens."
    return Change(instruction)


def _build_settings_snippet(section: str, values: dict[str, int]) -> Snippet:
    return Snippet("settings", f"[{section}]\n{tomli_w.dumps(values).strip()}")
