"""Reserve, then settle: one run's holds and spend, against every cap that binds it.

The run's fold has its cap, its spend and its holds. Its budget, its limits, a shared budget, a
`BudgetEnforcer` and all those of its parents are each an `Account`, and a hold must fit them all.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

from loopwarden.amounts import MONEY, ZERO, Amount, exact, show_seconds
from loopwarden.budget import BudgetAction, Quote, Spend, Unit
from loopwarden.budget.reservation import Account, Refusal, fit
from loopwarden.controller.interrupts import Interrupt, Stop, Wait
from loopwarden.controller.money.enforcer_link import EnforcerLink
from loopwarden.controller.recorder import Recorder
from loopwarden.errors import UsageError
from loopwarden.journal import Question, Reason, SharedBudget
from loopwarden.journal import events as ev
from loopwarden.journal.state import OWN
from loopwarden.journal.writer import Receipt

# Makes "it fits, so hold it" one act for all the runs of a process. It covers arithmetic only.
_FITTING = threading.RLock()
_LIMITS = {"max_tokens": Unit.TOKENS, "max_tool_calls": Unit.TOOL_CALLS}


@dataclass(eq=False, slots=True)
class Reservation:
    amount: Spend
    output_tokens: int
    numbers: list[int]
    """The hold's number in the run's record, and in each of its parents'."""
    is_fee: bool = False
    """It is the price of a tool that has started, and so will be charged whole."""


