"""Where a job stands, as a fold over the run's events.

Theory of operation
-------------------
The worker changes a copy of the project. Each version of the copy is stored as a snapshot, and the record
gives four of them a role:

    tree    what the copy held when it was last stored
    base    the best version so far, or else the start
    draft   unmeasured work that is put aside, so that the copy can hold `base`
    start   the version whose tests a pass must survive: the first, with the changes that the user has made or
            approved

A fifth, `shared`, is the last version that the copy and the project had in common. The hand-over and a
resume are both three-way merges from it, in opposite directions. A run that works in place has the project
as its copy, so it has nothing to hand over.

A run can be killed at any moment. So whatever may change a folder is put on record before it begins, and the
stage says what that was. It is all that the next session needs to know:

    SETTLED      The copy is `tree`. In place, any difference is an edit by the user.
    WORKING      The worker or a command was at work. Store the copy as it is, and go on.
    MOVING       We were turning the copy into `target`. Write that again.
    DELIVERING   We were merging into the project. Merge again.

Both writes can be repeated, because a file is replaced only if it still holds what we saw there.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from loopwarden.fsm import State
from loopwarden.journal import Entry
from loopwarden.journal import events as ev
from loopwarden.optimise.acceptance import Standing
from loopwarden.workspace import record
from loopwarden.workspace.judge.circles import Circles
from loopwarden.workspace.store.folder import Contents

FOLD = "job"
_MOST_FLAKY = 50


class Stage(StrEnum):
    NEW = auto()
    SETTLED = auto()
    WORKING = auto()
    MOVING = auto()
    DELIVERING = auto()


class Cause(Enum):
    OPENED = auto()
    WORK_BEGAN = auto()
    STEP_ENDED = auto()
    MOVE_BEGAN = auto()
    STORED = auto()
    DELIVERY_BEGAN = auto()
    DELIVERED = auto()


STAGES: dict[Stage, dict[Cause, Stage]] = {
    Stage.NEW: {Cause.OPENED: Stage.SETTLED},
    Stage.SETTLED: {
        Cause.WORK_BEGAN: Stage.WORKING,
        Cause.MOVE_BEGAN: Stage.MOVING,
        Cause.DELIVERY_BEGAN: Stage.DELIVERING,
    },
    Stage.WORKING: {
        Cause.STORED: Stage.SETTLED,
        Cause.STEP_ENDED: Stage.SETTLED,  # a step that may have written has been stored by then
        Cause.MOVE_BEGAN: Stage.MOVING,
    },
    Stage.MOVING: {Cause.STORED: Stage.SETTLED},
    Stage.DELIVERING: {Cause.DELIVERED: Stage.SETTLED},
}
"""A cause that a stage does not list leaves the job in that stage."""


@dataclass
class Versions:
    """The snapshots that have a role. "" is none."""

    tree: str = ""
    base: str = ""
    draft: str = ""
    start: str = ""
    target: str = ""
    best: str = ""
    """The version that had the best score, without the user's later edits."""
    shared: Contents = Contents("")  # noqa: RUF009

    @property
    def in_use(self) -> set[str]:
        return {self.tree, self.base, self.draft, self.start, self.target, *self.shared} - {""}


