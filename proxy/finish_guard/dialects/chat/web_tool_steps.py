"""Numbers the steps of DeepSeek's web tools consecutively across the attempts of a merged chat stream."""

from finish_guard.continuation.merger import JsonObject


class WebToolSteps:
    """A step is the reasoning up to its `step_reasoning_done`, and the calls that follow."""

    def __init__(self) -> None:
        self._steps: dict[int, JsonObject] = {}  # The steps sent to the client, keyed by merged index.
        self._index_offset = 0  # The merged index of this attempt's step 0.
        self._reasoning_offset = 0  # The end offset of the reasoning that is assigned to a step.
        self._pending_call_count = 0  # Server tool calls that have no result yet.

    def start_attempt(self) -> bool:
        """Returns False if a server tool call of the previous attempt has no result."""
        self._index_offset = max(self._steps, default=-1) + 1
        return not self._pending_call_count

    def rewrite_event(self, event: JsonObject, reasoning: bytearray) -> None:
        """Renumbers a `server_tool_event`. `reasoning` is all the reasoning sent to the client."""
        if type(event.get("step")) is not int:
            return
        index = event["step"] = event["step"] + self._index_offset
        step = self._steps.setdefault(index, {"index": index, "calls": []})
        match event.get("type"):
            case "step_reasoning_done":
                step["reasoning_content"] = reasoning[self._reasoning_offset :].decode(errors="replace")
                self._reasoning_offset = len(reasoning)
            case "call_started":
                self._pending_call_count += 1
            case "call_completed":
                self._pending_call_count = max(0, self._pending_call_count - 1)
                step["calls"].append(event["call"])

    def merge_steps(self, attempt_steps: list[JsonObject]) -> list[JsonObject]:
        """Returns the final `server_tool_calls`: the steps of earlier attempts, then `attempt_steps`."""
        steps = [step for index, step in self._steps.items() if index < self._index_offset]
        for position, step in enumerate(attempt_steps):
            index = self._index_offset + step.get("index", position)
            sent_step = self._steps.get(index, {})
            steps.append(
                step | {"index": index} | {name: sent_step[name] for name in sent_step.keys() & {"reasoning_content"}}
            )
        return steps
