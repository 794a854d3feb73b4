"""What a driver writes: each commit is one transaction, fenced by its lease."""

from __future__ import annotations

from dataclasses import dataclass
from decimal import Decimal
from functools import cache

from loopwarden.errors import LeaseLost, UsageError
from loopwarden.fsm import State
from loopwarden.journal.codec import encode
from loopwarden.journal.events import Entry, Moved, Reconfigured, Said, Started, ToolFinished
from loopwarden.journal.leases import Lease
from loopwarden.journal.ledger import SharedBudget
from loopwarden.journal.listing import LISTED_GOAL
from loopwarden.journal.sql.database import Transaction
from loopwarden.journal.store import Snapshot, Store, save_snapshot
from loopwarden.journal.values import Policy, Result
from loopwarden.text import storable

_CHANGE_TABLES = frozenset({ToolFinished, Said, Reconfigured})


@dataclass(slots=True)
class Batch:
    entries: list[Entry]
    seq: int
    """The run's last event, once these are in."""
    result: Result
    held: Decimal
    policy: Policy
    snapshot: Snapshot | None = None
    release: bool = False


@dataclass(frozen=True, slots=True)
class Receipt:
    """How the run's shared budget stands after a commit."""

    budget: SharedBudget
    admitted: frozenset[int]


def create(store: Store, lease: Lease, first: Entry, result: Result) -> None:
    """Add the run's row and first event, and take its lease."""
    started = first.event
    assert isinstance(started, Started)
    model = storable(str(started.metadata.get("model", "")))
    goal = storable(started.goal[:LISTED_GOAL])
    row = (lease.run_id, started.parent, goal, model, first.at, first.at, encode(result))

    def work(tx: Transaction) -> None:
        added = tx.execute(
            "INSERT INTO runs (id, parent, goal, model, created, updated, seq, ended, result, held, token, "
            "lease_until, money_with) VALUES (?, ?, ?, ?, ?, ?, 1, 0, ?, '0', ?, 0, ?) "
            "ON CONFLICT DO NOTHING",
            (*row, lease.token, started.money_from),
        ).rowcount
        if added:
            _append(tx, [first])
        elif tx.execute("SELECT token FROM runs WHERE id = ?", (lease.run_id,)).fetchone()[0] != lease.token:
            raise UsageError(
                f"run {lease.run_id} already exists; choose another id, or resume it if it has not ended"
            )
        store.leases.claim(tx, lease)

    store.db.write(work)
    store.leases.keep(lease)


def claim(store: Store, lease: Lease, *, unpause: bool = False) -> None:
    """With `unpause`, a request to pause goes in the same act, so that the new driver never sees it."""

    def work(tx: Transaction) -> None:
        store.leases.claim(tx, lease)
        if unpause:
            tx.execute("UPDATE runs SET request = NULL WHERE id = ? AND request <> 'cancel'", (lease.run_id,))

    store.db.write(work)
    store.leases.keep(lease)


def commit(store: Store, lease: Lease, batch: Batch) -> Receipt | None:
    """Write the events, with all that follows from them in the ledger and in memory."""
    entries = batch.entries
    sql = f"SELECT seq FROM runs WHERE id = ? AND token = ? {store.db.for_update}"

    def work(tx: Transaction) -> Receipt | None:
        new = entries
        if not _advance(tx, lease, batch, new):
            row = tx.execute(sql, (lease.run_id, lease.token)).fetchone()
            if row is None and batch.release and entries and _landed(tx, entries[-1]):
                return None  # sent again, and the next driver has come in between
            if row is None:
                raise LeaseLost(f"another driver has taken over run {lease.run_id}")
            # A commit whose acknowledgement was lost is sent again, so skip what is already here.
            new = [entry for entry in entries if entry.seq > row[0]]
            _advance(tx, lease, batch, new)
        _append(tx, new)
        if acting := [entry for entry in new if type(entry.event) in _CHANGE_TABLES]:
            store.memory.apply(tx, acting)
            store.inbox.apply(tx, acting)
            _reconfigure(tx, acting)
        if batch.snapshot:
            save_snapshot(tx, lease.run_id, batch.snapshot)
        if batch.release:
            _release(tx, lease)
        if not batch.policy.shared_budget:
            return None
        return Receipt(store.budgets.apply(tx, new, batch.policy), store.budgets.admitted(tx, lease.run_id))

    return store.db.write(work)


def release(store: Store, lease: Lease) -> None:
    store.db.write(lambda tx: _release(tx, lease))


def _advance(tx: Transaction, lease: Lease, batch: Batch, new: list[Entry]) -> bool:
    """Bring the run's row up to date, if the lease is still ours and `new` follows its last event."""
    if not new:
        return False
    result = batch.result
    asking = result.question.key if result.question else None
    values = (batch.seq, new[-1].at, int(result.state.terminal), encode(result), str(batch.held))
    changed = tx.execute(
        "UPDATE runs SET seq = ?, updated = ?, ended = ?, result = ?, held = ?, "
        "answer = CASE WHEN asking = ? THEN answer END, asking = ? WHERE id = ? AND token = ? AND seq = ?",
        (*values, asking, asking, lease.run_id, lease.token, new[0].seq - 1),
    )
    return bool(changed.rowcount)


def _reconfigure(tx: Transaction, entries: list[Entry]) -> None:
    for run_id, seq, _, _, event in entries:
        if type(event) is Reconfigured:
            model = storable(str(event.metadata.get("model", "")))
            tx.execute("UPDATE runs SET reconfigured = ?, model = ? WHERE id = ?", (seq, model, run_id))


def _release(tx: Transaction, lease: Lease) -> None:
    sql = "UPDATE runs SET owner = NULL, lease_until = 0 WHERE id = ? AND token = ?"
    tx.execute(sql, (lease.run_id, lease.token))


def _landed(tx: Transaction, entry: Entry) -> bool:
    sql = "SELECT 1 FROM events WHERE run = ? AND seq = ? AND at = ? AND data = ?"
    return bool(tx.execute(sql, (entry.run_id, entry.seq, entry.at, encode(entry.event))).fetchone())


def _append(tx: Transaction, entries: list[Entry]) -> None:
    rows = [
        (
            run,
            seq,
            step,
            at,
            event.kind,
            _move(event.to, event.new_step) if type(event) is Moved else encode(event),
        )
        for run, seq, step, at, event in entries
    ]
    tx.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", rows)


@cache
def _move(to: State, new_step: bool) -> str:
    """Four events in ten are moves, and there are few different ones."""
    return encode(Moved(to, new_step))
