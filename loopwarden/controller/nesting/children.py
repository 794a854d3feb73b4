"""Driving a run that is started from another run's callback or tool, as one call of that parent's."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from loopwarden.concurrency import offload
from loopwarden.controller.context import Context
from loopwarden.controller.driver import Slice
from loopwarden.controller.interrupts import Stop, Wait
from loopwarden.controller.nesting import family
from loopwarden.controller.replaying import replay
from loopwarden.controller.run import Run
from loopwarden.errors import StoreError, UnknownRun, UsageError
from loopwarden.journal import Reason, Result, Store
from loopwarden.journal import events as ev
from loopwarden.journal.codec import plain
from loopwarden.journal.location import IN_MEMORY, open_store
from loopwarden.text import brief
from loopwarden.tools import ToolError

DEEPEST = 4
"""How many levels of children a run may have beneath it."""

Drive = Callable[[str, bool], Awaitable[Result]]
"""Drives the child with this id. It is told whether the store has that run already."""


@dataclass(frozen=True, slots=True)
class Child:
    """What a callback asks for when it starts a run."""

    runner: object
    """The Agent or the Controller."""
    request: Sequence[object]
    """What makes it the same child when the callback is entered again."""
    code: Sequence[object]
    """Its functions, which also count if the callback has made the runner."""
    write: str
    """How to name it in a question, if it can have an effect that must not be repeated."""
    store: Store | None
    drive: Drive
    run_id: str | None = None
    """If the user has chosen one."""
    stored: bool = False
    """The user has asked to resume it."""


async def run_child(parent: Context, child: Child) -> Result:
    """Run it as a call of the parent's. A callback that is entered again gets the same child."""
    run = parent._run
    run.open()
    scope = run.scope

    async def call() -> Result:
        exists = child.run_id is not None and await _exists(child.store, child.run_id, needed=child.stored)
        description = replay.describe(run, scope)
        code = description.name(child.runner) or list(map(description.of, child.code))
        # Without a store, another process may have run under our id, and its children are not ours.
        owner = run.fold.run_id if run.recorder.store else run.recorder.token
        in_format_2 = scope.key(owner, child.request)[:16]
        key = replay.claim(run, scope, owner, child.request, child.run_id, code)
        run_id = child.run_id or key[:16]
        if child.run_id is None and await _exists(child.store, in_format_2):
            run_id = in_format_2
        if key not in run.fold.children:
            if exists and not child.stored:  # or it would give the result of other work
                raise UsageError(f"run {run_id} already exists; choose another id, or leave it out")
            if child.write:
                await replay.check_new_write(run, scope, key, child.write)
            run.recorder.record(ev.ChildStarted(key, scope.name, child.write))
            await run.commit()
        with description.in_use():
            result = await drive_child(parent, child.store, run_id, child.drive)
        if result.stop_reason is Reason.ERROR and child.run_id is None:
            run.unusable.append(key)
        return result

    return await scope.call(call)


async def run_controller(
    parent: Context,
    run: Run,
    controller: object,
    drive: Callable[[Slice | None], Awaitable[Result]],
    *,
    has_own_id: bool,
    source: str | None = None,
    prepare: Callable[[], Awaitable[None]] | None = None,
) -> Result:
    """Run a plain Controller as a child. If it continues `source`, `prepare` is called before it starts."""
    recorder, above, started, phases = run.recorder, parent._run, run.started, run.handlers.values()
    if recorder.store is None and not recorder.seq:  # or the callback's next entry would begin it again
        recorder.store = above.scratch_store = above.scratch_store or open_store(IN_MEMORY)

    async def drive_as(run_id: str, stored: bool) -> Result:
        if not recorder.seq:
            recorder.run_id, run.resuming = run_id, stored
            if prepare and not stored:
                await prepare()
        result = await drive(slice_under(parent))
        if stop := family.stopped_by_parent(run):  # or the parent would loop for ever
            raise stop
        return result

    child = Child(
        controller,
        [started.goal, plain(started.metadata), source, [len(handlers) for handlers in phases]],
        [handler.callback.function for handlers in phases for handler in handlers],
        f"a Controller ({brief(started.goal)})" if started.goal else "a Controller",
        recorder.store,
        drive_as,
        recorder.run_id if has_own_id or (run.resuming and not recorder.seq) else None,
        run.resuming or bool(recorder.seq),
    )
    return await run_child(parent, child)


def slice_under(parent: Context | None) -> Slice | None:
    """Under a scheduler, a child parks for long waits only, and its parent then parks too."""
    return (lambda: False) if parent and parent.scheduled else None


async def drive_child(parent: Context, store: Store | None, run_id: str, drive: Drive) -> Result:
    """Start the child, or go on with it. Whatever parks it, or breaks the cap, is raised in the parent."""
    if parent.depth >= DEEPEST:
        raise ToolError(f"sub-agents go at most {DEEPEST} deep; do this task yourself", "too_deep")
    result = await drive(run_id, await _exists(store, run_id))
    if result.stop_reason is Reason.STORE_FAILED:
        raise StoreError(result.detail)
    if result.stop_reason is Reason.OVERSPEND:  # the child has spent under our cap too
        raise Stop(Reason.OVERSPEND, result.detail)
    if result.parked:  # not an error, or the caller would retry what the child has already retried
        left = result.resume_at and max(0.0, result.resume_at - time.time())
        raise Wait(result.stop_reason or Reason.PAUSED, result.detail, left)
    return result


async def _exists(store: Store | None, run_id: str, *, needed: bool = False) -> bool:
    try:
        return bool(store and await offload(partial(store.run, run_id)))
    except UnknownRun:
        if needed:
            raise
        return False
