"""The record, for anyone to read, and the requests that anyone can make of a run."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from loopwarden.amounts import Amount, dollars
from loopwarden.concurrency import Pool, has_loop_to_itself, offload
from loopwarden.errors import StoreError, UnknownRun, UsageError
from loopwarden.journal import listing
from loopwarden.journal.codec import decode, encode
from loopwarden.journal.events import KINDS, Answered, Entry, Reconfigured, Started
from loopwarden.journal.inbox import Inbox, check_said
from loopwarden.journal.leases import Leases, Request
from loopwarden.journal.ledger import Ledger, check_raise
from loopwarden.journal.listing import RunInfo
from loopwarden.journal.memory import Memories
from loopwarden.journal.spec import OWN_PROGRAM, RunSpec
from loopwarden.journal.sql.database import FORMAT, Database, Transaction, upgrade
from loopwarden.journal.state import Fold, RunState
from loopwarden.journal.values import Question, Reason
from loopwarden.text import storable

T = TypeVar("T")

RUN_FOLD = "run"
_PAGE = 2000


class Snapshot(NamedTuple):
    seq: int
    folds: dict[str, str]


class Store:
    """Get one from `open_store`. Its methods block, so from a coroutine use `call`."""

    def __init__(self, db: Database, folder: Path | None = None) -> None:
        upgrade(db)
        self.db = db
        self.folder = folder
        self.budgets = Ledger(db)
        self.memory = Memories(db)
        self.leases = Leases(db)
        self.inbox = Inbox(db)
        self._pool = Pool(db.writers)
        self._select = f"SELECT {listing.columns(db)} FROM runs"

    async def call(self, function: Callable[[], T], *, late: Callable[[T], object] | None = None) -> T:
        """Await a function that uses the store. A cancel lets it finish, and gives its value to `late`."""
        if self.db.local and has_loop_to_itself():  # a hand-off to a thread costs more than the commit
            return function()
        return await offload(function, pool=self._pool, grace=None, late=late)

    def run(self, run_id: str) -> RunInfo:
        """The run at a glance. Raises `UnknownRun` if the store has none with this id."""
        return self._one(run_id, self.db.read(f"{self._select} WHERE id = ?", (storable(run_id),)))

    def runs(
        self,
        *,
        search: str = "",
        parent: str | None = None,
        limit: int | None = 50,
        offset: int = 0,
        waiting_first: bool = False,
        status: str = "",
    ) -> list[RunInfo]:
        """The newest first. Sub-agents' runs are listed only under their `parent`.

        Each word of `search` must be in a run's goal, or be its id or four or more characters of that.
        `status` can also be `needs_person`, and `waiting_first` puts those runs ahead of the others, with the
        ones that ask a question on top.
        """
        found = listing.find(self.db, parent, search, status, waiting_first)
        return list(islice(found, offset, None if limit is None else offset + limit))

    def count_children(self, run_id: str) -> int:
        """How many runs are directly below this one."""
        return int(self.db.read("SELECT COUNT(*) FROM runs WHERE parent = ?", (run_id,))[0][0])

    def unfinished_children(self, run_id: str) -> list[str]:
        """The agents' runs below this one that have not ended."""
        rows = self.db.read("SELECT id FROM runs WHERE parent = ? AND ended = 0", (run_id,))
        return [child for (child,) in rows if RunSpec.of(self.started(child))]

    def events(
        self, run_id: str, *, after: int = 0, kinds: Sequence[str] = (), from_step: int = 0
    ) -> Iterator[Entry]:
        """The run's events in order, from the one after `after`, read a page at a time."""
        only = f"AND kind IN ({', '.join('?' * len(kinds))})" if kinds else ""
        select = "SELECT seq, step, at, kind, data FROM events"
        sql = f"{select} WHERE run = ? AND seq > ? AND step >= ? {only} ORDER BY seq LIMIT ?"
        while True:
            rows = self.db.read(sql, (run_id, after, from_step, *kinds, _PAGE))
            for after, step, at, kind, data in rows:
                if kind not in KINDS:
                    raise StoreError(f"run {run_id} has a {kind!r} event from a newer loopwarden; upgrade it")
                yield Entry(run_id, after, step, at, decode(KINDS[kind], data))
            if len(rows) < _PAGE:
                return

    def started(self, run_id: str) -> Started:
        """The run's first event, with its whole goal, its policy and its settings."""
        rows = self.db.read("SELECT data FROM events WHERE run = ? AND seq = 1", (self.run(run_id).run_id,))
        return decode(Started, rows[0][0] if rows else "")

    def spec(self, run_id: str) -> RunSpec:
        """An agent's run's settings and needs. A plain Controller's needs only its own program."""
        sql = "SELECT data FROM runs JOIN events ON run = id AND events.seq = reconfigured WHERE id = ?"
        rows = self.db.read(sql, (storable(run_id),))
        return RunSpec.of(decode(Reconfigured, rows[0][0]) if rows else self.started(run_id)) or OWN_PROGRAM

    def replay(self, run_id: str, folds: Mapping[str, Fold], *, after: int = 0) -> int:
        """Bring folds that have seen `after` events up to date, and return how many they have seen."""
        last = self.run(run_id).seq
        later = "SELECT fold, seq, data FROM snapshots WHERE run = ? AND seq > ?"
        rows = self.db.read(later, (run_id, after))
        for name, seq, data in rows:
            after = seq
            if name in folds:
                vars(folds[name]).update(vars(decode(type(folds[name]), data)))
        for entry in self.events(run_id, after=after):
            if entry.seq != after + 1:
                break
            after = entry.seq
            for fold in folds.values():
                fold.apply(entry)
        if after < last and self.db.read(later, (run_id, after)):  # it was pruned as we read it
            return self.replay(run_id, folds, after=after)
        if after < last:
            raise StoreError(f"the journal is damaged: event {after + 1} of run {run_id} is missing")
        return after

    def export(self, run_id: str, *, private: bool = False) -> dict[str, Any]:
        """The whole run as JSON data, with the runs below it. `private` includes the model's reasoning."""
        run, children = self.run(run_id).to_dict(), reversed(self.runs(parent=run_id, limit=None))
        return {
            "format": FORMAT,
            "run": run,
            "events": [e.to_dict(private=private) for e in self.events(run_id)],
            "children": [self.export(child.run_id, private=private) for child in children],
        }

    def request(self, run_id: str, request: Request | None) -> RunInfo:
        """Ask the run's driver, or its next one, to pause or cancel. None withdraws a pause.

        "retry" ends the timed wait that a live run is in.
        """
        free = "request IS NULL" if request == "retry" else "COALESCE(request, '') <> 'cancel'"
        sql = f"UPDATE runs SET request = ? WHERE id = ? AND ended = 0 AND {free}"
        self.db.write(lambda tx: tx.execute(sql, (request, storable(run_id))))
        return self.run(run_id)

    def say(self, run_id: str, text: str) -> RunInfo:
        """Leave words for a live or parked run. Its driver takes them up before the next step."""
        text, token = check_said(text), secrets.randbits(62)

        def work(tx: Transaction) -> None:
            if self._lock(tx, run_id).result.state.terminal:
                raise UsageError(f"run {run_id} has ended; use: loopwarden continue {run_id} --say TEXT")
            self.inbox.add(tx, run_id, text, token)

        self.db.write(work)
        return self.run(run_id)

    def answer(self, run_id: str, *, approved: bool, budget: Amount | None = None) -> RunInfo:
        """Answer the run's question, once. An approval can raise the cap to a new total, `budget`."""
        cap = None if budget is None else dollars(budget, "the budget")
        policy = self.started(run_id).policy

        answering: Question | None = None

        def work(tx: Transaction) -> None:
            nonlocal answering
            info = self._lock(tx, run_id)
            question = info.result.question
            if answering and (question != answering or (info.answer and info.answer.approved == approved)):
                return  # our first attempt landed, and a later question is not ours to answer
            if question is None:
                raise UsageError(f"run {run_id} has no open question; it is {info.status}")
            if info.answer:
                verb = "approved" if info.answer.approved else "denied"
                raise UsageError(f"run {run_id}'s question is already {verb}; resume the run")
            if info.parent:
                raise UsageError(f"run {run_id} is a sub-agent; answer for its parent, {info.parent}")
            answering = question
            if question.reason is Reason.ESCALATION and question.shared_budget:
                answer = encode(Answered(question.key, approved))
                sql = "UPDATE runs SET answer = ? WHERE asking = ? AND answer IS NULL AND parent IS NULL"
                tx.execute(sql, (answer, question.key))
                if approved:
                    self.budgets.approve(tx, question, cap, policy.thresholds)
                return
            if cap is not None and question.run_id not in (None, run_id):
                raise UsageError("the question is about a sub-agent's own budget, which cannot be raised")
            if cap is not None:
                check_raise(cap, info.result.budget)
            tx.execute(
                "UPDATE runs SET answer = ? WHERE id = ?",
                (encode(Answered(question.key, approved, cap)), run_id),
            )

        self.db.write(work)
        return self.run(run_id)

    def prune(self, older_than: float) -> int:
        """Drop detail more than `older_than` seconds old, and return how many events went.

        Totals, results, notes, memory, and all that a run needs to resume, stay.
        """
        cutoff, dropped = time.time() - older_than, 0
        for run_id, ended, updated in self.db.read(
            "SELECT id, ended, updated FROM runs WHERE created < ?", (cutoff,)
        ):
            dropped += self._prune(run_id, cutoff, whole=bool(ended and updated < cutoff))
        if dropped:
            self.db.reclaim_space()
        return dropped

    def _prune(self, run_id: str, cutoff: float, *, whole: bool) -> int:
        state = RunState()
        seq = self.replay(run_id, {RUN_FOLD: state}) if whole else 0

        def work(tx: Transaction) -> int:
            if whole:
                self._lock(tx, run_id)  # against another prune
                save_snapshot(tx, run_id, Snapshot(seq, {RUN_FOLD: encode(state)}))
            return tx.execute(
                "DELETE FROM events WHERE run = ? AND at < ? "
                "AND kind NOT IN ('started', 'reconfigured', 'said', 'ended', 'noted') "
                "AND seq <= (SELECT MAX(seq) FROM snapshots WHERE run = ?)",
                (run_id, cutoff, run_id),
            ).rowcount

        return self.db.write(work)

    def _lock(self, tx: Transaction, run_id: str) -> RunInfo:
        sql = f"{self._select} WHERE id = ? {self.db.for_update}"
        return self._one(run_id, tx.execute(sql, (storable(run_id),)).fetchall())

    def _one(self, run_id: str, rows: list[Any]) -> RunInfo:
        if not rows:
            raise UnknownRun(f"there is no run {run_id!r}; `loopwarden runs` lists those in this home")
        return listing.read_info(rows[0])


def save_snapshot(tx: Transaction, run_id: str, snapshot: Snapshot) -> None:
    tx.execute("DELETE FROM snapshots WHERE run = ?", (run_id,))
    rows = [(run_id, name, snapshot.seq, data) for name, data in snapshot.folds.items()]
    tx.executemany("INSERT INTO snapshots VALUES (?, ?, ?, ?)", rows)
