"""Driving a run in a process of its own, which outlives the terminal or the request that started it.

The process is an ordinary `run`, `resume` or `continue`, with `--detached` and its output in the run's log.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from loopwarden.journal import Store, home_folder
from loopwarden.journal.names import check_name


class Log:
    """All that a run's detached processes have printed. It is read in whole lines, each of them once."""

    def __init__(self, store: Store, run_id: str) -> None:
        self.path = _folder(store) / f"{check_name(run_id, 'the id of a run')}.log"
        self._offset = 0

    def open_to_append(self) -> int:
        """Returns a file descriptor. What the log has so far counts as read."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.path.parent / ".gitignore").write_text("*\n")
        handle = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._offset = os.fstat(handle).st_size
        return handle

    def new_lines(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset)
            whole, end, _ = file.read().rpartition(b"\n")
            self._offset += len(whole + end)
            return whole.decode(errors="replace").split("\n") if end else []
        return []


def spawn(
    words: Sequence[str], log: Log, env: Mapping[str, str], *, stdin: int | None = subprocess.DEVNULL
) -> subprocess.Popen[bytes]:
    """Start one of our commands. Its status is 0 if the journal has its result, whatever that is."""
    output = log.open_to_append()
    try:
        return subprocess.Popen(
            [sys.executable, "-m", "loopwarden", words[0], "--detached", *words[1:]],
            stdin=stdin,
            stdout=output,
            stderr=output,
            env=env,
            close_fds=False,  # a path may name one, as with --goal-file <(...)
            start_new_session=True,  # so that neither a hang-up nor Ctrl-C reaches it
        )
    finally:
        os.close(output)


def prune_logs(store: Store, older_than: float) -> None:
    live = {info.run_id for info in store.runs(status="running", limit=None)}
    for path in _folder(store).glob("*.log"):
        with contextlib.suppress(FileNotFoundError):
            if path.stem not in live and path.stat().st_mtime < time.time() - older_than:
                path.unlink()


def _folder(store: Store) -> Path:
    return home_folder(store) / "logs"
