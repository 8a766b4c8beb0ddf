"""The mock model for Open WebUI. It distinguishes user messages from the UI's background requests."""

from collections import defaultdict, deque
from dataclasses import replace
from functools import partial
from uuid import uuid4

from finish_guard.simulator import MockResponse, mock_completion, mock_http_error, model

REASONING = "The user asks where the lake is, so I should name the city first."
TEXT_PREFIX = "The West Lake lies in Hangzhou, the capital of Zhejiang, and three causeways"
TEXT = f"{TEXT_PREFIX} divide it into five parts. Poets have praised it for a thousand years."
TITLE = "Finding the West Lake"
TAG = "geography"

# The task name and response text, by a substring of the prompt.
_TASKS = {
    "Generate a concise title": ("title", f'{{"title": "{TITLE}"}}'),
    "Generate 1-3 broad tags": ("tags", f'{{"tags": ["{TAG}"]}}'),
    "Predict 3-5 useful messages": ("follow-ups", '{"follow_ups": []}'),
}


class MockModel:
    def __init__(self):
        self.question = f"Where is the West Lake? ({uuid4().hex[:6]})"
        self.requests = defaultdict(list)  # by task
        self._queued_responses = defaultdict(deque)

    def enqueue_responses(self, *responses, task="reply"):
        """Queues mock responses or response factories for `task`. Later requests get a valid completion."""
        self._queued_responses[task].extend(responses)

    def __call__(self, request):
        if request.dialect is None:
            return MockResponse(chunks=[b'{"object": "list", "data": [{"id": "deepseek-flash", "object": "model"}]}'])
        if self.question.encode() not in request.body:  # A delayed request from an earlier test's chat.
            return mock_http_error(400)
        task, text = next(
            (task_and_text for marker, task_and_text in _TASKS.items() if marker.encode() in request.body),
            ("reply", TEXT),
        )
        self.requests[task].append(request)
        mock_response = (
            self._queued_responses[task].popleft() if self._queued_responses[task] else partial(build_completion, text)
        )
        return replace(mock_response(request) if callable(mock_response) else mock_response, chunk_delay=0.03)


def build_completion(text, request, **options):
    """Returns a completion of `text`, or its remainder if `request` is a continuation."""
    return mock_completion(
        model.get_remaining_text(text, request), reasoning="" if model.is_prefilled(request) else REASONING, **options
    )
