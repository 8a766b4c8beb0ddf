"""The openai package. A streamed tool call runs on the first event that reports it as complete."""

import json

from openai import OpenAI

from tests.clients.adapters import chat_loop
from tests.clients.adapters.job import API_KEY, MODEL, PROMPT, WEATHER_TOOL


def run_chat(job):
    def send_request(**request):
        response = client.chat.completions.create(**request)
        return (chunk.to_dict() for chunk in response) if job.stream else response.to_dict()

    with OpenAI(base_url=f"{job.url}/v1", api_key=API_KEY) as client:
        return chat_loop.run_tool_loop(job, send_request)


def run_chat_helpers(job):
    """Uses `parse` and `stream`, which accumulate the message in the SDK."""
    messages = [{"role": "user", "content": PROMPT}]
    tool = {"type": "function", "function": WEATHER_TOOL | {"strict": True}}
    request = {"model": MODEL, "messages": messages, **job.build_tool_options(tool)}
    with OpenAI(base_url=f"{job.url}/beta", api_key=API_KEY) as client:
        while True:
            if job.stream:
                with client.chat.completions.stream(**request) as stream:
                    done_events = (event for event in stream if event.type == "tool_calls.function.arguments.done")
                    results = [job.run_tool(**event.parsed_arguments) for event in done_events]
                    message = stream.get_final_completion().choices[0].message
            else:
                message = client.chat.completions.parse(**request).choices[0].message
                tool_calls = message.tool_calls or ()
                results = [job.run_tool(**tool_call.function.parsed_arguments) for tool_call in tool_calls]
            if not results:
                return message.content
            messages.append(message)
            for tool_call, result in zip(message.tool_calls, results, strict=True):
                messages.append({"role": "tool", "tool_call_id": tool_call.id, "content": result})


def run_responses(job):
    def run_tool_calls(items):
        return [
            {
                "type": "function_call_output",
                "call_id": item.call_id,
                "output": job.run_tool(**json.loads(item.arguments)),
            }
            for item in items
            if item.type == "function_call"
        ]

    input_items = [{"role": "user", "content": PROMPT}]
    request = {"model": MODEL, "input": input_items, **job.build_tool_options({"type": "function", **WEATHER_TOOL})}
    with OpenAI(base_url=f"{job.url}/v1", api_key=API_KEY) as client:
        while True:
            if job.stream:
                with client.responses.stream(**request) as stream:
                    results = run_tool_calls(
                        event.item for event in stream if event.type == "response.output_item.done"
                    )
                    response = stream.get_final_response()
            else:
                response = client.responses.create(**request)
                results = run_tool_calls(response.output)
            if not results:
                return response.output_text
            input_items += [*response.output, *results]


def run_completions(job):
    with OpenAI(base_url=f"{job.url}/beta", api_key=API_KEY) as client:
        response = client.completions.create(model=MODEL, prompt=PROMPT, stream=job.stream)
        return "".join(part.choices[0].text for part in (response if job.stream else [response]))
