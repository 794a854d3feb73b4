"""Merging two snapshots that were made from a third."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import NamedTuple

from loopwarden.workspace.store.git import WorkspaceError
from loopwarden.workspace.store.layout import lineage
from loopwarden.workspace.store.snapshots import FILE_MODES, Change, Snapshots

_LISTS_OF_LINES = ("", ".md", ".txt", ".rst", ".log", ".jsonl", ".csv", ".tsv")


class Merged(NamedTuple):
    tree: str
    conflicts: list[str]


def merge(snapshots: Snapshots, ancestor: str, ours: str, theirs: str, *, union: bool = False) -> Merged:
    """`theirs`, with our changes since `ancestor`. A file in conflict stays as `theirs` has it.

    With `union`, where both have changed the same lines of notes or a log, the lines of both are kept.
    """
    if ancestor in (ours, theirs):
        return Merged(theirs if ancestor == ours else ours, [])
    others = {change.path: change for change in snapshots.changes(ancestor, theirs)}
    files = {path for path, change in others.items() if change.status != "D"}
    folders = {name for path in files for name in lineage(path)[:-1]}
    changes, conflicts = [], []
    for change in snapshots.changes(ancestor, ours):
        merged: Change | None = change
        if other := others.get(change.path):
            merged = _merged(snapshots, change, other, union and Path(change.path).suffix in _LISTS_OF_LINES)
        elif change.status != "D" and (change.path in folders or not files.isdisjoint(lineage(change.path))):
            merged = None  # one side has a file where the other has a folder
        if merged:
            changes.append(merged)
        else:
            conflicts.append(change.path)
    return Merged(snapshots.changed(theirs, changes), conflicts)


def _merged(snapshots: Snapshots, ours: Change, theirs: Change, union: bool) -> Change | None:
    if (ours.mode, ours.blob) == (theirs.mode, theirs.blob):
        return ours
    if not (ours.mode in FILE_MODES and theirs.mode in FILE_MODES and (ours.status == "M" or union)):
        return None
    with tempfile.TemporaryDirectory(prefix="merging-", dir=snapshots.path) as scratch:
        blobs = {"ours": ours.blob, "ancestor": ours.old_blob, "theirs": theirs.blob}
        for name, blob in blobs.items():
            Path(scratch, name).write_bytes(
                snapshots.git("cat-file", "blob", blob) if blob.strip("0") else b""
            )
        files = [f"{scratch}/{name}" for name in blobs]
        try:
            text = snapshots.git("merge-file", "--stdout", *(["--union"] if union else []), *files)
        except WorkspaceError:  # the changes overlap, or the file is binary
            return None
    blob = snapshots.git("hash-object", "-w", "--stdin", stream=[text]).decode().strip()
    return ours._replace(mode=theirs.mode if ours.mode == ours.old_mode else ours.mode, blob=blob)
