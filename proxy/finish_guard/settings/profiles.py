"""Profiles, which are named changes to the policy that a request can select."""

from collections.abc import Iterable, Mapping

from finish_guard.models.errors import ProxyError
from finish_guard.settings.policy import Policy

_RECOVERY_SETTINGS = {
    "length": "continue",
    "resume": True,
    "allow_length_up_to": 16,  # Apps test their connection with a very low token limit.
    "max_tokens_ceiling": 393216,  # DeepSeek's maximum. Agents' own limits are near the default ceiling.
}
_AGENT_HAND_OVER = ("unknown_tool", "bad_arguments", "empty_after_tool", "suspicion")
_AGENT_SETTINGS = {**_RECOVERY_SETTINGS, "hand_over": _AGENT_HAND_OVER}

BUILT_IN_PROFILES: dict[str, dict[str, object]] = {
    # One for each use.
    "chat": {**_RECOVERY_SETTINGS, "preamble": 0, "after_error": "close"},
    "batch": {
        **_RECOVERY_SETTINGS,
        "stream": "buffered",
        "max_continuations": 100,
        "resample": 2,
        "attempts": 8,
        "deadline": 3600,
        "outage_wait": 120,
        "queue": "batch",
    },
    "agent": _AGENT_SETTINGS,
    # One for each option.
    "buffered": {"stream": "buffered"},
    "live": {"stream": "live"},
    "allow-length": {"length": "allow"},
    "draft": {"draft": True},
    "regenerate": {"length": "regenerate"},
    "continue": {"length": "continue"},
    "resume": {"resume": True},
    # These differ from `agent` only where tests/agents shows a gain.
    "claude-code": {
        **_AGENT_SETTINGS,
        "hand_over": (*_AGENT_HAND_OVER, "broken_arguments", "cut_call", "invalid_json"),
    },
    "codex": {**_AGENT_SETTINGS, "hand_over": (*_AGENT_HAND_OVER, "broken_arguments"), "unusable_status": 400},
    "opencode": {**_AGENT_SETTINGS, "hand_over": (*_AGENT_HAND_OVER, "broken_arguments", "cut_call")},
    "qwen-code": _AGENT_SETTINGS,
    "pi": _AGENT_SETTINGS,
    "aider": _AGENT_SETTINGS,
}


class ProfileRegistry:
    def __init__(self, base: Policy, custom: Mapping[str, Policy], allowed: Iterable[str] | None) -> None:
        custom_changes = {name: policy.model_dump(exclude_unset=True) for name, policy in custom.items()}
        known = BUILT_IN_PROFILES | custom_changes
        self._base = base
        self._changes = known if allowed is None else {name: known[name] for name in allowed}

    def has_builtin_profile(self, name: str) -> bool:
        """Whether a request that selects `name` gets the built-in profile."""
        return name in self._changes and self._changes[name] is BUILT_IN_PROFILES.get(name)

    def resolve_policy(self, names: Iterable[str]) -> Policy:
        """Applies each named profile to the base policy, in order."""
        policy = self._base
        for name in names:
            if name not in self._changes:
                valid = ", ".join(sorted(self._changes)) or "none"
                raise ProxyError("unknown_profile", f"a profile is unknown or forbidden (valid: {valid})")
            policy = policy.model_copy(update=self._changes[name])
        return policy
