"""Defines the settings, loads them from a file, the environment and flags, and merges them on reload."""

from finish_guard.settings.loading import SettingsError, load_settings
from finish_guard.settings.model import FallbackSettings, Settings, TimeoutSettings, UpstreamSettings

__all__ = ["FallbackSettings", "Settings", "SettingsError", "TimeoutSettings", "UpstreamSettings", "load_settings"]
