"""The health, metrics and status endpoints. None of them depends on an upstream."""

from collections.abc import Awaitable, Callable
from ipaddress import ip_address

from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from starlette.types import Scope

from finish_guard.models.errors import ErrorDetail
from finish_guard.models.headers import Headers, get_header
from finish_guard.models.records import ConcurrencyByUpstream, ResourceUsage, get_or_create_request_id
from finish_guard.observability.metrics import CONTENT_TYPE, MetricsSink
from finish_guard.observability.status.history import RequestHistory
from finish_guard.settings import Settings

ADMIN_PATHS = frozenset({"/healthz", "/readyz", "/metrics", "/status", "/status/"})
_REPORT_PATHS = frozenset({"/metrics", "/status"})
_READ_METHODS = ["GET", "HEAD"]
_AUTH_CHALLENGE = {"www-authenticate": 'Basic realm="finish-guard: the password is a client key"'}
_MISSING_KEY_ERROR = ErrorDetail("invalid_client_key", hint="Send a client key as the password or as a Bearer token.")


def create_admin_app(
    is_ready: Callable[[], bool], reports: list[APIRouter], can_read_reports: Callable[[Headers], bool]
) -> FastAPI:
    """Creates an application with `/healthz`, `/readyz` and the routers in `reports`."""
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,  # FastAPI's redirects would omit `server.root_path`.
        # FastAPI's built-in telemetry would export exception messages.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )

    @app.middleware("http")
    async def authorize_request(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        request_id = get_or_create_request_id(get_header(request.headers.raw, b"x-request-id"))
        if reports and request.scope["path"] in _REPORT_PATHS and not can_read_reports(request.headers.raw):
            response: Response = JSONResponse(
                {"error": _MISSING_KEY_ERROR.to_error_object(request_id, 0)}, 401, _AUTH_CHALLENGE
            )
        else:
            response = await call_next(request)
        response.headers["x-request-id"] = request_id
        return response

    @app.api_route("/healthz", methods=_READ_METHODS)
    async def get_health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.api_route("/readyz", methods=_READ_METHODS)
    async def get_readiness() -> Response:
        return JSONResponse({"status": "ready"}) if is_ready() else JSONResponse({"status": "draining"}, 503)

    for report in reports:
        app.include_router(report)
    return app


def is_browser_request(scope: Scope) -> bool:
    """Whether a browser navigated to this URL. Some API clients also accept HTML, but they send an API key."""
    headers = dict(scope["headers"])
    has_key = b"x-api-key" in headers or headers.get(b"authorization", b"").lower().startswith(b"bearer ")
    return scope["method"] == "GET" and b"text/html" in headers.get(b"accept", b"") and not has_key


# The handlers are coroutines, so they run on the event loop: the only thread that accesses their data.


def create_metrics_router(metrics: MetricsSink) -> APIRouter:
    router = APIRouter()

    @router.api_route("/metrics", methods=_READ_METHODS)
    async def get_metrics() -> Response:
        return Response(metrics.render_exposition(), media_type=CONTENT_TYPE)

    return router


def create_status_router(
    history: RequestHistory,
    resource_usage: ResourceUsage,
    get_settings: Callable[[], Settings],
    get_concurrency: Callable[[], ConcurrencyByUpstream],
    get_main_port: Callable[[], int | None],
) -> APIRouter:
    """`get_main_port` returns None unless the page is served on `reporting.port`."""
    router = APIRouter()
    root_path = get_settings().server.root_path

    @router.api_route("/status", methods=_READ_METHODS)
    async def get_status_page(request: Request) -> Response:
        # Imported on first use, because many deployments never serve the page.
        from finish_guard.observability.status.page import SECURITY_HEADERS, StatusPage

        # The page shows client names and request ids, so reporting.host must not expose it beyond server.host.
        if (
            get_main_port()
            and _is_loopback(get_settings().server.host)
            and not _is_loopback(request.scope["server"][0])
        ):
            raise HTTPException(404, "server.host is a loopback address, so /status is served only on loopback")
        page = StatusPage(history, resource_usage, get_settings, get_concurrency)
        url = request.base_url
        if port := get_main_port():
            url = url.replace(port=port)
        elif request.headers.get("x-forwarded-proto") == "https":
            url = url.replace(scheme="https")
        return HTMLResponse(
            page.render(request.query_params, str(url).rstrip("/") + root_path), headers=SECURITY_HEADERS
        )

    @router.api_route("/", methods=_READ_METHODS)
    @router.api_route("/status/", methods=_READ_METHODS)
    async def redirect_to_status(request: Request) -> Response:
        return RedirectResponse(f"{root_path}/status" + (f"?{request.query_params}" if request.query_params else ""))

    return router


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
