"""Freeing the space of old versions that nothing needs."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from loopwarden.errors import RunBusy
from loopwarden.journal import RunInfo, Store
from loopwarden.journal import events as ev
from loopwarden.log import log
from loopwarden.processes import remove_tree
from loopwarden.workspace.progress import Progress
from loopwarden.workspace.record import Attempt, Delivered, Delivering, opening, read
from loopwarden.workspace.store.git import WorkspaceError
from loopwarden.workspace.store.locking import claimed
from loopwarden.workspace.store.snapshots import Snapshots
from loopwarden.workspace.versions.history import own_folder, required, snapshots_of

_LIVE_SECONDS = 3600
"""A live run stores a version before it records it, so its newest objects are left alone."""


def prune_snapshots(store: Store, older_than: float) -> int:
    """Delete what was discarded more than `older_than` seconds ago, and return the bytes freed.

    That is the versions that were undone, and the copies and layers of the runs that have ended.
    """
    cutoff, freed = time.time() - older_than, 0
    for snapshots, runs in _stores(store):
        freed += sum(_remove_copy(store, run_id, snapshots, cutoff) for run_id in runs)
        if strangers := sorted({*snapshots.read_list("runs"), *snapshots.read_list("last-run")} - runs):
            why = f"run {strangers[0]} has used them, and is in another journal"
            log(logging.WARNING, "snapshots_not_pruned", folder=str(snapshots.root), why=why)
            continue
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(claimed(snapshots.root, alone=True))
                snapshots.git.remove_leftovers()
                for run_id in runs:  # after a crash, a copy's index may name files that are on no record
                    (own_folder(store, run_id, snapshots.home) / "index").unlink(missing_ok=True)
                expiry = cutoff
            except RunBusy:
                expiry = min(cutoff, time.time() - _LIVE_SECONDS)
            needed = {tree for run_id in runs for tree in _needed(store, run_id, cutoff)}
            before = _size(snapshots.path / "objects")
            try:
                _keep_only(
                    snapshots,
                    needed.union(*map(snapshots.read_list, ("before-restore", "restoring"))),
                    expiry,
                )
            except (WorkspaceError, OSError) as error:
                log(logging.WARNING, "snapshots_not_pruned", folder=str(snapshots.root), why=str(error))
            freed += max(0, before - _size(snapshots.path / "objects"))
    return freed


def _remove_copy(store: Store, run_id: str, snapshots: Snapshots, cutoff: float) -> int:
    info, folder = store.run(run_id), own_folder(store, run_id, snapshots.home)
    if not info.result.state.terminal or info.updated > cutoff:
        return 0
    size = _size(folder)
    remove_tree(folder)
    return size - _size(folder)


def _stores(store: Store) -> Iterator[tuple[Snapshots, set[str]]]:
    """Each snapshot store on this machine, with the runs of the journal that may have used it."""
    runs = {info.run_id for info in _all_runs(store)}
    found: dict[Path, tuple[Snapshots, set[str]]] = {}
    for run_id in runs:
        if opened := opening(store, run_id):
            snapshots = snapshots_of(store, opened)
            found.setdefault(snapshots.path, (snapshots, set()))[1].add(run_id)
    for snapshots, users in found.values():
        if snapshots.path.is_dir():
            yield snapshots, users | runs.intersection(snapshots.read_list("runs"))


def _all_runs(store: Store, parent: str | None = None) -> Iterator[RunInfo]:
    for info in store.runs(parent=parent, limit=None):
        yield info
        yield from _all_runs(store, info.run_id)


def _needed(store: Store, run_id: str, cutoff: float) -> set[str]:
    """The start, each best version, each hand-over, all that is recent or named, and where the run stands."""
    progress, needed = Progress(), set[str]()
    for entry in store.events(run_id, kinds=[ev.Noted.kind]):
        if entry.at >= cutoff:
            needed |= progress.versions.in_use
        progress.apply(entry)
        needed |= {progress.versions.base, *progress.versions.shared}
        match read(entry.event):
            case Attempt() as note if (note.kept and progress.optimising) or entry.at >= cutoff:
                needed.add(note.tree)
            case Delivering() as note:
                needed |= {note.tree, note.kept, note.before}
            case Delivered() as note:
                needed |= {note.folder, note.whole, progress.result}
    if progress.has_undone:
        needed |= {note.tree for _, note in required(store, run_id).named_reverts()}
    return (needed | progress.versions.in_use) - {""}


def _keep_only(snapshots: Snapshots, trees: set[str], expiry: float) -> None:
    """Git keeps what a ref or its index leads to, and whatever was written after the expiry."""
    git, expire = partial(snapshots.git, index=snapshots.path / "index"), f"@{int(expiry)} +0000"
    present = sorted(snapshots.present(trees))
    snapshots.write_list("packed-refs", [*(f"{tree} refs/needed/{tree}" for tree in present), ""])
    git("prune", f"--expire={expire}")  # first, as it needs no free space
    if any(snapshots.path.glob("objects/pack/*.pack")):  # large files are stored in packs
        git("repack", "-A", "-d", "-q", "-n", "--no-write-bitmap-index", f"--unpack-unreachable={expire}")
        git("prune", f"--expire={expire}")


def _size(folder: Path) -> int:
    total = 0
    for parent, _, files in os.walk(folder):
        for name in files:
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
