"""Loads settings. Flags override environment variables, which override the file. Each error is one line."""

import json
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from finish_guard.settings.model import ClientKey, FallbackSettings, Price, Settings
from finish_guard.settings.policy import Policy

ENVIRONMENT_PREFIX = "FINISH_GUARD_"
CONFIG_VARIABLE = ENVIRONMENT_PREFIX + "CONFIG"
# Kubernetes sets such variables in every pod in the namespace of a Service named finish-guard or finish-guard-*.
_SERVICE_LINK = re.compile(r"(?!.*__)(.*_)?(SERVICE_(HOST|PORT).*|PORT_\d+_TCP.*|PORT=tcp://.*)")

type SettingsTree = dict[str, Any]


class SettingsError(Exception):
    """The message names the setting and the error, but not the value, which may be a secret."""


def load_settings(file: Path | None, environment: Mapping[str, str], flags: Mapping[str, object]) -> Settings:
    """`flags` are keyed by dotted name."""
    if file is None and environment.get(CONFIG_VARIABLE):
        file = Path(environment[CONFIG_VARIABLE])
    tree = _read_file(file) if file else {}
    origins: dict[str, str] = {}
    for variable, text in sorted(environment.items()):
        name = variable.upper().removeprefix(ENVIRONMENT_PREFIX)
        if name == variable.upper() or variable == CONFIG_VARIABLE or _SERVICE_LINK.fullmatch(f"{name}={text}"):
            continue
        dotted_name = name.lower().replace("__", ".")
        _set_value(tree, dotted_name, _parse_variable(variable, text))
        origins[dotted_name] = variable
    for dotted_name, value in flags.items():
        _set_value(tree, dotted_name, value)
        origins[dotted_name] = "the command line"
    return validate_settings(tree, origins)


def validate_settings(tree: SettingsTree, origins: Mapping[str, str]) -> Settings:
    """`origins` maps each dotted name that was not set in the file to its source."""
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        raise SettingsError(_format_error(error.errors()[0], origins)) from None


def _read_file(file: Path) -> SettingsTree:
    try:
        return tomllib.loads(file.read_text("utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{file} is not UTF-8 text: save it with that encoding") from None
    except RecursionError:
        raise SettingsError(f"{file} is not valid TOML: it is nested too deeply") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{file} is not valid TOML: {error}{_describe_pasted_character(error)}") from None


def _describe_pasted_character(error: tomllib.TOMLDecodeError) -> str:
    """Names a no-break space, curly quote or Markdown fence at the error position, as found in pasted text."""
    if error.doc.startswith("```", error.pos):
        return ", where there is a Markdown fence"
    character = error.doc[error.pos : error.pos + 1]
    return "" if character.isascii() else f", where there is a {unicodedata.name(character, 'strange character')}"


def _parse_variable(variable: str, text: str) -> object:
    if not text.lstrip().startswith(("[", "{")):
        return text
    try:
        return json.loads(text)
    except ValueError:
        raise SettingsError(f"{variable} starts like a list or a table, but is not valid JSON") from None


def _set_value(tree: SettingsTree, dotted_name: str, value: object) -> None:
    if isinstance(value, str) and re.fullmatch(r"auth\.client_keys\.[^.]+", dotted_name):
        dotted_name += ".key"  # This lets the file set a client's profile while a variable sets its key.
    *parents, last = dotted_name.split(".")
    node: Any = tree
    try:
        for depth, name in enumerate(parents):
            if parents[:depth] == ["auth", "client_keys"] and isinstance(node.get(name), str):
                node[name] = {"key": node[name]}
            node = node[int(name)] if isinstance(node, list) else node.setdefault(name, {})
        node[last] = value
    except AttributeError, LookupError, TypeError, ValueError:
        raise SettingsError(f"cannot set {dotted_name}: there is no table {'.'.join(parents)}") from None


def _format_error(error: ErrorDetails, origins: Mapping[str, str]) -> str:
    path = [str(part) for part in error["loc"] if part != "[key]"]
    dotted_name = ".".join(path)
    origin = next((source for name, source in origins.items() if f"{name}.".startswith(f"{dotted_name}.")), None)
    location = dotted_name + (f" (from {origin})" if origin else "")
    match error["type"]:
        case "extra_forbidden":
            suggestions = get_close_matches(path[-1] if len(path) > 1 else dotted_name, _list_sibling_names(path), n=1)
            line = f"{location} is not a setting" + (f"; did you mean {suggestions[0]}?" if suggestions else "")
        case "tuple_type":
            line = f'{location} should be a list, such as ["a", "b"], or [[{path[-1]}]] for a list of tables'
        case "model_type" | "dict_type":
            line = f"{location} should be a table"
        case "path_not_file" if str(error["input"]).startswith("sk-"):
            line = f"{location} should be the path of a file, not the key itself"
        case "path_not_file":
            line = f"{location}: there is no file {error['input']}"
        case _:
            problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
            line = f"{location}: {problem}" if path else problem
    return line.encode("unicode_escape").decode() if not line.isprintable() else line


def _list_sibling_names(path: list[str]) -> list[str]:
    sections: dict[str, Any] = {name: field.annotation for name, field in Settings.model_fields.items()}
    sections |= {"fallbacks": FallbackSettings, "profiles": Policy, "prices": Price}
    names = {section: list(getattr(model, "model_fields", ())) for section, model in sections.items()}
    if path[:2] == ["auth", "client_keys"]:
        return list(ClientKey.model_fields)
    if len(path) > 1:
        return names[path[0]]
    return [*names, *(f"{section}.{name}" for section in names for name in names[section])]
