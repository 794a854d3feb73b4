"""What is left of a budget, when runs continue each other.

A run that is given what another had left takes it from that run. The giver's row then names the taker, in
`money_with`. So of all the runs that share one budget in this way, only the last in the chain has money.
Any of the others that goes on must first take what that one has left.
"""

from __future__ import annotations

from dataclasses import dataclass
from decimal import Decimal

from loopwarden.amounts import MONEY, ZERO
from loopwarden.errors import RunBusy, UsageError
from loopwarden.journal.sql.database import Transaction
from loopwarden.journal.state import RunState
from loopwarden.journal.store import RUN_FOLD, Store


@dataclass(frozen=True, slots=True)
class Remainder:
    holder: str
    seq: int
    """The holder's last event, when this was worked out."""
    left: Decimal | None
    """None if the holder has no cap."""


def holder(store: Store, run_id: str) -> str:
    """The run that has this run's money now."""
    while (rows := store.db.read("SELECT money_with FROM runs WHERE id = ?", (run_id,))) and rows[0][0]:
        run_id = rows[0][0]
    return run_id


def remainder(store: Store, run_id: str, *, needed: bool = True) -> Remainder:
    """What is left of this run's budget. It raises if another run is spending it, or none is left."""
    last, state = holder(store, run_id), RunState()
    seq = store.replay(last, {RUN_FOLD: state})
    who = f"run {run_id}" if last == run_id else f"run {last} has what run {run_id} had left, and"
    if state.cap is None:
        return Remainder(last, seq, None)
    if store.run(last).live and not state.state.terminal:
        raise RunBusy(f"{who} is live; pause it, or continue with a budget of its own")
    left = MONEY.subtract(state.cap, (state.spent + state.held).of(state.policy.unit))
    if left <= 0 and needed:
        raise UsageError(f"{who} spent its whole budget; to continue, give the new run one")
    return Remainder(last, seq, max(left, ZERO))


def take(store: Store, found: Remainder, taker: str) -> None:
    def work(tx: Transaction) -> None:
        info = store._lock(tx, found.holder)
        [(passed_to,)] = tx.execute("SELECT money_with FROM runs WHERE id = ?", (found.holder,)).fetchall()
        going = info.live and not info.result.state.terminal
        if passed_to != taker and (passed_to or going or info.seq != found.seq):
            raise RunBusy(f"another run has just taken up what run {found.holder} had left")
        tx.execute("UPDATE runs SET money_with = ? WHERE id = ?", (taker, found.holder))
        tx.execute("UPDATE runs SET money_with = NULL WHERE id = ?", (taker,))

    store.db.write(work)
