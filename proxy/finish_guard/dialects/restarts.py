"""Detects a chat or FIM stream that restarts, as when a gateway retries after it has started its response.

The client would receive both attempts concatenated. No single signal proves a restart, because correct servers change
the ID on each chunk, or repeat the role on each chunk or as a heartbeat. So a second role or a new ID only sets a
checkpoint, and later chunks decide: the output continues under a new stable ID, continues after a finish reason, or
repeats its own prefix.

`ResendDetector` handles the variant with neither signal, in any dialect: deltas that repeat the text.
"""

from dataclasses import dataclass

from finish_guard.models.completion import Choice, Completion
from finish_guard.models.errors import ErrorDetail

_COMPARED_PREFIX_BYTES = 32  # The length of the prefix that is compared.
_NO_STABLE_ID = object()

MAX_TOKEN_DELTA_BYTES = 16  # Parsers append a delta of up to this size without calling `ResendDetector`.
_MIN_RESEND_SIZE_RATIO = 3
_MIN_CUMULATIVE_DELTAS = 3
TEXT_RESENT_ERROR = ErrorDetail("malformed_response", "a delta repeated the preceding text", cause="started_over")


class ResendDetector:
    """Detects a gateway that sends a snapshot of the text as a delta, either once or for every token.

    Valid output can repeat itself too, but in deltas of the usual size. So a single snapshot must be several times as
    large as every earlier delta, and cumulative deltas must each extend the previous one. In both cases the text must
    not be periodic, like a row of dashes or a list of equal lines.
    """

    def __init__(self) -> None:
        self._largest_delta_bytes = MAX_TOKEN_DELTA_BYTES
        self._previous_delta_bytes = 0
        self._previous_end_offset = 0
        self._cumulative_count = 0  # Consecutive deltas that extended the previous one.

    def is_resend(self, text: bytearray, delta: bytes) -> bool:
        """Call it for each delta larger than `MAX_TOKEN_DELTA_BYTES`, before appending that delta to `text`."""
        is_outlier = len(delta) > _MIN_RESEND_SIZE_RATIO * self._largest_delta_bytes
        self._largest_delta_bytes = max(self._largest_delta_bytes, len(delta))
        self._cumulative_count = self._cumulative_count + 1 if self._extends_previous_delta(text, delta) else 0
        self._previous_delta_bytes = len(delta)
        self._previous_end_offset = len(text) + len(delta)
        is_snapshot = is_outlier and delta == text and not _is_periodic(delta)
        return is_snapshot or self._cumulative_count >= _MIN_CUMULATIVE_DELTAS

    def _extends_previous_delta(self, text: bytearray, delta: bytes) -> bool:
        if len(text) != self._previous_end_offset or not 0 < self._previous_delta_bytes < len(delta):
            return False
        repeated = delta[: self._previous_delta_bytes]
        return text.endswith(repeated) and not _is_periodic(repeated)


def _is_periodic(text: bytes) -> bool:
    """Whether `text` consists of two or more copies of a shorter string."""
    return (text + text).find(text, 1) < len(text)


@dataclass(slots=True)
class _Checkpoint:
    """The state of the first choice at a possible restart."""

    text_length: int
    reasoning_length: int
    had_tool_calls: bool
    was_finished: bool
    has_new_id: bool = False
    has_role: bool = False


class RestartDetector:
    """Tracks the first choice. Callers can skip a chunk whose ID equals `stable_id` and that has no role."""

    def __init__(self, completion: Completion) -> None:
        self.stable_id: object = _NO_STABLE_ID
        self._completion = completion
        self._id: object = None
        self._is_id_stable = False  # Two consecutive chunks had `_id`.
        self._id_change_count = 0
        self._chunk_has_role = self._previous_chunk_had_role = self._repeats_role = False
        self._checkpoint: _Checkpoint | None = None

    def record_id(self, chunk_id: object) -> None:
        self._is_id_stable = chunk_id == self._id
        self._id = chunk_id
        if self._is_id_stable:
            return
        if self._checkpoint and self._checkpoint.has_role:
            self._checkpoint.has_new_id = False
            return
        self._checkpoint = self._create_checkpoint()
        if self._checkpoint:
            self._id_change_count += 1
            self._checkpoint.has_new_id = bool(chunk_id) and chunk_id != self._completion.id

    def record_role(self, choice: Choice, has_output: bool) -> None:
        if (self._repeats_role and (has_output or self._is_id_stable)) or choice is not self._get_first_choice():
            return
        self._chunk_has_role = True
        self.stable_id = _NO_STABLE_ID
        if self._previous_chunk_had_role and has_output and (choice.text or choice.reasoning or choice.tool_calls):
            self._repeats_role = True
        elif checkpoint := self._checkpoint or self._create_checkpoint():
            checkpoint.has_role = True
            self._checkpoint = checkpoint

    def detect_restart(self) -> bool:
        """Call this after each chunk that was passed to `record_id` or `record_role`."""
        self._previous_chunk_had_role = self._chunk_has_role
        self._chunk_has_role = False
        checkpoint = self._checkpoint
        choice = self._get_first_choice()
        if checkpoint and choice:
            if self._is_restart(checkpoint, choice):
                return True
            if (
                abs(len(choice.text) - checkpoint.text_length)
                + abs(len(choice.reasoning) - checkpoint.reasoning_length)
                > 2 * _COMPARED_PREFIX_BYTES
            ):
                self._checkpoint = None
        self.stable_id = (
            self._id
            if self._is_id_stable and not self._checkpoint and not self._previous_chunk_had_role
            else _NO_STABLE_ID
        )
        return False

    def _is_restart(self, checkpoint: _Checkpoint, choice: Choice) -> bool:
        has_new_id = checkpoint.has_new_id and self._is_id_stable
        if not checkpoint.has_role:
            return has_new_id and self._id_change_count == 1 and _has_repeated_prefix(checkpoint, choice, min_bytes=16)
        has_restarted_output = len(choice.reasoning) > checkpoint.reasoning_length or (
            len(choice.text) > checkpoint.text_length and (checkpoint.text_length > 0 or checkpoint.had_tool_calls)
        )
        return (has_restarted_output and (has_new_id or checkpoint.was_finished)) or _has_repeated_prefix(
            checkpoint, choice, min_bytes=4
        )

    def _create_checkpoint(self) -> _Checkpoint | None:
        choice = self._get_first_choice()
        if not choice or not (choice.text or choice.reasoning or choice.tool_calls):
            return None
        return _Checkpoint(
            len(choice.text), len(choice.reasoning), bool(choice.tool_calls), bool(choice.finish_reasons)
        )

    def _get_first_choice(self) -> Choice | None:
        return next(iter(self._completion.choices.values()), None)


def _has_repeated_prefix(checkpoint: _Checkpoint, choice: Choice, min_bytes: int) -> bool:
    return any(
        offset >= min_bytes and output.startswith(output[: min(offset, _COMPARED_PREFIX_BYTES)], offset)
        for output, offset in ((choice.text, checkpoint.text_length), (choice.reasoning, checkpoint.reasoning_length))
    )
