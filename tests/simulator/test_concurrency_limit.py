"""The simulator's limit on concurrent requests."""

import httpx
import pytest

from finish_guard.simulator.concurrency_limit import CONTROL_PATH
from tests import process
from tests.harness import DIALECT_PATHS, build_request, wait_until


def test_limit_applies_to_each_key_and_model_until_the_response_ends(harness, deepseek):
    def post_completion(api_key="a", **fields):
        headers = {"authorization": f"Bearer {api_key}"}
        return harness.client.post(url, json=build_request(**fields), headers=headers)

    url = deepseek.url + DIALECT_PATHS["chat"]
    deepseek.concurrency.limit = 1
    stall_headers = {"x-api-key": "a", "x-simulate": "stall"}
    with harness.client.stream("POST", url, json=build_request(stream=True), headers=stall_headers):
        rejected = post_completion()
        assert rejected.status_code == 429
        assert "concurrency is 2, which exceeds your concurrency limit of 1 based" in rejected.text
        assert post_completion(api_key="b").status_code == 200
        assert post_completion(model="deepseek-pro").status_code == 200
    wait_until(lambda: deepseek.concurrency.in_flight == 0)
    assert post_completion().status_code == 200
    assert deepseek.concurrency.rejection_count == 1


@pytest.mark.slow
def test_simulate_command_can_hide_the_limit_and_change_it_while_running():
    with (
        process.start_cli("simulate", "--port", 0, "--concurrency-limit", 0, "--hide-limit") as simulator,
        httpx.Client(base_url=simulator.url, trust_env=False) as client,
    ):
        rejected = client.post(DIALECT_PATHS["chat"], json=build_request())
        assert rejected.status_code == 429
        assert rejected.json()["error"]["message"] == "Too many requests."
        assert client.put(CONTROL_PATH, content="-1").status_code == 400
        for limit, expected_status in [("1", 200), ("0", 429), ("null", 200)]:
            assert client.put(CONTROL_PATH, content=limit).status_code == 200
            assert client.post(DIALECT_PATHS["chat"], json=build_request()).status_code == expected_status
