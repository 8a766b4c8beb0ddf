"""Lists the documents to validate against schemas. Client schemas are untrusted, so worker processes run them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from msgspec.json import encode

from finish_guard.models.completion import Choice, Completion, FinishKind
from finish_guard.models.errors import ErrorCause, ErrorDetail
from finish_guard.models.request import RequestParams
from finish_guard.settings.policy import Policy
from finish_guard.validation.checks.text import requires_json
from finish_guard.validation.checks.tool_calls import format_tool_call_position, get_arguments, has_oversized_arguments


@dataclass(frozen=True, slots=True)
class SchemaCheck:
    """A document and the schema that it must match."""

    schema: bytes
    document: bytes
    code: str
    description: str
    cause: ErrorCause = "response_schema"
    choice_index: int = 0
    hint: str = ""
    enforces_formats: bool = False

    @property
    def is_pattern(self) -> bool:
        """Whether `schema` is a regular expression, which `document` must contain a match of."""
        return self.cause == "required_pattern"

    def build_error(self, schema_path: str) -> ErrorDetail:
        description = self.description + (f" at {schema_path}" if schema_path else "")
        return ErrorDetail(
            self.code, description, self.hint, cause=self.cause, choice_index=self.choice_index, schema_path=schema_path
        )


def iter_schema_checks(params: RequestParams, completion: Completion, policy: Policy) -> Iterator[SchemaCheck]:
    """Call this only for a completion that passed every other check."""
    skipped = policy.skip_checks
    for index, choice in completion.choices.items():
        for check in chain(_iter_text_checks(params, choice), _iter_tool_call_checks(params, choice, policy)):
            if check.code not in skipped and check.cause not in skipped:
                yield replace(check, choice_index=index)
        if policy.required_pattern and _is_final_text(choice):
            yield _build_pattern_check(policy.required_pattern, choice, index)


def _is_final_text(choice: Choice) -> bool:
    return not (choice.tool_calls or choice.has_refusal or FinishKind.PAUSED in choice.finish_reasons.values())


def _build_pattern_check(pattern: str, choice: Choice, choice_index: int) -> SchemaCheck:
    return SchemaCheck(
        pattern.encode(),
        bytes(choice.text),
        "schema_mismatch",
        "the text does not match the required pattern",
        "required_pattern",
        choice_index,
        hint="Ask in the prompt for what policy.required_pattern requires, and check the stop sequences.",
    )


def _iter_text_checks(params: RequestParams, choice: Choice) -> Iterator[SchemaCheck]:
    if params.schema and requires_json(params, choice):
        yield SchemaCheck(
            params.schema,
            bytes(choice.text),
            "schema_mismatch",
            "the JSON violates the request's schema",
            enforces_formats=params.enforces_formats,
        )


def _iter_tool_call_checks(params: RequestParams, choice: Choice, policy: Policy) -> Iterator[SchemaCheck]:
    keys_unchecked = has_oversized_arguments(params, choice)
    for position, tool_call in enumerate(choice.tool_calls.values(), 1):
        tool = (
            params.get_tool_registry().find_tool(tool_call.name, tool_call.namespace)
            if tool_call.type == "function"
            else None
        )
        if not tool or not tool.schema:
            continue
        if keys_unchecked and tool.required:
            schema = encode({"required": tool.required})
            subject = f"{format_tool_call_position(position, choice)} lacks an argument that its tool requires"
            yield SchemaCheck(schema, get_arguments(tool_call), "invalid_tool_call", subject, "missing_arguments")
        if policy.tool_schemas == "all" or (tool.strict and policy.tool_schemas == "strict"):
            subject = f"{format_tool_call_position(position, choice)} violates its tool's schema"
            yield SchemaCheck(tool.schema, get_arguments(tool_call), "invalid_tool_call", subject, "tool_schema")
