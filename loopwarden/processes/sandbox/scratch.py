"""A scratch view: what commands always see, with some files replaced, and with every write thrown away.

Each writable mount gets a stand-in. That is one more overlay where it can be, and otherwise a copy.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Collection, Mapping
from pathlib import Path

from loopwarden.processes.copying import copy_entry, signature
from loopwarden.processes.paths import entries_under, is_folder, name_for, remove, steps
from loopwarden.processes.sandbox import bubblewrap
from loopwarden.processes.sandbox.bubblewrap import Mount
from loopwarden.processes.sandbox.mounts import Mounts

_WRITABLE = ("bind", "overlay")


class Scratch:
    def __init__(self, project: Path, folder: Path, replaced: Mapping[Path, Path | None]) -> None:
        """`replaced` gives each place with the file or folder to show there, or with None for nothing.

        All that it writes is in `folder`, which the caller removes.
        """
        self._project, self._folder, self._replaced = project, folder, replaced
        self._stand_ins: dict[Path, Mount] = {}
        self._is_filled = False

    def divert(self, mounts: Mounts, lasting: Collection[Path]) -> None:
        """Change a command's mounts, so that only what it writes to the `lasting` ones outlives the view."""
        for place in self._replaced:
            mounts.pop(place, None)
        inside = {}
        for place, source in self._replaced.items():
            outer = mounts.get(top := mounts.around(place))
            if can_write := outer is not None and outer.kind in _WRITABLE:
                inside[place] = top
            if source and (is_folder(source) or not can_write):
                mounts[place] = Mount("bind", source)
        writable = {at: each for at, each in mounts.items() if each.kind in _WRITABLE and at not in lasting}
        self._add_stand_ins({at: each for at, each in writable.items() if at not in self._stand_ins})
        mounts |= {place: self._stand_ins[place] for place in writable}
        if not self._is_filled:
            for place in sorted(inside, key=lambda place: self._replaced[place] is not None):
                self._replace(place, inside[place])
            self._is_filled = True

    def _add_stand_ins(self, mounts: Mapping[Path, Mount]) -> None:
        sources = {place: mount.source for place, mount in mounts.items() if mount.source}
        overlays = {}
        for place, source in sources.items():
            upper, work = (self._folder / name_for(place) / name for name in ("upper", "work"))
            work.mkdir(parents=True, exist_ok=True)
            if is_folder(source):
                upper.mkdir(exist_ok=True)
                overlays[place] = Mount("overlay", upper, (*mounts[place].lower, source), work)
        all_work = self._can_mount(overlays.values())
        for place, source in sources.items():
            overlay = overlays.get(place)
            if overlay and (all_work or mounts[place].lower or self._can_mount([overlay])):
                self._stand_ins[place] = overlay
                continue
            copy, partial = self._folder / name_for(place) / "copy", self._folder / "partial"
            copy_entry(source, copy, partial)
            for entry in entries_under(source, frozenset(map(str, sources.values()))):
                if signature(entry):
                    with contextlib.suppress(PermissionError):  # the command could not read it either
                        copy_entry(entry, copy / Path(entry).relative_to(source), partial)
            self._stand_ins[place] = Mount("bind", copy)

    def _can_mount(self, overlays: Collection[Mount]) -> bool:
        tried = {each.work.parent: each for each in overlays if each.work}
        return not tried or bubblewrap.failure(self._project, tried) is None

    def _replace(self, place: Path, top: Path) -> None:
        mount, source = self._stand_ins[top], self._replaced[place]
        assert mount.source
        *way, target = steps(mount.source, mount.source / place.relative_to(top))
        for folder in way:
            if not is_folder(folder):  # a link would lead out of the stand-in
                remove(folder)
                folder.mkdir()
        remove(target)
        if source:
            copy_entry(source, target, self._folder / "partial")
        elif mount.kind == "overlay":
            os.mknod(target, stat.S_IFCHR)  # an overlay's mark for a file that has been removed
