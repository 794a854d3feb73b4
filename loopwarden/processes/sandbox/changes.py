"""How the files in a run's layers differ from the user's."""

from __future__ import annotations

import contextlib
import filecmp
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from loopwarden.processes.paths import is_folder
from loopwarden.processes.sandbox.layers import is_opaque


class LayerChange(NamedTuple):
    path: str
    """From the project's top, or absolute if it is outside the project."""
    file: Path | None
    """Where the run's version is on the disk, if it has one."""
    original: Path | None
    """The same for the version that the run was given."""

    @property
    def status(self) -> Literal["A", "M", "D"]:
        return "A" if self.original is None else "D" if self.file is None else "M"


class Place(NamedTuple):
    """A file or folder as commands see it."""

    seen_at: Path
    own: Path | None
    original: Path | None
    shows_through: bool = False
    """Whether commands see the original wherever the run has nothing of its own."""


def changes(
    top: Place, project: Path, is_apart: Callable[[Place], bool], since: int
) -> Iterator[LayerChange]:
    """Each file under `top` that differs. A place that `is_apart` is passed over, and no link is followed.

    The run's files had all been copied by the time `since`, so an older one need not be read.
    """
    places = [top]
    while places:
        seen_at, own, original, through = places.pop()
        through = through and bool(own and is_folder(own) and not is_opaque(own))
        ours, theirs = _names(own), _names(original)
        for name in ours if through else ours | theirs:
            mine = own / name if own and name in ours else None
            given = original / name if original and name in theirs else None
            if not is_apart(place := Place(seen_at / name, mine, given, through)):
                places.append(place)
        own, original = _file(own), _file(original)
        if (own or original) and not (own and original and _is_same(own, original, since)):
            path = seen_at.relative_to(project) if seen_at.is_relative_to(project) else seen_at
            yield LayerChange(str(path), own, original)


def _names(folder: Path | None) -> set[str]:
    with contextlib.suppress(OSError):
        return set(os.listdir(folder)) if folder and is_folder(folder) else set()
    return set()


def _file(path: Path | None) -> Path | None:
    return path if path and (os.path.islink(path) or os.path.isfile(path)) else None


def _is_same(own: Path, original: Path, since: int) -> bool:
    with contextlib.suppress(OSError):
        ours, theirs = own.lstat(), original.lstat()
        if (ours.st_size, ours.st_mode & ~0o077) != (theirs.st_size, theirs.st_mode & ~0o077):
            return False
        if stat.S_ISLNK(ours.st_mode):
            return os.readlink(own) == os.readlink(original)
        if ours.st_mtime_ns == theirs.st_mtime_ns and ours.st_ctime_ns <= since:
            return True
        filecmp.clear_cache()  # it goes by times, which a command can set
        return filecmp.cmp(own, original, shallow=False)
    return False
