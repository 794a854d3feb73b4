"""A folder under a run's rules: the user's project, or a copy of it."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from loopwarden.log import log
from loopwarden.text import encodable
from loopwarden.workspace.store.git import ShouldStop, WorkspaceError, check_not_stopped, hide_from_git
from loopwarden.workspace.store.index import Index, Paths, Stored, Taken
from loopwarden.workspace.store.layout import Layout
from loopwarden.workspace.store.listing import Lister, Listing
from loopwarden.workspace.store.snapshots import EMPTY, Snapshots

MANY_FILES = 2_000
"""With fewer, every folder is read at every scan. That is cheap, and relies on no file system's times."""

_ENTER = stat.S_IRUSR | stat.S_IXUSR


class Contents(NamedTuple):
    """A folder as two snapshots. The `--keep` files are apart, since no revert touches them."""

    work: str
    kept: str = EMPTY


class Folder:
    def __init__(self, layout: Layout, snapshots: Snapshots, path: Path, indexes: Path) -> None:
        """`indexes` is a folder for what git remembers of this one. Only one process may use it at a time."""
        self.layout, self.snapshots, self.path = layout, snapshots, path
        self.staging = indexes / "staging"
        self._work = Index(snapshots, path, indexes / "index")
        self._kept_index = indexes / "index-of-kept"
        self._lister, self._exceptions = Lister(str(path), layout.classify), (layout.excluded, layout.adopted)
        self._is_large = self._is_tidy = False

    def scan(self, *, unlock: bool = False, each_folder: Callable[[str], None] = lambda _: None) -> Listing:
        """Walk the folder, following no link. `each_folder` is called before each one is read.

        With `unlock`, a folder that has been made unreadable is opened, or its files would seem deleted.
        """
        layout, found = self.layout, Listing(folders=[""])
        if self._exceptions != (exceptions := (layout.excluded, layout.adopted)):  # a lister remembers kinds
            self._lister, self._exceptions = Lister(str(self.path), layout.classify), exceptions
        while found.folders:
            each_folder(folder := found.folders.pop())
            with contextlib.suppress(OSError):  # it has just gone, or is not ours to read
                facts = os.lstat(f"{self.path}/{folder}")
                if (
                    unlock
                    and ~facts.st_mode & _ENTER
                    and not (folder and layout.ignored(folder, folder=True))
                ):
                    self._unlock(folder, _ENTER)
                found.add(self._lister.read(folder, facts, trust_times=self._is_large))
        self._is_large = len(found.files) > MANY_FILES
        return found

    def take(
        self,
        since: str | None,
        should_stop: ShouldStop | None = None,
        listing: Listing | None = None,
        sizes: Mapping[str, int] | None = None,
    ) -> Taken:
        """Store the work as it is. Past the limits, what has grown most `since` a snapshot is left out.

        `listing` and `sizes` are what is known from a look that has only just been taken.
        """
        if not self.path.is_dir():
            raise WorkspaceError(f"the folder {self.path} has gone")

        def listed() -> Paths:
            found = listing or self.scan(unlock=True, each_folder=lambda _: check_not_stopped(should_stop))
            return found.files, found.kept

        return self._work.take(listed, since, self._unlock, should_stop, sizes or {})

    @property
    def stored(self) -> Stored | None:
        """What the last `take` stored, if that is known."""
        return self._work.stored

    def take_kept(self) -> str:
        """Store the `--keep` files, as far as the limits allow."""
        if not self.layout.rules.keep:
            return EMPTY
        return self._kept().take(lambda: (self.scan().kept, ()), None, self._unlock, None, {}).tree

    def fill(self, contents: Contents, should_stop: ShouldStop, guess: str, stored: Stored | None) -> None:
        """Write these snapshots into a new folder, which may hold a `guess`, as fast as git can."""
        self.path.mkdir(exist_ok=True)
        self._work.check_out(contents.work, should_stop, guess, stored)
        if contents.kept != EMPTY:
            self._kept().check_out(contents.kept, should_stop)

    def vouch(self) -> None:
        """Nothing has changed the work since `fill`."""
        self._work.vouch()

    def remove(self, paths: Iterable[str]) -> None:
        for path in (self.path / each for each in paths):
            if path.is_symlink() or path.is_file():
                path.unlink(missing_ok=True)
            shutil.rmtree(path, ignore_errors=True)

    def drop_bytecode(self) -> None:
        """Snapshots do not hold it, so it may be stale after a revert, or planted in place of a test."""
        self.remove(self.scan().bytecode)

    def drop_partial_files(self) -> None:
        """Only a process that was killed leaves any, so once is enough."""
        if not self._is_tidy:
            self.remove(self.scan().partial)
            self._is_tidy = True

    def set_aside(self, path: str, *, large: bool = False) -> None:
        """Move a path to the store. It must leave the folder, and no snapshot has a copy of it."""
        shelf = self.snapshots.path
        if large and shelf.stat().st_dev != self.path.stat().st_dev:  # a copy would be slow, and may not fit
            (shelf := self.path / ".loopwarden").mkdir(exist_ok=True)
            hide_from_git(shelf)
        aside = shutil.move(self.path / path, tempfile.mkdtemp(prefix="set-aside-", dir=shelf))
        log(logging.WARNING, "set_aside", path=path, to=aside)

    def allow(self, path: str, rights: int) -> bool:
        """Add these rights, and say whether that was done. If we may not, the write that needs them fails."""
        with contextlib.suppress(OSError):
            mode = os.lstat(f"{self.path}/{path}").st_mode
            if mode & rights != rights and not stat.S_ISLNK(mode):
                (self.path / path).chmod(stat.S_IMODE(mode) | rights)
                return True
        return False

    def _kept(self) -> Index:
        """A fresh one each time, since a prune keeps only those `--keep` files that are on record."""
        self._kept_index.unlink(missing_ok=True)
        return Index(self.snapshots, self.path, self._kept_index)

    def _unlock(self, path: str, rights: int) -> None:
        """Add those of these rights that the path had at the start."""
        self.allow(path, rights & self.layout.rules.modes.get(encodable(path), rights))
