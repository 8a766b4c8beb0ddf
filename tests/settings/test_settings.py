import re
import tomllib
from pathlib import Path

import pytest

from finish_guard.settings import FallbackSettings, Settings, SettingsError, load_settings
from finish_guard.settings.formatting import format_settings

EXAMPLE_PATH = Path(__file__).parents[2] / "config.example.toml"


@pytest.fixture
def file_loader(tmp_path):
    def load_from_file(content, environment=None, flags=None):
        (tmp_path / "config.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(tmp_path / "config.toml", environment or {}, flags or {})

    return load_from_file


def test_example_config_equals_defaults_and_lists_every_setting():
    text = EXAMPLE_PATH.read_text()
    assert tomllib.loads(text) == tomllib.loads(format_settings(Settings()))

    documented_names = set(re.findall(r"^(?:# )?(\w+) = ", text, re.MULTILINE))
    sections = [
        field.annotation for field in Settings.model_fields.values() if hasattr(field.annotation, "model_fields")
    ]
    assert {name for section in [*sections, FallbackSettings] for name in section.model_fields} <= documented_names


def test_formatted_settings_round_trip(file_loader):
    settings = file_loader("[policy]\nhold = inf\n[profiles.patient]\nhold = inf\nattempts = 9")
    assert file_loader(format_settings(settings)).model_dump() == settings.model_dump()


def test_flags_override_environment_and_environment_overrides_file(file_loader):
    settings = file_loader(
        '[server]\nport = 1\ndrain = 1\nkeep_alive = 1\n[[fallbacks]]\nurl = "http://b"',
        {
            "FINISH_GUARD_SERVER__PORT": "2",
            "FINISH_GUARD_SERVER__DRAIN": "2",
            "FINISH_GUARD_POLICY__SKIP_CHECKS": '["invalid_json"]',
            "FINISH_GUARD_AUTH__CLIENT_KEYS__APP": "123",
            "FINISH_GUARD_FALLBACKS__0__API_KEY": "sk-b\n",
        },
        {"server.port": "3"},
    )

    assert (settings.server.port, settings.server.drain, settings.server.keep_alive) == (3, 2, 1)
    assert settings.policy.skip_checks == ("invalid_json",)
    assert settings.auth.client_keys["app"].key.get_secret_value() == "123"
    assert settings.fallbacks[0].get_api_key().get_secret_value() == "sk-b"


@pytest.mark.parametrize(
    ("content", "variables"),
    [
        pytest.param("app = { key = 'k', profile = 'live, draft' }", {}, id="file"),
        pytest.param("app = { profile = ['live', 'draft'] }", {"__APP": "k"}, id="key-in-environment"),
        pytest.param("app = 'k'", {"__APP__PROFILE": "live,draft"}, id="profile-in-environment"),
        pytest.param("", {"__APP": "k", "__APP__PROFILE": "live,draft"}, id="environment"),
        pytest.param("", {"": '{"app": {"key": "k", "profile": "live,draft"}}'}, id="json-variable"),
    ],
)
def test_client_key_and_profile_load_from_file_or_environment(file_loader, content, variables):
    environment = {f"FINISH_GUARD_AUTH__CLIENT_KEYS{name}": value for name, value in variables.items()}
    client = file_loader(f"[auth.client_keys]\n{content}", environment).auth.client_keys["app"]

    assert (client.key.get_secret_value(), client.profile) == ("k", ("live", "draft"))


def test_kubernetes_service_variables_are_ignored():
    links = {"PORT": "tcp://10.0.0.1:8417", "SERVICE_HOST": "x", "SERVICE_PORT_HTTP": "1", "PORT_8417_TCP_ADDR": "x"}
    assert load_settings(None, {f"FINISH_GUARD_{name}": value for name, value in links.items()}, {}) == Settings()


@pytest.mark.parametrize(("request_mib", "upload_mib"), [(None, 128), (64, 128), (1, 1), (100, 128), (500, 500)])
def test_max_upload_bytes_default_follows_max_request_bytes(file_loader, request_mib, upload_mib):
    settings = file_loader(f"[server]\nmax_request_bytes = {request_mib << 20}" if request_mib else "")
    assert settings.server.max_upload_bytes == upload_mib << 20


@pytest.fixture
def key_file_loader(file_loader, tmp_path):
    def load_with_key_file(text):
        (tmp_path / "key").write_text(text)
        return file_loader(f"[upstream]\napi_key_file = '{tmp_path / 'key'}'\n[auth]\ntrust_network = true")

    return load_with_key_file


@pytest.mark.parametrize("key", ["sk-abc", "YWJjZA==", "YWJjZGU=", "a/b+c=", "id:secret"])
def test_api_key_may_end_in_base64_padding(key_file_loader, key):
    assert key_file_loader(f"{key}\n").upstream.get_api_key().get_secret_value() == key


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("DEEPSEEK_API_KEY=SECRET", "NAME="),
        ("export DEEPSEEK_API_KEY='SECRET'", "NAME="),
        ('api_key = "SECRET"', "NAME="),
        ("DEEPSEEK_API_KEY=", "NAME="),
        ('"SECRET"\r\n', "quotes"),
        ("'SECRET'", "quotes"),
        ("Bearer SECRET", "Bearer"),
        ("", "not empty"),
    ],
)
def test_key_file_must_contain_only_key(key_file_loader, text, cause):
    with pytest.raises(SettingsError, match=f"api_key_file .*{cause}") as raised:
        key_file_loader(text)

    assert "SECRET" not in str(raised.value)


def test_file_with_bom_and_crlf_loads(file_loader):
    assert file_loader(b"\xef\xbb\xbf" + EXAMPLE_PATH.read_bytes().replace(b"\n", b"\r\n")) == Settings()


