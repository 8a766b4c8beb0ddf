"""The inputs of the forwarder."""

from msgspec import Struct

from finish_guard.dialects.base import Dialect
from finish_guard.forwarding.downstream import Downstream
from finish_guard.forwarding.resource_limiter import Permit
from finish_guard.models.headers import Headers
from finish_guard.models.records import RequestRecord
from finish_guard.models.request import RequestParams
from finish_guard.settings import Settings
from finish_guard.settings.policy import Policy


class ProxyRequest(Struct, frozen=True):
    """An admitted request on any path."""

    method: str
    path: str
    query: str
    headers: Headers
    dialect: Dialect
    record: RequestRecord
    permit: Permit
    downstream: Downstream
    settings: Settings  # A reload does not change the settings of a request that has started.
    client_name: str | None = None


class RequestContext(Struct, frozen=True):
    """A request for a completion, with its body read and parsed."""

    request: ProxyRequest
    body: bytes
    params: RequestParams
    policy: Policy
    adaptations: tuple[str, ...] = ()  # Those that `body` and `params` already have.

    @property
    def is_monitor_only_stream(self) -> bool:
        """A stream under `enforce = false`, in which nothing is buffered and nothing is added."""
        return self.params.stream and not self.policy.enforce
