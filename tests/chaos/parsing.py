"""Parses a response as a strict client would, with only the standard library. An invalid event raises an error."""

import json
import re
from dataclasses import dataclass, field, replace

_BLANK_LINE = re.compile(rb"(\n\r?\n)")
_ERROR = re.compile(rb'event: error\ndata: (.*)\n\n|data: (\{"error".*)\nevent: error\n\n|finish-guard error: (.*)\n*')
_PING = b'event: ping\ndata: {"type":"ping"}\n\n'


@dataclass
class Part:
    """A Messages block or a Responses item. In chat, it is the reasoning, the text or a tool call."""

    kind: str  # "reasoning", "text", "call", or a web tool's "search" or "result"
    content: str = ""  # For a tool call, the arguments.
    id: str = ""  # The id of a tool call.
    opening_object: dict | None = None
    closing_object: dict | None = None
    is_done: bool = False  # Responses sends a `done` event for the content before it closes the item.


@dataclass
class Search:
    step: int | None = None  # Only chat reports it.
    is_finished: bool = False


@dataclass
class ParsedResponse:
    parts: list[Part] = field(default_factory=list)
    id: str = ""
    start_event_count: int = 0
    finish_reasons: list[str] = field(default_factory=list)  # The finish reasons and end markers, in order.
    usage: dict | None = None
    recovery_info: dict | None = None  # The `finish_guard` field.
    next_sequence_number: int = 0  # The expected number of the next Responses event.
    step_count: int = 0  # The `step_reasoning_done` events of a chat stream.
    step_reasoning: list[str] | None = None  # From the last chunk of a chat completion.
    searches: dict[str, Search] = field(default_factory=dict)  # The keys are ids.
    citations: list[tuple[str, str]] = field(default_factory=list)  # The URL and the cited text.

    @property
    def text(self):
        return "".join(part.content for part in self.parts if part.kind == "text")

    @property
    def reasoning(self):
        return "".join(part.content for part in self.parts if part.kind == "reasoning")

    @property
    def tool_calls(self):
        return [(part.id, part.content) for part in self.parts if part.kind == "call"]

    def set_id(self, completion_id):
        _require_condition(self.id in ("", completion_id), "the id changes")
        self.id = completion_id

    def record_finish(self, finish_reason, terminal_object):
        _require_condition(all(search.is_finished for search in self.searches.values()), "a search has no result")
        self.finish_reasons.append(finish_reason)
        self.usage = terminal_object.get("usage")
        self.recovery_info = terminal_object.get("finish_guard")

    def open_part(self, index, part):
        _require_condition(
            all(earlier.closing_object or earlier.kind == part.kind == "search" for earlier in self.parts),
            "a part was not closed",
        )
        _require_condition(index == len(self.parts), "a part is numbered out of order")
        self.parts.append(part)
        if part.kind == "search":
            self.start_search(part.id)
        elif part.kind == "result":
            self.finish_search(part.id)

    def get_open_part(self, index):
        _require_condition(
            0 <= index < len(self.parts) and self.parts[index].closing_object is None, "a part is not open"
        )
        return self.parts[index]

    def require_closed(self):
        _require_condition(all(part.closing_object for part in self.parts), "a part was not closed")

    def start_search(self, call_id, step=None):
        _require_condition(call_id not in self.searches, "a search starts twice")
        self.searches[call_id] = Search(step)

    def finish_search(self, call_id):
        _require_condition(
            call_id in self.searches and not self.searches[call_id].is_finished, "a result has no running search"
        )
        self.searches[call_id].is_finished = True


def is_valid_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _require_condition(condition, message):
    if not condition:
        raise ValueError(message)


def split_frames(stream):
    """Returns each event or comment with its blank line, and then any incomplete frame."""
    parts = [*_BLANK_LINE.split(stream), b""]
    return [frame for index in range(0, len(parts), 2) if (frame := parts[index] + parts[index + 1])]


def trim_partial_frame(stream):
    return stream[: max(stream.rfind(end) + len(end) if end in stream else 0 for end in (b"\n\n", b"\n\r\n"))]


def is_heartbeat(frame):
    if frame.startswith((b":", b"event: keepalive\n")) or frame == _PING:
        return True
    empty_choices = ({"index": 0, "delta": {}, "finish_reason": None}, {"index": 0, "text": "", "finish_reason": None})
    return frame.startswith(b"data: {") and json.loads(frame[6:]).get("choices") in (
        [choice] for choice in empty_choices
    )


def has_error(body):
    return b"finish-guard error: " in body or b"event: error\n" in body


def split_error(body):
    """For a 200 response: returns the bytes before the proxy's error, and that error or None."""
    if not (error_match := _ERROR.search(body)):
        return body, None
    error = json.loads(error_match[error_match.lastindex])["error"]
    for frame in split_frames(trim_partial_frame(body[error_match.end() :])):
        is_error_message = frame == b"data: %b\n\n" % error["message"].encode()  # For clients that ignore the event.
        _require_condition(is_error_message or frame.startswith(b"event: response.failed\n"), "events follow the error")
    return body[: error_match.start()], error


