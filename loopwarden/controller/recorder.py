"""Turns what happens in one run into events: folded at once, and committed in batches."""

from __future__ import annotations

import logging
import secrets
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from loopwarden.clock import Clock
from loopwarden.controller.listeners import Listeners, Outbox
from loopwarden.errors import LeaseLost
from loopwarden.fsm import PHASES, State, StateMachine
from loopwarden.journal import Entry, Event, Fold, Store, writer
from loopwarden.journal import events as ev
from loopwarden.journal.codec import encode
from loopwarden.journal.leases import Lease
from loopwarden.journal.state import RunState
from loopwarden.journal.store import RUN_FOLD, Snapshot
from loopwarden.log import log, logger
from loopwarden.masking import blanked
from loopwarden.models.profiles import known_secrets

E = TypeVar("E", bound=Event)
T = TypeVar("T")

SNAPSHOT_EVENTS = 20_000
"""About the most events that a resume folds, which it does in well under a second."""

_LEVELS = {
    ev.Failed: logging.ERROR,
    **dict.fromkeys((ev.Crossed, ev.GuardHit, ev.ModelFailed, ev.ModelDown, ev.Stopping), logging.WARNING),
    **dict.fromkeys((ev.Moved, ev.Held, ev.Spent, ev.Began, ev.Yielded, ev.Finished), logging.DEBUG),
    ev.Noted: logging.DEBUG,
}
# The goal, a model's reply and a callback's result are used again as they were given. The rest have no
# text, or have been blanked by whoever made them.
_VERBATIM = frozenset({ev.Started, ev.Replied, ev.Finished, ev.Moved, ev.Held, ev.Spent, ev.ToolStarted})
_MOVES = {to: ev.Moved(to) for to in State}
_NEW_STEP = ev.Moved(PHASES[0], new_step=True)
_LOGGED = {
    "to",
    "reason",
    "detail",
    "phase",
    "error",
    "action",
    "name",
    "model",
    "guard",
    "verdict",
    "evidence",
    "done",
}


