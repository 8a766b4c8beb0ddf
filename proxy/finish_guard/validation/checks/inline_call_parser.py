"""Finds a tool call that is written as plain text at the end of a completion.

Models keep finding new syntaxes, so there is one rule: the trailing structure, of tags or of brackets, names a
declared tool and one of its parameters. Data and source code can match too, so a match is only a suspicion.
"""

import re
from collections.abc import Iterator
from itertools import islice

from finish_guard.models.request import Tool, ToolRegistry
from finish_guard.validation.checks.markdown import is_mention

_MAX_HEAD_BYTES = 400  # From the start of a call to its tool name and first parameter.
_MAX_CONTEXT_BYTES = 200  # Searched for trailing closing tags, and for the name before a bracket.
_MAX_TOKENS = 10_000  # The limit on scanned strings and brackets.
_MAX_TAGS = 16
_MAX_BRACKET_DEPTH = 3

_NAME = rb"[\w.:-]{1,128}+"
_NAMESPACE_PREFIX = re.compile(r"^(?:function|tool)s?[.:]")
_ARGUMENT_KEY = re.compile(rb"""(?<![\w-])[\w-]++(?=["'\\=:<>])""")

_TAG = re.compile(rb"""<(?P<slash>/?)(?P<label>%b)(?:(?: name)?=["']?(?P<name>%b))?[^<>]*+>""" % (_NAME, _NAME))
_CALL_TAG = re.compile(
    rb"(?i)</?(?:(?:\w+:)?(?:(?:tool|function)_?(?:calls?|use)|call|invoke)\b|(?:tool|function)[ =])|</parameter>"
)
_TRAILING_CLOSING_TAGS = re.compile(rb"(?:</%b>\s*+)*+\Z" % _NAME)
# A name in markup is a tag label, an attribute value or the text of an element.
_NAME_IN_TAGS = re.compile(rb"""[<>="']\s*+(%b)(?=[ \t]*+[<>"'/({\r\n]| \w+=)""" % _NAME)

_STRING_OR_BRACKET_REVERSED = re.compile(rb""""(?:[^"]++|"(?=\\))*+"?|'(?:[^'\n]++|'(?=\\))*+'?|([)\]}])|([(\[{])""")
_NAME_IN_JSON = re.compile(rb'"(%b)"' % _NAME)
# Between a name and a brace there may be a label: in brackets, in tags, or at the start of the next line.
_NAME_BEFORE_BRACE = re.compile(
    rb"(?<![\w.-])([\w.-]++)[`*]*+:?\s*+(?:\[\w+\]|(?:<[^<>]+>\s*+){1,3}|(?<=\n)[\w *]{1,24}:\**\s*+)?\Z"
)
# Prose cites functions with parentheses, so `f(` must start a line or a sentence. `f({` may also follow a label.
_NAME_BEFORE_PARENTHESIS = re.compile(r"(?:(?:\A|\n)\[?|(?:[^\d\s][.!?]|。|！|？) ?)([\w.-]++)\Z".encode())
_NAME_AFTER_LABEL = re.compile(r"(?:[:\]>]|：)[ *`]*+([\w.-]++)\Z".encode())


def find_inline_tool_call(text: bytes, registry: ToolRegistry) -> int | None:
    """Returns the offset of the call that `text` ends in."""
    for tag in _iter_trailing_opening_tags(text):
        if _is_markup_tool_call(tag, registry):
            return tag.start()
    text = text[: _find_closing_tags(text)]
    for offset in _find_trailing_brackets(text):
        if _is_bracket_tool_call(text, offset, registry):
            return offset
    return None


def find_tool_call_fragment(text: bytes, registry: ToolRegistry) -> int | None:
    """Returns the offset of the remainder of a call whose start, with the tool name, is missing."""
    for tag in _iter_trailing_closing_tags(text):
        if _CALL_TAG.match(tag[0]) and not _find_opening_tag(tag) and not is_mention(text, *tag.span()):
            return tag.start()
    tags = list(_iter_trailing_opening_tags(text))
    if tags and all(tag["label"] == b"parameter" and tag["name"] for tag in tags):
        return tags[-1].start() if registry.has_parameter(tags[0]["name"].decode()) else None
    return None