@dataclass
class Judged:
    """What the judge has found, and what it is in the middle of."""

    standing: Standing = field(default_factory=Standing)
    attempt: record.Attempt | None = None
    step: int = 0
    """That of the latest attempt."""
    trial: record.Trial | None = None
    """The version that is being measured more than once. Its further scores are the `samples`."""
    samples: list[record.Sample] = field(default_factory=list)
    current: bool = False
    """Whether there has been a verdict since the user's edits were last taken up."""
    edited: bool = False
    """Whether the worker has changed a file since the latest attempt."""
    best: str = ""
    heard_of: str = ""
    """The best version and the one that the worker goes on from, as they were measured."""
    altered: list[str] = field(default_factory=list)
    holdout_failed: bool = False
    was_put_back: bool = False
    """These three are of the best version."""
    flaky: list[str] = field(default_factory=list)
    open_doubt: record.Doubt | None = None
    """That of the latest attempt, until the user rules on it."""
    stands_by: bool = False
    """Whether the attempt before it raised the same doubt."""
    approved: record.Ruling | None = None
    allowed: list[str] = field(default_factory=list)
    """The files of the doubts that the user has approved."""
    denied: list[str] = field(default_factory=list)
    """The files and tests of the doubts that the user has denied."""
    last_denied: record.Doubt | None = None
    protected: list[str] = field(default_factory=list)
    blocked_at: int = 0
    """The step in which the worker first said that it was blocked."""
    units: dict[str, str] = field(default_factory=dict)
    """For the score's command and the holdout's."""

    @property
    def is_denied(self) -> bool:
        doubt = self.attempt and self.attempt.doubt
        return bool(doubt and set(doubt.paths or doubt.subjects) <= set(self.denied))


