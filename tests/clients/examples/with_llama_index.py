"""LlamaIndex. Its `OpenAI` class rejects a model name that it does not list, so these use the subclass `OpenAILike`."""

from llama_index.core import PromptTemplate
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.llms import ChatMessage
from llama_index.llms.openai_like import OpenAILike

from tests.clients.adapters.job import API_KEY, MODEL, PROMPT
from tests.clients.examples.city import INSTRUCTIONS, City


def _create_llm(job, **options):
    return OpenAILike(
        model=MODEL,
        api_base=f"{job.url}/v1",
        api_key=API_KEY,
        is_chat_model=True,
        is_function_calling_model=True,
        **options,
    )


def chat_with_structured_llm(job):
    llm = _create_llm(job).as_structured_llm(City)
    messages = [ChatMessage(role="user", content=PROMPT)]
    if job.stream:
        return list(llm.stream_chat(messages))[-1].raw.model_dump()
    return llm.chat(messages).raw.model_dump()


def predict_with_json_schema(job):
    """`should_use_structured_outputs` selects `json_schema`, as the `OpenAI` class does for OpenAI's models."""
    llm = _create_llm(job, should_use_structured_outputs=True)
    if job.stream:
        return list(llm.stream_structured_predict(City, PromptTemplate(PROMPT)))[-1].model_dump()
    return llm.structured_predict(City, PromptTemplate(PROMPT)).model_dump()


async def run_agent(job):
    agent = FunctionAgent(tools=job.functions, llm=_create_llm(job), system_prompt=INSTRUCTIONS, streaming=job.stream)
    return str(await agent.run(PROMPT))
