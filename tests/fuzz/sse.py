"""`SSEDecoder` agrees with a simple reference parser, however the stream is split."""

import re
from codecs import BOM_UTF8

from finish_guard.streaming.sse import INVALID_LINE, SSEDecoder
from tests.fuzz.mutation import HEADER_BYTES
from tests.fuzz.samples import split_randomly

_LINE = re.compile(rb"([^\r\n]*)(?:\r\n|\r|\n|\Z)")


def generate_seeds():
    stream = b": hi\n\nevent: ping\ndata: {}\n\nid: 1\nretry: 5\ndata: a\ndata:b\n\n<html>\n \n\ndata: [DONE]\n\n"
    for line_end in (b"\n", b"\r\n", b"\r"):
        yield bytes(HEADER_BYTES) + stream.replace(b"\n", line_end)
    yield bytes(HEADER_BYTES) + BOM_UTF8 + b"data: a\n\n"


def parse_reference_events(stream):
    """Returns each event's name, data lines and end offset. A line that is not a field sets the name `INVALID_LINE`."""
    events = []
    name = b""
    data = []
    for line_match in _LINE.finditer(stream, len(BOM_UTF8) * stream.startswith(BOM_UTF8)):
        field, colon, value = line_match[1].partition(b":")
        if not line_match[1]:
            if name or data:
                events.append((name, [line.strip() for line in data or [b""]], line_match.end()))
            name = b""
            data = []
        elif colon and field == b"data":
            data.append(value)
        elif colon and field == b"event":
            name = name if name == INVALID_LINE else value.strip()
        elif line_match[1].strip() and not (colon and field in (b"", b"id", b"retry")):
            name = INVALID_LINE
            data.append(line_match[1])
    return events


def check_input(data):
    stream = data[HEADER_BYTES:]
    expected = parse_reference_events(stream + b"\n\n" if stream.endswith(b"\r") else stream + b"\n")
    for chunks in ([stream], split_randomly(stream, data[:HEADER_BYTES])):
        decoder = SSEDecoder()
        events = [event for chunk in chunks for event in decoder.feed(chunk)] + decoder.finish()
        assert _clamp_offsets(
            stream, [(name, _split_lines(text), end) for name, text, end in events]
        ) == _clamp_offsets(stream, expected)


def _split_lines(text):
    return [line.strip() for line in text.split(b"\n")]


def _clamp_offsets(stream, events):
    """Limits each end offset to `len(stream)`, because an unterminated event has no exact end."""
    return [(name, lines, min(end, len(stream))) for name, lines, end in events]
