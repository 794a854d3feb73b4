"""Which settings have a meaning for an outside program. One that has none is refused, not ignored."""

from __future__ import annotations

from collections.abc import Iterable

from loopwarden.errors import UsageError
from loopwarden.models.profiles import known_secrets
from loopwarden.settings import DEFAULTS, OPTIONS, WRAP_SETTINGS, Group, Settings

_OF_THE_JOB = {
    name for name, option in OPTIONS.items() if option.group in (Group.WORKSPACE, Group.CODING_AGENTS)
}
_FOR_AGENT = {*WRAP_SETTINGS, *_OF_THE_JOB, "system", "max_steps", "max_tool_output"}
_NEED_THE_GATEWAY = ("base_url", "header", "price", "max_output_tokens", "context_window", "fallback")
_CAPS = ("budget", "shared_budget", "max_tokens", "max_tool_calls")


def check_for_wrap(settings: Settings) -> None:
    if name := _first_set(settings, OPTIONS.keys() - set(WRAP_SETTINGS)):
        raise UsageError(f"{name} has no meaning for a wrapped command")


def check_for_agent(settings: Settings) -> None:
    if not settings.workspace:
        raise UsageError("agent needs a workspace; add --workspace DIR, or use `loopwarden wrap`")
    if any(secret in (settings.agent or "") for secret in known_secrets()):
        raise UsageError("the agent's command holds a real key; take it out, as the program is given its own")
    if name := _first_set(settings, OPTIONS.keys() - _FOR_AGENT):
        raise UsageError(f"{name} has no meaning with --agent, as the program has its own tools and settings")
    if not settings.own_login:
        return
    if name := _first_set(settings, (name for name in _CAPS if getattr(settings, name) != "unlimited")):
        raise UsageError(
            f"with --own-login we see none of the program's calls, so {name} cannot be kept; "
            "bound the run with --max-steps, --timeout or --patience"
        )
    if name := _first_set(settings, _NEED_THE_GATEWAY):
        raise UsageError(f"{name} has no meaning with --own-login, as the program makes its own calls")


def _first_set(settings: Settings, names: Iterable[str]) -> str | None:
    return min((name for name in names if getattr(settings, name) != DEFAULTS[name]), default=None)
