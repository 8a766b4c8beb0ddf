"""The simulator and the proxy on real loopback sockets, run by one background event loop."""

import asyncio
import json
import re
import threading
import time
from dataclasses import dataclass

import httpx
import uvloop

from finish_guard.server import listener
from finish_guard.server.process import ProxyServer
from finish_guard.settings import load_settings
from finish_guard.simulator.server import Simulator, create_simulator_server

DIALECT_PATHS = {
    "chat": "/v1/chat/completions",
    "fim": "/beta/completions",
    "messages": "/anthropic/v1/messages",
    "responses": "/responses",
}
CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def build_request(dialect="chat", *, prompt=None, tools=False, json_mode=False, token_limit=None, **extra_fields):
    """Builds an equivalent request in any dialect. `tools` is a list, or True for one strict tool."""
    if prompt is None:
        prompt = "Where is the West Lake?" + (" Answer in JSON." if json_mode else "")
    messages = [{"role": "user", "content": prompt}]
    function = {"name": "get_weather", "strict": True, "parameters": CITY_SCHEMA}
    json_format = {"type": "json_object"}
    body, tool, json_option, max_tokens_field = {
        "chat": (
            {"messages": messages},
            {"type": "function", "function": function},
            {"response_format": json_format},
            None,
        ),
        "fim": ({"prompt": prompt}, None, None, None),
        "messages": (
            {"messages": messages, "max_tokens": 4096},
            {"name": "get_weather", "strict": True, "input_schema": CITY_SCHEMA},
            {"output_config": {"format": {"type": "json_schema", "schema": {}}}},
            None,
        ),
        "responses": (
            {"input": messages},
            {"type": "function", **function},
            {"text": {"format": json_format}},
            "max_output_tokens",
        ),
    }[dialect]
    body |= {} if tools is False else {"tools": [tool] if tools is True else tools}
    body |= json_option if json_mode else {}
    body |= {max_tokens_field or "max_tokens": token_limit} if token_limit else {}
    return {"model": "deepseek-flash", **body, **extra_fields}


def wait_until(condition, timeout=10):
    """Polls `condition` until it returns a truthy value, and returns that value. Fails after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.01)
    return value


@dataclass
class ClientResponse:
    """The response as the client received it."""

    status: int
    headers: httpx.Headers
    body: bytes
    aborted: bool  # the connection closed without the final chunk

    @property
    def error(self):
        """The proxy's error object, from an HTTP error body or from a stream event."""
        if self.status >= 400:
            return json.loads(self.body)["error"]
        error_lines = [line for line in self.body.splitlines() if b'"error":{' in line and b'"attempts":' in line]
        return json.loads(error_lines[-1][error_lines[-1].index(b"{") :])["error"] if error_lines else None

    @property
    def body_without_verdict(self):
        """The body without the `finish_guard` field that the terminal event of an `allowed` stream gains."""
        return re.sub(rb',"finish_guard":\{"verdict":"allowed"[^}]*\}', b"", self.body)

    @property
    def outcome(self):
        if error := self.error:
            return error["code"]
        return "aborted silently" if self.aborted else "ok"

    @property
    def events(self):
        return [json.loads(line[6:]) for line in self.body.splitlines() if line.startswith(b"data: {")]

    @property
    def text(self):
        """The text of a streaming or non-streaming chat completion."""
        if not self.events:
            return json.loads(self.body)["choices"][0]["message"]["content"]
        return "".join(
            choice["delta"].get("content") or "" for event in self.events for choice in event.get("choices", ())
        )


class ProxyUnderTest:
    """A running proxy. It is also a reporting sink, so tests can read its records."""

    def __init__(self, settings, client):
        self.records = []
        self.server = ProxyServer(settings, [self])
        self.listeners = self.server.bind_sockets()
        self.url = listener.get_listener_url(self.listeners[0], bool(settings.server.tls_cert))
        self.port = self.listeners[0].getsockname()[1]
        self.client = client

    def on_attempt_end(self, request, attempt):
        pass

    def on_request_end(self, request):
        self.records.append(request)

    @property
    def last_record(self):
        """The record of the latest request, which the proxy creates just after it sends the response."""
        wait_until(lambda: self.records and not self.server.app.resource_limiter.in_flight)
        time.sleep(0.02)
        return self.records[-1]

    def post_completion(
        self, dialect="chat", *, headers=None, profile=None, scenario=None, wait_for_abort=False, **request
    ):
        headers = dict(headers or {})
        headers |= {"x-finish-guard-profile": profile} if profile else {}
        headers |= {"x-simulate": scenario} if scenario else {}
        body = json.dumps(build_request(dialect, **request)).encode()
        return self.send_request("POST", DIALECT_PATHS[dialect], body, headers, wait_for_abort)

    def send_request(self, method, path, content=None, headers=None, wait_for_abort=False):
        """Stops reading at the proxy's error event unless `wait_for_abort`; the abort follows a second later."""
        body = bytearray()
        aborted = False
        with self.client.stream(method, self.url + path, content=content, headers=headers) as response:
            try:
                for chunk in response.iter_raw():
                    body += chunk
                    if not wait_for_abort and b"event: error\n" in chunk and b'"attempts"' in chunk:
                        break
            except httpx.RemoteProtocolError:
                aborted = True
        return ClientResponse(response.status_code, response.headers, bytes(body), aborted)


class Harness:
    def __init__(self):
        self.loop = uvloop.new_event_loop()
        self.client = httpx.Client(trust_env=False, timeout=30)
        self._running = []
        self._stopping = []
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def start_simulator(self, **uvicorn_options):
        simulator = Simulator(history_size=1000)
        listening_socket = listener.bind_socket("127.0.0.1", 0)
        simulator.url = listener.get_listener_url(listening_socket, "ssl_certfile" in uvicorn_options)
        self._start(create_simulator_server(simulator, **uvicorn_options), [listening_socket])
        return simulator

    def start_proxy(self, upstream_url, **sections):
        """Each keyword is a settings section, as in `retry={"attempts": 1}`. `retry.backoff` defaults to 0."""
        assert upstream_url.startswith(("http://127.0.0.1", "https://127.0.0.1", "https://localhost"))
        flags = {"server.port": 0, "server.lame_duck": 0, "server.drain": 0, "retry.backoff": 0, "upstream.proxy": ""}
        flags["upstream.url"] = upstream_url
        for name, section in sections.items():
            flags |= (
                {f"{name}.{key}": value for key, value in section.items()}
                if isinstance(section, dict)
                else {name: section}
            )
        guard = ProxyUnderTest(load_settings(None, {}, flags), self.client)
        self._start(guard.server, guard.listeners)
        return guard

    def _start(self, server, listeners):
        self._running.append((server, self.run_coroutine(server.serve(listeners))))

    def stop_servers(self):
        """Signals the servers to stop and does not wait, because each uvicorn server takes 0.2 s to stop."""
        for server, serve_future in self._running:
            server.should_exit = True
            self._stopping.append(serve_future)
        self._running.clear()

    def close(self):
        self.client.close()
        for serve_future in self._stopping:
            serve_future.result(timeout=20)
        self.loop.call_soon_threadsafe(self.loop.stop)
