"""Reloads the settings of a proxy subprocess with SIGHUP."""

import json
import os
import pty
import signal
import ssl
from contextlib import ExitStack

import httpx
import pytest
import trustme

from finish_guard.settings import UpstreamSettings, load_settings
from finish_guard.settings.reloading import merge_settings
from finish_guard.simulator import mock_completion, mock_http_error
from tests import process
from tests.harness import DIALECT_PATHS, build_request, wait_until

pytestmark = pytest.mark.slow


class ReloadableProxy:
    def __init__(self, directory, stack):
        self.config = directory / "config.toml"
        self.key = directory / "key"
        self.log = directory / "log"
        self._stack = stack

    def start(self, upstream, config):
        self.config.write_text(config)
        log = self._stack.enter_context(self.log.open("w"))
        self.process = self._stack.enter_context(
            process.start_proxy_process(upstream.url, "--config", self.config, stderr=log)
        )
        self.client = self._stack.enter_context(httpx.Client(base_url=self.process.url, trust_env=False, timeout=20))

    def reload(self, config):
        """Writes `config`, sends SIGHUP, and returns the log line with the result."""
        previous_count = len(self._read_reload_logs())
        self.config.write_text(config)
        self.process.send_signal(signal.SIGHUP)
        return wait_until(lambda: self._read_reload_logs()[previous_count:])[0]

    def post_completion(self, key="any"):
        return self.client.post(DIALECT_PATHS["chat"], json=build_request(), headers={"authorization": f"Bearer {key}"})

    def _read_reload_logs(self):
        return [json.loads(line) for line in self.log.read_text().splitlines() if "reloaded" in line]


@pytest.fixture
def reloadable_proxy(tmp_path):
    with ExitStack() as stack:
        yield ReloadableProxy(tmp_path, stack)


def test_reload_applies_keys_policy_and_profiles_without_interrupting_streams(deepseek, reloadable_proxy):
    key_file_setting = f"upstream.api_key_file = '{reloadable_proxy.key}'\n"
    reloadable_proxy.key.write_text("sk-old")
    reloadable_proxy.start(deepseek, key_file_setting + "auth.client_keys.old = 'old-key'")
    deepseek.enqueue_responses(
        mock_completion("word " * 30, chunk_delay=0.05),
        mock_completion("Hel", finish_reason="length"),
        mock_completion("Hel", finish_reason="length"),
    )

    old_key = {"authorization": "Bearer old-key"}
    with reloadable_proxy.client.stream(
        "POST", DIALECT_PATHS["chat"], json=build_request(stream=True), headers=old_key
    ) as stream:
        reloadable_proxy.key.write_text("sk-new")
        log_line = reloadable_proxy.reload(
            key_file_setting + "policy.draft = true\nprofiles.lax.length = 'allow'\n"
            "auth.client_keys = { new = 'new-key', lax = { key = 'lax-key', profile = 'lax' } }"
        )
        assert (log_line["event"], log_line.get("needs_restart")) == ("settings reloaded", None)
        assert reloadable_proxy.post_completion("old-key").status_code == 401
        assert reloadable_proxy.post_completion("new-key").json()["error"]["draft"] == "Hel"
        assert reloadable_proxy.post_completion("lax-key").headers["x-finish-guard-verdict"] == "allowed"
        assert stream.read() == deepseek.responses[0]

    assert [request.headers["authorization"] for request in deepseek.requests] == [
        f"Bearer sk-{version}" for version in ("old", "new", "new")
    ]
    assert reloadable_proxy.client.get("/metrics", headers=old_key).status_code == 401
    assert 'verdict="invalid_client_key"' in reloadable_proxy.client.get("/metrics", auth=("", "new-key")).text


