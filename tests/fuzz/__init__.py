"""Coverage-guided fuzzing with atheris: `python -m tests.fuzz TARGET [libFuzzer options]`.

Each target is a module with `generate_seeds()`, which yields valid inputs, and `check_input(data)`, which asserts the
invariants for any input. Targets do not import atheris, so an ordinary test can replay a finding.
"""

TARGETS = (
    "sse",
    "parsers",
    "json_depth",
    "request_params",
    "routes",
    "checks",
    "overlap",
    "request_editor",
    "corrections",
    "merging",
    "adaptations",
)
