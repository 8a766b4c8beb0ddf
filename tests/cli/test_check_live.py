"""`check --live` detects nonstandard upstream behaviour."""

import json
import re
import socket
import tomllib
from dataclasses import dataclass, replace

import pytest

from finish_guard.cli.check import check_settings
from finish_guard.models.adaptations import DEFAULT_ADAPTATIONS
from finish_guard.settings import SettingsError, load_settings
from finish_guard.simulator import ToolUse, mock_completion, mock_http_error, mock_raw_response
from finish_guard.simulator.model import has_tool_result, is_corrected
from finish_guard.simulator.scenarios import TEXT, build_valid_response
from tests import process, recipe

KEY = "sk-0123456789abcdefWXYZ"
MODES = [
    f"{dialect}, {mode}"
    for dialect in ("chat", "fim", "messages", "responses")
    for mode in ("non-streaming", "streaming")
]
COLUMNS = ["route", "good", "cut", "marker", "usage", "tool", "corrected", "rescued", "join"]


@dataclass
class Report:
    code: int
    out: str
    progress: str

    def get_column(self, name):
        """Returns the cells of column `name` in the last table, by mode."""
        rows = [re.split(r" {2,}", line) for line in self.out.splitlines() if line.startswith(tuple(MODES))]
        return {mode: cells[COLUMNS.index(name)] for mode, *cells in rows}

    @property
    def normalized_output(self):
        return " ".join(self.out.split())

    @property
    def toml(self):
        return self.out[self.out.index("# Settings that these upstreams require") :]


@pytest.fixture
def run_live_check(deepseek, capsys, monkeypatch):
    """Runs the check against `deepseek` with TOML settings, and asserts that it stays within its request limit."""
    monkeypatch.delenv("DEEPSEEK_API_KEY", raising=False)

    def run_live_check(toml="", model=None):
        sections = tomllib.loads(toml)
        sections["upstream"] = {"url": deepseek.url, "proxy": ""} | sections.get("upstream", {})
        sections["fallbacks"] = [{"proxy": ""} | fallback for fallback in sections.get("fallbacks", ())]
        deepseek.requests.clear()
        report = Report(check_settings(load_settings(None, {}, sections), True, model), *capsys.readouterr())
        assert len(deepseek.requests) == report.progress.count("primary: request") <= 60
        return report

    return run_live_check


def create_quirk_factory(change):
    """Returns a factory that applies `change(response, request)` to a valid response, unless it returns None."""
    return lambda request: change(build_valid_response(request), request) or build_valid_response(request)


def create_finish_reason_factory(finish_reason, replaced_reasons):
    return create_quirk_factory(
        lambda mock_response, _: (
            replace(mock_response, finish_reason=finish_reason)
            if mock_response.finish_reason in replaced_reasons
            else None
        )
    )


def create_path_filter_factory(*paths):
    return create_quirk_factory(
        lambda _, request: None if request.path in paths else mock_http_error(404, "Not found.")
    )


def render_with_deepseek_parser(request):
    """Returns a valid response through DeepSeek's validator and parser, which do not support FIM."""
    mock_response = build_valid_response(request)
    if request.dialect == "fim":
        return mock_response
    if validation_error := recipe.validate_request(request.dialect, request.json):
        return mock_http_error(400, validation_error)
    tokens = [*mock_response.reasoning, *["</think>"] * bool(mock_response.reasoning), *mock_response.text]
    tokens += (
        recipe.tokenize_tool_call(mock_response.tool_calls[0].name, city="Paris") if mock_response.tool_calls else []
    )
    return mock_raw_response(
        *recipe.render_response(
            request.dialect, request.json, tokens, "length" if mock_response.finish_reason == "length" else "stop"
        )
    )