@dataclass
class Progress:
    stage: Stage = Stage.NEW
    opened: record.Opened | None = None
    continues: ev.Inherited | None = None
    """Which run this one continues, and from where. It has no messages."""
    versions: Versions = field(default_factory=Versions)
    judged: Judged = field(default_factory=Judged)
    circles: Circles = field(default_factory=Circles)
    notices: list[str] = field(default_factory=list)
    """What the worker has yet to be told."""
    excluded: list[str] = field(default_factory=list)
    strayed: bool = False
    """Whether the copy holds changes since `base` that the worker is not known to have made."""
    has_undone: bool = False
    """Whether a revert has removed changes from the user's own folder."""
    delivering: record.Delivering | None = None
    delivered: record.Delivered | None = None
    unfinished: record.Unfinished | None = None

    @property
    def optimising(self) -> bool:
        return self.opened is not None and self.opened.score is not None

    @property
    def has_list(self) -> bool:
        """Its `base` is then the work of the tasks that are done. tasks/board.py has the theory."""
        return self.opened is not None and self.opened.worker == "list"

    @property
    def delivers_the_best(self) -> bool:
        """Where nothing says that one version is better than another, the user gets the latest."""
        judged = self.judged
        return self.optimising or bool(judged.attempt and (judged.standing.tests or judged.attempt.doubt))

    @property
    def result(self) -> str:
        """The version that the user is to get."""
        versions = self.versions
        return versions.base if self.delivers_the_best or self.has_list else versions.target or versions.tree

    @property
    def has_unchecked_work(self) -> bool:
        """Whether the result has changes that came after the last check."""
        return not self.delivers_the_best and self.judged.edited

    def apply(self, entry: Entry) -> None:
        if cause := self._apply(entry):
            self.stage = STAGES[self.stage].get(cause, self.stage)

    def _apply(self, entry: Entry) -> Cause | None:
        versions, judged = self.versions, self.judged
        match record.read(entry.event) or entry.event:
            case record.Opened() as note:
                self.opened = note
                versions.tree = versions.base = versions.start = note.tree
                versions.shared = Contents(note.found or note.tree, note.kept)
                self.circles.states.observe(note.tree, entry.step)
                return Cause.OPENED
            case ev.ToolStarted() | record.Busy(tree=None):
                return Cause.WORK_BEGAN
            case ev.Moved(new_step=True):
                judged.trial, judged.samples = None, []
                return Cause.STEP_ENDED
            case ev.Moved(to=State.EXECUTING) if self.opened and self.opened.worker != "agent":
                return Cause.WORK_BEGAN
            case record.Busy(tree=str(target)) as note:
                versions.target, versions.draft = target, note.draft or versions.draft
                self._tell(note.notice)
                return Cause.MOVE_BEGAN
            case record.Changed() as note:
                self._changed(note, entry.step)
                return Cause.STORED
            case record.Delivering() as note:
                self.delivering = note
                return Cause.DELIVERY_BEGAN
            case record.Delivered() as note:
                self.delivered, self.unfinished = note, None
                versions.shared = Contents(note.shared, note.kept)
                return Cause.DELIVERED
            case record.Trial() as note:
                judged.trial, judged.samples = note, []
            case record.Sample() as note:
                judged.samples = [*judged.samples, note]
            case record.Attempt() as note:
                self._attempt(note, entry.step)
            case record.Ruling() as note:
                self._ruling(note)
            case record.Blocked():
                judged.blocked_at = entry.step
            case record.ScoreUnit(source, unit):
                judged.units = judged.units | {source: unit}
            case record.Undone():
                self.strayed, self.has_undone = False, True
            case record.Excluded(paths=paths):
                self.excluded = [*self.excluded, *paths]
            case record.Unfinished() as note:
                self.unfinished = note
            case ev.Told(text=text) if text in self.notices:
                self.notices.remove(text)
            case ev.Inherited() as origin:
                self.continues = ev.Inherited(origin.source, from_step=origin.from_step)
        return None

    def _changed(self, note: record.Changed, step: int) -> None:
        versions, judged = self.versions, self.judged
        if note.tree != versions.tree and note.by in ("model", "unknown"):
            self.circles.states.observe(note.tree, step)
            judged.edited = True
        self.strayed |= note.tree != versions.tree and note.by in ("check", "unknown")
        versions.tree, versions.target, self.unfinished = note.tree, "", None
        versions.draft = versions.draft if note.draft is None else note.draft
        versions.shared = Contents(note.shared or versions.shared.work, note.kept or versions.shared.kept)
        versions.start = note.start or versions.start
        if note.by == "us" and note.tree == versions.base and note.draft == "":
            judged.heard_of = judged.best
        if note.base:
            versions.best, versions.base = versions.best or versions.base, note.base
            judged.trial, judged.samples = None, []  # those were of other versions
            judged.current &= note.remeasure is False or (note.by != "user" and not note.remeasure)
        self._tell(note.notice)

    def _attempt(self, note: record.Attempt, step: int) -> None:
        versions, judged = self.versions, self.judged
        judged.standing.add(note, idle=note.tree == note.against and not judged.edited)
        judged.trial, judged.samples = None, []
        judged.current |= note.baseline or not self.optimising
        if note.kept:
            # `tree` has whatever the commands have written.
            versions.base = versions.best = note.kept_as or versions.tree
            self.strayed = False
        if note.kept or note.baseline:
            judged.best, judged.altered = note.kept_as or note.tree, note.altered
            judged.was_put_back = bool(note.kept_as)
            judged.holdout_failed = note.failed_holdout is not None
        judged.heard_of, judged.flaky = note.tree, sorted({*judged.flaky, *note.flaky})[:_MOST_FLAKY]
        tries_named_tests = judged.edited and bool(note.tests and note.tests.failing)
        is_paced = judged.standing.best is not None or (
            judged.standing.is_ranked_by_tests and tries_named_tests
        )
        self.circles.add(note, step, optimising=self.optimising, paced=is_paced)
        if not note.baseline:
            earlier, judged.open_doubt = judged.open_doubt, note.doubt
            judged.stands_by = bool(earlier and note.doubt and earlier.subjects & note.doubt.subjects)
            judged.attempt, judged.step, judged.edited = note, step, False

    def _ruling(self, note: record.Ruling) -> None:
        judged = self.judged
        judged.open_doubt, judged.stands_by = None, False
        if note.approved:  # the attempt is judged again, by its own tests
            self.versions.start, judged.approved, judged.step = note.tree, note, 0
            judged.allowed = sorted({*judged.allowed, *note.doubt.paths})
            judged.standing.attempts -= 1
            judged.standing.fruitless = max(judged.standing.fruitless - 1, 0)
        else:
            judged.denied, judged.last_denied = sorted({*judged.denied, *note.doubt.subjects}), note.doubt
            judged.protected = sorted({*judged.protected, *note.protected})

    def _tell(self, notice: str | None) -> None:
        if notice and notice not in self.notices:
            self.notices.append(notice)
