"""No encoding of a path reaches a completion endpoint without validation."""

import posixpath
import re
from urllib.parse import unquote

from finish_guard.models.errors import ProxyError
from finish_guard.server import routes
from tests.fuzz.mutation import HEADER_BYTES
from tests.harness import DIALECT_PATHS

_COMPLETION_SUFFIXES = ("/completions", "/messages", "/responses")


def generate_seeds():
    for path in (*DIALECT_PATHS.values(), "/models/a%2Fb", "/v1/v1//Chat/%63ompletions;x/", "/a/%2e%2e/messages/.;"):
        for profiles in ("", "/p/buffered,resume", "/v1/p/batch"):
            yield bytes(HEADER_BYTES) + (profiles + path).encode()


def check_input(data):
    try:
        route = routes.parse_route(data[HEADER_BYTES:])
    except ProxyError as error:
        assert error.detail.code == "invalid_request"
        return
    assert re.fullmatch(r"/[!-~]*", route.path) and not {"?", "#", "\\"} & set(route.path)
    assert not {".", ".."} & set(route.path.split("/"))
    without_parameters = re.sub(r";[^/]*", "", route.path)  # some servers strip them before decoding
    if any(_normalize_leniently(path).endswith(_COMPLETION_SUFFIXES) for path in (route.path, without_parameters)):
        assert route.is_completion_endpoint
    reparsed = routes.parse_route(b"/v1" + route.path.encode())
    assert (reparsed.path, reparsed.dialect) == (route.path, route.dialect)


def _normalize_leniently(path):
    return posixpath.normpath(re.sub(r";[^/]*", "", unquote(unquote(path)))).lower()
