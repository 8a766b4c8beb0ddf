"""The anthropic package. A streamed tool call runs as soon as its block stops."""

from anthropic import Anthropic

from tests.clients.adapters.job import API_KEY, MODEL, PROMPT, WEATHER_TOOL


def run_messages(job):
    def run_tool_calls(blocks):
        return [
            {"type": "tool_result", "tool_use_id": block.id, "content": job.run_tool(**block.input)}
            for block in blocks
            if block.type == "tool_use"
        ]

    messages = [{"role": "user", "content": PROMPT}]
    tool = {"name": WEATHER_TOOL["name"], "input_schema": WEATHER_TOOL["parameters"]}
    request = {"model": MODEL, "max_tokens": 4096, "messages": messages, **job.build_tool_options(tool)}
    with Anthropic(base_url=f"{job.url}/anthropic", api_key=API_KEY) as client:
        while True:
            if job.stream:
                with client.messages.stream(**request) as stream:
                    results = run_tool_calls(
                        event.content_block for event in stream if event.type == "content_block_stop"
                    )
                    message = stream.get_final_message()
            else:
                message = client.messages.create(**request)
                results = run_tool_calls(message.content)
            if not results:
                return "".join(block.text for block in message.content if block.type == "text")
            messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
