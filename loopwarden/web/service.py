"""The runs that the server drives, and the bounds that its settings put on a browser's wishes."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from decimal import Decimal
from functools import partial
from typing import Any, Literal
from weakref import WeakValueDictionary

from loopwarden import launch
from loopwarden.agent import Runner, Setup
from loopwarden.amounts import Amount, count, dollars
from loopwarden.budget import Unit
from loopwarden.concurrency import offload
from loopwarden.errors import LoopwardenError, UnknownRun, UsageError
from loopwarden.journal import Result, RunInfo, Store
from loopwarden.journal.events import Started
from loopwarden.journal.inbox import check_said
from loopwarden.journal.names import check_name, new_run_id
from loopwarden.log import log
from loopwarden.settings import OPTIONS, Group, Settings
from loopwarden.text import encodable
from loopwarden.web.processes import RunProcesses
from loopwarden.web.standing import can_continue, can_retry, is_superseded

Mode = Literal["demo", "live"]
Drive = asyncio.Task[Result]

A_CENT_A_CALL = {"price": (0, 10_000), "max_output_tokens": 1}
"""The made-up price of a demo run that asks for a budget, so that it has something to spend."""


class Conflict(LoopwardenError):
    """The request is well formed, but the server or the run is in no state for it."""


@contextlib.contextmanager
def _not_the_requests_fault() -> Iterator[None]:
    """Such as a missing key, price or tool."""
    try:
        yield
    except UsageError as error:
        raise Conflict(str(error)) from error


class RunService:
    def __init__(self, settings: Settings, store: Store, home: str | None = None) -> None:
        """`home` is for the commands that a report prints."""
        self.settings, self.store, self.home = settings, store, home
        self.live = settings.model != "demo" or bool(settings.agent)
        self.worker = (settings.agent or settings.model).split()[0] if self.live else None
        """The model or the program that live runs work with."""
        self.highest = None if settings.budget in (None, "unlimited") else Decimal(settings.budget or 0)
        self.closing = False
        self._driving: dict[Drive, Runner] = {}
        self._apart = RunProcesses(store)
        self._starting: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def submit(self, goal: str, mode: Mode, budget: Amount | None, run_id: str | None) -> str:
        """Begin a run in the background. To submit an id again, with the same goal, changes nothing."""
        if run_id is None:
            return (await self._start(goal, mode, budget))[0]
        earlier = await self._once(run_id, partial(self._start, goal, mode, budget, run_id))
        if earlier and earlier.goal != encodable(goal):
            raise Conflict(f"run {run_id} already exists, with another goal")
        return run_id

    async def continue_from(
        self, source: str, say: str | None, budget: Amount | None, run_id: str | None
    ) -> str:
        """Begin a run from an ended one's history. An id is as in `submit`."""
        run_id = new_run_id(run_id)
        earlier = await self._once(run_id, partial(self._continue, source, say, budget, run_id))
        if earlier and earlier.metadata.get("continues") != source:
            raise Conflict(f"run {run_id} already exists, and does not continue {source}")
        return run_id

    async def _once(self, run_id: str, start: Callable[[], Awaitable[object]]) -> Started | None:
        """Start the run, or else return how the one with this id was started."""
        async with self._starting.setdefault(check_name(run_id, "a run's id"), asyncio.Lock()):
            with contextlib.suppress(UnknownRun):
                return await offload(partial(self.store.started, run_id))
            await start()
        return None

    async def _continue(self, source: str, say: str | None, budget: Amount | None, run_id: str) -> None:
        info = await offload(partial(self.store.run, source))
        spec, result = await offload(partial(self.store.spec, source)), info.result
        if not result.state.terminal:
            raise Conflict(f"run {source} has not ended")
        if not can_continue(info, spec):
            raise Conflict(f"run {source} can be continued only from the program that ran it")
        say = None if say is None else check_said(say)
        changes: dict[str, Any] = {}
        if budget is not None:
            changes = {"budget": self._allowed(budget, result.budget_unit)}
        elif self.highest and result.budget is None and not result.own_login:  # or it is granted more
            changes = {"budget": self.highest, "budget_unit": self.settings.budget_unit}
        with _not_the_requests_fault():
            if launch.other_folder(spec) and not self.closing:
                given = changes | {"run_id": run_id, "say": say}
                flags = (f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value)
                await self._apart.drive(run_id, "continue", source, *flags)
                return
            prepare = partial(launch.continuing, self.store, source, self.settings, changes)
            await self._drive(await offload(partial(prepare, say=say, run_id=run_id)))

    async def _start(
        self, goal: str, mode: Mode, budget: Amount | None, run_id: str | None = None
    ) -> tuple[str, Drive]:
        """Returns once the run is in the store, with its id and the task that drives it."""
        if mode == "live" and not self.live:
            raise Conflict("this server has no model; start it with --model PROVIDER:NAME")
        settings = self.settings if mode == "live" else self._demo(priced=budget is not None)
        if budget is not None:
            settings = settings.updated({"budget": self._allowed(budget, Unit(settings.budget_unit))})
        with _not_the_requests_fault():
            prepare = partial(launch.starting, settings, goal, home=self.store, run_id=run_id)
            return await self._drive(await offload(prepare))

    async def run(self, goal: str, mode: Mode, budget: Amount | None) -> Result:
        _, drive = await self._start(goal, mode, budget)
        with _not_the_requests_fault():
            return await asyncio.shield(drive)  # the run does not depend on its caller staying

    async def resume(self, run_id: str) -> None:
        info = await self._open_run(run_id)
        asks = info.status == "waiting" and not await offload(partial(is_superseded, self.store, info))
        if asks or info.status == "running":
            raise Conflict(f"run {run_id} is {info.status}" + (" for an answer" if asks else ""))
        if (spec := await offload(partial(self.store.spec, run_id))).queue:
            await offload(partial(self.store.request, run_id, None))  # its workers take it up
            return
        with _not_the_requests_fault():
            if launch.other_folder(spec) and not self.closing:  # a process has only one working folder
                await self._apart.drive(run_id, "resume", run_id)
                return
            await self._drive(await offload(partial(launch.resuming, self.store, run_id, self.settings, {})))

    async def answer(self, run_id: str, *, approved: bool, budget: Amount | None, key: str | None) -> str:
        """Answer a run's question and go on with it. Returns why this server could not go on, if so.

        An approval also resumes the other runs that waited on the same shared budget.
        """
        info = await self._open_run(run_id)
        question = info.result.question
        if question is None or info.answer:
            raise Conflict(f"run {run_id} has no open question; it is {info.status}")
        if key not in (None, question.key):
            raise Conflict(f"run {run_id} is now asking something else")
        if budget is not None:
            budget = self._allowed(budget, Unit.USD if question.shared_budget else info.result.budget_unit)
        await offload(partial(self.store.answer, run_id, approved=approved, budget=budget))
        others = await offload(partial(self._approved_with, info)) if approved else []
        notes = []
        for each in (run_id, *others):
            try:
                await self.resume(each)
            except LoopwardenError as error:
                which = "the run" if each == run_id else f"run {each}"
                notes.append(f"The answer is saved, but this server did not resume {which}: {error}")
        return "\n".join(notes)

    def _approved_with(self, info: RunInfo) -> list[str]:
        question = info.result.question
        if not (question and question.shared_budget):
            return []
        return [
            other.run_id
            for other in self.store.runs(status="parked", limit=None)
            if other.answer
            and other.answer.key == question.key
            and other.run_id != info.run_id
            and other.request != "pause"
            and (other.answer.approved or is_superseded(self.store, other))
        ]

    async def say(self, run_id: str, text: str) -> None:
        check_said(text)
        await offload(partial(self.store.run, run_id))  # an unknown run is not found, and no conflict
        with _not_the_requests_fault():  # the run has ended
            await offload(partial(self.store.say, run_id, text))

    async def pause(self, run_id: str) -> None:
        await self._open_run(run_id)
        await offload(partial(self.store.request, run_id, "pause"))

    async def retry(self, run_id: str) -> None:
        if not can_retry(await offload(partial(self.store.run, run_id))):
            raise Conflict(f"run {run_id} is not waiting out a failure")
        await offload(partial(self.store.request, run_id, "retry"))

    async def cancel(self, run_id: str) -> None:
        await self._open_run(run_id)
        await offload(partial(launch.cancel, run_id, home=self.store))

    async def close(self) -> None:
        """Park every run that is being driven here."""
        self.closing = True
        while self._driving:  # asked again, as a run that has not begun cannot hear it
            for agent in self._driving.values():
                agent.pause()
            await asyncio.wait(self._driving, timeout=0.05)
        await self._apart.close()

    def _demo(self, *, priced: bool) -> Settings:
        """The server's bounds, but not its model, tools or workspace, and never its real money."""
        names = {name for name, option in OPTIONS.items() if option.group in (Group.MONEY, Group.LIMITS)}
        names = names - {"shared_budget"} if self.live else names | {"price"}
        settings = Settings().updated({name: getattr(self.settings, name) for name in names})
        return settings.updated(A_CENT_A_CALL) if priced and not settings.price else settings

    def _allowed(self, budget: Amount, unit: Unit) -> Decimal:
        amount = Decimal((dollars if unit is Unit.USD else count)(budget, "the budget"))
        own = Unit(self.settings.budget_unit)
        if not amount:
            raise UsageError("the budget must be more than zero")
        if self.highest is not None and (unit is not own or amount > self.highest):
            raise UsageError(f"this server allows a budget of at most {own.show(self.highest)}")
        return amount

    async def _open_run(self, run_id: str) -> RunInfo:
        info = await offload(partial(self.store.run, run_id))
        if info.result.state.terminal:
            raise Conflict(f"run {run_id} has ended")
        if info.parent:
            raise Conflict(f"run {run_id} is a sub-agent; steer its parent, {info.parent}")
        return info

    async def _drive(self, ready: launch.Ready) -> tuple[str, Drive]:
        if self.closing:
            raise Conflict("the server is shutting down")
        opened: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        @contextlib.asynccontextmanager
        async def tell_when_open(setup: Setup) -> AsyncIterator[None]:
            async def tell() -> None:
                if not opened.done():
                    opened.set_result(setup.controller.run_id)

            setup.controller.on_open(tell)
            yield

        ready.runner.extensions.insert(0, tell_when_open)  # ahead of slow openings, such as a first check
        ready.runner.extensions.append(launch.stay_awake)
        task = asyncio.create_task(ready.go())
        self._driving[task] = ready.runner
        task.add_done_callback(self._forget)
        either: list[asyncio.Future[Any]] = [opened, task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return opened.result() if opened.done() else task.result().run_id, task

    def _forget(self, task: Drive) -> None:
        del self._driving[task]
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, UsageError):
            log(logging.ERROR, "drive_failed", error=repr(error))
