"""Layers: folders of the user's that commands can write to, while the user's own stay as they are.

A layer has an upper folder, which belongs to the run and takes all writes. Where it can, the sandbox lays
that over the user's folder, and nothing is copied. Elsewhere the user's folder is copied into the upper one.
If it is too large for that, it is read-only.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import stat
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from loopwarden.log import log
from loopwarden.processes.copying import FOLDER, copy_entry, signature
from loopwarden.processes.paths import entries_under, name_for, real, remove_tree
from loopwarden.processes.sandbox import bubblewrap
from loopwarden.processes.sandbox.bubblewrap import Mount


class Size(NamedTuple):
    entries: int
    bytes: int


NOTHING = Size(0, 0)
SMALL = Size(200, 2**20)
"""It is always copied, since a mount costs time in every command and cannot be removed or renamed."""
MOST_OF_A_CACHE = Size(20_000, 256 * 2**20)
MOST_OF_A_PROJECT = Size(100_000, 2**30)


class Way(Enum):
    OVERLAY = auto()
    COPY = auto()
    READ_ONLY = auto()
    EMPTY = auto()


@dataclass(frozen=True, slots=True)
class Layer:
    folder: Path
    """The user's folder, which is also where commands see it."""
    upper: Path
    most: Size
    """The largest that is copied, where there is no overlay."""
    otherwise: Way = Way.READ_ONLY


