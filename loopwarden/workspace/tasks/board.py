"""Where each task of a list stands, as a fold over the run's notes. The notes are a stored format.

Theory of operation
-------------------
The list's own run is a job like any other, whose copy holds the work so far as its `base`. So it takes up
the user's edits, hands over, and is diffed, restored and pruned as any job is. It calls no model. It gives
each task a *turn*: a child run with its own copy, which starts from the work so far and hands nothing over.

    waiting --Began--> working --Ended--> done, blocked, failed or unchanged
       ^                  |
       +------Ended-------+   it used its share, or its work did not merge

A task that is done goes back to waiting only if a person denies its changes to the tests, or undoes its
work. One that is set aside does so if it is reworded, or if the list's check failed at its start and has
since come to pass.

A run can be killed at any moment, and two rules make that harmless:

1. `Began` has all that is needed to start the child, and is on record first. So the next session starts that
   same child, resumes it, or finds that it has ended. No turn is paid for twice.
2. The work so far moves on in the same commit as the `Ended` that says why. Until then a merge is only a
   trial in the copy, which the next session drops and makes again.

A person can edit the list while the run is parked. matching.py then finds each task again.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

from loopwarden.journal import Entry, Store
from loopwarden.journal import events as ev
from loopwarden.optimise.record import Notes
from loopwarden.text import counted
from loopwarden.workspace.tasks.markdown import Task


class Status(StrEnum):
    WAITING = auto()
    WORKING = auto()
    DONE = auto()
    BLOCKED = auto()
    FAILED = auto()
    UNCHANGED = auto()


UNFINISHED = Status.WAITING, Status.WORKING
SET_ASIDE = Status.BLOCKED, Status.FAILED, Status.UNCHANGED


@dataclass(frozen=True)
class Listed:
    """The tasks as the list has them now: those that are open, and those that the run has done."""

    file: str
    until: str | None
    tasks: list[Task]


@dataclass(frozen=True)
class Began:
    """A task gets a turn."""

    key: str
    run_id: str
    start: str
    """The work so far."""
    draft: str
    """The same with the task's earlier work, if it goes on from that."""
    prompt: str
    share: dict[str, str]
    """The bounds that are lower than the whole run's, as settings."""
    heard: int
    """How many of the things that people have said to the run are in the prompt."""


@dataclass(frozen=True)
class Heard:
    """The task's turn has been passed this many of the things that people have said."""

    key: str
    count: int


@dataclass(frozen=True)
class Ended:
    """What came of a task's turn, or of a person's answer about it."""

    key: str
    run_id: str
    status: str
    why: str = ""
    start: str = ""
    work: str = ""
    """What the turn made of `start`. The next turn goes on from that, if it merges."""
    before: str = ""
    after: str = ""
    """The work so far before and after this, if it changes that."""
    advice: str = ""
    """What the next turn is told."""
    ran_out: str = ""
    """The bound whose share it used up, if it did."""
    cost: str = "0"
    refused: bool = False
    """The provider refused its first request. After two such turns in a row, the whole run halts."""
    held_back: bool = False
    """The list's check failed at its start, so it may do better once that passes."""
    changed_tests: list[str] = field(default_factory=list)
    question: str = ""
    """What a person has yet to be asked about those."""
    protect: list[str] = field(default_factory=list)
    """What a person has refused to let it change."""


@dataclass(frozen=True)
class FinalCheck:
    """The verdict on the work as a whole, once no task is left to work on."""

    tree: str
    problem: str
    output: str = ""


@dataclass(frozen=True)
class StartsFailing:
    """In the record of a turn itself: the list's check failed before any of its work."""


Note = Listed | Began | Heard | Ended | FinalCheck | StartsFailing


def _with_tasks(data: dict[str, Any]) -> dict[str, Any]:
    return data | {"tasks": [Task(**each) for each in data["tasks"]]} if "tasks" in data else data


_NOTES = Notes[Note](
    {
        "tasks_listed": Listed,
        "task_began": Began,
        "task_heard": Heard,
        "task_ended": Ended,
        "tasks_checked": FinalCheck,
        "task_starts_failing": StartsFailing,
    },
    fields=_with_tasks,
)
noted, read = _NOTES.noted, _NOTES.read


@dataclass
class Card:
    """One task, and all that has become of it."""

    task: Task
    status: Status = Status.WAITING
    turn: Began | None = None
    """Its latest."""
    heard: int = 0
    last: Ended | None = None
    runs: list[str] = field(default_factory=list)
    shares_used: int = 0
    """Tasks with fewer go first."""
    protect: list[str] = field(default_factory=list)

    @property
    def question(self) -> str:
        return self.last.question if self.last and self.status is Status.DONE else ""


@dataclass
class Board:
    file: str = ""
    until: str | None = None
    cards: dict[str, Card] = field(default_factory=dict)
    """In the order of the list, after the finished tasks that it no longer has."""
    turns: int = 0
    checked: FinalCheck | None = None

    @classmethod
    def of(cls, store: Store, run_id: str) -> Board:
        """It has no cards if the run has no list."""
        board = cls()
        for entry in store.events(run_id, kinds=[ev.Noted.kind]):
            board.apply(entry)
        return board

    def having(self, *statuses: Status) -> list[Card]:
        return [card for card in self.cards.values() if card.status in statuses]

    @property
    def headline(self) -> str:
        """Such as "4 of 6 tasks done, 1 blocked, 1 failed"."""
        counts = Counter(card.status for card in self.cards.values())
        parts = [f"{counts[Status.DONE]:,} of {counted(len(self.cards), 'task')} done"]
        if asking := sum(bool(card.question) for card in self.cards.values()):
            parts[0] += f" ({asking:,} with changed tests to approve)"
        parts += (f"{counts[status]:,} {status}" for status in SET_ASIDE if counts[status])
        if left := len(self.having(*UNFINISHED)):
            parts.append(f"{left:,} left")
        if self.checked and self.checked.problem:
            parts.append(f"but {self.checked.problem}")
        return ", ".join(parts)

    def apply(self, entry: Entry) -> None:
        match read(entry.event):
            case Listed() as note:
                self._listed(note)
            case Began() as note:
                card, self.turns = self.cards[note.key], self.turns + 1
                card.status, card.turn, card.heard = Status.WORKING, note, note.heard
                card.runs.append(note.run_id)
            case Heard() as note:
                self.cards[note.key].heard = note.count
            case Ended() as note:
                card = self.cards[note.key]
                card.status, card.last = Status(note.status), note
                card.shares_used += bool(note.ran_out)
                card.protect = sorted({*card.protect, *note.protect})
                card.runs += [] if note.run_id in card.runs else [note.run_id]  # a turn in an earlier run
                self.checked = None if note.after else self.checked
            case FinalCheck() as note:
                self.checked = note

    def _listed(self, note: Listed) -> None:
        """A task that is done stays done. Any other starts afresh if it is reworded."""
        listed = {task.key for task in note.tasks}
        cards = {card.task.key: card for card in self.having(Status.DONE) if card.task.key not in listed}
        for task in note.tasks:
            card = cards[task.key] = self.cards.get(task.key) or Card(task)
            if card.status is not Status.DONE and card.task.request != task.request:
                card.status, card.last = Status.WAITING, None
            card.task = task
        self.file, self.until, self.cards, self.checked = note.file, note.until, cards, None
