"""DeepSeek's tool markup and control tokens, leaked into the completion."""

import re
from collections.abc import Iterator

from finish_guard.models.completion import Choice, ToolCall, is_blank
from finish_guard.models.request import RequestParams
from finish_guard.validation.checks.base import Violation
from finish_guard.validation.checks.markdown import ByteText, follows_word
from finish_guard.validation.checks.markers import LESS_THAN, find_unquoted_markers
from finish_guard.validation.checks.text import requires_text

Markers = list[re.Match[bytes]]

# Hosts spell markers differently, and in JSON arguments any of these characters may be escaped.
_MACROS = {
    "OPEN": r"(?:<|\\u003[cC])\s{0,2}(?:\\?/)?\s{0,2}",
    "BAR": r"(?:｜|\||‖|│|¦|\\u[fF]{2}5[cC]|\\u2016){1,2}",
    "GAP": r"(?:▁|[_ ]|\\u2581)",
    "WRAPPER": r"(?:tool_?|function_)?calls",
    "REST": r"""\s?\w{0,20}(?: \w{1,12}=\\?["'][^"'<>]{0,128}["']){0,2} ?(?:>|\\u003[eE])?""",
}


def _compile_pattern(source: str) -> re.Pattern[bytes]:
    return re.compile(re.sub("|".join(_MACROS), lambda name: _MACROS[name[0]], source).encode())


# A marker with a part missing.
_TOOL_MARKUP = _compile_pattern(
    r"OPENBAR(?: BAR)?\s{0,2}DSML\s{0,2}BARREST"  # <｜DSML｜invoke name="f">, <｜｜DSML｜｜ calls>
    r"|(?:OPEN|BAR)[\s_]{0,2}DSML(?:[\s_:]|BAR){0,4}(?=WRAPPER>|(?:invoke|parameter)(?:>| name=))REST"
    r"|OPENBAR ?toolGAP(?:(?:call|output)s?GAP(?:begin|end)|sep) ?BAR>?"  # <｜tool▁calls▁begin｜>
)
_LONE_OPENING = _compile_pattern(r"<BAR(?:DSMLBAR ?(?:WRAPPER|\Z)|toolGAPcallsGAPbeginBAR)>?+(?!\s{0,8}[<{\[])")
_CLOSING_MARKER = _compile_pattern(r'^[^"]*/|GAPend ?BAR')
_NAMED_MARKER = _compile_pattern(r""" name=\\?["']?([\w.-]*)|toolGAPsep""")  # starts a call or an argument
_PAYLOAD = re.compile(rb"""\s{0,8}(?:<\w+ name=|\[?\{")""")  # a call in plain tags or JSON, after a marker
_ONLY_TAGS = re.compile(rb"(?:\s|<[^<>]{1,80}>){0,80}")
_CONTROL_TOKEN = _compile_pattern(
    r"<BAR ?(?:(?:begin|end)GAPofGAP(?:sentence|thinking)|User|Assistant|System|latest_reminder|EOT"
    r"|fimGAP(?:begin|hole|end)|GAPpadGAP|placeGAPholderGAPnoGAP\d{1,5}) ?BAR>"
)
# Distilled models use these. Prose mentions them too, so they count only at the very end, and not as a sentence's word.
_OTHER_END_TOKEN = re.compile(rb"<(?<![A-Za-z:] <)\|(?:im_end|endoftext|eot_id)\|>(?=\s*\Z)")
_ONLY_CONTROL_TOKENS = re.compile(rb"(?:\s++|%b|%b)*+" % (_CONTROL_TOKEN.pattern, _OTHER_END_TOKEN.pattern))

_TOKEN_PREFILTERS = tuple(literal.encode() for literal in ("<｜", "<|", "<‖", "< ｜", "< |"))
_MARKUP_PREFILTERS = (b"DSML", *_TOKEN_PREFILTERS, rb"\u2581")

# Searched for in prompts. Each starts with a literal, which keeps the search fast.
_DSML_WORDS = [re.compile(word + rb"(?![A-Za-z0-9+/]{12})") for word in (b"DSML", b"dsml")]  # not inside base64
_ANY_TOKEN = _compile_pattern(r"</? ?BAR ?(?:DSML|[^\s<>]{1,40} ?BAR>)")
_CALL_STARTS = (_compile_pattern(r"DSML[^<>]{0,10}invoke name="), _compile_pattern(r"toolGAPcallGAPbegin"))
_CALL_ENDS = (_compile_pattern(r"DSML[^<>]{0,10}invoke>"), _compile_pattern(r"toolGAPcallGAPend"))

_MARKUP_PROOF = Violation("tool_markup", "the model's tool markup leaked into the text")
_MARKUP_SUSPICION = Violation("tool_markup", "the text contains a marker of the model's tool markup", is_suspicion=True)


def check_markup_with_tools(params: RequestParams, choice: Choice) -> Iterator[Violation]:
    if params.has_tools and (violation := _check_text(params, choice)):
        yield violation


def check_markup_without_tools(params: RequestParams, choice: Choice) -> Iterator[Violation]:
    if params.has_tools:
        return
    hint = "The model tried to call a tool. Declare the tools, or say that there are none."
    if violation := _check_text(params, choice):
        yield violation if violation.is_suspicion else violation._replace(hint=hint)
    elif is_blank(choice.text) and requires_text(choice) and ends_in_tool_markup(choice.reasoning):
        yield Violation(
            "call_in_reasoning", "the reasoning ends in the model's tool markup, with no text after it", hint
        )


