"""The repository around a project, such as a monorepo around one of its packages.

Commands can read it. They can write only what package managers keep there, and that in the run's own layer.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from loopwarden.processes.paths import name_for, steps
from loopwarden.processes.sandbox.bubblewrap import Mount

_INSTALLED = ("node_modules", ".venv", "venv", "target", ".gradle")
_LOCKS = ("package-lock.json", "yarn.lock", "pnpm-lock.yaml", "uv.lock", "poetry.lock", "Cargo.lock")


def installed_folders(top: Path, project: Path) -> list[Path]:
    return [path for path in _above(top, project, _INSTALLED) if path.is_dir()]


def outer_mounts(top: Path, project: Path, own: Path, hidden: Collection[Path]) -> dict[Path, Mount]:
    """Each entry at the top has its own mount, so that a tool can make a new one there for one command."""
    mounts = {top: Mount("tmpfs")}
    for path in top.iterdir():
        if path.is_symlink():
            mounts[path] = Mount("symlink", Path(os.readlink(path)))
        elif not (path.name == ".git" or path == project or path in hidden):
            mounts[path] = Mount("ro-bind", path)
    own.mkdir(exist_ok=True)
    for lock in filter(Path.is_file, _above(top, project, _LOCKS)):
        if not (copy := own / name_for(lock)).exists():
            shutil.copyfile(lock, as_given(copy))
            shutil.copyfile(as_given(copy), copy)
        mounts[lock] = Mount("bind", copy)
    return mounts


def as_given(lock: Path) -> Path:
    """Where the first version of the run's own lock file is."""
    return lock.with_suffix(".given")


def _above(top: Path, project: Path, names: Collection[str]) -> Iterator[Path]:
    way = [top, *steps(top, project)]
    paths = (folder / name for folder in way[:-1] for name in names)
    return (path for path in paths if not (path in way or path.is_symlink()))