def test_deepseek_compatible_upstream_is_safe_with_defaults(deepseek, run_live_check):
    deepseek.default_response = render_with_deepseek_parser
    report = run_live_check()

    assert report.code == 0 and "The settings are safe" in report.out and "Problem" not in report.out
    assert report.out.startswith("Sending at most 60 small requests")
    for name in ("good", "cut", "usage"):
        assert report.get_column(name) == dict.fromkeys(MODES, "yes")
    assert list(report.get_column("marker").values()) == ["-", "yes"] * 4
    assert list(report.get_column("tool").values()) == ["yes", "yes", "-", "-", "yes", "yes", "yes", "yes"]
    assert list(report.get_column("corrected").values()) == ["yes", "-", "-", "-", "yes", "-", "yes", "-"]
    assert list(report.get_column("rescued").values()) == ["-", "yes", "-", "-", "-", "yes", "-", "yes"]
    assert list(report.get_column("join").values()) == ["prefix", "prefix", "-", "-", *["follow_up"] * 4]
    required_settings = {"url": deepseek.url, "require_done": True, "accept_reasons": [], "continuation": "prefix"}
    assert tomllib.loads(report.toml) == {"upstream": required_settings}

    assert len(deepseek.requests) == 50 and "primary, after 50 requests" in report.out
    assert all(len(request.body) < 2000 and request.max_tokens <= 1024 for request in deepseek.requests)
    # The missing_reasoning probe, whose tool call is call_1, omits the reasoning on purpose.
    histories = [
        request for request in deepseek.requests if has_tool_result(request) and "call_1" not in request.tool_result_ids
    ]
    reasonings = [
        recipe.parse_conversation(request.dialect, request.json)[1].reasoning_content for request in histories
    ]
    assert [reasoning.count("The user") for reasoning in reasonings] == [2, 2, 2], (
        "each contains the reasoning of both attempts"
    )


@pytest.mark.parametrize(
    ("response_factory", "required_settings"),
    [
        (
            create_quirk_factory(
                lambda response, request: (
                    request.dialect == "chat"
                    and response.finish_reason != "length"
                    and replace(response, finish_reason="no_done")
                )
            ),
            {"require_done": False},
        ),
        (create_finish_reason_factory("finished", ["stop"]), {"accept_reasons": ["finished"]}),
    ],
    ids=["no end marker", "nonstandard stop reason"],
)
def test_quirk_is_unsafe_until_suggested_settings_are_applied(
    deepseek, run_live_check, response_factory, required_settings
):
    deepseek.default_response = lambda request: (
        response_factory(request) if request.dialect == "chat" else build_valid_response(request)
    )
    report = run_live_check()
    assert (report.code, report.get_column("good")["chat, streaming"]) == (1, "with TOML")
    assert tomllib.loads(report.toml)["upstream"].items() >= required_settings.items()

    assert run_live_check(report.toml).code == 0


def test_finish_reason_also_used_for_truncation_is_not_accepted(deepseek, run_live_check):
    deepseek.default_response = create_finish_reason_factory("done", ["stop", "length"])
    report = run_live_check('upstream.accept_reasons = ["done"]')

    assert report.code == 1 and 'accept_reasons has "done"' in report.normalized_output
    assert tomllib.loads(report.toml)["upstream"]["accept_reasons"] == []


def misreport_responses_truncation(mock_response, request):
    return (
        request.dialect == "responses"
        and mock_response.finish_reason == "length"
        and replace(mock_response, finish_reason="stop")
    )


def test_misreported_truncation_is_unsafe(deepseek, run_live_check):
    deepseek.default_response = create_quirk_factory(misreport_responses_truncation)
    report = run_live_check()

    assert list(report.get_column("cut").values()) == ["yes"] * 6 + ["NO"] * 2
    assert (
        report.code == 1
        and 'responses: a truncated response has the finish reason "completed"' in report.normalized_output
    )


def test_fallback_is_checked_for_its_configured_dialects(harness, run_live_check):
    fallback_server = harness.start_simulator()
    fallback_server.default_response = create_quirk_factory(misreport_responses_truncation)
    fallback = f'[[fallbacks]]\nurl = "{fallback_server.url}"\nmodels = {{ "deepseek-v4-pro" = "theirs" }}\n'
    report = run_live_check(fallback)
    assert report.code == 0 and "dialects could also include fim, messages." in report.normalized_output
    assert {request.json["model"] for request in fallback_server.requests} == {"theirs"} and len(
        fallback_server.requests
    ) <= 60

    report = run_live_check(f'{fallback}dialects = ["chat", "responses"]')
    assert (report.code, tomllib.loads(report.toml)["fallbacks"][0]["dialects"]) == (1, ["chat"])


