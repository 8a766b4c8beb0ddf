import pytest

from tests.offline import build_params

REMINDER = "\n<system-reminder>The list of tasks is empty.</system-reminder>\n"
TOOL_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": "Sent."}
RESULTS = {
    "chat": {"role": "tool", "tool_call_id": "1", "content": "Sent."},
    "messages": {"role": "user", "content": [RESULT]},
    "responses": {"type": "function_call_output", "call_id": "1", "output": "Sent."},
}


def build_user_message(*content):
    return {
        "role": "user",
        "content": [{"type": "text", "text": part} if isinstance(part, str) else part for part in content],
    }


def is_after_tool_result(dialect, *messages):
    return build_params(dialect, **{"input" if dialect == "responses" else "messages": messages}).follows_tool_result()


@pytest.mark.parametrize("dialect", RESULTS)
@pytest.mark.parametrize(
    ("later_messages", "expected"),
    [
        pytest.param([], True, id="nothing"),
        pytest.param([build_user_message(REMINDER)], True, id="reminder"),
        pytest.param(
            [{"role": "user", "content": REMINDER}, {"role": "system", "content": "Be brief."}],
            True,
            id="reminder-and-system",
        ),
        pytest.param([build_user_message("Stop. What is 2 + 2?")], False, id="question"),
        pytest.param([build_user_message(REMINDER, "And now?")], False, id="reminder-and-question"),
        pytest.param([build_user_message({"type": "image"})], False, id="image"),
        pytest.param([{"role": "assistant", "content": "Done."}], False, id="assistant"),
        pytest.param(
            [{"role": "assistant", "content": "Done."}, build_user_message(REMINDER)],
            False,
            id="assistant-and-reminder",
        ),
        pytest.param([7], False, id="malformed"),
    ],
)
def test_request_follows_tool_result_only_across_reminders(dialect, later_messages, expected):
    assert is_after_tool_result(dialect, build_user_message("Go"), RESULTS[dialect], *later_messages) is expected
    assert not is_after_tool_result(dialect, build_user_message("Go"), *later_messages)


def test_tool_result_may_share_message_with_reminder_but_not_question():
    assert is_after_tool_result("messages", build_user_message(RESULT, REMINDER))
    assert not is_after_tool_result("messages", build_user_message(RESULT, "Stop. What is 2 + 2?"))


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        pytest.param({"tool_calls": [TOOL_CALL]}, True, id="tool-call"),
        pytest.param({"tool_calls": []}, False, id="empty-list"),
        pytest.param({"tool_calls": None}, False, id="null"),
        pytest.param({"content": '"tool_calls": [{}]'}, False, id="quoted-in-content"),
    ],
)
def test_tool_history_requires_message_with_tool_calls(message, expected):
    assert (
        build_params(
            messages=[build_user_message("Go"), {"role": "assistant", **message}, build_user_message("More")]
        ).has_tool_history()
        is expected
    )
