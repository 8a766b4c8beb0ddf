"""The adaptations, checked against DeepSeek's own validator."""

import itertools
import json

import pytest

from finish_guard.adaptation.cache import MAX_ENTRY_COUNT, TTL_SECONDS, AdaptationCache, CacheKey
from finish_guard.adaptation.response import remove_text
from finish_guard.adaptation.table import ADAPTATIONS, adapt_request, match_rejection
from finish_guard.dialects import DIALECTS
from finish_guard.models.errors import ErrorDetail
from finish_guard.models.request import ThinkingMode
from tests import recipe
from tests.adaptation import samples
from tests.adaptation.samples import NAMED_CHOICE, REJECTED_REQUESTS, SYSTEM, USER, build_schema_format, build_tool
from tests.harness import CITY_SCHEMA, build_request

REACTIVE_NAMES = [adaptation.name for adaptation in ADAPTATIONS if adaptation.rejection_patterns]


def adapt(request, required=(), predicted=(), dialect="chat"):
    body = json.dumps(request).encode()
    return adapt_request(dialect, body, DIALECTS[dialect].parse_request(body), required, predicted)


def adapt_to_json(request, *required, dialect="chat"):
    return json.loads(adapt(request, required, dialect=dialect).body)


def match_message(message, status=400, code="upstream_error"):
    return match_rejection(ErrorDetail(code, upstream_status=status, upstream_message=message))


def find_rejection(dialect, request):
    """The recipe accepts `json_schema` on chat, and the hosted API does not."""
    if (request.get("response_format") or {}).get("type") == "json_schema":
        return "This response_format type is unavailable now"
    return recipe.validate_request(dialect, request)


@pytest.mark.parametrize(("dialect", "original", "expected_names"), REJECTED_REQUESTS.values(), ids=REJECTED_REQUESTS)
def test_each_rejection_leads_to_a_request_that_deepseek_accepts(dialect, original, expected_names):
    required = set()
    adapted = adapt(original, dialect=dialect)
    while message := find_rejection(dialect, json.loads(adapted.body)):
        assert not match_message(message) <= required, message
        required |= match_message(message)
        adapted = adapt(original, required, dialect=dialect)
    assert list(adapted.names) == expected_names


@pytest.mark.parametrize("dialect", ["chat", "responses"])
def test_a_remembered_adaptation_changes_exactly_the_requests_that_deepseek_rejects(dialect):
    strict_tool = build_tool("get_weather", dialect, strict=True)
    loose_tool = build_tool("get_weather", dialect)
    tool_lists = [False, [strict_tool], [loose_tool]]
    tool_lists += [
        [tool, build_tool("get_time", dialect, strict=flag)]
        for tool in (strict_tool, loose_tool)
        for flag in (True, False)
    ]
    formats = [{"type": "text"}, {"type": "json_object"}]
    format_options = [
        {"response_format": value} if dialect == "chat" else {"text": {"format": value}} for value in formats
    ]
    no_thinking = {"reasoning_effort": "none"} if dialect == "chat" else {"reasoning": {"effort": "none"}}
    for tools, tool_choice, output_format, thinking, prompt in itertools.product(
        tool_lists,
        ["auto", "none", "required", NAMED_CHOICE[dialect]],
        [{}, *format_options],
        [{}, no_thinking, samples.THINKING[dialect]],
        ['A "developer" wrote "tool_calls": []', "Answer in Json."],
    ):
        request = build_request(
            dialect, prompt=prompt, tools=tools, tool_choice=tool_choice, **output_format, **thinking
        )
        adapted = adapt(request, predicted=REACTIVE_NAMES, dialect=dialect)
        assert bool(adapted.names) == bool(find_rejection(dialect, request)), request
        assert find_rejection(dialect, json.loads(adapted.body)) is None, request


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"tools": True, "messages": [USER, samples.CHAT_CALL, samples.CHAT_RESULT]}, id="reasoning"),
        pytest.param({"functions": [{"name": "f"}], "function_call": {"name": "f"}}, id="legacy_function_call"),
        pytest.param({"tools": [{"type": "deepseek_web_search"}], "tool_choice": "required"}, id="web_tool"),
        pytest.param({"user": "developer", "metadata": {"tool_calls": []}}, id="words_in_other_fields"),
    ],
)
def test_no_remembered_adaptation_changes_a_request_that_the_hosted_api_may_accept(options):
    request = build_request(**options)
    assert adapt(request, predicted=REACTIVE_NAMES).body == json.dumps(request).encode()


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        pytest.param("This response_format type is unavailable now", {"json_schema"}, id="deepseek"),
        pytest.param("response_format.type `json_schema` is unavailable now", {"json_schema"}, id="older_wording"),
        pytest.param("'json_schema' is not supported with this model.", {"json_schema"}, id="another_host"),
        pytest.param(
            "deepseek-reasoner does not support this tool_choice", {"thinking_off", "tool_choice_auto"}, id="reasoner"
        ),
        pytest.param(
            "Missing `reasoning_content` field in the assistant message at message index 2.",
            {"missing_reasoning"},
            id="missing_field",
        ),
        pytest.param(
            "Failed to deserialize the JSON body into the target type: messages[0].role: unknown variant `developer`",
            {"developer_role"},
            id="developer",
        ),
        pytest.param("Invalid schema for response_format 'a': 'oneOf' is not supported", set(), id="one_bad_schema"),
        pytest.param("This model's maximum context length is 1048576 tokens", set(), id="context"),
        pytest.param("Invalid n value (currently only n = 1 is supported)", set(), id="n"),
        pytest.param("An assistant message with 'tool_calls' must be followed by tool messages", set(), id="history"),
        pytest.param(None, set(), id="no_message"),
    ],
)
@pytest.mark.parametrize("status", [400, 422])
def test_a_rejection_is_recognized_by_its_wording(message, expected, status):
    assert match_message(message, status) == expected


