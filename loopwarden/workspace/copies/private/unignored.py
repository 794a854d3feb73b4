"""New files that the run has stopped ignoring, by editing a `.gitignore`. They become part of the work.

The user's own ignored files never do, so no revert and no hand-over can touch those.
"""

from __future__ import annotations

import os
from dataclasses import replace

from loopwarden.workspace.store.folder import Folder
from loopwarden.workspace.store.layout import Layout
from loopwarden.workspace.store.patterns import read_ignore_file


def unignored(copy: Folder, start: str, now: str) -> list[str]:
    """`start` and `now` are snapshots of the copy."""
    layout, root = copy.layout, copy.layout.root
    changed = [path for path in copy.snapshots.paths(start, now) if os.path.basename(path) == ".gitignore"]
    if not (files := [path for path in changed if not (copy.path / path).is_symlink()]):
        return []
    edited = dict(read_ignore_file((root / path).parent, copy.path / path) for path in files)
    ignores = list(layout.rules.ignores)
    for base in edited:  # a folder's own file comes after any other of that base, such as `info/exclude`
        if copy.snapshots.holds(start, f"{base[len(str(root)) + 1 :]}.gitignore"):
            del ignores[max(at for at, each in enumerate(ignores) if each[0] == base)]
    ignores = sorted([*ignores, *edited.items()], key=lambda each: len(each[0]))
    today = Layout(root, replace(layout.rules, ignores=ignores), layout.home)
    listing = Folder(today, copy.snapshots, copy.path, copy.staging.parent).scan()
    new = (path for path in listing.files if not (layout.is_work(path) or layout.left_alone(path)))
    return [path for path in new if not (layout.private(path) or os.path.lexists(root / path))]