def parse_response(dialect, stream, body):
    parsed = ParsedResponse()
    parse_event, parse_body = _PARSERS[dialect]
    if not stream:
        parse_body(parsed, json.loads(body))
        return parsed
    for frame in split_frames(body):
        name, _, data = frame.partition(b"data: ")
        data = data.strip()
        if data == b"[DONE]":
            parsed.finish_reasons.append("[DONE]")
        elif data and frame != _PING:
            event = json.loads(data.decode())
            _require_condition(name[7:].strip().decode() == event.get("type", ""), "an event's name is not its type")
            parse_event(parsed, event)
    return parsed


def _parse_choices(parsed, chunk):
    (choice,) = chunk["choices"]
    delta = choice.get("delta") or choice.get("message") or {}
    _require_condition(not parsed.finish_reasons, "a chunk follows the finish reason")
    _require_condition(chunk["id"] and chunk["object"] and chunk["created"] and chunk["model"], "a field is blank")
    parsed.set_id(chunk["id"])
    parsed.start_event_count += "role" in delta
    _require_condition(
        parsed.start_event_count == 1 or "text" in choice, "the role is not sent exactly once, at the start"
    )
    if event := choice.get("server_tool_event"):
        _parse_server_tool_event(parsed, event)
    for kind, content in (
        ("reasoning", delta.get("reasoning_content")),
        ("text", choice.get("text") or delta.get("content")),
    ):
        if content and parsed.parts and parsed.parts[-1].kind == kind:
            parsed.parts[-1].content += content
        elif content:
            parsed.parts.append(Part(kind, content))
    for tool_call in delta.get("tool_calls", ()):
        if "id" in tool_call:
            parsed.parts.append(Part("call", id=tool_call["id"]))
        tool_call_parts = [part for part in parsed.parts if part.kind == "call"]
        tool_call_parts[tool_call["index"]].content += tool_call["function"]["arguments"]
    if choice["finish_reason"]:
        _parse_server_tool_calls(parsed, delta, was_streamed="delta" in choice)
        parsed.record_finish(choice["finish_reason"], chunk)


def _parse_server_tool_event(parsed, event):
    parsed.step_count += event["type"] == "step_reasoning_done"
    if event["type"] == "call_completed":
        parsed.finish_search(event["call"]["id"])
        _require_condition(event["step"] == parsed.searches[event["call"]["id"]].step, "a search ends in another step")
        return
    _require_condition(event["step"] == parsed.step_count - 1, "a step is numbered out of order")
    if event["type"] == "call_started":
        parsed.start_search(event["call"]["id"], event["step"])


def _parse_server_tool_calls(parsed, last_delta, was_streamed):
    steps = last_delta.get("server_tool_calls", [])
    listed_steps = {tool_call["id"]: step["index"] for step in steps for tool_call in step["calls"]}
    _require_condition(
        [step["index"] for step in steps] == list(range(len(steps))), "the steps are listed out of order"
    )
    if was_streamed:
        streamed_steps = {call_id: search.step for call_id, search in parsed.searches.items()}
        _require_condition(
            (listed_steps, len(steps)) == (streamed_steps, parsed.step_count),
            "the last chunk differs from the searches",
        )
        outcomes = {
            tool_call["status"]
            for step in steps
            for tool_call in step["calls"]
            if not parsed.searches[tool_call["id"]].is_finished
        }
        _require_condition(outcomes <= {"failed"}, "a search has no result, yet is not listed as failed")
    parsed.searches = {call_id: Search(step, is_finished=True) for call_id, step in listed_steps.items()}
    parsed.step_reasoning = [step.get("reasoning_content", "") for step in steps]
    parsed.citations = [
        _parse_citation(annotation["url_citation"], parsed.text) for annotation in last_delta.get("annotations", ())
    ]


def _parse_citation(span, text):
    return span["url"], text[span["start_index"] : span["end_index"]]


_KINDS_BY_BLOCK_TYPE = {
    "thinking": "reasoning",
    "text": "text",
    "tool_use": "call",
    "server_tool_use": "search",
    "web_search_tool_result": "result",
    "web_fetch_tool_result": "result",
}
_KINDS_BY_DELTA_FIELD = {
    "thinking": "reasoning",
    "signature": "reasoning",
    "text": "text",
    "partial_json": "call",
    "citation": "text",
}