def test_fallback_paths_are_suggested(harness, deepseek, run_live_check):
    deepseek.default_response = create_path_filter_factory("/chat/completions")
    fallback_server = harness.start_simulator()
    fallback_server.default_response = create_path_filter_factory("/chat/completions", "/anthropic/v1/messages")
    report = run_live_check(f'[[fallbacks]]\nurl = "{fallback_server.url}"\ndialects = ["chat", "fim", "messages"]')
    [required_settings] = tomllib.loads(report.toml)["fallbacks"]
    assert (report.code, required_settings["dialects"]) == (1, ["chat", "messages"])
    assert required_settings["paths"] == {"messages": "/anthropic/v1/messages"}

    assert run_live_check(report.toml).code == 0


def test_missing_routes_are_shown_and_a_missing_v1_is_found(deepseek, run_live_check):
    deepseek.default_response = create_path_filter_factory("/v1/chat/completions")
    report = run_live_check()
    assert (report.code, tomllib.loads(report.toml)["upstream"]["url"]) == (1, f"{deepseek.url}/v1")

    report = run_live_check(report.toml)
    assert list(report.get_column("route").values()) == ["/chat/completions"] * 2 + ["HTTP 404"] * 3
    assert (report.code, report.get_column("join")["chat, streaming"]) == (0, "prefill")


def test_a_server_that_restarts_after_a_prefill_needs_follow_up(deepseek, run_live_check):
    deepseek.default_response = create_quirk_factory(
        lambda _, request: request.messages[-1].get("role") == "assistant" and mock_completion(TEXT)
    )
    report = run_live_check()
    assert (report.code, tomllib.loads(report.toml)["upstream"]["continuation"]) == (0, "follow_up")

    assert run_live_check("policy.resume = true").code == 1


@pytest.mark.parametrize(
    ("quirk", "column", "cell", "code"),
    [
        (lambda _, request: has_tool_result(request) and mock_http_error(400), "rescued", "HTTP 400", 1),
        (
            lambda response, _: response.tool_calls and replace(response, tool_calls=[ToolUse(arguments='{"ci')]),
            "tool",
            "NO",
            1,
        ),
        (lambda response, _: response.tool_calls and mock_http_error(400, "No tools here."), "tool", "HTTP 400", 0),
        (
            lambda response, _: response.tool_calls and mock_completion(TEXT, finish_reason="length"),
            "tool",
            "truncated",
            0,
        ),
        (lambda response, _: response.finish_reason == "length" and mock_http_error(503), "cut", "HTTP 503", 1),
        (lambda response, _: response.finish_reason == "length" and mock_completion(TEXT), "cut", "not truncated", 1),
        (
            lambda response, _: response.finish_reason == "length" and replace(response, finish_reason="cut\x1b[2J"),
            "cut",
            'as "cut [2J"',
            0,
        ),
        (lambda _, request: "thinking" in request.json and mock_http_error(400), "cut", "yes", 0),
    ],
    ids=[
        "history",
        "invalid arguments",
        "no tools",
        "truncated before tool call",
        "busy",
        "max_tokens ignored",
        "nonstandard length reason",
        "no thinking switch",
    ],
)
def test_quirk_sets_table_cell_and_exit_code(deepseek, run_live_check, quirk, column, cell, code):
    response_factory = create_quirk_factory(quirk)
    deepseek.default_response = lambda request: (
        response_factory(request) if request.dialect == "chat" else mock_http_error(404)
    )
    report = run_live_check()
    assert (report.get_column(column)["chat, streaming"], report.code) == (cell, code)


@pytest.mark.parametrize(
    ("response", "cell", "code"),
    [
        (mock_http_error(400), "HTTP 400", 0),
        (mock_completion(tool_calls=[ToolUse()]), "not corrected", 0),
        (mock_http_error(503), "HTTP 503", 1),
    ],
    ids=["rejected", "repeated violation", "busy"],
)
def test_failed_correction_is_reported(deepseek, run_live_check, response, cell, code):
    response_factory = create_quirk_factory(lambda _, request: is_corrected(request) and response)
    deepseek.default_response = lambda request: (
        response_factory(request) if request.dialect == "chat" else mock_http_error(404)
    )
    report = run_live_check()
    assert (report.get_column("corrected")["chat, non-streaming"], report.code) == (cell, code)


def test_unknown_model_is_reported_as_cause(deepseek, run_live_check):
    deepseek.default_response = lambda request: mock_http_error(400, f"No model {request.json['model']}.")
    report = run_live_check(model="tiny")
    assert (
        report.code == 1
        and "Check the url and --model" in report.normalized_output
        and "No model tiny." in report.normalized_output
    )


