"""Defines which settings a running proxy can reload, and which require a restart."""

from finish_guard.settings.loading import validate_settings
from finish_guard.settings.model import FallbackSettings, Settings, UpstreamSettings
from finish_guard.settings.policy import SettingsSection

# A table that is listed here reloads only these keys. Other tables reload all their keys.
_RELOADABLE_KEYS = {
    "server": {"max_request_bytes", "max_upload_bytes", "max_response_bytes"},
    "timeouts": {"queue", "stall", "non_stream", "hold_stream_headers", "hold_json_headers", "heartbeat"},
    "retry": {"attempts", "backoff", "max_backoff", "deadline"},
    "reporting": set(),
}
_API_KEY_SETTINGS = {"api_key", "api_key_file"}


def merge_settings(running: Settings, loaded: Settings) -> tuple[Settings, list[str]]:
    """Returns the settings to apply, and the names of the changed settings that require a restart."""
    restart_required: list[str] = []

    def merge_table[S: SettingsSection](name: str, old: S, new: S, reloadable: set[str]) -> S:
        retained = {key: value for key, value in old if key not in reloadable and value != getattr(new, key)}
        restart_required.extend(f"{name}.{key}" for key in retained)
        return new.model_copy(update=retained)

    def merge_upstream[U: UpstreamSettings](name: str, old: U, new: U) -> U:
        merged = merge_table(name, old, new, _API_KEY_SETTINGS)
        if new.url != old.url:
            return old  # The API key for the new URL must not be sent to the old one.
        return merged

    tables = dict(loaded)
    for name, reloadable in _RELOADABLE_KEYS.items():
        tables[name] = merge_table(name, getattr(running, name), tables[name], reloadable)
    tables["upstream"] = merge_upstream("upstream", running.upstream, loaded.upstream)
    if [_get_identity(fallback) for fallback in loaded.fallbacks] != [
        _get_identity(fallback) for fallback in running.fallbacks
    ]:
        restart_required.append("fallbacks")
        tables["fallbacks"] = running.fallbacks
    else:
        pairs = enumerate(zip(running.fallbacks, loaded.fallbacks, strict=True))
        tables["fallbacks"] = [merge_upstream(f"fallbacks.{index}", old, new) for index, (old, new) in pairs]
    if running.auth.client_keys and not loaded.auth.client_keys:
        # A partially written file must not disable authentication.
        restart_required.append("auth.client_keys")
        tables["auth"] = loaded.auth.model_copy(update={"client_keys": running.auth.client_keys})
    return validate_settings(tables, {}), restart_required


def _get_identity(fallback: FallbackSettings) -> tuple[str | None, str]:
    return fallback.name, fallback.url
