"""Writing the versions that a run kept as commits, on a branch of the user's repository."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator
from typing import NamedTuple

from loopwarden.errors import UsageError
from loopwarden.journal import Store
from loopwarden.journal import events as ev
from loopwarden.log import log
from loopwarden.optimise.wording import show_best_then, show_gain, show_score
from loopwarden.tempfolders import temporary_folder
from loopwarden.text import printable
from loopwarden.workspace.judge.headline import headline
from loopwarden.workspace.progress import Progress
from loopwarden.workspace.record import Attempt, Changed, Delivered, Opened, read
from loopwarden.workspace.store.git import WorkspaceError
from loopwarden.workspace.store.repository import Repository
from loopwarden.workspace.tasks import board as tasks
from loopwarden.workspace.tasks.markdown import Task
from loopwarden.workspace.versions.branch_writer import BranchWriter, Kept
from loopwarden.workspace.versions.history import History, required
from loopwarden.workspace.wording import listed

TASK_TRAILER = "Loopwarden-Task"
"""In a task's commit, the run that did the work."""


class Branch(NamedTuple):
    name: str
    tip: str
    left_out: list[str]
    """The files that the run changed or started with, and that the commits lack."""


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
        writer = BranchWriter(history, repository, scratch)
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


def _kept_versions(store: Store, history: History) -> Iterator[Kept]:
    """The user's own changes get commits of their own, so that an attempt's commit shows only the attempt."""
    progress, trailer, changed_at = Progress(), f"Loopwarden-Run: {history.run_id}", 0.0
    unchecked = f"Work that no check has judged\n\n{trailer}"
    for entry in store.events(history.run_id, kinds=[ev.Noted.kind]):
        note, before = read(entry.event), progress.versions.tree
        progress.apply(entry)
        if isinstance(note, Opened):
            message = f"Uncommitted changes from before the run\n\n{trailer}"
            yield Kept(note.found or note.tree, message, entry.at, by_user=True)
            yield Kept(note.tree, f"The work of the run that this one continues\n\n{trailer}", entry.at)
        elif isinstance(note, Attempt) and note.kept and not note.baseline:
            yield Kept(
                progress.result, f"{_message(note, entry.step, headline(progress))}\n{trailer}", entry.at
            )
        elif isinstance(note, Changed) and note.by == "user":
            if not progress.delivers_the_best:
                yield Kept(before, unchecked, changed_at)
            yield Kept(progress.result, f"Edits made while the run was parked\n\n{trailer}", entry.at, True)
        changed_at = entry.at if progress.versions.tree != before else changed_at
    yield Kept(progress.result, unchecked, changed_at)


def _of_tasks(store: Store, history: History) -> list[Kept]:
    """One for each finished task. A run that continues a list begins with that run's, if they still apply."""
    board, origin, trailer = tasks.Board(), history.progress.continues, f"Loopwarden-Run: {history.run_id}"
    earlier = History.of(store, origin.source) if origin and origin.from_step != 0 else None
    kept: list[Kept] = []
    edits: list[Kept] = []  # the user's may undo a tick, which the next note puts back
    for entry in store.events(history.run_id, kinds=[ev.Noted.kind]):
        board.apply(entry)
        match read(entry.event) or tasks.read(entry.event):
            case Opened() as note if earlier and _goes_on_from(earlier, history):
                kept = _of_tasks(store, earlier)
                edits = [Kept(note.tree, f"Your edits between the runs\n\n{trailer}", entry.at, by_user=True)]
            case Opened():
                kept = list(itertools.islice(_kept_versions(store, history), 2))
            case Changed(by="user", base=str(base)):
                edits = [Kept(base, f"Your edits during the run\n\n{trailer}", entry.at, by_user=True)]
            case Delivered():
                kept, edits = [*kept, *edits], []
            case tasks.Ended() as note if note.after:
                message = f"{_task_message(board.cards[note.key].task, note)}\n{trailer}"
                kept, edits = [*kept, *edits, Kept(note.after, message, entry.at)], []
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