@pytest.mark.parametrize(
    ("status", "code"), [(500, "upstream_error"), (None, "upstream_error"), (400, "content_filter")]
)
def test_other_errors_match_no_adaptation(status, code):
    assert match_message("This response_format type is unavailable now", status, code) == set()


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_request_without_the_feature_is_unchanged(dialect):
    request = build_request(dialect)
    adapted = adapt(request, [adaptation.name for adaptation in ADAPTATIONS], dialect=dialect)
    assert (adapted.names, adapted.body) == ((), json.dumps(request).encode())


@pytest.mark.parametrize(
    "leading_messages",
    [
        pytest.param([], id="no_system_prompt"),
        pytest.param([SYSTEM], id="string"),
        pytest.param([SYSTEM | {"content": [{"type": "text", "text": "Be brief."}]}], id="parts"),
    ],
)
def test_the_schema_follows_the_system_prompt_and_is_the_same_on_every_turn(leading_messages):
    first_turn = [*leading_messages, USER]
    second_turn = [*first_turn, {"role": "assistant", "content": "{}"}, USER]
    response_format = build_schema_format(description="A 城市")
    first, second = (
        adapt_to_json(build_request(messages=messages, response_format=response_format), "json_schema")
        for messages in (first_turn, second_turn)
    )
    assert second["messages"] == first["messages"] + second_turn[-2:]
    system, user = recipe.parse_conversation("chat", first)
    assert system.content.startswith("Be brief.") == bool(leading_messages)
    assert json.dumps(CITY_SCHEMA, separators=(",", ":")) in system.content
    assert "A 城市" in system.content
    assert user.content == USER["content"]


@pytest.mark.parametrize(
    ("schema", "expected_format"),
    [
        pytest.param(CITY_SCHEMA, {"type": "json_object"}, id="object"),
        pytest.param({"type": "array"}, None, id="array"),
        pytest.param({"enum": ["yes", "no"]}, None, id="scalar"),
        pytest.param({"type": ["object", "null"]}, None, id="nullable"),
        pytest.param(True, None, id="any_value"),
    ],
)
def test_json_mode_is_used_only_if_the_root_is_an_object(schema, expected_format):
    adapted = adapt(build_request(response_format=build_schema_format(schema)), ["json_schema"])
    assert json.loads(adapted.body).get("response_format") == expected_format
    assert json.loads(adapted.params.schema) == schema
    assert adapted.params.json_mode and not adapted.params.requires_json_object


def test_thinking_off_lowers_the_default_token_limit_that_validation_assumes():
    params = adapt(build_request(tools=True, tool_choice="required"), ["thinking_off"]).params
    assert (params.thinking, params.default_max_tokens) == (ThinkingMode.OFF, 8192)


def test_the_callers_choice_and_strict_schemas_are_still_enforced():
    request = build_request(tools=True, tool_choice=NAMED_CHOICE["chat"], reasoning_effort="high")
    adapted = adapt(request, ["tool_choice_auto", "strict_tools"])
    assert b"strict" not in adapted.body
    assert json.loads(adapted.body)["tool_choice"] == "auto"
    assert adapted.params.tool_choice.required_name == "get_weather"
    assert adapted.params.get_tool_registry().find_tool("get_weather").strict


