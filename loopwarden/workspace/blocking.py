"""Work on files, from a run: on a thread, and so that a failure parks the run."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from loopwarden.concurrency import offload
from loopwarden.controller import Context, Wait
from loopwarden.journal import Reason
from loopwarden.workspace.store.git import ShouldStop, WorkspaceError

T = TypeVar("T")

FOLDER_ERRORS = (WorkspaceError, OSError)
CLOSING_SECONDS = 5.0
"""How long the last snapshot of a run may keep a cancel, a pause or a timeout waiting."""


async def blocking(function: Callable[..., T], *arguments: object) -> T:
    """Run it on a thread. A cancel waits for it, so a folder is never left half changed."""
    return await offload(partial(function, *arguments), grace=None)


async def cancellable(ctx: Context, function: Callable[[ShouldStop], T], *, unhurried: bool) -> T:
    """Run it on a thread, and give it a function that says whether it should stop.

    It should stop when this task is cancelled. No task is cancelled while a run closes, so it should also
    stop a few seconds after an interruption, unless it is `unhurried`.
    """
    cancelled, last_wanted = threading.Event(), time.monotonic()

    def should_stop() -> bool:
        nonlocal last_wanted
        if unhurried or not ctx.interrupted:
            last_wanted = time.monotonic()
        return cancelled.is_set() or time.monotonic() - last_wanted > CLOSING_SECONDS

    return await offload(partial(function, should_stop), on_cancel=cancelled.set, grace=None)


@contextlib.contextmanager
def parking() -> Iterator[None]:
    """A person can cure a full disk or a locked folder, so neither may end the run."""
    try:
        yield
    except FOLDER_ERRORS as error:
        why = f"the workspace or its snapshots cannot be written: {error}"
        raise Wait(Reason.FOLDER_FAILED, why) from error
