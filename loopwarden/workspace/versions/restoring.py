"""Putting one of a run's versions back in its folder, so that this too can be undone."""

from __future__ import annotations

import logging
from collections.abc import Collection
from pathlib import Path

from loopwarden.errors import UsageError
from loopwarden.journal import Store
from loopwarden.log import log
from loopwarden.workspace.progress import Stage
from loopwarden.workspace.store.folder import Contents, Folder
from loopwarden.workspace.store.git import WorkspaceError
from loopwarden.workspace.store.layout import Layout, within
from loopwarden.workspace.store.locking import claimed
from loopwarden.workspace.store.project import Delivery, kept_files
from loopwarden.workspace.store.snapshots import EMPTY, Snapshots
from loopwarden.workspace.store.survey import survey
from loopwarden.workspace.store.writing import apply, write
from loopwarden.workspace.versions.history import History, own_folder, required
from loopwarden.workspace.wording import listed


def restore(
    store: Store,
    run_id: str,
    step: int | None = None,
    *,
    snapshot: str | None = None,
    paths: Collection[str] = (),
) -> str:
    """Put the folder as it was at a run's end, as the model left it in a step, or as in a snapshot.

    With `paths`, from the top of the folder, only those are put back. Returns the id of a snapshot of
    what was there before, with which this can be undone.
    """
    history = required(store, run_id)
    snapshots = history.snapshots
    if snapshot is not None and step is not None:
        raise UsageError("give a step or a snapshot, not both")
    delivered = history.progress.delivered
    wanted = snapshot or (delivered.folder if delivered and delivered.folder else history.progress.result)
    if step is not None:
        wanted = history.span(step)[1]
    if not snapshots.has(wanted) or snapshot == "":
        raise UsageError(f"there is no snapshot {wanted[:40]!r} in {snapshots.path}; it may have been pruned")
    snapshots.root.mkdir(parents=True, exist_ok=True)
    with claimed(snapshots.root, alone=False), history.project().turn() as folder:
        if history.is_unfinished and snapshot is None and step is None and not paths:
            undo = _finish(history, folder, own_folder(store, run_id, history.home))
        else:
            undo = _restore(
                history,
                folder,
                snapshots.joined(wanted, history.opened.kept if step == 0 else EMPTY),
                paths,
                with_notes=snapshot is not None,
            )
        if history.is_unfinished and not paths:
            snapshots.add_to_list("restored", history.name)
    return undo


def _restore(
    history: History, folder: Folder, wanted: str, paths: Collection[str], *, with_notes: bool
) -> str:
    """A `--keep` file is put back if it is named, or if the snapshot is one that has it."""
    snapshots, layout = history.snapshots, folder.layout
    now = Contents(folder.take(history.end).tree, folder.take_kept())
    whole = snapshots.joined(*now)
    staying = _ignored_since(history, layout, now.work) | (
        _all_but(paths, snapshots, whole, wanted) if paths else set()
    )
    changes = [each for each in snapshots.changes(whole, wanted) if each.path not in staying]
    notes = [
        each for each in changes if layout.kept(each.path) and each.status != "D" and (paths or with_notes)
    ]
    work = snapshots.changed(now.work, [each for each in changes if not layout.left_alone(each.path)])
    undo = put_back(folder, now.work, work, history.restore_command, now.kept if notes else EMPTY)
    apply(folder, notes)
    return undo


def _finish(history: History, folder: Folder, own: Path) -> str:
    """Make the hand-over or the revert that the run could not, and keep the user's edits."""
    progress, versions = history.progress, history.progress.versions
    shared, intent = versions.shared, progress.delivering
    if history.opened.in_place and progress.stage is not Stage.MOVING:  # its last changes were never stored
        return _restore(history, folder, progress.result, (), with_notes=False)
    shared = Contents(versions.tree, shared.kept) if history.opened.in_place else shared
    kept = intent.kept if intent and progress.stage is Stage.DELIVERING else shared.kept
    if progress.stage is not Stage.DELIVERING and (own / "copy").is_dir():
        kept = kept_files(Folder(folder.layout, folder.snapshots, own / "copy", own), shared)
    delivery = Delivery(folder, shared, Contents(progress.result, kept))
    folder.snapshots.add_to_list("before-restore", delivery.before)
    delivery.write()
    if delivery.conflicts:
        note = f"your versions stay; for the run's, add --snapshot {progress.result[:12]} --path FILE"
        log(logging.WARNING, "conflict", files=listed(delivery.conflicts), note=note)
    return delivery.before[:12]


def put_back(folder: Folder, now: str, wanted: str, restore: str, kept: str = EMPTY) -> str:
    """Make the folder `wanted`, and return the id of the snapshot that undoes that, with the files of `kept`.

    If an earlier try was cut short, that snapshot is of the folder before the earlier try. `restore` is the
    command that restores this run's versions.
    """
    before, snapshots = now, folder.snapshots
    start, meant = snapshots.read_list("restoring") or (now, "")
    if meant == wanted:
        before = snapshots.mix(start, now, snapshots.paths(start, now) & snapshots.paths(meant, now))
    snapshots.add_to_list("before-restore", undo := snapshots.joined(before, kept))
    snapshots.write_list("restoring", [before, wanted])
    try:
        folder.drop_bytecode()
        if saved := write(folder, now, wanted):
            log(logging.WARNING, "not_restored", files=listed(saved), why="they changed meanwhile")
    except (WorkspaceError, OSError) as error:
        raise WorkspaceError(
            f"the restore is unfinished, though no file is half written: {error}; mend that and run it "
            f"again, or undo it: {restore} --snapshot {undo[:12]}"
        ) from error
    (snapshots.path / "restoring").unlink()
    return undo[:12]


def _all_but(paths: Collection[str], snapshots: Snapshots, now: str, wanted: str) -> set[str]:
    """The files that differ and are not among these paths, or under them."""
    names = {Path(path).as_posix() for path in paths}
    for name in names:
        if not (snapshots.holds(now, name) or snapshots.holds(wanted, name)):
            raise UsageError(
                f"neither the folder nor that version has {name!r}; give paths from the folder's top"
            )
    return {path for path in snapshots.paths(now, wanted) if not within(path, names)}


def _ignored_since(history: History, layout: Layout, now: str) -> set[str]:
    """The files that the user has added since the run and now ignores, and that no version of it has."""
    try:
        today = survey(layout.root, layout.home, ()).layout
    except UsageError:  # under today's rules the folder is too large
        return set()
    changes = history.snapshots.changes
    theirs = {c.path for c in changes(history.end, now) if c.status == "A" and not today.is_work(c.path)}
    versions = {history.opened.tree, *(tree for _, tree in history.work.values())} if theirs else ()
    for tree in filter(history.snapshots.has, versions):
        theirs -= {change.path for change in changes(history.end, tree)}
    return theirs
