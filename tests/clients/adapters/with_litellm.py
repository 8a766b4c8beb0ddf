"""LiteLLM as a library."""

import litellm

from tests.clients.adapters import chat_loop
from tests.clients.adapters.job import API_KEY

litellm.telemetry = False
litellm.suppress_debug_info = True


def run_completion(job):
    def send_request(model, **request):
        response = litellm.completion(f"deepseek/{model}", api_base=f"{job.url}/beta", api_key=API_KEY, **request)
        return (chunk.model_dump() for chunk in response) if job.stream else response.model_dump()

    return chat_loop.run_tool_loop(job, send_request)
