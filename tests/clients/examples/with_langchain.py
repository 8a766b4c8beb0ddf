"""LangChain's ChatOpenAI. Its plain tool loop is `adapters.with_langchain.invoke_agent`."""

from langchain.agents import create_agent

from tests.clients.adapters.job import PROMPT
from tests.clients.adapters.with_langchain import create_chat_openai
from tests.clients.examples.city import INSTRUCTIONS, City


def invoke_structured_model(job, **options):
    model = create_chat_openai(job.url).with_structured_output(City, **options)
    if job.stream:
        return list(model.stream(PROMPT))[-1].model_dump()
    return model.invoke(PROMPT).model_dump()


def invoke_structured_agent(job, strategy=lambda schema: schema):
    model = create_chat_openai(job.url, streaming=job.stream)
    agent = create_agent(model, job.functions, system_prompt=INSTRUCTIONS, response_format=strategy(City))
    return agent.invoke({"messages": [{"role": "user", "content": PROMPT}]})["structured_response"].model_dump()
