"""Builds and runs the Dockerfile with buildah. IMAGE_STORE names a reusable store that has the base image."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from finish_guard.simulator.mock_response import mock_completion
from finish_guard.simulator.scenarios import TEXT
from tests.deploy.daemons import REPO, find_free_port
from tests.harness import DIALECT_PATHS, build_request, wait_until
from tests.process import build_clean_environment

USER_ID = 10001


class Container:
    def __init__(self, store):
        self._buildah = ["buildah", f"--root={store}/root", f"--runroot={store}/run", "--storage-driver=vfs"]
        self.image = json.loads(self.run_buildah("inspect", "--type=image", "finish-guard"))["Docker"]
        self.config = self.image["config"]
        self.name = self.run_buildah("from", "--pull-never", "finish-guard")
        self.root = Path(self.run_buildah("mount", self.name))

    def run_buildah(self, *arguments):
        return subprocess.check_output([*self._buildah, *arguments], text=True).strip()

    def start(self, command, environment, *options):
        """Runs `command` with the image's user and environment, on the host network."""
        options = [
            "--isolation=chroot",
            "--cap-drop=all",
            *options,
            *(f"--env={name}={value}" for name, value in environment.items()),
        ]
        return subprocess.Popen(
            [*self._buildah, "run", *options, self.name, "--", *command],
            env=build_clean_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run_command(self, command, environment, *options):
        with self.start(command, environment, *options) as process:
            return process.wait(60)

    def is_healthy(self, environment, *options):
        return self.run_command(self.config["Healthcheck"]["Test"][1:], environment, *options) == 0

    @contextmanager
    def run_server(self, environment, *options):
        """Yields the buildah process, whose `server` attribute is the entry point's process."""
        with self.start(self.config["Entrypoint"] + self.config["Cmd"], environment, *options) as process:
            try:
                assert any("base_url" in line for line in process.stdout)
                [process.server] = [child for child in _list_descendants(process) if child.name() == "finish-guard"]
                yield process
            finally:
                for child in _list_descendants(process):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()


def _list_descendants(process):
    return psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    temporary_directory = tmp_path_factory.mktemp("store")
    store = os.environ.get("IMAGE_STORE", temporary_directory)
    try:
        subprocess.run([REPO / "docker/build-without-registry.sh", store, "--build-arg=EXTRAS=otel"], check=True)
        container = Container(store)
        yield container
        container.run_buildah("rm", container.name)
        container.run_buildah("rmi", "--prune")
    finally:
        shutil.rmtree(temporary_directory)


@pytest.fixture
def environment(deepseek):
    return {
        "FINISH_GUARD_SERVER__HOST": "127.0.0.1",
        "FINISH_GUARD_SERVER__PORT": find_free_port(),
        "FINISH_GUARD_UPSTREAM__URL": deepseek.url,
    }


def test_container_runs_as_non_root_writes_nothing_and_drains_on_sigterm(container, environment, harness, deepseek):
    def post_completion(**request):
        url = f"http://127.0.0.1:{environment['FINISH_GUARD_SERVER__PORT']}{DIALECT_PATHS['chat']}"
        return harness.client.post(url, json=build_request(**request))

    assert not container.is_healthy(environment)
    with container.run_server(environment) as process, ThreadPoolExecutor() as pool:
        assert process.server.uids().real == USER_ID
        assert container.is_healthy(environment)
        assert post_completion().content == deepseek.responses[-1]
        assert post_completion(model="simulate:length").json()["error"]["code"] == "output_truncated"

        assert post_completion(tools=True).headers["x-finish-guard-verdict"] == "complete"
        assert (
            post_completion(tools=True, model="simulate:bare_tool_call").json()["error"]["code"] == "invalid_tool_call"
        )
        assert any("finish_guard.validation.schemas.worker" in child.cmdline() for child in process.server.children())

        deepseek.reset()
        deepseek.enqueue_responses(mock_completion(TEXT, chunk_delay=0.2))  # Takes longer than server.lame_duck.
        response_future = pool.submit(post_completion, stream=True)
        wait_until(lambda: deepseek.requests)
        process.server.terminate()
        assert response_future.result().content == deepseek.responses[-1]
        assert process.wait(60) == 0
    assert not [path for path in container.root.rglob("*") if path.lstat().st_uid == USER_ID]


def test_health_check_uses_settings_file_with_tls(container, environment, pki, tmp_path):
    port = environment.pop("FINISH_GUARD_SERVER__PORT")
    shutil.copy(pki.server_cert, tmp_path / "cert.pem")
    shutil.copy(pki.server_key, tmp_path / "key.pem")
    (tmp_path / "config.toml").write_text(f'server = {{port={port}, tls_cert="/mnt/cert.pem", tls_key="/mnt/key.pem"}}')
    tmp_path.chmod(0o755)
    environment["FINISH_GUARD_CONFIG"] = "/mnt/config.toml"
    volume = f"--volume={tmp_path}:/mnt:ro"
    with container.run_server(environment, volume):
        assert container.is_healthy(environment, volume)


def test_image_has_locked_versions_and_extra_but_no_pip(container):
    locked = {line.split()[0] for line in (REPO / "requirements.lock").read_text().splitlines()}
    metadata_paths = container.root.glob("opt/finish-guard/lib/*/site-packages/*.dist-info")
    installed = {"==".join(path.stem.lower().split("-")).replace("_", "-") for path in metadata_paths}
    assert [requirement.partition("==")[0] for requirement in installed - locked] == ["finish-guard"]
    assert container.run_command(["python", "-c", "import opentelemetry.sdk.trace"], {}) == 0
    assert [path.name for path in container.root.glob("opt/finish-guard/lib/*")] == ["python3.15"]


def test_image_contains_no_build_host_configuration(container):
    assert {variable.partition("=")[0] for variable in container.config["Env"]} == {
        "PATH",
        "PYTHONDONTWRITEBYTECODE",
        "FINISH_GUARD_SERVER__HOST",
    }
    for path in ("etc/pip.conf", "run/secrets/pip-ca", "etc/apt/sources.list", "source", "root/.cache"):
        assert not (container.root / path).exists(), path
    assert not list(container.root.glob("usr/local/share/ca-certificates/*"))
    assert "://" not in json.dumps(container.image)
