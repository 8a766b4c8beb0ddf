"""Sends each failure scenario to the simulator, directly and through the proxy, and prints both results."""

import asyncio
import json
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import httpx
import uvloop

from finish_guard.cli.terminal import format_table
from finish_guard.server import listener
from finish_guard.server.process import ProxyServer
from finish_guard.settings import load_settings
from finish_guard.simulator.server import Simulator, create_simulator_server

_MODEL = "deepseek-flash"
_EXAMPLE_PRICE = {"cache_hit": 0.1, "cache_miss": 1, "output": 2}
_JSON_MODE = {"response_format": {"type": "json_object"}}
_TOOL_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOLS = {
    "tools": [{"type": "function", "function": {"name": "weather", "strict": True, "parameters": _TOOL_PARAMETERS}}]
}
# DeepSeek accepts `tool_choice: required` only with thinking disabled.
_REQUIRED_TOOL_CHOICE = {"tool_choice": "required", "thinking": {"type": "disabled"}}


@dataclass(frozen=True)
class _DemoCase:
    title: str
    scenario: str
    request: dict[str, Any] = field(default_factory=dict)
    profile: str = ""


_SUCCESS_CASE = _DemoCase("completes normally", "ok")
_REASONING_ONLY_CASE = _DemoCase("hits max_tokens in reasoning", "length_reasoning", {"max_tokens": 256})
_CASES = (
    _SUCCESS_CASE,
    _DemoCase("is interrupted once", "aborted,ok"),
    _DemoCase("is out of capacity twice", "busy*2,ok"),
    _DemoCase("sends a blank body once", "blank_body,ok"),
    _DemoCase("hits max_tokens", "length", {"max_tokens": 256}),
    _REASONING_ONLY_CASE,
    _DemoCase("hits max_tokens, reports stop", "masked_length", {"max_tokens": 256}),
    _DemoCase("loops until max_tokens", "loop", {"max_tokens": 8192}),
    _DemoCase("filters the content", "content_filter"),
    _DemoCase("reports stop with no text", "empty"),
    _DemoCase("returns partial JSON", "bad_json", _JSON_MODE),
    _DemoCase("returns partial JSON once", "bad_json,ok", _JSON_MODE),
    _DemoCase("truncates tool arguments", "cut_tool_call", _TOOLS),
    _DemoCase("omits a required argument", "bare_tool_call", _TOOLS),
    _DemoCase("calls an unknown tool once", "unknown_tool,ok", _TOOLS),
    _DemoCase("always calls an unknown tool", "unknown_tool", _TOOLS),
    _DemoCase("leaks tool markup as text", "tool_markup", _TOOLS),
    _DemoCase("sends a tool call as text once", "call_in_text,ok", _TOOLS),
    _DemoCase("ignores tool_choice", "no_tool_call", _TOOLS | _REQUIRED_TOOL_CHOICE),
    _DemoCase("returns only <think>", "only_thinking"),
    _DemoCase("uses an unknown finish_reason", "unknown_reason"),
    _DemoCase("sends an error as a 200", "error"),
    _DemoCase("stays out of capacity", "insufficient_system_resource"),
    _DemoCase("hits max_tokens (/p/batch)", "length,ok", {"max_tokens": 256}, "batch"),
)
# The failure scenarios of each simulated app, for `--watch`.
_CASES_BY_APP = {
    "support-chat": [case for case in _CASES if case.scenario in ("aborted,ok", "busy*2,ok", "content_filter")],
    "invoices": [case for case in _CASES if case.scenario in ("length", "length_reasoning", "bad_json,ok")],
    "coding-agent": [case for case in _CASES if case.scenario in ("busy*2,ok", "call_in_text,ok", "cut_tool_call")],
}
_conversation_ids = count()


def run_demo(port: int, watch: bool) -> None:
    uvloop.run(_run_demo(port, watch))


