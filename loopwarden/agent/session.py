"""One session of a run, from a start or a resume: an agent's parts, put around a Controller."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from loopwarden.agent import bounds
from loopwarden.agent.conversation import FOLD, Conversation
from loopwarden.agent.executor import Executor
from loopwarden.agent.extensions import Extension, Setup
from loopwarden.agent.guarding import Guarding
from loopwarden.agent.notifications import Notifications, forward, no_listeners
from loopwarden.agent.partial_result import partial_content
from loopwarden.agent.phases import Phases
from loopwarden.agent.planner import Planner
from loopwarden.agent.resume import check_still_priced, history, reconfigured
from loopwarden.amounts import Amount
from loopwarden.budget import Thresholds
from loopwarden.clock import Clock
from loopwarden.concurrency import offload, run_sync
from loopwarden.controller import Context, Controller, Slice
from loopwarden.controller.calling.fallbacks import Fallback
from loopwarden.controller.calling.model_call import check_priced
from loopwarden.controller.nesting.children import drive_child, slice_under
from loopwarden.controller.notifier import command_files
from loopwarden.errors import RunBusy, UsageError
from loopwarden.fsm import State
from loopwarden.guards import Guard
from loopwarden.guards.runner import GuardRunner
from loopwarden.journal import Result, RunSpec, Store, home_folder
from loopwarden.journal import events as ev
from loopwarden.journal.spec import OWN_PROGRAM, Need, NeedKind
from loopwarden.models import Model
from loopwarden.settings import CHANGEABLE, Settings
from loopwarden.text import check_length, encodable
from loopwarden.tools import Tool

SYSTEM = (
    "You are working on a goal by yourself, with nobody to ask. Use the tools, and learn from their "
    "errors. When the goal is met, or cannot be, give your final answer with no tool call."
)
LONGEST_GOAL = 1_000_000


@dataclass(frozen=True, slots=True)
class Parts:
    """What a session works with. It has no model if it only ends its run, or an outside program works."""

    store: Store
    settings: Settings = field(default_factory=Settings)
    extensions: Sequence[Extension] = ()
    notifications: Notifications = field(default_factory=no_listeners)
    clock: Clock | None = None
    model: Model | None = None
    tools: Sequence[Tool] = ()
    evaluate: Callable[..., Any] | None = None
    improve: Callable[..., Any] | None = None
    guards: Sequence[Guard | Callable[[], Guard]] = ()
    needs: tuple[Need, ...] = ()
    fallback: Fallback = ()


@dataclass(frozen=True, slots=True)
class Start:
    """How a session begins."""

    mode: Literal["run", "dry_run", "resume", "cancel"]
    run_id: str | None
    goal: str = ""
    continues: str | None = None
    say: str | None = None
    parent: Context | None = None
    slice: Slice | None = None
    queue: str | None = None
    as_tool: bool = False
    """Its parent's model is told of whatever ends it, and can go on without it."""
    store: Store | None = None
    """Where the run is kept, if not with its parent or in the agent's home."""
    budget: Amount | None = None
    """What the user gives a run that continues another."""
    takes_remainder: bool = False
    """Its budget is what the run that it continues had left."""
    changes: Mapping[str, Any] = field(default_factory=dict)
    """The settings that a resume changes for good."""
    from_step: int | None = None
    assignment: object = None
    """For a child that works on one task of a list, what its parent gives it."""

    @property
    def earlier(self) -> str | None:
        """The stored run that it takes up or continues."""
        return self.run_id if self.mode in ("resume", "cancel") else self.continues


