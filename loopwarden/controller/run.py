"""One run: its callbacks, and the rules for each of its moves."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from loopwarden.amounts import show_seconds
from loopwarden.concurrency import Callback
from loopwarden.controller.accounting import Accounts
from loopwarden.controller.annotations import restored
from loopwarden.controller.fallbacks import Fallbacks
from loopwarden.controller.interrupts import Interrupt, NotStarted, Stop, Wait
from loopwarden.controller.listeners import Listeners
from loopwarden.controller.notifier import Notifier
from loopwarden.controller.recorder import Recorder
from loopwarden.controller.scope import CURRENT, Scope
from loopwarden.controller.throttle import Throttle
from loopwarden.fsm import PHASES, State
from loopwarden.journal import Question, Reason
from loopwarden.journal import events as ev
from loopwarden.journal.state import CARRIED
from loopwarden.models.base import Model


@dataclass(frozen=True, slots=True)
class Handler:
    callback: Callback
    reentrant: bool
    number: int
    """Its place among its phase's callbacks."""


@dataclass(frozen=True, slots=True)
class CallOptions:
    """How the run makes its calls. Unlike its policy, these are not stored, so a resume can change them."""

    model_retries: int
    tool_timeout: float | None
    models: dict[str, Model]
    wait_out: float = 0.0
    fallbacks: Fallbacks = field(default_factory=Fallbacks)


