"""Beginning a run's copy while the project is still being read.

Writing the files takes longer than all the rest of a start, and most are as in the last commit. So that
commit is checked out meanwhile. Afterwards only the files that differ from the first snapshot are corrected.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from loopwarden.processes import remove_tree
from loopwarden.workspace.store.folder import MANY_FILES
from loopwarden.workspace.store.git import ShouldStop, WorkspaceError, hide_from_git
from loopwarden.workspace.store.index import Index
from loopwarden.workspace.store.repository import Repository
from loopwarden.workspace.store.snapshots import Snapshots


@contextlib.contextmanager
def head_start(snapshots: Snapshots, own: Path, should_stop: ShouldStop) -> Iterator[Callable[[], str]]:
    """Write the copy in the run's `own` folder during the context. If that fails, nothing of it is left.

    It gives a function that waits for the files, and returns their tree, or "" if there are none.
    """
    failed, written, files = threading.Event(), "", 0

    def check_out() -> None:
        nonlocal written, files
        user = Repository(snapshots.root)
        tree = user.ask("rev-parse", "--verify", "--quiet", "HEAD:./")
        if not tree or user.ask("config", "--bool", "core.sparseCheckout") == "true":
            return
        try:
            (own / "copy").mkdir()
            index = Index(snapshots, own / "copy", own / "index")
            files = index.guess(tree, user.place("objects"), lambda: failed.is_set() or should_stop())
            written = tree
        except (WorkspaceError, OSError):  # as when the repository lacks an object
            remove_tree(own / "copy")

    def wait() -> str:
        thread.join()
        if files > MANY_FILES:  # no sooner, or the first snapshot would wait behind it
            threading.Thread(target=_flush, args=[own], daemon=True).start()
        return written

    remove_tree(own)
    make_own_folder(own)
    (thread := threading.Thread(target=check_out)).start()
    try:
        yield wait
    except BaseException:
        failed.set()
        thread.join()
        remove_tree(own)
        raise


def _flush(folder: Path) -> None:
    """Linux flushes the whole disk as it unmounts an overlay, so the first command would wait for this."""
    with contextlib.suppress(OSError, AttributeError), contextlib.ExitStack() as stack:  # only Linux has it
        stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
        ctypes.CDLL(None).syncfs(handle)


def make_own_folder(own: Path) -> None:
    own.parent.mkdir(mode=0o700, exist_ok=True)
    hide_from_git(own.parent)
    own.mkdir(exist_ok=True)
