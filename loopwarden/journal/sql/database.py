"""The little that the store needs from a SQL engine, and the schema that both engines share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from loopwarden.errors import StoreError

T = TypeVar("T")


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...


class Transaction(Protocol):
    """Statements take `?` for their parameters. Read a statement's result before making the next."""

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor: ...

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> object: ...


class Database(Protocol):
    """Thread-safe. Every failure of the engine is raised as StoreError."""

    name: str
    """Where it is, fit to show: no password."""
    now: str
    """SQL for the engine's own time, in seconds since the epoch."""
    for_update: str
    """What a SELECT ends with to lock its rows."""
    clustered: str
    """What a CREATE TABLE ends with to store rows in the order of their key."""
    local: bool
    """It is in this process, so no call waits on a network."""
    writers: int
    """How many transactions can usefully run at once."""

    def write(self, work: Callable[[Transaction], T]) -> T:
        """Do `work` in one durable transaction. After a lost connection it may be called again,
        even if it had committed."""

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]: ...

    def glance(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """`read`, for a few rows that a driver looks at between its commits."""

    def migrate(self, work: Callable[[Transaction], None]) -> None:
        """Like `write`, with every other process's migration kept out."""

    def reclaim_space(self) -> None: ...


# Money is stored as decimal text, which is exact on both engines. Released steps never change.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE runs (
            id TEXT PRIMARY KEY, parent TEXT, goal TEXT NOT NULL, model TEXT NOT NULL,
            created DOUBLE PRECISION NOT NULL, updated DOUBLE PRECISION NOT NULL,
            seq BIGINT NOT NULL, ended INTEGER NOT NULL, result TEXT NOT NULL, held TEXT NOT NULL,
            owner TEXT, token BIGINT NOT NULL, lease_until DOUBLE PRECISION NOT NULL,
            request TEXT, asking TEXT, answer TEXT)""",
        "CREATE INDEX runs_by_owner ON runs (owner) WHERE owner IS NOT NULL",
        "CREATE INDEX runs_by_parent ON runs (parent, created)",
        """CREATE TABLE events (
            run TEXT NOT NULL, seq BIGINT NOT NULL, step BIGINT NOT NULL, at DOUBLE PRECISION NOT NULL,
            kind TEXT NOT NULL, data TEXT NOT NULL, PRIMARY KEY (run, seq)) {clustered}""",
        """CREATE TABLE snapshots (
            run TEXT NOT NULL, fold TEXT NOT NULL, seq BIGINT NOT NULL, data TEXT NOT NULL,
            PRIMARY KEY (run, fold))""",
        """CREATE TABLE budgets (
            name TEXT PRIMARY KEY, cap TEXT NOT NULL, spent TEXT NOT NULL, uncertain TEXT NOT NULL,
            held TEXT NOT NULL, approved INTEGER NOT NULL, per DOUBLE PRECISION,
            refills_at DOUBLE PRECISION) {clustered}""",
        """CREATE TABLE holds (
            run TEXT NOT NULL, hold BIGINT NOT NULL, budget TEXT NOT NULL, amount TEXT NOT NULL,
            PRIMARY KEY (run, hold)) {clustered}""",
        "CREATE TABLE memory (key TEXT PRIMARY KEY, value TEXT NOT NULL, run TEXT NOT NULL, "
        "updated DOUBLE PRECISION NOT NULL)",
    ),
    # Events have more kinds and fields too, which a reader of format 1 would misread.
    (
        """CREATE TABLE inbox (
            run TEXT NOT NULL, number BIGINT NOT NULL, token BIGINT NOT NULL, text TEXT NOT NULL,
            PRIMARY KEY (run, number))""",
        "ALTER TABLE runs ADD COLUMN reconfigured BIGINT",  # the seq of its latest such event
        # The window that a refilling budget last left.
        "ALTER TABLE budgets ADD COLUMN left_end DOUBLE PRECISION",
        "ALTER TABLE budgets ADD COLUMN left_spent TEXT",
        "ALTER TABLE budgets ADD COLUMN left_uncertain TEXT",
    ),
    # Again with more kinds of event, and more fields.
    (
        "ALTER TABLE runs ADD COLUMN money_with TEXT",  # see remainders.py
        """UPDATE snapshots SET data = replace(data, '"sealed":', '"reasoning_tokens":')
            WHERE fold = 'gateway'""",
    ),
)
FORMAT = len(MIGRATIONS)


def upgrade(db: Database) -> None:
    """Bring a new or older store up to this version's format."""

    def work(tx: Transaction) -> None:
        tx.execute("CREATE TABLE IF NOT EXISTS journal_format (version INTEGER NOT NULL)")
        version = check_format(db, tx)
        for number, statements in enumerate(MIGRATIONS[version:], version + 1):
            for statement in statements:
                tx.execute(statement.format(clustered=db.clustered))
            tx.execute("INSERT INTO journal_format VALUES (?)", (number,))

    try:  # the usual case takes no lock, so a busy or read-only store can still be read
        if db.read("SELECT MAX(version) FROM journal_format")[0][0] == FORMAT:
            return
    except StoreError:
        pass
    db.migrate(work)


def check_format(db: Database, tx: Transaction) -> int:
    version: int = tx.execute("SELECT MAX(version) FROM journal_format").fetchone()[0] or 0
    if version > FORMAT:
        raise StoreError(
            f"{db.name} has format {version}, written by a newer loopwarden than this one, "
            f"which reads format {FORMAT}; upgrade loopwarden"
        )
    return version
