"""Binds callbacks to the states, and moves through them by hand or by itself."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from loopwarden.amounts import Amount, count, dollars, finite, limit, seconds
from loopwarden.budget import BudgetAction, BudgetEnforcer, Spend, Thresholds, Unit
from loopwarden.clock import Clock, SystemClock
from loopwarden.concurrency import Callback, offload, run_sync
from loopwarden.controller.calling.fallbacks import Fallback
from loopwarden.controller.context import Context
from loopwarden.controller.driver import Driver, Slice
from loopwarden.controller.interrupts import REQUESTS, Interrupt, Stop, Wait
from loopwarden.controller.manual import Manual
from loopwarden.controller.money.enforcer_link import EnforcerLink
from loopwarden.controller.nesting import family
from loopwarden.controller.nesting.children import run_controller
from loopwarden.controller.nesting.parent_lookup import Parent, parent_of
from loopwarden.controller.recorder import Recorder
from loopwarden.controller.resuming import prepare_continuation
from loopwarden.controller.run import CallOptions, Handler, Run, is_ours
from loopwarden.controller.unattended import configure
from loopwarden.errors import RunBusy, StoreError, UsageError
from loopwarden.fsm import Move, State
from loopwarden.journal import Fold, Home, Policy, Reason, Result, RunSpec, Store, open_store
from loopwarden.journal import events as ev
from loopwarden.journal.inbox import check_said
from loopwarden.journal.ledger import check_raise
from loopwarden.journal.names import is_name, new_run_id
from loopwarden.journal.values import OnEscalate
from loopwarden.models.base import Model
from loopwarden.models.pricing.prices import Price
from loopwarden.settings import Settings

if TYPE_CHECKING:
    import httpx2

    from loopwarden.gateway.client.transports import Clients

# Each is given as many of its arguments as it asks for.
_Bare = Callable[[], object]
_OfState = Callable[[State], object] | _Bare
F = TypeVar("F", bound=Callable[[Context], object] | _Bare)
OnMove = TypeVar("OnMove", bound=Callable[[State, State], object] | _OfState)
OnError = TypeVar("OnError", bound=Callable[[State, Exception], object] | _OfState)
OnEvent = TypeVar("OnEvent", bound=Callable[[ev.Entry], object] | _Bare)
Duration = Amount | timedelta


class Controller:
    """One run of your own callbacks, under a budget. docs/controller.md describes the arguments."""

    def __init__(
        self,
        budget: Amount | BudgetEnforcer | None = 0,
        *,
        home: Home | None = None,
        run_id: str | None = None,
        goal: str = "",
        on_escalate: OnEscalate = "ask",
        shared_budget: str | None = None,
        cooldown: Duration = 2,
        max_errors: Amount = 3,
        max_steps: Amount | None = None,
        max_tokens: Amount | None = None,
        max_tool_calls: Amount | None = None,
        timeout: Duration | None = None,
        parent: Parent = ...,
        clock: Clock | None = None,
        metadata: Mapping[str, Any] | None = None,
        budget_unit: Unit | str = Unit.USD,
        thresholds: Thresholds | None = None,
        models: Iterable[Model] = (),
        model_retries: int = 5,
        tool_timeout: Duration = 30,
        wait_out: Duration | None = None,
        fallback: Fallback = (),
        notify: str | Sequence[str] = (),
        notify_command: str | None = None,
        max_concurrency: int | None = None,
    ) -> None:
        given = budget if isinstance(budget, BudgetEnforcer) else None
        if given and (thresholds or budget_unit != Unit.USD):
            raise UsageError(
                "a BudgetEnforcer has its own unit and thresholds; give them to it, not to the Controller"
            )
        terms = given or BudgetEnforcer(budget, unit=budget_unit, thresholds=thresholds)  # type: ignore[arg-type]
        if on_escalate not in get_args(OnEscalate):
            raise UsageError(f"on_escalate is ask, continue or stop, not {on_escalate!r}")
        self._parent, self._has_own_id = parent, run_id is not None
        parent = parent_of(parent, self)
        if shared_budget and not (home or parent):
            raise UsageError("a shared budget is kept in a store, so the Controller needs a home")
        policy = Policy(
            cap=terms.cap,
            unit=terms.unit,
            thresholds=terms.thresholds,
            on_escalate=on_escalate,
            shared_budget=shared_budget,
            cooldown=seconds(cooldown, "cooldown"),
            max_errors=finite(limit(count)(max_errors, "max_errors")),
            max_steps=finite(limit(count)(max_steps, "max_steps")),
            max_tokens=finite(limit(count)(max_tokens, "max_tokens")),
            max_tool_calls=finite(limit(count)(max_tool_calls, "max_tool_calls")),
            timeout=finite(limit(seconds)(timeout, "timeout")),
        )
        run_id = new_run_id(run_id)
        store = open_store(home) if home else None
        if store and shared_budget and not parent:
            store.budgets.get(shared_budget)
        options = CallOptions(
            count(model_retries, "model_retries"),
            finite(limit(seconds)(tool_timeout, "tool_timeout")),
            {model.name: model for model in models},
        )
        self._recorder = Recorder(run_id, store, clock or SystemClock())
        self._run = Run(self._recorder, ev.Started(goal, policy, None, dict(metadata or {})), options)
        if parent:
            family.adopt(self._run, parent._run)
        self._around: list[Callable[[], AbstractAsyncContextManager[object]]] = []
        self._manual = Manual(self._run)
        self.context = self._run.context = Context(self._run)
        self._recorder.on_request = self._requested
        if given:
            self._run.accounts.link = EnforcerLink(given, self._recorder, ours=False)
        night = {"wait_out": wait_out, "notify": notify, "notify_command": notify_command}
        if parent or fallback or max_concurrency is not None or any(night.values()):
            calls = {"model_retries": model_retries, "max_concurrency": max_concurrency}
            self.apply_settings(Settings().updated(night | calls), fallback=fallback)

    def apply_settings(
        self,
        settings: Settings,
        *,
        fallback: Fallback = (),
        in_workspace: bool = False,
        folder: str | None = None,
    ) -> None:
        """Retry, wait out, fall back and notify as these settings say. Call it before the run is driven.

        `fallback` replaces the settings' own, and may hold models. The notify command runs in `folder`.
        """
        configure(self._run, settings, fallback, in_workspace, folder)

    @property
    def budget(self) -> BudgetEnforcer:
        """The enforcer that was given, or else one that shows the run's own budget and can change it."""
        run = self._run
        with run.lock:
            if run.accounts.link is None:
                run.accounts.link = EnforcerLink.for_own_budget(self._recorder, run.started.policy)
            return run.accounts.link.enforcer

    @property
    def stopped_by_parent(self) -> Stop | None:
        """The stop that ended the run, if that was at a parent's cap."""
        return family.stopped_by_parent(self._run)

    @property
    def run_id(self) -> str:
        """The id under which the journal keeps the run."""
        return self._recorder.run_id

    @property
    def state(self) -> State:
        """The state that the run is in now."""
        return self._recorder.machine.state

    @property
    def history(self) -> list[Move]:
        """The latest moves. The journal has them all."""
        return self._recorder.machine.history

    @property
    def result(self) -> Result:
        """The run as it stands, also before it has ended."""
        return self._run.fold.result()

    # Callbacks. Each takes the Context or nothing, and each of these methods is also a decorator.

    def on_enter_plan(self, callback: F) -> F:
        """Add a Planning callback. What it returns becomes `ctx.plan`."""
        return self.on_enter(State.PLANNING, callback)

    def on_enter_execute(self, callback: F) -> F:
        """Add an Executing callback. What it returns becomes `ctx.outcome`.

        If a crash or a pause interrupts it, a person is asked before it runs again.
        """
        return self.on_enter(State.EXECUTING, callback)

    def on_enter_evaluate(self, callback: F) -> F:
        """Add an Evaluating callback. What it returns becomes `ctx.assessment`.

        True completes the run. Any other value, such as feedback or a score, leads on to Improving.
        """
        return self.on_enter(State.EVALUATING, callback)

    def on_enter_improve(self, callback: F) -> F:
        """Add an Improving callback. What it returns becomes `ctx.improvement`, also in later cycles."""
        return self.on_enter(State.IMPROVING, callback)

    def on_enter(self, phase: State, callback: F, *, reentrant: bool = False) -> F:
        """Add a callback to a phase. After a crash, a `reentrant` one starts again with no question."""
        if phase not in self._run.handlers:
            raise UsageError(f"{phase} is not one of the four phases; watch it with on_phase_change")
        handlers = self._run.handlers[phase]
        handlers.append(Handler(Callback(callback, 1), reentrant, len(handlers), is_ours(callback)))
        return callback

    def on_open(self, callback: F) -> F:
        """Called when a driver has taken the run, new or resumed, before any phase."""
        self._run.on_open.append(Callback(callback, 1))
        return callback

    def on_close(self, callback: F) -> F:
        """Called as the driver leaves: in Drain, in Cooldown when parking, or just before Complete."""
        self._run.on_close.append(Callback(callback, 1))
        return callback

    def around(self, factory: Callable[[], AbstractAsyncContextManager[object]]) -> None:
        """Keep this open whenever the run is driven. An error on entry comes before any record or spend."""
        self._around.append(factory)

    # Listeners. They are told in order, and one that raises is logged and changes nothing.

    def on_phase_change(self, listener: OnMove) -> OnMove:
        """`listener(source, target)` after every move."""
        self._recorder.on_move.add(listener)
        return listener

    def on_error(self, listener: OnError) -> OnError:
        """`listener(state, exception)` when a callback fails."""
        self._run.on_error.add(listener)
        return listener

    def on_event(self, listener: OnEvent) -> OnEvent:
        """`listener(entry)` for every event of the journal."""
        self._recorder.on_event.add(listener)
        return listener

    def attach(self, name: str, fold: Fold) -> None:
        """Keep a dataclass of your own up to date with the run's events, also across restarts."""
        if name in self._recorder.folds or self._recorder.seq:
            raise UsageError(f"attach the fold {name!r} once, before the run starts")
        self._recorder.folds[name] = fold

    # A client of your own.

    def http_client(self, price: Price | tuple[Amount, Amount] | None = None) -> httpx2.Client:
        """An HTTP client for the `openai` or `anthropic` package, whose calls are under this run's caps.

        Make it once, and use it in the callbacks. `price` is dollars per million tokens in and out, in place
        of the listed one.
        """
        return self._clients.blocking(price)

    def async_http_client(self, price: Price | tuple[Amount, Amount] | None = None) -> httpx2.AsyncClient:
        """`http_client`, for `AsyncOpenAI`, `AsyncAnthropic` and the libraries that are built on them."""
        return self._clients.asynchronous(price)

    @cached_property
    def _clients(self) -> Clients:
        from loopwarden.gateway.client.transports import Clients

        clients = Clients(self._run)
        self.around(clients.calls.connected)
        return clients

    # By hand. Each returns the state that the run is then in.

    def start(self) -> State:
        """Go to Planning. From Cooldown this counts as approval of an escalation."""
        self._manual.start()
        return self.state

    def advance(self) -> State:
        """Go to the next phase of the cycle."""
        self._manual.advance()
        return self.state

    def complete(self) -> State:
        """Go from Evaluating to Complete. In a driven run, the move comes when the callback returns."""
        if self._run.driven and self.state is State.EVALUATING:
            self._run.declared_done = True
        else:
            self._manual.complete()
        return self.state

    # By hand or while driven, from any thread.

    def record_spend(self, amount: Amount | Spend) -> BudgetAction:
        """Record spend and act on the threshold that it crosses."""
        return self.context.spend(amount)

    def cancel(self, detail: str = "cancelled on request") -> State:
        """End the run through Drain. Harmless once it has ended."""
        return self.interrupt(Stop(Reason.CANCELLED, detail))

    def pause(self, detail: str = "paused on request") -> State:
        """Park the run in Cooldown, so that it can be resumed."""
        return self.interrupt(Wait(Reason.PAUSED, detail))

    def say(self, text: str) -> None:
        """Leave words for the run. Its callbacks find them in `ctx.said` from the next Planning."""
        recorder, text = self._recorder, check_said(text)
        if recorder.store is None and self.state.terminal:
            raise UsageError(f"run {self.run_id} has ended")
        if recorder.store is None:
            self._run.unheard.append(text)
        elif recorder.seq:
            recorder.flush()  # so that the run is in the store
            recorder.store.say(self.run_id, text)
        else:
            raise UsageError(
                "the run has not started, so it cannot be told anything; put the words in its goal"
            )

    def approve(self, budget: Amount | None = None) -> None:
        """Say yes to the parked run's question, and optionally raise its cap to a new total."""
        cap = None if budget is None else dollars(budget, "the budget")
        if cap is not None and self._recorder.store is None:
            check_raise(cap, self._run.fold.cap)
        self._manual.answer(approved=True, budget=cap)

    def deny(self) -> None:
        """Say no to the parked run's question."""
        self._manual.answer(approved=False)

    # Driven.

    def run(self) -> Result:
        """Cycle until the run completes, stops or parks. Call it again to go on with a parked run."""
        return self._block_on(self.arun, "arun()")

    async def arun(self, *, slice: Slice | None = None) -> Result:
        """`run`, for a coroutine.

        With a `slice` of time, the run parks after that time or in any long wait, so that a scheduler can
        resume it.
        """
        run = self._run
        if (parent := self._calling_parent()) and not RunSpec.of(run.started):  # an agent sees to its own
            return await run_controller(parent, run, self, self._drive, has_own_id=self._has_own_id)
        return await self._drive(slice)

    def resume(self, run_id: str | None = None) -> Result:
        """Go on with a stored run, by default the one with this Controller's id.

        The run keeps its budget and limits, unless this Controller has lower ones. A resume that is refused
        leaves the run as it was.
        """
        return self._block_on(partial(self.aresume, run_id), "aresume(...)")

    async def aresume(self, run_id: str | None = None, *, slice: Slice | None = None) -> Result:
        """`resume`, for a coroutine. `slice` is as in `arun`."""
        recorder, before = self._recorder, self.run_id
        if recorder.seq and run_id not in (None, self.run_id):
            raise UsageError(f"this Controller has run {self.run_id}; make a new one to resume {run_id}")
        if not recorder.seq:
            if recorder.store is None:
                raise UsageError("only a Controller with a home can resume a run")
            recorder.run_id, self._run.resuming = run_id or self.run_id, True
        try:
            return await self.arun(slice=slice)
        finally:
            if not recorder.seq:  # so `run()` can start it, under the id that a later resume will ask for
                self._run.resuming = False
                keeps_its_own = self._has_own_id or not is_name(self.run_id)
                recorder.run_id, self._has_own_id = before if keeps_its_own else self.run_id, True

    def continue_from(self, source: str, *, budget: Amount | None = None) -> Result:
        """Start this Controller's run with the goal, the state and the best result of one that has ended.

        With no budget, here or on the Controller, it gets what that run had left.
        """
        return self._block_on(partial(self.acontinue_from, source, budget=budget), "acontinue_from(...)")

    async def acontinue_from(self, source: str, *, budget: Amount | None = None) -> Result:
        """`continue_from`, for a coroutine."""
        if self._recorder.seq:
            raise UsageError(f"this Controller has run {self.run_id}; make a new one to continue {source}")
        if self._recorder.store is None:
            raise UsageError("only a Controller with a home can continue a run")
        run = self._run
        prepare = partial(self._recorder.store.call, partial(prepare_continuation, run, source, budget))
        if parent := self._calling_parent():
            return await run_controller(
                parent, run, self, self._drive, has_own_id=self._has_own_id, source=source, prepare=prepare
            )
        await prepare()
        return await self._drive(None)

    def _calling_parent(self) -> Context | None:
        """The parent whose callback or tool we are called from. A Controller made elsewhere finds it now."""
        run = self._run
        if not (run.parent or run.driven) and (found := parent_of(self._parent, self)):
            family.adopt(run, found._run)
        return run.parent.context if run.parent and family.parent_is_calling(run) else None

    def _block_on(self, make: Callable[[], Coroutine[Any, Any, Result]], instead: str) -> Result:
        parent = self._calling_parent()
        return parent.lowlevel.block_on(make, f"controller.{instead}") if parent else run_sync(make())

    async def _drive(self, slice: Slice | None) -> Result:
        """A child's questions are asked by its parent."""
        run, result = self._run, await self._drive_once(slice)
        while run.parent and result.question and (family.parent_is_calling(run) or RunSpec.of(run.started)):
            await offload(self.approve if run.parent.ask(result.question) else self.deny, grace=None)
            result = await self._drive_once(slice)
        return result

    async def _drive_once(self, slice: Slice | None) -> Result:
        run = self._run
        driver = Driver(run, slice=slice)
        with run.lock:
            if run.driven:
                raise RunBusy(f"run {self.run_id} is already being driven")
            run.signal, self._recorder.outbox.loop = driver.signal, asyncio.get_running_loop()
        try:
            async with contextlib.AsyncExitStack() as stack:
                for factory in self._around:
                    await stack.enter_async_context(factory())
                result = await driver.drive()
        finally:
            run.signal = run.signalled = self._recorder.outbox.loop = None
            run.gave_up = False
        if (store := self._recorder.store) and result.state is State.EXIT:
            with contextlib.suppress(RunBusy, StoreError):
                await _cancel_children(store, self.run_id)
        return result

    def _requested(self, request: str) -> None:
        """Another process has asked for a pause or a cancel. A hand-driven run is its user's to pause."""
        if signal := self._run.signal:
            signal(REQUESTS[request]())
        elif request == "cancel":
            threading.Thread(target=self.cancel, daemon=True).start()  # listeners may be slow

    def interrupt(self, interrupt: Interrupt) -> State:
        """Act on a Stop or a Wait from outside any callback, such as one that a hold raised."""
        if signal := self._run.signal:
            signal(interrupt)
        else:
            self._manual.interrupt(interrupt)
        return self.state


async def park(store: Store, run_id: str, reason: Reason, detail: str) -> Result:
    """Record why a stored run waits, with no need of its code. One that is to be cancelled ends."""

    def wait() -> None:
        raise Wait(reason, detail)

    controller = Controller(home=store, parent=None, metadata=RunSpec().to_metadata())
    controller.on_open(wait)
    return await controller.aresume(run_id, slice=0)


async def _cancel_children(store: Store, run_id: str) -> None:
    """End the child runs that were parked or interrupted when their parent stopped."""
    for child in await store.call(partial(store.unfinished_children, run_id)):
        await store.call(partial(store.request, child, "cancel"))
        await park(store, child, Reason.PAUSED, "its parent has stopped")
