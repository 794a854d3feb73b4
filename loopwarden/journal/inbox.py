"""What people say to a run, from any process, until its driver takes it into the run's events."""

from __future__ import annotations

from loopwarden.errors import UsageError
from loopwarden.journal.events import Entry, Said
from loopwarden.journal.sql.database import Database, Transaction
from loopwarden.text import check_length, storable

LONGEST_SAID = 10_000


def check_said(text: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise UsageError("there is nothing to say; give some text")
    check_length(text, "the text", LONGEST_SAID)
    return storable(text)


class Inbox:
    def __init__(self, db: Database) -> None:
        self._db = db

    def waiting(self, run_id: str, *, after: int = 0) -> list[Said]:
        """What has been said to the run and is not yet among its events, oldest first."""
        sql = "SELECT text, number FROM inbox WHERE run = ? AND number > ? AND text <> '' ORDER BY number"
        return [Said(*row) for row in self._db.glance(sql, (storable(run_id), after))]

    def add(self, tx: Transaction, run_id: str, text: str, token: int) -> None:
        """Call it with the run's row locked. The `token` keeps a write that is sent again from doubling."""
        if not tx.execute("SELECT 1 FROM inbox WHERE run = ? AND token = ?", (run_id, token)).fetchone():
            last = tx.execute("SELECT MAX(number) FROM inbox WHERE run = ?", (run_id,)).fetchone()[0] or 0
            tx.execute("INSERT INTO inbox VALUES (?, ?, ?, ?)", (run_id, last + 1, token, text))

    def apply(self, tx: Transaction, entries: list[Entry]) -> None:
        """Empty the rows that these events took up. They stay, so that no number is used twice."""
        for run_id, _, _, _, event in entries:
            if type(event) is Said:
                tx.execute("UPDATE inbox SET text = '' WHERE run = ? AND number = ?", (run_id, event.number))
