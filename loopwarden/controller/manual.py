"""Moves that the user makes one at a time. Callbacks run in the caller's thread."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Coroutine
from decimal import Decimal
from typing import Any

from loopwarden.concurrency import Callback
from loopwarden.controller.engine import Engine
from loopwarden.controller.interrupts import Interrupt, Stop, Wait
from loopwarden.controller.nesting import family
from loopwarden.errors import UsageError
from loopwarden.fsm import NEXT, PHASES, IllegalTransition, State
from loopwarden.journal import Reason
from loopwarden.journal import events as ev


class Manual(Engine):
    def start(self) -> None:
        run = self._run
        self._check(PHASES[0])
        run.open()
        waiting = self._fold.waiting
        if waiting and waiting.question and waiting.question.reason is Reason.ESCALATION:
            self.answer(approved=True)
        run.accounts.refresh_shared()
        run.accounts.notice_crossings()
        if due := run.accounts.due():
            self.interrupt(due)
        else:
            self._enter(lambda: PHASES[0])

    def advance(self) -> None:
        self._check(self._following())
        if self._following() is PHASES[0] and (due := self._run.accounts.due()):
            self.interrupt(due)
        else:
            self._enter(self._following)

    def complete(self) -> None:
        self._check(State.COMPLETE)
        _to_the_end(self._close())
        self._publish()

    def act_on_spend(self) -> None:
        if self._fold.policy.shared_budget:
            self._recorder.flush()  # the commit tells how the shared budget stands
        with self._run.lock:
            due = self._run.accounts.due()
            if isinstance(due, Wait):
                self._cool(due)
        if isinstance(due, Stop):
            self.interrupt(due)
        else:
            self._publish()

    def interrupt(self, interrupt: Interrupt) -> None:
        self._run.open()
        if isinstance(interrupt, Stop) and self._run.drain(interrupt):
            self._recorder.outbox.flush_now()
            _to_the_end(self._close())
        elif isinstance(interrupt, Wait):
            self._cool(interrupt)
        self._publish()
        if family.parent_is_calling(self._run) and family.is_about_a_parents_cap(self._run, interrupt):
            raise interrupt

    def answer(self, *, approved: bool, budget: Decimal | None = None) -> None:
        store, waiting, run_id = self._recorder.store, self._fold.waiting, self._fold.run_id
        if not waiting or not waiting.question:
            raise UsageError(f"run {run_id} has no open question")
        given = ev.Answered(waiting.question.key, approved, budget)
        if store and not self._run.parent:  # it knows whether someone else has answered first
            earlier = store.run(run_id).answer
            given = earlier or store.answer(run_id, approved=approved, budget=budget).answer or given
        if stop := self._run.answer(given):
            self.interrupt(stop)
        else:
            self._publish(release=True)

    async def _invoke(self, callback: Callback, late: Callable[[Any], None] | None = None) -> Any:
        return callback.call_sync(self._run.context)

    async def _commit(self) -> None:
        self._recorder.flush()

    async def _ready_for(self, phase: State) -> bool:
        self._publish()
        return self._run.state is phase

    def _failed(self, error: Exception, summary: str) -> None:
        if not self._run.on_error:  # nobody else would hear of it
            raise error

    def _following(self) -> State:
        """The next phase. Outside the phases it gives a move that the table refuses."""
        return NEXT[self._run.state if self._run.state in PHASES else PHASES[0]]

    def _check(self, target: State) -> None:
        if self._run.driven:
            raise UsageError("the run is being driven, so it cannot be moved by hand")
        if not self._recorder.machine.can(target):
            raise IllegalTransition(self._run.state, target)

    def _cool(self, wait: Wait) -> None:
        """Enter Cooldown, or change its reason, unless that would hide an open question."""
        with self._run.lock:
            waiting = self._fold.waiting
            if not self._run.ending and not (waiting and waiting.question):
                self._run.cool(wait)

    def _enter(self, choose: Callable[[], State]) -> None:
        try:
            with self._run.lock:  # choosing inside the lock lets racing threads each make one move
                self._run.enter(phase := choose())
                handlers = self._run.unfinished(phase)
            if self._run.about_to_plan:
                self._run.hear()
            _to_the_end(self._run_callbacks(phase, handlers))
        except Interrupt as raised:
            self.interrupt(raised)
        finally:
            self._publish()

    def _publish(self, *, release: bool = False) -> None:
        """Commit, and tell the listeners. A run that needs a person or has ended releases its lease."""
        waiting = self._fold.waiting
        idle = self._run.state.terminal or (waiting is not None and waiting.until is None)
        self._recorder.flush(release=release or idle)
        self._recorder.outbox.flush_now()
        if (notifier := self._run.notifier) and not self._run.parent:
            if not idle:
                notifier.told = None
            elif notifier.should_tell(result := self._fold.result()):
                notifier.send(result)


def _to_the_end(work: Coroutine[Any, Any, None]) -> None:
    """Nothing that `Manual` awaits ever suspends, so its coroutines need no event loop."""
    with contextlib.suppress(StopIteration):
        work.send(None)
