"""A correction states the constraint that the completion violated, and omits the rejected JSON."""

import json

import pytest

from finish_guard.retry.schema_hint import build_schema_hint
from finish_guard.simulator import mock_completion

DAY = {"enum": ["mon", "tue"], "type": "string"}
DAY_HINT = 'In your answer, "day" must be exactly one of these values: "mon", "tue".'
SCHEMA = {
    "type": "object",
    "properties": {
        "day": DAY,
        "a/b": {"type": "integer"},
        "note": {"description": "A note. " * 100, "maxLength": 9},
        "days": {"prefixItems": [DAY]},
        "room": {"enum": list(range(500))},
    },
    "required": ["day"],
}


@pytest.mark.parametrize(
    ("schema_path", "expected_hint"),
    [
        pytest.param("#/properties/day/enum", DAY_HINT, id="enum"),
        pytest.param(
            "#/properties/a%2Fb/type", 'In your answer, "a/b" must satisfy {"type": "integer"}.', id="escaped"
        ),
        pytest.param("#/properties/note/maxLength", 'In your answer, "note" must satisfy {"maxLength": 9}.', id="long"),
        pytest.param("", None, id="no-path"),
        pytest.param("#/required", None, id="root-keyword"),
        pytest.param("#/properties/days/prefixItems/0/enum", None, id="array-item"),
        pytest.param("#/properties/day/en", None, id="truncated-path"),
        pytest.param("#/properties/month/enum", None, id="unknown-property"),
        pytest.param("#/type/x/y", None, id="inside-scalar"),
        pytest.param("#/properties/room/enum", None, id="long-keyword"),
    ],
)
def test_hint_states_the_constraint_of_a_named_property(schema_path, expected_hint):
    assert build_schema_hint(json.dumps(SCHEMA).encode(), schema_path) == expected_hint


def test_correction_has_the_hint_and_not_the_rejected_json(deepseek, guard):
    deepseek.enqueue_responses(mock_completion('{"day": "Monday"}'), mock_completion('{"day": "mon"}'))
    response_format = {"type": "json_schema", "json_schema": {"name": "meeting", "schema": SCHEMA}}

    assert guard.post_completion(response_format=response_format).text == '{"day": "mon"}'
    assert DAY_HINT in deepseek.requests[-1].messages[-1]["content"]
    assert b"Monday" not in deepseek.requests[-1].body
