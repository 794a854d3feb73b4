"""The project's ignored files in a copy: how each gets there, and which the run has changed.

An ignored folder becomes a layer of the sandbox. Single ignored files are copied, unless that would be slow.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import stat
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

from loopwarden.processes.paths import entries_under
from loopwarden.workspace.store.folder import Folder
from loopwarden.workspace.store.layout import is_cache, lineage, within
from loopwarden.workspace.store.listing import Listing

MOST_COPIED_BYTES = 64 * 2**20
MOST_COPIED_FILES = 2_000
_LARGE_FILE = 2**20
_FEW_FILES = 2  # such as a .gitkeep and a README in a folder of data


@dataclass
class _Saved:
    copied: dict[str, str] = field(default_factory=dict)
    """Each single file, with its signature when it was copied."""
    marks: dict[str, str] = field(default_factory=dict)
    """A digest of each ignored path of the copy, from when a session last began."""
    changed: list[str] = field(default_factory=list)
    """What earlier sessions changed."""


class Ignored:
    def __init__(self, copy: Folder, file: Path) -> None:
        self._copy, self._layout, self._file = copy, copy.layout, file
        self.layers: set[str] = set()
        self.read_only: set[str] = set()
        """Files that are too large to copy, and are shown as they are."""

    @contextlib.contextmanager
    def brought_from(self, project: Listing) -> Iterator[None]:
        """Give the copy the project's ignored files. The layers are to be set up within the context."""
        layout, changed = self._layout, self.changed()
        files = {path for path in project.ignored if not layout.is_excluded(path)}
        self.layers = {layout.outermost_ignored(path, folder=True) for path in project.skipped}
        if layout.rules.hide:  # a runner's cache has the names of the hidden tests
            self.layers = {path for path in self.layers if not is_cache(path)}
        self.layers |= {layout.outermost_ignored(path) for path in files} - files
        single = self._to_copy([path for path in files if not within(path, self.layers)], project)
        self.layers = {path for path in self.layers if not within(os.path.dirname(path), self.layers)}
        for path in single:
            self._bring(path)
        private = (path for path in project.private if not within(path, self.layers))
        for path in self.read_only.union(filter(self._is_env_file, private)):
            if (place := self._place(path)) and not os.path.lexists(place):
                place.touch()
        yield
        self._saved.marks, self._saved.changed = self._marks(), changed
        (draft := self._file.with_suffix(".new")).write_text(json.dumps(asdict(self._saved)))
        draft.replace(self._file)

    def changed(self) -> list[str]:
        """The ignored and private paths that the run has changed, apart from caches."""
        if not self._file.exists():
            return []
        differing = {path for path, _ in self._marks().items() ^ self._saved.marks.items()}
        return sorted(differing.union(self._saved.changed))

    def outside_layers(self) -> tuple[list[str], list[str]]:
        """The single files that were copied, and the other paths of the copy that no snapshot holds."""
        listing = self._copy.scan()
        private = (path for path in listing.private if not _is_empty(self._copy.path / path))
        copied, others = (
            [path for path in paths if not (within(path, self.layers) or path in self.read_only)]
            for paths in (self._saved.copied, [*listing.ignored, *listing.skipped, *private])
        )
        return copied, others

    @cached_property
    def _saved(self) -> _Saved:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return _Saved(**json.loads(self._file.read_bytes()))
        return _Saved()

    def _to_copy(self, files: list[str], project: Listing) -> list[str]:
        """If they are too much, a folder with little else becomes a layer, and a large file is read-only."""
        sizes = {path: facts.st_size for path in files if (facts := _facts(self._layout.root / path))}
        if len(sizes) <= MOST_COPIED_FILES and sum(sizes.values()) <= MOST_COPIED_BYTES:
            return list(sizes)
        work = Counter(folder for path in project.visible for folder in lineage(path)[:-1])
        weights: Counter[str] = Counter()
        for path, size in sizes.items():
            folders = (folder for folder in lineage(path)[:-1] if work[folder] <= _FEW_FILES)
            weights[next(folders, path)] += size + 4096
        room = MOST_COPIED_BYTES
        for path, weight in reversed(weights.most_common()):
            if (room := room - weight) < 0 and weight > _LARGE_FILE:
                (self.read_only if path in sizes else self.layers).add(path)
        return [path for path in sizes if path not in self.read_only and not within(path, self.layers)]

    def _bring(self, path: str) -> None:
        """Copy a file that is new or that the user has changed, unless the run has changed its own."""
        source, place, copied = self._layout.root / path, self._place(path), self._saved.copied
        if place and _signature(source) != _signature(place) == copied.get(path, ""):
            with contextlib.suppress(FileNotFoundError, PermissionError):  # it has gone, or is not ours
                place.unlink(missing_ok=True)
                shutil.copy2(source, place, follow_symlinks=False)
                copied[path] = _signature(place)

    def _place(self, path: str) -> Path | None:
        """Where a file goes in the copy. None if the run has put a link or a file on the way there."""
        folder = (self._copy.path / path).parent
        with contextlib.suppress(FileExistsError, NotADirectoryError, PermissionError):
            if os.path.realpath(folder) == str(folder):
                folder.mkdir(parents=True, exist_ok=True)
                return self._copy.path / path
        return None

    def _is_env_file(self, path: str) -> bool:
        """A script may load such a file and need nothing from it, so the copy gets an empty one."""
        return os.path.basename(path).startswith(".env") and (self._layout.root / path).is_file()

    def _marks(self) -> dict[str, str]:
        listing, top, layout = self._copy.scan(), self._copy.path, self._layout
        files = [*listing.ignored, *(path for path in listing.private if not (top / path).is_dir())]
        for folder in (each for each in listing.skipped if not is_cache(each)):
            found = (each for each in entries_under(top / folder) if not each.is_dir(follow_symlinks=False))
            files += (each.path[len(str(top)) + 1 :] for each in found if "/__pycache__/" not in each.path)
        groups: dict[str, list[str]] = {}
        for path in sorted(each for each in files if not (layout.left_alone(each) or each in layout.adopted)):
            groups.setdefault(layout.outermost_ignored(path), []).append(f"{path} {_signature(top / path)}")
        return {path: hashlib.sha256(ascii(rows).encode()).hexdigest()[:16] for path, rows in groups.items()}


def _facts(path: Path) -> os.stat_result | None:
    """Those of a file or a link."""
    with contextlib.suppress(OSError):
        facts = os.lstat(path)
        return facts if stat.S_ISREG(facts.st_mode) or stat.S_ISLNK(facts.st_mode) else None
    return None


def _is_empty(path: Path) -> bool:
    return (facts := _facts(path)) is not None and not facts.st_size


def _signature(path: Path) -> str:
    return f"{facts.st_size} {facts.st_mtime_ns}" if (facts := _facts(path)) else ""
