"""Validates one completion in every dialect, streaming and non-streaming."""

from finish_guard.simulator import mock_completion
from tests.offline import validate_offline

DIALECTS = ("chat", "messages", "responses")


def format_verdict(verdict):
    return verdict if isinstance(verdict, str) else f"{verdict.code}/{verdict.cause}"


def describe_evidence(verdict):
    if isinstance(verdict, str):
        return verdict
    return f"{'suspicion' if verdict.is_suspicion else 'proof'}/{verdict.cause}"


def classify_completion(mock_response, **request):
    """Returns `complete`, `proof/<cause>` or `suspicion/<cause>`."""
    return validate_in_all_dialects(mock_response, describe=describe_evidence, **request)


def validate_in_all_dialects(
    mock_response, dialects=DIALECTS, per_dialect=lambda _: {}, describe=format_verdict, **request
):
    """Returns the verdict, which must be equal in all `dialects`. Text is streamed in chunks that split any marker."""
    if isinstance(mock_response, str):
        mock_response = mock_completion(
            [mock_response[offset : offset + 5] for offset in range(0, len(mock_response), 5)]
        )
    verdicts = {
        (dialect, stream): describe(
            validate_offline(mock_response, dialect, stream=stream, **request, **per_dialect(dialect)).verdict
        )
        for dialect in dialects
        for stream in (False, True)
    }
    assert len(set(verdicts.values())) == 1, verdicts
    return verdicts.popitem()[1]


def declare_tools(**schemas):
    """Returns a `per_dialect` function that declares a non-strict tool for each of `schemas`."""

    def build_fields(dialect):
        functions = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
        tools_by_dialect = {
            "chat": [{"type": "function", "function": function} for function in functions],
            "messages": [{"name": function["name"], "input_schema": function["parameters"]} for function in functions],
            "responses": [{"type": "function", **function} for function in functions],
        }
        return {"tools": tools_by_dialect[dialect]}

    return build_fields
