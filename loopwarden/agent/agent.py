"""A model, tools and checks, ready to be run on any number of goals."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterable
from functools import partial
from types import EllipsisType
from typing import Any, TypeVar, overload

from loopwarden.agent.extensions import Extension
from loopwarden.agent.notifications import DryRun, Topic, no_listeners
from loopwarden.agent.resume import (
    OF_THE_MODEL,
    carried_over,
    changed,
    checked_changes,
    continuation,
    switched,
)
from loopwarden.agent.session import Parts, Session, Start, cancel
from loopwarden.agent.subagents import delegating_tool, outer_run, run_child
from loopwarden.amounts import Amount
from loopwarden.clock import Clock
from loopwarden.concurrency import offload, run_sync
from loopwarden.controller import Context, Slice, Wait
from loopwarden.controller.fallbacks import listed
from loopwarden.errors import UsageError
from loopwarden.guards import Guard
from loopwarden.journal import Home, Reason, Result, RunSpec, Stats, Store, open_store
from loopwarden.journal.events import Replied, Started
from loopwarden.journal.inbox import check_said
from loopwarden.journal.spec import OWN_PROGRAM, Need, Part
from loopwarden.models import HttpModel, Model, Price
from loopwarden.models.demo import DemoModel
from loopwarden.settings import OPTIONS, Group, Settings, known_name
from loopwarden.tools import BUILT_IN, Tool, ToolContext, tool

F = TypeVar("F", bound=Callable[..., Any])
Parent = Context | ToolContext | None | EllipsisType


class Agent:
    """A model with its tools and checks. One agent can work on any number of goals.

    docs/agent.md describes the arguments. Further keywords are the fields of `Settings`.
    """

    has_own_output = False
    """Whether its runs write to our standard output, as a wrapped command does."""

    def __init__(
        self,
        model: str | Model | None = None,
        tools: Iterable[Tool | Agent | Callable[..., Any]] | None = None,
        *,
        evaluate: Callable[..., Any] | None = None,
        improve: Callable[..., Any] | None = None,
        guards: Iterable[Guard | Callable[[], Guard]] = (),
        extensions: Iterable[Extension] = (),
        home: Home | None = None,
        name: str = "agent",
        clock: Clock | None = None,
        settings: Settings | None = None,
        **options: Any,
    ) -> None:
        named = {"model": model} if isinstance(model, str) else {}
        # Settings hold only names, so a list with a model in it is kept beside them.
        fallback = listed(options.get("fallback") or ())
        self._fallback = fallback if any(not isinstance(each, str) for each in fallback) else ()
        options |= {"fallback": () if self._fallback else fallback} if fallback else {}
        self.settings = (settings or Settings()).updated(options | named)
        self.guards, self.extensions = list(guards), list(extensions)
        for key in self.settings.to_dict():  # ignoring `until` would pass unchecked work
            if OPTIONS[key].group is Group.CODING_AGENTS:
                raise UsageError(f"{key} is for an outside program: use loopwarden.outside.CodingAgent")
            extended = OPTIONS[key].group is Group.WORKSPACE or key in ("mcp", "otel")
            if (extended and (key in options or not self.extensions)) or (key == "tools" and tools is None):
                raise UsageError(
                    f"{key} needs an extension: pass one in extensions=[...], "
                    "or make the agent with loopwarden.launch.build"
                )
        self.model = model_for(self.settings) if model is None or isinstance(model, str) else model
        self._named = self.model is not model
        if self.settings.price and self.model is model:
            raise UsageError(
                "price goes with a model's name; for a model object, set the price on that object"
            )
        self._given = set(OPTIONS) if settings else {known_name(key, OPTIONS) for key in options}
        self._given |= OF_THE_MODEL if self.model is model else set()
        self.tools = list(BUILT_IN) if tools is None else [_tool(each) for each in tools]
        self.evaluate, self.improve = evaluate, improve
        self.name, self.clock = name, clock
        self.notifications = no_listeners()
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

    def lacks(self, started: Started) -> list[str]:
        """What the run that began so had, and this agent has not."""
        return list(map(str, self.missing(RunSpec.of(started) or OWN_PROGRAM)))

    def missing(self, spec: RunSpec) -> list[Need]:
        return [need for need in spec.needs if need not in self._needs()]

    def run(self, goal: str, *, run_id: str | None = None, parent: Parent = ...) -> Result:
        """Work on a goal until the run completes, stops or parks.

        With a callback's context as `parent`, it is a child run, under the caps of that callback's run.
        """
        if context := _context(parent):
            return context.lowlevel.block_on(partial(self._child, context, goal, run_id), "agent.arun(...)")
        return run_sync(
            self._drive(Start("run", run_id, goal, outer=None if parent is None else outer_run()))
        )

    async def arun(
        self, goal: str, *, run_id: str | None = None, slice: Slice | None = None, parent: Parent = ...
    ) -> Result:
        """`run`, for a coroutine.

        With a `slice` of time, the run parks after that time or in any long wait, so that a scheduler can
        resume it.
        """
        if context := _context(parent):
            return await self._child(context, goal, run_id)
        return await self._drive(
            Start("run", run_id, goal, slice=slice, outer=None if parent is None else outer_run())
        )

    def enqueue(self, goal: str, *, queue: str, run_id: str | None = None) -> Result:
        """Record a new run, parked before any work, for the scheduler behind `queue` to resume."""

        def park() -> None:
            raise Wait(Reason.HANDOVER, "waiting for a worker")

        controller = self._session(Start("run", run_id, goal, queue=queue), {}).controller
        controller.on_open(park)
        return controller.run()

    def resume(self, run_id: str, *, say: str | None = None, **changes: Any) -> Result:
        """Go on with a parked or interrupted run, under its stored bounds and settings.

        Further keywords, such as `model="provider:name"`, change those settings for the rest of the run.
        """
        return run_sync(self.aresume(run_id, say=say, **changes))

    async def aresume(
        self, run_id: str, *, slice: Slice | None = None, say: str | None = None, **changes: Any
    ) -> Result:
        """`resume`, for a coroutine. `slice` is as in `arun`."""
        say, changes = None if say is None else check_said(say), checked_changes(changes, self.settings)
        start = Start("resume", run_id, say=say, slice=slice, outer=outer_run(), changes=changes)
        return await self._drive(start)

    def continue_from(
        self,
        source: str,
        *,
        say: str | None = None,
        budget: Amount | None = None,
        run_id: str | None = None,
        from_step: int | None = None,
    ) -> Result:
        """Start a new run from an ended one's history, by default with what was left of its budget.

        With `from_step`, the history and the workspace are those of that step, and the run may be parked.
        """
        return run_sync(
            self.acontinue_from(source, say=say, budget=budget, run_id=run_id, from_step=from_step)
        )

    async def acontinue_from(
        self,
        source: str,
        *,
        say: str | None = None,
        budget: Amount | None = None,
        run_id: str | None = None,
        from_step: int | None = None,
    ) -> Result:
        """`continue_from`, for a coroutine."""
        goal, changes = await offload(
            partial(continuation, self.store, source, from_step, self.settings, budget)
        )
        start = Start("run", run_id, goal, source, say, outer=outer_run(), from_step=from_step)
        return await self._drive(start, **changes)

    def dry_run(self, goal: str) -> DryRun:
        """Make the first planning call, which is charged, and run no tool."""
        result = run_sync(self._drive(Start("dry_run", None, goal, outer=outer_run())))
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
        read_only = not self.extensions and all(each.read_only for each in self.tools)
        return delegating_tool(self._drive, name or self.name, description, read_only=read_only)

    def _needs(self) -> tuple[Need, ...]:
        code = {
            "an evaluate callback": self.evaluate,
            "an improve callback": self.improve,
            "its guards": self.guards,
        }
        return (
            Need(Part.MODEL, self.model.name),
            *(Need(Part.TOOL, each.name) for each in self.tools),
            *(Need(Part.EXTENSION, str(each.need)) for each in self.extensions if hasattr(each, "need")),
            *(Need(Part.CODE, name) for name, has in code.items() if has),
        )

    async def _child(self, parent: Context, goal: str, run_id: str | None) -> Result:
        if run_id is not None:  # a second call under that id would get the first one's result
            raise UsageError("a child's id is made by its parent; leave out run_id, and read the result's")

        async def drive(made_id: str) -> Result:
            start = Start("run", None, goal, parent=parent, stops_parent=True)
            return await run_child(self._drive, self._store_for(start), start, made_id)

        return await parent.lowlevel.child((self.name, self.needs, self.settings.system, goal), drive)

    def _store_for(self, start: Start) -> Store:
        """A child's run is kept with its parent's."""
        return (start.parent and start.parent.store) or self.store

    def _session(self, start: Start, changes: dict[str, Any]) -> Session:
        """A run that is resumed or continued gets the settings on its record, where the agent has none."""
        store, settings, model = self._store_for(start), self.settings, self.model
        parts = Parts(store, settings, self.extensions, self.notifications, self.clock)
        if start.mode == "cancel":
            return Session(parts, start)
        if earlier := start.run_id if start.mode == "resume" else start.continues:
            settings = carried_over(settings, self._given, model.name, store.spec(earlier))
            if start.mode == "resume":
                settings = changed(settings.updated(switched(store, earlier, model.name)), start.changes)
            same_model = settings.model in (self.settings.model, model.name)
            if not same_model or any(getattr(settings, n) != getattr(self.settings, n) for n in OF_THE_MODEL):
                if same_model and not self._named:
                    raise UsageError("the model is an object, so change its settings on that object")
                model = model_for(settings)
        code: dict[str, Any] = {
            name: getattr(self, name) for name in ("tools", "evaluate", "improve", "guards")
        }
        code["fallback"] = () if "fallback" in start.changes else self._fallback
        settings = settings.updated(changes) if changes else settings
        return Session(
            dataclasses.replace(parts, settings=settings, model=model, needs=self._needs(), **code), start
        )

    async def _drive(self, start: Start, **changes: Any) -> Result:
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
        if start.stops_parent and (stop := session.controller.stopped_by_parent):
            raise stop
        return result


def _context(parent: Parent) -> Context | None:
    context = parent.run if isinstance(parent, ToolContext) else parent
    if not isinstance(context, Context | None | EllipsisType):
        raise UsageError(f"parent takes a callback's context or a ToolContext, not {parent!r:.60}")
    return context if isinstance(context, Context) else None


def model_for(settings: Settings) -> Model:
    """The model that the settings name."""
    if settings.model == "demo":
        return DemoModel(price=settings.price)
    thinking: Any = settings.thinking
    return HttpModel(
        settings.model,
        base_url=settings.base_url,
        headers=settings.header,
        price=settings.price and Price(*settings.price),
        stream=settings.stream,
        thinking=thinking,
        timeout=settings.request_timeout,
        context_window=settings.context_window,
    )


def _tool(value: Tool | Agent | Callable[..., Any]) -> Tool:
    return value if isinstance(value, Tool) else value.as_tool() if isinstance(value, Agent) else tool(value)
