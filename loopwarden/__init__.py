"""Agent loops that you can leave running overnight.

The names load on first use, so that importing one does not pay for all.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from loopwarden.agent import Agent as Agent
    from loopwarden.agent import Turn as Turn
    from loopwarden.budget import BudgetAction as BudgetAction
    from loopwarden.budget import BudgetEnforcer as BudgetEnforcer
    from loopwarden.budget import Thresholds as Thresholds
    from loopwarden.controller import Context as Context
    from loopwarden.controller import Controller as Controller
    from loopwarden.errors import LoopwardenError as LoopwardenError
    from loopwarden.errors import UsageError as UsageError
    from loopwarden.fsm import IllegalTransition as IllegalTransition
    from loopwarden.fsm import State as State
    from loopwarden.fsm import StateMachine as StateMachine
    from loopwarden.images import Image as Image
    from loopwarden.journal import Reason as Reason
    from loopwarden.journal import Result as Result
    from loopwarden.journal import open_store as open_store
    from loopwarden.settings import Settings as Settings
    from loopwarden.tools import Tool as Tool
    from loopwarden.tools import ToolContext as ToolContext
    from loopwarden.tools import ToolError as ToolError
    from loopwarden.tools import tool as tool

__version__ = "0.2.0"

_EXPORTS = {
    "agent": ("Agent", "Turn"),
    "budget": ("BudgetAction", "BudgetEnforcer", "Thresholds"),
    "controller": ("Context", "Controller"),
    "errors": ("LoopwardenError", "UsageError"),
    "fsm": ("IllegalTransition", "State", "StateMachine"),
    "images": ("Image",),
    "journal": ("Reason", "Result", "open_store"),
    "settings": ("Settings",),
    "tools": ("Tool", "ToolContext", "ToolError", "tool"),
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:  # type checkers must go by the imports above, and so catch a misspelt name
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'loopwarden' has no attribute {name!r}")
        return getattr(importlib.import_module(f"loopwarden.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_MODULES]