class Layers:
    def __init__(self, project: Path, state: Path, layers: Sequence[Layer], hidden: Collection[Path]) -> None:
        """Choose the way of each layer, and make the copies. Nothing `hidden` is copied."""
        self._project, self._state, self._hidden = project, state, frozenset(map(str, hidden))
        self.ways: dict[Layer, Way] = {}
        large = []
        for layer in layers:
            if self._mark_of_emptied(layer).exists():
                self.ways[layer] = Way.COPY
                continue
            # A copy stays one, since what the run has removed from it would come back in an overlay.
            was_copied = self._list_of_copied(layer).exists()
            if was_copied and not _is_real_folder(layer.upper):
                self.ways[layer] = Way.COPY
            elif not (was_copied or _make_upper(layer)):
                continue
            elif was_copied or self._is_small(layer):
                self._copy(layer)
            else:
                large.append(layer)
        all_work = self._can_overlay(large)
        for layer in large:
            if all_work or self._can_overlay([layer]):
                self.ways[layer] = Way.OVERLAY
            elif self._fits(layer, layer.most):
                self._copy(layer)
            else:
                self.ways[layer] = layer.otherwise
                if layer.most == MOST_OF_A_PROJECT:
                    note = "it is too large to copy, and an overlay needs bubblewrap 0.11 and Linux 5.11"
                    log(logging.WARNING, "folder_is_read_only", path=str(layer.folder), note=note)

    def mounts(self, hidden: Collection[Path]) -> dict[Path, Mount]:
        """A layer is left out if the user's folder has gone, or a command has put a link on the way to it."""
        mounts = {}
        for layer, way in self.ways.items():
            if way in (Way.COPY, Way.EMPTY):
                if _is_real_folder(layer.upper):
                    mounts[layer.folder] = Mount("bind", layer.upper)
            elif not (layer.folder.is_dir() and _make_upper(layer)):
                continue
            elif way is Way.OVERLAY:
                mounts[layer.folder] = self._overlay(layer, hidden)
            else:
                mounts[layer.folder] = Mount("ro-bind", layer.folder)
                for entry in entries_under(layer.upper):  # such as the files in it that git tracks
                    place = layer.folder / Path(entry).relative_to(layer.upper)
                    if entry.is_file(follow_symlinks=False) and place.is_file() and real(place) == place:
                        mounts[place] = Mount("bind", Path(entry))
        return mounts

    def drop_emptied(self) -> list[Path]:
        """An overlay cannot be removed. Once it has been emptied it shows nothing, so it becomes a folder."""
        dropped = []
        for layer in [layer for layer, way in self.ways.items() if way is Way.OVERLAY]:
            with contextlib.suppress(OSError):
                if not (_is_real_folder(layer.upper) and (names := os.listdir(layer.upper))):
                    continue
                marks = [layer.upper / name for name in names]
                is_blank = all(stat.S_ISCHR(mark.lstat().st_mode) for mark in marks)
                if is_blank and set(os.listdir(layer.folder)).issubset(names):
                    self._mark_of_emptied(layer).touch()
                    self.ways[layer] = Way.COPY
                    dropped.append(layer.folder)
                    for mark in marks:
                        mark.unlink()
        return dropped

    def emptied(self) -> list[Path]:
        return [layer.folder for layer in self.ways if self._mark_of_emptied(layer).exists()]

    def _mark_of_emptied(self, layer: Layer) -> Path:
        return self._own(layer).with_suffix(".emptied")

    def _own(self, layer: Layer) -> Path:
        return self._state / name_for(layer.folder)

    def _list_of_copied(self, layer: Layer) -> Path:
        return self._own(layer).with_suffix(".json")

    def _can_overlay(self, layers: Sequence[Layer]) -> bool:
        """It depends on bubblewrap, the kernel and both file systems, so it is tried."""
        mounts = {layer.folder: self._overlay(layer, ()) for layer in layers}
        return not mounts or bubblewrap.failure(self._project, mounts) is None

    def _overlay(self, layer: Layer, hidden: Collection[Path]) -> Mount:
        """Empty files, in a folder between the user's and the upper one, cover what is hidden."""
        work, covers = self._own(layer) / "work", self._own(layer) / "covers"
        work.mkdir(parents=True, exist_ok=True)
        remove_tree(covers)
        for path in sorted(path for path in hidden if layer.folder in path.parents):
            cover = covers / path.relative_to(layer.folder)
            if os.path.lexists(path) and not any(map(Path.is_file, cover.parents)):
                cover.parent.mkdir(parents=True, exist_ok=True)
                cover.touch()
        lower = (layer.folder, covers) if covers.exists() else (layer.folder,)
        return Mount("overlay", layer.upper, lower, work)

    def _is_small(self, layer: Layer) -> bool:
        """An overlay stays one, as its upper folder has marks that only an overlay reads."""
        return not (self._own(layer) / "work/work").exists() and self._fits(layer, SMALL)

    def _fits(self, layer: Layer, most: Size) -> bool:
        size = 0
        for count, entry in enumerate(entries_under(layer.folder, self._hidden), 1):
            with contextlib.suppress(OSError):
                size += (
                    0 if entry.is_dir(follow_symlinks=False) else entry.stat(follow_symlinks=False).st_size
                )
            if count > most.entries or size > most.bytes:
                return False
        return True

    def _copy(self, layer: Layer) -> None:
        """Bring the copy up to date with the user's folder, apart from what the run has changed."""
        self.ways[layer] = Way.COPY
        file = self._list_of_copied(layer)
        before: dict[str, list[int]] = json.loads(file.read_bytes()) if file.exists() else {}
        if before and not self._fits(layer, max(layer.most, SMALL)):
            return
        self._state.mkdir(parents=True, exist_ok=True)
        partial, copied, folders = self._state / "partial", {}, {""}
        for entry in entries_under(layer.folder, self._hidden):
            name = entry.path[len(str(layer.folder)) + 1 :]
            theirs, ours = signature(entry.path), signature(target := f"{layer.upper}/{name}")
            if os.path.dirname(name) not in folders or theirs is None:
                continue
            if ours == before.get(name) and ours != theirs and FOLDER not in (ours, ours and theirs):
                with contextlib.suppress(FileNotFoundError, PermissionError):  # it has gone, or is not ours
                    copy_entry(entry, target, partial)
                    ours = theirs
            if ours == theirs == FOLDER:
                folders.add(name)
            if ours == theirs or name in before:
                copied[name] = theirs if ours == theirs else before[name]
        for name in before.keys() - copied.keys():  # the user has removed it
            if os.path.dirname(name) in folders and signature(f"{layer.upper}/{name}") == before[name]:
                with contextlib.suppress(OSError):
                    (layer.upper / name).unlink()
        partial.unlink(missing_ok=True)
        partial.write_text(json.dumps(copied))
        partial.replace(file)


def is_opaque(folder: Path) -> bool:
    """Whether an overlay has marked this upper folder as one that replaces the user's."""
    for name in ("user.overlay.opaque", "trusted.overlay.opaque"):
        with contextlib.suppress(OSError, AttributeError):  # only Linux has them
            return os.getxattr(folder, name) == b"y"
    return False


def _is_real_folder(path: Path) -> bool:
    return real(path) == path and os.path.isdir(path)


def _make_upper(layer: Layer) -> bool:
    if real(layer.upper) != layer.upper:
        return False
    with contextlib.suppress(FileExistsError, NotADirectoryError, PermissionError):
        layer.upper.mkdir(parents=True, exist_ok=True)
        return True
    return False