class Session:
    def __init__(self, parts: Parts, start: Start) -> None:
        """It reads the store and may load the price list, so make it on a thread."""
        settings, model = parts.settings, parts.model
        self._parts, self._start = parts, start
        self._opened = self._pause_wanted = False
        self._resuming = start.mode in ("resume", "cancel")
        lists = (getattr(each, "tasks", None) for each in (settings, *parts.extensions))
        self._task_list = None if start.assignment else next(filter(None, lists), None)
        goal = start.goal or (list_goal(self._task_list) if self._task_list else "")
        self._spec, in_dollars = self._stored() if self._resuming else self._new()
        if model and (in_dollars or (start.parent and start.parent.dollar_capped)):
            check_priced(model)
            check_still_priced(parts.store.spec(start.continues) if start.continues else self._spec, model)
        if model and start.changes:
            self._spec = reconfigured(self._spec, settings, start.changes, model)
        self._resume_is_new = start.mode == "resume"
        self.controller = Controller(
            settings.budget,
            budget_unit=settings.budget_unit,
            thresholds=Thresholds(*settings.thresholds),
            home=parts.store,
            run_id=start.run_id,
            goal="" if self._resuming else _checked(goal, "the goal"),
            on_escalate=settings.on_escalate,
            shared_budget=None if self._resuming else settings.shared_budget,
            cooldown=settings.cooldown,
            parent=start.parent,
            clock=parts.clock,
            metadata=self._spec.to_metadata(),
            models=[model] if model else [],
            model_retries=settings.model_retries,
            tool_timeout=settings.tool_timeout,
            **(bounds.limits(settings, paid=True, defaults={}) if self._task_list else self._limits()),
        )
        if model:
            in_workspace = any(need.kind is NeedKind.WORKSPACE for need in parts.needs)
            self.controller.apply_settings(
                settings, fallback=parts.fallback, in_workspace=in_workspace, folder=self._spec.folder
            )
        else:
            with contextlib.suppress(UsageError):  # nothing may keep a run from being cancelled
                self.controller.apply_settings(settings.updated({"fallback": ()}), folder=self._spec.folder)
        if start.continues and start.takes_remainder:
            self.controller.context.lowlevel.take_remainder_of(start.continues)
        window = settings.context_window or (model and model.context_window) or settings.max_tool_output
        self.conversation = Conversation(
            longest_result=min(settings.max_tool_output, window), cache_window=settings.duplicate_window
        )
        self.controller.attach(FOLD, self.conversation)

    async def drive(self) -> Result:
        parts, start, controller = self._parts, self._start, self.controller
        setup = Setup(
            controller,
            parts.settings,
            self._spec.model,
            home_folder(parts.store),
            self._resuming,
            self._spec.dry_run,
            briefing=self.conversation,
        )
        setup.cancelling, setup.longest_result = start.mode == "cancel", self.conversation.longest_result
        setup.delegate, setup.assignment = self._delegate if self._task_list else None, start.assignment
        setup.add_tools(parts.tools)
        setup.trusted_files += command_files(parts.settings.notify_command, self._spec.folder)
        self._executor = Executor(setup.tools, self.conversation, parts.settings, parts.notifications)
        async with contextlib.AsyncExitStack() as stack:
            for model in (
                controller.context.lowlevel.with_fallbacks(parts.model).values() if parts.model else ()
            ):
                await stack.enter_async_context(model.connect())
            controller.on_open(self._open)
            controller.on_close(self._close)
            for extension in parts.extensions:
                await stack.enter_async_context(extension(setup))
            controller.on_close(self._closed)  # last, so that a pause still reaches a slow closing
            if parts.model:
                self._bind(setup, parts.model)
            forward(controller, parts.notifications)
            return await (controller.aresume if self._resuming else controller.arun)(slice=start.slice)

    def pause(self) -> None:
        self._pause_wanted = True
        if self._opened:
            self.controller.pause()

    async def _delegate(
        self, ctx: Context, run_id: str, goal: str, share: Mapping[str, Any], assignment: object
    ) -> Result:
        """Nobody is asked about the end of a child's share, and it does not rest there."""
        own: dict[str, Any] = {
            "tasks": None,
            "jobs": None,
            "on_escalate": "continue",
            "thresholds": (100,) * 4,
        }
        settings = self._parts.settings
        if settings.budget and (self._spec.paid or settings.budget_unit != "usd"):
            own["budget"] = "unlimited"  # ours binds it, and may be raised
        parts = replace(self._parts, settings=settings.updated({**own, **share}))

        def session(stored: bool) -> Session:
            start = Start("run", run_id, goal, parent=ctx, slice=slice_under(ctx), assignment=assignment)
            if stored:  # a resume may have changed the parent's settings since
                then, now = parts.store.spec(run_id).settings, parts.settings.to_dict()
                changes = {name: now.get(name) for name in CHANGEABLE if now.get(name) != then.get(name)}
                start = replace(start, mode="resume", changes=changes)
            return self._like_this(parts, start)

        async def drive(run_id: str, stored: bool) -> Result:
            child = await offload(partial(session, stored))
            result = await child.drive()
            if stop := child.controller.stopped_by_parent:
                raise stop
            return result

        return await drive_child(ctx, parts.store, run_id, drive)

    def _like_this(self, parts: Parts, start: Start) -> Session:
        return Session(parts, start)

    def _new(self) -> tuple[RunSpec, bool]:
        """The run's spec, and whether it has a cap in dollars."""
        parts, start = self._parts, self._start
        spec = RunSpec(
            parts.model.name if parts.model else "",
            parts.settings.to_dict(),
            parts.needs,
            start.continues,
            start.say and _checked(start.say, "the guidance"),
            start.queue,
            dry_run=start.mode == "dry_run",
            paid=bool(parts.model and not bounds.is_free(parts.model)),
            folder=_working_folder(),
            from_step=start.from_step,
        )
        return spec, bounds.in_dollars(parts.settings)

    def _stored(self) -> tuple[RunSpec, bool]:
        store = self._parts.store
        info = store.run(self._start.run_id or "")
        run_id, spec, policy = info.run_id, store.spec(info.run_id), store.started(info.run_id).policy
        if self._start.mode != "cancel" and not info.result.state.terminal:
            if info.parent and not self._start.parent:
                raise UsageError(f"run {run_id} is a sub-agent; resume its parent, {info.parent}")
            model = self._parts.model
            switching = "model" in self._start.changes or (model and model.name == spec.model)
            needs = (need for need in spec.needs if not (switching and need.kind is NeedKind.MODEL))
            if missing := ", ".join(str(need) for need in needs if not need.is_among(self._parts.needs)):
                cure = "resume it from code, with all that it needs"
                if spec.needs == OWN_PROGRAM.needs:
                    cure = f'call `controller.resume("{run_id}")` there'
                raise UsageError(f"run {run_id} needs {missing}; {cure}")
        return spec, bool(policy.shared_budget or (policy.cap and policy.unit == "usd"))

    def _limits(self) -> dict[str, Any]:
        model, defaults = self._parts.model, {} if self._resuming else bounds.DEFAULT_LIMITS
        return (
            bounds.limits(self._parts.settings, paid=not bounds.is_free(model), defaults=defaults)
            if model
            else {}
        )

    def _bind(self, setup: Setup, model: Model) -> None:
        parts, settings, conversation = self._parts, self._parts.settings, self.conversation
        if parts.evaluate:
            setup.on_evaluate(parts.evaluate)
        if parts.improve:
            setup.on_improve(parts.improve)
        if setup.delegate:
            return
        system = "\n\n".join([settings.system or SYSTEM, *setup.instructions])
        specs = [tool.spec for tool in setup.tools.values()]
        planner = Planner(
            setup.controller.context, model, system, specs, conversation, settings, parts.notifications
        )
        guarding = Guarding(GuardRunner(parts.guards, settings.stuck_threshold), conversation)
        Phases(setup, conversation, planner, self._executor, guarding).bind()

    async def _open(self, ctx: Context) -> None:
        self._opened = True
        if self._pause_wanted:
            self.controller.pause()
        if self._resume_is_new:  # only now that we have the lease, so that a refused resume changes nothing
            self._resume_is_new = False
            if self._start.changes:
                ctx.record(ev.Reconfigured(tuple(self._start.changes), self._spec.to_metadata()))
            if self._start.say:
                await offload(partial(self.controller.say, self._start.say), grace=None)
        source, say = self._spec.continues, self._spec.say
        if source and not self.conversation.inherited:
            longest = self.conversation.longest_result
            ctx.record(
                await offload(partial(history, self._parts.store, source, longest, self._spec.from_step))
            )
            ctx.record(ev.Told(say, "user") if say else ev.Told("Go on with the goal."))

    async def _close(self, ctx: Context) -> None:
        state = ctx.result.state
        if state is State.DRAIN:
            self._executor.abandon_pending(ctx)
            for child in await offload(
                partial(self._parts.store.unfinished_children, ctx.run_id), grace=None
            ):
                await offload(partial(cancel_with, Parts(self._parts.store), child), grace=None)
        awaits_verdict = state is State.COOLDOWN and self.conversation.answer is not None
        if state in (State.DRAIN, State.COOLDOWN) and self._spec.model and not awaits_verdict:
            self._offer_partial(ctx)

    def _offer_partial(self, ctx: Context) -> None:
        ctx.offer(partial_content(self.conversation))

    async def _closed(self) -> None:
        self._opened = False


def cancel(store: Store, run_id: str, drive: Callable[[Start], Coroutine[Any, Any, Result]]) -> Result:
    """End a run. One that is being driven is asked to end, and does so within a second."""
    info = store.request(run_id, "cancel")
    if not info.live and not info.result.state.terminal:
        with contextlib.suppress(RunBusy):
            return run_sync(drive(Start("cancel", run_id)))
    return info.result


def cancel_with(parts: Parts, run_id: str) -> Result:
    """The same with no agent, and so with no need of the run's model, key or tools."""
    return cancel(parts.store, run_id, lambda start: Session(parts, start).drive())


def list_goal(file: str | os.PathLike[str]) -> str:
    """The goal of a run that has a task list, if the user gives none."""
    return f"The tasks in {os.path.basename(file)}"


def _working_folder() -> str | None:
    with contextlib.suppress(OSError):  # it may have been deleted
        return os.getcwd()
    return None


def _checked(text: str, what: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise UsageError(f"{what} is empty")
    check_length(text, what, LONGEST_GOAL)
    return encodable(text)
