"""Test doubles for the consumers of the reports: a metrics scraper, a trace collector and a status page parser."""

import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from html import unescape
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlencode
from uuid import uuid4

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from finish_guard.simulator import mock_http_error
from tests.harness import DIALECT_PATHS, ProxyUnderTest, build_request, wait_until

MONITORING_DIRECTORY = Path(__file__).parents[2] / "docker" / "monitoring"
HOSTILE_TEXT = '<img src=x onerror="alert(1)">"\'\\\n{"level": "error"}\r\x1b[31m\x7f\x9b\u2028\u202e end'


class RemoteProxy(ProxyUnderTest):
    """Provides the request methods of `ProxyUnderTest` for a proxy in another process."""

    def __init__(self, url, client):
        self.url = url
        self.client = client


class MetricsSnapshot:
    def __init__(self, guard):
        self.text = guard.send_request("GET", "/metrics").body.decode()
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]

    def sum_by_labels(self, name, *label_names, **required_labels):
        """Sums the non-zero samples that have `required_labels`, by their space-joined values of `label_names`."""
        totals = {}
        for sample in self.samples:
            is_match = sample.name == f"finish_guard_{name}" and required_labels.items() <= sample.labels.items()
            if is_match and sample.value:
                key = " ".join(sample.labels[label_name] for label_name in label_names)
                totals[key] = totals.get(key, 0) + sample.value
        return totals

    def sum_samples(self, name, **required_labels):
        return sum(self.sum_by_labels(name, **required_labels).values())


class ParsedStatusPage(HTMLParser):
    """The content of the page's `main` element."""

    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self._text_nodes = []
        main = re.search(r"<main>.*</main>", html.decode(), re.DOTALL)[0]
        self.feed(main)
        self.text = " ".join(self._text_nodes)
        self.headline = unescape(re.search(r"<h2>(.*?)</h2>", main)[1])
        self.is_alarm = '<div class="headline alarm">' in main
        self.snippets = [unescape(snippet) for snippet in re.findall(r"<pre><code>(.*?)</code>", main, re.DOTALL)]
        tiles = re.findall(r'class="outcome \w+">\s*<dt>(.*?)</dt>\s*<dd class="number">(\d+)', main)
        self.tiles = {title: int(count) for title, count in tiles if int(count)}

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        if data.strip():
            self._text_nodes.append(re.sub(r"\n +", " ", data.strip()))


def fetch_status_page(guard, request_count=0, **query):
    """First waits for `request_count` records, because a request is recorded just after its response is sent."""
    wait_until(lambda: len(guard.records) >= request_count)
    return ParsedStatusPage(guard.send_request("GET", f"/status?{urlencode(query)}").body)


def load_dashboard_queries():
    panels = json.loads((MONITORING_DIRECTORY / "dashboard.json").read_text())["panels"]
    return [target for panel in panels for target in panel["targets"]]


@dataclass
class Span:
    proto: object
    attributes: dict
    resource: dict


def _decode_value(any_value):
    value = getattr(any_value, any_value.WhichOneof("value"))
    return [_decode_value(item) for item in value.values] if any_value.HasField("array_value") else value


def _decode_attributes(message):
    return {attribute.key: _decode_value(attribute.value) for attribute in message.attributes}


class TraceCollector(ThreadingHTTPServer):
    """Receives OTLP over HTTP on loopback. It responds only while `can_respond` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _ExportHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies = []
        self.requests = []
        self.can_respond = threading.Event()
        self.can_respond.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def spans(self):
        return [
            Span(span, _decode_attributes(span), _decode_attributes(resource_spans.resource))
            for body in self.bodies
            for resource_spans in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope_spans in resource_spans.scope_spans
            for span in scope_spans.spans
        ]


class _ExportHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append((self.path, self.headers))
        self.server.bodies.append(self.rfile.read(int(self.headers["content-length"])))
        self.server.can_respond.wait()
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def open_request(guard, headers=None, **request):
    """Sends a chat request and returns its socket without reading the response. Closing the socket disconnects."""
    body = json.dumps(build_request(**request))
    headers = {"host": "127.0.0.1", "content-length": len(body), **(headers or {})}
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    connection = socket.create_connection(("127.0.0.1", guard.port))
    connection.sendall(f"POST {DIALECT_PATHS['chat']} HTTP/1.1\r\n{header_lines}\r\n{body}".encode())
    return connection


def send_queued_request(deepseek, guard):
    """Sends an SDK's resend that gets one 429, waits in the concurrency queue and is adapted. Returns its record."""
    request_id = uuid4().hex
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    headers = {"x-stainless-retry-count": "1", "x-request-id": request_id}
    with ThreadPoolExecutor() as pool, open_request(guard, {"x-simulate": "stall"}, stream=True) as blocking_request:
        blocking_request.recv(1)
        deepseek.enqueue_responses(mock_http_error(429, "The request exceeds your concurrency limit of 1."))
        future = pool.submit(guard.post_completion, messages=messages, headers=headers)
        wait_until(lambda: future.done() or MetricsSnapshot(guard).sum_samples("queue_depth"))
    assert future.result().outcome == "ok"
    return wait_until(lambda: next((record for record in guard.records if record.request_id == request_id), None))
