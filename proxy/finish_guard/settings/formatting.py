"""Formats the effective settings as TOML, with secrets redacted."""

import tomli_w

from finish_guard.settings.model import Settings


def format_settings(settings: Settings) -> str:
    tree = settings.model_dump(mode="json", exclude_none=True)
    # A value in the file turns off the automatic choice of these timeouts, so their defaults are omitted.
    for name in {"hold_stream_headers", "hold_json_headers", "heartbeat"} - settings.timeouts.model_fields_set:
        del tree["timeouts"][name]
    # A profile lists only the settings that it overrides.
    tree["profiles"] = {
        name: profile.model_dump(mode="json", exclude_unset=True) for name, profile in settings.profiles.items()
    }
    clients = tree["auth"]["client_keys"]
    clients |= {name: client["key"] for name, client in clients.items() if not client["profile"]}
    return tomli_w.dumps({name: section for name, section in tree.items() if section})
