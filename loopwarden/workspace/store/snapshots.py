"""The versions of a project, as trees in a git store of our own."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from loopwarden.workspace.store.git import Git, WorkspaceError, hide_from_git, names

EMPTY = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
"""The snapshot with no files, which every git knows."""
FILE_MODES = ("100644", "100755")
"""Git's modes for a plain file, as against a link."""
LONGEST_DIFF = 1_000_000
_VERBATIM = "* -text -eol -filter -ident -working-tree-encoding !diff\n"


class Change(NamedTuple):
    path: str
    status: str
    """A, D, M or T: added, deleted, modified or of another type."""
    mode: str
    blob: str
    old_mode: str = ""
    old_blob: str = ""


class Snapshots:
    """Runs on one folder share a store, and so each unchanged file."""

    def __init__(self, root: Path, home: Path) -> None:
        self.root, self.home = root, home
        self.path = home / "snapshots" / hashlib.sha256(bytes(root)).hexdigest()[:16]
        self.git = Git(root, self.path)

    @property
    def last_run(self) -> str | None:
        """The run from this home that last wrote to the folder."""
        return next(iter(self.read_list("last-run")), None)

    @last_run.setter
    def last_run(self, run_id: str) -> None:
        if run_id != self.last_run:
            self.write_list("last-run", [run_id])

    def read_list(self, name: str) -> list[str]:
        """The lines of a small file of our own in the store."""
        file = self.path / name
        return file.read_text("utf-8").splitlines() if file.exists() else []

    def write_list(self, name: str, lines: list[str]) -> None:
        draft = self.path / f"{name}.lock"
        draft.write_text("\n".join(lines), "utf-8")
        draft.replace(self.path / name)

    def add_to_list(self, name: str, line: str) -> None:
        if line not in (lines := self.read_list(name)):
            self.write_list(name, [*lines, line])

    def prepare(self) -> None:
        """Make the store, if it is new. It must be our turn."""
        if not self.read_list("info/attributes"):
            hide_from_git(self.path.parent)
            (self.path / "info").mkdir(exist_ok=True)
            self.git.remove_leftovers()
            self.git("init", "--bare", "--template=")
            self.write_list("info/attributes", [_VERBATIM])

    def changes(self, old: str, new: str) -> list[Change]:
        if old == new:
            return []
        return _changes(self.git("diff-tree", "-r", "-z", old, new))

    def all_changes(self, pairs: Iterable[tuple[str, str]]) -> list[Change]:
        """The changes from the first snapshot of each pair to the second, found by one process."""
        if not (lines := [f"{old} {new}" for old, new in pairs if old != new]):
            return []
        return _changes(self.git("diff-tree", "-r", "-z", "--stdin", feed=lines, end=b"\n"))

    def paths(self, old: str, new: str) -> set[str]:
        return {change.path for change in self.changes(old, new)}

    def mix(self, tree: str, source: str, paths: Collection[str]) -> str:
        """A snapshot like `tree`, but with these paths as `source` has them."""
        return self.changed(tree, [each for each in self.changes(tree, source) if each.path in paths])

    def joined(self, tree: str, more: str) -> str:
        """A snapshot with the files of both."""
        return self.changed(tree, self.changes(EMPTY, more))

    def changed(self, tree: str, changes: list[Change]) -> str:
        if not changes:
            return tree
        with self._staged(tree, changes) as index:
            return self.git("write-tree", index=index).decode().strip()

    def export(self, changes: list[Change], folder: Path) -> None:
        """Write the files that these changes add or alter into another folder."""
        with self._staged(EMPTY, [change for change in changes if change.status != "D"]) as index:
            self.git("checkout-index", "--all", "--force", index=index, work_tree=folder)

    @contextlib.contextmanager
    def _staged(self, tree: str, changes: list[Change]) -> Iterator[Path]:
        """An index of its own, since other runs use the store too."""
        with tempfile.TemporaryDirectory(prefix="index-", suffix=".tmp", dir=self.path) as scratch:
            index = Path(scratch, "index")
            if tree != EMPTY:
                self.git("read-tree", tree, index=index)
            rows = (f"{change.mode} {change.blob}\t{change.path}" for change in changes)
            self.git("update-index", "-z", "--index-info", feed=rows, index=index)
            yield index

    def text(self, blob: str) -> str:
        """A file's text, with each byte that is not UTF-8 kept as a surrogate."""
        return self.git("cat-file", "blob", blob).decode(errors="surrogateescape")

    def store(self, text: str) -> str:
        """Returns the id of a file with this text."""
        data = text.encode(errors="surrogateescape")
        return self.git("hash-object", "-w", "--stdin", stream=[data]).decode().strip()

    def search(self, tree: str, words: str) -> list[str]:
        """The files that have these words in them."""
        with contextlib.suppress(WorkspaceError):  # as when there is none
            return [each.partition(":")[2] for each in names(self.git("grep", "-lzIwF", "-e", words, tree))]
        return []

    def holds(self, tree: str, path: str) -> bool:
        """Whether a snapshot has this file or folder."""
        with contextlib.suppress(WorkspaceError):
            return bool(self.git("cat-file", "-t", f"{tree}:{path}"))
        return False

    def diff(self, old: str, new: str, *, whole: bool = False) -> str:
        """A patch for a person to read. A `whole` one has binary files and is not cut, so it applies."""
        if whole:
            return self.git("diff-tree", "--binary", "-M", old, new).decode(errors="surrogateescape")
        patch = self.git("diff-tree", "-p", "-M", old, new, limit=LONGEST_DIFF + 1)
        if len(patch) > LONGEST_DIFF:
            patch = patch[: patch.rfind(b"\n") + 1] + b"[the diff is cut here, at %d bytes]\n" % LONGEST_DIFF
        return patch.decode(errors="surrogateescape")

    def sizes(self, old: str, new: str) -> list[list[str]]:
        """For each changed file: lines added, lines removed ("-" if it is binary) and its path."""
        return [row.split("\t", 2) for row in names(self.git("diff-tree", "-r", "-z", "--numstat", old, new))]

    def has(self, snapshot: str) -> bool:
        with contextlib.suppress(WorkspaceError):
            return (
                bool(re.fullmatch("[0-9a-f]{8,64}", snapshot))
                and self.git("cat-file", "-t", snapshot) == b"tree\n"
            )
        return False

    def present(self, trees: Iterable[str]) -> set[str]:
        """Those of these whole ids that have not been pruned."""
        rows = self.git("cat-file", "--batch-check", feed=trees, end=b"\n").decode().splitlines()
        return {tree for tree, kind, *_ in map(str.split, rows) if kind == "tree"}

    def file_sizes(self, tree: str | None) -> dict[str, int]:
        rows = (row.split("\t", 1) for row in names(self.git("ls-tree", "-rlz", tree))) if tree else ()
        return {path: int(facts.split()[3]) for facts, path in rows}


def _changes(raw: bytes) -> list[Change]:
    """Read git's raw format."""
    rows = re.findall(r":(\d+) (\d+) (\w+) (\w+) (\w)\0([^\0]*)\0", os.fsdecode(raw))
    return [
        Change(path, status, mode, blob, old_mode, old) for old_mode, mode, old, blob, status, path in rows
    ]
