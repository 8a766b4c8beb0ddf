"""Under the `json_schema` adaptation, a string must have a `format` that the client's SDK will parse."""

import json
from datetime import date, datetime, time
from uuid import UUID

import openai
import pytest
from pydantic import BaseModel

from finish_guard.simulator import mock_completion

SAMPLE_UUID = "123e4567-e89b-12d3-a456-426614174000"


class Booking(BaseModel):
    day: date
    created_at: datetime
    starts_at: time
    id: UUID


def post_value(deepseek, guard, format_name, value):
    schema = {"type": "object", "properties": {"value": {"format": format_name}}}
    deepseek.default_response = lambda _: mock_completion(json.dumps({"value": value}))
    return guard.post_completion(
        response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    )


def test_only_unparsable_values_are_rejected(deepseek, guard):
    valid_values = {
        "date": ["2027-01-09", "2027-01-09T00:00:00Z", None],
        "date-time": ["2027-01-09T10:00:00.123456789+08:00", "2027-01-09 10:00", "2027-01-09t10:00:00z", "2027-01-09"],
        "time": ["10:00:00Z", "10:00"],
        "uuid": [SAMPLE_UUID, SAMPLE_UUID.upper().replace("-", "")],
        "email": ["unknown"],
    }
    invalid_values = {
        "date": ["tomorrow", "2027-02-30", "2027-01-09T10:00:00"],
        "date-time": ["", "January 9"],
        "time": ["3 pm"],
        "uuid": ["42"],
    }
    for values_by_format, expected_outcome in [(valid_values, "ok"), (invalid_values, "schema_mismatch")]:
        for format_name, values in values_by_format.items():
            for value in values:
                assert post_value(deepseek, guard, format_name, value).outcome == expected_outcome, value


def test_format_is_not_enforced_for_a_host_that_accepts_the_schema(deepseek, guard):
    deepseek.accepts_openai_features = True

    assert post_value(deepseek, guard, "date", "tomorrow").outcome == "ok"


@pytest.mark.parametrize("first_response", [None, '"tomorrow"'], ids=["valid", "corrected"])
def test_sdk_parses_formatted_fields(deepseek, guard, first_response):
    if first_response:
        text = f'{{"day": {first_response}, "created_at": "2027-01-09", "starts_at": "10:00", "id": "{SAMPLE_UUID}"}}'
        deepseek.enqueue_responses(lambda _: mock_completion(text))
    with openai.OpenAI(base_url=guard.url + "/v1", api_key="sk-test", max_retries=0) as client:
        completion = client.chat.completions.parse(
            model="deepseek-flash", messages=[{"role": "user", "content": "Book it."}], response_format=Booking
        )

    assert isinstance(completion.choices[0].message.parsed, Booking)