class Run:
    def __init__(
        self, recorder: Recorder, started: ev.Started, options: CallOptions, parent: Run | None
    ) -> None:
        self.recorder, self.started, self.options, self.parent = recorder, started, options, parent
        self.accounts: Accounts = Accounts(recorder, parent.accounts if parent else None)
        self.fold = recorder.fold
        self.lock = recorder.lock
        self.handlers: dict[State, list[Handler]] = {phase: [] for phase in PHASES}
        self.on_open: list[Callback] = []
        self.on_close: list[Callback] = []
        self.on_error = Listeners(2)
        self.signal: Callable[[Interrupt], None] | None = None
        """While the run is driven, how to interrupt its driver from any thread."""
        self.signalled: Interrupt | None = None
        """A pause or a stop that was asked for. It is kept here, so that a failed move cannot lose it."""
        self.gave_up = False
        """After that pause or stop, the driver waits for the work in flight no longer."""
        self.throttle: Throttle | None = None
        """Its own limit on model calls in flight, if it names one or has no parent."""
        self.straggler: Callable[[], bool] | None = None
        """Set when a blocking callback could not be stopped. It says whether that callback has finished."""
        self.stop: Stop | None = None
        """What drained the run, if that was in this process."""
        self.notifier: Notifier | None = None
        self.context: Any = None
        self.resuming = False
        """Whether the run is in the store already, so that its start need not be recorded."""
        self.scheduled = False
        """Whether a scheduler drives the run. It then parks for a long wait, in place of sleeping."""
        self.declared_done = False
        self.returned: dict[str, Any] = {}
        """What the tools that callbacks ran in this cycle returned, by key, while this process lasts."""
        self.unheard: list[str] = []
        """What people have said to a run with no store, until it is recorded."""
        self._callback_scope: Scope | None = None
        self._phase_scope: Scope | None = None
        self._unrecorded: State | None = None

    @property
    def state(self) -> State:
        return self.fold.state

    @property
    def driven(self) -> bool:
        return self.signal is not None

    @property
    def ending(self) -> bool:
        """In Drain, Exit or Complete."""
        return self.state is State.DRAIN or self.state.terminal

    @property
    def interrupted(self) -> bool:
        """A pause or a stop has been asked for, of this run or of a parent."""
        return self.signalled is not None or (self.parent is not None and self.parent.interrupted)

    @property
    def cut(self) -> bool:
        """The work in flight is being cancelled, by this run's driver or a parent's."""
        return self.gave_up or (self.parent is not None and self.parent.cut)

    @property
    def throttles(self) -> tuple[Throttle, ...]:
        """The limits that its model calls are under, the nearest first."""
        above = self.parent.throttles if self.parent else ()
        with self.lock:
            self.throttle = self.throttle or (None if above else Throttle())
            return (self.throttle, *above) if self.throttle else above

    @property
    def scope(self) -> Scope:
        """The caller's scope. A thread that a callback started has none, and gets that callback's."""
        if (scope := CURRENT.get()) and scope.context is self.context and (scope.open or scope.failed):
            return scope
        if (scope := self._callback_scope) and scope.open:
            return scope
        with self.lock:
            self._phase_scope = self._phase_scope or Scope(self.context, f"{self.fold.step} {self.state}")
            return self._phase_scope

    def open(self) -> None:
        """Record the start, the first time that anything happens."""
        with self.lock:
            if not self.recorder.seq:
                self.recorder.record(self.started)
                self.accounts.load()

    def restore_types(self) -> None:
        """Results that were read from the store get back the types that their callbacks name."""
        fold = self.fold
        for phase, handlers in self.handlers.items():
            values = fold.results.get(phase, [])
            for handler in handlers[: len(values)]:
                values[handler.number] = restored(values[handler.number], handler.callback.function)
            if phase in CARRIED and (number := fold.returned_by.get(phase, 0)) < len(handlers):
                value = getattr(fold, CARRIED[phase])
                setattr(fold, CARRIED[phase], restored(value, handlers[number].callback.function))

    def check_going(self) -> None:
        """Refuse new work to a callback that has outlived its run's stop or pause, or its parent's."""
        stopping, waiting = self.fold.stopping, self.fold.waiting
        if stopping or self.state is State.COMPLETE:
            raise Stop(stopping.reason if stopping else Reason.COMPLETED, "the run has ended")
        if waiting and waiting.until is None:
            raise Wait(waiting.reason, waiting.detail, question=waiting.question)
        if self.interrupted:
            raise self.scope.interrupted_by(NotStarted())

    def ask(self, question: Question) -> bool:
        if question.key not in self.fold.answers:
            raise Wait.asking(question)
        return self.fold.answers[question.key]

    def hear(self) -> None:
        """Take what people have said into the record. It reads the store, so it blocks."""
        store, guidance = self.recorder.store, self.fold.guidance
        stored = store.inbox.waiting(self.fold.run_id, after=len(guidance)) if store else []
        with self.lock:
            for said in stored:
                if said.number > len(guidance):  # or another thread was quicker
                    self.recorder.record(said)
            while self.unheard:
                self.recorder.record(ev.Said(self.unheard.pop(0), len(guidance) + 1))

    @property
    def about_to_plan(self) -> bool:
        """Whether no callback of this cycle has finished. New messages are taken in only then."""
        fold = self.fold
        return fold.state is State.PLANNING and not (fold.passed or fold.results)

    def count_tool_call(self) -> None:
        self.open()
        self.check_going()
        self.accounts.count_tool_call()

    async def commit(self) -> None:
        for each in reversed(self.accounts.family):  # a parent's limits count our calls too
            await each.recorder.commit()

    def begin(self, handler: Handler) -> Scope:
        self.accounts.in_use = False
        if not handler.reentrant:
            self.recorder.record(ev.Began())
        self._callback_scope = Scope(self.context, f"{self.fold.step} {self.state} {handler.number}")
        return self._callback_scope

    def unfinished(self, phase: State) -> list[Handler]:
        """The phase's callbacks that have not finished in this cycle."""
        if phase in self.fold.passed:
            return []
        return self.handlers[phase][len(self.fold.results.get(phase, ())) :]

    def enter(self, phase: State) -> None:
        """Move on to a phase. Planning starts a new step, unless a wait cut the last one short."""
        with self.lock:
            fold = self.fold
            new_step = phase is State.PLANNING and (
                fold.state is State.IMPROVING
                or not fold.step
                or (State.EVALUATING in fold.passed and not self.unfinished(State.IMPROVING))
            )
            if new_step and self.recorder.machine.can(phase) and (stop := self._out_of_steps()):
                raise stop
            self.recorder.move(phase, new_step=new_step)
            self._unrecorded, self._phase_scope, self.accounts.in_use = None, None, False
            if new_step:
                self.returned.clear()

    def finish(self, phase: State, handler: Handler, value: Any) -> None:
        with self.lock:
            if self.declared_done:
                value, self.declared_done = True, False
            if phase is State.EVALUATING and (verdict := _verdict(value)):
                if not verdict.done or self.fold.evaluation is None:  # every evaluator must pass
                    self.recorder.record(verdict)
                value = None
            if value is None and handler.reentrant and self.driven and handler is self.handlers[phase][-1]:
                self._unrecorded = phase  # the move to the next phase shows that it finished
            else:
                self.recorder.record(ev.Finished(phase, value))

    def fail(self, phase: State, error: BaseException) -> str:
        failed = ev.Failed(
            phase, f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error))
        )
        summary = self.recorder.record(failed).error
        self.recorder.outbox.post(self.on_error, phase, error)
        return summary

    def cool(self, wait: Wait) -> None:
        with self.lock:
            self._record_finish()
            until = None if wait.seconds is None else self.recorder.clock.now() + wait.seconds
            self.recorder.record(ev.Waiting(wait.reason, wait.detail, until, wait.question))
            if self.state is not State.COOLDOWN:
                self.recorder.move(State.COOLDOWN, wait.reason)

    def wait_left(self) -> float:
        """Seconds until a timed wait ends: never more than its length, even if the clock has gone back."""
        waiting, now = self.fold.waiting, max(self.recorder.clock.now(), self.fold.waiting_since)
        return max(0.0, waiting.until - now) if waiting and waiting.until else 0.0

    def drain(self, stop: Stop) -> bool:
        """Enter Drain, unless the run is there or past it."""
        with self.lock:
            if not self.recorder.machine.can(State.DRAIN):
                return False
            self._record_finish()
            self.stop = stop
            self.recorder.record(ev.Stopping(stop.reason, stop.detail))
            self.recorder.move(State.DRAIN, stop.reason)
            return True

    def end(self) -> None:
        """To Exit from Drain, and otherwise to Complete."""
        with self.lock:
            stopping = self.fold.stopping
            last = (State.EXIT, stopping.reason) if stopping else (State.COMPLETE, Reason.COMPLETED)
            self.recorder.move(*last)
            self.recorder.record(ev.Ended(self.fold.result().content))

    def answer(self, answer: ev.Answered) -> Stop | None:
        """Act on a person's answer. Returns the stop that a denied escalation calls for."""
        with self.lock:
            question, link = self.fold.waiting and self.fold.waiting.question, self.accounts.link
            if not question or question.key != answer.key:
                return None
            if (
                not answer.approved
                and (shared := self.accounts.shared)
                and question.superseded_by(shared.cap)
            ):
                return None
            if answer.budget and link and link.is_the_budget:
                link.set_cap(answer.budget)
            self.recorder.record(answer)
        self.accounts.notice_crossings()
        ours = question.run_id in (None, self.fold.run_id)  # and not a sub-agent's, passed up to us
        if question.reason is Reason.ESCALATION and ours and not answer.approved:
            return Stop(Reason.DENIED, "a person declined to spend more of the budget")
        return None

    def out_of_time(self) -> Stop:
        limit = show_seconds(self.fold.policy.timeout or 0)
        return Stop(Reason.TIMEOUT, f"the time limit of {limit} has passed")

    def _out_of_steps(self) -> Stop | None:
        fold, policy = self.fold, self.fold.policy
        if policy.max_steps and fold.step >= policy.max_steps:
            used = f"all {policy.max_steps:,} steps are" if policy.max_steps > 1 else "its one step is"
            return Stop(Reason.MAX_STEPS, f"{used} used")
        return self.out_of_time() if policy.timeout and fold.elapsed >= policy.timeout else None

    def _record_finish(self) -> None:
        if self._unrecorded:
            self.recorder.record(ev.Finished(self._unrecorded))
            self._unrecorded = None


def _verdict(value: Any) -> ev.Evaluation | None:
    if isinstance(value, str):
        return ev.Evaluation(False, value)
    if type(value).__name__ in ("bool", "bool_"):  # NumPy has its own
        return ev.Evaluation(bool(value))
    return value if isinstance(value, ev.Evaluation) else None
