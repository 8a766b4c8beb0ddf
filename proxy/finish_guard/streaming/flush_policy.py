"""Defines how long each kind of stream output is buffered before it is sent."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from finish_guard.models.completion import Choice
from finish_guard.models.request import RequestParams
from finish_guard.settings.policy import Policy

_CHECKED_SUFFIX_BYTES = 1024  # The length of the suffix to check. Earlier text was checked by previous calls.


def _is_always_ready(_: Choice) -> bool:
    return True


def _has_visible_text(choice: Choice) -> bool:
    """Whitespace-only text is buffered, so that a completion that stays blank can still be retried."""
    return not (choice.text[:1].isspace() and choice.text[-_CHECKED_SUFFIX_BYTES:].isspace())


@dataclass(slots=True)
class FlushPolicy:
    # Delays are in seconds from the arrival of the oldest buffered output. `math.inf` buffers until validation.
    reasoning_delay: float = 0
    text_delay: float = 0
    tool_call_delay: float = math.inf
    # The event that closes the JSON is buffered until validation, as for tool arguments.
    json_mode: bool = False
    # Called after each token until it returns True. It may raise `ProxyError`.
    is_text_ready: Callable[[Choice], bool] = _is_always_ready
    blank_text_delay: float = math.inf  # Replaces `text_delay` while `is_text_ready` returns False.
    # The time at which the first event is sent alone, if nothing has been sent.
    first_event_deadline: float = math.inf
    retain_reasoning: bool = True  # If False, only the suffix that the checks need is retained.


def build_buffer_all_policy() -> FlushPolicy:
    return FlushPolicy(math.inf, math.inf, math.inf)


def build_flush_policy(params: RequestParams, policy: Policy) -> FlushPolicy:
    if policy.is_buffered:
        return build_buffer_all_policy()
    # After a clean close, a client that ignores the error event might repair a partial tool call and execute it.
    can_send_partial_call = policy.after_error == "abort"
    if policy.stream == "live":
        return FlushPolicy(tool_call_delay=0 if can_send_partial_call else math.inf, json_mode=params.json_mode)
    # If a truncated tool call or JSON document can be regenerated, it is buffered until validation.
    buffer_timeout = policy.hold if can_send_partial_call and policy.length != "continue" else math.inf
    if policy.required_pattern:
        return FlushPolicy(text_delay=math.inf, tool_call_delay=buffer_timeout, json_mode=params.json_mode)
    if params.json_mode:
        return FlushPolicy(text_delay=buffer_timeout, tool_call_delay=buffer_timeout, json_mode=True)
    text_delay = min(policy.preamble, buffer_timeout) if params.has_tools else 0
    return FlushPolicy(
        text_delay=text_delay,
        tool_call_delay=buffer_timeout,
        is_text_ready=_has_visible_text,
        blank_text_delay=max(text_delay, policy.hold),
    )
