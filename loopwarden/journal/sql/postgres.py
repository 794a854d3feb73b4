"""One PostgreSQL database, shared by the processes of any number of machines."""

from __future__ import annotations

import contextlib
import logging
import os
import random
import re
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from loopwarden.errors import StoreError, UsageError, require
from loopwarden.journal.sql.database import Cursor, Transaction
from loopwarden.log import log
from loopwarden.text import storable

if TYPE_CHECKING:
    import psycopg
else:
    psycopg = require("psycopg", "fleet")

T = TypeVar("T")
Connection = psycopg.Connection[Any]

OUTAGE_SECONDS = 60.0

_DEFAULTS = {  # without these, a server that has vanished is waited for as long as TCP likes
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
    "fallback_application_name": "loopwarden",
}
# A process that freezes while it has locked a shared budget would stop the whole fleet, so the server
# ends a transaction that goes quiet. Nothing is set for the session, which a pooler may share.
_BEGIN = """BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '2s';
    SET LOCAL lock_timeout = '30s';
    SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'"""
_MIGRATION_LOCK = int.from_bytes(b"loopward")


class Postgres:
    now = "date_part('epoch', clock_timestamp())"  # now() stands still while a transaction waits
    for_update = "FOR UPDATE"
    clustered = ""
    local = False
    writers = 4

    def __init__(self, url: str, *, outage_seconds: float = OUTAGE_SECONDS) -> None:
        """A server that is out of reach now is an error at once. One that is lost later is waited for."""
        self._idle: dict[int, deque[Connection]] = defaultdict(deque)  # by process: a fork needs its own
        turns = self.writers + 2  # the spare ones serve readers and leases
        self._turns: dict[int, threading.Semaphore] = defaultdict(lambda: threading.Semaphore(turns))
        self._options = _DEFAULTS | _parsed(url) | {"client_encoding": "UTF8"}
        self.url, self.name = url, _name(self._options)
        self._down_since: float | None = None
        self._patience = 0.0
        [(encoding,)] = self.read("SHOW server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise UsageError(f"{self.name} is in {encoding}, which cannot hold all text; use a UTF8 database")
        self._patience = outage_seconds

    def __del__(self) -> None:
        self._close_idle()

    def write(self, work: Callable[[Transaction], T]) -> T:
        def transact(tx: Transaction) -> T:
            tx.execute(_BEGIN)
            value = work(tx)
            tx.execute("COMMIT")
            return value

        return self._retried(transact)

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._retried(lambda tx: tx.execute(sql, parameters).fetchall())

    glance = read

    def migrate(self, work: Callable[[Transaction], None]) -> None:
        def alone(tx: Transaction) -> None:
            tx.execute("SELECT pg_advisory_xact_lock(?)", (_MIGRATION_LOCK,))
            work(tx)

        self.write(alone)

    def reclaim_space(self) -> None:
        self._retried(lambda tx: tx.execute("VACUUM events, snapshots"))

    def _retried(self, work: Callable[[Transaction], T]) -> T:
        pause, since = 0.02, None
        while True:
            connection = None
            try:
                with self._connection() as connection:
                    value = work(statements := _Statements(connection))
                    statements.send()
            except psycopg.Error as error:
                lost = connection is None or connection.broken
                if lost:
                    self._close_idle()  # they led to the same server
                cause = " ".join(str(error).split())
                passing = self._patience and (lost or isinstance(error, psycopg.errors.DeadlockDetected))
                since = (since or self._failing_since(cause)) if passing else None
                if since is None or time.monotonic() - since > self._patience:
                    raise StoreError(f"cannot use the journal {self.name}: {cause}") from error
                time.sleep(pause * random.uniform(0.5, 1))
                pause = min(1.0, pause * 2)
            else:
                self._down_since = None
                return value

    def _failing_since(self, cause: str) -> float:
        """All callers share one deadline, or those in a queue would each sit out the whole of it."""
        since = self._down_since
        if since is None:
            since = self._down_since = time.monotonic()
            log(logging.WARNING, "journal_retrying", journal=self.name, error=cause)
        return since

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Connection]:
        idle = self._idle[os.getpid()]
        with self._turns[os.getpid()]:
            try:
                connection = idle.pop()
            except IndexError:
                connection = psycopg.connect(psycopg.conninfo.make_conninfo(**self._options), autocommit=True)
            try:
                yield connection
            finally:
                with contextlib.suppress(psycopg.Error):
                    connection.rollback()  # this sends nothing, unless the work has failed
                    idle.append(connection)

    def _close_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle[os.getpid()].pop().close()


class _Statements:
    """A transaction that sends its statements together, when the last one's result is wanted.

    That halves the round trips for which a shared budget stays locked. They go as one message with the
    values bound here, not as a pipeline, within which the server's idle timeout would not run.
    """

    def __init__(self, connection: Connection) -> None:
        self._cursor = psycopg.ClientCursor(connection)
        self._unsent: list[str] = []

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor:
        values = [storable(value) if isinstance(value, str) else value for value in parameters]
        self._unsent.append(self._cursor.mogrify(sql.replace("?", "%s"), values) if values else sql)
        return self

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None:
        for row in rows:
            self.execute(sql, row)

    def send(self) -> Cursor:
        if self._unsent:
            self._cursor.execute(";".join(self._unsent))
            self._unsent.clear()
            while self._cursor.nextset():
                pass
        return self._cursor

    @property
    def rowcount(self) -> int:
        return self.send().rowcount

    def fetchone(self) -> Any:
        return self.send().fetchone()

    def fetchall(self) -> list[Any]:
        return self.send().fetchall()


def _parsed(url: str) -> dict[str, str]:
    """The URL's parts. The parser's own errors quote the password, so none is passed on."""
    with contextlib.suppress(psycopg.Error, UnicodeError):
        parts = {key: str(value) for key, value in psycopg.conninfo.conninfo_to_dict(url).items()}
        # A bare @ or / in a password spills the rest of it into these.
        spilt = "@" in parts.get("host", "") + parts.get("dbname", "")
        if not spilt and re.fullmatch("[0-9,]*", parts.get("port", "")):
            return parts
    raise UsageError(
        "the database URL cannot be read; its form is postgresql://USER:PASSWORD@HOST:PORT/NAME, "
        "with any @, / or % in the password percent-encoded"
    )


def _name(parts: dict[str, str]) -> str:
    forms = {"user": "{}@", "host": "{}", "port": ":{}", "dbname": "/{}"}
    return "postgresql://" + "".join(form.format(parts[key]) for key, form in forms.items() if key in parts)
