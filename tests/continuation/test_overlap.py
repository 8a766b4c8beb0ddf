import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finish_guard.continuation.overlap import OverlapMatcher, has_anchor, has_leaked_anchor_tag
from finish_guard.models.errors import ProxyError

TEXT = "First things first. The West Lake lies in the city of Hangzhou and is fam"
parametrize_mode = pytest.mark.parametrize("mode", ["prefix", "follow_up"])


def get_anchor(overlap):
    return overlap.text.removeprefix(overlap.prefix).lstrip().decode()


def extract_new_text(overlap, reply):
    """Returns the new text in `reply`, fed one character at a time, or None if the overlap does not match."""
    try:
        early_offsets = {overlap.find_new_text_offset(reply[:end].encode()) for end in range(len(reply))} - {None}
        start = overlap.find_final_offset(reply.encode(), has_tool_calls=False)
    except ProxyError:
        return None
    assert early_offsets <= {start}
    return reply.encode()[start:].decode()


def check_every_truncation(mode, head, period, repeat_count, tail):
    """Asserts that no reply gives a wrong text. Returns the fraction of compliant replies that were accepted."""
    complete_text = head + period * repeat_count + tail
    accepted = []
    for offset in range(len(head) + 1, len(complete_text)):
        text = complete_text[:offset]
        rest = complete_text[offset:]
        if not text.strip() or not rest.strip():
            continue
        overlap = OverlapMatcher(text.encode(), mode)
        compliant_reply = get_anchor(overlap) + rest
        for reply in (compliant_reply, text + rest, rest, rest.lstrip("\n")):
            assert extract_new_text(overlap, reply) in (rest, None), (text, reply)
        accepted.append(extract_new_text(overlap, compliant_reply) == rest)
    return sum(accepted) / len(accepted)


@pytest.mark.parametrize("mode", ["prefix", "prefill", "follow_up"])
@pytest.mark.parametrize(
    ("head", "period", "repeat_count", "tail"),
    [
        pytest.param("| a | b |\n|---|---|\n", "| 0 | 0 |\n", 5, "\nDone.", id="table rows"),
        pytest.param("Log:\n", "WARN the connection was reset by the peer\n", 2, "End.", id="two long lines"),
        pytest.param("id,n\n", "1,10\n", 12, "", id="CSV without spaces"),
        pytest.param("Title\n", "=", 40, "\nText", id="one character"),
        pytest.param("他说：", "哈", 20, "。", id="one multibyte character"),
        pytest.param("x = [", "0, ", 20, "1]", id="list items"),
        pytest.param("Song\n\n", "Row your boat,\ngently down.\n\n", 3, "", id="stanzas"),
    ],
)
def test_periodic_text_is_continued_exactly_or_rejected(mode, head, period, repeat_count, tail):
    assert check_every_truncation(mode, head, period, repeat_count, tail) > 0.9


def test_new_text_that_begins_with_the_last_word_of_a_short_line_loses_nothing():
    overlap = OverlapMatcher(b"Grade: A\n", "follow_up")
    rest = "A\nis the best grade."

    assert extract_new_text(overlap, rest) is None
    assert extract_new_text(overlap, get_anchor(overlap) + rest) == rest


@pytest.mark.parametrize("seed", range(60))
def test_random_periodic_text_is_continued_exactly_or_rejected(seed):
    generator = random.Random(seed)
    head = generator.choice(["", "Rows:\n", "It goes on. ", "甲乙"])
    period = generator.choice("ab杭") + "".join(generator.choices("abc|杭 \n", k=generator.randrange(12)))
    mode = generator.choice(["prefix", "prefill", "follow_up"])
    text = head + period * generator.randint(2, 6) + period[: generator.randrange(len(period))]
    overlap = OverlapMatcher(text.encode(), mode)
    complete_text = head + period * 14 + "END"
    rest = complete_text.removeprefix(text)

    assert extract_new_text(overlap, rest) is None
    assert extract_new_text(overlap, period * 8) is None  # the model restarts the current period
    assert extract_new_text(overlap, get_anchor(overlap) + rest) == (rest if has_anchor(text.encode()) else None)
    assert has_anchor(text.encode()) or not head


