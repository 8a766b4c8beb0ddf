"""openai-agents' own agent loop."""

from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool
from openai import AsyncOpenAI

from tests.clients.adapters.job import API_KEY, MODEL, PROMPT


async def _run_agent(model_class, job):
    async with AsyncOpenAI(base_url=f"{job.url}/v1", api_key=API_KEY) as client:
        agent = Agent("Forecaster", model=model_class(MODEL, client), tools=list(map(function_tool, job.functions)))
        if not job.stream:
            return (await Runner.run(agent, PROMPT)).final_output
        result = Runner.run_streamed(agent, PROMPT)
        async for _ in result.stream_events():
            pass
        return result.final_output


def run_chat(job):
    return _run_agent(OpenAIChatCompletionsModel, job)


def run_responses(job):
    return _run_agent(OpenAIResponsesModel, job)