def check_markup_in_arguments(params: RequestParams, choice: Choice) -> Iterator[Violation]:
    """A parser that misses a closing tag merges the next parameter into the value of the previous one."""
    text = b"\n".join(tool_call.arguments for tool_call in choice.tool_calls.values())
    if not _may_contain_markup(text):
        return
    text = text.replace(rb"\n", b" \n")  # A replacement of equal length is much faster.
    markers = _find_tool_markup(text, in_json=True)
    if not markers:
        return
    prompt_patterns = _DSML_WORDS if b"DSML" in markers[0][0] else [_ANY_TOKEN]
    is_in_prompt = any(pattern.search(params.get_prompt_text().with_tools) for pattern in prompt_patterns)
    if not is_in_prompt or any(
        _has_merged_parameter(params, tool_call, markers) for tool_call in choice.tool_calls.values()
    ):
        yield Violation("tool_markup", "the model's tool markup leaked into a call's arguments")


def check_control_tokens(params: RequestParams, choice: Choice) -> Iterator[Violation]:
    text = choice.text
    if LESS_THAN not in text:
        return
    tokens = list(find_unquoted_markers(text, _CONTROL_TOKEN, _TOKEN_PREFILTERS, params.json_mode))
    tokens += _OTHER_END_TOKEN.finditer(text, max(0, len(text) - 100))
    if not tokens:
        return
    # A prompt about tokens explains any token inside the text. A trailing one must itself be in the prompt.
    prompt = params.get_prompt_text().with_tools
    if tokens[-1][0] in prompt or (not _is_trailing(tokens[-1]) and _ANY_TOKEN.search(prompt)):
        return
    if requires_text(choice) and _ONLY_CONTROL_TOKENS.fullmatch(text):
        yield Violation("control_token", "the text is only the model's control tokens")
    else:
        yield Violation("control_token", "the text contains one of the model's control tokens", is_suspicion=True)


def ends_in_tool_markup(text: ByteText) -> bool:
    """Whether `text` ends in markup that names a tool or an argument."""
    markers = _find_tool_markup(text)
    return _has_marker(markers, _NAMED_MARKER) and _is_trailing(markers[-1])


def _check_text(params: RequestParams, choice: Choice) -> Violation | None:
    markers = _find_tool_markup(choice.text, params.json_mode)
    if choice.tool_calls:
        markers = [marker for marker in markers if not _is_residue(marker)]
    if not markers:
        return None
    if _ends_in_markup(markers) and not params.ends_in_prefix():
        return None if _client_parses_markup(params) else _MARKUP_PROOF
    if _ANY_TOKEN.search(params.get_prompt_text().with_tools):  # the text may quote the prompt, or continue its prefix
        return None
    is_complete_call = _has_marker(markers, _NAMED_MARKER) and _has_marker(markers, _CLOSING_MARKER)
    return _MARKUP_PROOF if is_complete_call else _MARKUP_SUSPICION


def _find_tool_markup(text: ByteText, in_json: bool = False) -> Markers:
    if not _may_contain_markup(text):
        return []
    return list(find_unquoted_markers(text, _TOOL_MARKUP, _MARKUP_PREFILTERS, in_json, may_end_text=False))


def _may_contain_markup(text: ByteText) -> bool:
    return LESS_THAN in text or b"DSML" in text or rb"\u2581" in text


def _has_marker(markers: Markers, pattern: re.Pattern[bytes]) -> bool:
    return any(pattern.search(marker[0]) for marker in markers)


def _is_trailing(marker: re.Match[bytes]) -> bool:
    return bool(_ONLY_TAGS.fullmatch(marker.string, marker.end()))


def _is_residue(marker: re.Match[bytes]) -> bool:
    """Some hosts always leave an outer marker in the text, beside calls that they parsed correctly."""
    return bool(_CLOSING_MARKER.search(marker[0]) or _LONE_OPENING.match(marker.string, marker.start()))


def _ends_in_markup(markers: Markers) -> bool:
    """Whether the last marker leaves a call open, or ends the text other than as the last word of a sentence."""
    marker = markers[-1]
    if _NAMED_MARKER.search(marker[0]) or _PAYLOAD.match(marker.string, marker.end()):
        return True
    ends_sentence = len(markers) == 1 and follows_word(marker.string, marker.start())
    return _is_trailing(marker) and not ends_sentence


def _has_merged_parameter(params: RequestParams, tool_call: ToolCall, markers: Markers) -> bool:
    """Whether the markup closes a value that it never opened, then starts another parameter of the same tool."""
    tool = params.get_tool_registry().find_tool(tool_call.name, tool_call.namespace)
    match = len(markers) > 1 and _CLOSING_MARKER.search(markers[0][0]) and _NAMED_MARKER.search(markers[1][0])
    return bool(tool and match and match[1] and match[1].decode() in tool.parameters)


def _client_parses_markup(params: RequestParams) -> bool:
    """Such a client declares no tools, and its prompt shows a complete call."""
    return not params.has_tools and all(
        any(pattern.search(params.get_prompt_text().without_tools) for pattern in patterns)
        for patterns in (_CALL_STARTS, _CALL_ENDS)
    )
