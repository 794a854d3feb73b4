"""Giving a worker an earlier version of some files, with its own changes to them kept for afterwards.

A file says what was lent. Each snapshot ends the loan first, so no version ever lacks those changes.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Collection
from pathlib import Path

from loopwarden.log import log
from loopwarden.workspace.store.folder import Folder
from loopwarden.workspace.store.merging import merge
from loopwarden.workspace.store.writing import write
from loopwarden.workspace.wording import listed

_FILE = "lent.json"


def lend(folder: Folder, own: Path, now: str, earlier: str, paths: Collection[str]) -> None:
    """The folder must be the snapshot `now`."""
    (draft := own / f"{_FILE}.new").write_text(json.dumps([now, earlier, sorted(paths)]))
    draft.replace(own / _FILE)
    write(folder, now, folder.snapshots.mix(now, earlier, paths))


def is_lent(own: Path) -> bool:
    return (own / _FILE).exists()


def end_loan(folder: Folder, own: Path, way_to: Callable[[str], str]) -> None:
    """Merge the changes back in. Where the worker has changed the same lines again, Markdown keeps both."""
    if is_lent(own):
        work, earlier, paths = json.loads((own / _FILE).read_text())
        lent = folder.snapshots.mix(work, earlier, set(paths))
        now, _ = folder.take(lent)
        merged = merge(folder.snapshots, lent, work, now, union=True)
        if merged.conflicts:
            log(logging.WARNING, "changes_replaced", files=listed(merged.conflicts), to_get_them=way_to(work))
        write(folder, now, merged.tree)
        (own / _FILE).unlink()