def _is_markup_tool_call(tag: re.Match[bytes], registry: ToolRegistry) -> bool:
    head = tag.string[tag.start() : tag.start() + _MAX_HEAD_BYTES]
    for name in _NAME_IN_TAGS.findall(head):
        is_root_element = tag.start() == 0 and tag["label"] == name
        tool = _find_tool(name, registry)
        if tool and (is_root_element or _CALL_TAG.match(head) or _has_arguments(head, tool)):
            return True
    return False


def _is_bracket_tool_call(text: bytes, offset: int, registry: ToolRegistry) -> bool:
    """Matches `f(key=…)`, `f({…})`, `f{…}`, and JSON that has the tool name together with the arguments."""
    excerpt = text[offset : offset + _MAX_HEAD_BYTES] + b"\n" + text[max(offset, len(text) - _MAX_HEAD_BYTES) :]
    names = []
    if excerpt.startswith(b"{"):
        patterns = [_NAME_BEFORE_BRACE]
        names += _NAME_IN_JSON.findall(excerpt)
    elif excerpt.startswith(b"({"):
        patterns = [_NAME_BEFORE_PARENTHESIS, _NAME_AFTER_LABEL]
    elif excerpt.startswith(b"("):
        patterns = [_NAME_BEFORE_PARENTHESIS]
    else:
        return False
    for pattern in patterns:
        names += pattern.findall(text, max(0, offset - _MAX_CONTEXT_BYTES), offset)
    tools = (_find_tool(name, registry) for name in names)
    return any(tool and _has_arguments(excerpt, tool) for tool in tools)


def _has_arguments(excerpt: bytes, tool: Tool) -> bool:
    if b"{}" in excerpt and not tool.required:
        return True
    return any(key.decode() in tool.parameters for key in _ARGUMENT_KEY.findall(excerpt))


def _find_tool(name: bytes, registry: ToolRegistry) -> Tool | None:
    return registry.find_tool(name.decode()) or registry.find_tool(_NAMESPACE_PREFIX.sub("", name.decode()))


def _find_closing_tags(text: bytes) -> int:
    """Returns the offset of the run of closing tags at the end of `text`, or its length if there is none."""
    match = _TRAILING_CLOSING_TAGS.search(text, max(0, len(text) - _MAX_CONTEXT_BYTES))
    return match.start() if match else len(text)


def _iter_trailing_closing_tags(text: bytes) -> Iterator[re.Match[bytes]]:
    return islice(_TAG.finditer(text, _find_closing_tags(text)), _MAX_TAGS)


def _iter_trailing_opening_tags(text: bytes) -> Iterator[re.Match[bytes]]:
    """Yields the opening tags of the elements that end `text`, then those of their siblings and unclosed parents."""
    end = len(text)
    for opening_tag in filter(None, map(_find_opening_tag, _iter_trailing_closing_tags(text))):
        yield opening_tag
        end = opening_tag.start()
    for _ in range(_MAX_TAGS):
        tag = _TAG.match(text, max(0, text.rfind(b"<", 0, end)), end)
        if not tag or text[tag.end() : end].strip():
            return
        if tag["slash"]:
            tag = _find_opening_tag(tag)
        if not tag:
            return
        yield tag
        end = tag.start()


def _find_opening_tag(closing_tag: re.Match[bytes]) -> re.Match[bytes] | None:
    text = closing_tag.string
    prefix = b"<" + closing_tag["label"]
    offset = max(text.rfind(prefix + suffix, 0, closing_tag.start()) for suffix in (b">", b" ", b"=", b"\n"))
    return _TAG.match(text, offset) if offset >= 0 else None


def _find_trailing_brackets(text: bytes) -> list[int]:
    """Returns the offsets where the brackets at the end of `text` were opened, the outermost first."""
    closing_count = len(text.rstrip()) - len(text.rstrip(b")]} \t\r\n"))
    if not closing_count:
        return []
    offsets: list[int] = []
    depth = min_depth = 0
    for token in islice(_STRING_OR_BRACKET_REVERSED.finditer(text[::-1]), _MAX_TOKENS):
        if token[1]:
            depth += 1
        elif token[2]:
            depth -= 1
            if not offsets or depth < min_depth:
                min_depth = depth
                offsets.append(len(text) - token.end())
            if not depth:
                break
    return offsets[::-1][: min(closing_count, _MAX_BRACKET_DEPTH)]
