"""The types that define a check and its result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from finish_guard.models.completion import Choice
from finish_guard.models.errors import ErrorCause, ErrorDetail
from finish_guard.models.request import RequestParams


class Violation(NamedTuple):
    cause: ErrorCause
    description: str = ""  # Locates the violation, and never quotes the completion.
    hint: str = ""
    is_suspicion: bool = False  # A valid completion can look the same.


# Takes the index of a choice and its partial output.
IncrementalCheck = Callable[[int, Choice], Violation | None]


@dataclass(frozen=True, slots=True)
class Check:
    code: str
    # Yields every violation in a finished choice.
    find_violations: Callable[[RequestParams, Choice], Iterator[Violation]] | None = None
    # Returns a check for one stream, or None if the request needs none.
    create_incremental_check: Callable[[RequestParams], IncrementalCheck | None] | None = None

    def build_error(self, violation: Violation, choice_index: int) -> ErrorDetail:
        return ErrorDetail(
            self.code,
            violation.description,
            violation.hint,
            cause=violation.cause,
            choice_index=choice_index,
            is_suspicion=violation.is_suspicion,
        )
