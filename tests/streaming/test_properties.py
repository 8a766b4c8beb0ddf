from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from finish_guard.simulator import ToolUse, mock_completion
from finish_guard.streaming.buffer import BLOCK_BYTES, CompressedBuffer
from tests.harness import DIALECT_PATHS
from tests.offline import render_chunks, validate_offline

words = st.lists(st.text(min_size=1, max_size=4) | st.sampled_from([" ", "\r\n", "{}", "data: [DONE]"]), max_size=5)
tool_calls = st.lists(
    st.builds(
        ToolUse,
        name=st.sampled_from(["get_weather", "other"]),
        arguments=st.sampled_from(['{"city": "杭州"}', '{"city": "Ha', "", "[]"]),
        id=st.sampled_from(["a", "b", ""]),
    ),
    max_size=2,
)
REASONS = ["stop", "tool_calls", "length", "content_filter", "aborted", "insufficient_system_resource", "new"]


def build_response_strategy(finish_reasons):
    return st.builds(
        mock_completion, words, reasoning=words, tool_calls=tool_calls, finish_reason=st.sampled_from(finish_reasons)
    )


@st.composite
def draw_request(draw):
    dialect = draw(st.sampled_from(list(DIALECT_PATHS)))
    options = {} if dialect == "fim" else {"tools": draw(st.booleans()), "json_mode": draw(st.booleans())}
    return {"dialect": dialect, **options}


@given(build_response_strategy([*REASONS, "error", "close", "garbage", "no_done"]), draw_request(), st.data())
def test_chunk_boundaries_do_not_change_result(mock_response, request, data):
    newline = data.draw(st.sampled_from([b"\n", b"\r\n", b"\r"]))
    stream = b"".join(render_chunks(mock_response, stream=True, **request)).replace(b"\n", newline)
    offsets = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=12)))
    chunks = [stream[start:end] for start, end in pairwise([0, *offsets, len(stream)])]

    unsplit_result = validate_offline([stream], stream=True, **request)
    split_result = validate_offline(chunks, stream=True, **request)

    assert (split_result.verdict, split_result.sent_bytes) == (unsplit_result.verdict, unsplit_result.sent_bytes)
    relayed_bytes = split_result.sent_bytes + split_result.buffered_bytes
    assert (
        stream.startswith(relayed_bytes) if split_result.completion.error else relayed_bytes == stream
    )  # Reading stops at an error.


@given(build_response_strategy([*REASONS, "error", "close", "garbage"]), draw_request())
def test_streaming_and_non_streaming_get_same_verdict(mock_response, request):
    assert (
        validate_offline(mock_response, stream=True, **request).code
        == validate_offline(mock_response, stream=False, **request).code
    )


@given(words, draw_request(), st.data())
def test_no_proper_prefix_of_valid_response_passes(text, request, data):
    request = {"dialect": request["dialect"], "stream": data.draw(st.booleans())}
    body = b"".join(render_chunks(mock_completion(["Hi", *text]), **request))
    prefix = body[: data.draw(st.integers(0, len(body.rstrip()) - 1))]

    assert validate_offline([body], **request).code == "complete"
    assert validate_offline([prefix], **request).code in ("incomplete_response", "malformed_response")


def test_stream_fed_byte_by_byte_is_parsed():
    for dialect in DIALECT_PATHS:
        stream = b"".join(
            render_chunks(mock_completion("西湖 is a lake", reasoning="Hm."), dialect, stream=True)
        ).replace(b"\n", b"\r\n")
        result = validate_offline([stream[offset : offset + 1] for offset in range(len(stream))], dialect, stream=True)

        assert (result.code, result.completion.get_or_create_choice().text.decode()) == ("complete", "西湖 is a lake")


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, 7, BLOCK_BYTES - 1, BLOCK_BYTES]), st.none() | st.floats(0, 1)), max_size=8
    )
)
def test_compressed_buffer_is_fifo_queue(steps):
    buffer = CompressedBuffer()
    appended = b""
    popped = b""
    for index, (size, fraction) in enumerate(steps):
        appended += (chunk := bytes([index]) * size)
        if fraction is None:
            buffer.append(chunk)
        else:
            end_offset = len(popped) + int(fraction * (len(appended) - len(popped)))
            popped += buffer.append_and_pop(chunk, end_offset - len(popped))
            assert popped == appended[:end_offset]
        assert (buffer.memory_bytes > 0) == (popped != appended)

    assert popped + b"".join(buffer.drain()) == appended
    assert (buffer.memory_bytes, b"".join(buffer.drain())) == (0, b"")


def test_large_buffer_is_compressed_and_drained_in_blocks():
    buffer = CompressedBuffer()
    events = render_chunks(mock_completion([f" w{index}" for index in range(20_000)]), stream=True)
    for event in events:
        buffer.append(event)
    size = buffer.memory_bytes
    blocks = []
    for block in buffer.drain():
        blocks.append(block)
        assert 0 <= buffer.memory_bytes < size

    assert b"".join(blocks) == b"".join(events)
    assert size < sum(map(len, events)) / 10
    assert all(BLOCK_BYTES <= len(block) < BLOCK_BYTES + 1000 for block in blocks[:-1])


def test_buffer_counts_uncompressed_bytes_exactly():
    buffer = CompressedBuffer()
    buffer.append(b"abc")
    buffer.append(b"de")
    assert buffer.memory_bytes == 5
    assert (buffer.append_and_pop(b"fg", 1), buffer.memory_bytes) == (b"a", 6)
