"""The table of adaptations, and the two operations on it: match a rejection, and adapt a request."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from msgspec import Struct

from finish_guard.adaptation import history, output, tools
from finish_guard.adaptation.request import AdaptableRequest
from finish_guard.models.adaptations import AdaptationName
from finish_guard.models.errors import ErrorDetail, ProxyError
from finish_guard.models.request import RequestParams

_REJECTION_STATUSES = (400, 422)
_CHAT = ("chat",)
_OPENAI_DIALECTS = ("chat", "responses")
_ALL_DIALECTS = ("chat", "responses", "messages")

_UNSUPPORTED = r"unavailable|not (?:\w+ )?(?:available|support|allowed)|n't support|unsupported|unknown variant"
_FORCED_TOOL = (r"tool_choice|tool choice", r"thinking|reason(?:er|ing)")


@dataclass(frozen=True, slots=True)
class Adaptation:
    name: AdaptationName
    dialect_names: tuple[str, ...]
    # Edits the request. Returns False, and changes nothing, if the request does not have the feature.
    apply: Callable[[AdaptableRequest], bool]
    # The upstream's error message must match each of these. If there are none, no rejection calls for the adaptation.
    rejection_patterns: tuple[str, ...] = ()
    # Without a rejection of this very request, whether a host that is known to need the adaptation needs it here.
    is_needed: Callable[[AdaptableRequest], bool] = lambda _: True

    def matches_rejection(self, message: str) -> bool:
        patterns = self.rejection_patterns
        return bool(patterns) and all(re.search(pattern, message, re.IGNORECASE | re.DOTALL) for pattern in patterns)


# They are applied in this order, whatever the order of the rejections, so that equal requests stay equal.
ADAPTATIONS = (
    Adaptation(
        "json_schema",
        _CHAT,
        output.replace_json_schema,
        # A host that rejects one schema as invalid does support the feature.
        (r"response_format|json_schema", _UNSUPPORTED, r"\A(?!.*invalid (?:json )?schema)"),
    ),
    Adaptation("thinking_off", _ALL_DIALECTS, tools.disable_thinking, _FORCED_TOOL),
    Adaptation("tool_choice_auto", _ALL_DIALECTS, tools.replace_forced_choice, _FORCED_TOOL),
    Adaptation(
        "missing_reasoning",
        _ALL_DIALECTS,
        history.add_missing_reasoning,
        (r"reasoning_content|reasoning_text|content\S*\.thinking", r"passed back|missing|required"),
        is_needed=lambda _: False,  # DeepSeek sometimes restores the reasoning, and an empty one would displace it.
    ),
    Adaptation("developer_role", _CHAT, history.rename_developer_role, (r"\bdeveloper\b", r"role|variant")),
    Adaptation(
        "json_keyword",
        _OPENAI_DIALECTS,
        output.add_json_keyword,
        (r"(?:word|contain|include|mention)\W+json\b",),
        is_needed=output.lacks_json_keyword,
    ),
    Adaptation(
        "strict_tools",
        _OPENAI_DIALECTS,
        tools.remove_strict,
        (r"non-?strict|(?:response_format|text\.format) .{0,30}with (?:strict )?tools",),
        is_needed=tools.has_strict_conflict,
    ),
    Adaptation(
        "empty_tool_calls", _CHAT, history.remove_empty_tool_calls, (r"tool_calls", r"empty|minimum length|too short")
    ),
    Adaptation("output_format", ("messages",), output.add_schema_instruction),
    Adaptation("max_completion_tokens", _CHAT, output.rename_max_completion_tokens),
)


class AdaptedRequest(Struct, frozen=True):
    body: bytes
    params: RequestParams  # The client's constraints, with the thinking mode and the token limit of `body`.
    names: tuple[AdaptationName, ...] = ()  # The adaptations that changed it.


def match_rejection(error: ErrorDetail) -> set[AdaptationName]:
    """Returns the adaptations that match `error.upstream_message`, even if they do not apply to the request."""
    if error.upstream_status not in _REJECTION_STATUSES or error.code == "content_filter":
        return set()
    message = error.upstream_message or ""
    return {adaptation.name for adaptation in ADAPTATIONS if adaptation.matches_rejection(message)}


def adapt_request(
    dialect_name: str,
    body: bytes,
    params: RequestParams,
    required: Collection[AdaptationName],
    predicted: Collection[AdaptationName] = (),
) -> AdaptedRequest:
    """`required` are from rejections of this request, and `predicted` from what is known about the host."""
    request = AdaptableRequest(dialect_name, body, params)
    names = []
    try:
        for adaptation in ADAPTATIONS:
            if dialect_name not in adaptation.dialect_names:
                continue
            is_predicted = adaptation.name in predicted and adaptation.is_needed(request)
            if (is_predicted or adaptation.name in required) and adaptation.apply(request):
                names.append(adaptation.name)
    except ProxyError:  # The editor cannot parse the request, so the upstream's own error is the best response.
        return AdaptedRequest(body, params)
    if not names:
        return AdaptedRequest(body, params)
    return AdaptedRequest(request.editor.build_body(), request.params, tuple(names))
