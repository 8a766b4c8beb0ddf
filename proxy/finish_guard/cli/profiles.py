"""Profiles on the command line: the --profile flag, and what `check` reports about them."""

from collections.abc import Iterator

from finish_guard.models.errors import ProxyError
from finish_guard.server.routes import parse_profile_names
from finish_guard.settings import Settings, SettingsError
from finish_guard.settings.policy import Policy
from finish_guard.settings.profiles import BUILT_IN_PROFILES, ProfileRegistry


def resolve_policy(settings: Settings, profile_flag: str) -> Policy:
    """Applies the comma-separated profiles to `settings.policy`. Raises `SettingsError` for an unknown name."""
    try:
        return ProfileRegistry(settings.policy, settings.profiles, None).resolve_policy(
            parse_profile_names(profile_flag)
        )
    except ProxyError as error:
        raise SettingsError(f"--profile: {error.detail.description}") from None


def describe_replaced_profiles(settings: Settings) -> Iterator[str]:
    """Yields a message for each custom profile that replaces a built-in profile and omits some of its keys."""
    for name, profile in settings.profiles.items():
        if omitted_keys := sorted(BUILT_IN_PROFILES.get(name, {}).keys() - profile.model_fields_set):
            yield (
                f"[profiles.{name}] replaces the entire built-in profile {name}, which also sets"
                f" {', '.join(omitted_keys)}. To extend the built-in profile, rename yours and select both,"
                f" as in /p/{name},custom/v1."
            )
