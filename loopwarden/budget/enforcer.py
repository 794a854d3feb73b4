"""Maps what has been spent to what should happen next."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from enum import IntEnum, StrEnum
from functools import lru_cache
from typing import TypeVar

from loopwarden.amounts import MONEY, ZERO, Amount, dollars, exact, exactly, is_unlimited, show_dollars
from loopwarden.concurrency import Callback
from loopwarden.errors import UsageError


class BudgetAction(IntEnum):
    """What a budget's spend calls for. The values are ordered, as in `action >= BudgetAction.WARN`."""

    CONTINUE = 0
    WARN = 1
    COOLDOWN = 2
    ESCALATE = 3
    STOP = 4

    def __str__(self) -> str:
        return self.name.lower()


class Unit(StrEnum):
    """What a cap counts. `calls` are calls to a model."""

    USD = "usd"
    TOKENS = "tokens"
    CALLS = "calls"
    TOOL_CALLS = "tool_calls"

    def show(self, amount: Decimal | int) -> str:
        """The amount with its unit, such as `$1.50` or `3 tool calls`."""
        if self is Unit.USD:
            return show_dollars(Decimal(amount))
        noun = self.replace("_", " ")
        return f"1 {noun[:-1]}" if amount == 1 else f"{amount:,.0f} {noun}"


@dataclass(frozen=True, slots=True, init=False)
class Thresholds:
    """The percentages of the cap at which each action begins. Each is inclusive."""

    warn: Decimal
    cooldown: Decimal
    escalate: Decimal
    stop: Decimal

    def __init__(self, warn: Amount = 80, cooldown: Amount = 90, escalate: Amount = 95, stop: Amount = 100):
        given = {"warn": warn, "cooldown": cooldown, "escalate": escalate, "stop": stop}
        for name, value in given.items():
            object.__setattr__(self, name, exact(value, f"the {name} threshold"))
        if not 1 <= self.warn <= self.cooldown <= self.escalate <= self.stop <= 100:
            raise UsageError(
                "thresholds are percentages, with 1 <= warn <= cooldown <= escalate <= stop <= 100, "
                f"not {', '.join(map(str, given.values()))}"
            )

    def action(self, spent: Decimal, cap: Decimal) -> BudgetAction:
        """The highest threshold that `spent` has reached."""
        if spent < _share(self.warn, cap):
            return BudgetAction.CONTINUE
        percents = (self.warn, self.cooldown, self.escalate, self.stop)
        return BudgetAction(sum(spent >= _share(percent, cap) for percent in percents))

    def line(self, cap: Decimal) -> Decimal:
        """The escalation line: how much of `cap` may be spent before a person is asked."""
        return _share(self.escalate, cap)

    def ceiling(self, cap: Decimal) -> Decimal:
        """How much of `cap` may be spent at all."""
        return _share(self.stop, cap)


@lru_cache(maxsize=256)
def _share(percent: Decimal, cap: Decimal) -> Decimal:
    return MONEY.divide(MONEY.multiply(cap, percent), 100)


@dataclass(frozen=True, slots=True)
class BudgetSummary:
    """A budget's figures at one instant. It prints as `$10.00 of $20.00 (50.0%): warn`."""

    cap: Decimal | None
    spent: Decimal
    remaining: Decimal | None
    percent: Decimal
    action: BudgetAction
    unit: Unit

    def __str__(self) -> str:
        if self.cap is None:
            return f"{self.unit.show(self.spent)} spent, unlimited"
        return (
            f"{self.unit.show(self.spent)} of {self.unit.show(self.cap)} ({self.percent:.1f}%): {self.action}"
        )


Listener = TypeVar("Listener", bound=Callable[..., object])


class BudgetEnforcer:
    """A cap in dollars, tokens or calls, and the spend against it. Thread-safe.

    A cap of zero or less, or None, means unlimited.
    """

    def __init__(
        self, cap: Amount | None = 0, *, unit: Unit | str = Unit.USD, thresholds: Thresholds | None = None
    ) -> None:
        if unit not in list(Unit):
            raise UsageError(f"a budget's unit is one of {', '.join(Unit)}, not {unit!r}")
        self.unit = Unit(unit)
        self.thresholds = thresholds or Thresholds()
        self._spent = self._held = ZERO
        self._listeners: list[Callback] = []
        self._lock = threading.RLock()
        self.set_cap(cap)

    @property
    def cap(self) -> Decimal | None:
        """The cap, or None when unlimited."""
        return self._cap

    @property
    def spent(self) -> Decimal:
        """All that has been recorded since the start or the last `reset`."""
        return self._spent

    @property
    def held(self) -> Decimal:
        """What is reserved for calls in flight. It counts against no threshold until it is spent."""
        return self._held

    @property
    @exactly
    def remaining(self) -> Decimal | None:
        """What is left under the cap, and never below zero. None when unlimited."""
        return None if self._cap is None else max(ZERO, self._cap - self._spent)

    @property
    @exactly
    def percent(self) -> Decimal:
        """The spend as a percentage of the cap, or 0 when unlimited."""
        return ZERO if self._cap is None else self._spent * 100 / self._cap

    @property
    def action(self) -> BudgetAction:
        """The highest threshold reached."""
        return BudgetAction.CONTINUE if self._cap is None else self.thresholds.action(self._spent, self._cap)

    def summary(self) -> BudgetSummary:
        """All the figures, read at one instant."""
        with self._lock:
            return BudgetSummary(self._cap, self._spent, self.remaining, self.percent, self.action, self.unit)

    def record(self, amount: Amount) -> BudgetAction:
        """Add spend, which is always recorded, and return the highest threshold reached."""
        amount = exact(amount, "spend")
        with self._lock:
            before = self.action
            self._spent = MONEY.add(self._spent, amount)
            action = self.action
            if action == before:
                return action
            summary = self.summary()
        for listener in self._listeners:
            listener.notify(action, summary)
        return action

    def on_crossing(self, listener: Listener) -> Listener:
        """Call `listener(action, summary)` once for each threshold crossed.

        If one amount crosses several, only the highest is reported.
        """
        self._listeners.append(Callback(listener, 2))
        return listener

    def set_cap(self, cap: Amount | None) -> None:
        """Change the cap. After a raise, the thresholds above the spend can be crossed again."""
        amount = ZERO if cap is None or is_unlimited(cap) else dollars(cap, "a cap", signed=True)
        with self._lock:
            self._cap = amount if amount > 0 else None

    def reset(self) -> None:
        """Set the spend to zero, so that every threshold can be crossed again."""
        with self._lock:
            self._spent = ZERO

    def adjust_held(self, change: Decimal) -> None:
        """Note a hold made (positive) or ended (negative), for all Controllers that share this cap."""
        with self._lock:
            self._held = MONEY.add(self._held, change)

    def balance(self) -> tuple[Decimal, Decimal]:
        """What is spent and what is held, at one instant. Two reads could miss a call as it settles."""
        with self._lock:
            return self._spent, self._held
