"""Declaring and running tools."""

import importlib
from typing import TYPE_CHECKING, Any

from loopwarden.tools.context import ToolContext
from loopwarden.tools.declare import Effect, Tool, ToolError
from loopwarden.tools.functions import tool
from loopwarden.tools.loading import load_tools

if TYPE_CHECKING:
    from loopwarden.tools.builtin import BUILT_IN, calculate, clock, recall, remember
else:

    def __getattr__(name: str) -> Any:
        """The built-in tools load on first use: declaring a tool imports pydantic, which is slow."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.builtin"), name)


__all__ = [
    "BUILT_IN",
    "Effect",
    "Tool",
    "ToolContext",
    "ToolError",
    "calculate",
    "clock",
    "load_tools",
    "recall",
    "remember",
    "tool",
]
