"""The one driver: it cycles the phases until the run completes, stops or parks."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
import os
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from loopwarden.amounts import Amount, seconds, show_seconds
from loopwarden.clock import backoff
from loopwarden.concurrency import Callback, StillRunning, offload
from loopwarden.controller import resuming
from loopwarden.controller.calling.outages import LONGEST_BETWEEN_DEAR_TRIES, LONGEST_BETWEEN_TRIES
from loopwarden.controller.engine import Engine
from loopwarden.controller.interrupts import Interrupt, Stop, TryNow, Wait
from loopwarden.controller.nesting import family
from loopwarden.controller.notifier import LONG_WAIT
from loopwarden.controller.run import Run
from loopwarden.errors import StoreError
from loopwarden.fsm import NEXT, PHASES, State
from loopwarden.journal import Reason, Result
from loopwarden.models.base import CallFailed, OutputError

T = TypeVar("T")
Slice = Amount | timedelta | Callable[[], bool]
"""A length of time, or a function that says after each cycle whether to hand the run over."""

_RECHECK_SECONDS = 5.0  # how soon a change to a shared budget ends the wait for its refill
_WORTH_A_HANDOVER = 2.0


def pause_grace() -> float:
    """Seconds that a pause waits for the paid calls in flight. One that is cut off is charged at its hold."""
    return seconds(os.environ.get("LOOPWARDEN_PAUSE_GRACE") or 45, "LOOPWARDEN_PAUSE_GRACE")


class Driver(Engine):
    """Drives a run from its start or a resume, until it ends or parks."""

    def __init__(self, run: Run, *, slice: Slice | None) -> None:
        super().__init__(run)
        self._clock = run.recorder.clock
        run.scheduled = slice is not None
        ends = math.inf if slice is None or callable(slice) else self._clock.now() + seconds(slice, "slice")
        self._slice_is_over = slice if callable(slice) else lambda: self._clock.now() >= ends
        self._loop = asyncio.get_running_loop()
        self._work: asyncio.Task[Interrupt | None] | None = None
        self._grace, self._grace_ends = pause_grace(), math.inf
        self._cost_at_failure = run.fold.spent.cost
        self._woken: asyncio.Timeout | None = None

    def signal(self, interrupt: Interrupt) -> None:
        """Interrupt the work in flight, from any thread. A stop outranks a pause."""
        if isinstance(interrupt, TryNow):
            with contextlib.suppress(RuntimeError):  # as below
                self._loop.call_soon_threadsafe(self._wake)
            return
        with self._run.lock:
            first = self._run.signalled is None
            if first or (isinstance(interrupt, Stop) and isinstance(self._run.signalled, Wait)):
                self._run.signalled = interrupt
            at_once = isinstance(interrupt, Stop) or interrupt.reason is Reason.STORE_FAILED
            self._grace_ends = min(self._grace_ends, 0 if at_once else self._loop.time() + self._grace)
        if first:
            with contextlib.suppress(RuntimeError):  # the drive has just ended, and its loop with it
                self._loop.call_soon_threadsafe(self._cancel_work)

    def _wake(self) -> None:
        if self._woken and not self._woken.expired():
            self._woken.reschedule(0)

    @property
    def _waits_for_calls(self) -> bool:
        """The run is being paused, and calls that are paid for may still finish."""
        run = self._run
        return (
            run.interrupted
            and bool(self._fold.holds)
            and not run.cut
            and self._loop.time() < self._grace_ends
        )

    def _cancel_work(self) -> None:
        if self._work and self._waits_for_calls:
            self._loop.call_later(0.02, self._cancel_work)
        elif self._work:
            self._run.gave_up = True
            self._work.cancel()

    async def drive(self) -> Result:
        # In a task of its own, so that a cancel from outside still leaves the record in order.
        task = asyncio.create_task(self._drive())
        try:
            result = await asyncio.shield(task)
        except asyncio.CancelledError:
            self.signal(Wait(Reason.PAUSED, "paused, since its task was cancelled"))
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError:  # a second Ctrl-C cuts the calls in flight
                self._grace_ends = 0
                await asyncio.wait([task])
            if self._run.parent and self._run.straggler and not self._run.straggler():
                raise StillRunning(self._run.straggler) from None
            raise
        notifier = self._run.notifier
        # A child reports through its parent.
        if notifier and not self._run.parent and notifier.should_tell(result):
            await offload(partial(notifier.send, result), grace=0)
        return result

    async def _drive(self) -> Result:
        await self._blocking(self._acquire)
        if notifier := self._run.notifier:
            # A scheduler retries a parked run many times, and one outage should send one message.
            known = self._run.state.terminal or (self._run.scheduled and not self._fold.answers)
            notifier.told = None
            if known:
                notifier.should_tell(self._fold.result())
        try:
            if not self._run.state.terminal:
                await self._conclude(await self._work_until_interrupted())
            await self._release()
            if isinstance(late := self._run.signalled, Stop) and not self._run.state.terminal:
                await self._conclude(late)  # it came while the run was parking
                await self._release()
        except StoreError as error:
            return await self._give_up(error)
        except BaseException as error:  # such as SystemExit from a callback: the run must not stay held
            self._run.fail(self._run.state, error)
            await self._give_up(error, Reason.PAUSED)
            raise
        return self._fold.result()

    async def _release(self) -> None:
        await self._recorder.commit(release=True)
        await self._recorder.outbox.flush()

    def _acquire(self) -> None:
        if stop := resuming.acquire(self._run):
            self.signal(stop)

    async def _work_until_interrupted(self) -> Interrupt | None:
        """The stop or the parking wait that ended the work, or None if the run is done."""
        work = self._work = asyncio.create_task(self._cycles())
        timeout = self._fold.policy.timeout
        timer = timeout and self._loop.call_later(
            timeout - self._fold.elapsed, self.signal, self._run.out_of_time()
        )
        try:
            return await work
        except asyncio.CancelledError as cancel:
            interrupt = self._run.signalled or Wait(Reason.PAUSED, "paused, since its work was cancelled")
            if isinstance(cancel, StillRunning):
                self._run.straggler = cancel.finished
                interrupt.detail += "; a blocking function could not be stopped and may still be running"
            return interrupt
        finally:
            while self._waits_for_calls:  # in tasks and threads that the callback has left behind
                await asyncio.sleep(0.02)
            self._work, self._run.gave_up = None, self._run.interrupted
            for relay in list(self._run.relays):
                relay.cancel()
            if timer:
                timer.cancel()

    async def _cycles(self) -> Interrupt | None:
        run, fold = self._run, self._fold
        while run.straggler and not run.straggler():  # or the callback would run twice at the same time
            await asyncio.sleep(0.05)
        # A budget may have been raised since the run began to wait for its refill, so ask it again.
        if run.state in PHASES or (fold.waiting and fold.waiting.reason is Reason.REFILL):
            run.cool(Wait(Reason.RECOVERING, "going on from the record", 0))
        try:
            for hook in run.on_open:
                with run.hook_scope(hook):
                    await hook(run.context)
        except StoreError:
            raise
        except Exception as error:
            return run.halt(Reason.CALLBACK_FAILED, run.fail(run.state, error))
        except Interrupt as interrupt:
            return interrupt
        while run.state is not State.DRAIN:
            try:
                await self._rest()
                while not await self._cycle():
                    await asyncio.sleep(0)  # timers and other tasks get a turn even if no callback waits
                return None
            except Interrupt as interrupt:
                if not isinstance(interrupt, Wait) or interrupt.seconds is None:
                    return interrupt
                before = fold.waited
                run.cool(interrupt)
                if before < LONG_WAIT <= fold.waited:
                    await family.notify_of_wait(run, interrupt)
        return None

    async def _cycle(self) -> bool:
        """Run what is left of one cycle. Returns whether the run is done."""
        run, fold = self._run, self._fold
        for _ in PHASES:
            self._check(phase := NEXT[run.state])
            run.enter(phase)
            if run.about_to_plan:
                await self._blocking(run.hear)
            await self._run_callbacks(phase, run.unfinished(phase))
            if phase is State.EVALUATING and fold.evaluation and fold.evaluation.done:
                return True
        if self._slice_is_over():
            raise Wait(Reason.HANDOVER, "this driver's slice of time is over")
        return False

    def _check(self, phase: State) -> None:
        fold = self._fold
        if self._run.signalled:
            raise self._run.signalled
        verdict_due = fold.final and State.EVALUATING not in fold.passed and phase is not State.IMPROVING
        if not verdict_due and (due := self._run.accounts.due()):
            raise due

    def _invoke(self, callback: Callback, late: Callable[[Any], None] | None = None) -> Awaitable[Any]:
        return callback(self._run.context, late=late)

    def _commit(self) -> Awaitable[None]:
        return self._recorder.commit()

    async def _ready_for(self, phase: State) -> bool:
        if self._recorder.outbox.busy:
            await self._recorder.outbox.flush()
        if self._run.signalled:
            raise self._run.signalled
        return True

    def _failed(self, error: Exception, summary: str) -> None:
        run, fold, policy = self._run, self._fold, self._fold.policy
        refused = isinstance(error, CallFailed) and not isinstance(error, OutputError)
        dear, self._cost_at_failure = fold.spent.cost != self._cost_at_failure, fold.spent.cost
        if fold.failures < (policy.max_errors or math.inf) and not isinstance(error, CallFailed):
            pause = backoff(policy.cooldown, fold.failures, LONGEST_BETWEEN_TRIES)
            raise Wait(Reason.BACKOFF, summary, pause) from error
        left = min(0, fold.failing_since - self._clock.now()) + run.options.wait_out_failures
        if left > 0 and run.has_worked and not refused:
            longest = LONGEST_BETWEEN_DEAR_TRIES if dear else LONGEST_BETWEEN_TRIES
            pause = min(left, backoff(max(1, policy.cooldown), fold.failures, longest))
            raise Wait(
                Reason.WAITING_OUT, f"trying again in {show_seconds(pause)}: {summary}", pause
            ) from error
        raise run.halt(Reason.PROVIDER_REFUSED if refused else Reason.CALLBACK_FAILED, summary) from error

    async def _rest(self) -> None:
        """Sit out a timed wait, or what a restart has left of one."""
        run, waiting, root = self._run, self._fold.waiting, self._run.accounts.root
        if waiting is None or waiting.until is None or run.signalled:
            return
        await self._recorder.commit()
        await self._recorder.outbox.flush()
        left, terms = run.wait_left(), root.shared_terms
        # A scheduler times a wait by the clock. If the clock has gone back, we sleep here instead.
        if run.scheduled and left > _WORTH_A_HANDOVER and self._clock.now() >= self._fold.waiting_since:
            raise _KeepWaiting(waiting.reason)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as self._woken:
                try:
                    while left > 0 and (terms == root.shared_terms or waiting.reason is Reason.SLEEPING):
                        await self._clock.sleep(nap := min(left, _RECHECK_SECONDS) if root.shared else left)
                        left = min(left - nap, run.wait_left())
                        if root.shared:
                            await self._blocking(root.refresh_shared)
                finally:
                    self._woken = None

    async def _conclude(self, interrupt: Interrupt | None) -> None:
        run = self._run
        if interrupt and isinstance(run.signalled, Stop) and not isinstance(interrupt, Stop):
            interrupt = run.signalled
        if isinstance(interrupt, Stop):
            run.drain(interrupt)
        elif isinstance(interrupt, Wait) and run.state is not State.DRAIN:
            run.cool(interrupt)
        await self._close()

    async def _give_up(self, error: BaseException, reason: Reason = Reason.STORE_FAILED) -> Result:
        """Park the run after a failure. If the store is still down, it keeps the last commit."""
        run = self._run
        if not run.ending:
            run.cool(Wait(reason, str(error)))
        run.accounts.abandon()
        if reason is Reason.STORE_FAILED:
            self._recorder.outbox.post(run.on_error, self._run.state, error)
        with contextlib.suppress(StoreError):
            await self._recorder.commit(release=True)
        await self._recorder.outbox.flush()
        result = self._fold.result()
        if run.state.terminal and self._recorder.all_written:  # the store has the whole run after all
            return result
        if run.ending:  # only in memory, so a resume has still to end it
            result = dataclasses.replace(result, state=State.COOLDOWN, degraded=True)
        return dataclasses.replace(result, stop_reason=reason, detail=str(error))

    async def _blocking(self, function: Callable[[], T]) -> T:
        store = self._recorder.store
        return await store.call(function) if store else function()


class _KeepWaiting(Interrupt):
    """Park in the timed wait that the run is in, so that a scheduler's timer can sit it out."""
