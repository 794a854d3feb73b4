"""Facts that agents keep between runs."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from loopwarden.journal.events import Entry, ToolFinished
from loopwarden.journal.sql.database import Database, Transaction
from loopwarden.text import storable

_LONGEST_KEY = 500  # PostgreSQL cannot index a key of over 2,704 bytes


@dataclass(frozen=True, slots=True)
class Memory:
    """A fact that a tool has saved for later runs, with the id of the run that saved it."""

    key: str
    value: str
    run_id: str
    updated: float


def _key(text: str) -> str:
    key = storable(" ".join(text.casefold().split()))
    if len(key) <= _LONGEST_KEY:
        return key
    return f"{key[:_LONGEST_KEY]}… {hashlib.sha256(key.encode()).hexdigest()}"


class Memories:
    """Keys ignore case and spacing. A write comes only with the tool result that made it."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def get(self, key: str) -> str | None:
        rows = self._db.read("SELECT value FROM memory WHERE key = ?", (_key(key),))
        return rows[0][0] if rows else None

    def recent(self, limit: int = 20, offset: int = 0) -> list[Memory]:
        sql = "SELECT key, value, run, updated FROM memory ORDER BY updated DESC, key LIMIT ? OFFSET ?"
        return [Memory(*row) for row in self._db.read(sql, (limit, offset))]

    def apply(self, tx: Transaction, entries: list[Entry]) -> None:
        for entry in entries:
            if isinstance(entry.event, ToolFinished):
                for key, value in entry.event.remembered.items():
                    tx.execute(
                        "INSERT INTO memory VALUES (?, ?, ?, ?) ON CONFLICT (key) DO UPDATE "
                        "SET value = excluded.value, run = excluded.run, updated = excluded.updated",
                        (_key(key), storable(value), entry.run_id, entry.at),
                    )
