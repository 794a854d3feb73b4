"""What the sandbox must know of the repository around a project that is only a part of it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from loopwarden.workspace.store.layout import is_named_by_tools, is_never_shown
from loopwarden.workspace.store.repository import Repository


def outer_top(root: Path) -> Path | None:
    """One that holds the user's whole home does not count."""
    repository = Repository(root)
    top = repository.top()
    if not top or top == root or Path.home().resolve().is_relative_to(top) or repository.ignores_the_folder():
        return None
    return top


def private_around(top: Path | None, root: Path) -> list[Path]:
    """The private paths in it."""
    if top is None:
        return []
    untracked = [top / name for name in Repository(top).paths("ls-files", "--others", "--directory")]
    return list(_private(top, root, untracked))


def _private(top: Path, root: Path, paths: list[Path]) -> Iterator[Path]:
    while paths:
        if (path := paths.pop()) == root or root in path.parents or is_named_by_tools(path.name):
            continue
        is_another_project = os.path.lexists(path / ".git")
        if path not in root.parents and (is_another_project or is_never_shown(str(path.relative_to(top)))):
            yield path
        elif not (path.is_symlink() or os.path.exists(path / "pyvenv.cfg")) and os.access(path, os.R_OK):
            paths += path.iterdir() if path.is_dir() else ()
