"""Budgets that any number of runs, in any number of processes, draw on together."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from datetime import timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from loopwarden.amounts import ZERO, Amount, dollars, exactly, seconds
from loopwarden.budget import Thresholds, Unit
from loopwarden.budget.reservation import Account
from loopwarden.errors import UsageError
from loopwarden.journal.events import Entry, Held, Spent
from loopwarden.journal.names import check_name
from loopwarden.journal.sql.database import Database, Transaction
from loopwarden.journal.values import Policy, Question


@dataclass(frozen=True, slots=True)
class SharedBudget:
    """A cap in dollars that many runs draw on, as it stood when it was read from the store."""

    name: str
    cap: Decimal
    spent: Decimal = ZERO
    uncertain: Decimal = ZERO
    held: Decimal = ZERO
    approved: bool = False
    per: float | None = None
    """The length of its window in seconds, for a budget that refills."""
    refills_at: float | None = None
    refills_in: float = field(default=0.0, compare=False)
    """Seconds until then when this was read, by the store's clock, which may not be ours."""

    def account(self, policy: Policy) -> Account:
        """This budget as a run with `policy` may use it."""
        line, cap = (
            policy.line(self.cap, self.approved or bool(self.per)),
            policy.thresholds.ceiling(self.cap),
        )
        return Account(
            self.name, Unit.USD, cap, self.spent, self.held, line, shared=True, refills=bool(self.per)
        )

    @exactly
    def charged(self, cost: Decimal, *, released: Decimal, uncertain: bool) -> SharedBudget:
        doubt = self.uncertain + cost if uncertain else self.uncertain
        return replace(self, spent=self.spent + cost, held=self.held - released, uncertain=doubt)


class _LastWindow(NamedTuple):
    """What a refilling budget remembers of its last change of window, in case the clock was wrong.

    `end` is when the window that it left ends. The amounts are those of the earlier of the two windows.
    """

    end: float
    spent: Decimal
    uncertain: Decimal


class Ledger:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._select = (
            f"SELECT cap, spent, uncertain, held, approved, per, refills_at, {db.now}, "
            "left_end, left_spent, left_uncertain FROM budgets WHERE name = ?"
        )

    def set(self, name: str, cap: Amount, per: Amount | timedelta | None = None) -> SharedBudget:
        """Make or change a budget. What it has spent is kept, and a new cap re-arms its escalation."""
        check_name(name, "a budget's name")
        amount = dollars(cap, "the cap")
        window = None if per is None else seconds(per, "the window")
        if not amount or window == 0:
            raise UsageError("a shared budget's cap and window must be more than zero")

        def work(tx: Transaction) -> SharedBudget:
            tx.execute(
                "INSERT INTO budgets (name, cap, spent, uncertain, held, approved) "
                "VALUES (?, '0', '0', '0', '0', 0) ON CONFLICT DO NOTHING",
                (name,),
            )
            budget = self._lock(tx, name)
            if window != budget.per:
                tx.execute("UPDATE budgets SET left_end = NULL WHERE name = ?", (name,))
                now = tx.execute(f"SELECT {self._db.now}").fetchone()[0]
                budget = replace(
                    budget, per=window, refills_at=window and now + window, refills_in=window or 0
                )
            return _save(tx, replace(budget, cap=amount, approved=budget.approved and amount <= budget.cap))

        return self._db.write(work)

    def get(self, name: str) -> SharedBudget:
        """The budget now, with the holds of drivers whose lease has ended charged as uncertain."""
        lapsed = (
            "SELECT run, hold FROM holds JOIN runs ON runs.id = holds.run "
            f"WHERE budget = ? AND lease_until < {self._db.now}"
        )

        def reap(tx: Transaction) -> SharedBudget:
            budget = self._lock(tx, name)
            for run_id, hold in tx.execute(lapsed, (name,)).fetchall():
                amount = _drop_hold(tx, run_id, hold) or ZERO
                budget = budget.charged(amount, released=amount, uncertain=True)
            return _save(tx, budget)

        any_lapsed = self._db.read(lapsed, (name,))  # first, as another process may be charging them
        stored, left = _budget(name, self._db.read(self._select, (name,)))
        if any_lapsed or _windows_passed(stored) < 0:
            return self._db.write(reap)
        return _turned(stored, left)[0] if _windows_passed(stored) else stored

    def all(self) -> list[SharedBudget]:
        return [self.get(name) for (name,) in self._db.read("SELECT name FROM budgets ORDER BY name")]

    def approve(
        self, tx: Transaction, question: Question, cap: Decimal | None, thresholds: Thresholds
    ) -> None:
        budget = self._lock(tx, question.shared_budget or "")
        if cap is not None:
            check_raise(cap, budget.cap)
            _save(tx, replace(budget, cap=cap, approved=budget.spent >= thresholds.line(cap)))
        elif question.cap is None or budget.cap <= question.cap:
            _save(tx, replace(budget, approved=True))

    @exactly
    def apply(self, tx: Transaction, entries: list[Entry], policy: Policy) -> SharedBudget:
        """Enter a run's holds and spend. A hold that does not fit gets no row: see `admitted`."""
        assert policy.shared_budget
        before = budget = self._lock(tx, policy.shared_budget)
        for run_id, _, _, _, event in entries:
            if isinstance(event, Held):
                account, cost = budget.account(policy), event.amount.cost
                if not cost or budget.spent + budget.held + cost <= (account.line or account.cap):
                    tx.execute(
                        "INSERT INTO holds VALUES (?, ?, ?, ?)", (run_id, event.hold, budget.name, str(cost))
                    )
                    budget = replace(budget, held=budget.held + cost)
            elif isinstance(event, Spent):
                released = _drop_hold(tx, run_id, event.hold) if event.hold else ZERO
                if released is not None:  # otherwise the hold was refused, or lapsed and is charged
                    budget = budget.charged(event.amount.cost, released=released, uncertain=event.uncertain)
        return budget if budget == before else _save(tx, budget)

    def admitted(self, tx: Transaction, run_id: str) -> frozenset[int]:
        """The run's holds that its shared budget is keeping money for."""
        rows = tx.execute("SELECT hold FROM holds WHERE run = ?", (run_id,)).fetchall()
        return frozenset(hold for (hold,) in rows)

    def _lock(self, tx: Transaction, name: str) -> SharedBudget:
        """The budget in the window that the clock shows."""
        stored, left = _budget(name, tx.execute(f"{self._select} {self._db.for_update}", (name,)).fetchall())
        if not _windows_passed(stored):
            return stored
        budget, left = _turned(stored, left)
        tx.execute(
            "UPDATE budgets SET left_end = ?, left_spent = ?, left_uncertain = ? WHERE name = ?",
            (left.end, str(left.spent), str(left.uncertain), name),
        )
        return _save(tx, budget)


