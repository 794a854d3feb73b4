"""Runs at a glance, and finding them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from loopwarden.amounts import exactly
from loopwarden.errors import UsageError
from loopwarden.fsm import State
from loopwarden.journal.codec import decode, plain
from loopwarden.journal.events import Answered, Started
from loopwarden.journal.leases import Request, is_live
from loopwarden.journal.sql.database import Database
from loopwarden.journal.values import Reason, Result
from loopwarden.text import storable

LISTED_GOAL = 1000  # a run's row is rewritten by every commit; its first event has the whole goal
NEEDS_PERSON = "needs_person"
_OPEN = (NEEDS_PERSON, "running", "waiting", "parked", "interrupted")
STATUSES = (*_OPEN, "complete", "stopped", "failed")
"""What runs can be filtered by."""
_PAGE = 200
_LEAST_OF_AN_ID = 4  # a shorter word, such as "add" or "17", is in many ids by chance


@dataclass(frozen=True, slots=True)
class RunInfo:
    """A run at a glance, without reading its events."""

    result: Result
    goal: str
    """The first 1,000 characters."""
    model: str
    parent: str | None
    created: float
    updated: float
    seq: int
    live: bool
    """A driver holds it now."""
    held: Decimal
    request: Request | None
    answer: Answered | None
    """An answer to the run's question that no driver has taken up yet."""
    needs_person: bool = False
    """It has not ended, and nothing will move it on until someone answers, resumes or cancels it."""

    @property
    def run_id(self) -> str:
        """The id under which the journal keeps the run."""
        return self.result.run_id

    @property
    def status(self) -> str:
        """running, waiting (for a person), parked, interrupted, complete, stopped or failed."""
        result = self.result
        if result.state.terminal:
            return {0: "complete", 1: "failed", 3: "stopped"}[result.exit_status]
        if result.question and not self.answer:
            return "waiting"
        return "running" if self.live else "parked" if result.state is State.COOLDOWN else "interrupted"

    def to_dict(self) -> dict[str, Any]:
        """The same as JSON data."""
        data = plain(self)
        return {**data.pop("result"), "status": self.status, **data}


def columns(db: Database) -> str:
    """Those that `read_info` takes."""
    return (
        "result, goal, model, parent, created, updated, seq, held, request, answer, owner, token, "
        f"lease_until - {db.now}"
    )


@exactly
def read_info(row: Any) -> RunInfo:
    summary, goal, model, parent, created, updated, seq, held, request, answer, owner, *lease = row
    result, held, live = decode(Result, summary), Decimal(held), is_live(owner, *lease)
    if held and not live:  # its driver died with a call in flight, which may have been billed
        result = replace(result, cost=result.cost + held, cost_uncertain=result.cost_uncertain + held)
        held = Decimal(0)
    answer = answer and decode(Answered, answer)
    # A driver that gives a run up for a timed wait or a handover has a scheduler to bring it back.
    scheduled = (
        not owner and request != "pause" and (result.resume_at or result.stop_reason is Reason.HANDOVER)
    )
    stalled = (result.question and not answer) or not (live or scheduled)
    needs_person = bool(stalled and not parent and not result.state.terminal)
    return RunInfo(
        result, goal, model, parent, created, updated, seq, live, held, request, answer, needs_person
    )


def find(
    db: Database, parent: str | None, search: str, status: str, waiting_first: bool
) -> Iterator[RunInfo]:
    if status and status not in STATUSES:
        raise UsageError(f"the status must be one of {', '.join(STATUSES)}, not {status!r:.40}")
    words = storable(search).casefold().split()
    first: dict[str, RunInfo] = {}
    if waiting_first:
        stalled = (info for info in _scan(db, parent, words, only_open=True) if info.needs_person)
        first = {info.run_id: info for info in sorted(stalled, key=lambda info: info.status != "waiting")}
        yield from (info for info in first.values() if _has(info, status))
    for info in _scan(db, parent, words, only_open=status in _OPEN):
        if info.run_id not in first and _has(info, status):
            yield info


def _has(info: RunInfo, status: str) -> bool:
    return info.needs_person if status == NEEDS_PERSON else status in ("", info.status)


def _names(word: str, run_id: str) -> bool:
    return word == run_id or (len(word) >= _LEAST_OF_AN_ID and word in run_id)


def _scan(db: Database, parent: str | None, words: list[str], *, only_open: bool) -> Iterator[RunInfo]:
    """The newest first. Words are matched here, as SQL engines differ on case and on reading JSON."""
    where, values = ("parent = ?", [storable(parent)]) if parent else ("parent IS NULL", [])
    if only_open:
        where += " AND ended = 0"
    start = f"SELECT data FROM events WHERE run = id AND events.seq = 1 AND LENGTH(goal) >= {LISTED_GOAL}"
    sql = (
        f"SELECT id, goal, created, ({start if words else 'NULL'}), {columns(db)} FROM runs "
        f"WHERE {where} AND created <= ? AND (created < ? OR id > ?) "
        "ORDER BY created DESC, id LIMIT ?"
    )
    run_id, created = "", float("inf")
    while True:
        rows = db.read(sql, (*values, created, created, run_id, _PAGE))
        for run_id, goal, created, started, *row in rows:  # noqa: B007 (the next page starts from them)
            text = (storable(decode(Started, started).goal) if started else goal).casefold()
            if all(word in text or _names(word, run_id.casefold()) for word in words):
                yield read_info(row)
        if len(rows) < _PAGE:
            return
