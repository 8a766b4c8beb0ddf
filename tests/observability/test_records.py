from finish_guard.models.records import AttemptRecord, Reporter, RequestRecord
from finish_guard.observability.status.history import RequestHistory


def test_handover_makes_an_earlier_attempt_the_deciding_and_delivered_one():
    invalid_attempt = AttemptRecord(1, "first", "primary", verdict="invalid_tool_call", next_step="resample")
    rejected_attempt = AttemptRecord(2, "resample", "primary", verdict="http_error")
    request = RequestRecord(
        "id", attempts=[invalid_attempt, rejected_attempt], verdict="allowed", handed_over=invalid_attempt
    )

    assert request.deciding_attempt is invalid_attempt
    assert [request.get_token_fate(attempt) for attempt in request.attempts] == ["delivered", "discarded"]


def test_exception_in_a_sink_does_not_affect_the_next_sink(caplog):
    history = RequestHistory()
    request = RequestRecord("id", attempts=[AttemptRecord(1, "first", "primary")], verdict="aborted")
    Reporter([object(), history]).on_request_end(request)

    assert [entry.count_key.error_key.code for entry in history.failed_requests] == ["aborted"]
    assert caplog.messages == ["reporting failed"] * 2
