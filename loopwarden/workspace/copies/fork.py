"""What a run that continues another starts from, and how that differs from what the worker remembers.

A fork undoes only what runs have done. A file is replaced only if it holds what the old run started with,
or what a run is on record as having written. Any other content is the user's, and stays.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Iterator
from itertools import pairwise

from loopwarden.controller import Context
from loopwarden.errors import UnknownRun, UsageError
from loopwarden.journal import Store
from loopwarden.journal import events as ev
from loopwarden.log import log
from loopwarden.workspace.store.git import ShouldStop
from loopwarden.workspace.store.layout import Layout
from loopwarden.workspace.store.merging import merge
from loopwarden.workspace.store.snapshots import Change, Snapshots
from loopwarden.workspace.versions.history import History, Recorded
from loopwarden.workspace.versions.restoring import put_back
from loopwarden.workspace.wording import listed, restore_command


class Origin:
    """The run that a new one continues: from its end, or from a step."""

    def __init__(self, ctx: Context, snapshots: Snapshots, origin: ev.Inherited) -> None:
        assert ctx.store
        self._store, self._snapshots = ctx.store, snapshots
        self._source, self._step = origin.source, origin.from_step
        self._history = history = History.of(ctx.store, origin.source)
        if history is None or (step := origin.from_step) is None:
            return
        if history.snapshots.root != snapshots.root:
            raise UsageError(
                f"run {origin.source} worked on {history.snapshots.root}; continue it from a step there"
            )
        if not snapshots.has(history.seen(step)):
            raise UsageError(f"the folder of step {step} is not in {snapshots.path}; it may have been pruned")

    def files(self) -> Collection[str]:
        """Those of its result."""
        tree = self._history and self._history.progress.result
        return self._snapshots.file_sizes(tree) if tree and self._snapshots.has(tree) else ()

    def starting_from(self, now: str, layout: Layout) -> str:
        """The version to start from, if the project is `now`."""
        history, snapshots = self._history, self._snapshots
        if history is None or history.snapshots.root != snapshots.root:
            return now
        if self._step is not None:
            wanted = _with_users_edits(self._store, history, self._step, now)
            if users := list(filter(layout.is_work, snapshots.paths(history.seen(self._step), wanted))):
                log(logging.WARNING, "your_edits_kept", files=listed(users))
        elif history.opened.in_place or not snapshots.has(history.progress.result):
            return now
        else:  # its work may have gone to a branch, and not to the project
            result = history.progress.result
            wanted, lost = merge(snapshots, history.progress.versions.shared.work, result, now)
            if lost:
                way_back = restore_command(self._store, self._source, result)
                log(logging.WARNING, "your_edits_replace_the_runs", files=listed(lost), to_get_it=way_back)
        changed = snapshots.paths(now, wanted)
        return snapshots.mix(
            now, wanted, {each for each in changed if layout.is_work(each) and not layout.private(each)}
        )

    def rewind(self, keep: Collection[str], should_stop: ShouldStop) -> None:
        """Put the project itself back to the step, if one was given. Files that match `keep` stay."""
        if self._history is None or self._step is None:
            return
        folder = self._history.project(keep).folder()
        now = folder.take(self._history.end, should_stop).tree
        if (wanted := self.starting_from(now, folder.layout)) != now:
            undo = put_back(folder, now, wanted, self._history.restore_command)
            way_back = restore_command(self._store, self._source, undo)
            log(logging.WARNING, "folder_put_back", step=self._step, to_undo=way_back)

    def notice(self, layout: Layout, tree: str) -> str | None:
        """What to tell the worker, if it starts from `tree` and its history says otherwise."""
        if self._history is None:
            return None
        seen = self._history.seen(self._step)
        if self._history.snapshots.root != layout.root or not self._snapshots.has(seen):
            return "The workspace may not hold your earlier work. Look at the files before you go on."
        if not (paths := list(filter(layout.is_work, self._snapshots.paths(seen, tree)))):
            return None
        return (
            "The workspace is not as you left it, so some of your earlier work may be gone. "
            f"These files differ, so look at them again: {listed(paths)}."
        )


def _with_users_edits(store: Store, history: History, step: int, now: str) -> str:
    """The folder of a step, with each file that the user has changed since as they last left it."""
    snapshots, start = history.snapshots, history.opened.tree
    earlier = [version for version in history.versions if version.step <= step]
    later = [*history.versions[len(earlier) :], *_of_later_runs(store, history)]
    present = snapshots.present(version.tree for version in (*earlier, *later))
    earlier, later = ([each for each in part if each.tree in present] for part in (earlier, later))
    moves = list(pairwise([*earlier[-1:], *later]))
    pairs = [
        *pairwise(earlier),
        *((old, new) for old, new in moves if new.by in ("model", "check", "unknown")),
    ]
    on_record = {_content(change) for change in snapshots.all_changes((a.tree, b.tree) for a, b in pairs)}

    def not_on_record(old: str, new: str) -> set[str]:
        changed = {change.path for change in snapshots.changes(old, new) if _content(change) not in on_record}
        return changed & snapshots.paths(start, new)

    wanted = history.seen(step)
    for old, new in moves:
        if new.by == "user":
            wanted = snapshots.mix(wanted, new.tree, snapshots.paths(old.tree, new.tree))
        elif new.by is None:  # between two runs, there may have been a restore or a fork as well as edits
            wanted = snapshots.mix(wanted, new.tree, not_on_record(old.tree, new.tree))
    return snapshots.mix(wanted, now, not_on_record(wanted, now))


def _of_later_runs(store: Store, history: History) -> Iterator[Recorded]:
    """The versions of the runs that descend from this one, such as other forks of it."""
    runs, family = history.snapshots.read_list("runs"), {history.run_id}
    for run_id in runs[runs.index(history.run_id) + 1 :] if history.run_id in runs else runs:
        with contextlib.suppress(UnknownRun):  # it is in another journal
            later = History.of(store, run_id)
            origin = later and later.progress.continues
            if later and (origin.source if origin else store.spec(run_id).continues) in family:
                family.add(run_id)
                yield from later.versions


def _content(change: Change) -> tuple[str, str, str]:
    return change.path, change.mode, change.blob
