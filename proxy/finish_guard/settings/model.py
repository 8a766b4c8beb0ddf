"""Every setting, with its default and its rules. config.example.toml explains them."""

import logging
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import httpx
from pydantic import AfterValidator, Field, FilePath, SecretStr, field_validator, model_validator

from finish_guard.models.errors import ERROR_SPECS
from finish_guard.models.finish_reasons import INCOMPLETE_FINISH_REASONS
from finish_guard.settings.policy import (
    ContinuationMode,
    Integer,
    NonNegativeFloat,
    NonNegativeInt,
    Policy,
    PositiveInt,
    PositiveSeconds,
    RetrySettings,
    SettingsSection,
)
from finish_guard.settings.profiles import BUILT_IN_PROFILES

MIB = 1024 * 1024
_MAX_REQUEST_BYTES = 64 * MIB
_VISIBLE_ASCII = re.compile(r"[!-~]+")
# Base64 padding is always trailing, so "abc==" is a key and "NAME=abc" is not.
_ASSIGNMENT = re.compile(r"(export |set |\$env:)?[a-z_][\w.-]* ?= ?[^=]|\w+_(key|token)=$", re.IGNORECASE)
_QUOTES = "\"'`“”‘’"
_ENDPOINT = re.compile(r"(/chat/completions?|/completions|(/anthropic)?(/v1)?/messages|/responses)$", re.IGNORECASE)
# Settings files from 0.1.0 may list these, and must still load.
_LEGACY_ACCEPT_REASONS = frozenset({"abort", "repetition"})

log = logging.getLogger("finish_guard")


def _validate_key(key: SecretStr) -> SecretStr:
    trimmed = key.get_secret_value().strip()
    if not _VISIBLE_ASCII.fullmatch(trimmed):
        raise ValueError("should be a key: not empty, with no spaces and only ASCII")
    return SecretStr(trimmed)


def _validate_upstream_key(key: SecretStr) -> SecretStr:
    """Also rejects text that is often pasted with a key, for which the upstream would return only a 401."""
    text = key.get_secret_value().strip()
    if _ASSIGNMENT.match(text):
        raise ValueError("should be the key alone, without the NAME= in front of it")
    if text != text.strip(_QUOTES):
        raise ValueError("should be the key alone, without quotes around it")
    if text.lower().startswith("bearer "):
        raise ValueError("should be the key alone, without the word Bearer")
    return _validate_key(key)


def _read_key_file(file: Path) -> SecretStr:
    try:
        return _validate_upstream_key(SecretStr(file.read_text("utf-8-sig")))
    except OSError, UnicodeDecodeError:
        raise ValueError(f"api_key_file {file} should be readable UTF-8 text") from None
    except ValueError as error:
        raise ValueError(f"the text in api_key_file {file} {error}") from None


def _validate_http_url(url: str) -> str:
    url = url.strip()
    try:
        parts = urlsplit(url)
        is_url = parts.scheme in ("http", "https") and parts.port != 0 and httpx.URL(url).host
    except ValueError, httpx.InvalidURL:
        # Their messages may contain a password.
        is_url = False
    if not is_url or not _VISIBLE_ASCII.fullmatch(url):
        raise ValueError("should be a URL that starts with http:// or https://, with a valid host and port")
    return url.rstrip("/")


def _validate_base_url(url: str) -> str:
    if any(character in url for character in "@?#"):
        raise ValueError("should have no credentials, query or fragment")
    url = _validate_http_url(url)
    if endpoint := _ENDPOINT.search(urlsplit(url).path):
        raise ValueError(f"should be the base URL: take {endpoint[0]} off its end, as each request adds its own path")
    return url


def validate_proxy_url(url: SecretStr) -> SecretStr:
    value = url.get_secret_value().strip()
    return SecretStr(value and _validate_http_url(value if "://" in value else f"http://{value}"))


def _validate_url_path(path: str) -> str:
    if path and not re.fullmatch(r"/[\w/.~-]*", path, re.ASCII):
        raise ValueError("should be a plain path that starts with /")
    return path.rstrip("/")


def _get_default_upload_limit(server: dict[str, Any]) -> int:
    """Allows DeepSeek's 100 MiB files, unless `max_request_bytes` is below its default."""
    max_request_bytes: int = server["max_request_bytes"]
    return max_request_bytes if max_request_bytes < _MAX_REQUEST_BYTES else max(max_request_bytes, 128 * MIB)


ApiKey = Annotated[SecretStr, AfterValidator(_validate_key)]
UrlPath = Annotated[str, AfterValidator(_validate_url_path)]
Port = Annotated[Integer, Field(ge=0, le=65535)]
HostName = Annotated[str, Field(pattern=r"^[\w.:%-]+$")]
Name = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]
DialectName = Literal["chat", "fim", "messages", "responses"]


class ServerSettings(SettingsSection):
    host: HostName = "127.0.0.1"
    port: Port = 8417
    root_path: UrlPath = ""
    max_request_bytes: PositiveInt = _MAX_REQUEST_BYTES
    max_upload_bytes: PositiveInt = Field(default_factory=_get_default_upload_limit)
    max_response_bytes: PositiveInt = 256 * MIB
    max_held_bytes: PositiveInt = 1024 * MIB
    max_in_flight: PositiveInt = 10000
    keep_alive: PositiveInt = 75
    lame_duck: NonNegativeInt = 2
    drain: NonNegativeFloat = 120
    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert")
        if self.max_held_bytes < self.max_request_bytes:
            raise ValueError("max_held_bytes should be at least max_request_bytes")
        return self


