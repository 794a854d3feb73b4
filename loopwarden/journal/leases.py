"""One driver at a time: leases, fencing tokens, and the thread that keeps them."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from loopwarden.amounts import seconds
from loopwarden.errors import RunBusy, StoreError, UnknownRun, UsageError
from loopwarden.journal.sql.database import Database, Transaction, check_format

Request = Literal["pause", "cancel", "retry"]
POLL_SECONDS = 0.2


@dataclass(eq=False)
class Lease:
    """The right to write a run. It is renewed for as long as its driver keeps a reference to it."""

    run_id: str
    token: int
    """Random, and each driver's own. The store refuses a write that does not carry the latest claim's."""
    notify: Callable[[Request | Literal["lost"]], None]

    def __post_init__(self) -> None:
        _IN_USE[self.token] = self


# A driver that gave up on a failing store could not release its lease, though its process lives on.
_IN_USE: weakref.WeakValueDictionary[int, Lease] = weakref.WeakValueDictionary()


class Leases:
    def __init__(self, db: Database) -> None:
        self._db = db
        self.seconds = seconds(os.environ.get("LOOPWARDEN_LEASE") or 15, "LOOPWARDEN_LEASE")
        if self.seconds < 0.5:
            raise UsageError("LOOPWARDEN_LEASE must be at least 0.5s")
        self._start_afresh()
        _KEEPERS.add(self)

    def _start_afresh(self) -> None:
        self.owner = f"{_machine()} {os.getpid()} {_birth(os.getpid())}"
        self._kept: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._keeping = False

    def claim(self, tx: Transaction, lease: Lease) -> None:
        """Take the run, unless a live driver has it. A frozen one has it until its lease ends."""
        db = self._db
        check_format(db, tx)
        sql = f"SELECT owner, token, lease_until - {db.now} FROM runs WHERE id = ? {db.for_update}"
        row = tx.execute(sql, (lease.run_id,)).fetchone()
        if row is None:
            raise UnknownRun(f"there is no run {lease.run_id!r} in {db.name}")
        owner, token, left = row
        if token != lease.token and is_live(owner, token, left):
            machine, pid, _ = owner.split(" ")
            raise RunBusy(
                f"run {lease.run_id} is being driven by process {pid} on {machine.split('/')[0]}; "
                f"if that has hung, its lease ends within {left + 1:.0f}s"
            )
        tx.execute(
            f"UPDATE runs SET owner = ?, token = ?, lease_until = {db.now} + ? WHERE id = ?",
            (self.owner, lease.token, self.seconds, lease.run_id),
        )

    def keep(self, lease: Lease) -> None:
        with self._lock:
            self._kept.add(lease)
            if not self._keeping:
                self._keeping = True
                threading.Thread(target=self._keep, name="loopwarden-leases", daemon=True).start()

    def forget(self, lease: Lease) -> None:
        _IN_USE.pop(lease.token, None)
        with self._lock:
            self._kept.discard(lease)

    def _keep(self) -> None:
        # A thread, so that neither a busy event loop nor a hand-driven run lets its lease lapse.
        renewed = time.monotonic()
        while self._keeping_any():
            with contextlib.suppress(StoreError):  # each driver's next commit reports it
                self._poll()
                if time.monotonic() - renewed > self.seconds / 4:
                    self._renew()
                    renewed = time.monotonic()

    def _keeping_any(self) -> bool:
        time.sleep(POLL_SECONDS)
        with self._lock:
            self._keeping = bool(self._kept)
            return self._keeping

    def _leases(self) -> list[Lease]:
        with self._lock:
            return list(self._kept)

    def _poll(self) -> None:
        sql = "SELECT token, request FROM runs WHERE owner = ? AND request IS NOT NULL"
        if requests := dict(self._db.read(sql, (self.owner,))):
            if heard := [(self.owner, token) for token, request in requests.items() if request == "retry"]:
                once = "UPDATE runs SET request = NULL WHERE owner = ? AND token = ? AND request = 'retry'"
                self._db.write(lambda tx: tx.executemany(once, heard))
            for lease in self._leases():
                if lease.token in requests:
                    lease.notify(requests[lease.token])

    def _renew(self) -> None:
        leases = self._leases()
        sql = f"UPDATE runs SET lease_until = {self._db.now} + ? WHERE id = ? AND token = ? AND owner = ?"
        rows = sorted((self.seconds, lease.run_id, lease.token, self.owner) for lease in leases)
        self._db.write(lambda tx: tx.executemany(sql, rows))
        ours = {token for (token,) in self._db.read("SELECT token FROM runs WHERE owner = ?", (self.owner,))}
        for lease in set(leases).intersection(self._leases()):  # but for those let go meanwhile
            if lease.token not in ours:
                lease.notify("lost")


_KEEPERS: weakref.WeakSet[Leases] = weakref.WeakSet()


def _after_fork() -> None:
    """A child is another owner. It has none of its parent's leases, nor the thread that renews them."""
    _IN_USE.clear()
    for leases in _KEEPERS:
        leases._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def is_live(owner: str | None, token: int, lease_left: float) -> bool:
    """Whether a driver holds the run. One that has died on this machine does not."""
    if owner is None or lease_left <= 0:
        return False
    machine, pid, birth = owner.split(" ")
    if machine != _machine():
        return True
    return token in _IN_USE if int(pid) == os.getpid() else _birth(int(pid)) == birth


@cache
def _machine() -> str:
    """The host, and on Linux its boot and process namespace: the scope in which a pid has meaning."""
    host = "_".join(socket.gethostname().split())
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{host}/{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return host


def _birth(pid: int) -> str | None:
    """What tells this process from a later one with its pid, or None if it is dead."""
    with contextlib.suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
        return None if state in "ZX" else fields[18]
    if os.name == "posix":  # on Windows, signal 0 is no mere probe; there the lease alone decides
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return None
        except PermissionError:
            pass
    return "-"
