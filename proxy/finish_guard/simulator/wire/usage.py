"""The billed token counts of a simulated response."""

from dataclasses import dataclass
from typing import Self

from finish_guard.simulator.mock_response import MockResponse
from finish_guard.simulator.recorded_request import RecordedRequest


@dataclass(frozen=True)
class TokenCounts:
    """Token counts, summed over all inference steps."""

    step_count: int
    prompt: int  # Includes `cached`.
    cached: int
    completion: int  # Includes `reasoning` and `safety`.
    reasoning: int
    safety: int

    @classmethod
    def from_response(cls, response: MockResponse, request: RecordedRequest) -> Self:
        step_count = len(response.steps) + 1
        prompt = response.prompt_tokens or len(request.body) // 4 + 1
        cached = prompt // 128 * 64 if response.cached_tokens is None else response.cached_tokens
        sent_tokens = len(response.reasoning) + len(response.text) + len(response.tool_calls)
        last_step_tokens = response.completion_tokens or sent_tokens
        earlier_step_tokens = sum(
            step.completion_tokens or len(step.reasoning) + len(step.tool_calls) for step in response.steps
        )
        has_only_reasoning = response.reasoning and not response.text and not response.tool_calls
        last_step_reasoning = last_step_tokens if has_only_reasoning else len(response.reasoning)
        return cls(
            step_count=step_count,
            prompt=prompt * step_count,
            cached=cached * step_count,
            completion=earlier_step_tokens + last_step_tokens + response.safety_tokens,
            reasoning=last_step_reasoning + sum(len(step.reasoning) for step in response.steps),
            safety=response.safety_tokens,
        )

    @property
    def safety_detail(self) -> dict[str, int]:
        return {"safety_tokens": self.safety} if self.safety else {}
