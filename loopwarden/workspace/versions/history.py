"""Reading a run's snapshots afterwards."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from loopwarden.errors import UsageError
from loopwarden.journal import Store
from loopwarden.journal import events as ev
from loopwarden.text import encodable
from loopwarden.workspace.judge.headline import headline
from loopwarden.workspace.progress import Progress, Stage
from loopwarden.workspace.record import Attempt, Author, Changed, Opened, Undone, read
from loopwarden.workspace.store.git import WorkspaceError
from loopwarden.workspace.store.layout import Layout
from loopwarden.workspace.store.merging import merge
from loopwarden.workspace.store.outputs import output_files
from loopwarden.workspace.store.project import Project
from loopwarden.workspace.store.snapshots import Snapshots
from loopwarden.workspace.wording import restore_command


class Recorded(NamedTuple):
    """One snapshot of a run, and whose changes led to it."""

    step: int
    tree: str
    by: Author | None
    """None for the folder as the run found it."""


@dataclass
class History:
    """What a run's notes say about its folder."""

    run_id: str
    opened: Opened
    snapshots: Snapshots
    end: str
    steps: int
    attempts: list[tuple[int, Attempt]] = field(default_factory=list)
    work: dict[int, tuple[str, str]] = field(default_factory=dict)
    """For each step that did some: the folder before it, and as the model left it."""
    after: dict[int, str] = field(default_factory=dict)
    """For each step in which it changed: the folder at the step's end, after any revert."""
    versions: list[Recorded] = field(default_factory=list)
    """Every snapshot, in order."""
    left: dict[int, str] = field(default_factory=dict)
    """For each step with a note: the folder at the step's end, with any work that was put aside to park."""
    undone: list[tuple[int, Undone]] = field(default_factory=list)
    """Each revert in the user's own folder, with its step."""
    progress: Progress = field(default_factory=Progress)
    """Built from the notes alone, so it lacks the tool calls."""
    name: str = ""
    """The run's id and the number of its last note, by which a restore is remembered."""
    restore_command: str = ""
    achieved: str = ""
    """The result's headline. Version 0.1 stored none, so there it is made from the notes."""

    @classmethod
    def of(cls, store: Store, run_id: str) -> History | None:
        """None for a run with no workspace."""
        history, result, progress = None, store.run(run_id).result, Progress()
        for entry in store.events(result.run_id, kinds=[ev.Noted.kind, ev.Inherited.kind]):
            note = read(entry.event)
            progress.apply(entry)
            if isinstance(note, Opened):
                snapshots = snapshots_of(store, note)
                history = cls(result.run_id, note, snapshots, note.tree, result.steps, progress=progress)
                history.restore_command = restore_command(store, result.run_id)
                history.versions.append(Recorded(0, note.tree, None))
            elif history and isinstance(note, Undone):
                history.undone.append((entry.step, note))
            elif history and isinstance(note, Changed | Attempt):
                history._add(note, entry.step)
            if history and note:
                history.name = f"{result.run_id} {entry.seq}"
                history.left[entry.step] = progress.versions.draft or progress.versions.tree
        if history:
            history.achieved = result.achieved or headline(progress)
        return history

    @property
    def home(self) -> Path:
        return self.snapshots.home

    @property
    def is_unfinished(self) -> bool:
        """Whether the run could not bring its result to the project, and no restore has done so since."""
        progress, stage = self.progress, Stage.MOVING if self.opened.in_place else Stage.DELIVERING
        cut_short = progress.unfinished is not None or progress.stage is stage
        return cut_short and self.name not in self.snapshots.read_list("restored")

    def handover(self, said: str) -> str:
        """What the result `said` of its hand-over, unless a restore has overtaken that."""
        return "A restore has finished it." if self.progress.unfinished and not self.is_unfinished else said

    def named_reverts(self) -> list[tuple[int, Undone]]:
        """Those that may have removed the user's own changes, and the last one of each path."""
        last = {path: note for _, note in self.undone for path in note.paths}
        latest = {id(note) for note in last.values()}
        return [(step, note) for step, note in self.undone if note.maybe_the_users or id(note) in latest]

    def start_with_edits(self) -> str:
        """The start, with the user's edits that resumes took up. The rest of the end is the run's work."""
        start = self.opened.tree
        for old, new in pairwise(self.versions):
            if new.by == "user" and self.snapshots.has(old.tree) and self.snapshots.has(new.tree):
                start = merge(self.snapshots, old.tree, start, new.tree).tree
        return start

    def span(self, step: int) -> tuple[str, str]:
        """The folder before and after the model's work in a step. Step 0 is the start."""
        last = max(self.steps, *self.work, 0)  # the closing attempt can be in a step that was cut short
        if not 0 <= step <= last:
            raise UsageError(f"the run has steps 0 (its start) to {last}, and no step {step}")
        earlier = max((each for each in self.after if each < step), default=None)
        before = self.opened.tree if earlier is None else self.after[earlier]
        return self.work.get(step, (before, before))

    def seen(self, step: int | None) -> str:
        """The folder as the worker knew it at the end of a step, or of the run."""
        steps = [each for each in self.left if step is None or each <= step]
        return self.left[max(steps)] if steps else self.opened.tree

    def project(self, keep: Collection[str] = ()) -> Project:
        """The project under the run's rules, for this process to change. `keep` adds to those rules."""
        rules = replace(self.opened.rules, keep=[*self.opened.rules.keep, *keep])
        project = Project(Layout(self.snapshots.root, rules, self.home, self.opened.protect))
        project.layout.exclude(
            [*self.progress.excluded, *output_files(project.root, project.folder().scan())]
        )
        project.adopt_from(self.opened.first, self.progress.versions.in_use)
        return project

    def patch(self, step: int | None, *, whole: bool = False) -> str:
        """The diff, with each byte that is not UTF-8 kept as a surrogate."""
        old, new = (self.opened.tree, self.end) if step is None else self.span(step)
        if self.snapshots.has(self.opened.tree) and not (self.snapshots.has(old) and self.snapshots.has(new)):
            raise WorkspaceError(f"the versions of step {step} were discarded, and have been pruned")
        return self.snapshots.diff(old, new, whole=whole)

    def _add(self, note: Changed | Attempt, step: int) -> None:
        if isinstance(note, Attempt):
            self.attempts.append((step, note))
            if self.opened.score and not note.baseline:
                self.work.setdefault(step, (note.against, note.tree))
            return
        if note.by in ("model", "unknown") and note.tree != self.end:
            self.work[step] = (self.work.get(step, (self.end,))[0], note.tree)
        self.end = self.after[step] = note.tree
        self.versions.append(Recorded(step, note.tree, note.by))


def snapshots_of(store: Store, opened: Opened) -> Snapshots:
    """A home folder that has been moved has taken its snapshots with it."""
    return Snapshots(Path(opened.folder), store.folder or Path(opened.home))


def diff(store: Store, run_id: str, step: int | None = None) -> str:
    """The unified diff from a run's start to its end, or of one step. "" for a run with no workspace."""
    history = History.of(store, run_id)
    return encodable(history.patch(step)) if history else ""


def required(store: Store, run_id: str) -> History:
    """The history of a run that must have had a workspace."""
    if (history := History.of(store, run_id)) is None:
        raise UsageError(f"run {run_id} had no workspace")
    return history


def own_folder(store: Store, run_id: str, home: Path) -> Path:
    """Where a run keeps its copy and its layers. Runs of two journals can share a home, and even an id."""
    started = next(iter(store.events(run_id, kinds=[ev.Started.kind]))).at
    return (
        home / "copies" / f"{re.sub(r'[^A-Za-z0-9_-]', '_', run_id)[:60]}-{round(started * 1e6) % 2**32:08x}"
    )