class Recorder:
    def __init__(self, run_id: str, store: Store | None, clock: Clock) -> None:
        self.run_id = run_id
        self.store = store
        self.clock = clock
        self.fold = RunState(run_id)
        self.machine = StateMachine()
        self.folds: dict[str, Fold] = {RUN_FOLD: self.fold}
        self.seq = 0
        self.lock = threading.RLock()
        """Makes a decision and its record atomic. It is never held during I/O or a user's code."""
        self.outbox = Outbox(self.commit_while_held)
        self.on_event = Listeners(1)
        self.on_move = Listeners(2)
        self.on_request: Callable[[Any], None] = lambda request: None
        self.on_receipt: Callable[[writer.Receipt], None] = lambda receipt: None
        self._unwritten: list[Entry] = []
        self._written = 0
        self._writing = threading.RLock()
        self._lease: Lease | None = None
        self.token = secrets.randbits(62)
        self._snapshot: Snapshot | None = None
        self._next_snapshot = SNAPSHOT_EVENTS
        self._secrets = known_secrets()

    def record(self, event: E) -> E:
        """Add an event, and return it as it is kept: with secrets blanked."""
        kind = type(event)
        if self._secrets and kind not in _VERBATIM:
            event = kind(**self.blank(vars(event)))
        with self.lock:
            self.seq += 1
            step = self.fold.step + (event is _NEW_STEP)
            entry = Entry(self.run_id, self.seq, step, self.clock.now(), event)
            for fold in self.folds.values():
                fold.apply(entry)
            if self.store:
                self._unwritten.append(entry)
            if self.on_event.callbacks:
                self.outbox.post(self.on_event, entry)
        level = _LEVELS.get(kind, logging.INFO)
        if logger.isEnabledFor(level) and _heard():
            fields = {name: str(value) for name, value in vars(event).items() if name in _LOGGED}
            log(level, event.kind, run_id=self.run_id, state=self.fold.state.value, step=step, **fields)
        return event

    @property
    def all_written(self) -> bool:
        return not self._unwritten

    def hide(self, secret: str) -> None:
        """Blank one more secret from here on."""
        if secret not in self._secrets:
            self._secrets.append(secret)

    def blank(self, value: T) -> T:
        """Text or JSON data without the run's secrets. Use it before a cut: half a secret is not found."""
        return blanked(value, self._secrets)

    def move(self, target: State, reason: str = "", *, new_step: bool = False) -> None:
        with self.lock:
            move = self.machine.transition(target, reason)
            self.record(_NEW_STEP if new_step else _MOVES[target])
            self.outbox.post(self.on_move, move.source, target)
            if new_step and self.store and self.seq >= self._next_snapshot:
                folds = {name: encode(fold) for name, fold in self.folds.items()}
                self._snapshot = Snapshot(self.seq, folds)
                # A large state is saved less often, so that the cost for each step stays the same.
                self._next_snapshot = self.seq + max(SNAPSHOT_EVENTS, sum(map(len, folds.values())) // 100)

    def acquire(self, *, unpause: bool) -> None:
        """Claim the stored run, and fold in whatever other drivers have added to it."""
        if self.store is None:
            return
        with self._writing:
            self._claim(self.store, unpause=unpause)
            if self._unwritten:  # left by a store failure
                self._check_unchanged(self.store)
            else:
                try:
                    self.seq = self._written = self.store.replay(self.run_id, self.folds, after=self.seq)
                except BaseException:
                    self._drop_lease(release=True)
                    raise
            if self.machine.state is not self.fold.state:
                self.machine = StateMachine(self.fold.state)

    def flush(self, *, release: bool = False) -> None:
        """Commit all that has been recorded. On a StoreError it is kept, for the next attempt."""
        store = self.store
        if store is None:
            return
        with self._writing:
            if not self._unwritten and not (release and self._lease):
                return
            try:
                self._commit(store, self._lease or self._first_lease(store), release)
            finally:
                if release:
                    self._drop_lease()

    async def commit(self, *, release: bool = False) -> None:
        if self.store and (self._unwritten or release):
            await self.store.call(lambda: self.flush(release=release))

    async def commit_while_held(self) -> None:
        if self._lease:
            await self.commit()

    def _commit(self, store: Store, lease: Lease, release: bool) -> None:
        with self.lock:
            fold, entries, snapshot = self.fold, self._unwritten[:], self._snapshot
            result = fold.result(content=release)
            batch = writer.Batch(entries, self.seq, result, fold.held.cost, fold.policy, snapshot, release)
        receipt = writer.commit(store, lease, batch)
        with self.lock:
            del self._unwritten[: len(entries)]
            self._written = batch.seq
            if self._snapshot is snapshot:
                self._snapshot = None
        if receipt:
            self.on_receipt(receipt)

    def _first_lease(self, store: Store) -> Lease:
        if self._written:  # spend recorded by hand after the run was parked or had ended
            lease = self._claim(store)
            self._check_unchanged(store)
            return lease
        lease = Lease(self.run_id, self.token, self.on_request)
        writer.create(store, lease, self._unwritten[0], self.fold.result(content=False))
        self._lease, self._written = lease, 1
        return lease

    def _claim(self, store: Store, *, unpause: bool = False) -> Lease:
        lease = Lease(self.run_id, self.token, self.on_request)
        writer.claim(store, lease, unpause=unpause)
        self._lease = lease
        return lease

    def _check_unchanged(self, store: Store) -> None:
        if store.run(self.run_id).seq != self._written:
            self._drop_lease(release=True)
            raise LeaseLost(f"another driver has moved run {self.run_id} on; resume it with a new Controller")

    def _drop_lease(self, *, release: bool = False) -> None:
        lease, self._lease = self._lease, None
        if lease and self.store:
            self.store.leases.forget(lease)
            if release:
                writer.release(self.store, lease)


def _heard() -> bool:
    """Whether anyone has configured logging, beyond the handler that keeps us silent."""
    return len(logger.handlers) > 1 or bool(logging.root.handlers)
