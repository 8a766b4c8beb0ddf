"""The progress, memory usage and buffered bytes that a relay reports."""

import pytest

from finish_guard.dialects import DIALECTS
from finish_guard.streaming.buffer import BLOCK_BYTES
from finish_guard.streaming.flush_policy import FlushPolicy
from finish_guard.streaming.relay import IDLE
from finish_guard.streaming.stream_relay import StreamRelay
from finish_guard.validation.completion import UpstreamCompatibility
from tests.offline import DONE_EVENT, build_chat_body, build_chat_chunk, validate_offline

TEXT_CHUNK = build_chat_chunk(content="Hi")
STOP_CHUNK = build_chat_chunk("stop")


def create_relay(dialect="chat", **options):
    return StreamRelay(DIALECTS[dialect].create_parser(), FlushPolicy(**options))


@pytest.mark.parametrize(
    ("dialect", "data", "is_progress"),
    [
        pytest.param("chat", TEXT_CHUNK, True, id="text"),
        pytest.param("chat", build_chat_chunk(), True, id="empty-delta"),
        pytest.param("chat", b"data:\n\n" + TEXT_CHUNK, True, id="empty-data-then-text"),
        pytest.param("chat", b": keep-alive\n\n", False, id="comment"),
        pytest.param("chat", b"data:\n\n", False, id="empty-data"),
        pytest.param("chat", TEXT_CHUNK[:-5], False, id="partial-event"),
        pytest.param("messages", b'event: ping\ndata: {"type": "ping"}\n\n', False, id="ping"),
    ],
)
def test_only_data_events_are_progress(dialect, data, is_progress):
    assert (create_relay(dialect).feed(data, 0).state is not IDLE) is is_progress


def test_text_before_error_in_same_read_is_flushed():
    for error_event in (b"data: oops\n\n", b'data: {"error": "no"}\n\n'):
        assert validate_offline([TEXT_CHUNK + error_event + TEXT_CHUNK], stream=True).sent_bytes == TEXT_CHUNK


def test_partial_line_counts_toward_memory_usage():
    relay = create_relay()
    for _ in range(10):
        relay.feed(b"x" * BLOCK_BYTES, 0)
    assert relay.get_memory_usage() >= 10 * BLOCK_BYTES


def test_partial_event_after_terminal_chunk_is_error_without_require_done():
    assert (
        validate_offline(
            [TEXT_CHUNK, STOP_CHUNK, TEXT_CHUNK[:20]],
            stream=True,
            compatibility=UpstreamCompatibility(require_done=False),
        ).code
        == "incomplete_response"
    )


def test_error_event_after_end_marker_is_upstream_error():
    assert (
        validate_offline([TEXT_CHUNK, STOP_CHUNK, DONE_EVENT, b"event: error\ndata: {}\n\n"], stream=True).code
        == "upstream_error"
    )


def test_bare_json_error_line_is_upstream_error():
    assert validate_offline([b'{"type": "error"}\n\n'], "messages", stream=True).code == "upstream_error"


def test_non_streaming_body_is_buffered_unchanged():
    [large_body] = build_chat_body(("stop", {"content": "".join(map(str, range(BLOCK_BYTES)))}))
    result = validate_offline([large_body[:9], large_body[9:]])

    assert (result.sent_bytes, result.buffered_bytes) == (b"", large_body)


def test_blank_body_and_dropped_connection_have_distinct_messages():
    assert "body is empty" in validate_offline([b"\n"]).verdict.message
    for result in (
        validate_offline([TEXT_CHUNK[:20]], stream=True, drop_connection=True),
        validate_offline([b"\n"], drop_connection=True),
    ):
        assert "the connection dropped" in result.verdict.message