class Accounts:
    """A child run enters everything in the accounts of its parents too."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.fold = recorder, recorder.fold
        self.parents: tuple[Accounts, ...] = ()
        self.link: EnforcerLink | None = None
        self.shared: SharedBudget | None = None
        self.in_use = False
        """The running callback has taken a hold."""
        self._open: set[Reservation] = set()
        self.not_for_models: set[Reservation] = set()
        """At the root, the open holds of the whole tree that are the user's own or a tool's price."""
        self._admitted: frozenset[int] = frozenset()
        self._refusals = 0
        recorder.on_receipt = self._received

    @property
    def family(self) -> tuple[Accounts, ...]:
        return (self, *self.parents)

    @property
    def root(self) -> Accounts:
        return self.family[-1]

    @property
    def has_users_hold(self) -> bool:
        """Whether a hold from `ctx.reserve` is open."""
        return any(not each.is_fee for each in self._open & self.root.not_for_models)

    @property
    def shared_terms(self) -> tuple[Decimal, float | None] | None:
        return (self.shared.cap, self.shared.per) if self.shared else None

    @property
    def action(self) -> BudgetAction:
        """The highest threshold of its own budget that the run has reached."""
        cap = self.fold.cap
        return self.fold.policy.thresholds.action(self._balance()[0], cap) if cap else BudgetAction.CONTINUE

    def capped(self, *units: Unit) -> bool:
        """Whether a cap in one of these units binds the run."""
        if Unit.USD in units and self.root.fold.policy.shared_budget:
            return True
        return any(account.unit in units for each in self.family for account in each._accounts())

    def headroom(self, unit: Unit) -> Decimal | None:
        """What is left under the tightest cap in this unit. A budget that refills counts as full."""
        accounts = [account for each in self.family for account in each._accounts() if account.unit is unit]
        return min(
            (a.cap if a.refills else MONEY.subtract(a.line or a.cap, a.spent) for a in accounts), default=None
        )

    def load(self) -> None:
        """Take note of a run that has just started, or been read from its store."""
        if self.link:
            self.link.load()
        self.notice_crossings()

    def amount(self, value: Amount | Spend) -> Spend:
        """A bare number is in the unit of the run's budget."""
        if isinstance(value, Spend):
            if min(value.tokens, value.calls, value.tool_calls) < 0:
                raise UsageError(f"spend cannot be negative, but is {value}")
            cost = exact(value.cost, "spend")
            return value if cost is value.cost else Spend(cost, value.tokens, value.calls, value.tool_calls)
        number, unit = exact(value, "spend"), self.fold.policy.unit
        if unit is Unit.USD:
            return Spend(number)
        if number != int(number):
            raise UsageError(f"spend in {unit} must be a whole number, not {number}")
        return Spend(ZERO, **{unit.value: int(number)})

    def spend(self, amount: Spend, label: str = "") -> None:
        for each in self.family:
            each._charge(ev.Spent(amount, label=label))

    def count_tool_call(self) -> None:
        """Charge one tool call. It needs no hold, since the amount is known and is not money."""
        with _FITTING:
            if self.parents or self.link or self.fold.policy.counts_tool_calls:
                self._fit(_TOOL_CALL)
            self.spend(_TOOL_CALL.fixed)

    def reserve(self, quote: Quote, label: str, model: str, key: str, exempt: Spend | None) -> Reservation:
        """Hold as much of the quote as fits, durably. `exempt` is as in `fit`."""
        root = self.root
        while True:
            if root.shared and fit(quote, [root.shared.account(root.fold.policy)], exempt) != quote.most:
                root.refresh_shared()  # the balance may be old, so read it again before refusing
            with _FITTING:
                tokens = self._fit(quote, exempt)
                amount = quote.at(tokens)
                numbers = [self._hold(amount, label, model, key=key)]
                numbers += (each._hold(amount, label, model, child=self.fold.run_id) for each in self.parents)
                self._open.add(reservation := Reservation(amount, tokens, numbers))
                if not model:
                    root.not_for_models.add(reservation)
                was_in_use, self.in_use = self.in_use, True
            try:
                for each in reversed(self.family):
                    each.recorder.flush()
            except BaseException:
                self.settle(reservation, Spend())
                raise
            if root.shared is None or numbers[-1] in root._admitted:
                self._refusals = 0
                return reservation
            self.settle(reservation, Spend())  # another process was quicker
            self.in_use = was_in_use or bool(self._open)

    def settle(self, reservation: Reservation, actual: Spend, *, uncertain: bool = False) -> bool:
        """End a hold, and say whether it was still open."""
        try:
            self._open.remove(reservation)
        except KeyError:
            return False
        self.root.not_for_models.discard(reservation)
        for each, number in zip(self.family, reservation.numbers, strict=True):
            each._charge(ev.Spent(actual, number, uncertain))
        return True

    def charge_fees(self) -> bool:
        """Settle the prices of the tools that are running, and say whether there were any."""
        fees = [reservation for reservation in list(self._open) if reservation.is_fee]
        for fee in fees:
            self.settle(fee, fee.amount)
        return bool(fees)

    def abandon(self) -> None:
        """Charge every hold still open, this driver's or a dead one's, as uncertain."""
        for reservation in list(self._open):
            self.settle(reservation, reservation.amount, uncertain=True)
        for number, amount in list(self.fold.holds.items()):
            self._charge(ev.Spent(amount, number, uncertain=True))

    def refresh_shared(self) -> None:
        store, name = self.recorder.store, self.fold.policy.shared_budget
        if store and name:
            self.recorder.flush()  # so that our own settled holds do not stand in our way
            self.shared = store.budgets.get(name)
            self.notice_crossings()

    def due(self) -> Interrupt | None:
        """The wait or the stop that the budget's thresholds now require, if any."""
        fold = self.fold
        if self.link:
            self.notice_crossings()  # anyone may have changed the enforcer
            if (other := self.link.other_account()) and not other.left:
                return self._interrupt(Refusal("stop", other, ZERO))
        if not fold.crossed:
            return None
        reached = [(fold.crossed.get(name), account) for name, account in self._budgets()]
        for action, account in reached:
            if action == "stop":
                return self._interrupt(Refusal("stop", account, ZERO))
        for action, account in reached:
            if action == "escalate" and account.line is not None:
                return self._interrupt(Refusal("escalate", account, ZERO))
            if account.refills and not account.left:
                return self._interrupt(Refusal("refill", account, ZERO))
        if fold.must_cool:
            detail = f"{fold.policy.thresholds.cooldown}% of the budget is spent"
            return Wait(Reason.BUDGET_COOLDOWN, detail, fold.policy.cooldown)
        return None

    def open_escalation(self) -> Wait | None:
        """The one that the run is parked on, unless an answer or a new cap has settled it."""
        question = self.fold.waiting and self.fold.waiting.question
        budgets = [account for each in self.family for _, account in each._budgets()]
        keys = [_question_key(account) for account in budgets if account.line is not None]
        return Wait.asking(question) if question and question.key in keys else None

    def notice_crossings(self) -> None:
        fold, shared = self.fold, self.shared
        with self.recorder.lock:
            if self.link:
                self.link.follow_cap()
            if fold.cap is not None:
                self._cross(OWN, self._balance()[0], fold.cap, BudgetAction.STOP)
            if shared:  # a run waits for a refill, so a refilling budget never asks or stops
                highest = BudgetAction.COOLDOWN if shared.per else BudgetAction.STOP
                self._cross(shared.name, shared.spent, shared.cap, highest)

    def _cross(self, name: str, spent: Decimal, cap: Decimal, highest: BudgetAction) -> None:
        action = str(min(self.fold.policy.thresholds.action(spent, cap), highest))
        if action != self.fold.crossed.get(name, "continue") and not (name and self.fold.state.terminal):
            self.recorder.record(ev.Crossed(action, spent, cap, name or None))  # type: ignore[arg-type]

    def _received(self, receipt: Receipt) -> None:
        self.shared, self._admitted = receipt.budget, receipt.admitted
        self.notice_crossings()

    def _hold(self, amount: Spend, label: str, model: str, *, key: str = "", child: str = "") -> int:
        with self.recorder.lock:
            held = self.recorder.record(ev.Held(self.fold.last_hold + 1, amount, label, model, key, child))
            if self.link:
                self.link.hold(held.hold, amount)
        return held.hold

    def _charge(self, spent: ev.Spent) -> None:
        with self.recorder.lock:
            if spent.hold and spent.hold not in self.fold.holds:  # a parent that stopped has charged it
                return
            self.recorder.record(spent)
            link = self.link
        if link:
            link.charge(spent)
        if spent.amount.of(self.fold.policy.unit):
            self.notice_crossings()

    def _balance(self) -> tuple[Decimal, Decimal]:
        """What is spent of the run's own budget, and what is held."""
        if self.link and self.link.is_the_budget:
            return self.link.enforcer.balance()
        return self._totals(self.fold.policy.unit)

    def _totals(self, unit: Unit) -> tuple[Decimal, Decimal]:
        with self.recorder.lock:
            return self.fold.spent.of(unit), self.fold.held.of(unit)

    def _budgets(self) -> Iterator[tuple[str, Account]]:
        """The accounts that have thresholds, by their names in the fold."""
        fold, policy = self.fold, self.fold.policy
        if fold.cap is not None:
            ceiling, line = policy.thresholds.ceiling(fold.cap), policy.line(fold.cap, fold.approved)
            yield OWN, Account(fold.run_id, policy.unit, ceiling, *self._balance(), line)
        if self.shared:
            yield self.shared.name, self.shared.account(policy)

    def _accounts(self) -> list[Account]:
        accounts = [account for _, account in self._budgets()]
        for name, unit in _LIMITS.items():
            if cap := getattr(self.fold.policy, name):
                accounts.append(Account("", unit, Decimal(cap), *self._totals(unit), limit=name))
        if self.link and (other := self.link.other_account()):
            accounts.append(other)
        return accounts

    def _fit(self, quote: Quote, exempt: Spend | None = None) -> int:
        owned = [(each, account) for each in self.family for account in each._accounts()]
        answer = fit(quote, [account for _, account in owned], exempt)
        if isinstance(answer, Refusal):
            self._refusals += 1
            owner = next(each for each, account in owned if account is answer.account)
            raise owner._interrupt(answer, self._refusals)
        return answer

    def _interrupt(self, refusal: Refusal, refusals: int = 0) -> Interrupt:
        account, fold = refusal.account, self.fold
        show, shared = account.unit.show, self.shared if account.shared else None
        what = account.limit or (f"the shared budget {shared.name}" if shared else "the budget")
        detail = f"{what} has {show(account.left)} left of {show(account.cap)}"
        if refusal.needed:
            detail += f", and the next call may take {show(refusal.needed)}"
        if refusal.why == "held":
            pause = min(2.0, 0.02 * 2 ** min(refusals, 10)) * random.uniform(0.5, 1)
            return Wait(Reason.FUNDS_HELD, f"other calls hold too much of what is left of {what}", pause)
        if refusal.why == "refill" and shared:
            pause = shared.refills_in
            return Wait(Reason.REFILL, f"{detail}; it refills in {show_seconds(pause)}", pause)
        percent = fold.policy.thresholds.escalate
        if refusal.why == "escalate" and fold.policy.on_escalate == "ask":
            text = f"{detail[0].upper()}{detail[1:]}. Go on past {percent}% of it?"
            about = (shared.name, None, shared.cap) if shared else (None, fold.run_id, fold.cap)
            return Wait.asking(Question(_question_key(account), text, Reason.ESCALATION, *about))
        if refusal.why == "escalate":
            detail += f"; on_escalate is stop, so spending ends at {percent}%"
        elif account.refills:
            detail += ", which no refill would cover; raise it, or set a smaller context window"
        stop = Stop(Reason(account.limit or Reason.BUDGET), detail)
        stop.run_id = fold.run_id
        return stop


def _question_key(account: Account) -> str:
    return f"escalation {'shared' if account.shared else 'run'} {account.name} {account.cap}"


_TOOL_CALL = Quote(Spend(tool_calls=1))
