"""Compares a correction with a plain resample, on a real model. It is too slow to be part of CI.

After one run of `.ci/suites/llama`, which installs llama.cpp:

    .venv-llama/converter/bin/python tests/llama/convert.py --model HuggingFaceTB/SmolLM2-1.7B-Instruct model.gguf
    .venv/bin/python -m tests.llama.measure_corrections model.gguf responses.jsonl

Each extraction is a `chat.completions.parse` call through the proxy. A shim rejects what DeepSeek rejects,
including `json_schema`, and forwards the rest to llama-server, so the caller's schema never constrains decoding.
"""

import argparse
import json
import threading
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import openai

from finish_guard.simulator.recorded_request import RecordedRequest
from finish_guard.simulator.request_validation import validate_request
from tests.harness import Harness
from tests.llama.extractions import Meeting, Order, generate_extractions
from tests.llama.servers import start_llama_server

COUNT_PER_SCHEMA = 25
SLOT_COUNT = 4  # One thread decodes a batch of four sequences much faster than four single ones.
MAX_TOKENS = 64
TEMPERATURE = 1  # This is DeepSeek's default.
TIMEOUT_SECONDS = 900


class DeepSeekShim(ThreadingHTTPServer):
    """Caches responses by request body, so that every arm, and every later run, sees the same first failures."""

    def __init__(self, llama_url, cache_path):
        super().__init__(("127.0.0.1", 0), _ShimHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._llama_url = llama_url
        self._cache_path = cache_path
        cache_path.touch()
        self._responses = dict(map(json.loads, cache_path.read_text().splitlines()))
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def fetch_completion(self, request):
        key = json.dumps(request.json, sort_keys=True)
        if key not in self._responses:
            body = request.json | {"seed": zlib.crc32(key.encode())}  # Different requests get independent samples.
            response = httpx.post(self._llama_url + request.path, json=body, trust_env=False, timeout=TIMEOUT_SECONDS)
            self._responses[key] = response.raise_for_status().json()
            with self._cache_path.open("a") as cache:
                cache.write(json.dumps([key, self._responses[key]]) + "\n")
        return self._responses[key]


class _ShimHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = RecordedRequest("POST", self.path, {}, self.rfile.read(int(self.headers["content-length"])))
        if rejection := validate_request(request):
            self._send_json(400, {"error": {"message": rejection, "type": "invalid_request_error"}})
        else:
            self._send_json(200, self.server.fetch_completion(request))

    def _send_json(self, status, body):
        self.send_response_only(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


def run_extraction(client, first_seed, index, extraction):
    """Returns `correct`, `wrong values` or the proxy's error code. `parse` raises if the proxy passed a mismatch."""
    try:
        completion = client.chat.completions.parse(
            model="smollm2",
            messages=[
                {"role": "system", "content": "Extract the information."},
                {"role": "user", "content": extraction.text},
            ],
            response_format=type(extraction.expected),
            max_tokens=MAX_TOKENS,
            temperature=TEMPERATURE,
            seed=first_seed + index,
        )
    except openai.UnprocessableEntityError as error:
        return error.code
    return "correct" if completion.choices[0].message.parsed == extraction.expected else "wrong values"


def run_arm(title, proxy, extractions, first_seed=0):
    """Prints the outcomes of `extractions`, a dictionary by index, and returns those that did not fit the schema."""
    client = openai.OpenAI(
        base_url=f"{proxy.url}/v1",
        api_key="sk-dummy",
        max_retries=0,
        timeout=TIMEOUT_SECONDS,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )
    with client, ThreadPoolExecutor(SLOT_COUNT) as pool:
        outcomes = list(pool.map(partial(run_extraction, client, first_seed), extractions, extractions.values()))
    failures = {
        index: extractions[index]
        for index, outcome in zip(extractions, outcomes, strict=True)
        if outcome not in ("correct", "wrong values")
    }
    fit_count = len(extractions) - len(failures)
    print(f"{title}: {fit_count} of {len(extractions)} fit the schema. {dict(Counter(outcomes))}", flush=True)
    return failures


def measure_corrections(model_path, cache_path):
    harness = Harness()
    with (
        start_llama_server(model=model_path, context_tokens=512, slot_count=SLOT_COUNT) as llama,
        DeepSeekShim(llama.url, cache_path) as shim,
    ):
        start_proxy = partial(harness.start_proxy, f"{shim.url}/v1", timeouts={"hold_json_headers": TIMEOUT_SECONDS})
        single_attempt_proxy = start_proxy(policy={"resample": 0})
        default_proxy = start_proxy()
        extractions = dict(enumerate(generate_extractions(COUNT_PER_SCHEMA)))
        for schema in (Meeting, Order):  # One schema at a time, so that llama-server reuses the prompt prefix.
            subset = {index: task for index, task in extractions.items() if isinstance(task.expected, schema)}
            failures = run_arm(f"{schema.__name__}, first attempt", single_attempt_proxy, subset)
            run_arm("  Its failures, corrected", default_proxy, failures)
            run_arm("  Its failures, resampled", single_attempt_proxy, failures, first_seed=len(extractions))
        harness.stop_servers()
        harness.close()
        shim.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compares a correction with a plain resample, on a real model.")
    parser.add_argument("model_path", type=Path)
    parser.add_argument("cache_path", type=Path, help="JSON lines of requests and responses; use one file per model")
    arguments = parser.parse_args()
    measure_corrections(arguments.model_path, arguments.cache_path)