def test_reasoning_is_added_only_where_it_is_missing():
    with_reasoning = samples.CHAT_CALL | {"reasoning_content": "Look it up."}
    messages = [USER, with_reasoning, samples.CHAT_RESULT, samples.CHAT_CALL, samples.CHAT_RESULT]
    adapted = adapt_to_json(build_request(tools=True, messages=messages), "missing_reasoning")
    assert [message.get("reasoning_content") for message in adapted["messages"]] == [
        None,
        "Look it up.",
        None,
        "",
        None,
    ]


def test_each_responses_turn_without_reasoning_gets_one_item():
    reasoning = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Look it up."}]}
    calls = [samples.RESPONSES_CALL | {"call_id": call_id} for call_id in "abc"]
    results = [samples.RESPONSES_RESULT | {"call_id": call_id} for call_id in "abc"]
    preamble = {"role": "assistant", "content": "One moment."}
    items = [USER, reasoning, calls[0], results[0], preamble, *calls[1:], *results[1:]]
    adapted = adapt_to_json(
        build_request("responses", tools=True, input=items), "missing_reasoning", dialect="responses"
    )
    assert adapted["input"][:4] + adapted["input"][5:] == items
    turns = [turn for turn in recipe.parse_conversation("responses", adapted) if turn.role == "assistant"]
    assert [turn.reasoning_content for turn in turns] == ["Look it up.", " "]


@pytest.mark.parametrize(
    "system",
    [
        pytest.param({}, id="absent"),
        pytest.param({"system": "Be brief."}, id="string"),
        pytest.param({"system": [{"type": "text", "text": "Be brief."}]}, id="blocks"),
    ],
)
def test_the_model_sees_the_schema_of_a_messages_request(system):
    request = build_request(
        "messages", output_config={"format": {"type": "json_schema", "schema": CITY_SCHEMA}}, **system
    )
    adapted = adapt_to_json(request, "output_format", dialect="messages")
    assert '"required":["city"]' in recipe.parse_conversation("messages", adapted)[0].content
    assert adapted | {"system": None} == request | {"system": None}


def test_max_completion_tokens_never_replaces_max_tokens():
    assert adapt_to_json(build_request(max_completion_tokens=9), "max_completion_tokens") == build_request(max_tokens=9)
    assert adapt(build_request(max_completion_tokens=9, max_tokens=5), ["max_completion_tokens"]).names == ()


def test_edit_preserves_lone_surrogate():
    messages = [samples.DEVELOPER | {"content": "half \ud83d"}, USER | {"content": "\\ud83d 🌊"}]
    request = build_request(messages=messages, response_format=build_schema_format(description="\ud83d"))
    system, user = adapt_to_json(request, "developer_role", "json_schema")["messages"]
    assert system["content"].startswith("half \ud83d\n\n")
    assert user == messages[1]


def test_a_request_that_the_editor_cannot_parse_is_unchanged():
    assert adapt(build_request(messages=5, response_format=build_schema_format()), ["json_schema"]).names == ()


def test_each_cached_name_expires_on_its_own():
    cache = AdaptationCache()
    key = CacheKey("chat", "flash")
    cache.add_names(key, ["json_schema"], now=0)
    cache.add_names(key, ["developer_role"], now=10)
    assert cache.get_names(key, now=TTL_SECONDS - 1) == {"json_schema", "developer_role"}
    assert cache.get_names(key, now=TTL_SECONDS) == {"developer_role"}


def test_a_full_cache_evicts_its_oldest_entry():
    cache = AdaptationCache()
    keys = [CacheKey("chat", str(index)) for index in range(MAX_ENTRY_COUNT + 1)]
    for key in keys:
        cache.add_names(key, ["json_schema"], now=0)
    assert [cache.get_names(key, now=0) for key in keys[:2]] == [set(), {"json_schema"}]


@pytest.mark.parametrize("block_size", [1, 7, 1000])
def test_removing_text_keeps_the_length_and_every_other_field(block_size):
    delta = {"content": 'Say "hi" \\', "reasoning_content": "Hm.", "arguments": '{"content": "kept"}'}
    body = f"{json.dumps(delta)}\n".encode() + json.dumps(delta).encode()
    edited = b"".join(remove_text(body[start : start + block_size] for start in range(0, len(body), block_size)))
    assert len(edited) == len(body)
    assert [json.loads(line) for line in edited.splitlines()] == [delta | {"content": ""}] * 2
