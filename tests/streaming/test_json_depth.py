import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finish_guard.streaming.json_depth import JsonDepthTracker

texts = st.text(st.sampled_from('{}[]"\\ a\n湖'), max_size=6)
values = st.recursive(
    texts | st.integers() | st.none(),
    lambda children: st.lists(children) | st.dictionaries(texts, children),
    max_leaves=8,
)


@given(st.lists(values) | st.dictionaries(texts, values), st.data())
def test_document_is_complete_at_last_byte_for_any_split(value, data):
    document = b" \n" + json.dumps(value, ensure_ascii=False).encode()
    tracker = JsonDepthTracker()
    for end in sorted(data.draw(st.sets(st.integers(0, len(document) - 1), max_size=30))):
        assert not tracker.is_complete(bytearray(document[:end]))

    assert tracker.is_complete(bytearray(document + data.draw(st.sampled_from([b"", b" ", b'{"more']))))


@pytest.mark.parametrize("text", [b"", b"  ", b"12", b'"{"', b"Sure: {", b"```json\n{"])
def test_text_that_is_not_object_or_array_never_opens(text):
    tracker = JsonDepthTracker()
    assert (tracker.is_complete(bytearray(text)), tracker.has_opened) == (False, False)
