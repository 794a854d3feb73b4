"""Starting, resuming, continuing and steering runs, whoever does their work."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, overload

from loopwarden.agent.extensions import Extension
from loopwarden.agent.notifications import DryRun, Topic, no_listeners
from loopwarden.agent.resume import checked_changes, continuation
from loopwarden.agent.session import Session, Start, cancel
from loopwarden.agent.subagents import as_child, delegating_tool
from loopwarden.amounts import Amount
from loopwarden.clock import Clock
from loopwarden.concurrency import offload, run_sync
from loopwarden.controller import Context, Slice, Wait
from loopwarden.controller.calls import must_not_repeat
from loopwarden.controller.nesting.children import Child, run_child
from loopwarden.controller.nesting.parent_lookup import Parent, parent_of
from loopwarden.errors import UnknownRun, UsageError
from loopwarden.journal import Home, Reason, Result, RunSpec, Stats, Store, open_store
from loopwarden.journal.events import Replied
from loopwarden.journal.inbox import check_said
from loopwarden.journal.spec import Need
from loopwarden.settings import OPTIONS, Settings, known_name
from loopwarden.text import brief
from loopwarden.tools import BUILT_IN, Tool

F = TypeVar("F", bound=Callable[..., Any])


class Runner(ABC):
    """It works on any number of goals. An `Agent`, a `CodingAgent` and a `Wrapper` each have its methods."""

    def __init__(
        self,
        name: str,
        settings: Settings | None,
        options: Mapping[str, Any],
        extensions: Iterable[Extension],
        home: Home | None,
        clock: Clock | None,
    ) -> None:
        self.name, self.clock, self.extensions = name, clock, list(extensions)
        self.settings = (settings or Settings()).updated(options)
        self.notifications = no_listeners()
        self._given = set(OPTIONS) if settings else {known_name(key, OPTIONS) for key in options}
        self._home = home
        self._store: Store | None = None
        self._results: dict[str, Result] = {}
        self._sessions: set[Session] = set()
        self._lock = threading.Lock()

    @property
    def store(self) -> Store:
        """The store that has this agent's runs. It is opened on first use."""
        with self._lock:
            self._store = self._store or open_store(self._home)
            return self._store

    @property
    def needs(self) -> list[str]:
        """What an agent must have to resume this one's runs. A missing check would pass bad work."""
        return list(map(str, self._needs()))

    def missing(self, spec: RunSpec) -> list[Need]:
        return [need for need in spec.needs if not need.is_among(self._needs())]

    def run(self, goal: str = "", *, run_id: str | None = None, parent: Parent = ...) -> Result:
        """Work on a goal until the run completes, stops or parks. With a task list, the goal is optional.

        From a callback or a tool it is a child run, under that run's caps, unless `parent` is None.
        """
        _check_id(run_id, parent)
        return self._block_on(partial(self._begin, Start("run", run_id, goal)), parent, "arun")

    async def arun(
        self, goal: str = "", *, run_id: str | None = None, slice: Slice | None = None, parent: Parent = ...
    ) -> Result:
        """`run`, for a coroutine.

        With a `slice` of time, the run parks after that time or in any long wait, so that a scheduler can
        resume it.
        """
        _check_id(run_id, parent)
        return await self._begin(Start("run", run_id, goal, slice=slice), parent)

    def enqueue(self, goal: str, *, queue: str, run_id: str | None = None) -> Result:
        """Record a new run, parked before any work, for the scheduler behind `queue` to resume."""

        def park() -> None:
            raise Wait(Reason.HANDOVER, "waiting for a worker")

        controller = self._session(Start("run", run_id, goal, queue=queue), {}).controller
        controller.on_open(park)
        return controller.run()

    def resume(self, run_id: str, *, say: str | None = None, parent: Parent = ..., **changes: Any) -> Result:
        """Go on with a parked or interrupted run, under its stored bounds and settings.

        Further keywords, such as `model="provider:name"`, change those settings for the rest of the run.
        """
        return self._block_on(partial(self.aresume, run_id, say=say, **changes), parent, "aresume")

    async def aresume(
        self,
        run_id: str,
        *,
        slice: Slice | None = None,
        say: str | None = None,
        parent: Parent = ...,
        **changes: Any,
    ) -> Result:
        """`resume`, for a coroutine. `slice` is as in `arun`."""
        say, changes = None if say is None else check_said(say), checked_changes(changes, self.settings)
        return await self._begin(Start("resume", run_id, say=say, slice=slice, changes=changes), parent)

    def continue_from(
        self,
        source: str,
        *,
        say: str | None = None,
        budget: Amount | None = None,
        run_id: str | None = None,
        from_step: int | None = None,
        parent: Parent = ...,
    ) -> Result:
        """Start a new run from an ended one's history, by default with what was left of its budget.

        With `from_step`, the history and the workspace are those of that step, and the run may be parked.
        """
        begin = partial(
            self.acontinue_from, source, say=say, budget=budget, run_id=run_id, from_step=from_step
        )
        return self._block_on(begin, parent, "acontinue_from")

    async def acontinue_from(
        self,
        source: str,
        *,
        say: str | None = None,
        budget: Amount | None = None,
        run_id: str | None = None,
        from_step: int | None = None,
        parent: Parent = ...,
    ) -> Result:
        """`continue_from`, for a coroutine."""
        parent = parent_of(parent, self)
        store = await offload(partial(self._store_with, source, parent))
        start = Start("run", run_id, "", source, say, store=store, from_step=from_step, budget=budget)
        return await self._begin(start, parent)

    def dry_run(self, goal: str) -> DryRun:
        """Make the first planning call, which is charged, and run no tool."""
        result = self._block_on(
            partial(self._begin, Start("dry_run", None, goal, store=self.store)), ..., "arun"
        )
        entries = self.store.events(result.run_id, kinds=[Replied.kind])
        plans = [entry.event.message for entry in entries if isinstance(entry.event, Replied)]
        return DryRun(plans[-1].calls, plans[-1].text, result) if plans else DryRun((), "", result)

    def approve(self, run_id: str, budget: Amount | None = None) -> None:
        """Say yes to a parked run's question, and optionally raise its cap to a new total."""
        self.store.answer(run_id, approved=True, budget=budget)

    def deny(self, run_id: str) -> None:
        """Say no to a parked run's question."""
        self.store.answer(run_id, approved=False)

    def say(self, run_id: str, text: str) -> None:
        """Tell a live or parked run something, wherever it is driven. The model gets it at its next step."""
        self.store.say(run_id, text)

    def pause(self, run_id: str | None = None) -> None:
        """Park a run, wherever it is driven, or with no id all that this agent is driving."""
        if run_id:
            self.store.request(run_id, "pause")
        for session in list(self._sessions):
            if run_id in (None, session.controller.run_id):
                session.pause()

    def cancel(self, run_id: str) -> Result:
        """End a run. One that is being driven ends within a second of this returning."""
        return cancel(self.store, run_id, self._drive)

    @overload
    def on(self, topic: Topic) -> Callable[[F], F]: ...

    @overload
    def on(self, topic: Topic, listener: F) -> F: ...

    def on(self, topic: Topic, listener: Callable[..., Any] | None = None) -> Any:
        """Listen to a topic, by a call or as a decorator. A listener that raises changes nothing."""
        if topic not in self.notifications:
            raise UsageError(f"there is no event {topic!r}; the events are {', '.join(self.notifications)}")
        if listener is None:
            return partial(self.on, topic)
        self.notifications[topic].add(listener)
        return listener

    def stats(self) -> Stats:
        """Totals over the runs that this object has driven since it was made or reset."""
        return Stats.of(list(self._results.values()))

    def reset(self) -> None:
        """Start the stats afresh. Runs share no other state, and the journal keeps everything."""
        self._results.clear()

    def as_tool(self, name: str | None = None, description: str = "") -> Tool:
        """This agent as another's tool, with its own guards but the caller's budget and limits."""
        tools = self._tools()
        read_only = tools is not None and not self.extensions and all(each.read_only for each in tools)
        return delegating_tool(self._drive, name or self.name, description, read_only=read_only)

    def _block_on(
        self, begin: Callable[..., Coroutine[Any, Any, Result]], parent: Parent, instead: str
    ) -> Result:
        if context := parent_of(parent, self):
            return context.lowlevel.block_on(partial(begin, parent=context), f"agent.{instead}(...)")
        return run_sync(begin(parent=None))

    async def _begin(self, start: Start, parent: Parent) -> Result:
        """Drive a run by itself, or as a child."""
        if (context := parent_of(parent, self)) is None:
            return await self._drive(start)
        start, resuming = dataclasses.replace(start, parent=context), start.mode == "resume"
        if resuming:
            store = await offload(partial(self._store_with, start.run_id or "", context))
            start = dataclasses.replace(start, store=store)
        request: list[object] = [self.name, self.needs, self.settings.system, start.goal]
        request += [start.continues, start.say, start.from_step] if start.continues else []
        request += [start.mode] if start.mode == "dry_run" else []
        tools = self._tools()
        unknown = tools is None or self.extensions or any(self._callbacks())
        writes = unknown or any(must_not_repeat(each) and each not in BUILT_IN for each in tools or ())
        child = Child(
            self,
            request,
            [*(tools or ()), *self._callbacks()],
            f"the agent {self.name} ({brief(start.goal or start.continues or start.run_id or '')})"
            if writes
            else "",
            await offload(partial(self._store_for, start)),
            partial(as_child, self._drive, start),
            start.run_id,
            resuming,
        )
        return await run_child(context, child)

    def _store_for(self, start: Start) -> Store:
        """A child's run is kept with its parent's."""
        return start.store or (start.parent and start.parent.store) or self.store

    def _store_with(self, run_id: str, parent: Context | None) -> Store:
        """The store that has this run, which may be an earlier child of the parent's."""
        with contextlib.suppress(UnknownRun):
            if parent and parent.store and parent.store.run(run_id):
                return parent.store
        return self.store

    async def _drive(self, start: Start) -> Result:
        changes: dict[str, Any] = {}
        if start.continues and start.mode == "run":
            terms = self._store_for(start), start.continues, start.from_step, self.settings, start.budget
            goal, changes = await offload(partial(continuation, *terms))
            takes_remainder = start.budget is None and "budget" in changes
            start = dataclasses.replace(start, goal=goal, takes_remainder=takes_remainder)
        session = await offload(partial(self._session, start, changes))
        self._sessions.add(session)
        try:
            result = await session.drive()
        finally:
            self._sessions.discard(session)
        self._results[result.run_id] = dataclasses.replace(result, content="")
        if result.stop_reason is not Reason.HANDOVER and result.resume_at is None:  # it needs a person
            await self.notifications["complete" if result.state.terminal else "waiting"].tell(result)
        # A child that hits its parent's cap stops the parent too, which would otherwise loop for ever.
        if not start.as_tool and (stop := session.controller.stopped_by_parent):
            raise stop
        return result

    @abstractmethod
    def _needs(self) -> tuple[Need, ...]: ...

    @abstractmethod
    def _session(self, start: Start, changes: dict[str, Any]) -> Session:
        """`changes` are to the settings of a run that continues another."""

    def _tools(self) -> Sequence[Tool] | None:
        """All that its runs can do, beside what its extensions do. None if that is not known."""
        return None

    def _callbacks(self) -> list[object]:
        return []


def _check_id(run_id: str | None, parent: Parent) -> None:
    if run_id is not None and parent not in (None, ...):
        raise UsageError("a child's id is made by its parent; leave out run_id, and read the result's")
