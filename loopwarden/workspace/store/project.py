"""The user's folder. Its runs take turns to read it and to write it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator

from loopwarden.processes.paths import entries_under
from loopwarden.workspace.store.folder import Contents, Folder
from loopwarden.workspace.store.git import ShouldStop
from loopwarden.workspace.store.layout import Layout, is_cache, lineage
from loopwarden.workspace.store.locking import turn
from loopwarden.workspace.store.merging import Merged, merge
from loopwarden.workspace.store.snapshots import Snapshots
from loopwarden.workspace.store.writing import apply, write


class Project:
    def __init__(self, layout: Layout) -> None:
        self.root, self.layout = layout.root, layout
        self.snapshots = Snapshots(layout.root, layout.home)

    def folder(self) -> Folder:
        """To scan. Only a run that has the project alone may store or write it without a turn."""
        return Folder(self.layout, self.snapshots, self.root, self.snapshots.path)

    def adopt_from(self, start: str, versions: Iterable[str]) -> None:
        """Ignored files that a run has added to these versions are part of its work."""
        layout, trees = self.layout, self.snapshots.present({start, *versions})
        changes = self.snapshots.all_changes((start, tree) for tree in trees if start in trees)
        added = {each.path for each in changes if each.status == "A" and layout.ignored(each.path)}
        layout.adopt(
            sorted(path for path in added if not (layout.protected(path) or layout.left_alone(path)))
        )

    @contextlib.contextmanager
    def turn(self, should_stop: ShouldStop | None = None) -> Iterator[Folder]:
        with turn(self.snapshots.path, should_stop):
            self.snapshots.prepare()
            yield self.folder()


def kept_files(copy: Folder, shared: Contents) -> str:
    """A copy's `--keep` files, to hand over. One that the run has removed, as by `git clean`, stays."""
    return copy.snapshots.joined(shared.kept, copy.take_kept())


class Delivery:
    """A run's result, merged with the project as it is now. Make it and write it within one turn."""

    def __init__(self, folder: Folder, shared: Contents, result: Contents) -> None:
        self._folder, self._shared, self._result = folder, shared, result
        snapshots = folder.snapshots
        self._now = now = Contents(folder.take(shared.work).tree, folder.take_kept())
        self.before = snapshots.joined(*now)
        self.blocked: list[str] = []
        """The conflicts that are with a file outside the snapshots, and not with an edit."""
        self.after, self.conflicts = self._unobstructed(
            now.work, merge(snapshots, shared.work, result.work, now.work)
        )
        self._kept = self._unobstructed(
            now.kept, merge(snapshots, shared.kept, result.kept, now.kept, union=True)
        )
        self.changes_nothing = now == (self.after, self._kept.tree)

    def write(self) -> Contents:
        """Returns how much of the result the project now has. A file saved meanwhile is one more conflict."""
        folder, snapshots = self._folder, self._folder.snapshots
        self.conflicts += write(folder, self._now.work, self.after)
        notes = self._kept.conflicts + apply(folder, snapshots.changes(self._now.kept, self._kept.tree))
        return Contents(
            snapshots.mix(self._result.work, self._shared.work, set(self.conflicts)),
            snapshots.mix(self._result.kept, self._shared.kept, set(notes)),
        )

    def _unobstructed(self, now: str, merged: Merged) -> Merged:
        """A new file is in conflict with whatever is in its way and in no snapshot, such as ignored data."""
        snapshots = self._folder.snapshots
        changes = snapshots.changes(now, merged.tree)
        going = {each.path for each in changes if each.status == "D"}
        added = (each.path for each in changes if each.status == "A")
        blocked = [
            path for path in added if not all(self._gives_way(name, path, going) for name in lineage(path))
        ]
        self.blocked += blocked
        return Merged(snapshots.mix(merged.tree, now, set(blocked)), merged.conflicts + blocked)

    def _gives_way(self, name: str, path: str, going: set[str]) -> bool:
        top = self._folder.path
        if (top / name).is_symlink() or not (top / name).is_dir():
            return not going.isdisjoint(lineage(name)) or not os.path.lexists(top / name)
        if name != path or not going.isdisjoint(lineage(name)):
            return True
        files = (each.path for each in entries_under(top / name) if not each.is_dir(follow_symlinks=False))
        inside = (os.path.relpath(file, top) for file in files)
        return all(each in going or any(map(is_cache, lineage(each))) for each in inside)
