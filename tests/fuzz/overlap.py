"""An unambiguous continuation is merged exactly. From any reply, only a suffix of the text is removed."""

import re

from finish_guard.continuation.overlap import OverlapMatcher, has_anchor
from finish_guard.models.errors import ProxyError
from tests.fuzz.mutation import HEADER_BYTES

_CONTINUATIONS = ("prefix", "prefill", "follow_up")
_SEPARATOR = "\x00"  # separates the text from the reply


def generate_seeds():
    texts = ("1,10\n2,20\n3,30\n4,40\n", "def f():\n    return 1\n\n", "西湖在杭州，断桥残雪是十景之一。", "ha " * 20)
    for mode_index in range(len(_CONTINUATIONS)):
        for text in texts:
            for reply in (text + " more", text[-9:] + "\nmore", f"<last>{text}</last>"):
                yield bytes([mode_index, 0, 0, 0]) + (text + _SEPARATOR + reply).encode()


def check_input(data):
    text, _, reply = (part.encode() for part in data[HEADER_BYTES:].decode(errors="replace").partition(_SEPARATOR))
    if not text.strip():
        return
    overlap = OverlapMatcher(text, _CONTINUATIONS[data[0] % len(_CONTINUATIONS)])
    assert text.startswith(overlap.prefix) and overlap.prefix.decode() == overlap.prefix.rstrip().decode()
    anchor = re.search(rb"<(last\d*)>(.*)</\1>\Z", overlap.build_follow_up_prompt().encode(), re.DOTALL)[2]
    assert anchor.strip() and text.endswith(anchor)

    if (start := _find_offset(overlap, reply)) is not None:
        assert reply[start:].decode().strip(" \t\n\r\v\f"), "the reply has no new text"
        assert text.endswith(repeated := reply[:start].lstrip()) and len(repeated) >= len(anchor)
    for end in range(0, len(reply), 1 + len(reply) // 50):
        assert _find_offset(overlap, reply[:end]) in (None, start) or start is None, (
            "a prefix matched at another offset"
        )

    starts_like_anchor = reply.lstrip()[:1] == anchor[:1]
    if (
        reply.strip()
        and b"<" not in reply
        and not starts_like_anchor
        and (overlap.mode != "follow_up" or has_anchor(text))
    ):
        compliant_reply = (anchor if overlap.mode == "follow_up" else text[len(overlap.prefix) :]) + reply
        for candidate in (compliant_reply, compliant_reply.lstrip(b"\n")):
            assert candidate[overlap.find_final_offset(candidate, has_tool_calls=False) :] == reply


def _find_offset(overlap, reply):
    try:
        return overlap.find_new_text_offset(reply)
    except ProxyError as error:
        assert error.detail.cause == "misfit"
        return None
