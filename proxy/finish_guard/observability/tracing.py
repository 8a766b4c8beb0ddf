"""Enables tracing from the standard OTEL_* variables. The optional SDK is slow to import, so it is imported lazily."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from finish_guard.settings import SettingsError

if TYPE_CHECKING:
    from finish_guard.observability.spans import TraceSink

# Both tuples are in order of precedence.
_ENABLING_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_TRACES_EXPORTER")
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_DISABLE_HINT = "or set OTEL_TRACES_EXPORTER=none"


def create_trace_sink(environment: Mapping[str, str], upstream_urls: Mapping[str, str]) -> TraceSink | None:
    """Returns None if tracing is not enabled. Raises SettingsError if a variable has an unsupported value."""
    variables = {name: value.strip().lower() for name, value in environment.items() if value.strip()}
    enabling_variable = _find_first_set(_ENABLING_VARIABLES, variables)
    is_disabled = variables.get("OTEL_TRACES_EXPORTER") == "none" or variables.get("OTEL_SDK_DISABLED") == "true"
    if is_disabled or not enabling_variable:
        return None
    _validate_exporter(variables, enabling_variable)
    try:
        from finish_guard.observability.spans import TraceSink

        return TraceSink(upstream_urls)
    except ImportError:
        raise SettingsError(
            f"{enabling_variable} enables tracing, which needs the otel extra:"
            f" run pip install '.[otel]' in the source directory, {_DISABLE_HINT}"
        ) from None
    except ValueError as error:
        raise SettingsError(f"an OTEL_* variable has an invalid value: {error}") from None


def _validate_exporter(variables: Mapping[str, str], enabling_variable: str) -> None:
    if variables.get("OTEL_TRACES_EXPORTER", "otlp") != "otlp":
        raise SettingsError("OTEL_TRACES_EXPORTER should be otlp or none")
    protocol_variable = _find_first_set(_PROTOCOL_VARIABLES, variables)
    if protocol_variable and variables[protocol_variable] != "http/protobuf":
        raise SettingsError(
            f"{protocol_variable} should be http/protobuf: use the collector's HTTP port, {_DISABLE_HINT}"
        )
    if enabling_variable.endswith("ENDPOINT") and not variables[enabling_variable].startswith(("http://", "https://")):
        raise SettingsError(f"{enabling_variable} should be a URL that starts with http:// or https://")


def _find_first_set(names: Sequence[str], variables: Mapping[str, str]) -> str | None:
    return next((name for name in names if name in variables), None)
