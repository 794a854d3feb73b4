"""Beginning a run's copy while the project is still being read.

Writing the files takes as long as reading them, and most are as in the last commit. So that commit is checked
out meanwhile. Once the first snapshot is there, only the files that differ from it are written or removed.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from loopwarden.processes import remove_tree
from loopwarden.workspace.store.git import ShouldStop, WorkspaceError, hide_from_git
from loopwarden.workspace.store.index import Index
from loopwarden.workspace.store.repository import Repository
from loopwarden.workspace.store.snapshots import Snapshots


@contextlib.contextmanager
def head_start(snapshots: Snapshots, own: Path, should_stop: ShouldStop) -> Iterator[None]:
    """Fill the copy in the run's `own` folder during the context. If either fails, nothing of it is left."""
    failed = threading.Event()

    def check_out() -> None:
        user = Repository(snapshots.root)
        tree = user.ask("rev-parse", "--verify", "--quiet", "HEAD:./")
        if not tree or user.ask("config", "--bool", "core.sparseCheckout") == "true":
            return
        try:
            make_own_folder(own)
            (own / "copy").mkdir()
            index = Index(snapshots, own / "copy", own / "index")
            index.guess(tree, user.place("objects"), lambda: failed.is_set() or should_stop())
        except (WorkspaceError, OSError):  # as when the repository lacks an object
            remove_tree(own)

    remove_tree(own)
    (thread := threading.Thread(target=check_out)).start()
    try:
        yield
    except BaseException:
        failed.set()
        raise
    finally:
        thread.join()
        if failed.is_set():
            remove_tree(own)


def make_own_folder(own: Path) -> None:
    own.parent.mkdir(mode=0o700, exist_ok=True)
    hide_from_git(own.parent)
    own.mkdir(exist_ok=True)
