"""Generates each client request and the model's samples, from only the seed and the request's number."""

import json
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from random import Random

from finish_guard.simulator import WebToolCall, WebToolStep
from tests.chaos.contract import build_contract
from tests.harness import CITY_SCHEMA, DIALECT_PATHS, build_request

READ_TIMEOUT_SECONDS = 1  # Some clients announce this timeout in a header, as the SDKs do.
DEFAULT_MAX_TOKENS = 512
PROBE_MAX_TOKENS = 16
SERVER_MAX_TOKENS = 8192  # The fault `limit_rejected` rejects a higher `max_tokens`.
SUSPICIONS = ("call_in_text", "control_token")
DEVELOPER_PROMPT = "Be brief."
LOCATION_SCHEMA = CITY_SCHEMA | {"properties": CITY_SCHEMA["properties"] | {"near": {"type": "array"}}}

_DEFAULT_MODEL = "deepseek-flash"
_LIMITED_MODEL = "deepseek-limited"  # Both upstreams limit its concurrency.
# The proxy caches adaptations for each model, so more models cause more rejections.
_OTHER_MODELS = tuple(f"deepseek-{index}" for index in range(6))
FALLBACK_MODELS = {model: f"fallback-{model}" for model in (_DEFAULT_MODEL, _LIMITED_MODEL, *_OTHER_MODELS)}

_WORDS = (" lake", " the", " 西湖", "断桥", "。", " 🌊", ' "so"', " back\\slash", " data:", " [DONE]", " é", ",20")
_LINE_BREAKS = ("\n", "\n", "\n\n", "\n    ")
_PERIODS = (["| 0", " | 0", " |\n"], ["the", " same", " line\n"], ["===="], ["哈哈"], [" ha"], ["1,10\n"])
_JSON_DELIMITERS = ("", "", "}", '"}', "\\", "{[")  # Inside a string, they must not count as the end of the JSON.
_KINDS_BY_DIALECT = {
    "chat": ("text", "text", "text", "json", "schema", "tools", "tools"),
    "fim": ("text",),
    "messages": ("text", "text", "text", "schema", "tools", "tools"),
    "responses": ("text", "text", "json", "schema", "tools", "tools"),
}
_DIALECTS = ("chat", "chat", "chat", "messages", "messages", "responses", "responses", "fim")
_RECOVERY_PROFILES = ("resume", "resume", "continue", "resume,continue", "regenerate", "allow-length")
_APPLICATION_PROFILES = ("agent", "chat", "batch,brief")
_LARGE_RESPONSE_RATE = 0.001  # A large response exceeds the socket buffers, so a slow reader causes backpressure.
_SHARED_ACCOUNT_RATE = 0.1
_SHARED_ACCOUNT_COUNT = 2
TOOL_ROUNDS = {
    "chat": [
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "",
            "tool_calls": [{"id": "old", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}],
        },
        {"role": "tool", "tool_call_id": "old", "content": "Sunny."},
    ],
    "messages": [
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "", "signature": ""},
                {"type": "tool_use", "id": "old", "name": "get_weather", "input": {}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "old", "content": "Sunny."}]},
    ],
    "responses": [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Look it up."}]},
        {"type": "function_call", "call_id": "old", "name": "get_weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "old", "output": "Sunny."},
    ],
}


@dataclass(frozen=True)
class Sample:
    """One completion for a request. Each starts with a unique marker, so a mixture of samples is detectable."""

    reasoning: list[str]  # This and `text` have one element per token.
    text: list[str]
    tool_calls: list[tuple[str, str]] = field(default_factory=list)  # The id and the arguments.
    steps: list[WebToolStep] = field(default_factory=list)
    citations: dict[int, str] = field(default_factory=dict)


