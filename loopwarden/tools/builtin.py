"""The tools that an agent has when it is given no others."""

from __future__ import annotations

from datetime import datetime

from loopwarden.tools.arithmetic import evaluate
from loopwarden.tools.context import ToolContext
from loopwarden.tools.declare import Tool, ToolError
from loopwarden.tools.functions import tool

_LONGEST_KEY, _LONGEST_VALUE = 200, 100_000


@tool(effect="pure")
def calculate(expression: str) -> str:
    """Work out arithmetic with + - * / // % ** and parentheses, such as (17 * 23) / 2."""
    return evaluate(expression)


@tool(effect="read")
def clock() -> str:
    """The date and time now, with the offset from UTC."""
    return datetime.now().astimezone().isoformat(timespec="seconds")


@tool(effect="idempotent")
def remember(key: str, value: str, call: ToolContext) -> str:
    """Save a fact under a short key, for this run and later ones."""
    if not key.strip() or len(key) > _LONGEST_KEY or len(value) > _LONGEST_VALUE:
        raise ToolError(f"a key has 1 to {_LONGEST_KEY} characters, and a value at most {_LONGEST_VALUE:,}")
    call.remember(key, value)
    return f"saved {key}"


@tool(effect="read")
def recall(key: str, call: ToolContext) -> str:
    """Look up a fact that was saved with remember."""
    value = call.recall(key)
    if value is None:
        known = ", ".join(memory.key for memory in call.store.memory.recent(10)) if call.store else ""
        raise ToolError(
            f"nothing is saved as {key}" + (f"; recent keys: {known}" if known else ""), "not_found"
        )
    return value


BUILT_IN: tuple[Tool, ...] = (calculate, clock, remember, recall)
"""The tools of an agent that is given no others."""
