"""The profile that an error's hint names must recover the request."""

import re

import pytest

from finish_guard.simulator import mock_raw_response


def get_hinted_profile(response):
    match = re.search(r"The (\w+) profile recovers", response.error["message"])
    return match and match[1]


@pytest.mark.parametrize(
    ("scenario", "options", "expected_profile"),
    [
        pytest.param("length,ok", {}, "batch", id="truncated"),
        pytest.param("length_reasoning,ok", {}, "batch", id="truncated-reasoning"),
        pytest.param("length,ok", {"json_mode": True}, "batch", id="truncated-json"),
        pytest.param("length,ok", {"stream": True}, "chat", id="truncated-stream"),
        pytest.param("length,ok", {"stream": True, "tools": True}, "agent", id="truncated-tool-call"),
        pytest.param("aborted,ok", {"stream": True}, "chat", id="aborted-stream"),
        pytest.param("drop,ok", {"stream": True}, "chat", id="dropped-stream"),
        pytest.param("only_thinking,ok", {"stream": True}, "batch", id="invalid-streamed-text"),
        pytest.param("busy*3,ok", {}, "batch", id="attempts-exhausted"),
    ],
)
def test_hinted_profile_recovers_the_request(guard, scenario, options, expected_profile):
    options = options | {"scenario": scenario, "token_limit": 256}

    assert get_hinted_profile(guard.post_completion(prompt="First", **options)) == expected_profile
    assert guard.post_completion(prompt="Second", profile=expected_profile, **options).outcome == "ok"


@pytest.mark.parametrize(
    ("scenario", "profile"),
    [
        pytest.param("length_context", None, id="context-window-full"),
        pytest.param("loop", None, id="repetition"),
        pytest.param("content_filter", None, id="content-filter"),
        pytest.param("http_402", None, id="no-balance"),
        pytest.param("empty", None, id="resamples-exhausted"),
        pytest.param("length_reasoning", "regenerate", id="regeneration-truncated"),
        pytest.param("busy", "agent", id="use-case-profile-selected"),
    ],
)
def test_no_profile_is_hinted_when_none_would_help(guard, scenario, profile):
    response = guard.post_completion(scenario=scenario, profile=profile, token_limit=8192)

    assert response.status >= 400
    assert get_hinted_profile(response) is None


def test_html_page_hint_names_the_url_and_no_profile(deepseek, guard):
    deepseek.default_response = mock_raw_response(b"<html>Sign in</html>", headers={"content-type": "text/html"})
    message = guard.post_completion().error["message"]

    assert "upstream.url" in message
    assert "profile" not in message


def test_tls_failure_hint_names_the_url_and_no_profile(harness, deepseek):
    proxy = harness.start_proxy(deepseek.url.replace("http://", "https://"))
    message = proxy.post_completion().error["message"]

    assert "TLS" in message
    assert "upstream.url" in message
    assert "profile" not in message


def test_applying_check_hint_returns_the_draft_and_then_the_completion(start_proxy, guard):
    message = guard.post_completion(scenario="only_thinking").error["message"]
    match = re.search(r'use the draft profile.*add "(\w+)" to policy.skip_checks', message)

    assert "<think>" in guard.post_completion(scenario="only_thinking", profile="draft").error["draft"]
    assert start_proxy(policy={"skip_checks": [match[1]]}).post_completion(scenario="only_thinking").outcome == "ok"


def test_check_hint_names_the_setting_when_the_draft_profile_is_forbidden(start_proxy):
    message = start_proxy(auth={"profiles": []}).post_completion(scenario="only_thinking").error["message"]

    assert "policy.draft = true" in message
