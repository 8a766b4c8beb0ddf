"""Escaped delimiters and profile segments in a request's path."""

from itertools import product

import pytest

from finish_guard.server import routes
from tests.fuzz.mutation import HEADER_BYTES
from tests.fuzz.routes import check_input


@pytest.mark.parametrize("name", ["org%2Fname", "org%2fname", "ft%3Aorg%40a%2Bb", "ft:org@a+b", "a%20b%2Fc"])
def test_escaped_delimiters_arrive_as_sent(deepseek, start_proxy, name):
    guard = start_proxy(upstream={"api_key": "sk-held-9876"}, auth={"trust_network": True})
    guard.send_request("GET", f"/v1/models/{name}")

    assert [request.path for request in deepseek.requests] == [f"/models/{name}"]


def test_completion_path_keeps_escaped_slash_before_endpoint():
    route = routes.parse_route(b"/deployments/org%2Fname/chat/completions")

    assert route.is_completion_endpoint
    assert route.upstream_path == "/deployments/org%2Fname/chat/completions"


@pytest.mark.parametrize(
    ("path", "expected_outcome"),
    [
        pytest.param("/models%2Fx", "path_not_open", id="suffix"),
        pytest.param("/%2Fmodels", "path_not_open", id="leading"),
        pytest.param("/v1%2Fmodels", "path_not_open", id="version"),
        pytest.param("/models/..%2Fuser%2Fbalance", "invalid_request", id="traversal"),
        pytest.param("/models/x%2F..%2F..%2Fuser/balance", "invalid_request", id="nested-traversal"),
        pytest.param("/models/x%252Fy", "invalid_request", id="double-encoded"),
    ],
)
def test_an_escaped_slash_does_not_bypass_open_paths(deepseek, start_proxy, path, expected_outcome):
    guard = start_proxy(upstream={"api_key": "sk-held-9876"}, auth={"trust_network": True})

    assert guard.send_request("GET", path).outcome == expected_outcome
    assert not deepseek.requests


def test_no_delimiter_combination_bypasses_validation():
    separators = ["/", "%2F", "%2f/", ";a%2F", "%3Ba/"]
    segments = ["v1", "p", "chat", "completions", "messages", ""]
    for parts in product(segments, separators, segments, separators, segments):
        check_input(bytes(HEADER_BYTES) + ("/" + "".join(parts)).encode())


@pytest.mark.parametrize(
    ("path", "expected_profiles", "expected_path"),
    [
        pytest.param("/p/batch/v1/chat/completions", ("batch",), "/chat/completions", id="first"),
        pytest.param("/v1/p/batch/chat/completions", ("batch",), "/chat/completions", id="after-v1"),
        pytest.param("/v1/p/batch/models", ("batch",), "/models", id="models"),
        pytest.param("/beta/p/batch/completions", ("batch",), "/beta/completions", id="after-beta"),
        pytest.param("/anthropic/p/agent/v1/messages", ("agent",), "/anthropic/v1/messages", id="after-anthropic"),
        pytest.param("/anthropic/v1/p/agent/messages", ("agent",), "/anthropic/v1/messages", id="after-anthropic-v1"),
        pytest.param(
            "/p/batch/v1/p/draft%2Cresume/responses", ("batch", "draft", "resume"), "/responses", id="multiple"
        ),
        pytest.param("/v1/models/p/name", (), "/models/p/name", id="model-name"),
        pytest.param("/v1/p", (), "/p", id="no-name"),
    ],
)
def test_a_profile_may_be_appended_to_any_base_url(path, expected_profiles, expected_path):
    route = routes.parse_route(path.encode())

    assert route.profiles == expected_profiles
    assert route.upstream_path == expected_path
