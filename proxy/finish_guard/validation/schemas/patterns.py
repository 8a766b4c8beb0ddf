"""Rewrites the regular expressions of JavaScript, Python and Rust in the strict ECMA-262 that the validator reads."""

import re
from enum import Enum, auto
from functools import lru_cache

from jsonschema_rs import Draft202012Validator


class RegexFlavor(Enum):
    JAVASCRIPT = auto()  # As in zod: \w, \d and \b match only ASCII.
    PYTHON = auto()  # As in both of pydantic's engines: they match Unicode.


_CHARACTER_SETS = {
    RegexFlavor.JAVASCRIPT: {"w": r"\w", "d": r"\d"},
    RegexFlavor.PYTHON: {"w": r"\p{Alphabetic}\p{M}\p{N}\p{Pc}\u200c\u200d", "d": r"\p{Nd}"},
}
_POSIX_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "digit": "0-9",
    "lower": "a-z",
    "space": r"\s",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}
_ESCAPE = r"\\(?:[pPux]\{[^}]*\}|[pP][A-Z]|U[0-9a-fA-F]{8}|u[dD][89abAB]..\\u[dD][c-fC-F]..|u[0-9a-fA-F]{4}|.)"
_MEMBER = re.compile(rf"{_ESCAPE}|\[:\^?[a-z]+:\]|&&|.", re.DOTALL)
_SET_ESCAPE = re.compile(r"\\[wWdDsSpP]")
# In Python, a ] at the start of a class is a member. In JavaScript it ends the class.
_TOKEN = {
    flavor: re.compile(
        rf"\[(?P<negated>\^?)(?P<members>{start}(?:\\.|\[:\^?[a-z]+:\]|[^\]])*+)\]"
        rf"|{_ESCAPE}|\(\?P=\w+\)|\(\?P<|\{{(?:\d+,?\d*|,\d+)\}}|[\w^$*+?|)]+|.",
        re.DOTALL,
    )
    for flavor, start in {RegexFlavor.JAVASCRIPT: "", RegexFlavor.PYTHON: r"\]?"}.items()
}
_FLAGS = re.compile(r"\(\?([a-z]+)[-:)]")


@lru_cache(maxsize=1024)
def translate_pattern(pattern: str, preferred: RegexFlavor) -> str | None:
    """Falls back to the other flavor if `pattern` is invalid in `preferred`. Returns None if it is invalid in both."""
    flags = "".join(_FLAGS.findall(pattern))
    for flavor in sorted(RegexFlavor, key=lambda candidate: candidate is not preferred):
        try:
            rewritten = "".join(_translate_token(match, flavor, flags) for match in _TOKEN[flavor].finditer(pattern))
            Draft202012Validator({"pattern": rewritten})
        except ValueError:
            continue
        return rewritten
    return None


def _translate_token(match: re.Match[str], flavor: RegexFlavor, flags: str) -> str:
    token = match[0]
    if match["members"] is not None:
        return _translate_class(_MEMBER.findall(match["members"]), bool(match["negated"]), flavor)
    # The validator's \b matches Unicode word boundaries.
    match token:
        case r"\w" | r"\W" | r"\d" | r"\D":
            return _translate_class([token.lower()], token.isupper(), flavor)
        case r"\b" if flavor is RegexFlavor.JAVASCRIPT:
            return r"(?:(?<=\w)(?!\w)|(?<!\w)(?=\w))"
        case r"\B" if flavor is RegexFlavor.JAVASCRIPT:
            return r"(?:(?<=\w)(?=\w)|(?<!\w)(?!\w))"
        case r"\Z":
            return r"\z"
        case "." if "s" in flags:
            return r"[\s\S]"
        case "." if flavor is RegexFlavor.PYTHON:
            return r"[^\n]"
        case "{" | "}" | "]":
            return "\\" + token
        case "(?P<":
            return "(?<"
        case _ if token.startswith("(?P="):
            return rf"\k<{token[4:-1]}>"
        case _ if token.startswith("{,"):
            return "{0" + token[1:]
    return _translate_escape(token)


def _translate_class(members: list[str], negated: bool, flavor: RegexFlavor) -> str:
    sets = _CHARACTER_SETS[flavor]
    class_body = ""
    complements = []
    for index, member in enumerate(members):
        if member in (r"\w", r"\d"):
            class_body += sets[member[1]]
        elif member in (r"\W", r"\D") and flavor is RegexFlavor.PYTHON:
            complements.append(f"[^{sets[member[1].lower()]}]")
        elif member == "-" and any(map(_SET_ESCAPE.match, members[max(index - 1, 0) : index + 2])):
            class_body += r"\-"  # As in [\w-.], where it cannot form a range.
        elif member in ("[", "]", "^"):
            class_body += "\\" + member
        elif member[2:-2] in _POSIX_CLASSES and member.startswith("[:"):
            class_body += _POSIX_CLASSES[member[2:-2]]
        elif member == "&&" or member.startswith("[:"):
            raise ValueError("ECMA-262 would parse this syntax as literal characters")
        else:
            class_body += _translate_escape(member)
    if not complements:
        return f"[{'^' * negated}{class_body}]"
    # Classes do not nest, so one like [^\W\d] is expanded to an alternation.
    alternation = "|".join([f"[{class_body}]", *complements])
    return rf"(?:(?!{alternation})[\s\S])" if negated else f"(?:{alternation})"


def _translate_escape(token: str) -> str:
    if len(token) < 2 or token[0] != "\\":
        return token
    letter = token[1]
    rest = token[2:]
    if not (letter.isascii() and letter.isalnum()):
        # zod escapes all such characters, but strict ECMA-262 allows only a few.
        return rf"\u{{{ord(letter):x}}}"
    if letter in "UxpP" and rest:
        return rf"\{letter if letter in 'pP' else 'u'}{{{rest.strip('{}')}}}"
    if letter == "u" and len(rest) == 4 and 0xD800 <= int(rest, 16) <= 0xDFFF:
        raise ValueError("a lone surrogate matches only in UTF-16")
    return token
