"""llama-server as a subprocess, and an HTTP proxy that records its exchanges with finish-guard."""

import json
import re
import subprocess
import tempfile
import threading
from collections import deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

from tests.harness import wait_until

INSTALL_DIRECTORY = Path(__file__).parents[2] / ".venv-llama"
CONTEXT_TOKENS = 256  # This is llama-server's minimum, so that a test fills the context window quickly.


@contextmanager
def start_llama_server(*options, model=INSTALL_DIRECTORY / "model.gguf", context_tokens=CONTEXT_TOKENS, slot_count=1):
    """Yields the process, with its `.url`. One thread and temperature 0 make the output as repeatable as possible."""
    command = [INSTALL_DIRECTORY / "server/bin/llama-server", "--model", model, "--offline", "--no-webui"]
    command += ["--host", "127.0.0.1", "--port", "0", "--threads", "1", "--temp", "0"]
    command += ["--ctx-size", str(context_tokens * slot_count), "--parallel", str(slot_count)]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*command, *options], env={"OMP_NUM_THREADS": "1"}, stdout=log, stderr=log)

        def find_listening_url():
            output = Path(log.name).read_text(errors="replace")
            assert process.poll() is None, output
            return re.search(r"listening on (http://127\.0\.0\.1:\d+)\s", output)

        try:
            process.url = wait_until(find_listening_url, timeout=90)[1]
            yield process
        finally:
            process.kill()
            process.wait()


@dataclass
class Exchange:
    request: dict
    response: bytearray = field(default_factory=bytearray)


class RecordingProxy(ThreadingHTTPServer):
    """Forwards requests to `target_url` and records each exchange. Streams queued in `replays` are sent first."""

    def __init__(self, target_url):
        super().__init__(("127.0.0.1", 0), _RecordingHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # After a stream, llama-server closes the connection without sending `connection: close`.
        no_keepalive = httpx.Limits(max_keepalive_connections=0)
        self.client = httpx.Client(base_url=target_url, trust_env=False, timeout=120, limits=no_keepalive)
        self.exchanges = []
        self.replays = deque()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def server_close(self):
        self.shutdown()
        self.client.close()
        super().server_close()


class _RecordingHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers["content-length"]))
        if proxy.replays:
            self._send_headers(200, "text/event-stream")
            self.wfile.write(proxy.replays.popleft())
            return
        exchange = Exchange(json.loads(body))
        proxy.exchanges.append(exchange)
        with suppress(ConnectionError), proxy.client.stream("POST", self.path, content=body) as response:
            self._send_headers(response.status_code, response.headers["content-type"])
            for chunk in response.iter_bytes():
                exchange.response += chunk
                self.wfile.write(chunk)

    def _send_headers(self, status, content_type):
        self.send_response_only(status)
        self.send_header("content-type", content_type)
        self.end_headers()
