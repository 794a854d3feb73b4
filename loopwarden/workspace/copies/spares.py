"""A spare of each ignored or private file, for a run that works in the user's own folder.

No snapshot holds those files, and one `git clean -x` removes them all. So each session begins by copying them
to a numbered folder, and ends by dropping the spares that were not needed. A file for which there is no room
gets a hard link, which saves it from being removed but not from being written over. Its size and time go in a
list beside the folder, so that the loss is noticed.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from loopwarden.log import log
from loopwarden.processes.copying import copy_entry, signature
from loopwarden.processes.paths import entries_under, is_folder
from loopwarden.workspace.store.folder import Folder
from loopwarden.workspace.store.git import ShouldStop, check_not_stopped
from loopwarden.workspace.store.layout import is_cache, lineage
from loopwarden.workspace.wording import listed

MOST_COPIED = 10 * 2**30
"""Bytes for one session. A copy that shares its original's blocks does not count."""
_Signatures = dict[str, list[int]]


@dataclass
class Damage:
    """The files that are not as they were. A saved one goes by the name of its ignored folder."""

    saved: set[str] = field(default_factory=set)
    places: list[Path] = field(default_factory=list)
    """The folders that hold their spares, the oldest first."""
    lost: set[str] = field(default_factory=set)


class Spares:
    def __init__(self, folder: Folder, place: Path) -> None:
        self._folder, self._layout, self.place = folder, folder.layout, place
        self._partial = place / "partial"

    def make(self, outputs: Collection[str], should_stop: ShouldStop) -> None:
        """Begin a session. `outputs` are the files that this process writes to."""
        self.settle()  # the last session may have crashed
        shelf = self.place / str(max(self._sessions(), default=0) + 1)
        shelf.mkdir(parents=True)
        room, uncopied = min(MOST_COPIED, shutil.disk_usage(shelf).free // 2), _Signatures()
        for path, facts in self._most_precious_first(outputs):
            check_not_stopped(should_stop)
            source, spare = f"{self._folder.path}/{path}", f"{shelf}/{path}"
            try:
                os.makedirs(os.path.dirname(spare), exist_ok=True)
                room -= copy_entry(source, spare, self._partial, room)
            except OSError:
                self._partial.unlink(missing_ok=True)
                uncopied[path] = facts
                with contextlib.suppress(OSError):
                    os.link(source, spare, follow_symlinks=False)
        self._write_list(shelf, uncopied)
        if uncopied:
            note = (
                "these could not be copied, so the run can change them for good; spares take at most "
                f"{MOST_COPIED >> 30} GiB, and half of the free space in --home"
            )
            names = set(map(self._layout.outermost_ignored, uncopied))
            log(logging.WARNING, "no_spares", files=listed(names), note=note)

    def settle(self) -> Damage:
        """Drop the spares of files that are as they were."""
        damage = Damage()
        for number in self._sessions():
            self._settle(self.place / str(number), damage)
        self._partial.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.place.rmdir()
        return damage

    def _settle(self, shelf: Path, damage: Damage) -> None:
        top, lost = self._folder.path, _Signatures()
        for path, facts in self._read_list(shelf).items():
            if facts not in (signature(top / path), signature(shelf / path)):
                lost[path] = facts
                (shelf / path).unlink(missing_ok=True)
        self._write_list(shelf, lost)
        damage.lost.update(lost)
        for entry in reversed(list(entries_under(shelf))):
            path = entry.path[len(str(shelf)) + 1 :]
            with contextlib.suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    os.rmdir(entry)
                elif signature(entry) == signature(f"{top}/{path}"):
                    os.unlink(entry)
                else:
                    damage.saved.add(self._layout.outermost_ignored(path))
        with contextlib.suppress(OSError):
            shelf.rmdir()
        damage.places += [shelf] if shelf.exists() else []

    def _sessions(self) -> list[int]:
        return sorted({int(each.stem) for each in self.place.glob("[0-9]*") if each.stem.isdecimal()})

    def _read_list(self, shelf: Path) -> _Signatures:
        with contextlib.suppress(FileNotFoundError, ValueError):  # a power cut may have emptied it
            return _Signatures(json.loads(shelf.with_suffix(".json").read_bytes()))
        return {}

    def _write_list(self, shelf: Path, files: _Signatures) -> None:
        if files:
            self._partial.write_text(json.dumps(files))
            self._partial.replace(shelf.with_suffix(".json"))
        else:
            shelf.with_suffix(".json").unlink(missing_ok=True)

    def _most_precious_first(self, outputs: Collection[str]) -> list[tuple[str, list[int]]]:
        """Packages can be installed again, and many small files count for more than one large one."""

        def rank(file: tuple[str, list[int]]) -> tuple[bool, list[int]]:
            return any(map(self._layout.is_made_by_tools, lineage(file[0])[:-1])), file[1]

        paths = (path for path in self._files() if path not in outputs)
        return sorted(
            ((path, facts) for path in paths if (facts := signature(f"{self._folder.path}/{path}"))), key=rank
        )

    def _files(self) -> Iterator[str]:
        layout, top, listing = self._layout, self._folder.path, self._folder.scan()
        for path in (*listing.private, *listing.ignored, *listing.skipped):
            if top / path == layout.home or os.path.basename(path) in (".git", ".loopwarden"):
                continue
            if not is_cache(path):
                yield from self._under(path) if is_folder(top / path) else [path]

    def _under(self, folder: str) -> Iterator[str]:
        top = self._folder.path
        for entry in entries_under(top / folder, frozenset([str(self._layout.home)])):
            if not (entry.is_dir(follow_symlinks=False) or "/__pycache__/" in entry.path):
                yield entry.path[len(str(top)) + 1 :]
