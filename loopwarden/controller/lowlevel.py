"""What the agent, the gateway and the integrations are built from. It may change between releases."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import replace
from decimal import Decimal
from typing import Any, TypeVar

from loopwarden.budget import Unit
from loopwarden.controller import calls
from loopwarden.controller.calling.model_call import WHOLE_REPLY, ModelCall
from loopwarden.controller.calling.outages import first_available
from loopwarden.controller.calling.retrying import with_retries
from loopwarden.controller.calling.throttle import Throttle
from loopwarden.controller.interrupts import Interrupt, Wait
from loopwarden.controller.nesting import family
from loopwarden.controller.run import Run
from loopwarden.controller.tool_run import ToolRun
from loopwarden.journal import Reason
from loopwarden.journal import events as ev
from loopwarden.messages import ToolCall
from loopwarden.models.base import Model, Priced

M = TypeVar("M")
T = TypeVar("T")


class LowLevel:
    """A Context's `lowlevel`."""

    def __init__(self, run: Run) -> None:
        self._run, self._recorder = run, run.recorder

    def headroom(self, unit: Unit) -> Decimal | None:
        """How much the run may still use before a cap asks or stops it, or None with no cap in this unit."""
        self._run.open()
        return self._run.accounts.headroom(unit)

    def time_left(self) -> Decimal | None:
        """The seconds until the run's time limit, if it has one."""
        fold = self._run.fold
        return Decimal(fold.policy.timeout - fold.elapsed) if fold.policy.timeout else None

    def together(self) -> AbstractContextManager[object]:
        """The events that are recorded inside it go into one commit. Do nothing else there."""
        return self._recorder.lock

    def model_call(
        self, model: Priced, input_bound: int, most: int, *, whole: int = WHOLE_REPLY, purpose: str = "plan"
    ) -> ModelCall:
        """One attempt at a call of the run's own conversation."""
        return ModelCall(self._run, model, input_bound, most, whole, purpose, "")

    def with_fallbacks(self, model: Model) -> dict[str, Model]:
        """`model` and then its fallbacks, by name."""
        return self._run.options.fallbacks.behind(model)

    def first_available(self, names: Sequence[str]) -> str:
        """Which of these models the next call would go to."""
        return first_available(self._run, names)

    def with_retries(
        self,
        models: Mapping[str, M],
        attempt: Callable[[M], Awaitable[T]],
        on_wait: Callable[[Wait], Awaitable[None]] | None = None,
    ) -> Awaitable[T]:
        """The loop around a model call. Give each attempt's call the models' names, as its `choices`."""
        return with_retries(self._run, models, attempt, on_wait)

    def allow_in_flight(self, calls: int) -> None:
        """Set the limit on model calls in flight, unless the user names one."""
        self._run.throttle = self._run.throttle or Throttle(calls)

    def tool_call(
        self,
        call: ToolCall,
        number: int,
        starts: int,
        on_finish: Callable[[ev.ToolFinished], None] | None = None,
    ) -> ToolRun:
        """The `number`th tool call of the cycle's reply, which has been started `starts` times before."""
        return ToolRun(self._run, call, str(number), starts, on_finish)

    def relayed_call(
        self, model: Priced, input_bound: int, most: int, *, whole: int, key: str, conversation: str
    ) -> ModelCall:
        """One attempt at another's request, whose sender may give up at a reply that is cut short.

        The reply to an outside program, which has a `conversation`, is recorded but not kept in memory.
        """
        return ModelCall(self._run, model, input_bound, most, whole, "call", key, conversation, patient=True)

    def relayed_tool_call(self, call: ToolCall, *, key: str, conversation: str) -> ToolRun:
        """A tool call that an outside program has run by itself, and that is known from its result."""
        run = ToolRun(self._run, call, key, 0, key=key)
        run.conversation = conversation
        return run

    async def notify_of(self, wait: Wait) -> None:
        """Tell the user of a long wait that a callback sits out, and that the driver therefore never sees."""
        await family.notify_of_wait(self._run, wait)

    def due(self) -> Interrupt | None:
        """What the budget's thresholds call for. A callback that makes many calls looks before each."""
        return self._run.accounts.due()

    def check_answered(self) -> None:
        """In `on_open`, park again at once if nobody has settled the escalation that the run is parked on."""
        if wait := self._run.accounts.open_escalation():
            raise wait

    def check_calls(self) -> None:
        """Raise a wait or a stop that the user's code has swallowed, before what it returned is used."""
        self._run.scope.check()

    async def sit_out(self, wait: Wait) -> None:
        """Let a timed wait pass inside the callback, which Cooldown would start again."""
        await self._recorder.commit_while_held()
        await self._recorder.clock.sleep(wait.seconds or 0)

    def calling(self, function: Callable[..., Any]) -> None:
        """Say that the running callback hands over to this function of the user's, which may make calls."""
        self._run.scope.calling(function)

    def part(self, name: str, function: Callable[..., Any]) -> AbstractAsyncContextManager[None]:
        """A part of a callback, in which this function of the user's runs, with a record of calls to itself.

        A callback that is entered again may then skip the parts that it has finished.
        """
        return self._run.part(name, function)

    def halt(self, reason: Reason, detail: str) -> Interrupt:
        """What to raise for a failure that no retry would cure. It parks the run if that may help."""
        return self._run.halt(reason, detail)

    def take_remainder_of(self, source: str) -> None:
        """Before the start, say that the run's budget is what that run had left."""
        self._run.started = replace(self._run.started, money_from=source)

    def block_on(self, make: Callable[[], Coroutine[Any, Any, T]], instead: str) -> T:
        """Wait for a call from a plain function. A coroutine that tries is told to await `instead`."""
        return calls.block_on(self._run, make, instead)
