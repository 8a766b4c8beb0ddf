"""Continuations by `prefill` on a real model, compared with the text that it generates without interruption.

The model may sample different tokens in a continuation, so not every merge equals that text. But every merge must be
correct: the delivered text is the prefix that the server received, followed by the text that it then generated.
"""

import json
from collections import Counter

import pytest

from tests.llama.sdks import ERRORS, fetch_text, get_error_code

PROMPT = (
    "Repeat this list exactly:\n\n1. Apples are red.\n2. Lemons are yellow.\n3. Limes are green.\n4. Plums are blue."
)
DIALECTS = ["chat", "messages"]


def parse_text(response):
    """Returns the text of a body or a stream in either dialect, without using the proxy's parsers."""
    if response.startswith(b"{"):
        body = json.loads(response)
        return body["choices"][0]["message"]["content"] if "choices" in body else body["content"][0]["text"]
    events = [json.loads(line[6:]) for line in response.splitlines() if line.startswith(b"data: {")]
    deltas = [part["delta"] for event in events for part in event.get("choices", [event]) if "delta" in part]
    return "".join(delta.get("content") or delta.get("text") or "" for delta in deltas)


def run_continuation(guard, recording_proxy, profile, dialect, uninterrupted, **options):
    recording_proxy.exchanges.clear()
    try:
        merged_text = fetch_text(f"{guard.url}/p/{profile}", dialect, PROMPT, **options)
    except ERRORS as error:
        assert get_error_code(error) in ("incomplete_response", "output_truncated")  # This is the original error.
        return "rejected"
    last_message = recording_proxy.exchanges[-1].request["messages"][-1]
    generated_text = parse_text(recording_proxy.exchanges[-1].response)
    if last_message["role"] == "assistant":
        prefix = last_message["content"]
        if not isinstance(prefix, str):
            prefix = prefix[-1]["text"]
        assert merged_text == prefix + generated_text.removeprefix(prefix), "the merged text is incorrect"
        return "exact" if merged_text == uninterrupted else "reworded"
    # The prefill mismatched, or the text was too short for one. A follow-up repeats the end of the truncated text.
    assert merged_text.endswith(generated_text.lstrip()) and "<last>" not in merged_text, "the merged text is incorrect"
    assert len(merged_text) > len(recording_proxy.exchanges[-1].request["messages"][-2]["content"]), (
        "the merge added no text"
    )
    return "exact by follow-up" if merged_text == uninterrupted else "reworded by follow-up"


def format_outcomes(outcomes):
    return f"{len(outcomes)} interruptions: " + ", ".join(
        f"{count} {name}" for name, count in Counter(outcomes).most_common()
    )


def fetch_uninterrupted_stream(guard, recording_proxy, dialect):
    """Returns the stream's text, and the prefix of its bytes that ends at each token."""
    text = fetch_text(guard.url, dialect, PROMPT, stream=True)
    events = bytes(recording_proxy.exchanges[0].response).split(b"\n\n")
    return text, [b"\n\n".join([*events[: index + 1], b""]) for index, event in enumerate(events) if parse_text(event)]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_stream_dropped_after_any_token_is_resumed(guard, recording_proxy, print_report, dialect):
    uninterrupted, stream_prefixes = fetch_uninterrupted_stream(guard, recording_proxy, dialect)
    outcomes = []
    # Shorter prefixes have too little text for a prefill, and the last one leaves no text to generate.
    for stream_prefix in stream_prefixes[5:-1]:
        recording_proxy.replays.append(stream_prefix)
        outcomes.append(run_continuation(guard, recording_proxy, "resume", dialect, uninterrupted, stream=True))
    print_report(f"{dialect}, resume, {format_outcomes(outcomes)}")
    assert len(outcomes) >= 15
    assert outcomes.count("exact") >= 0.75 * len(outcomes)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_non_streaming_completion_truncated_at_max_tokens_is_continued(guard, recording_proxy, print_report, dialect):
    """In a non-streaming response, llama-server echoes the prefill."""
    uninterrupted = fetch_text(guard.url, dialect, PROMPT, stream=False)
    token_count = guard.last_record.attempts[0].token_usage.completion
    token_limits = [token_count // 2, token_count * 2 // 3, token_count - 3]
    outcomes = [
        run_continuation(
            guard, recording_proxy, "continue", dialect, uninterrupted, stream=False, max_tokens=token_limit
        )
        for token_limit in token_limits
    ]
    print_report(f"{dialect}, continue, {format_outcomes(outcomes)}")
    assert outcomes.count("exact") >= 2


def test_follow_up_on_small_model_never_merges_incorrectly(harness, recording_proxy, print_report):
    guard = harness.start_proxy(
        f"{recording_proxy.url}/v1", upstream={"continuation": "follow_up"}, retry={"attempts": 2}
    )
    uninterrupted, stream_prefixes = fetch_uninterrupted_stream(guard, recording_proxy, "chat")
    outcomes = []
    for stream_prefix in stream_prefixes[2:-1:5]:
        recording_proxy.replays.append(stream_prefix)
        outcomes.append(
            run_continuation(guard, recording_proxy, "resume", "chat", uninterrupted, stream=True, max_tokens=50)
        )
    print_report(f"chat, resume by follow_up, {format_outcomes(outcomes)}")
    assert len(outcomes) >= 3
