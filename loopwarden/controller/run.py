"""One run: its callbacks, and the rules for each of its moves."""

from __future__ import annotations

import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from loopwarden.amounts import show_seconds
from loopwarden.concurrency import Callback
from loopwarden.controller.calling.fallbacks import Fallbacks
from loopwarden.controller.calling.throttle import Throttle
from loopwarden.controller.interrupts import Interrupt, NotStarted, Stop, Wait
from loopwarden.controller.listeners import Listeners
from loopwarden.controller.money.accounting import Accounts
from loopwarden.controller.notifier import Notifier
from loopwarden.controller.recorder import Recorder
from loopwarden.controller.replaying.identity import CycleMemory
from loopwarden.controller.replaying.return_types import is_untyped
from loopwarden.controller.replaying.scope import CURRENT, Scope
from loopwarden.controller.replaying.surroundings import package_of
from loopwarden.fsm import PHASES, State
from loopwarden.journal import Question, Reason, Store
from loopwarden.journal import events as ev
from loopwarden.models.base import Model

_ENDING = frozenset(state for state in State if state.terminal or state is State.DRAIN)


@dataclass(frozen=True, slots=True)
class Handler:
    callback: Callback
    reentrant: bool
    number: int
    """Its place among its phase's callbacks."""
    ours: bool


@dataclass(frozen=True, slots=True)
class CallOptions:
    """How the run makes its calls. Unlike its policy, these are not stored, so a resume can change them."""

    model_retries: int
    tool_timeout: float | None
    models: dict[str, Model]
    wait_out: float = 0.0
    wait_out_failures: float = 0.0
    """The same for a failing callback. It has no default, since the failure may be a bug."""
    fallbacks: Fallbacks = field(default_factory=Fallbacks)


class Run:
    def __init__(self, recorder: Recorder, started: ev.Started, options: CallOptions) -> None:
        self.recorder, self.started, self.options = recorder, started, options
        self.parent: Run | None = None
        self.accounts = Accounts(recorder)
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
        self.needs_types = False
        """Its results have been read from the store, and are still JSON data."""
        self.cycle_memory = CycleMemory()
        self.scratch_store: Store | None = None
        """Where this cycle's children are kept, if neither they nor we have a home."""
        self.returned: dict[str, Any] = {}
        """What the tools that callbacks ran in this cycle returned, by key, while this process lasts."""
        self.unusable: list[str] = []
        """The keys of this cycle's replies that ended in an OutputError, and of its children that failed."""
        self.unheard: list[str] = []
        """What people have said to a run with no store, until it is recorded."""
        self.relays: set[Future[None]] = set()
        """The requests of the user's own clients. A stream is read to its end, even if they leave it."""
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
        return self.fold.state in _ENDING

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
        if self.throttle and not self.parent:
            return (self.throttle,)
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

    @property
    def has_worked(self) -> bool:
        return self.fold.worked or self.fold.step > 1

    def halt(self, reason: Reason, detail: str) -> Interrupt:
        """For a failure that no retry has cured. A saved run that has been working parks, to be mended.

        A child whose request is refused ends all the same, since its parent can go on without it.
        """
        lost = self.parent is not None and reason is Reason.PROVIDER_REFUSED
        parks = self.recorder.store is not None and self.has_worked and not lost
        return Wait(reason, detail) if parks else Stop(Reason.ERROR, detail)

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

    def hook_scope(self, hook: Callback) -> AbstractContextManager[object]:
        """For an opening or closing callback. What the user's own starts is under the run's caps."""
        if is_ours(hook.function):
            return nullcontext()
        number = [*self.on_open, *self.on_close].index(hook)
        return Scope(self.context, f"{self.fold.step} {self.state} hook {number}", hook.function)

    def begin(self, handler: Handler) -> Scope:
        self.accounts.in_use = False
        if not handler.reentrant:
            self.recorder.record(ev.Began())
        name = f"{self.fold.step} {self.state} {handler.number}"
        self._callback_scope = Scope(self.context, name, None if handler.ours else handler.callback.function)
        return self._callback_scope

    @asynccontextmanager
    async def part(self, name: str, function: Callable[..., Any]) -> AsyncIterator[None]:
        outer = self._callback_scope
        self._callback_scope = scope = Scope(self.context, f"{self.scope.name} {name}", function)
        try:
            with scope:
                yield
        except Exception:
            await scope.finish_calls()
            raise
        finally:
            self._callback_scope = outer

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
            if (
                new_step
                and self.recorder.machine.can(phase)
                and (due := self._out_of_steps() or self._sleep())
            ):
                raise due
            self.recorder.move(phase, new_step=new_step)
            self._unrecorded, self._phase_scope, self.accounts.in_use = None, None, False
            if new_step:
                self.returned, self.unusable, self.scratch_store = {}, [], None
                self.cycle_memory.clear()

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
                untyped = (
                    value is not None
                    and bool(self.recorder.store)
                    and is_untyped(value, handler.callback.function)
                )
                self.recorder.record(ev.Finished(phase, value, untyped))

    def fail(self, phase: State, error: BaseException) -> str:
        trace, unusable = "".join(traceback.format_exception(error)), tuple(self.unusable)
        self.unusable.clear()
        summary = self.recorder.record(
            ev.Failed(phase, f"{type(error).__name__}: {error}", trace, unusable)
        ).error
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

    def _sleep(self) -> Wait | None:
        """What is left of the sleep that this cycle asked for, unless the run comes from that wait."""
        fold = self.fold
        if not fold.sleep_until or (fold.waiting and fold.waiting.reason is Reason.SLEEPING):
            return None
        left = fold.sleep_until - self.recorder.clock.now()
        return Wait(Reason.SLEEPING, f"for {show_seconds(left)}", left) if left > 0 else None

    def _record_finish(self) -> None:
        if self._unrecorded:
            self.recorder.record(ev.Finished(self._unrecorded))
            self._unrecorded = None


def is_ours(function: object) -> bool:
    """Whether it is part of loopwarden, as an agent's phases are."""
    return package_of(function) == "loopwarden"


def _verdict(value: Any) -> ev.Evaluation | None:
    if isinstance(value, str):
        return ev.Evaluation(False, value)
    if type(value).__name__ in ("bool", "bool_"):  # NumPy has its own
        return ev.Evaluation(bool(value))
    return value if isinstance(value, ev.Evaluation) else None
