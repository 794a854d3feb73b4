"""Turning snapshots into commits of the user's repository, leaving its index and folder alone."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from loopwarden.text import encodable
from loopwarden.workspace.store.layout import lineage, within
from loopwarden.workspace.store.repository import Repository
from loopwarden.workspace.store.snapshots import Change
from loopwarden.workspace.versions.history import History

_SUBMODULE = "160000"
# No hook runs, and git writes no part of our index into the repository.
_SETTINGS = ("core.hooksPath=/dev/null", "core.splitIndex=false", "core.sparseCheckout=false")
_MARKERS = re.compile(rb"^<{7} .*^>{7} ", re.M | re.S)
_NOBODY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "loopwarden"), ("EMAIL", "loopwarden@localhost"))
}


class Kept(NamedTuple):
    """A version that is to become a commit."""

    tree: str
    message: str
    at: float
    by_user: bool = False


class BranchWriter:
    """Makes commits with an index and a work tree of its own.

    The files go through `git update-index`, so the user's line-end settings and filters, such as LFS,
    apply as they do to `git add`. The dates come from the record, so the same work gives the same commits.
    """

    def __init__(self, history: History, repository: Repository, scratch: Path) -> None:
        self._snapshots, self._layout, self._repository = (
            history.snapshots,
            history.project().layout,
            repository,
        )
        self._scratch, self._top = scratch, scratch / "tree"
        self._prefix = repository.ask("rev-parse", "--show-prefix")
        self._env = {
            "GIT_DIR": repository.ask("rev-parse", "--absolute-git-dir"),
            "GIT_WORK_TREE": str(self._top),
            "GIT_INDEX_FILE": str(scratch / "index"),
            **({} if repository.ask("var", "GIT_COMMITTER_IDENT") else _NOBODY),
        }
        self._top.mkdir()
        rules = history.opened.rules
        self.tip = repository.commit_named(rules.head or "HEAD") or repository.commit_named("HEAD")
        self._tracked = _entries(repository.run("ls-tree", "-rz", self.tip)) if self.tip else {}
        self._git("read-tree", self.tip or "--empty")
        self._tree = self._git("write-tree")
        self._submodules = {path for path, (mode, _) in self._tracked.items() if mode == _SUBMODULE}
        ignored = repository.paths("ls-files", "-oi", "--exclude-standard", "--directory")
        self._ignored_now = {path.removesuffix("/") for path in ignored}
        self._added = set(repository.paths("ls-files"))
        self._unmerged = rules.unmerged if rules.unmerged is not None else repository.unmerged() or None
        self._touched: set[str] = set()
        self.made: list[str] = []
        """Its commits. A branch that is at one of them loses nothing by moving on."""
        self.left_out: dict[str, str] = {}
        """Each file that the commits lack, with the reason."""

    def write(self, versions: list[Kept]) -> bool:
        """Add a commit for each version that changes something. Returns whether any is the run's work."""
        changes = [self._uncommitted(versions[0].tree)]
        changes += (self._snapshots.changes(old.tree, new.tree) for old, new in itertools.pairwise(versions))
        steps = list(zip(versions, changes, strict=True))
        self._touched = {change.path for version, each in steps if not version.by_user for change in each}
        made = [version for version, each in steps if self._commit(version, each)]
        return any(not version.by_user for version in made)

    def name(self, branch: str, old: str) -> None:
        """Git refuses if the branch is no longer at `old`, or has appeared meanwhile."""
        self._git("update-ref", "-m", "loopwarden commit", f"refs/heads/{branch}", self.tip, old)

    def _commit(self, version: Kept, changes: list[Change]) -> bool:
        wanted = []
        for change in changes:
            if (why := self._objection(change)) is None:
                wanted.append(change)
                self.left_out.pop(change.path, None)
            elif why:
                self.left_out[change.path] = why
        if not wanted:
            return False
        self._add(wanted)
        before, self._tree = self._tree, self._git("write-tree")
        if self._tree == before:
            return False
        (message := self._scratch / "message").write_text(f"{encodable(version.message)}\n", "utf-8")
        parent = ["-p", self.tip] if self.tip else []
        dates = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), f"@{int(version.at)} +0000")
        self.tip = self._git("commit-tree", *parent, "-F", str(message), self._tree, env=dates)
        self.made.append(self.tip)
        return True

    def _uncommitted(self, start: str) -> list[Change]:
        """Where the run's start may differ from the commit that the branch begins at."""
        found = _entries(os.fsdecode(self._snapshots.git("ls-tree", "-rz", start)))
        rows = self._repository.paths("ls-files", "-t")
        sparse = {row[2:] for row in rows if row.startswith("S ")}  # not checked out, and so not deleted
        gone = self._tracked.keys() - found.keys() - sparse - self._submodules
        # A tracked file that no snapshot holds, such as a private one, stays as it was committed.
        deleted = (path for path in gone if self._layout.is_work(path) and not self._layout.private(path))
        differing = (
            Change(path, "M", *entry) for path, entry in found.items() if self._tracked.get(path) != entry
        )
        return [*(Change(path, "D", "", "") for path in deleted), *differing]

    def _objection(self, change: Change) -> str | None:
        """Why a change stays out, if it does. It is "" where that is not worth a word."""
        path, touched = change.path, change.path in self._touched
        if not self._can_hold(path):
            return "they are ignored, or belong to a nested repository" if touched else ""
        if self._unmerged is not None and not touched:
            return "the repository was in the middle of a merge, and the run did not change them"
        if not (touched or path in self._tracked or path in self._added):
            return "git does not track them, and the run did not change them"
        in_conflict = path in (self._unmerged or ()) and change.status != "D"
        if in_conflict and _MARKERS.search(self._snapshots.git("cat-file", "blob", change.blob)):
            return "they have conflict markers"
        return None

    def _can_hold(self, path: str) -> bool:
        if self._layout.is_excluded(path) or within(path, self._submodules):
            return False
        if path in self._tracked:
            return True
        nested = any(os.path.lexists(self._layout.root / name / ".git") for name in lineage(path)[:-1])
        ignored_then = self._layout.ignored(path) and path not in self._layout.rules.tracked
        ignored = ignored_then or within(path, self._ignored_now)
        return not nested and (path in self._layout.adopted or not ignored)

    def _add(self, changes: list[Change]) -> None:
        shutil.rmtree(self._top)
        (folder := self._top / self._prefix).mkdir(parents=True)
        self._snapshots.export(changes, folder)
        gone = [self._prefix + change.path for change in changes if change.status == "D"]
        written = [self._prefix + change.path for change in changes if change.status != "D"]
        self._git("update-index", "--force-remove", "-z", "--stdin", feed=gone)
        self._git("update-index", "--add", "--replace", "-z", "--stdin", feed=written)

    def _git(self, *arguments: str, feed: Iterable[str] = (), env: Mapping[str, str] | None = None) -> str:
        words = ["-C", str(self._top), *(word for each in _SETTINGS for word in ("-c", each)), *arguments]
        return self._repository.run(*words, feed=feed, env={**self._env, **(env or {})}).strip()


def _entries(listing: str) -> dict[str, tuple[str, str]]:
    """The mode and the id of each path in the output of `git ls-tree -z`."""
    rows = (row.split("\t", 1) for row in listing.split("\0")[:-1])
    return {path: (facts.split()[0], facts.split()[2]) for facts, path in rows}
