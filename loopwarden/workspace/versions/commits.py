"""Writing the versions that a run kept as commits, on a branch of the user's repository."""

from __future__ import annotations

import itertools
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from loopwarden.errors import UsageError
from loopwarden.journal import Store
from loopwarden.journal import events as ev
from loopwarden.log import log
from loopwarden.optimise.wording import show_best_then, show_gain, show_score
from loopwarden.tempfolders import temporary_folder
from loopwarden.text import encodable, printable
from loopwarden.workspace.judge.headline import headline
from loopwarden.workspace.progress import Progress
from loopwarden.workspace.record import Attempt, Changed, Delivered, Opened, read
from loopwarden.workspace.store.git import WorkspaceError
from loopwarden.workspace.store.layout import lineage, within
from loopwarden.workspace.store.repository import Repository
from loopwarden.workspace.store.snapshots import Change
from loopwarden.workspace.tasks import board as tasks
from loopwarden.workspace.tasks.markdown import Task
from loopwarden.workspace.versions.history import History, required
from loopwarden.workspace.wording import listed

TASK_TRAILER = "Loopwarden-Task"
"""In a task's commit, the run that did the work."""

_SUBMODULE = "160000"
# No hook runs, and git writes no part of our index into the repository.
_SETTINGS = ("core.hooksPath=/dev/null", "core.splitIndex=false", "core.sparseCheckout=false")
_MARKERS = re.compile(rb"^<{7} .*^>{7} ", re.M | re.S)
_NOBODY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "loopwarden"), ("EMAIL", "loopwarden@localhost"))
}


class Branch(NamedTuple):
    name: str
    tip: str
    left_out: list[str]
    """The files that the run changed or started with, and that the commits lack."""


class _Kept(NamedTuple):
    tree: str
    message: str
    at: float
    by_user: bool = False


def commit(store: Store, run_id: str, branch: str | None = None) -> str:
    """Write a run's kept attempts as commits on a new branch, and return its name.

    The branch is `loopwarden/RUN` by default, and begins at the commit that the run began at. No other
    branch changes, and neither does the index or the folder.
    """
    history = required(store, run_id)
    repository = Repository(history.snapshots.root)
    check_branch(repository, name := f"loopwarden/{history.run_id}" if branch is None else branch)
    check_free(repository, name)
    if (made := update_branch(store, run_id, name)) is None:
        raise UsageError(f"run {run_id} kept no change that the repository can hold")
    return made.name


def update_branch(store: Store, run_id: str, name: str, tip: str = "") -> Branch | None:
    """Make the branch, or move it on if it is still at the `tip` that we left. None if there is no work.

    A branch that is someone else's, or is checked out, stays as it is, and ours gets a number after its name.
    """
    history = required(store, run_id)
    check_branch(repository := Repository(history.snapshots.root), name)
    versions = list((_of_tasks if history.progress.has_list else _kept_versions)(store, history))
    present = history.snapshots.present(version.tree for version in versions)
    if history.opened.tree not in present:
        raise WorkspaceError(f"the snapshots of run {run_id} are no longer in {history.snapshots.path}")
    with temporary_folder() as scratch:
        writer = _Writer(history, repository, scratch)
        has_work = writer.write([each for each in versions if each.tree in present])
        for why in sorted({*writer.left_out.values()}):
            files = [path for path, reason in writer.left_out.items() if reason == why]
            log(logging.WARNING, "not_committed", files=listed(files), why=why)
        if not has_work:
            return None
        for free in itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2))):
            now = repository.commit_named(f"refs/heads/{free}")
            if now == writer.tip or (
                now in ("", tip, *writer.made) and not _is_checked_out(repository, free)
            ):
                writer.name(free, now)
                break
    return Branch(free, writer.tip, sorted(writer.left_out))


def check_branch(repository: Repository, name: str) -> None:
    root = repository.root
    if not root.is_dir() or repository.top() is None:
        raise UsageError(f"{root} is not in a git repository; run `git init` there, or use `diff`")
    if repository.ignores_the_folder():
        raise UsageError(f"the repository around {root} ignores it; run `git init` there, or use `diff`")
    if not name or not name.isprintable() or repository.ask("check-ref-format", "--branch", name) != name:
        raise UsageError(f"git does not take {name!r:.80} as a branch's name; give another with --branch")


def check_free(repository: Repository, name: str) -> None:
    if repository.commit_named(f"refs/heads/{name}") or _is_checked_out(repository, name):
        raise UsageError(f"the branch {name} already exists; give another name with --branch")


