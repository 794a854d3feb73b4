"""One SQLite file, shared by the processes of one machine."""

from __future__ import annotations

import atexit
import contextlib
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from loopwarden.errors import StoreError
from loopwarden.journal.sql.database import Transaction

T = TypeVar("T")

BUSY_SECONDS = 15.0
_CLOSING_SECONDS = 1.0


class _Link:
    """A connection that is opened when it is needed, and used under its lock."""

    def __init__(self, name: str) -> None:
        self._name, self.lock = name, threading.Lock()
        self.connection: sqlite3.Connection | None = None

    def open(self) -> sqlite3.Connection:
        if self.connection is None:
            connection = sqlite3.connect(
                self._name, timeout=0.02, isolation_level=None, check_same_thread=False
            )
            try:
                _when_free(connection, "PRAGMA journal_mode=WAL")
                _when_free(connection, "PRAGMA synchronous=FULL")
            except sqlite3.Error:
                connection.close()
                raise
            self.connection = connection
        return self.connection

    def close(self) -> None:
        if self.connection:
            self.connection.close()
            self.connection = None


class Sqlite:
    now = "((julianday('now') - 2440587.5) * 86400.0)"
    for_update = ""  # BEGIN IMMEDIATE has locked the whole file
    clustered = "WITHOUT ROWID"
    local = True
    writers = 1

    def __init__(self, path: Path | None) -> None:
        """With no path, the database is in memory."""
        self.name = str(path or ":memory:")
        self._on_disk, self._written = bool(path), False
        self._writer = _Link(self.name)
        # A second one, so that reads do not queue behind a writer that is waiting for its turn.
        self._reader = _Link(self.name) if path else self._writer
        self._links = (self._writer, self._reader) if path else (self._writer,)
        with _registry_lock:
            _registry.add(self)
        try:
            for link in self._links:
                with link.lock:
                    link.open()
        except sqlite3.Error as error:
            raise self._failure(error) from error

    def __del__(self) -> None:
        self._close()

    def write(self, work: Callable[[Transaction], T]) -> T:
        with self._writer.lock:
            try:
                connection = self._writer.open()
                _when_free(connection, "BEGIN IMMEDIATE")
                self._written = True
                with connection:
                    return work(connection)
            except sqlite3.Error as error:
                raise self._failure(error) from error

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with self._reader.lock:
            try:
                return _when_free(self._reader.open(), sql, parameters).fetchall()
            except sqlite3.Error as error:
                raise self._failure(error) from error

    def glance(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """The reader must load its pages again after each commit, so use the writer if it is free."""
        if not self._writer.lock.acquire(blocking=False):
            return self.read(sql, parameters)
        try:
            return _when_free(self._writer.open(), sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._failure(error) from error
        finally:
            self._writer.lock.release()

    def migrate(self, work: Callable[[Transaction], None]) -> None:
        self.write(work)

    def reclaim_space(self) -> None:
        self.read("VACUUM")
        self.read("PRAGMA wal_checkpoint(TRUNCATE)")

    def _close(self) -> None:
        """Move our writes from the log to the main file. SQLite does that only if nobody else has it open."""
        if self._written and self._on_disk and (connection := self._writer.connection):
            deadline = time.monotonic() + _CLOSING_SECONDS
            with contextlib.suppress(sqlite3.Error):  # the log keeps it
                while connection.execute("PRAGMA wal_checkpoint(FULL)").fetchone()[0]:
                    if time.monotonic() > deadline:
                        break
                    time.sleep(0.001)
        self._written = False
        for link in self._links:
            link.close()

    def _lock(self, stack: contextlib.ExitStack, timeout: float = -1) -> bool:
        """Keep other threads out until `stack` is closed."""
        for link in self._links:
            if not link.lock.acquire(timeout=timeout):
                return False
            stack.callback(link.lock.release)
        return True

    def _failure(self, error: sqlite3.Error) -> StoreError:
        name = getattr(error, "sqlite_errorname", "")
        advice = ""
        if name.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
            advice = "; is the disk full?"
        elif name.startswith("SQLITE_BUSY"):
            advice = f"; another program held it for {BUSY_SECONDS:g} seconds"
        elif name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            advice = "; it is damaged, and has been left as it is"
        return StoreError(f"cannot use the journal {self.name}: {error}{advice}")


def _when_free(connection: sqlite3.Connection, sql: str, parameters: Sequence[Any] = ()) -> sqlite3.Cursor:
    """Wait for the lock in short turns. SQLite's own long wait is deaf to signals, starves whoever
    has waited longest, and does not cover processes that switch a new file to WAL together."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            return connection.execute(sql, parameters)
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                raise
            time.sleep(0.001)


_registry: weakref.WeakSet[Sqlite] = weakref.WeakSet()
_registry_lock = threading.Lock()
_forking = threading.local()


def _close_files(stack: contextlib.ExitStack, timeout: float = -1) -> None:
    stack.enter_context(_registry_lock)
    for database in list(_registry):
        if database._lock(stack, timeout) and database._on_disk:
            database._close()


def _before_fork() -> None:
    """A child inherits SQLite's belief that it holds the file's locks, but not the locks. Even its new
    connections would then lose commits. So none is open during a fork, and each side opens its own."""
    _forking.locks = contextlib.ExitStack()
    _close_files(_forking.locks)


def _after_fork() -> None:
    _forking.locks.close()


@atexit.register
def _at_exit() -> None:
    with contextlib.ExitStack() as stack:
        _close_files(stack, _CLOSING_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