@parametrize_mode
@given(st.text("ab 杭\n", min_size=1).filter(str.strip), st.text("ab 杭\n").filter(str.strip), st.integers(1, 30))
def test_exactly_the_repeated_suffix_is_removed(mode, text, rest, repeat_count):
    overlap = OverlapMatcher((text * repeat_count).encode(), mode)

    assert overlap.prefix == overlap.prefix.rstrip()
    assert extract_new_text(overlap, get_anchor(overlap) + rest) in (rest, None)
    assert extract_new_text(overlap, text * repeat_count + rest) in (rest, None)


@parametrize_mode
@pytest.mark.parametrize(
    "text", ["ha " * 20, "Title\n" + "=" * 5000], ids=["from the start", "beyond the search limit"]
)
def test_text_without_an_unambiguous_anchor_is_never_continued(mode, text):
    overlap = OverlapMatcher(text.encode(), mode)

    assert not has_anchor(text.encode())
    assert extract_new_text(overlap, get_anchor(overlap) + " end") is None


@parametrize_mode
def test_line_followed_by_its_copy_is_ambiguous(mode):
    line = "All work and no play"
    assert extract_new_text(OverlapMatcher(line.encode(), mode), f"\n{line}\n{line}\n") is None


@pytest.mark.parametrize(("mode", "expected"), [("prefix", ""), ("prefill", ""), ("follow_up", None)])
def test_continuation_that_stops_after_predicted_anchor_finishes_text(mode, expected):
    overlap = OverlapMatcher(TEXT.encode(), mode)
    assert [extract_new_text(overlap, reply) for reply in (get_anchor(overlap), TEXT)] == [expected, expected]


@parametrize_mode
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("\nThe West Lake lies in the city of Hangzhou and is famous.", "ous."),
        ("{}\n\n  indented", "\n\n  indented"),
        ("{}<li>", "<li>"),
        ("ous for its bridges.", None),
        ("Sure! Here is the rest: {}ous.", None),
        ("First things first. The West Lake is famous.", None),
        ("", None),
    ],
)
def test_continuation_is_accepted_only_when_it_starts_with_overlap(mode, reply, expected):
    overlap = OverlapMatcher(TEXT.encode(), mode)
    assert extract_new_text(overlap, reply.format(get_anchor(overlap))) == expected


@pytest.mark.parametrize("reply", ["<last>{}</last>ous.", "{}</last>ous.", "{}ous, and so on.</last>"])
def test_anchor_tags_never_leak(reply):
    overlap = OverlapMatcher(TEXT.encode(), "follow_up")
    assert extract_new_text(overlap, reply.format(get_anchor(overlap))) is None


@pytest.mark.parametrize(
    ("text", "tag"),
    [
        pytest.param("<last>Li</last><first>Bai</first><born>70", "last2", id="both tags"),
        pytest.param("<first>Bai</first><last>L", "last2", id="an open element"),
        pytest.param("<last>Li</last><last2>Du</last2><born>70", "last3", id="numbered tags"),
    ],
)
def test_follow_up_prompt_uses_tags_absent_from_text(text, tag):
    overlap = OverlapMatcher(text.encode(), "follow_up")
    anchor = get_anchor(overlap)

    assert overlap.build_follow_up_prompt().endswith(f"<{tag}>{anchor}</{tag}>")
    assert extract_new_text(overlap, f"{anchor}</{tag}>1") is None
    assert extract_new_text(overlap, f"{anchor}1<last>x</last>") == "1<last>x</last>"
    assert has_leaked_anchor_tag(text.encode(), f"{text}1</{tag}>".encode())
    assert not has_leaked_anchor_tag(text.encode(), f"{text}1</last>".encode())


def test_corrected_tool_call_may_follow_periodic_text():
    overlap = OverlapMatcher(b"ha ha ha", "follow_up", "Call the tool again.")
    assert [overlap.find_final_offset(reply, has_tool_calls=True) for reply in (b"", b"ha ha ha")] == [0, 8]


def test_tool_call_counts_as_new_output():
    overlap = OverlapMatcher(TEXT.encode(), "follow_up")
    reply = get_anchor(overlap).encode()
    assert overlap.find_final_offset(reply, has_tool_calls=True) == len(reply)
    with pytest.raises(ProxyError):
        overlap.find_final_offset(b"", has_tool_calls=True)


def test_text_too_short_for_prefix_uses_follow_up():
    assert [OverlapMatcher(text, "prefix").mode for text in (b"The", b"The West Lake lies")] == ["follow_up", "prefix"]
