"""Invariants for the output that is flushed before the verdict."""

import json
import re

from tests.fuzz.samples import parse_response


def assert_output_incomplete(variant, sent_bytes):
    """Asserts that `sent_bytes` has no finish reason, no complete tool call and no complete JSON value."""
    completion = parse_response(variant, sent_bytes)
    assert not completion.is_terminated
    for choice in completion.choices.values():
        assert not choice.finish_reasons and len(choice.tool_calls) <= 1
        for tool_call in choice.tool_calls.values():
            assert tool_call.arguments.strip(), "the output resembles a tool call without arguments"
            assert tool_call.type != "function" or not starts_with_json(tool_call.arguments)
        assert variant[1] != "json" or not starts_with_json(choice.text)

    tool_block_indexes = []
    for event in _iter_events(sent_bytes):
        match event:
            case {"type": "content_block_start", "content_block": {"type": "tool_use"}, "index": index}:
                tool_block_indexes.append(index)
            case {"type": "content_block_stop", "index": index} if variant[0] == "messages":
                assert index not in tool_block_indexes, "a call's block was stopped"
            case {"type": "response.function_call_arguments.done"} | {
                "type": "response.output_item.done",
                "item": {"type": "function_call"},
            }:
                assert variant[0] != "responses", "a call was marked done"


def starts_with_json(document):
    """Returns whether `document` starts with a JSON value. Some clients parse that value and ignore the rest."""
    try:
        json.JSONDecoder(strict=False).raw_decode(document.decode(errors="replace").lstrip())
    except ValueError, RecursionError:
        return False
    return True


def _iter_events(stream):
    for line in re.findall(rb"(?m)^data: (\{.*)", stream):
        try:
            yield json.loads(line)
        except ValueError, RecursionError:
            continue
