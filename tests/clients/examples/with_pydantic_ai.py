"""pydantic-ai's OpenAIProvider."""

from pydantic_ai import Agent
from pydantic_ai.providers.openai import OpenAIProvider

from tests.clients.adapters.job import API_KEY, MODEL, PROMPT
from tests.clients.examples.city import INSTRUCTIONS


async def run_agent(model_class, output_type, job):
    model = model_class(MODEL, provider=OpenAIProvider(base_url=f"{job.url}/v1", api_key=API_KEY))
    async with Agent(model, instructions=INSTRUCTIONS, output_type=output_type, tools=job.functions) as agent:
        if job.stream:
            async with agent.run_stream(PROMPT) as result:
                output = await result.get_output()
        else:
            output = (await agent.run(PROMPT)).output
    return output if output_type is str else output.model_dump()