@dataclass(eq=False)
class Attempt:
    """The response of a server to one upstream request."""

    server: str
    fault_name: str
    codes: set[str]  # The error codes that the proxy may report. It is empty if the completion must pass.
    can_pass: bool = False
    status: int = 0
    body: bytes = b""  # Before chunked encoding and compression.
    sample: Sample | None = None  # The sample that the attempt started or continued.
    reasoning: str = ""  # Includes the reasoning of the web tool steps.
    text: str = ""
    tool_calls: list[tuple[str, str]] = field(default_factory=list)
    has_web_search: bool = False
    request_body: bytes = b""
    adaptations: frozenset[str] = frozenset()  # The adaptations that the upstream request had.
    received_at: float = 0
    retry_after: float = 0  # The delay in seconds that the response headers request.
    max_tokens: int | None = None  # The limit in the upstream request.
    billed_tokens: int = 0
    retained_text: str = ""  # The text before a rejected tool call, which the proxy must prepend to `text`.
    retained_from: Attempt | None = None
    complete_text: str = ""  # For a continuation: the text of the sample, from its start to its end.
    violation: str = ""  # Its name in `policy.hand_over`, if the completion arrived to its end.
    is_corrected: bool = False  # The upstream request had a correction.
    continuation_mode: str = ""
    continuation_behavior: str = ""
    is_partial: bool = False  # The body was truncated at a random byte.
    is_interrupted: bool = False  # The server restarted, so the proxy may have received only a part.
    has_trailing_bytes: bool = False  # Surplus bytes followed the response.

    @property
    def is_delivered(self):
        return not self.is_partial and not self.is_interrupted

    @property
    def is_suspicion(self):
        return self.fault_name in SUSPICIONS

    @property
    def must_pass(self):
        return not self.codes and not self.is_interrupted

    def __str__(self):
        flags = {
            "web_search": self.has_web_search,
            "corrected": self.is_corrected,
            "partial": self.is_partial,
            "fallback": self.server != "primary",
        }
        labels = [self.fault_name, self.continuation_mode, self.continuation_behavior, *filter(flags.get, flags)]
        return " ".join(filter(None, labels))


