"""Running a phase's callbacks and closing a run: the same whether the run is driven or moved by hand.

The two differ only in how they wait. The driver awaits, and `Manual` blocks its caller's thread.
"""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from loopwarden.concurrency import Callback
from loopwarden.controller.interrupts import Interrupt
from loopwarden.controller.run import Handler, Run
from loopwarden.errors import StoreError
from loopwarden.fsm import State
from loopwarden.journal import Question, Reason
from loopwarden.journal import events as ev


class Engine(ABC):
    def __init__(self, run: Run) -> None:
        self._run, self._recorder, self._fold = run, run.recorder, run.fold

    @abstractmethod
    def _invoke(self, callback: Callback, late: Callable[[Any], None] | None = None) -> Awaitable[Any]:
        """Call it with the context. If it is cancelled and still returns, `late` gets its value."""

    @abstractmethod
    def _commit(self) -> Awaitable[None]: ...

    @abstractmethod
    async def _ready_for(self, phase: State) -> bool:
        """Let the listeners catch up, and say whether the phase's next callback should run."""

    @abstractmethod
    def _failed(self, error: Exception, summary: str) -> None:
        """A callback's failure is on record, and its phase goes no further."""

    async def _run_callbacks(self, phase: State, handlers: list[Handler]) -> None:
        run = self._run
        for handler in handlers:
            if not await self._ready_for(phase):
                return
            unknown = self._fold.in_callback and phase is State.EXECUTING and not handler.reentrant
            if unknown and run.driven and not self._may_repeat():
                run.finish(phase, handler, None)
            elif not await self._call(phase, handler):
                return

    async def _call(self, phase: State, handler: Handler) -> bool:
        run, step = self._run, self._fold.step
        scope = run.begin(handler)
        if not handler.reentrant:
            await self._commit()
        try:
            try:
                with scope:
                    value = await self._invoke(handler.callback, partial(run.finish, phase, handler))
                    if run.relays:
                        await self._finish_relays()
            except (Exception, Interrupt, BaseExceptionGroup):
                if run.driven:
                    await scope.finish_calls()
                    await self._finish_relays()
                raise
        except Interrupt:
            if not handler.reentrant and not run.interrupted:  # a pause may leave its work half done
                self._recorder.record(ev.Yielded())
            raise
        except StoreError:
            raise
        except Exception as error:
            self._failed(error, run.fail(phase, error))
            return False
        with run.lock:
            if self._fold.step == step and not run.ending:  # by hand, a callback can move the run on
                run.finish(phase, handler, value)
        return True

    async def _finish_relays(self) -> None:
        """A client has its whole reply a moment before the relay ends, so the first looks are quick."""
        pause = 0.0
        while self._run.relays and self._run.driven:
            await asyncio.sleep(pause)
            pause = min(2 * pause + 0.001, 0.05)

    def _may_repeat(self) -> bool:
        context = self._run.context
        text = f"Step {context.cycle} was interrupted while executing, with unknown outcome. Do it again?"
        return self._run.ask(Question(f"{context.key} {self._fold.attempts}", text, Reason.UNKNOWN_OUTCOME))

    async def _close(self) -> None:
        """Call the closing callbacks, and then end the run, unless it is only parking."""
        run = self._run
        if run.state is not State.EVALUATING or run.driven:  # by hand, `complete()` may be inside a hold
            run.accounts.abandon()
        if run.on_close:
            await self._commit()
        for callback in run.on_close:
            try:
                with run.hook_scope(callback):
                    await self._invoke(callback)
                    await self._finish_relays()
            except StoreError:
                raise
            except (Exception, Interrupt) as error:
                run.fail(run.state, error)
            except asyncio.CancelledError:  # a call of its own, in a run that is being paused or cancelled
                if not run.interrupted or (task := asyncio.current_task()) is None or task.cancelling():
                    raise
        if run.state is not State.COOLDOWN:
            run.end()
