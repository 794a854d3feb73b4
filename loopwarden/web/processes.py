"""Driving runs in processes of their own, for those whose tools work in another folder than the server's."""

from __future__ import annotations

import asyncio
import os
from functools import partial
from subprocess import Popen

from loopwarden.background import Log, spawn
from loopwarden.concurrency import offload
from loopwarden.errors import UnknownRun, UsageError
from loopwarden.journal import Store


class RunProcesses:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._processes: list[Popen[bytes]] = []

    async def drive(self, run_id: str, *words: str) -> None:
        """Start `loopwarden resume` or `continue`, and return once it has taken this run up."""
        look = partial(offload, partial(self._events_of, run_id))
        seen, log = await look(), Log(self._store, run_id)
        # In the environment, since a database's address may hold a password.
        url = getattr(self._store.db, "url", "")
        where = {"LOOPWARDEN_DATABASE_URL": url} | (
            {} if url else {"LOOPWARDEN_HOME": str(self._store.folder)}
        )
        process = spawn(words, log, os.environ | where)
        self._processes = [*(each for each in self._processes if each.poll() is None), process]
        while True:
            ended = process.poll() is not None
            if await look() > seen:
                return
            if ended:
                *_, last = ["its process ended at once", *log.new_lines()]
                raise UsageError(last.removeprefix("loopwarden: "))
            await asyncio.sleep(0.05)

    def _events_of(self, run_id: str) -> int:
        try:
            return self._store.run(run_id).seq
        except UnknownRun:
            return 0

    async def close(self) -> None:
        """Park their runs."""
        for process in self._processes:
            process.terminate()
        await asyncio.gather(*(offload(process.wait) for process in self._processes))
