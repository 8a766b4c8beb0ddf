import httpx
import pytest

from finish_guard.settings import Settings
from finish_guard.upstream.host import UpstreamHost


@pytest.mark.parametrize(
    ("base", "path", "url"),
    [
        pytest.param("http://host", "/v1/tools/search", "http://host/v1/tools/search", id="no-base-version"),
        pytest.param("http://host/v1", "/v1/tools/search", "http://host/v1/tools/search", id="same-version"),
        pytest.param(
            "http://host/gateway/beta", "/v1/tools/search", "http://host/gateway/v1/tools/search", id="beta-base"
        ),
        pytest.param("http://beta", "/v1/tools/search", "http://beta/v1/tools/search", id="host-named-beta"),
        pytest.param("http://host/v1", "/models", "http://host/v1/models", id="unversioned-path"),
    ],
)
def test_url_contains_one_version_segment(base, path, url):
    settings = Settings(upstream={"url": base})
    assert UpstreamHost("primary", settings.upstream, settings, httpx.AsyncBaseTransport()).build_url(path, "") == url
