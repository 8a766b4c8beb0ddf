"""The Compose and Kubernetes files pass real validators, and agree with the proxy's settings."""

import re
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from finish_guard.server.process import _SHUTDOWN_FLUSH_TIMEOUT_SECONDS
from finish_guard.settings import load_settings
from finish_guard.simulator.scenarios import TEXT
from tests.deploy.daemons import REPO
from tests.process import build_clean_environment
from tests.reporting_port import get_readable_paths

DOCKER = REPO / "docker"
KUBERNETES_FILES = ["sidecar.yaml", "replicas.yaml"]
KEYLESS_COMPOSE_FILES = ["compose.yaml", "compose.simulator.yaml"]


def load_compose_services(files):
    """Returns the services after Compose has validated and merged `files`."""
    command = ["docker-compose", *(f"--file={DOCKER / file_name}" for file_name in files), "config"]
    environment = build_clean_environment(DEEPSEEK_API_KEY="sk-own")
    return yaml.safe_load(subprocess.check_output(command, env=environment))["services"]


def parse_duration(duration):
    return sum(int(count) * {"m": 60, "s": 1}[unit] for count, unit in re.findall(r"(\d+)([ms])", duration))


def load_resources(name):
    return {resource["kind"]: resource for resource in yaml.safe_load_all((DOCKER / "kubernetes" / name).read_text())}


def load_pod(name):
    pod = load_resources(name)["Deployment"]["spec"]["template"]["spec"]
    containers = {container["name"]: container for container in pod.get("initContainers", []) + pod["containers"]}
    return pod, containers


def load_container_settings(container, directory):
    """Loads the container's settings, with the image's variable and the secrets that the manifest requires."""
    environment = {"FINISH_GUARD_SERVER__HOST": "0.0.0.0"}
    for variable in container["env"]:
        environment[variable["name"]] = variable.get("value", '{"a-team": "its-key"}')
    [mount] = container["volumeMounts"]
    assert environment["FINISH_GUARD_UPSTREAM__API_KEY_FILE"] == mount["mountPath"] + "/api-key"
    (directory / "api-key").write_text("sk-held\n")
    return load_settings(None, environment | {"FINISH_GUARD_UPSTREAM__API_KEY_FILE": str(directory / "api-key")}, {})


@pytest.mark.parametrize("files", [KEYLESS_COMPOSE_FILES[:1], KEYLESS_COMPOSE_FILES], ids=["with a key", "keyless"])
def test_compose_app_uses_sidecar_whose_grace_period_covers_drain(files):
    services = load_compose_services(files)
    sidecar = services["finish-guard"]
    app = services["app"]
    server = load_settings(None, sidecar["environment"], {}).server
    assert parse_duration(sidecar["stop_grace_period"]) > server.drain + _SHUTDOWN_FLUSH_TIMEOUT_SECONDS
    assert "ports" not in sidecar and "finish-guard" in app["depends_on"]
    assert app["environment"]["DEEPSEEK_BASE_URL"] == f"http://finish-guard:{server.port}/v1"


def test_keyless_app_prints_success_retry_and_error(guard, deepseek):
    services = load_compose_services(KEYLESS_COMPOSE_FILES)
    upstream = load_settings(None, services["finish-guard"]["environment"], {}).upstream
    assert upstream.url == f"http://simulator:{services['simulator']['command'][-1]}"

    _, script, *models = services["app"]["command"]
    environment = build_clean_environment(**services["app"]["environment"] | {"DEEPSEEK_BASE_URL": guard.url + "/v1"})
    output = subprocess.check_output([sys.executable, DOCKER / script[1:], *models], env=environment, text=True)
    successful, retried, truncated = output.splitlines()
    assert successful.endswith(TEXT) and retried.endswith(TEXT)
    assert "HTTP 422" in truncated and "output_truncated" in truncated
    assert len(deepseek.requests) == 4


@pytest.mark.parametrize("version", ["1.29", "1.37"])
@pytest.mark.parametrize("name", KUBERNETES_FILES)
def test_kubernetes_schemas_accept_every_field(name, version):
    for resource in load_resources(name).values():
        kubernetes_validate.validate(resource, version, strict=True)
        resource["spec"]["misspelled"] = True
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(resource, version, strict=True)


@pytest.mark.parametrize("name", KUBERNETES_FILES)
def test_pod_grace_period_covers_drain_and_probes_are_reachable(name, tmp_path):
    pod, containers = load_pod(name)
    container = containers["finish-guard"]
    settings = load_container_settings(container, tmp_path)
    server = settings.server
    reporting = settings.reporting
    assert pod["terminationGracePeriodSeconds"] > server.drain + _SHUTDOWN_FLUSH_TIMEOUT_SECONDS

    hosts = {server.port: server.host, reporting.port: reporting.host or server.host}
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    probes = [value["httpGet"] for key, value in container.items() if key.endswith("Probe")]
    assert {hosts[ports[probe["port"]]] for probe in probes} == {"0.0.0.0"}
    assert {probe["path"] for probe in probes} == {"/healthz", "/readyz"}


@pytest.mark.parametrize("name", KUBERNETES_FILES)
def test_cluster_can_read_only_probes_and_metrics(name, tmp_path):
    _, containers = load_pod(name)
    settings = load_container_settings(containers["finish-guard"], tmp_path)

    assert get_readable_paths(settings, local_address="192.0.2.1") == {"/healthz", "/readyz", "/metrics"}


def test_sidecar_listens_only_inside_its_pod(tmp_path):
    _, containers = load_pod("sidecar.yaml")
    server = load_container_settings(containers["finish-guard"], tmp_path).server
    assert containers["finish-guard"]["restartPolicy"] == "Always"
    assert server.host == "127.0.0.1"
    assert {"name": "DEEPSEEK_BASE_URL", "value": f"http://127.0.0.1:{server.port}/v1"} in containers["app"]["env"]


def test_replicas_match_selectors_and_serve_until_marked_unready(tmp_path):
    resources_by_kind = load_resources("replicas.yaml")
    container = load_pod("replicas.yaml")[1]["finish-guard"]
    settings = load_container_settings(container, tmp_path)
    readiness = container["readinessProbe"]
    assert settings.server.lame_duck > readiness["periodSeconds"] * readiness["failureThreshold"]
    assert settings.auth.client_keys and not settings.auth.trust_network

    deployment = resources_by_kind["Deployment"]
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert resources_by_kind["Service"]["spec"]["selector"] == labels
    assert resources_by_kind["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    assert (
        resources_by_kind["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    )
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert [ports[port["targetPort"]] for port in resources_by_kind["Service"]["spec"]["ports"]] == [
        settings.server.port
    ]


def test_nginx_timeout_and_body_limit_cover_proxy_defaults():
    defaults = load_settings(None, {}, {})
    directives = dict(re.findall(r"^\s*(\w+) (\w+);", (DOCKER / "nginx.conf").read_text(), re.MULTILINE))
    assert parse_duration(directives["proxy_read_timeout"]) > defaults.timeouts.hold_json_headers
    assert directives["client_max_body_size"] == f"{defaults.server.max_upload_bytes >> 20}m"
