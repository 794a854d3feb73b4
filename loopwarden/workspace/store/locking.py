"""Who may use a project at once. The locks are the kernel's, so they go when their process does."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from loopwarden.errors import RunBusy
from loopwarden.workspace.store.git import ShouldStop, check_not_stopped


@contextlib.contextmanager
def claimed(root: Path, *, alone: bool) -> Iterator[None]:
    """Use a project. Any number of runs can, from any home, unless one of them must have it `alone`."""
    with contextlib.ExitStack() as stack:
        for folder in (root, *root.parents):
            if not _lock(folder, stack, alone=alone and folder == root):
                raise RunBusy(f"another run is working on {folder}; wait for it, or pause it")
        yield


@contextlib.contextmanager
def turn(store: Path, should_stop: ShouldStop | None = None) -> Iterator[None]:
    """Wait until nobody else is reading or writing the project that has this snapshot store."""
    store.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    store.mkdir(exist_ok=True)
    while True:
        with contextlib.ExitStack() as stack:
            if _lock(store, stack, alone=True):
                yield
                return
        check_not_stopped(should_stop)
        time.sleep(0.05)


def _lock(folder: Path, stack: contextlib.ExitStack, *, alone: bool) -> bool:
    import fcntl

    try:
        handle = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, handle)
        fcntl.flock(handle, fcntl.LOCK_NB | (fcntl.LOCK_EX if alone else fcntl.LOCK_SH))
        stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # a child may have a copy of the handle
    except BlockingIOError:
        return False
    except OSError:  # a folder that we may not list, or a file system without locks
        pass
    return True