def check_raise(new: Decimal, old: Decimal | None) -> None:
    if old is None:
        raise UsageError("this run has no budget of its own to raise")
    if new <= old:
        raise UsageError(f"the budget is already {old}; give the new total, which must be higher")


def _budget(name: str, rows: list[Any]) -> tuple[SharedBudget, _LastWindow | None]:
    if not rows:
        raise UsageError(
            f"there is no shared budget {name!r}; make it with: loopwarden budget set {name} USD"
        )
    cap, spent, uncertain, held, approved, per, refills_at, now, left_end, *left = rows[0]
    amounts = Decimal(cap), Decimal(spent), Decimal(uncertain), Decimal(held)
    budget = SharedBudget(name, *amounts, bool(approved), per, refills_at, refills_at - now if per else 0.0)
    return budget, None if left_end is None else _LastWindow(left_end, *map(Decimal, left))


def _windows_passed(budget: SharedBudget) -> int:
    """How many windows have ended since the budget was saved. Negative if the clock has gone back."""
    # A window starts with all of its length to go, give or take rounding and the clock's grain.
    if not budget.per or 0 < budget.refills_in <= budget.per + 0.001:
        return 0
    return int(-budget.refills_in // budget.per) + 1


@exactly
def _turned(stored: SharedBudget, left: _LastWindow | None) -> tuple[SharedBudget, _LastWindow]:
    """The budget in the clock's window, and what to keep of the window that it leaves.

    A clock that jumps ahead looks like time passing, until it comes back. `left` is how that is undone.
    Holds in flight carry over, so neither window can be overspent.
    """
    assert stored.per and stored.refills_at
    shift = _windows_passed(stored) * stored.per
    budget = replace(stored, refills_at=stored.refills_at + shift, refills_in=stored.refills_in + shift)
    leaving = _LastWindow(stored.refills_at, stored.spent, stored.uncertain)

    if left and abs(left.end - (stored.refills_at + shift)) < stored.per / 2:
        # The clock is back in the window that the budget left.
        sign = 1 if shift < 0 else -1
        spent, uncertain = stored.spent + sign * left.spent, stored.uncertain + sign * left.uncertain
        return replace(budget, spent=spent, uncertain=uncertain), left._replace(end=leaving.end)
    if shift < 0:  # going back refills nothing
        return budget, _LastWindow(leaving.end, ZERO, ZERO)
    excess = ZERO
    if left and left.end > stored.refills_at + stored.per / 2:
        # The clock once jumped ahead and came back. What that let past the cap is carried over.
        excess = max(ZERO, stored.spent - max(stored.cap, left.spent))
    return replace(budget, spent=excess, uncertain=ZERO), leaving


def _save(tx: Transaction, budget: SharedBudget) -> SharedBudget:
    amounts = map(str, (budget.cap, budget.spent, budget.uncertain, budget.held))
    tx.execute(
        "UPDATE budgets SET cap = ?, spent = ?, uncertain = ?, held = ?, approved = ?, per = ?, "
        "refills_at = ? WHERE name = ?",
        (*amounts, int(budget.approved), budget.per, budget.refills_at, budget.name),
    )
    return budget


def _drop_hold(tx: Transaction, run_id: str, hold: int) -> Decimal | None:
    row = tx.execute("SELECT amount FROM holds WHERE run = ? AND hold = ?", (run_id, hold)).fetchone()
    tx.execute("DELETE FROM holds WHERE run = ? AND hold = ?", (run_id, hold))
    return Decimal(row[0]) if row else None
