"""pydantic-ai's own agent loop."""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.deepseek import DeepSeekProvider

from tests.clients.adapters.job import API_KEY, MODEL, PROMPT


async def _run_agent(model_class, job):
    model = model_class(MODEL, provider=DeepSeekProvider(base_url=f"{job.url}/v1", api_key=API_KEY))
    async with Agent(model, tools=job.functions) as agent:
        if not job.stream:
            return (await agent.run(PROMPT)).output
        async with agent.run_stream(PROMPT) as result:
            return await result.get_output()


def run_chat(job):
    return _run_agent(OpenAIChatModel, job)


def run_responses(job):
    return _run_agent(OpenAIResponsesModel, job)