class UpstreamSettings(SettingsSection):
    url: Annotated[str, AfterValidator(_validate_base_url)] = "https://api.deepseek.com"
    api_key: Annotated[SecretStr, AfterValidator(_validate_upstream_key)] | None = None
    api_key_file: FilePath | None = None
    ca_file: FilePath | None = None
    client_cert: FilePath | None = None
    client_key: FilePath | None = None
    proxy: Annotated[SecretStr, AfterValidator(validate_proxy_url)] | None = None
    max_concurrency: PositiveInt | None = None  # For each key and model.
    require_done: bool = True
    accept_reasons: tuple[str, ...] = ()
    continuation: ContinuationMode = "prefix"
    _key_from_file: SecretStr | None = None  # Read once, so that the key cannot change after validation.

    @field_validator("accept_reasons")
    @classmethod
    def _validate_accept_reasons(cls, reasons: tuple[str, ...]) -> tuple[str, ...]:
        if invalid_reasons := INCOMPLETE_FINISH_REASONS.intersection(reasons) - _LEGACY_ACCEPT_REASONS:
            raise ValueError(f"{min(invalid_reasons)} does not mean that an answer is complete")
        if _LEGACY_ACCEPT_REASONS.intersection(reasons):
            log.warning("accept_reasons: abort and repetition do not mean that an answer is complete, and are ignored")
        return tuple(reason for reason in reasons if reason not in _LEGACY_ACCEPT_REASONS)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.api_key and self.api_key_file:
            raise ValueError("set api_key or api_key_file, not both")
        if self.client_key and not self.client_cert:
            raise ValueError("client_key needs client_cert")
        if self.api_key_file and not self._key_from_file:
            self._key_from_file = _read_key_file(self.api_key_file)
        return self

    def get_api_key(self) -> SecretStr | None:
        return self.api_key or self._key_from_file


class FallbackSettings(UpstreamSettings):
    url: Annotated[str, AfterValidator(_validate_base_url)]
    name: Name | None = None
    models: dict[str, str] = Field(default_factory=dict)
    continuation: ContinuationMode = "follow_up"  # Only DeepSeek's API has the /beta prefix endpoint.
    # In the other dialects, several hosts report a truncated completion as complete.
    dialects: tuple[DialectName, ...] = ("chat",)
    paths: dict[DialectName, UrlPath] = Field(default_factory=dict)


class ClientKey(SettingsSection):
    key: ApiKey
    profile: tuple[str, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_key(cls, value: object) -> object:
        return value if isinstance(value, dict | cls) else {"key": value}

    @field_validator("profile", mode="before")
    @classmethod
    def _split_profile_names(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value


class AuthSettings(SettingsSection):
    client_keys: dict[str, ClientKey] = Field(default_factory=dict)
    trust_network: bool = False
    open_paths: tuple[UrlPath, ...] = ("/models",)
    origins: tuple[str, ...] = ()
    profiles: tuple[str, ...] | None = None


class TimeoutSettings(SettingsSection):
    connect: PositiveSeconds = 10
    stall: PositiveSeconds = 300
    # DeepSeek queues a request for up to 10 minutes.
    queue: PositiveSeconds = Field(default_factory=lambda timeouts: max(660, timeouts["stall"]))
    non_stream: PositiveSeconds = 1800
    hold_stream_headers: NonNegativeFloat = 50
    hold_json_headers: NonNegativeFloat = 280
    heartbeat: PositiveSeconds = 15
    client: PositiveSeconds = 300


class ReportingSettings(SettingsSection):
    logs: Literal["auto", "json", "text", "off"] = "auto"
    metrics: bool = True
    status: bool = True
    host: HostName | None = None
    port: Port | None = None


class Price(SettingsSection):
    """Prices per million tokens."""

    cache_hit: NonNegativeFloat
    cache_miss: NonNegativeFloat
    output: NonNegativeFloat
    reasoning: NonNegativeFloat | None = None  # Defaults to `output`.


class Settings(SettingsSection):
    server: ServerSettings = Field(default_factory=ServerSettings)
    upstream: UpstreamSettings = Field(default_factory=UpstreamSettings)
    fallbacks: tuple[FallbackSettings, ...] = ()
    auth: AuthSettings = Field(default_factory=AuthSettings)
    timeouts: TimeoutSettings = Field(default_factory=TimeoutSettings)
    retry: RetrySettings = Field(default_factory=RetrySettings)
    policy: Policy = Field(default_factory=Policy)
    profiles: dict[Name, Policy] = Field(default_factory=dict)
    statuses: dict[str, Annotated[Integer, Field(ge=400, le=599)]] = Field(default_factory=dict)
    prices: dict[str, Price] = Field(default_factory=dict)
    reporting: ReportingSettings = Field(default_factory=ReportingSettings)

    @property
    def has_upstream_api_key(self) -> bool:
        return any(upstream.api_key or upstream.api_key_file for upstream in (self.upstream, *self.fallbacks))

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.has_upstream_api_key and not self.auth.client_keys and not self.auth.trust_network:
            raise ValueError(
                "an upstream api_key is set, so anyone who can reach the proxy could spend it:"
                " set auth.client_keys, or auth.trust_network = true if a gateway authenticates callers"
            )
        if unknown := set(self.statuses) - set(ERROR_SPECS):
            raise ValueError(f"statuses.{min(unknown)} is not an error code")
        profiles_by_setting = {
            f"auth.client_keys.{name}.profile": client.profile for name, client in self.auth.client_keys.items()
        }
        for setting, profiles in (profiles_by_setting | {"auth.profiles": self.auth.profiles or ()}).items():
            if unknown := set(profiles) - set(BUILT_IN_PROFILES) - set(self.profiles):
                raise ValueError(f"{setting} names {min(unknown)}, which is not a profile")
        if self.reporting.host and self.reporting.port is None:
            raise ValueError("reporting.host needs reporting.port")
        return self