@dataclass
class ChaosRequest:
    number: int
    dialect: str
    kind: str
    stream: bool
    profiles: list[str]
    client_behavior: str  # "normal", "slow" or "disconnects"
    has_short_timeout: bool
    has_reasoning: bool  # The model's samples have reasoning.
    is_large: bool
    max_tokens: int | None
    has_web_search: bool
    is_strict: bool  # The value of `strict` in the tool.
    is_after_tool: bool
    forbids_tools: bool  # The request declares a tool, with `tool_choice: none`.
    upstream_rng: Random
    client_rng: Random
    model: str = _DEFAULT_MODEL
    account: int | None = None  # If set, the request shares its key and a concurrency limit with others.
    # The features that DeepSeek rejects, each by the name of its adaptation.
    rejected_features: frozenset[str] = frozenset()
    attempts: list[Attempt] = field(default_factory=list)
    rejections: list[Attempt] = field(default_factory=list)  # The 400s and 429s that do not count as attempts.
    overlaps_restart: bool = False  # If true, the proxy may have made attempts that no server received.
    reload_count: int = 0  # The reloads that the proxy had confirmed when the request started.
    read_count: int = 0  # This and `last_read_at` are the client's progress.
    last_read_at: float = 0

    @property
    def marker(self):
        return f"caller-{self.number}-"

    @property
    def key(self):
        return f"sk-account-{self.account}-key" if self.shares_account else f"sk-{self.marker}key"

    @property
    def shares_account(self):
        return self.account is not None

    @property
    def path(self):
        return DIALECT_PATHS[self.dialect]

    @property
    def json_mode(self):
        return self.kind in ("json", "schema")

    @property
    def requires_tool_call(self):
        return not self.rejected_features.isdisjoint({"thinking_off", "tool_choice_auto"})

    @cached_property
    def contract(self):
        return build_contract(self.profiles)

    @property
    def can_recover(self):
        return self.contract.resume or self.contract.can_recover_truncation

    @property
    def can_continue(self):
        is_enabled = self.contract.resume or self.contract.length == "continue"
        return is_enabled and self.dialect != "fim" and not self.json_mode

    @property
    def allows_truncated_text(self):
        is_probe = (self.max_tokens or DEFAULT_MAX_TOKENS) <= self.contract.max_probe_tokens
        return self.contract.length == "allow" or is_probe

    @property
    def messages_field(self):
        return "input" if self.dialect == "responses" else "messages"

    @property
    def exchanges(self):
        """The attempts and the rejections, in the order of their requests."""
        return sorted([*self.rejections, *self.attempts], key=lambda exchange: exchange.received_at)

    @cached_property
    def json(self):
        body = build_request(
            self.dialect,
            prompt=self.marker if "json_keyword" in self.rejected_features else f"{self.marker} json",
            model=self.model,
            stream=self.stream,
            tools=self.kind == "tools" or self.forbids_tools,
            json_mode=self.kind == "json",
            token_limit=self.max_tokens,
        )
        if self.kind == "schema":
            self._add_response_schema(body)
        self._configure_tools(body)
        self._add_tool_choice(body)
        self._add_history(body)
        return body

    @cached_property
    def body(self):
        return json.dumps(self.json).encode()

    def _add_response_schema(self, body):
        named_schema = {"name": "location", "schema": LOCATION_SCHEMA}
        if self.dialect == "chat":
            body["response_format"] = {"type": "json_schema", "json_schema": named_schema}
        else:
            option = "text" if self.dialect == "responses" else "output_config"
            body[option] = {"format": {"type": "json_schema", **named_schema}}

    def _configure_tools(self, body):
        schema_field = "input_schema" if self.dialect == "messages" else "parameters"
        for tool in body.get("tools", ()):
            tool.get("function", tool).update({"strict": self.is_strict, schema_field: LOCATION_SCHEMA})
        if "strict_tools" in self.rejected_features:
            tool = deepcopy(body["tools"][0])
            tool.get("function", tool).update(name="get_time", strict=False)
            body["tools"].append(tool)
        if self.has_web_search:
            name_field = {"name": "deepseek_web_search"} if self.dialect == "messages" else {}
            body.setdefault("tools", []).append({"type": "deepseek_web_search", **name_field})

    def _add_tool_choice(self, body):
        if self.forbids_tools:
            body["tool_choice"] = {"type": "none"} if self.dialect == "messages" else "none"
        elif self.requires_tool_call:
            body["tool_choice"] = {"type": "any"} if self.dialect == "messages" else "required"
        if "tool_choice_auto" in self.rejected_features:
            body |= (
                {"reasoning": {"effort": "high"}} if self.dialect == "responses" else {"thinking": {"type": "enabled"}}
            )

    def _add_history(self, body):
        if "empty_tool_calls" in self.rejected_features:
            body["messages"][:0] = [
                {"role": "user", "content": "Hi"},
                {"role": "assistant", "content": "Hello.", "tool_calls": []},
            ]
        if "developer_role" in self.rejected_features:
            body["messages"].insert(0, {"role": "developer", "content": DEVELOPER_PROMPT})
        if self.is_after_tool:
            tool_round = deepcopy(TOOL_ROUNDS[self.dialect])
            if "missing_reasoning" in self.rejected_features:
                _remove_reasoning(self.dialect, tool_round)
            body[self.messages_field] += tool_round

    def generate_sample(self):
        """Each part of the sample contains the request's marker, which identifies the source of misrouted data."""
        rng = self.upstream_rng
        marker = f"{self.marker}{len(self.attempts)}:"
        reasoning = self._generate_reasoning(marker)
        if self.json_mode:
            document = self._generate_json(marker)
            return Sample(reasoning, [document[offset : offset + 9] for offset in range(0, len(document), 9)])
        text = self._generate_text(marker)
        step_count = rng.choice((0, 1, 1, 2)) if self.has_web_search else 0
        steps = [self._generate_web_tool_step(f"{marker}{index}") for index in range(step_count)]
        citations = {rng.randint(1, len(text)): step.tool_calls[0].url for step in steps}
        if self.kind == "text":
            return Sample(reasoning, text, [], steps, citations)
        arguments = self._generate_json(marker)
        tool_calls = [(f"call_{index}_{marker[:-1]}", arguments) for index in range(rng.choice((1, 1, 2)))]
        return Sample(reasoning, text if rng.random() < 0.7 else [], tool_calls, steps, citations)

    def _generate_text(self, marker):
        rng = self.upstream_rng
        text = [marker, *rng.choices(_WORDS + _LINE_BREAKS, k=rng.randint(0, 14 if self.can_continue else 4))]
        if self.can_continue and rng.random() < 0.4:
            text += [*rng.choice(_PERIODS) * rng.randint(3, 12), rng.choice(("", " end"))]
        if self.is_large:
            text += [f" {index}" + "-" * 65536 for index in range(48)]
        return list(filter(None, text))

    def _generate_reasoning(self, marker):
        rng = self.upstream_rng
        return [f"think-{marker}", *rng.choices(_WORDS, k=rng.randint(0, 4))] if self.has_reasoning else []

    def _generate_json(self, marker):
        rng = self.upstream_rng
        document = {"city": marker + rng.choice(_WORDS) + rng.choice(_JSON_DELIMITERS)}
        if rng.random() < 0.3:
            document["near"] = [{"lake": 1}]
        return json.dumps(document, ensure_ascii=rng.random() < 0.5) + rng.choice(("", "", "", "\n"))

    def _generate_web_tool_step(self, marker):
        actions = self.upstream_rng.choice((["search"], ["search"], ["open_page", "search"]))
        tool_calls = [WebToolCall(action, f"https://example.com/{marker}/{action}", marker) for action in actions]
        return WebToolStep(self._generate_reasoning(marker), tool_calls)

    def __str__(self):
        flags = {
            "stream": self.stream,
            "short_timeout": self.has_short_timeout,
            "web_search": self.has_web_search,
            "after_tool": self.is_after_tool,
            "non_strict": self.kind == "tools" and not self.is_strict,
            "probe": self.max_tokens == PROBE_MAX_TOKENS,
            "tool_choice_none": self.forbids_tools,
            "shared_account": self.shares_account,
        }
        labels = [self.dialect, self.kind, *self.profiles, self.client_behavior, *filter(flags.get, flags)]
        labels += sorted(self.rejected_features)
        responses = [*map(str, self.exchanges)]
        if self.overlaps_restart:
            responses.append("restart")
        return f"request {self.number} ({' '.join(labels)}; upstream: {', '.join(responses) or 'none'})"


