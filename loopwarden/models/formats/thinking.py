"""From the `thinking` setting to the fields that a provider takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from loopwarden.errors import UsageError
from loopwarden.text import brief

Thinking = Literal["off", "low", "medium", "high"] | int
LEVELS = {"low": 2048, "medium": 8192, "high": 24576}
"""The thinking tokens that each level stands for, where a provider takes only one of the two."""


@dataclass(frozen=True, slots=True)
class Dial:
    """How a provider is told to think less: the fields for off, for a level and for a number of tokens."""

    off: dict[str, Any]
    level: Callable[[str], dict[str, Any]] | None = None
    tokens: Callable[[int], dict[str, Any]] | None = None
    fewest_tokens: int = 1
    efforts: tuple[str, ...] = ("none", *LEVELS)
    """Those that the model takes, lowest first. Without "none", off means the lowest."""

    def fields(self, thinking: Thinking | None, output_cap: int) -> dict[str, Any]:
        if thinking is None or not self.efforts:
            return {}
        wanted = LEVELS.get(thinking, 0) if isinstance(thinking, str) else thinking
        # Thinking counts against the cap, which shrinks with the budget: keep a quarter for the answer.
        tokens = min(wanted, output_cap * 3 // 4)
        if tokens < self.fewest_tokens:
            return self.level(self.efforts[0]) if self.level and "none" not in self.efforts else self.off
        if self.tokens and not (self.level and isinstance(thinking, str)):
            return self.tokens(tokens)
        assert self.level
        size = wanted if isinstance(thinking, str) else tokens
        enough = (effort for effort in self.efforts if LEVELS.get(effort, 0) >= size)
        return self.level(next(enough, self.efforts[-1]))


def checked(value: Thinking | None) -> Thinking | None:
    if value in (None, "off", *LEVELS) or (type(value) is int and value >= 0):
        return "off" if value == 0 else value
    raise UsageError(
        f"thinking must be off, low, medium, high or a number of tokens, not {brief(repr(value))}"
    )
