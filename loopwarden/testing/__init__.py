"""Parts for testing your agents and callbacks. Only `strategies` and `callback_machine` need Hypothesis."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from loopwarden.amounts import count
from loopwarden.concurrency import Callback
from loopwarden.errors import UsageError, require
from loopwarden.models.scripted import ScriptedModel
from loopwarden.testing.clock import ManualClock

if TYPE_CHECKING:
    from decimal import Decimal

    from hypothesis.stateful import RuleBasedStateMachine
    from hypothesis.strategies import SearchStrategy

    from loopwarden.controller import Controller

__all__ = ["ManualClock", "ScriptedModel", "callback_machine"]


def callback_machine(
    bind: Callable[[Controller], object],
    *,
    budgets: SearchStrategy[Decimal] | None = None,
    invariants: Iterable[Callable[..., object]] = (),
    max_steps: int = 20,
) -> type[RuleBasedStateMachine]:
    """A Hypothesis state machine that checks the callbacks which `bind` puts on each new Controller.

    Each of `invariants` is called after every move, with the Controller and, if it has a second parameter,
    what `bind` returned. It fails by raising or by returning False. Each run ends after `max_steps` cycles.
    """
    require("hypothesis", "testing")
    from loopwarden.testing import machine, strategies

    if not (steps := count(max_steps, "max_steps")):
        raise UsageError("max_steps must be at least 1")
    parts = {
        "bind": staticmethod(bind),
        "budgets": strategies.amounts("0.01", 10) if budgets is None else budgets,
        "user_invariants": [
            Callback(each, 2) for each in ([invariants] if callable(invariants) else invariants)
        ],
        "max_steps": steps,
    }
    return type("Callbacks", (machine.CallbackMachine,), parts)
