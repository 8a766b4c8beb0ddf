"""LangChain's own agent loop."""

from langchain.agents import create_agent
from langchain_deepseek import ChatDeepSeek
from langchain_openai import ChatOpenAI

from tests.clients.adapters.job import API_KEY, MODEL, PROMPT

_AGENT_INPUT = {"messages": [{"role": "user", "content": PROMPT}]}


def create_chat_openai(url, **options):
    return ChatOpenAI(model=MODEL, base_url=f"{url}/v1", api_key=API_KEY, **options)


def create_chat_deepseek(url, **options):
    return ChatDeepSeek(model=MODEL, api_base=f"{url}/v1", api_key=API_KEY, **options)


def invoke_agent(create_model, job):
    agent = create_agent(create_model(job.url, streaming=job.stream), job.functions)
    return agent.invoke(_AGENT_INPUT)["messages"][-1].text


async def invoke_agent_async(create_model, job, **options):
    agent = create_agent(create_model(job.url, streaming=job.stream, **options), job.functions)
    return (await agent.ainvoke(_AGENT_INPUT))["messages"][-1].text
