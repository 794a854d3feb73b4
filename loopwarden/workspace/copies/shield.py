"""Keeping `git clean -x` away from a home that is inside the folder in which a run works.

Git passes over a repository, so a `.git` file makes a folder of ours look like one. The home would then
show in `git status`, so it has that file only during a session, along with a line in `info/exclude`.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from loopwarden.workspace.store.repository import Repository
from loopwarden.workspace.store.snapshots import Snapshots


class Shield:
    def __init__(self, snapshots: Snapshots, own: Path) -> None:
        self._snapshots, self._own, self._link = snapshots, own, snapshots.home / ".git"

    def put_up(self) -> None:
        for folder in (self._own, self._snapshots.path):  # even if the folder is no repository yet
            if folder.is_relative_to(self._snapshots.root):
                (folder / ".git").write_bytes(self._text)
        if exclusion := self._exclusion():
            file, lines = exclusion
            with contextlib.suppress(OSError):  # a repository that is not ours to write
                file.parent.mkdir(exist_ok=True)
                with file.open("a+b") as excluded:
                    excluded.seek(0)
                    excluded.write(b"" if lines in excluded.read() else lines)
                if not os.path.lexists(self._link):
                    self._link.write_bytes(self._text)

    def take_down(self) -> None:
        with contextlib.suppress(OSError):
            if self._link.read_bytes() == self._text:
                self._link.unlink()
        if exclusion := self._exclusion():
            file, lines = exclusion
            with contextlib.suppress(OSError), file.open("r+b") as excluded:
                if (start := (text := excluded.read()).find(lines)) >= 0:
                    excluded.seek(start)
                    excluded.write(text[start + len(lines) :])
                    excluded.truncate()

    @property
    def _text(self) -> bytes:
        return os.fsencode(f"gitdir: {self._snapshots.path}\n")

    def _exclusion(self) -> tuple[Path, bytes] | None:
        """The repository's file of exclusions and our lines for it, if the home needs them."""
        home, repository = self._snapshots.home, Repository(self._snapshots.root)
        if not (home.is_relative_to(repository.root) and (top := repository.top())):
            return None
        pattern = re.sub(r"[][*?\\ ]", r"\\\g<0>", home.relative_to(top).as_posix())
        return repository.place("info/exclude"), os.fsencode(f"\n# while loopwarden runs\n/{pattern}/\n")
