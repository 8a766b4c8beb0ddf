"""Generates the model's output for a continuation request, with the behaviors of real models."""

from dataclasses import dataclass

from tests.chaos.workload import Sample

CONTINUATION_BEHAVIORS = {  # The values are weights.
    "continues": 8,
    "strips_newlines": 3,
    "repeats_prefix": 1,
    "restarts_text": 1,
    "stops_at_anchor": 1,
    "omits_anchor": 3,
    "leaks_tags": 1,
}
_MAX_ANCHOR_CHARACTERS = 2000


@dataclass(frozen=True)
class ModelOutput:
    sample: Sample
    reasoning: list[str]
    text: list[str]
    behavior: str = ""
    matches_overlap: bool = True
    may_be_rejected: bool = False
    complete_text: str = ""


def generate_initial_output(request):
    sample = request.generate_sample()
    return ModelOutput(sample, sample.reasoning, sample.text)


def generate_continuation(request, continuation):
    rng = request.upstream_rng
    anchor = continuation.anchor
    sample = next((attempt.sample for attempt in reversed(request.attempts) if attempt.sample), Sample([], []))
    sample_text = "".join(sample.text)
    # The proxy may have prepended the text of a corrected attempt.
    candidates = [attempt.retained_text + sample_text for attempt in request.attempts if attempt.sample is sample]
    complete_text = next((text for text in candidates if text.startswith(continuation.prefix_text)), sample_text)
    if not complete_text.startswith(continuation.prefix_text):  # A fault replaced the text, so it has no remainder.
        return ModelOutput(sample, [], [], "unknown_prefix", matches_overlap=False)

    remainder = complete_text[len(continuation.prefix_text) :]
    reasoning = ["Where", " was I?"] if request.has_reasoning and anchor else []
    (behavior,) = rng.choices(list(CONTINUATION_BEHAVIORS), list(CONTINUATION_BEHAVIORS.values()))
    if behavior in ("omits_anchor", "leaks_tags") and continuation.mode != "follow_up":
        behavior = "continues"
    opening_tag = rng.choice(("<last>", ""))
    text = {
        "continues": anchor + remainder,
        "strips_newlines": (anchor + remainder).lstrip("\n"),
        "repeats_prefix": complete_text,
        "restarts_text": f"Once more, {request.marker}{complete_text[len(request.marker) :]}",
        "stops_at_anchor": anchor + rng.choice(("", "\n")),
        "omits_anchor": remainder,
        "leaks_tags": f"{opening_tag}{anchor}</last>{remainder}",
    }[behavior]
    return ModelOutput(
        sample,
        reasoning,
        _split_into_tokens(text, rng),
        behavior,
        matches_overlap=behavior in ("continues", "strips_newlines", "repeats_prefix"),
        may_be_rejected=_can_be_rejected(continuation, behavior, remainder, bool(sample.tool_calls)),
        complete_text=complete_text,
    )


def _can_be_rejected(continuation, behavior, remainder, has_tool_calls):
    """Whether the manual lets the proxy reject valid output, because it is ambiguous or a follow-up adds nothing."""
    is_single_line = "\n" not in continuation.prefix_text.strip()
    if behavior == "repeats_prefix" and is_single_line:  # The text could have the same line twice.
        return True
    output_text = "".join((continuation.anchor + remainder).split())
    if continuation.mode == "follow_up":
        anchor_lengths = [len("".join(continuation.anchor.split()))]
        if not remainder.strip():
            return not has_tool_calls
    else:  # The request does not state the anchor.
        anchor_lengths = range(1, min(len(output_text), _MAX_ANCHOR_CHARACTERS))
    return any(output_text.startswith(output_text[length : 2 * length]) for length in anchor_lengths)


def _split_into_tokens(text, rng):
    size = max(rng.randint(3, 12), len(text) // 40)
    return [text[offset : offset + size] for offset in range(0, len(text), size)]