@pytest.mark.parametrize(
    ("content", "environment", "expected_text"),
    [
        ("[retry]\natempts = 2", {}, "retry.atempts is not a setting; did you mean attempts?"),
        ("attempts = 2", {}, "did you mean retry.attempts?"),
        ("[profiles.a]\nstraem = 'live'", {}, "profiles.a.straem is not a setting; did you mean stream?"),
        ("[server]\nmax_request_bytes = 0", {}, "server.max_request_bytes: should be greater"),
        ("[retry]\nattempts = 0", {}, "retry.attempts: should be greater than or equal to 1"),
        ("[retry]\nattempts = true", {}, "retry.attempts: should be a number"),
        ("[timeouts]\nstall = nan", {}, "timeouts.stall"),
        ("[policy]\nstream = 'fast'", {}, "'auto', 'live' or 'buffered'"),
        ("[policy]\nskip_checks = ['content_filter']", {}, "policy.skip_checks.0"),
        ("[upstream]\naccept_reasons = ['length']", {}, "length does not mean"),
        ("[upstream]\nurl = 'api.deepseek.com'", {}, "upstream.url: should be a URL"),
        ("[upstream]\nurl = 'https://me:SECRET@host'", {}, "no credentials"),
        ("[upstream]\nurl = 'https://host/v1/chat/completions/'", {}, "take /chat/completions off its end"),
        ("[upstream]\nurl = 'https://host/anthropic/v1/messages'", {}, "take /anthropic/v1/messages off"),
        ("[[fallbacks]]\nurl = 'https://host/v1/responses'", {}, "fallbacks.0.url: should be the base URL"),
        ("", {"FINISH_GUARD_UPSTREAM__API_KEY": '"SECRET"'}, "without quotes"),
        ("[upstream]\nproxy = 'http://me:SECRET/x@host'", {}, "upstream.proxy"),
        ("[upstream]\nproxy = 'http://me:a[SECRET]b@host'", {}, "upstream.proxy: should be a URL"),
        ("[upstream]\nproxy = 'http://127.0.0.999:9'", {}, "upstream.proxy: should be a URL"),
        ("[upstream]\nurl = 'http://127.0.0.999:9'", {}, "upstream.url: should be a URL"),
        ("[upstream]\napi_key = 'SECRET'", {}, "set auth.client_keys"),
        ("[upstream]\napi_key = 'SECRET key'", {}, "upstream.api_key: should be a key"),
        ("[upstream]\nca_file = 'absent.pem'", {}, "upstream.ca_file: there is no file absent.pem"),
        ("[[fallbacks]]\nurl = 'http://b'\napi_key = 'SECRET'", {}, "set auth.client_keys"),
        ("[[fallbacks]]\nname = 'b'", {}, "fallbacks.0.url"),
        ("[fallbacks]\nurl = 'http://b'", {}, "[[fallbacks]]"),
        ("[auth]\nclient_keys = { app = '' }", {}, "auth.client_keys.app"),
        ("[auth.client_keys]\napp = { key = 'SECRET', profile = 'x' }", {}, "app.profile names x, which is not"),
        ("[auth.client_keys]\napp = { key = 'SECRET', profiles = [] }", {}, "did you mean profile?"),
        ("[auth.client_keys]\napp = { profile = 'live' }", {}, "auth.client_keys.app.key"),
        ("[upstream]\napi_key_file = 'sk-SECRET'", {}, "not the key itself"),
        ("[auth]\nprofiles = ['none']", {}, "none, which is not a profile"),
        ("[statuses]\naborted = 200", {}, "statuses.aborted"),
        ("[statuses]\nabort = 424", {}, "statuses.abort is not an error code"),
        ("[server\n", {}, "not valid TOML"),
        ("[server]\nport =\u00a01", {}, "(at line 2, column 7), where there is a NO-BREAK SPACE"),
        ("[server]\r\n\r\nport =\u00a01", {}, "(at line 3, column 7), where there is a NO-BREAK SPACE"),
        ("```toml\n[server]\n```", {}, "Markdown fence"),
        ("[server]\nport =", {}, "(at end of document)"),
        pytest.param("a = " + "[" * 5000, {}, "nested too deeply", id="nesting"),
        ("[server]\nhost = “a”", {}, "LEFT DOUBLE QUOTATION MARK"),
        ("[server]".encode("utf-16"), {}, "not UTF-8"),
        ("", {"FINISH_GUARD_RETRY_ATTEMPTS": "2"}, "(from FINISH_GUARD_RETRY_ATTEMPTS) is not a setting"),
        ("", {"FINISH_GUARD_PORT": "80"}, "did you mean"),
        ("", {"FINISH_GUARD_SERVER__PORT": "http"}, "server.port (from FINISH_GUARD_SERVER__PORT)"),
        ("", {"FINISH_GUARD_AUTH__CLIENT_KEYS": "{SECRET"}, "FINISH_GUARD_AUTH__CLIENT_KEYS starts like"),
    ],
)
def test_invalid_setting_error_is_one_line_without_secrets(file_loader, content, environment, expected_text):
    with pytest.raises(SettingsError) as raised:
        file_loader(content, environment)

    assert expected_text in str(raised.value)
    assert not re.search("SECRET|\n", str(raised.value))


def test_accept_reasons_ignores_interruption_reasons_with_warning(tmp_path, caplog):
    file = tmp_path / "old.toml"
    file.write_text('upstream.accept_reasons = ["abort", "finished", "repetition"]')

    assert load_settings(file, {}, {}).upstream.accept_reasons == ("finished",)
    assert "are ignored" in caplog.text
