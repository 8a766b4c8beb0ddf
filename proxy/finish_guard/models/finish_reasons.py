"""The finish reasons of each API, mapped to their kind."""

from finish_guard.models.completion import FinishKind

# DeepSeek documents the first two only for chat and FIM, and the others come from vLLM and SGLang. All are recognized
# in every dialect.
INTERRUPTION_FINISH_REASONS = {
    "insufficient_system_resource": FinishKind.NO_CAPACITY,
    "aborted": FinishKind.ABORTED,
    "abort": FinishKind.ABORTED,
    "repetition": FinishKind.REPETITION,
}

COMPLETIONS_FINISH_REASONS = {
    "stop": FinishKind.STOP,
    "eos": FinishKind.STOP,  # Together
    "length": FinishKind.LENGTH,
    "content_filter": FinishKind.FILTERED,
    **INTERRUPTION_FINISH_REASONS,
}

# SGLang and Fireworks send `function_call`.
CHAT_FINISH_REASONS = {
    **COMPLETIONS_FINISH_REASONS,
    "tool_calls": FinishKind.TOOL_CALLS,
    "function_call": FinishKind.TOOL_CALLS,
}

MESSAGES_FINISH_REASONS = {
    "end_turn": FinishKind.STOP,
    "stop_sequence": FinishKind.STOP,
    "tool_use": FinishKind.TOOL_CALLS,
    "pause_turn": FinishKind.PAUSED,
    "compaction": FinishKind.PAUSED,
    "max_tokens": FinishKind.LENGTH,
    "model_context_window_exceeded": FinishKind.CONTEXT,
    "refusal": FinishKind.FILTERED,
    "server_timeout": FinishKind.ABORTED,
    # `MessagesParser` sets an error, so the completion is resampled.
    "schema_enforcement_failed": FinishKind.STOP,
    **INTERRUPTION_FINISH_REASONS,
}

RESPONSES_STATUSES = {
    "completed": FinishKind.STOP,
    "queued": FinishKind.QUEUED,
    "in_progress": FinishKind.QUEUED,
    # These statuses give no cause.
    **dict.fromkeys(("incomplete", "failed", "cancelled"), FinishKind.UNKNOWN),
    **INTERRUPTION_FINISH_REASONS,
}

RESPONSES_INCOMPLETE_REASONS = {
    "max_output_tokens": FinishKind.LENGTH,
    "content_filter": FinishKind.FILTERED,
    # The response is incomplete, and neither a retry nor a higher max_output_tokens is known to complete it.
    **dict.fromkeys(("max_messages", "steered", "reasoning_deadline_exceeded"), FinishKind.UNKNOWN),
    **INTERRUPTION_FINISH_REASONS,
}

RESPONSES_FINISH_REASONS = RESPONSES_STATUSES | RESPONSES_INCOMPLETE_REASONS

FINISH_REASONS = COMPLETIONS_FINISH_REASONS | CHAT_FINISH_REASONS | MESSAGES_FINISH_REASONS | RESPONSES_FINISH_REASONS

# `accept_reasons` cannot list these. Gateways send "error" together with an error object.
INCOMPLETE_FINISH_REASONS = frozenset(
    {"error", *(reason for reason, kind in FINISH_REASONS.items() if kind > FinishKind.TOOL_CALLS)}
)
