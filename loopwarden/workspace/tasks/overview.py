"""A list's tasks afterwards, or while it runs, for the report, `show` and the page."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from loopwarden.amounts import ZERO, exactly
from loopwarden.errors import UnknownRun
from loopwarden.journal import Store
from loopwarden.journal.codec import plain
from loopwarden.workspace.store.repository import Repository
from loopwarden.workspace.tasks.board import Board, Card, Status
from loopwarden.workspace.versions.commits import TASK_TRAILER
from loopwarden.workspace.versions.history import History
from loopwarden.workspace.wording import listed


@dataclass(frozen=True, slots=True)
class TaskInfo:
    """One task of a run's list."""

    title: str
    state: str
    """waiting, working, done, blocked, failed or unchanged."""
    reason: str
    """Why it was set aside, or why it waits for another turn."""
    cost: Decimal
    """The dollars of all its turns, also in the runs that this one continues."""
    commit: str | None
    """Its commit, once the run has put its work on a branch."""
    run_id: str | None
    """The child run of its latest turn. `diff` shows that one's work."""
    runs: tuple[str, ...]
    """Those of all its turns."""
    changed_tests: tuple[str, ...]
    """The existing tests that it changed."""
    needs_approval: bool
    """Whether a person has yet to approve those changes."""

    def to_dict(self) -> dict[str, Any]:
        """The task as JSON data, as `show --json` prints it."""
        data: dict[str, Any] = plain(self)
        return data


@exactly
def list_tasks(store: Store, run_id: str) -> list[TaskInfo]:
    """The tasks of a run, in the order of its list. There are none if it has no list."""
    info, board = store.run(run_id), Board.of(store, run_id)
    commits = _commits(store, run_id, board.turns + 2 * len(board.cards)) if board.cards else {}

    def described(card: Card) -> TaskInfo:
        cut_short = card.status is Status.WORKING and info.result.state.terminal
        last = None if card.status is Status.WORKING else card.last
        done = last if card.status is Status.DONE else None
        why = last.why if last else "the run ended during its turn" if cut_short else ""
        if why and card.protect and card.status is not Status.WAITING:
            why = f"after you denied its changes to {listed(card.protect)}: {why}"
        return TaskInfo(
            card.task.title,
            str(Status.WAITING if cut_short else card.status),
            why,
            sum((_cost(store, each) for each in card.runs), ZERO),
            commits.get(done.run_id) if done else None,
            card.runs[-1] if card.runs else None,
            tuple(card.runs),
            tuple(done.changed_tests if done else ()),
            bool(card.question),
        )

    return list(map(described, board.cards.values()))


def _cost(store: Store, run_id: str) -> Decimal:
    with contextlib.suppress(UnknownRun):  # it is about to start
        return store.run(run_id).result.cost
    return ZERO


def _commits(store: Store, run_id: str, most: int) -> dict[str, str]:
    """By the run that did the work."""
    history = History.of(store, run_id)
    if not (history and (delivered := history.progress.delivered) and delivered.tip):
        return {}
    shape = f"--format=%(trailers:key={TASK_TRAILER},valueonly,separator= ) %H"
    with contextlib.suppress(OSError):  # the project has gone
        rows = (
            Repository(history.snapshots.root).ask("log", f"-{most}", shape, delivered.tip, "--").splitlines()
        )
        return {words[-2]: words[-1] for words in map(str.split, rows) if len(words) > 1}
    return {}
