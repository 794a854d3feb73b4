"""Keeping a command from filling the disk, on which the journal must still be written."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from loopwarden.processes.paths import opened_entries_under, remove_tree

MOST_IN_TMP = 10 * 2**30
_RESERVE = 2**30
"""What a command must leave free. On a disk with less than twice that, it must leave half."""
_SPARE = 16 * 2**20


@contextlib.contextmanager
def spare_room(folder: Path) -> Iterator[None]:
    """Take some of the disk for a while. A command may fill the rest between two looks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            os.posix_fallocate(file.fileno(), 0, min(_SPARE, shutil.disk_usage(folder).free // 4))
        yield


class Space:
    """Watches one command. Asking the disk is cheap, so /tmp is walked only when it could be too large."""

    def __init__(self, tmp: Path) -> None:
        self._tmp = tmp
        free = self._free()
        self._floor = min(_RESERVE, free // 2)
        self._look_again_at = free - (MOST_IN_TMP - self._used())
        self._cause = ""

    def is_exceeded(self) -> bool:
        if not self._cause and (free := self._free()) < self._floor:
            self._cause = f"the disk that holds {self._tmp.parent} is nearly full"
        elif not self._cause and free < self._look_again_at:
            room = MOST_IN_TMP - self._used()
            self._look_again_at = free - room
            self._cause = f"/tmp may hold at most {MOST_IN_TMP >> 30} GiB" if room < 0 else ""
        return bool(self._cause)

    def recover(self) -> str:
        """When the command has ended, empty /tmp if it took too much. Returns what to tell its author."""
        if not self.is_exceeded():
            return ""
        remove_tree(self._tmp)
        return f"It took too much space: {self._cause}. All in /tmp was removed."

    def _free(self) -> int:
        return shutil.disk_usage(self._tmp).free

    def _used(self) -> int:
        used = 0
        for entry in opened_entries_under(self._tmp):
            with contextlib.suppress(OSError):
                used += entry.stat(follow_symlinks=False).st_blocks * 512
        return used
