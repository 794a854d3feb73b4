"""A `BudgetEnforcer` as one of a run's accounts. Other runs, and the user, may be spending on it too."""

from __future__ import annotations

import threading
from decimal import Decimal
from weakref import WeakKeyDictionary

from loopwarden.amounts import MONEY, ZERO
from loopwarden.budget import BudgetEnforcer, Spend
from loopwarden.budget.reservation import Account
from loopwarden.controller.recorder import Recorder
from loopwarden.journal import Policy
from loopwarden.journal import events as ev

# What each enforcer has been told of each run, so that a new Controller that resumes one adds only the rest.
_TOLD: WeakKeyDictionary[BudgetEnforcer, dict[str, Spend]] = WeakKeyDictionary()
_TELLING = threading.Lock()


class EnforcerLink:
    """An enforcer that has the run's cap is the run's budget, and a change of either cap changes both.

    One with another cap, as when a stored run is resumed on it, is a second cap, and is left as it is.
    """

    def __init__(self, enforcer: BudgetEnforcer, recorder: Recorder, *, ours: bool) -> None:
        """It is `ours` if the Controller made it, to show the run's own budget."""
        self.enforcer, self._recorder, self._fold, self._ours = enforcer, recorder, recorder.fold, ours
        self._cap = enforcer.cap
        self._holds: dict[int | None, Decimal] = {}
        with _TELLING:
            self._told = _TOLD.setdefault(enforcer, {})

    @classmethod
    def for_own_budget(cls, recorder: Recorder, at_start: Policy) -> EnforcerLink:
        """A new enforcer that stands as the run does. Call it under the recorder's lock."""
        fold = recorder.fold
        policy, cap = (fold.policy, fold.cap) if recorder.seq else (at_start, at_start.cap)
        link = cls(BudgetEnforcer(cap, unit=policy.unit, thresholds=policy.thresholds), recorder, ours=True)
        if recorder.seq:
            link.load()
            for number, amount in fold.holds.items():
                link.hold(number, amount)
        return link

    @property
    def given(self) -> bool:
        """Whether the enforcer is the user's."""
        return not self._ours

    @property
    def is_the_budget(self) -> bool:
        return self._cap == self._fold.cap and self.enforcer.unit is self._fold.policy.unit

    def other_account(self) -> Account | None:
        enforcer, cap = self.enforcer, self.enforcer.cap
        if cap is None or self.is_the_budget:
            return None
        return Account("", enforcer.unit, enforcer.thresholds.ceiling(cap), *enforcer.balance())

    def load(self) -> None:
        """Add to the enforcer whatever the run's record has spent that it does not know of yet."""
        enforcer, fold = self.enforcer, self._fold
        with self._recorder.lock:
            if self._ours:
                enforcer.unit, enforcer.thresholds = fold.policy.unit, fold.policy.thresholds
                if self._cap != fold.cap:  # otherwise keep a cap that was set on it meanwhile
                    self.set_cap(fold.cap)
            told, self._told[fold.run_id] = self._told.get(fold.run_id, Spend()), fold.spent
            untold = MONEY.subtract(fold.spent.of(enforcer.unit), told.of(enforcer.unit))
        enforcer.record(max(ZERO, untold))

    def set_cap(self, cap: Decimal | None) -> None:
        self.enforcer.set_cap(cap)
        self._cap = self.enforcer.cap

    def follow_cap(self) -> None:
        """Call it under the recorder's lock."""
        if (cap := self.enforcer.cap) != self._cap:
            if self.is_the_budget:
                self._recorder.record(ev.Capped(cap))
            self._cap = cap

    def hold(self, number: int, amount: Spend) -> None:
        self._holds[number] = held = amount.of(self.enforcer.unit)
        self.enforcer.adjust_held(held)

    def charge(self, spent: ev.Spent) -> None:
        """The spend goes in before its hold goes out, so that nobody sees the money as free in between."""
        self._told[self._fold.run_id] = self._fold.spent
        self.enforcer.record(spent.amount.of(self.enforcer.unit))
        self.enforcer.adjust_held(self._holds.pop(spent.hold, ZERO).copy_negate())
