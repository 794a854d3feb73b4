"""Moves a Controller in every order, by hand and driven, restarts it, and checks what its callbacks do."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from decimal import Decimal
from typing import ClassVar, TypeVar

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from loopwarden.amounts import MONEY, ZERO, show_dollars
from loopwarden.concurrency import Callback
from loopwarden.controller import Controller
from loopwarden.errors import StoreError
from loopwarden.fsm import IllegalTransition, State
from loopwarden.fsm.table import TABLE
from loopwarden.journal import Entry, Store
from loopwarden.journal import events as ev
from loopwarden.journal.sql.database import Transaction
from loopwarden.journal.sql.sqlite import Sqlite
from loopwarden.journal.values import OnEscalate
from loopwarden.testing.clock import ManualClock

T = TypeVar("T")

_RUN = "run"
_EVENTS = 5000  # for every 20 steps, which ends a callback that asks to wait for ever


class _Journal(Sqlite):
    """Once its fuse has burnt down nothing more is written, which is all that a crash does to a record."""

    fuse: int | None = None
    """How many more events the process lives for."""

    @property
    def down(self) -> bool:
        return self.fuse is not None and self.fuse <= 0

    def write(self, work: Callable[[Transaction], T]) -> T:
        if self.down:
            raise StoreError("the process has died")
        return super().write(work)

    def apply(self, entry: Entry) -> None:
        """As a fold, it sees each event before that is committed."""
        if self.fuse is not None:
            self.fuse -= 1


class CallbackMachine(RuleBasedStateMachine):
    bind: ClassVar[Callable[[Controller], object]]
    budgets: ClassVar[st.SearchStrategy[Decimal]]
    user_invariants: ClassVar[list[Callback]]
    max_steps: ClassVar[int]

    @initialize(data=st.data(), on_escalate=st.sampled_from(["ask", "continue", "stop"]))
    def create(self, data: st.DataObject, on_escalate: OnEscalate) -> None:
        self.cap, self.spent, self.on_escalate = data.draw(self.budgets, label="budget"), ZERO, on_escalate
        self.holds: dict[int | None, Decimal] = {}
        self.faults: list[BaseException] = []
        self.state, self.checked = State.IDLE, 0
        self.clock, self.journal = ManualClock(), _Journal(None)
        self.store = Store(self.journal)
        self._start_process()

    @rule(move=st.sampled_from(["advance", "start", "complete"]), times=st.integers(1, 8))
    def move(self, move: str, times: int) -> None:
        for _ in range(times):
            with contextlib.suppress(IllegalTransition):  # ours; a callback's goes to on_error
                getattr(self.controller, move)()

    @rule()
    def drive(self) -> None:
        self.controller.run()

    @rule()
    def pause(self) -> None:
        self.controller.pause()

    @precondition(lambda self: self.controller.result.steps)
    @rule()
    def cancel(self) -> None:
        self.controller.cancel()

    @precondition(lambda self: self.controller.result.question)
    @rule(approved=st.booleans())
    def answer(self, approved: bool) -> None:
        if approved:
            self.controller.approve()
        else:
            self.controller.deny()

    @precondition(lambda self: not self.controller.state.terminal)
    @rule(after_events=st.integers(3, 120))
    def crash_and_resume(self, after_events: int) -> None:
        self.journal.fuse = after_events
        self.controller.run()
        self.journal.fuse = None
        self._start_process()
        self.controller.resume()

    @invariant()
    def nothing_has_gone_wrong(self) -> None:
        for entry in self.store.events(_RUN, after=self.checked):
            self.checked = entry.seq
            self._check(entry.event)
        self._check_invariants()
        if self.faults:
            raise self.faults[0]

    def _start_process(self) -> None:
        self.controller = controller = Controller(
            self.cap,
            on_escalate=self.on_escalate,
            max_steps=self.max_steps,
            clock=self.clock,
            home=self.store,
            run_id=_RUN,
            parent=None,
        )
        controller.attach("fuse", self.journal)

        async def bound_it(entry: Entry) -> None:
            if entry.seq == _EVENTS * math.ceil(self.max_steps / 20):
                controller.cancel()

        controller.on_event(bound_it)
        if self.user_invariants:
            controller.on_phase_change(self._check_invariants)
        controller.on_error(self._failed)
        self.bound = type(self).bind(controller)

    def _check_invariants(self) -> None:
        for given in () if self.journal.down else self.user_invariants:
            try:
                held = given.call_sync(self.controller, self.bound)
            except Exception as error:
                self.faults.append(error)
            else:
                name = getattr(given.function, "__name__", "")
                self._expect(held is None or bool(held), f"the invariant {name} does not hold")

    def _failed(self, state: State, error: BaseException) -> None:
        if not self.journal.down:
            self.faults.append(error)

    def _check(self, event: ev.Event) -> None:
        match event:
            case ev.Moved():
                self._expect(event.to in TABLE[self.state], f"{self.state} to {event.to} is not in the table")
                self.state = event.to
            case ev.Held():
                self.holds[event.hold] = event.amount.cost
            case ev.Spent():
                cost, held = event.amount.cost, self.holds.pop(event.hold, None)
                self.spent = MONEY.add(self.spent, cost)
                how = "without a hold" if held is None else f"on a hold of {show_dollars(held)}"
                self._expect(cost <= (held or 0), f"{show_dollars(cost)} was spent {how}, in {self.state}")
                self._expect(self.spent <= self.cap, f"the cap of {show_dollars(self.cap)} was passed")

    def _expect(self, holds: bool, otherwise: str) -> None:
        if not holds:
            self.faults.append(AssertionError(otherwise))