def test_invalid_file_or_restart_only_change_keeps_old_value(deepseek, reloadable_proxy):
    reloadable_proxy.start(deepseek, "auth.client_keys.app = 'key'\nserver.max_in_flight = 50")

    log_line = reloadable_proxy.reload("auth.client_keys.app = 'other'\npolicy.strem = 'live'")
    assert (log_line["event"], "policy.strem is not a setting" in log_line["why"]) == ("settings not reloaded", True)
    assert (
        reloadable_proxy.post_completion("key").status_code,
        reloadable_proxy.post_completion("other").status_code,
    ) == (200, 401)

    for _ in range(2):
        log_line = reloadable_proxy.reload("server.root_path = '/llm'\nserver.max_in_flight = 50")
        assert (log_line["level"], log_line["needs_restart"]) == ("warning", "server.root_path,auth.client_keys")
    assert (
        reloadable_proxy.post_completion("key").status_code,
        reloadable_proxy.post_completion("other").status_code,
    ) == (200, 401)


def test_ejected_host_stays_ejected_after_reload(harness, deepseek, reloadable_proxy):
    fallback_server = harness.start_simulator()
    config = (
        f"retry.skip_after = 1\nretry.backoff = 0\n[[fallbacks]]\nurl = '{fallback_server.url}'\napi_key = 'sk-%s'\n"
    )
    config = "auth.trust_network = true\n" + config
    reloadable_proxy.start(deepseek, config % "old")
    deepseek.enqueue_responses(mock_http_error(500, "down"))
    reloadable_proxy.post_completion()
    reloadable_proxy.reload(config % "new")
    reloadable_proxy.post_completion()

    assert len(deepseek.requests) == 1
    assert [request.headers["authorization"] for request in fallback_server.requests] == [
        "Bearer sk-old",
        "Bearer sk-new",
    ]


def test_replaced_key_stays_redacted(deepseek, start_proxy):
    guard = start_proxy(upstream={"api_key": "sk-old-1234"}, auth={"trust_network": True})
    current_settings = guard.server.app.settings
    guard.server.reload(
        current_settings.model_copy(
            update={"upstream": UpstreamSettings(**dict(current_settings.upstream) | {"api_key": "sk-new"})}
        )
    )
    deepseek.enqueue_responses(mock_http_error(401, "sk-old-1234 is revoked"))

    assert b"**** is revoked" in guard.post_completion().body
    assert deepseek.requests[0].headers["authorization"] == "Bearer sk-new"


def test_a_renewed_certificate_is_served(deepseek, reloadable_proxy, tmp_path):
    def renew_certificate():
        authority = trustme.CA()
        client_context = ssl.create_default_context()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
        authority.configure_trust(client_context)
        return client_context

    config = f"server.tls_cert = '{tmp_path / 'pem'}'"
    renew_certificate()
    reloadable_proxy.start(deepseek, config)
    client_context = renew_certificate()
    reloadable_proxy.reload(config)
    (tmp_path / "pem").write_text("half written")

    assert "server.tls_cert" in reloadable_proxy.reload(config)["why"]
    assert (
        httpx.get(reloadable_proxy.process.url + "/healthz", verify=client_context, trust_env=False).status_code == 200
    )


def test_key_is_not_reloaded_when_upstream_url_changes(tmp_path):
    def load_upstream_settings(url, key):
        (tmp_path / "key").write_text(key)
        return load_settings(
            None, {}, {"upstream.url": url, "upstream.api_key_file": tmp_path / "key", "auth.trust_network": 1}
        )

    merged, restart_required = merge_settings(
        load_upstream_settings("http://a", "sk-a"), load_upstream_settings("http://b", "sk-b")
    )

    assert (merged.upstream.url, merged.upstream.get_api_key().get_secret_value()) == ("http://a", "sk-a")
    assert restart_required == ["upstream.url"]


def test_only_connection_timeouts_require_restart():
    current_settings = load_settings(None, {}, {})
    merged, restart_required = merge_settings(
        current_settings, load_settings(None, {}, {f"timeouts.{name}": 7 for name, _ in current_settings.timeouts})
    )

    assert restart_required == ["timeouts.connect", "timeouts.client"]
    assert merged.timeouts.queue == 7


def test_terminal_hangup_stops_proxy(deepseek):
    master_fd, slave_fd = pty.openpty()
    with process.start_proxy_process(deepseek.url, stderr=slave_fd, FINISH_GUARD_SERVER__LAME_DUCK="0") as proxy:
        os.close(slave_fd)
        os.close(master_fd)
        proxy.send_signal(signal.SIGHUP)

        assert proxy.wait(10) == 0
