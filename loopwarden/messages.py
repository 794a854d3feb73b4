"""The conversation as plain data, the same for every provider and in the journal."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from loopwarden.images import Image

Finish = Literal["stop", "length", "refused", "repetition", "markup"]
"""How a reply ended: whole, at the output cap, withheld, repeating itself, or with a tool call as text."""

FINISHES: dict[Finish, str] = {
    "stop": "was empty",
    "length": "was cut off at the output limit",
    "refused": "was withheld",
    "repetition": "kept repeating itself",
    "markup": "had a tool call written out as text, where a real call was needed",
}
"""What was wrong with a reply that is no answer, in words for the model."""


def safe_name(name: str, fill: str = "_") -> str:
    """`name` with `fill` in place of each character that providers refuse in a tool's name."""
    return re.sub(r"[^A-Za-z0-9_-]", fill, name)


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """What a model is told about a tool."""

    name: str
    description: str
    schema: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """One call that a model asked for."""

    id: str
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str = ""
    """Why the arguments could not be read. Such a call never runs: the model is told instead."""


@dataclass(frozen=True, slots=True)
class Message:
    role: Literal["user", "assistant", "tool"]
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    """For a tool message, the call that it answers."""
    error: bool = False
    """For a tool message, whether the call failed."""
    echo: Any = None
    """Private JSON, such as reasoning, that the provider needs back. It is never shown."""
    stale: bool = False
    """What came before this message has been rewritten, so reasoning bound to it is void."""
    images: tuple[Image, ...] = ()
    """For a user or a tool message."""


@dataclass(frozen=True, slots=True)
class Usage:
    """The tokens of one call. `input` and `output` are totals, and the rest are parts of them."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_long: int = 0
    """The part of `cache_write` that is kept longer, at a dearer rate."""
    reasoning: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output
