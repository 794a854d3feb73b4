"""What the end of a turn means for its task, and what a run that continues a list takes over."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import pairwise

from loopwarden.errors import UnknownRun
from loopwarden.fsm import State
from loopwarden.journal import Reason, Result, Store
from loopwarden.journal import events as ev
from loopwarden.text import brief
from loopwarden.workspace import record
from loopwarden.workspace.tasks.board import (
    SET_ASIDE,
    Began,
    Board,
    Card,
    Ended,
    Listed,
    Note,
    StartsFailing,
    Status,
    noted,
)
from loopwarden.workspace.tasks.turns import history_of
from loopwarden.workspace.versions.history import History

_LONGEST_REASON = 1_000


def outcome(
    store: Store, card: Card, result: Result, history: History | None, bounds: Collection[str]
) -> Ended:
    """`bounds` are the whole run's. A task that is done has yet to be merged."""
    assert card.turn
    start, reason = card.turn.start, str(result.stop_reason)
    why = brief(result.detail or reason, _LONGEST_REASON)
    work = history.seen(None) if history else start
    ended = Ended(card.task.key, result.run_id, Status.FAILED, why, start, work, cost=str(result.cost))
    events = [entry.event for entry in store.events(result.run_id, kinds=[ev.Noted.kind])]
    ended = replace(ended, held_back=noted(StartsFailing()) in events)
    if reason in bounds:
        advice = card.last.advice if card.last else ""
        return replace(ended, status=Status.WAITING, why="it used its share", advice=advice, ran_out=reason)
    if _was_refused(store, result) and not (card.last and card.last.refused):
        return replace(ended, status=Status.WAITING, refused=True)
    if reason == Reason.BLOCKED:
        return replace(ended, status=Status.BLOCKED)
    if result.state is not State.COMPLETE or history is None:
        return ended
    work = history.progress.result
    if written_by_worker(card.turn, history).isdisjoint(history.snapshots.paths(start, work)):
        said = brief(result.content, _LONGEST_REASON)
        return replace(ended, status=Status.UNCHANGED, why=f"no file was changed; the worker said: {said}")
    rulings = [note for note in map(record.read, events) if isinstance(note, record.Ruling)]
    changed = sorted({each for ruling in rulings for each in ruling.doubt.paths or ruling.doubt.tests})
    question = "\n\n".join(ruling.question for ruling in rulings)
    return replace(ended, status=Status.DONE, why="", work=work, changed_tests=changed, question=question)


def _was_refused(store: Store, result: Result) -> bool:
    failures = store.events(result.run_id, kinds=[ev.ModelFailed.kind])
    return result.stop_reason is Reason.ERROR and not result.tokens_used and any(failures)


def written_by_worker(turn: Began, history: History) -> set[str]:
    """The paths that it changed. Any others were written by its checks."""
    moves = [
        (old.tree, new.tree) for old, new in pairwise(history.versions) if new.by in ("model", "unknown")
    ]
    moves.append((turn.start, turn.draft or turn.start))
    present = history.snapshots.present(tree for move in moves for tree in move)
    return {
        change.path for change in history.snapshots.all_changes(each for each in moves if present >= {*each})
    }


def inherited(store: Store, source: str) -> Iterator[Note]:
    """The tasks that are done stay so, and all the others wait for a turn."""
    if not (old := Board.of(store, source)).file:
        return
    yield Listed(old.file, old.until, [card.task for card in old.cards.values()])
    for key, card in old.cards.items():
        if card.last:
            ended = replace(card.last, before="", after="", ran_out="", held_back=False, protect=card.protect)
            if card.status in SET_ASIDE:
                advice = f"An earlier try at this task was set aside as {card.status}: {ended.why}"
                work = ended.work if card.status is Status.BLOCKED else ""  # a failure is better begun afresh
                ended = replace(ended, status=Status.WAITING, advice=advice, work=work)
            yield ended
        if card.status is Status.WORKING and (turn := card.turn):
            with contextlib.suppress(UnknownRun):
                if store.run(turn.run_id).result.state is State.COMPLETE:  # it has only to be merged
                    yield turn
                elif history := history_of(store, turn.run_id):
                    yield Ended(key, turn.run_id, Status.WAITING, start=turn.start, work=history.seen(None))
