"""What a callback is given."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, Unpack, overload

from loopwarden.amounts import Amount, seconds
from loopwarden.budget import BudgetAction, Quote, Spend, Unit
from loopwarden.concurrency import on_event_loop
from loopwarden.controller import calls
from loopwarden.controller.calling.prompts import CallKeywords, Messages, Prompt
from loopwarden.controller.interrupts import Stop
from loopwarden.controller.listeners import Listeners
from loopwarden.controller.lowlevel import LowLevel
from loopwarden.controller.manual import Manual
from loopwarden.controller.mapping import side_by_side
from loopwarden.controller.money.hold import Hold
from loopwarden.controller.replaying.scope import CURRENT
from loopwarden.controller.run import Run
from loopwarden.errors import StoreError, UsageError
from loopwarden.fsm import State
from loopwarden.guards import Verdict
from loopwarden.images import Image, ImageSource
from loopwarden.journal import Event, Question, Reason, Result, Store
from loopwarden.journal import events as ev
from loopwarden.journal.state import REMARK
from loopwarden.models.base import Model
from loopwarden.tools import Tool

T = TypeVar("T")
Item = TypeVar("Item")


class Context:
    """The current cycle, and the ways to act in it. It is safe to use from any thread."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._fold = run.fold
        self._recorder = run.recorder
        self.lowlevel = LowLevel(run)
        """For the parts of loopwarden itself. It may change between releases."""

    @property
    def run_id(self) -> str:
        """The id under which the journal keeps the run."""
        return self._fold.run_id

    @property
    def goal(self) -> str:
        """The goal that the run was started with."""
        return self._fold.goal

    @property
    def cycle(self) -> int:
        """The step, counted from 1."""
        return self._fold.step

    @property
    def key(self) -> str:
        """An idempotency key: the same each time this phase of this cycle is entered."""
        return f"{self.run_id}-{self.cycle}-{self._run.state}"

    @property
    def plan(self) -> Any:
        """What this cycle's Planning callback returned."""
        return self._result(State.PLANNING)

    @property
    def outcome(self) -> Any:
        """What this cycle's Executing callback returned."""
        return self._result(State.EXECUTING)

    @property
    def assessment(self) -> Any:
        """What this cycle's Evaluating callback returned: a verdict, a score or an object of your own."""
        value, verdict = self._result(State.EVALUATING), self._fold.evaluation
        return (verdict.done or verdict.feedback or False) if value is None and verdict else value

    @property
    def evaluation(self) -> ev.Evaluation | None:
        """This cycle's verdict, once there is one."""
        return self._fold.evaluation

    @property
    def feedback(self) -> str:
        """The latest verdict's feedback, from this cycle or an earlier one."""
        return self._fold.feedback

    @property
    def improvement(self) -> Any:
        """The latest value that an Improving callback returned: the way to carry state between cycles."""
        return self._fold.improvement

    @property
    def said(self) -> tuple[str, ...]:
        """What people have said to the run that is new in this cycle."""
        return tuple(self._fold.guidance[self._fold.said_before :])

    @property
    def guidance(self) -> tuple[str, ...]:
        """All that people have said to the run, oldest first."""
        return (*self._fold.earlier_guidance, *self._fold.guidance)

    @property
    def result(self) -> Result:
        """The run as it stands."""
        return self._fold.result()

    @property
    def interrupted(self) -> bool:
        """Whether a pause or a stop has been asked for. A blocking or closing callback should look."""
        return self._run.signalled is not None

    @property
    def scheduled(self) -> bool:
        """Whether the run is driven in slices, and so parks for a long wait."""
        return self._run.scheduled

    @property
    def depth(self) -> int:
        """How many parent runs stand above this one."""
        return len(self._run.accounts.parents)

    @property
    def dollar_capped(self) -> bool:
        """Whether a cap in dollars binds this run: its own, a parent's or a shared one."""
        self._run.open()
        return self._run.accounts.capped(Unit.USD)

    @property
    def store(self) -> Store | None:
        """The store that has the run's journal, or None if the Controller has no `home`."""
        return self._recorder.store

    @overload
    def call(
        self, model: str | Model, prompt: Messages, *, output: None = None, **keywords: Unpack[CallKeywords]
    ) -> str: ...
    @overload
    def call(
        self, model: str | Model, prompt: Messages, *, output: type[T], **keywords: Unpack[CallKeywords]
    ) -> T: ...
    @overload
    def call(
        self, model: str | Model, prompt: Messages, *, output: object, **keywords: Unpack[CallKeywords]
    ) -> Any: ...
    def call(
        self,
        model: str | Model,
        prompt: Messages,
        *,
        system: str = "",
        output: Any = None,
        max_output_tokens: int | None = None,
        images: Iterable[Image | ImageSource] = (),
        temperature: float | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> Any:
        """Ask a model, under the run's caps. Returns its text, or with `output` a value of that type.

        `prompt` is a text or a list of messages. `on_text` is given each piece of the reply as it comes.
        A callback that is entered again gets the same reply from the record, and does not pay twice.
        """
        asked = Prompt.of(prompt, system, images, temperature)
        ask = partial(self._keyed, calls.call_model, model, asked, output, max_output_tokens, on_text)
        return self.lowlevel.block_on(ask, "ctx.acall(...)")

    @overload
    async def acall(
        self, model: str | Model, prompt: Messages, *, output: None = None, **keywords: Unpack[CallKeywords]
    ) -> str: ...
    @overload
    async def acall(
        self, model: str | Model, prompt: Messages, *, output: type[T], **keywords: Unpack[CallKeywords]
    ) -> T: ...
    @overload
    async def acall(
        self, model: str | Model, prompt: Messages, *, output: object, **keywords: Unpack[CallKeywords]
    ) -> Any: ...
    async def acall(
        self,
        model: str | Model,
        prompt: Messages,
        *,
        system: str = "",
        output: Any = None,
        max_output_tokens: int | None = None,
        images: Iterable[Image | ImageSource] = (),
        temperature: float | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> Any:
        """`call`, for a coroutine."""
        asked = Prompt.of(prompt, system, images, temperature)
        return await self._keyed(calls.call_model, model, asked, output, max_output_tokens, on_text)

    @overload
    def run_tool(self, tool: Callable[..., Awaitable[T]], /, **arguments: Any) -> T: ...
    @overload
    def run_tool(self, tool: Callable[..., T], /, **arguments: Any) -> T: ...
    def run_tool(self, tool: Tool | Callable[..., Any], /, **arguments: Any) -> Any:
        """Run a tool or a function as an agent would, and return its value or raise ToolError.

        A callback that is entered again gets the same result from the record, and nothing runs twice.
        """
        if (scope := self._run.scope) is not CURRENT.get():
            scope.fans_out = True
        return self.lowlevel.block_on(
            partial(self._keyed, calls.call_tool, tool, arguments), "ctx.arun_tool(...)"
        )

    @overload
    async def arun_tool(self, tool: Callable[..., Awaitable[T]], /, **arguments: Any) -> T: ...
    @overload
    async def arun_tool(self, tool: Callable[..., T], /, **arguments: Any) -> T: ...
    async def arun_tool(self, tool: Tool | Callable[..., Any], /, **arguments: Any) -> Any:
        """`run_tool`, for a coroutine."""
        if (scope := self._run.scope).task is not asyncio.current_task():
            scope.fans_out = True
        return await self._keyed(calls.call_tool, tool, arguments)

    def map(self, function: Callable[[Item], Awaitable[T] | T], items: Iterable[Item]) -> list[T]:
        """What `function` gives for each item, in order. As many run at once as `max_concurrency` allows.

        A plain function runs on threads that are inside this run. After an exception no more items are
        begun, and it is raised once those under way have finished.
        """
        return self.lowlevel.block_on(partial(self.amap, function, list(items)), "ctx.amap(...)")

    async def amap(self, function: Callable[[Item], Awaitable[T] | T], items: Iterable[Item]) -> list[T]:
        """`map`, for a coroutine."""
        self._run.open()
        return await side_by_side(self._run, function, list(items))

    def reserve(self, worst_case: Amount | Spend | Quote, label: str = "") -> Hold:
        """A hold for one call. If it does not fit, entering it makes the run wait, ask or stop."""
        self._run.open()
        quote = worst_case if isinstance(worst_case, Quote) else Quote(self._run.accounts.amount(worst_case))
        return Hold(self._run, quote, label)

    def spend(self, amount: Amount | Spend, label: str = "") -> BudgetAction:
        """Record spend that had no hold. It is always recorded, so it can pass the cap."""
        run = self._run
        run.open()
        run.accounts.spend(run.accounts.amount(amount), label)
        if not run.driven:
            Manual(run).act_on_spend()
        elif not on_event_loop():
            self._recorder.flush()
        elif self.store:
            # The loop keeps only a weak reference to a task.
            self._committing = asyncio.ensure_future(self._commit_quietly())
        # Cut a driven run's cooldown short, if the spend calls for more than a rest.
        due = run.accounts.due() if run.state is State.COOLDOWN else None
        if (signal := run.signal) and due and due.reason is not Reason.BUDGET_COOLDOWN:
            signal(due)
        return run.accounts.action

    def ask(self, question: str | Question) -> bool:
        """Whether a person approves. With no answer yet the run parks, and after `approve` or `deny`
        the callback is entered again from its start. An answer holds for those words, in this phase
        of this cycle, however often they are asked."""
        if isinstance(question, str):
            question = Question(f"{self.key} {question}", question)
        return self._run.ask(question)

    def sleep(self, duration: Amount | timedelta) -> None:
        """Begin the next cycle no sooner than this long from now, as in `ctx.sleep("1h")`.

        It returns at once. The run finishes this cycle and then waits in Cooldown, also across a restart.
        """
        until, scope = self._recorder.clock.now() + seconds(duration, "the time to sleep"), self._run.scope
        if scope.asked_to_sleep:
            raise UsageError(
                "ctx.sleep returns at once, and the run waits when the cycle has ended, so call it once; "
                "to wait inside a callback, use time.sleep or asyncio.sleep"
            )
        scope.asked_to_sleep = True
        self._run.open()
        self._recorder.record(ev.SleepAsked(until))

    async def listen(self) -> tuple[str, ...]:
        """Take up what has been said since the cycle began, and return it. It joins this cycle's `said`."""
        before = len(self.guidance)
        if self.store:
            await self.store.call(self._run.hear)
        else:
            self._run.hear()
        return self.guidance[before:]

    def offer(self, content: str, *, final: bool = False) -> None:
        """Set the result's content. A `final` one reaches Evaluating, whatever has been spent."""
        self.record(ev.Offered(content, final))

    def flag(
        self, guard: str, verdict: Verdict, evidence: str, steps: Iterable[int] = (), *, stuck: bool = True
    ) -> None:
        """Act on a guard's verdict: record a nudge with its evidence, or stop the run."""
        if verdict is Verdict.OK:
            return
        stop = verdict is Verdict.STOP
        self.record(ev.GuardHit(guard, "stop" if stop else "nudge", evidence, tuple(steps)))
        if stop:
            raise Stop(Reason.STUCK if stuck else Reason.GUARD, evidence)

    def remark(self, words: str) -> None:
        """From a closing callback, add these words to the result's `detail`."""
        why = self._fold.stopping or self._fold.waiting
        detail = "; ".join(filter(None, [why.detail if why else self._fold.remark, words]))
        facts: dict[str, Any] = vars(why) | {"detail": detail} if why else {}
        self._recorder.record(type(why)(**facts) if why else ev.Noted(REMARK, {"words": detail}))

    def record(self, event: Event) -> None:
        """Add an event, such as `Noted(name, data)`. It is durable from the next commit."""
        if not isinstance(event, Event) or type(event) in ev.ENGINE_EVENTS:
            raise UsageError(
                f"a callback cannot record {type(event).__name__}: only the Controller moves the run and its "
                "money; keep data of your own as Noted(name, data)"
            )
        self._run.open()
        self._recorder.record(event)

    async def commit(self) -> None:
        """Make all that has been recorded durable. Do this between an intent and its effect."""
        await self._run.commit()

    def tell(self, listeners: Listeners, *message: Any) -> None:
        """Tell listeners of your own, in order with the run's other notifications."""
        self._recorder.outbox.post(listeners, *message)

    async def _keyed(self, call: Callable[..., Awaitable[Any]], *request: Any) -> Any:
        self._run.open()
        return await self._run.scope.call(partial(call, self._run, *request))

    async def _commit_quietly(self) -> None:
        with contextlib.suppress(StoreError):  # the driver's next commit reports it
            await self.commit()

    def _result(self, phase: State) -> Any:
        return next(
            (value for value in reversed(self._fold.results.get(phase, ())) if value is not None), None
        )
