"""How the load balancer configurations in docker/ handle replicas and the reporting endpoints."""

from http.client import HTTPSConnection

import httpx
import pytest

from finish_guard.simulator.scenarios import TEXT
from tests.deploy import daemons
from tests.harness import DIALECT_PATHS, ClientResponse, build_request, wait_until


@pytest.fixture(params=daemons.BALANCERS)
def start_balancer(request, exit_stack, tmp_path, pki):
    """A function that starts a load balancer in front of two ports."""
    return lambda *ports: exit_stack.enter_context(daemons.BALANCERS[request.param](tmp_path, pki, *ports))


@pytest.fixture
def post_completion(pki):
    def post_completion(balancer, **request):
        response = client.post(balancer.url + DIALECT_PATHS["chat"], json=build_request(**request))
        return ClientResponse(response.status_code, response.headers, response.content, aborted=False)

    with httpx.Client(verify=pki.create_client_context(), trust_env=False, timeout=30) as client:
        yield post_completion


@pytest.fixture
def get_path(pki):
    def get_path(balancer, path):
        """Uses http.client, which does not normalize `path`."""
        connection = HTTPSConnection("127.0.0.1", balancer.port, timeout=20, context=context)
        connection.request("GET", path, headers={"connection": "close"})
        with connection.getresponse() as response:
            return response.status, "x-request-id" in response.headers

    context = pki.create_client_context()
    return get_path


def test_proxy_errors_are_not_retried_and_eject_no_replica(start_balancer, start_proxy, post_completion, deepseek):
    replicas = [start_proxy(retry={"attempts": 1}) for _ in range(2)]
    balancer = start_balancer(*(replica.port for replica in replicas))
    for scenario, status in [("busy", 503), ("drop", 502), ("http_500", 500), ("http_402", 402), ("length", 422)] * 4:
        assert post_completion(balancer, model=f"simulate:{scenario}").status == status
    assert [post_completion(balancer).text for _ in range(4)] == [TEXT] * 4
    assert len(deepseek.requests) == 24
    wait_until(lambda: all(any(record.status == 200 for record in replica.records) for replica in replicas))


def test_replica_shutdown_fails_no_request(start_balancer, start_proxy, post_completion, deepseek):
    stopped_replica = start_proxy()
    running_replica = start_proxy()
    balancer = start_balancer(stopped_replica.port, running_replica.port)
    stopped_replica.server.should_exit = True
    wait_until(lambda: not daemons.is_listening(stopped_replica.port))

    assert [post_completion(balancer).text for _ in range(4)] == [TEXT] * 4
    assert len(deepseek.requests) == 4


def build_path_variants(name):
    encoded = f"%{ord(name[0]):x}{name[1:]}"
    suffixes = [name, name + "/", name + "?a=b", name + "#a", name + ";a", name.upper(), encoded]
    prefixes = ["/", "//", "/%2F", "/./", "/v1/", "/v1/../", "/p/live/", "/deepseek/", "/deepseek%2F"]
    return [prefix + suffix for prefix in prefixes for suffix in suffixes]


@pytest.mark.parametrize("name", ["metrics", "status"])
def test_reporting_endpoints_are_blocked_under_every_path_variant(start_balancer, start_proxy, get_path, name):
    guard = start_proxy(server={"root_path": "/deepseek"})
    balancer = start_balancer(guard.port, guard.port)
    assert guard.send_request("GET", f"/{name}").status == guard.send_request("GET", f"/deepseek/{name}").status == 200
    for path in [*build_path_variants(name), f"{balancer.url}/{name}"]:
        status, is_from_proxy = get_path(balancer, path)
        assert (status in (400, 404), is_from_proxy) == (True, False), path
    assert get_path(balancer, "/v1/models") == (200, True)
