"""The names of runs and budgets. They appear in commands, paths and URLs, so they are kept plain."""

from __future__ import annotations

import re
import secrets

from loopwarden.errors import UsageError


def is_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name))


def check_name(name: str, what: str) -> str:
    if not is_name(name):
        raise UsageError(
            f"{what} must be 1 to 100 letters, digits, dots, dashes or underscores, "
            f"and start with a letter or digit, not {name!r:.60}"
        )
    return name


def new_run_id(chosen: str | None) -> str:
    """The id that the user has chosen, or else a random one."""
    return secrets.token_hex(6) if chosen is None else check_name(chosen, "a run's id")
