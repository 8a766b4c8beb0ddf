"""The openai package. Its Responses tool loop is `adapters.with_openai.run_responses`."""

from openai import OpenAI, pydantic_function_tool
from pydantic import BaseModel

from tests.clients.adapters.job import API_KEY, MODEL, PROMPT
from tests.clients.examples.city import INSTRUCTIONS, City

_MESSAGES = ({"role": "developer", "content": INSTRUCTIONS}, {"role": "user", "content": PROMPT})


class GetWeather(BaseModel):
    city: str


def _create_client(job):
    return OpenAI(base_url=f"{job.url}/v1", api_key=API_KEY)


def _fetch_message(job, messages, **options):
    with _create_client(job) as client:
        if not job.stream:
            return client.chat.completions.parse(model=MODEL, messages=messages, **options).choices[0].message
        with client.chat.completions.stream(model=MODEL, messages=messages, **options) as stream:
            return stream.get_final_completion().choices[0].message


def parse_chat(job):
    return _fetch_message(job, _MESSAGES, response_format=City).parsed.model_dump()


def force_tool_call(job):
    tool_choice = {"type": "function", "function": {"name": "City"}}
    message = _fetch_message(job, _MESSAGES, tools=[pydantic_function_tool(City)], tool_choice=tool_choice)
    return message.tool_calls[0].function.parsed_arguments.model_dump()


def _run_tool_loop(job, **options):
    messages = list(_MESSAGES)
    while True:
        message = _fetch_message(job, messages, tools=[pydantic_function_tool(GetWeather)], **options)
        if not message.tool_calls:
            return message
        messages.append(message)
        for tool_call in message.tool_calls:
            result = job.run_tool(tool_call.function.parsed_arguments.city)
            messages.append({"role": "tool", "tool_call_id": tool_call.id, "content": result})


def run_chat_tools(job):
    return _run_tool_loop(job).content


def parse_chat_after_tools(job):
    return _run_tool_loop(job, response_format=City).parsed.model_dump()


def parse_response(job):
    request = {"model": MODEL, "input": list(_MESSAGES), "text_format": City}
    with _create_client(job) as client:
        if not job.stream:
            return client.responses.parse(**request).output_parsed.model_dump()
        with client.responses.stream(**request) as stream:
            return stream.get_final_response().output_parsed.model_dump()
