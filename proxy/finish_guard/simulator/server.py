"""The simulator as an ASGI application."""

import asyncio
import gzip
import logging
from collections import deque
from collections.abc import Callable
from hashlib import sha256
from uuid import uuid4

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from finish_guard.server import listener
from finish_guard.simulator import request_validation, scenarios, wire
from finish_guard.simulator.concurrency_limit import ConcurrencyLimit
from finish_guard.simulator.mock_response import MockResponse, mock_http_error, mock_raw_response
from finish_guard.simulator.recorded_request import RecordedRequest, get_message_text

_MODEL_LIST_BODY = b'{"object":"list","data":[{"id":"deepseek-flash","object":"model","owned_by":"deepseek"}]}'
_KEEP_ALIVE_INTERVAL_SECONDS = 0.1
_MAX_TRACKED_SEQUENCES = 10_000

ResponseFactory = Callable[[RecordedRequest], MockResponse]


class Simulator:
    """Returns the responses from `enqueue_responses` in order. After those, each request selects a scenario."""

    def __init__(self, history_size: int = 0, concurrency: ConcurrencyLimit | None = None) -> None:
        self.concurrency = concurrency or ConcurrencyLimit()
        self.requests: deque[RecordedRequest] = deque(maxlen=history_size)
        self.responses: deque[bytes] = deque(maxlen=history_size)  # The response bodies, without keep-alives.
        self.default_response: ResponseFactory = self._build_scenario_response
        self.accepts_openai_features = False  # True: like OpenAI, it accepts what would need an adaptation.
        self._response_queue: deque[MockResponse | ResponseFactory] = deque()
        self._sequence_positions: dict[bytes, int] = {}

    def enqueue_responses(self, *responses: MockResponse | ResponseFactory) -> None:
        """A `MockResponse` is sent for any request. A `ResponseFactory` is called only for a valid request."""
        self._response_queue.extend(responses)

    def reset(self) -> None:
        """Clears the response queue and the recorded requests."""
        self._response_queue.clear()
        self.requests.clear()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        incoming = Request(scope, receive)
        path = (scope["raw_path"] + b"?" + scope["query_string"]).decode().removesuffix("?")
        try:
            request = RecordedRequest(incoming.method, path, dict(incoming.headers), await incoming.body())
        except ClientDisconnect:
            return
        self.requests.append(request)
        with self.concurrency.admit_request(request) as override:
            send_task = asyncio.create_task(self._send_response(request, override, send))
            disconnect_task = asyncio.ensure_future(receive())
            await asyncio.wait([send_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        request.client_disconnected = send_task.cancel()
        disconnect_task.cancel()
        if not request.client_disconnected:
            send_task.result()

    def _render_response(
        self, request: RecordedRequest, override: MockResponse | None
    ) -> tuple[MockResponse, list[bytes], bool]:
        """Returns the response, its chunks, and whether they form an event stream."""
        try:
            response = override or self._select_response(request)
            is_stream = response.status == 200 and request.dialect is not None and request.stream
            return response, wire.render_response(response, request), is_stream
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
            response = mock_http_error(400, f"The simulator cannot use this request: {error}")
            return response, wire.render_response(response, request), False

    def _select_response(self, request: RecordedRequest) -> MockResponse:
        """A rejected request leaves a queued factory for the next one."""
        source = self._response_queue[0] if self._response_queue else self.default_response
        if not isinstance(source, MockResponse):
            rejection = request_validation.validate_request(request, self.accepts_openai_features)
            if rejection:
                return mock_http_error(400, rejection)
        if self._response_queue:
            self._response_queue.popleft()
        return source if isinstance(source, MockResponse) else source(request)

    def _build_scenario_response(self, request: RecordedRequest) -> MockResponse:
        if request.dialect is None:
            if request.path.endswith("/models"):
                return mock_raw_response(_MODEL_LIST_BODY)
            return mock_http_error(404, "There is no such path.")
        _, has_prefix, model_scenario = str(request.json.get("model")).partition("simulate:")
        sequence = request.headers.get("x-simulate") or (model_scenario if has_prefix else "ok")
        steps = scenarios.parse_scenario_sequence(sequence)
        # Each conversation has its own position in the sequence, which restarts after the last step.
        first_user_text = next(
            (get_message_text(message) for message in request.messages if message.get("role") == "user"), None
        )
        key = sha256(ascii((sequence, request.dialect, request.stream, first_user_text)).encode()).digest()
        step = self._sequence_positions.pop(key, 0)
        if step + 1 < len(steps):
            self._sequence_positions[key] = step + 1
        if len(self._sequence_positions) > _MAX_TRACKED_SEQUENCES:
            del self._sequence_positions[next(iter(self._sequence_positions))]
        return steps[step].inject_fault(scenarios.build_valid_response(request), request)

    async def _send_response(self, request: RecordedRequest, override: MockResponse | None, send: Send) -> None:
        response, chunks, is_stream = self._render_response(request, override)
        self.responses.append(b"".join(chunks))
        headers = {
            "content-type": "text/event-stream; charset=utf-8" if is_stream else "application/json",
            "x-ds-trace-id": uuid4().hex,
            **response.headers,
        }
        is_compressible = (
            not is_stream and not response.queue_delay and not response.connection_fault and response.chunks is None
        )
        if is_compressible and "gzip" in request.headers.get("accept-encoding", ""):
            chunks = [gzip.compress(b"".join(chunks), 1)]
            headers["content-encoding"] = "gzip"

        async def send_chunk(chunk: bytes, delay: float) -> None:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await asyncio.sleep(delay)

        await asyncio.sleep(response.headers_delay)
        raw_headers = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": response.status, "headers": raw_headers})
        keep_alive = b": keep-alive\n\n" if is_stream else b"\n"
        for _ in range(round(response.queue_delay / _KEEP_ALIVE_INTERVAL_SECONDS)):
            await send_chunk(keep_alive, _KEEP_ALIVE_INTERVAL_SECONDS)
        for chunk in chunks:
            request.chunks_sent += 1
            await send_chunk(chunk, response.chunk_delay)
        while response.connection_fault == "stall":
            await send_chunk(keep_alive, _KEEP_ALIVE_INTERVAL_SECONDS)
        if response.connection_fault != "drop":  # Returning without the final ASGI message closes the connection.
            await send({"type": "http.response.body"})


def create_simulator_server(simulator: Simulator, **options: object) -> uvicorn.Server:
    logging.getLogger("uvicorn.error").addFilter(_is_unexpected)
    config = listener.build_uvicorn_config(simulator, timeout_keep_alive=75, timeout_graceful_shutdown=0, **options)
    return uvicorn.Server(config)


def _is_unexpected(record: logging.LogRecord) -> bool:
    # uvicorn logs this for every simulated connection drop.
    return "without completing response" not in str(record.msg)


def run_simulator(host: str, port: int, concurrency: ConcurrencyLimit) -> None:
    listening_socket = listener.bind_socket(host, port)
    print(f"A fake DeepSeek is listening on {listener.get_listener_url(listening_socket)}")
    print('Select a scenario with model="simulate:NAME" or the header "x-simulate: NAME".')
    print('"busy*2,ok" fails twice and then succeeds.\n')
    print("\n".join(f"  {name:30}{scenario.summary}" for name, scenario in scenarios.SCENARIOS.items()), flush=True)
    create_simulator_server(Simulator(concurrency=concurrency)).run([listening_socket])
