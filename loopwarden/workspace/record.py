"""What a job writes in the journal, as `Noted` events. These classes are a stored format."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from loopwarden.journal import Store
from loopwarden.journal import events as ev
from loopwarden.optimise import record
from loopwarden.optimise.record import Sample as Sample
from loopwarden.optimise.record import Trial as Trial
from loopwarden.workspace.store.layout import Rules
from loopwarden.workspace.store.snapshots import EMPTY

Author = Literal["model", "check", "user", "us", "unknown"]
"""Whose changes a snapshot holds. That is unknown after a crash, if the run works in place."""
WorkerKind = Literal["agent", "program", "callback", "list"]


@dataclass(frozen=True)
class Opened:
    """What the run starts from."""

    folder: str
    home: str
    tree: str
    rules: Rules
    protect: list[str]
    until: str | None
    score: str | None
    maximize: bool
    worker: WorkerKind = "agent"
    instructions: str = ""
    """The project's own, as the worker was given them."""
    in_place: bool = True
    found: str = ""
    """The project as it was, if a run that continues another starts from something else."""
    kept: str = EMPTY
    """The project's `--keep` files."""
    branch: str | None = None
    path: str | None = None
    """The PATH of its commands."""
    part_of: str = ""
    """As in `Host`."""
    holdout: str | None = None
    unmatched: list[str] = field(default_factory=list)
    """The patterns to protect that match no file."""

    @property
    def first(self) -> str:
        """The version that the rules were read for. For one task of a list, it is the list's start."""
        return (self.found if self.part_of else "") or self.tree


@dataclass(frozen=True)
class Changed:
    """The copy is now `tree`."""

    tree: str
    by: Author
    base: str | None = None
    draft: str | None = None
    """Unmeasured work that is put aside, to park or to measure the best version. "" once it is back."""
    notice: str | None = None
    """What to tell the worker about it."""
    remeasure: bool | None = None
    """False if the best score still stands, because the user's changes are no part of the work."""
    shared: str | None = None
    """The project, whose edits have been taken up."""
    kept: str | None = None
    """The same for its `--keep` files."""
    start: str | None = None
    """The version whose tests a pass must survive, with those edits."""


@dataclass(frozen=True)
class Busy:
    """The intent to run a command, or to turn the copy into `tree`."""

    tree: str | None = None
    draft: str | None = None
    notice: str | None = None


@dataclass(frozen=True)
class Undone:
    """A revert in the user's own folder removes changes to these paths. `tree` has them."""

    tree: str
    paths: list[str]
    maybe_the_users: bool
    """Some were made while the worker was not known to be at work."""


@dataclass(frozen=True)
class Excluded:
    """These paths are no part of the work: our own output files, and the user's that are too large."""

    paths: list[str]


@dataclass(frozen=True)
class Delivering:
    """The intent to merge this version, and these `--keep` files, into the project."""

    tree: str
    kept: str
    before: str
    """The project before that, with its `--keep` files."""


@dataclass(frozen=True)
class Delivered:
    """How a hand-over came out."""

    text: str
    """In words, for the run's result."""
    shared: str
    """The next merge counts each side's changes from this version."""
    kept: str = EMPTY
    """The same for the `--keep` files."""
    folder: str = ""
    """The project afterwards, if the work was merged into it."""
    conflicts: list[str] = field(default_factory=list)
    branch: str = ""
    tip: str = ""
    """The commit that the branch was left at."""
    whole: str = ""
    """The result with its `--keep` files, if the project lacks some of those."""


@dataclass(frozen=True)
class Unfinished:
    """The run has ended or parked without bringing `tree` to the project, as it should have."""

    tree: str
    why: str
    text: str = ""
    """In words, for the run's result."""


@dataclass(frozen=True)
class Doubt:
    """Why a pass does not count."""

    paths: list[str]
    """The tests, or files that define the check, which the worker has changed."""
    tests: list[str] = field(default_factory=list)
    """The first of the `count` tests that fail without those changes, or else are `lost`."""
    count: int = 0
    lost: bool = False
    """They are missing or skipped."""
    of_the_score: bool = False
    of_ignored_files: bool = False
    """The `paths` are ignored files, and nothing else has changed."""

    @property
    def subjects(self) -> set[str]:
        return {*self.paths, *self.tests} or {""}


@dataclass(frozen=True)
class Ruling:
    """What the user said to a doubt. If they approve, `tree` is the starting version from now on."""

    approved: bool
    doubt: Doubt
    tree: str
    reason: str = ""
    """The worker's."""
    question: str = ""
    protected: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Blocked:
    """The worker has said that the task cannot be done, and is asked to think again."""

    reason: str


@dataclass(frozen=True)
class ScoreUnit:
    """The scores from this source are counted in this unit, which was that of the first."""

    source: str
    """The command, with the metric if one was named."""
    unit: str


@dataclass(frozen=True, kw_only=True)
class Attempt(record.Attempt):
    """The verdict on one version of the folder."""

    new_work: bool = False
    """It failed, but is no repeat of an earlier failure, since the check says too little to tell."""
    doubt: Doubt | None = None
    flaky: list[str] = field(default_factory=list)
    """The tests that both passed and failed with this version."""
    altered: list[str] = field(default_factory=list)
    """The files of the starting tests, or of the check, that it has changed."""
    put_back: list[str] = field(default_factory=list)
    kept_as: str = ""
    """Its count of tests depended on changes to those files. So it is counted, and kept, without them."""
    failed_holdout: str | None = None
    """The holdout's output, if it failed. The worker is never shown it."""


Note = (
    Opened
    | Changed
    | Busy
    | Undone
    | Excluded
    | Delivering
    | Delivered
    | Unfinished
    | Trial
    | Sample
    | Attempt
    | Ruling
    | Blocked
    | ScoreUnit
)
_RETIRED = ("doubted", "sure", "atomic")
"""Fields that version 0.1.0 stored, and that nothing reads."""
_RENAMED = {"news": "notice", "sealed": "private_files", "private": "modes"}
"""Fields that it stored under other names."""


def _fields(stored: dict[str, Any]) -> dict[str, Any]:
    return {_RENAMED.get(name, name): value for name, value in stored.items() if name not in _RETIRED}


_NOTES = record.Notes[Note](
    {
        "workspace": Opened,
        "snapshot": Changed,
        "workspace_busy": Busy,
        "workspace_undone": Undone,
        "workspace_excluded": Excluded,
        "workspace_delivering": Delivering,
        "workspace_handover": Delivered,
        "workspace_unfinished": Unfinished,
        "trial": Trial,
        "sample": Sample,
        "attempt": Attempt,
        "workspace_ruling": Ruling,
        "workspace_blocked": Blocked,
        "score_unit": ScoreUnit,
    },
    {"rules": Rules, "doubt": Doubt},
    _fields,
)
read = _NOTES.read


def noted(note: Note) -> ev.Noted:
    event = _NOTES.noted(note)
    if isinstance(note, Changed | Busy):  # there are many of them, and most of their fields are None
        return ev.Noted(event.name, {name: value for name, value in event.data.items() if value is not None})
    return event


def opening(store: Store, run_id: str) -> Opened | None:
    """A run's first note. None if it has no workspace, or has not yet read it."""
    notes = (read(entry.event) for entry in store.events(run_id, kinds=[ev.Noted.kind]))
    return next((note for note in notes if isinstance(note, Opened)), None)