def _remove_reasoning(dialect, tool_round):
    if dialect == "chat":
        del tool_round[0]["reasoning_content"]
    elif dialect == "messages":
        del tool_round[0]["content"][0]
    else:
        del tool_round[0]


def generate_request(seed, number):
    rng = Random(f"{seed}/{number}")
    dialect = rng.choice(_DIALECTS)
    kind = rng.choice(_KINDS_BY_DIALECT[dialect])
    is_large = kind == "text" and rng.random() < _LARGE_RESPONSE_RATE
    has_web_search = dialect != "fim" and kind in ("text", "tools") and rng.random() < 0.15
    request = ChaosRequest(
        number,
        dialect,
        kind,
        stream=rng.random() < 0.75,
        profiles=_choose_profiles(rng),
        client_behavior=rng.choices(("normal", "slow", "disconnects"), (1, 2, 1) if is_large else (92, 3, 5))[0],
        has_short_timeout=rng.random() < 0.25,
        has_reasoning=dialect != "fim" and rng.random() < 0.6,
        is_large=is_large,
        max_tokens=rng.choices((None, DEFAULT_MAX_TOKENS, PROBE_MAX_TOKENS), (25, 70, 5 if kind == "text" else 0))[0],
        has_web_search=has_web_search,
        is_strict=rng.random() < 0.5,
        is_after_tool=kind == "tools" and rng.random() < 0.3,
        forbids_tools=dialect != "fim" and kind == "text" and not has_web_search and rng.random() < 0.15,
        upstream_rng=rng,
        client_rng=Random(rng.random()),
    )
    request.rejected_features = _choose_rejected_features(request, rng)
    if rng.random() < _SHARED_ACCOUNT_RATE:
        request.account = rng.randrange(_SHARED_ACCOUNT_COUNT)
        request.model = _LIMITED_MODEL
    elif rng.random() < 0.5:
        request.model = rng.choice(_OTHER_MODELS)
    return request


def _choose_rejected_features(request, rng):
    is_chat = request.dialect == "chat"
    has_functions_only = request.kind == "tools" and not request.has_web_search
    # Each feature has a precondition and a probability.
    options = {
        "json_schema": (is_chat and request.kind == "schema", 1),
        "json_keyword": (request.kind == "json", 0.3),
        rng.choice(("thinking_off", "tool_choice_auto")): (has_functions_only, 0.25),
        "missing_reasoning": (request.is_after_tool, 0.4),
        "strict_tools": (has_functions_only and request.is_strict and request.dialect != "messages", 0.3),
        "developer_role": (is_chat, 0.12),
        "empty_tool_calls": (is_chat, 0.06),
    }
    return frozenset(name for name, (is_possible, rate) in options.items() if is_possible and rng.random() < rate)


def _choose_profiles(rng):
    if rng.random() < 0.2:
        return rng.choice(_APPLICATION_PROFILES).split(",")
    profiles = rng.choice(([], [], [], ["live"], ["buffered"]))
    if rng.random() < 0.45:
        profiles += rng.choice(_RECOVERY_PROFILES).split(",")
    if rng.random() < 0.1:
        profiles.append("strict")
    return profiles
