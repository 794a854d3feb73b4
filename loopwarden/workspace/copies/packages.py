"""Passing on the packages that one run has installed, so that a task can build on another's dependency.

They are in no snapshot. A run's own folder has them in its copy, in its home and in its other layers.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from loopwarden.processes.copying import copy_entry, signature
from loopwarden.processes.paths import entries_under, is_folder, real, remove_tree
from loopwarden.processes.sandbox.layers import is_opaque

_PLACES = ("copy", "layers/home", "layers/elsewhere")
_OF_PYTHON = ("site-packages", "dist-packages")


def pass_on_packages(source: Path, target: Path) -> None:
    """Both are runs' own folders. No link is followed, since a worker may have made any of them."""
    source, target = real(source), real(target)
    for folder in _installed(source):
        if real(place := target / folder.relative_to(source)) != place:
            continue
        with contextlib.suppress(FileExistsError, NotADirectoryError):
            place.mkdir(parents=True, exist_ok=True)
            for entry in entries_under(folder):
                if entry.name != "__pycache__" and "/__pycache__/" not in entry.path:
                    with contextlib.suppress(FileNotFoundError, PermissionError):
                        _bring(Path(entry), place / Path(entry).relative_to(folder), target / "partial")


def _installed(own: Path) -> Iterator[Path]:
    for place in _PLACES:
        for parent, names, files in os.walk(own / place):
            folder = Path(parent)
            if "pyvenv.cfg" in files or folder.name in ("node_modules", ".venv", *_OF_PYTHON):
                names.clear()
                yield folder
                if folder.name in _OF_PYTHON and len(folder.relative_to(own / place).parts) > 3:
                    programs = folder.parents[2] / "bin"  # beside lib/python3.x/site-packages
                    yield from [programs] if is_folder(programs) else ()


def _bring(entry: Path, place: Path, partial: Path) -> None:
    if real(place.parent) != place.parent:
        return
    is_removal = entry.is_char_device() and not entry.is_symlink()  # an overlay's mark
    replaces = is_folder(entry) and is_opaque(entry) and not (is_folder(place) and is_opaque(place))
    if not (is_removal or replaces) and signature(entry) in (None, signature(place)):
        return
    remove_tree(place) if is_folder(place) else place.unlink(missing_ok=True)
    if is_removal:
        os.mknod(place, entry.stat().st_mode)
    else:
        copy_entry(entry, place, partial)
        if replaces:
            shutil.copystat(entry, place)
