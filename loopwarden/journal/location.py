"""Finding and opening a store."""

from __future__ import annotations

import os
import threading
import weakref
from pathlib import Path

from loopwarden.errors import StoreError, UsageError
from loopwarden.journal.sql.database import Database
from loopwarden.journal.sql.sqlite import Sqlite
from loopwarden.journal.store import Store

Home = str | os.PathLike[str] | Store
"""A folder, a PostgreSQL URL, IN_MEMORY or an open store."""

IN_MEMORY = ":memory:"
"""The `home` of a store that writes nothing to disk."""
FILE = "journal.db"
_URL_SCHEMES = ("postgresql://", "postgres://")

# The runs of one process share a store, and so its connections and its lease keeper.
_open: weakref.WeakValueDictionary[str, Store] = weakref.WeakValueDictionary()
_opening: dict[int, threading.Lock] = {}  # by process, as a fork may come while another thread holds it


def home_folder(home: Home | None = None) -> Path:
    """The folder for this machine's files: `home`, else `$LOOPWARDEN_HOME`, else `.loopwarden`."""
    if isinstance(home, Store):
        return home.folder or home_folder()
    if not home or home == IN_MEMORY or str(home).startswith(_URL_SCHEMES):
        home = os.environ.get("LOOPWARDEN_HOME") or ".loopwarden"
    return Path(home).expanduser().resolve()


def open_store(home: Home | None = None, *, create: bool = True) -> Store:
    """The store at `home`, else at `$LOOPWARDEN_DATABASE_URL`, else in the home folder.

    Without `create`, a SQLite file that does not exist reads as an empty store.
    """
    if isinstance(home, Store):
        return home
    if not home and (home := os.environ.get("LOOPWARDEN_DATABASE_URL")) and not home.startswith(_URL_SCHEMES):
        raise UsageError("LOOPWARDEN_DATABASE_URL must start with postgresql://")
    url = str(home) if str(home).startswith(_URL_SCHEMES) else None
    path = home_folder(home) / FILE
    missing = not url and not os.path.exists(path)
    if home == IN_MEMORY or (missing and not create):
        return Store(Sqlite(None))
    key = url or str(path)
    with _opening.setdefault(os.getpid(), threading.Lock()):
        store = None if missing else _open.get(key)
        if store is None:
            store = _open[key] = Store(_postgres(url)) if url else Store(_sqlite(path), folder=path.parent)
        return store


def _postgres(url: str) -> Database:
    from loopwarden.journal.sql.postgres import Postgres

    return Postgres(url)


def _sqlite(path: Path) -> Database:
    try:
        if not path.parent.exists():  # a journal holds goals and tool results: keep it private
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            (path.parent / ".gitignore").write_text("*\n")
    except OSError as error:
        raise StoreError(f"cannot make the home folder {path.parent}: {error.strerror}") from error
    return Sqlite(path)
