"""A spare of each ignored or private file, for a run that works in the user's own folder.

No snapshot holds those files, and one `git clean -x` removes them all. A spare is a copy while there is room,
and after that a second name for the same file, which costs no space. It is dropped if it was not needed.
"""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from loopwarden.log import log
from loopwarden.processes.copying import signature
from loopwarden.processes.paths import entries_under, is_folder
from loopwarden.workspace.copies.private.ignored import MOST_COPIED_BYTES
from loopwarden.workspace.store.folder import Folder
from loopwarden.workspace.store.git import ShouldStop, check_not_stopped
from loopwarden.workspace.store.layout import is_cache, lineage
from loopwarden.workspace.wording import listed


class Spares:
    def __init__(self, folder: Folder, place: Path) -> None:
        self._folder, self._layout, self.place = folder, folder.layout, place

    def make(self, should_stop: ShouldStop) -> None:
        """One that an earlier session has left stays as it is."""
        room, lacking = MOST_COPIED_BYTES, set()
        for path in self._files():
            check_not_stopped(should_stop)
            source, spare = f"{self._folder.path}/{path}", f"{self.place}/{path}"
            if not (facts := signature(source)) or os.path.lexists(spare):
                continue
            is_installed = any(map(self._layout.is_made_by_tools, lineage(path)[:-1]))
            try:
                os.makedirs(os.path.dirname(spare), exist_ok=True)
                if is_installed or (weight := facts[0] + 4096) > room:
                    os.link(source, spare, follow_symlinks=False)
                else:
                    shutil.copy2(source, spare, follow_symlinks=False)
                    room -= weight
            except OSError:
                lacking.add(self._layout.outermost_ignored(path))
        if lacking:
            note = "a command could delete these for good; keep --home on the folder's own disk"
            log(logging.WARNING, "no_spares", files=listed(lacking), note=note)

    def settle(self) -> set[str]:
        """Drop the spares of files that are as they were. Returns the others, or their ignored folders."""
        needed, entries = set(), list(entries_under(self.place))
        for entry in reversed(entries):
            path = entry.path[len(str(self.place)) + 1 :]
            with contextlib.suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    os.rmdir(entry)
                elif signature(entry) == signature(f"{self._folder.path}/{path}"):
                    os.unlink(entry)
                else:
                    needed.add(self._layout.outermost_ignored(path))
        with contextlib.suppress(OSError):
            self.place.rmdir()
        return needed

    def _files(self) -> Iterator[str]:
        layout, top, listing = self._layout, self._folder.path, self._folder.scan()
        for path in (*listing.private, *listing.ignored, *listing.skipped):
            if top / path == layout.home or os.path.basename(path) in (".git", ".loopwarden"):
                continue
            if not (is_cache(path) or layout.is_excluded(path)):
                yield from self._under(path) if is_folder(top / path) else [path]

    def _under(self, folder: str) -> Iterator[str]:
        top = self._folder.path
        for entry in entries_under(top / folder, frozenset([str(self._layout.home)])):
            if not (entry.is_dir(follow_symlinks=False) or "/__pycache__/" in entry.path):
                yield entry.path[len(str(top)) + 1 :]
