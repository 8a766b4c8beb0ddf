"""The checks accept any text and arguments as input. They never reject plain text, or markup quoted as code."""

import json
import re

from finish_guard.dialects import DIALECTS
from finish_guard.models.completion import Choice, Completion, FinishKind, ToolCall
from finish_guard.settings.policy import Policy
from finish_guard.validation import checks
from finish_guard.validation.checks import repetition
from tests.fuzz.mutation import HEADER_BYTES
from tests.fuzz.samples import build_request_params
from tests.harness import build_request

_POLICY = Policy()
_LEAK = '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="get_weather">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>'
_TEXTS = (
    '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="get_weather">',
    "<｜tool▁calls▁begin｜> and `<｜User｜>`\n\n    <|EOT|>\n~~~\n<think>\n~~~\n<|im_end|>",
    "<think>so</think> <code></think></code>",
    'So: functions.get_weather({"city": "a"})',
    '{"name": "get_weather", "arguments": "{\\"city\\": 1}"}',
    '<invoke name="get_weather"><parameter name="city">a</parameter></invoke>',
    "<get_weather><city>a</city></get_weather>",
    'get_weather(city="a")',
    '{"city": "*** Begin Patch\\n\\u003c\\uff5cDSML\\uff5cparameter>"}',
    "\n1. again" * 150,
    '<tool_call id="1" name="get_weather">\n<parameter name="city">a</parameter>\n</tool_call>',
    "<function><name>get_weather</name></function>\n</parameter></invoke>",
    '[{"type": "function", "function": {"name": "get_weather", "arguments": {"city": "a"}}}]',
    "<thinking>so</thinking>Run sed s/.*</think>// and never write DSML.",
)


def generate_seeds():
    return (bytes(HEADER_BYTES) + text.encode() for text in _TEXTS)


def check_input(data):
    text = data[HEADER_BYTES:].decode(errors="replace")
    for kind in ("text", "tools"):
        error = _find_error(kind, text)
        if re.search("[a-z]", text) and not re.search("<|DSML|get_weather", text):
            assert error is None
        if re.search("[a-z]", text) and not re.search("DSML|[|｜‖│¦]|(?i:think|thought|reasoning)", text):
            assert error is None or error.is_suspicion
        if not re.search("```|~~~", text):
            assert _find_error(kind, f"It looks like this:\n\n```\n{text}\n```\n\nThat is all.") is None

    _check_leaks(text)
    if _find_error("json", text) is None:
        assert isinstance(json.loads(text), dict | list)
    if _find_error("tools", "", ToolCall("a", "function", "get_weather", bytearray(text.encode()))) is None:
        assert "city" in json.loads(text)
    if repetition.ends_in_repetition(Choice(text=bytearray(text.encode()))):
        assert len(text) >= 1000


def _check_leaks(text):
    """A leaked tool call is rejected regardless of the prompt and of any unquoted text before it."""
    params = DIALECTS["chat"].parse_request(json.dumps(build_request(prompt=text, tools=True)).encode())
    assert not _find_error_with_params(params, f"Let me look.\n\n{_LEAK}").is_suspicion
    if not re.search("[`~<]", text):
        assert not _find_error("tools", f"{text}\n\n{_LEAK}").is_suspicion
    if not re.search("<|DSML|get_weather", text):
        assert _find_error("tools", "It is sunny.", reasoning=text) is None
        assert _find_error("tools", text, ToolCall("a", "function", "get_weather", bytearray(b'{"city":""}'))) is None
    else:
        _find_error("tools", "It is sunny.", reasoning=text)


def _find_error(kind, text, tool_call=None, reasoning="Hm"):
    return _find_error_with_params(build_request_params("chat", kind, False), text, tool_call, reasoning)


def _find_error_with_params(params, text, tool_call=None, reasoning="Hm"):
    choice = Choice(
        text=bytearray(text.encode()), reasoning=bytearray(reasoning.encode()), finish_reasons={"stop": FinishKind.STOP}
    )
    choice.tool_calls = {0: tool_call} if tool_call else {}
    return checks.run_checks(params, Completion(choices={0: choice}), _POLICY)
