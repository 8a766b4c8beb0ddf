"""The size limits on the profile lists of a request."""

import json

import pytest

from finish_guard.server.handler import MAX_PATH_BYTES, MAX_PROFILE_LIST_BYTES
from tests.harness import DIALECT_PATHS, build_request

LARGEST_LIST = "pi," * 169 + "batch"


def send_profiles(guard, location, profile_list):
    if location == "header":
        return guard.post_completion(profile=profile_list)
    return guard.send_request("POST", f"/p/{profile_list}{DIALECT_PATHS['chat']}", json.dumps(build_request()).encode())


@pytest.mark.parametrize("location", ["header", "path"])
def test_a_profile_list_at_the_limit_is_accepted(guard, location):
    assert len(LARGEST_LIST) == MAX_PROFILE_LIST_BYTES
    assert send_profiles(guard, location, LARGEST_LIST).status == 200


@pytest.mark.parametrize(
    ("location", "profile_list", "limit"),
    [
        pytest.param("header", "pi," * 171, MAX_PROFILE_LIST_BYTES, id="header"),
        pytest.param("header", "live," * 8_000, MAX_PROFILE_LIST_BYTES, id="large-header"),
        pytest.param("path", "pi," * 171 + "pi", MAX_PROFILE_LIST_BYTES, id="path"),
        pytest.param("path", "live," * 8_000, MAX_PATH_BYTES, id="large-path"),
    ],
)
def test_a_larger_profile_list_is_rejected_and_not_recorded(deepseek, guard, location, profile_list, limit):
    response = send_profiles(guard, location, profile_list)

    assert (response.status, response.error["code"]) == (400, "invalid_request")
    assert f"limit of {limit} bytes" in response.error["message"]
    assert not guard.last_record.profiles
    assert not deepseek.requests