def _parse_messages_event(parsed, event):
    parsed.start_event_count += event["type"] == "message_start"
    _require_condition(parsed.start_event_count == 1, "message_start is not sent exactly once, at the start")
    _require_condition(not parsed.finish_reasons or event["type"] == "message_stop", "an event follows the stop reason")
    match event["type"]:
        case "message_start":
            parsed.set_id(event["message"]["id"])
        case "content_block_start":
            parsed.open_part(event["index"], _parse_block(event["content_block"]))
        case "content_block_delta":
            part = parsed.get_open_part(event["index"])
            (name,) = event["delta"].keys() - {"type"}
            _require_condition(_KINDS_BY_DELTA_FIELD[name] == part.kind, "a delta is in a block of another type")
            if name == "citation":
                parsed.citations.append((event["delta"][name]["url"], part.content))
            elif name != "signature":
                part.content += event["delta"][name]
        case "content_block_stop":
            parsed.get_open_part(event["index"]).closing_object = event
        case "message_delta":
            parsed.require_closed()
            parsed.record_finish(event["delta"]["stop_reason"], event)
        case "message_stop":
            parsed.finish_reasons.append("message_stop")


def _parse_block(block):
    content = json.dumps(block["input"]) if block.get("input") else block.get("text") or block.get("thinking") or ""
    return Part(_KINDS_BY_BLOCK_TYPE[block["type"]], content, block.get("id") or block.get("tool_use_id", ""))


def _parse_messages_body(parsed, message):
    parsed.id = message["id"]
    for index, block in enumerate(message["content"]):
        parsed.open_part(index, replace(_parse_block(block), closing_object=block))
        parsed.citations += [(citation["url"], block["text"]) for citation in block.get("citations", ())]
    parsed.record_finish(message["stop_reason"], message)


_KINDS_BY_ITEM_TYPE = {
    "reasoning": "reasoning",
    "message": "text",
    "function_call": "call",
    "web_search_call": "search",
}
_KINDS_BY_EVENT_PREFIX = {
    "reasoning_text": "reasoning",
    "output_text": "text",
    "function_call_arguments": "call",
    "output_text.annotation": "text",
    "web_search_call": "search",
}


def _parse_responses_event(parsed, event):
    prefix, _, stage = event["type"].removeprefix("response.").rpartition(".")
    if event["type"] == "keepalive":
        _require_condition(
            parsed.start_event_count and event["sequence_number"] == parsed.next_sequence_number - 1,
            "a keepalive has the wrong sequence_number",
        )
        return
    _require_condition(event["sequence_number"] == parsed.next_sequence_number, "an event is numbered out of order")
    parsed.next_sequence_number += 1
    parsed.start_event_count += stage == "created"
    _require_condition(parsed.start_event_count == 1, "response.created is not sent exactly once, at the start")
    _require_condition(not parsed.finish_reasons, "an event follows the final response")
    if not prefix:
        parsed.set_id(event["response"]["id"])
        if stage not in ("created", "in_progress"):
            parsed.require_closed()
            _require_condition(
                event["response"]["output"] == [part.closing_object for part in parsed.parts],
                "the final response differs from its items",
            )
            parsed.record_finish(stage, event["response"])
    elif (prefix, stage) == ("output_item", "added"):
        parsed.open_part(event["output_index"], _parse_item(event["item"]))
    else:
        _parse_responses_item_event(parsed, parsed.get_open_part(event["output_index"]), prefix, stage, event)


def _parse_responses_item_event(parsed, part, prefix, stage, event):
    _require_condition(
        (event.get("item_id") or event["item"]["id"]) == part.opening_object["id"], "an item's id changes"
    )
    _require_condition(
        event.get("content_index", 0) == 0 and _KINDS_BY_EVENT_PREFIX.get(prefix, part.kind) == part.kind,
        "an event belongs to another part",
    )
    if stage == "delta":
        part.content += event["delta"]
    elif prefix == "output_item":
        _require_condition(_parse_item(event["item"]).content == part.content, "an item differs from its deltas")
        _close_item(parsed, part, event["item"])
    elif prefix == "content_part":
        _require_condition(event["part"]["text"] == part.content, "a part differs from its deltas")
    elif stage == "done":
        _require_condition(
            event.get("text", event.get("arguments")) == part.content, f"{prefix} differs from its deltas"
        )
        part.is_done = True


def _parse_item(item):
    content = item.get("arguments") or "".join(content_part["text"] for content_part in item.get("content", ()))
    return Part(_KINDS_BY_ITEM_TYPE[item["type"]], content, item.get("call_id") or item["id"], item)


def _close_item(parsed, part, item):
    part.closing_object = item
    if part.kind == "search":
        _require_condition(item["status"] in ("completed", "failed"), "a search is done with no outcome")
        parsed.finish_search(part.id)
    parsed.citations += [
        _parse_citation(span, content_part["text"])
        for content_part in item.get("content", ())
        for span in content_part.get("annotations", ())
    ]


def _parse_responses_body(parsed, response):
    parsed.id = response["id"]
    for index, item in enumerate(response["output"]):
        parsed.open_part(index, _parse_item(item))
        _close_item(parsed, parsed.parts[index], item)
    parsed.record_finish(response["status"], response)


_PARSERS = {
    "chat": (_parse_choices, _parse_choices),
    "fim": (_parse_choices, _parse_choices),
    "messages": (_parse_messages_event, _parse_messages_body),
    "responses": (_parse_responses_event, _parse_responses_body),
}