async def _run_demo(port: int, watch: bool) -> None:
    simulator = listener.bind_socket("127.0.0.1", 0)
    direct_url = listener.get_listener_url(simulator)
    async with (
        listener.run_server(create_simulator_server(Simulator()), simulator),
        httpx.AsyncClient(trust_env=False) as client,
    ):
        async with _run_proxy(direct_url, port=0) as proxy_url:
            await _print_comparison(client, direct_url, proxy_url)
        if watch:
            # A new proxy, so that its history excludes the failures in the table.
            async with _run_proxy(direct_url, port) as proxy_url:
                print(f"\nSending simulated traffic until Ctrl-C. Open {proxy_url}/status?last=5m", flush=True)
                await _send_traffic(client, proxy_url)


@asynccontextmanager
async def _run_proxy(upstream: str, port: int) -> AsyncIterator[str]:
    flags = {
        "server.port": port,
        "server.drain": 0,
        "upstream.url": upstream,
        "upstream.proxy": "",
        "retry.backoff": 0.02,
        "prices": {_MODEL: _EXAMPLE_PRICE},
    }
    proxy = ProxyServer(load_settings(None, {}, flags))
    listeners = proxy.bind_sockets()
    async with listener.run_server(proxy, *listeners):
        yield listener.get_listener_url(listeners[0])


async def _print_comparison(client: httpx.AsyncClient, direct_url: str, proxy_url: str) -> None:
    rows = [("When DeepSeek…", "your code gets", "through finish-guard it gets")]
    for case in _CASES:
        direct_response, proxy_response = [await _post_completion(client, url, case) for url in (direct_url, proxy_url)]
        rows.append((case.title, _format_outcome(direct_response), _format_outcome(proxy_response)))
    print("\n".join(format_table(rows, has_header_rule=True)))
    example = (await _post_completion(client, proxy_url, _REASONING_ONLY_CASE)).json()["error"]["message"]
    print(f"\nEach error says what to do:\n  {example}")
    print("\nThis DeepSeek is a simulator. To guard the real one, run `finish-guard serve`.", flush=True)


async def _post_completion(client: httpx.AsyncClient, url: str, case: _DemoCase, app: str = "") -> httpx.Response:
    prompt = f"Question {next(_conversation_ids)}: where is the West Lake?"
    if "response_format" in case.request:
        prompt += " Answer in JSON."  # DeepSeek rejects JSON mode without this word.
    messages = [{"role": "user", "content": prompt}]
    return await client.post(
        f"{url}/v1/chat/completions",
        json={"model": _MODEL, "messages": messages, **case.request},
        headers={"x-simulate": case.scenario, "x-finish-guard-profile": case.profile, "x-finish-guard-client": app},
    )


def _format_outcome(response: httpx.Response) -> str:
    if response.is_error:
        return f"{response.status_code} {response.json()['error']['code']}"
    choices = response.json().get("choices") if response.text.strip() else None
    if not choices:
        return "200 with no choices"
    message = choices[0]["message"]
    if tool_calls := message.get("tool_calls"):
        name = tool_calls[0]["function"]["name"]
        arguments = tool_calls[0]["function"]["arguments"]
        summary = f"call {name}({arguments if len(name + arguments) < 30 else '…'})"
    else:
        text = message["content"]
        summary = json.dumps(text if len(text) <= 22 else f"…{text[-21:]}", ensure_ascii=False).replace('\\"', '"')
    return f"200 {summary}{_format_recovery(response.headers)}"


def _format_recovery(headers: httpx.Headers) -> str:
    if headers.get("x-finish-guard-verdict") == "allowed":
        return " (handed over)"
    step = headers.get("x-finish-guard-recovery", "retry")
    attempts = int(headers.get("x-finish-guard-attempts", 1))
    return f" (attempt {attempts}: {step})" if attempts > 1 else ""


async def _send_traffic(client: httpx.AsyncClient, url: str) -> None:
    """Every 12th request is a failure scenario. A random spacing could trigger an alert on the status page."""
    for number in count(1):
        app = random.choice(list(_CASES_BY_APP))
        case = random.choice(_CASES_BY_APP[app]) if number % 12 == 0 else _SUCCESS_CASE
        await _post_completion(client, url, case, app)
        await asyncio.sleep(random.expovariate(10))
