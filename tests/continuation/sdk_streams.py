"""Reads a stream with the real SDK's own helper, and checks that it is valid in its dialect."""

import json
from dataclasses import dataclass
from itertools import groupby
from types import SimpleNamespace

import anthropic
import openai


@dataclass
class AssembledCompletion:
    reasoning: str
    text: str
    tool_calls: list  # pairs of name and arguments
    completion_tokens: int
    recovery_info: dict | None  # without its usage
    next_messages: list  # the completion as history, with a result for each tool call
    total_usage: dict | None = None

    def __post_init__(self):
        self.total_usage = self.recovery_info and self.recovery_info.pop("usage")


class SdkClients:
    def __init__(self, url):
        self.openai = openai.OpenAI(base_url=url + "/v1", api_key="sk-test", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url + "/anthropic", api_key="sk-test", max_retries=0)

    def assemble_stream(self, dialect, request):
        return getattr(self, f"_assemble_{dialect}")(
            {name: value for name, value in request.items() if name != "stream"}
        )

    def create_completion(self, dialect, request):
        """Returns the text and the tool calls of a non-streaming response."""
        if dialect == "chat":
            message = self.openai.chat.completions.create(**request).choices[0].message
            text = message.content
            tool_calls = [
                (tool_call.function.name, json.loads(tool_call.function.arguments)) for tool_call in message.tool_calls
            ]
        elif dialect == "messages":
            blocks = self.anthropic.messages.create(**request).content
            text = "".join(block.text for block in blocks if block.type == "text")
            tool_calls = [(block.name, block.input) for block in blocks if block.type == "tool_use"]
        else:
            response = self.openai.responses.create(**request)
            text = response.output_text
            tool_calls = [
                (item.name, json.loads(item.arguments)) for item in response.output if hasattr(item, "arguments")
            ]
        return SimpleNamespace(text=text, tool_calls=tool_calls)

    def _assemble_chat(self, request):
        extra_fields = {"extra_body": {"thinking": request.pop("thinking")}} if "thinking" in request else {}
        with self.openai.chat.completions.stream(**request, **extra_fields) as stream:
            chunks = [event.chunk for event in stream if event.type == "chunk"]
            completion = stream.get_final_completion()
        assert len({chunk.id for chunk in chunks}) == 1
        assert sum(bool(chunk.choices[0].delta.role) for chunk in chunks) == 1
        assert [bool(chunk.choices[0].finish_reason) for chunk in chunks].index(True) == len(chunks) - 1

        message = completion.choices[0].message
        reasoning = getattr(message, "reasoning_content", None) or ""
        tool_calls = message.tool_calls or []
        serialized_calls = [
            tool_call.model_dump(include={"id": True, "type": True, "function": {"name", "arguments"}})
            for tool_call in tool_calls
        ]
        assistant_message = {
            "role": "assistant",
            "content": message.content,
            "reasoning_content": reasoning,
            "tool_calls": serialized_calls,
        }
        return AssembledCompletion(
            reasoning,
            message.content or "",
            [(tool_call.function.name, json.loads(tool_call.function.arguments)) for tool_call in tool_calls],
            completion.usage.completion_tokens,
            getattr(chunks[-1], "finish_guard", None),
            [
                assistant_message,
                *({"role": "tool", "tool_call_id": tool_call.id, "content": "Sunny"} for tool_call in tool_calls),
            ],
        )

    def _assemble_messages(self, request):
        with self.anthropic.messages.stream(**request) as stream:
            events = [event for event in stream if event.type.startswith(("message_", "content_block_"))]
            message = stream.get_final_message()
        event_sequence = [key for key, _ in groupby((event.type, getattr(event, "index", None)) for event in events)]
        stages = ("content_block_start", "content_block_delta", "content_block_stop")
        blocks = [(stage, index) for index in range(len(message.content)) for stage in stages]
        assert event_sequence == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
        assert sum(not event.type.endswith("block_delta") for event in events) == 2 * len(message.content) + 3

        tool_calls = [block for block in message.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": tool_call.id, "content": "Sunny"} for tool_call in tool_calls]
        content = [block.model_dump(exclude_none=True) for block in message.content]
        return AssembledCompletion(
            "".join(block.thinking for block in message.content if block.type == "thinking"),
            "".join(block.text for block in message.content if block.type == "text"),
            [(tool_call.name, tool_call.input) for tool_call in tool_calls],
            message.usage.output_tokens,
            getattr(events[-2], "finish_guard", None),
            [{"role": "assistant", "content": content}, {"role": "user", "content": results or "Go on."}],
        )

    def _assemble_responses(self, request):
        with self.openai.responses.stream(**request) as stream:
            events = list(stream)
            response = stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [event.type for event in events].count("response.created") == 1
        assert response.id == events[0].response.id
        items = [
            (event.type.rpartition(".")[2], event.output_index, event.item.id)
            for event in events
            if hasattr(event, "item")
        ]
        assert items == [
            (stage, index, item.id) for index, item in enumerate(response.output) for stage in ("added", "done")
        ]
        for index, item in enumerate(response.output):
            item_events = [event for event in events if getattr(event, "output_index", None) == index]
            full_text = item.arguments if item.type == "function_call" else "".join(part.text for part in item.content)
            assert {event.item_id for event in item_events if hasattr(event, "item_id")} == {item.id}
            assert "".join(event.delta for event in item_events if event.type.endswith(".delta")) == full_text
            if item.type != "function_call":
                assert [item_events[-3].text, item_events[-2].part.text, item_events[-1].item.content[0].text] == [
                    full_text
                ] * 3

        tool_calls = [item for item in response.output if item.type == "function_call"]
        output = [item.model_dump(exclude_none=True, exclude={"parsed_arguments"}) for item in response.output]
        return AssembledCompletion(
            "".join(part.text for item in response.output if item.type == "reasoning" for part in item.content),
            response.output_text,
            [(tool_call.name, json.loads(tool_call.arguments)) for tool_call in tool_calls],
            response.usage.output_tokens,
            getattr(response, "finish_guard", None),
            [
                *output,
                *(
                    {"type": "function_call_output", "call_id": tool_call.call_id, "output": "Sunny"}
                    for tool_call in tool_calls
                ),
            ],
        )