def test_an_unreachable_server_is_unsafe(run_live_check):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        report = run_live_check(f'[[fallbacks]]\nurl = "http://127.0.0.1:{unused_socket.getsockname()[1]}"')
    assert report.code == 1 and "Problem: upstream_unreachable" in report.out
    assert "fallbacks" not in tomllib.loads(report.toml)


@pytest.mark.slow
def test_invalid_key_stops_check_and_is_not_printed(deepseek):
    deepseek.enqueue_responses(mock_http_error(401, f"Your api key {KEY[:8]}****{KEY[-4:]} is invalid."))
    result = process.run_cli("check", "--live", "--upstream", deepseek.url, DEEPSEEK_API_KEY=KEY)

    assert result.returncode == 1 and "rejects the API key" in result.stdout and "HTTP 401" in result.stdout
    assert [request.headers["authorization"] for request in deepseek.requests] == [f"Bearer {KEY}"]
    assert KEY[:8] not in result.stdout + result.stderr and KEY[-4:] not in result.stdout + result.stderr


def test_each_server_gets_only_its_own_key_and_none_is_printed(harness, deepseek, run_live_check, monkeypatch):
    def echo_api_key(mock_response, request):
        message = f"Refused: {request.headers.get('authorization')}"
        error = json.dumps({"error": {"message": message}}).encode()
        return (mock_response.tool_calls and mock_http_error(400, message)) or (
            mock_response.finish_reason == "length" and mock_raw_response(error)
        )

    monkeypatch.setenv("DEEPSEEK_API_KEY", KEY)
    keyed = harness.start_simulator()
    keyless = harness.start_simulator()
    deepseek.default_response = keyed.default_response = create_quirk_factory(echo_api_key)
    keyless.default_response = create_path_filter_factory()
    fallbacks = f'[{{ url = "{keyed.url}", api_key = "sk-the-fallbacks-own" }}, {{ url = "{keyless.url}" }}]'
    report = run_live_check(f"auth.trust_network = true\nfallbacks = {fallbacks}")

    received = [
        {request.headers.get("authorization") for request in server.requests} for server in (deepseek, keyed, keyless)
    ]
    assert received == [{f"Bearer {KEY}"}, {"Bearer sk-the-fallbacks-own"}, {None}]
    assert "Refused: Bearer ****" in report.normalized_output and "sk-" not in report.out + report.progress


def test_malformed_key_is_rejected_and_not_printed(run_live_check, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", "two words")
    with pytest.raises(SettingsError, match=r"^DEEPSEEK_API_KEY must contain only ASCII characters and no spaces$"):
        run_live_check()


def test_request_limit_is_enforced(deepseek, run_live_check, monkeypatch):
    monkeypatch.setattr("finish_guard.cli.check.prober.MAX_REQUESTS", 5)
    assert (run_live_check().code, len(deepseek.requests)) == (1, 5)


def test_plain_check_sends_nothing(deepseek):
    assert (
        check_settings(load_settings(None, {}, {"upstream.url": deepseek.url}), False, None),
        len(deepseek.requests),
    ) == (0, 0)


@pytest.mark.parametrize(
    ("accepts_openai_features", "expected_result"),
    [pytest.param(False, "needed, and it worked", id="deepseek"), pytest.param(True, "not needed", id="openai")],
)
def test_report_says_which_adaptations_the_upstream_needs(
    run_live_check, deepseek, accepts_openai_features, expected_result
):
    deepseek.accepts_openai_features = accepts_openai_features
    report = run_live_check()

    for name in set(DEFAULT_ADAPTATIONS) - {"output_format"}:
        assert f"{name} {expected_result}" in report.normalized_output


def test_report_names_a_needed_adaptation_that_the_policy_omits(run_live_check):
    assert (
        "needs json_schema, which policy.adaptations does not list"
        in run_live_check("[policy]\nadaptations = []").normalized_output
    )


def test_report_says_when_an_adaptation_does_not_work(run_live_check, deepseek):
    deepseek.default_response = create_quirk_factory(
        lambda _, request: mock_completion('{"town": 1}') if "response_format" in request.json else None
    )

    assert "json_schema needed, but the result was schema_mismatch" in run_live_check().normalized_output