def _is_checked_out(repository: Repository, name: str) -> bool:
    return f"branch refs/heads/{name}" in repository.ask("worktree", "list", "--porcelain").splitlines()


def _kept_versions(store: Store, history: History) -> Iterator[_Kept]:
    """The user's own changes get commits of their own, so that an attempt's commit shows only the attempt."""
    progress, trailer, changed_at = Progress(), f"Loopwarden-Run: {history.run_id}", 0.0
    unchecked = f"Work that no check has judged\n\n{trailer}"
    for entry in store.events(history.run_id, kinds=[ev.Noted.kind]):
        note, before = read(entry.event), progress.versions.tree
        progress.apply(entry)
        if isinstance(note, Opened):
            message = f"Uncommitted changes from before the run\n\n{trailer}"
            yield _Kept(note.found or note.tree, message, entry.at, by_user=True)
            yield _Kept(note.tree, f"The work of the run that this one continues\n\n{trailer}", entry.at)
        elif isinstance(note, Attempt) and note.kept and not note.baseline:
            yield _Kept(
                progress.result, f"{_message(note, entry.step, headline(progress))}\n{trailer}", entry.at
            )
        elif isinstance(note, Changed) and note.by == "user":
            if not progress.delivers_the_best:
                yield _Kept(before, unchecked, changed_at)
            yield _Kept(progress.result, f"Edits made while the run was parked\n\n{trailer}", entry.at, True)
        changed_at = entry.at if progress.versions.tree != before else changed_at
    yield _Kept(progress.result, unchecked, changed_at)


def _of_tasks(store: Store, history: History) -> list[_Kept]:
    """One for each finished task. A run that continues a list begins with that run's, if they still apply."""
    board, origin, trailer = tasks.Board(), history.progress.continues, f"Loopwarden-Run: {history.run_id}"
    earlier = History.of(store, origin.source) if origin and origin.from_step != 0 else None
    kept: list[_Kept] = []
    edits: list[_Kept] = []  # the user's may undo a tick, which the next note puts back
    for entry in store.events(history.run_id, kinds=[ev.Noted.kind]):
        board.apply(entry)
        match read(entry.event) or tasks.read(entry.event):
            case Opened() as note if earlier and _goes_on_from(earlier, history):
                kept = _of_tasks(store, earlier)
                edits = [
                    _Kept(note.tree, f"Your edits between the runs\n\n{trailer}", entry.at, by_user=True)
                ]
            case Opened():
                kept = list(itertools.islice(_kept_versions(store, history), 2))
            case Changed(by="user", base=str(base)):
                edits = [_Kept(base, f"Your edits during the run\n\n{trailer}", entry.at, by_user=True)]
            case Delivered():
                kept, edits = [*kept, *edits], []
            case tasks.Ended() as note if note.after:
                message = f"{_task_message(board.cards[note.key].task, note)}\n{trailer}"
                kept, edits = [*kept, *edits, _Kept(note.after, message, entry.at)], []
    return [*kept, *edits]


def _goes_on_from(earlier: History, history: History) -> bool:
    alike = (
        earlier.snapshots.root == history.snapshots.root
        and earlier.opened.rules.head == history.opened.rules.head
    )
    return alike and earlier.progress.has_list


def _task_message(task: Task, ended: tasks.Ended) -> str:
    title = printable(task.title)
    if ended.status != tasks.Status.DONE:
        return f'Revert "{title}"\n\nIt was taken out, since {ended.why}.\n'
    marked = f"Changed-Tests: {listed(ended.changed_tests)}\n" if ended.changed_tests else ""
    return "\n\n".join(
        filter(None, [title, printable(task.details), f"{marked}{TASK_TRAILER}: {ended.run_id}"])
    )


def _message(attempt: Attempt, step: int, achieved: str) -> str:
    idea = " ".join(printable(attempt.idea).split()) or f"The attempt of step {step}"
    facts = {
        "Score": attempt.score is not None and show_score(attempt.score),
        "Gain": show_gain(attempt),
        "Against": show_best_then(attempt),
        "Check": attempt.passed is not None and ("passed" if attempt.passed else "failed"),
        "Loopwarden-Step": step,
    }
    trailers = "\n".join(f"{name}: {fact}" for name, fact in facts.items() if fact)
    return "\n\n".join(filter(None, [achieved, idea, trailers]))


class _Writer:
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

    def write(self, versions: list[_Kept]) -> bool:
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

    def _commit(self, version: _Kept, changes: list[Change]) -> bool:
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
